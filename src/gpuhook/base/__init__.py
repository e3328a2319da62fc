"""Files, processes, formats and system calls. Nothing here knows of GPUs."""

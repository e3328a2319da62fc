"""NVIDIA, bottom up: catalog, procfs, driver files, nvml, selection; then payload and the rest."""

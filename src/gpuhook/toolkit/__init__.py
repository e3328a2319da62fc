"""What NVIDIA's Container Toolkit takes on its command lines and in its config.toml."""

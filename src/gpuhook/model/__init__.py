"""Data, with no I/O and no vendor's name."""

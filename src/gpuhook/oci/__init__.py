"""What runtimes hand us, and how they call us."""

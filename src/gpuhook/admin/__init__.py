"""The work behind the entry points."""

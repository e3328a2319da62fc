"""Gives a container exactly the GPUs it was allocated.

Modules on the start path run for every container on a node and import almost nothing: no
`typing`, `dataclasses`, `json` or `re`. tests/test_imports.py holds the list.
"""

__version__ = "0.1.0"

"""Gives a container exactly the GPUs it was allocated.

Modules on the start path run for every container on a node and import almost nothing: no
`typing`, `dataclasses`, `json` or `re`. Those that run for containers without GPUs use `posix` in
place of `os`, which takes 1.3 ms to import. `lazy import` marks what not every start can afford,
and what only annotations name. tests/containers/test_imports.py holds the list.
"""

__version__ = "0.3.0"

"""The small scripts that start each program on the packages' own interpreter."""

PROGRAMS = {
    "gpuhook": "cli",
    "gpuhook-hook": "hook",
    "gpuhook-runc": "shim",
    "gpuhook-cdi-hook": "cdi_hook",
}
# The first of a CDI spec's calls does the work of all, and leaves this link to the container's
# root, where runc calls hooks. An outer container's leads elsewhere. See start/cdi_steps.py.
UNLESS_DONE = "if [ dev/.gpuhook-cdi -ef . ]; then exit 0; fi\n"
# `command -p`, because PATH may be a container's.
FIND_SELF = """self=$0
if [ -L "$self" ] || [ "$self" = "${self##*/}" ]; then self=$(command -p readlink -f -- "$self"); fi
"""
CHECK_PYTHON = """import posix, sys
# An upgrade can replace this file after the kernel has read the first line of the old one.
if sys.executable != "{0}":
    posix.execv("{0}", ["{0}", "-IS", *sys.argv])
"""


def relocating(program: str) -> str:
    """For the tarball, which may lie anywhere."""
    return _by_shell(program, '"${self%/*}/../python/bin/python3"', FIND_SELF) + _body(program)


def installed(program: str, python: str) -> str:
    head = _by_shell(program, python) if program == "gpuhook-cdi-hook" else f"#!{python} -IS\n"
    return head + CHECK_PYTHON.format(python) + _body(program)


def without_shell(program: str, python: str) -> str:
    return f"#!{python} -IS\n{_body(program)}"


def _by_shell(program: str, python: str, before: str = "") -> str:
    """To the shell this is a script that runs our interpreter. To that, it is a string."""
    test = UNLESS_DONE if program == "gpuhook-cdi-hook" else ""
    return f"#!/bin/sh\n''':'\n{test}{before}exec {python} -IS -- \"$0\" \"$@\"\n'''\n"


def _body(program: str) -> str:
    # The commands for people need all of `os`, and some have threads.
    first = "os, " if program == "gpuhook" else ""
    return f"import {first}gpuhook_packed\nfrom gpuhook.{PROGRAMS[program]} import main\nmain()\n"

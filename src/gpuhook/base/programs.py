"""Finding programs: the host's, and those of this installation."""

import posix
import sys
lazy import os

SYSTEM_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
S_IFMT, S_IFREG = 0o170000, 0o100000
# Never empty: runc would pass the container's own variables to a createContainer hook.
# LC_ALL spares the interpreter its search for a UTF-8 locale.
ENV = {"PATH": SYSTEM_PATH, "LC_ALL": "C"}


def python_command(module: str) -> list[str]:
    """Run `module.main()` with no regard for the environment, the working folder or `site`.

    Engines store this command, so it names no version of Python: a venv may move to the next.
    """
    folders = [os.path.abspath(f"{__file__}/../../..")]  # the one that holds this package
    # Only this installation's own: not what the caller's PYTHONPATH or home folder added.
    own = "/" if sys.flags.isolated else (f"{sys.prefix}/", f"{sys.base_prefix}/", folders[0])
    folders += [p for p in sys.path if p.endswith("-packages") and p.startswith(own)]
    escaped = (folder.replace("%", "%%") for folder in dict.fromkeys(folders))
    version = "/python{}.{}/".format(*sys.version_info)
    patterns = ["/python%(v)s/".join(folder.rsplit(version, 1)) for folder in escaped]
    setup = f"import sys;sys.path+=[p%{{'v':'%d.%d'%sys.version_info[:2]}} for p in {patterns!a}]"
    python = sys.executable if sys.prefix == sys.base_prefix else f"{sys.prefix}/bin/python"
    return [python, "-IS", "-c", f"{setup};from {module} import main;main()"]


def program(name: str) -> str:
    """The path of one of our programs, installed beside the one that is running."""
    beside = os.path.join(os.path.dirname(os.path.abspath(sys.argv[0])), name)
    if os.path.exists(beside):
        return beside
    return os.path.join(os.path.dirname(os.path.realpath(sys.argv[0])), name)


def which(name: str, folders: str = SYSTEM_PATH) -> list[str]:
    absolute = (folder for folder in folders.split(":") if folder.startswith("/"))
    paths = [name] if "/" in name else [f"{folder}/{name}" for folder in absolute]
    runnable = [path for path in paths if posix.access(path, posix.X_OK)]
    return [path for path in runnable if posix.stat(path).st_mode & S_IFMT == S_IFREG]


def leave_if_uninstalled() -> None:
    """For a process that runs on: its modules and its hook go at an upgrade or a removal."""
    if not posix.access(__file__, posix.F_OK):
        posix.write(2, b"gpuhook: this version is no longer installed; start the new one\n")
        posix._exit(1)

"""Each setting's default, and the checks that need no library."""

TRUST = ("privileged", "sys-admin", "always")
CAPABILITIES = ("compute", "utility", "graphics", "video", "display", "ngx", "compat32")


class Settings:
    """The defaults. `model.py` describes and validates each of them."""

    trust_env = "privileged"
    trusted_namespaces: tuple[str, ...] = ()
    shared_devices: tuple[str, ...] = ()
    capabilities: tuple[str, ...] = CAPABILITIES
    driver_root = ""
    device_root = ""
    library_dirs: tuple[str, ...] = ()
    load_modules = True
    check_requirements = True
    cuda_compat = "auto"
    runtime = ""
    log_file = "/var/log/gpuhook.log"
    debug = False

    is_checked = True  # or else only `runtime`, `log_file` and `trust_env` have been read
    error = ""  # why the files are not in force; no GPU is granted until it is mended


KEYS = [key for key in vars(Settings) if key[0] != "_" and key not in ("is_checked", "error")]


def is_path(text: str) -> bool:
    return text.startswith("/") and text.isprintable()


def is_program(text: str) -> bool:
    return is_path(text) or (text.isprintable() and "/" not in text)

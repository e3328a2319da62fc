"""Each setting's default."""

CAPABILITIES = ("compute", "utility", "graphics", "video", "display", "ngx", "compat32")


class Settings:
    """The defaults. `model.py` describes and validates each of them."""

    trust_env = "privileged"
    shared_devices: "tuple[str, ...]" = ()
    capabilities: "tuple[str, ...]" = CAPABILITIES
    driver_root = ""
    device_root = ""
    library_dirs: "tuple[str, ...]" = ()
    load_modules = True
    check_requirements = True
    cuda_compat = "auto"
    runtime = ""
    log_file = "/var/log/gpuhook.log"
    debug = False

    error = ""  # why the files are not in force; no GPU is granted until it is mended

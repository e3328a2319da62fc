"""`gpuhook config`."""

import json
import tomllib

from support.images import put
from support.programs import PROJECT, gpuhook

from gpuhook.host.settings.model import Model


def test_config_shows_where_each_value_came_from(host):
    host.write("/etc/gpuhook/conf.d/a.toml", "debug = true")
    shown = json.loads(gpuhook("config", "--json").stdout)["settings"]
    assert shown.keys() == Model.model_fields.keys()
    assert shown["debug"] == {"value": True, "source": "/etc/gpuhook/conf.d/a.toml"}
    assert tomllib.loads(gpuhook("config").stdout) == Model(debug=True).model_dump()


def test_config_checks_a_file_and_prints_schemas(tmp_path):
    assert "valid" in gpuhook("config", "check", PROJECT / "config/single-tenant.toml").stdout
    result = gpuhook("config", "check", put(tmp_path, "x.toml", "x = 1"), check=False)
    assert result.returncode == 1 and "unknown key 'x'" in result.stderr
    assert "trust_env" in json.loads(gpuhook("config", "schema").stdout)["properties"]
    assert "devices" in json.loads(gpuhook("config", "schema", "inspect").stdout)["properties"]


def test_import_names_what_it_drops_or_would_weaken(tmp_path):
    theirs = """disable-require = true
supported-driver-capabilities = "compute,utility"
[nvidia-container-cli]
root = "/run/nvidia/driver"
ldconfig = "@/sbin/ldconfig"
[nvidia-container-runtime]
runtimes = ["crun"]
debug = "/var/log/nvidia-container-runtime.log"
log-level = "debug"
[nvidia-container-runtime.modes.cdi]
default-kind = "nvidia.com/gpu"
"""
    output = gpuhook("config", "import", put(tmp_path, "config.toml", theirs)).stdout
    assert tomllib.loads(output) == {
        "check_requirements": False,
        "capabilities": ["compute", "utility"],
        "driver_root": "/run/nvidia/driver",
        "runtime": "crun",
        "log_file": "/var/log/nvidia-container-runtime.log",
        "debug": True,
    }
    for remark in (
        "when-unprivileged (true, NVIDIA's default) would weaken",
        "ldconfig is dropped",
        "default-kind is dropped",
    ):
        assert remark in output

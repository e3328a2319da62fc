"""Settings files, as people write them."""

import json
import re
import tomllib

import pytest
from harness import PROJECT, gpuhook, put

from gpuhook import settings
from gpuhook.settings.model import Model
from gpuhook.store import Store


@pytest.fixture
def load(tmp_path):
    def load(**files):
        for name, content in files.items():
            put(
                tmp_path,
                settings.MAIN_FILE if name == "main" else f"{settings.DROP_INS}/{name}.toml",
                content,
            )
        return settings.load(Store(str(tmp_path / "run")), str(tmp_path))

    return load


def test_the_shipped_file_shows_every_default():
    text = (PROJECT / "config/config.toml").read_text()
    assert tomllib.loads(text) == {}
    assert tomllib.loads(re.sub(r"(?m)^#(?=\w)", "", text)) == Model().model_dump()
    documented = (PROJECT / "docs/settings.md").read_text()
    assert all(f"`{key}`" in documented for key in Model.model_fields)


def test_drop_ins_apply_in_order_and_edits_at_once(load, tmp_path):
    put(tmp_path, f"{settings.DROP_INS}/z.toml.rpmsave", "broken")
    found = load(main='runtime = "a"\ndebug = true', b='runtime = "c"', a='runtime = "b"')
    assert (found.runtime, found.debug, found.error) == ("c", True, "")
    assert load(b='runtime = "d"').runtime == "d"


@pytest.mark.parametrize(
    "encode",
    [
        lambda t: t.replace("\n", "\r\n").encode(),
        lambda t: t.encode("utf-8-sig"),
        lambda t: t.strip().encode(),
    ],
)
def test_files_as_editors_save_them(load, encode):
    found = load(main=encode('# Réglages\ndriver_root = "/opt/pilotes-é"\n'))
    assert (found.driver_root, found.error) == ("/opt/pilotes-é", "")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (
            'trust_env = "yes"',
            "trust_env cannot be 'yes'; it should be 'privileged', 'sys-admin' or 'always'",
        ),
        (
            'trust-env = "always"',
            "unknown key 'trust-env'; did you mean trust_env? valid keys: trust_env,",
        ),
        ('debug = "true"', "debug cannot be 'true'; it should be true or false"),
        ('capabilities = ["cuda"]', "capabilities cannot be 'cuda'; it should be 'compute', "),
        ('driver_root = "run"', "driver_root cannot be 'run'; it should be an absolute path"),
        ("trust_env = always", "is not valid TOML: Invalid value (at line 1"),
        ("a = " + "[" * 5000, "is not valid TOML"),
        ("debug = true".encode("utf-16"), "is not UTF-8 text"),
        ("#" * (2 << 20), "is larger than 1 MiB"),
    ],
    ids=range(9),
)
def test_a_mistake_names_file_key_and_valid_values(load, content, message):
    found = load(main='trust_env = "always"', extra=content)
    assert "conf.d/extra.toml" in found.error and message in found.error
    assert found.trust_env == "privileged"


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

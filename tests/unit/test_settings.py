"""Settings files, as people write them."""

import re
import tomllib

import pytest
from support.images import put
from support.programs import PROJECT

from gpuhook.host import settings
from gpuhook.host.settings.model import Model
from gpuhook.host.store import Store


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

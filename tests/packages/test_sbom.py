"""Each form of the package carries a list of what is in it."""

import json
import sys
import tarfile
import tomllib

import pytest
from support.packages import dist, one
from support.programs import PROJECT, run

VALIDATE = """import sys
from cyclonedx.schema import SchemaVersion
from cyclonedx.validation.json import JsonStrictValidator
sys.exit(JsonStrictValidator(SchemaVersion.V1_6).validate_str(sys.stdin.read()))"""


@pytest.mark.parametrize("pattern", ["*64.cdx.json", "*.oci.cdx.json"])
def test_it_is_valid_and_names_each_library(pattern):
    text = one(dist(), pattern).read_text()
    options = ["--isolated", "--frozen", "--only-group=package", f"--python={sys.executable}"]
    run(
        PROJECT / ".tools/bin/uv",
        "run",
        *options,
        "python",
        "-c",
        VALIDATE,
        input=text,
        cwd=PROJECT,
    )
    names = {part["name"].lower().replace("_", "-") for part in json.loads(text)["components"]}
    wanted = tomllib.loads((PROJECT / "pyproject.toml").read_text())["project"]["dependencies"]
    assert {line.partition(">")[0] for line in wanted} | {"python", "openssl"} <= names
    assert any("sysroot" in name for name in names) == ("oci" in pattern)


def test_each_package_has_it():
    assert "/usr/share/gpuhook/sbom.cdx.json" in run("dpkg", "-c", one(dist(), "gpuhook_*")).stdout
    assert "sbom.cdx.json" in run("rpm", "-qlp", one(dist(), "gpuhook-0*.rpm")).stdout
    with tarfile.open(one(dist(), "*.tar.gz")) as archive:
        assert any(name.endswith("share/gpuhook/sbom.cdx.json") for name in archive.getnames())

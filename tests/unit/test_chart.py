"""The chart, as Helm renders it. tests/cluster installs it."""

import json
import tomllib

import pytest
import yaml
from support import control_plane
from support.pods import CHART
from support.programs import gpuhook, run

from gpuhook import __version__


def helm(*words, **options):
    return run(control_plane.helm(), *words, **options)


def rendered(*options, values=None):
    text = helm(
        "template", "x", CHART, "--no-hooks", "--values=-", *options, input=json.dumps(values or {})
    )
    return {part["kind"]: part for part in list(yaml.safe_load_all(text.stdout))[::-1] if part}


def test_it_is_of_this_version_and_knows_each_setting():
    helm("lint", "--strict", CHART)
    about = yaml.safe_load((CHART / "Chart.yaml").read_text())
    assert about["version"] == about["appVersion"] == __version__
    schema = json.loads((CHART / "values.schema.json").read_text())["properties"]
    assert schema["settings"] == json.loads(gpuhook("config", "schema").stdout)
    assert schema.keys() - {"global"} == yaml.safe_load((CHART / "values.yaml").read_text()).keys()


@pytest.mark.parametrize(
    "value",
    ["settings.trust_env=yes", "settings.odd=1", "settings.log_file=x", "hostFolder=x", "odd=1"],
)
def test_a_wrong_value_is_named(value):
    result = helm("template", CHART, f"--set={value}", check=False)
    assert result.returncode and value.partition("=")[0].split(".")[-1] in result.stderr


def test_settings_stay_text():
    settings = {"library_dirs": ['/a "b"\\$(POD_IP)$$ é'], "debug": True, "shared_devices": []}
    (container,) = rendered(values={"settings": settings})["DaemonSet"]["spec"]["template"]["spec"][
        "containers"
    ]
    (text,) = [one["value"] for one in container["env"] if one["name"] == "GPUHOOK_SETTINGS"]
    assert "$" not in text.replace("$$", "") and tomllib.loads(text.replace("$$", "$")) == settings


def test_it_asks_only_for_the_rights_that_it_uses():
    assert rendered("--set=events=false").keys() == {"DaemonSet", "ServiceAccount"}
    assert [rule["resources"] for rule in rendered()["ClusterRole"]["rules"]] == [["events"]]
    (rule,) = rendered("--api-versions=security.openshift.io/v1")["Role"]["rules"]
    assert (rule["resourceNames"], rule["verbs"]) == (["privileged"], ["use"])


def test_gke_gets_its_quota():
    assert "ResourceQuota" not in rendered()
    assert "ResourceQuota" not in rendered("--set=priorityQuota=true,priorityClassName=")
    quota = rendered("--kube-version=v1.34.1-gke.1829001")["ResourceQuota"]["spec"]
    assert quota["scopeSelector"]["matchExpressions"][0]["values"] == ["system-node-critical"]


def test_each_node_belongs_to_the_canary_or_to_the_rest():
    term = {"matchExpressions": [{"key": "gpu", "operator": "Exists"}]}
    required = {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [term, {}]}}
    values = {"affinity": {"nodeAffinity": required}, "canary": {"image": {"tag": "next"}}}
    text = helm("template", "x", CHART, "--values=-", input=json.dumps(values)).stdout
    sets = [
        part["spec"] for part in yaml.safe_load_all(text) if part and part["kind"] == "DaemonSet"
    ]
    assert sets[0]["selector"] != sets[1]["selector"]
    for spec, operator, tag in zip(
        sets, ["DoesNotExist", "Exists"], [__version__, "next"], strict=True
    ):
        pod, ours = spec["template"]["spec"], {"key": "gpuhook/canary", "operator": operator}
        (terms,) = (
            value["nodeSelectorTerms"] for value in pod["affinity"]["nodeAffinity"].values()
        )
        assert [one["matchExpressions"] for one in terms] == [
            [*term["matchExpressions"], ours],
            [ours],
        ]
        assert pod["containers"][0]["image"].endswith(tag)

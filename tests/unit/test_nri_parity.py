"""Through NRI a container gets what the hook alone would give it, and never a node more."""

import json
from os import fsdecode

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.programs import TESTS

from gpuhook.core import requests
from gpuhook.core.admit import admit
from gpuhook.host import Host
from gpuhook.host.store import Store
from gpuhook.nri import creation, translate
from gpuhook.nri.schema import messages
from gpuhook.oci.bundle import to_spec
from gpuhook.sim import SimulatedHost
from gpuhook.vendors import VENDORS

BUNDLES = sorted(path.parent.name for path in TESTS.glob("bundles/*/config.json"))


def as_message(config):
    linux = config["linux"]
    container = messages.Container(
        env=[entry.encode() for entry in config["process"].get("env", [])]
    )
    for mount in config["mounts"]:
        texts = {key: mount.get(key, "").encode() for key in ("source", "destination", "type")}
        container.mounts.add(**texts, options=[word.encode() for word in mount.get("options", [])])
    for node in linux.get("devices", []):
        numbers = {key: node.get(key, 0) for key in ("major", "minor")}
        container.linux.nodes.add(path=node["path"].encode(), type=node["type"], **numbers)
    for rule in linux["resources"]["devices"]:
        numbers = {key: {"value": rule[key]} for key in ("major", "minor") if key in rule}
        kind, access = rule.get("type", ""), rule.get("access", "").encode()
        container.linux.resources.rules.add(
            allow=rule["allow"], type=kind, access=access, **numbers
        )
    for namespace in linux["namespaces"]:
        container.linux.namespaces.add(type=namespace["type"])
    return container


def adjust(config, adjustment):
    for node in adjustment.linux.nodes:
        numbers = {"type": "c", "major": node.major, "minor": node.minor}
        config["linux"].setdefault("devices", []).append({"path": fsdecode(node.path)} | numbers)
        config["linux"]["resources"]["devices"].append({"allow": True, "access": "rw"} | numbers)
    (hook,) = adjustment.hooks.create_runtime
    config["hooks"] = {"createRuntime": [{"env": list(map(fsdecode, hook.env))}]}


def outcome(config, host):
    decision = admit(to_spec(config, "/config.json"), host)
    assert not decision.refusal
    return decision.plan and ([gpu.name for gpu in decision.plan.gpus], decision.plan.nodes)


@pytest.mark.parametrize("trust", ["privileged", "sys-admin", "always"])
@pytest.mark.parametrize("name", BUNDLES)
def test_real_bundles(name, trust, tmp_path):
    simulated = SimulatedHost(tmp_path.resolve()).with_nvidia(list(range(8)))
    simulated.write("/etc/gpuhook/config.toml", f'trust_env = "{trust}"')
    host = Host(Store(f"{simulated.root}/run/gpuhook"), prefix=str(simulated.root))
    config = json.loads((TESTS / "bundles" / name / "config.json").read_text())
    alone = outcome(config, host)
    spec = translate.to_spec(messages.Pod(namespace=b"default"), as_message(config))
    made = requests.read(spec) and creation.edits_for(spec, "id", host, has_hook=False)
    if made:
        adjust(config, translate.to_adjustment(made, spec))
    assert (outcome(config, host) if made else None) == alone


PARTS = ["/", "//", "/./", "/x/../", "var", "run", "0", *(v.markers for v in VENDORS.values())]
NAMES = ["CUDA_VERSION", "PATH", *(vendor.variable for vendor in VENDORS.values())]


@given(
    st.lists(st.lists(st.sampled_from(PARTS), max_size=4).map("".join), max_size=1),
    st.lists(st.tuples(*map(st.sampled_from, (NAMES, ["", "=", "=0", "=all"]))), max_size=1),
    st.lists(st.sampled_from([10, 195, 226]), max_size=1),
)
@settings(max_examples=300)
def test_the_quick_look_misses_no_request(places, env, majors):
    linux = {
        "nodes": [{"type": "c", "major": major} for major in majors],
        "resources": {"rules": [{"allow": True, "access": b"rw"}]},
    }
    container = messages.Container(
        env=["".join(entry).encode() for entry in env],
        mounts=[{"source": b"/dev/null", "destination": place.encode()} for place in places],
        linux=linux,
    )
    asks = requests.read(translate.to_spec(messages.Pod(), container))
    assert not asks or translate.may_ask(container, container.SerializeToString())

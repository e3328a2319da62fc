"""Isolation as a property, over generated pods."""

import json

from hypothesis import given, settings
from hypothesis import strategies as st
from support.container import volume
from support.hosts import add_amd, add_intel

from gpuhook import sim
from gpuhook.base import fastjson
from gpuhook.core import edits
from gpuhook.core.admit import admit
from gpuhook.diagnose import containers
from gpuhook.host import Host
from gpuhook.host.store import Store
from gpuhook.model.errors import Refusal
from gpuhook.oci.bundle import to_spec
from gpuhook.oci.editing import edit_config

VARIABLES = [
    "AMD_VISIBLE_DEVICES",
    "INTEL_VISIBLE_DEVICES",
    "CUDA_VERSION",
    "GPUHOOK_RUNC_TRIED",
] + [
    f"NVIDIA_{name}"
    for name in (
        "VISIBLE_DEVICES",
        "DRIVER_CAPABILITIES",
        "GDRCOPY",
        "GDS",
        "MOFED",
        "NVSWITCH",
        "IMEX_CHANNELS",
        "MIG_CONFIG_DEVICES",
        "MIG_MONITOR_DEVICES",
    )
]
FOLDERS = [f"/var/run/{vendor}-container-devices" for vendor in ("nvidia", "amd", "intel")]
values = st.sampled_from(
    ["all", "enabled", "1", "1,2", "1:0", "imex/0", sim.uuid(1), *FOLDERS]
) | st.text(max_size=8)
pods = st.fixed_dictionaries(
    {
        "env": st.lists(st.builds("{}={}".format, st.sampled_from(VARIABLES), values), max_size=8),
        "annotations": st.dictionaries(
            st.sampled_from(["cdi.k8s.io/x", "gpuhook", "io.kubernetes.pod.name"]), values
        ),
        "places": st.lists(
            st.builds("{}/{}".format, st.sampled_from([*FOLDERS, "/dev"]), values), max_size=3
        ),
        "fuse_as": st.sampled_from(["/dev/fuse", "/dev/nvidia1", "/dev/dri/renderD140"]),
        "capabilities": st.lists(st.sampled_from(["CAP_SYS_ADMIN", "CAP_MKNOD"]), unique=True),
    }
)


def config_of(pod, markers):
    """What an engine makes of a pod that cannot mount host paths."""
    config = containers.config(["sh"], pod["env"], markers) | {"annotations": pod["annotations"]}
    config["mounts"] += [
        volume("/var/lib/kubelet/pods/x/dev/null", place) for place in pod["places"]
    ]
    config["process"]["capabilities"] = {"bounding": pod["capabilities"]}
    fuse = {"type": "c", "major": 10, "minor": 229}
    config["linux"]["devices"] = [fuse | {"path": pod["fuse_as"]}]
    config["linux"]["resources"]["devices"].append(fuse | {"allow": True, "access": "rw"})
    return config


def test_a_pod_never_gains_a_gpu_and_gets_its_own(paper, plan_for):
    add_amd(paper)
    add_intel(paper)
    paper.add_mig_device(1, 1)
    uvm, gdrdrv = paper.majors["nvidia-uvm"], paper.majors["gdrdrv"]
    of_gpu_0 = {
        (195, 2),
        (226, 1),
        (226, 128),
        (195, 254),
        (195, 255),
        (uvm, 0),
        (uvm, 1),
        (gdrdrv, 0),
    }

    served = []

    @settings(max_examples=400)
    @given(pods)
    def check(pod):
        assert not plan_for(config=config_of(pod, [])).nodes
        try:
            plan = plan_for(config=config_of(pod, ["0"]))
        except Refusal as error:  # only for the pod's own mistake
            (name,) = [n for n in ("NVIDIA_DRIVER_CAPABILITIES", "CUDA_VERSION") if n in str(error)]
            assert any(entry.startswith(name) for entry in pod["env"])
            return
        ruled = set(plan.numbers())
        assert {(195, 2), (195, 255)} <= ruled <= of_gpu_0
        served.append(pod)

    check()
    assert len(served) > 250


anything = st.recursive(
    st.none()
    | st.booleans()
    | st.integers(-(2**63), 2**64)
    | st.floats(allow_nan=False, allow_infinity=False)
    | st.text(),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=3)
    ),
    max_leaves=8,
)


def test_the_shim_changes_nothing_else(paper):
    @settings(max_examples=150)
    @given(pods, anything, st.booleans())
    def check(pod, unknown, asks):
        before = config_of(pod, ["0"] * asks) | {"hooks": {"poststop": [{"path": "/x"}]}}
        for table in (before, before["linux"], before["linux"]["resources"], before["mounts"][-1]):
            table["x-unknown"] = unknown
        config = fastjson.loads(json.dumps(before, ensure_ascii=False).encode())
        host = Host(Store("/nowhere", writable=False), prefix=str(paper.root))
        decision = admit(spec := to_spec(config, "/config.json"), host)
        if decision.refusal:
            assert asks and "NVIDIA_DRIVER_CAPABILITIES" in str(decision.refusal)
            return
        changed = edit_config(config, edits.of(decision, spec, host))
        after = json.loads(fastjson.dumps(config))
        assert changed == asks == bool(after["hooks"].pop("createRuntime", None))
        rules = after["linux"]["resources"]["devices"]
        rules[:] = [rule for rule in rules if not rule.get("gpuhook")]
        assert after == before

    check()

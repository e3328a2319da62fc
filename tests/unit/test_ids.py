"""How a request names GPUs."""

import pytest
from support.hosts import INFORMATION
from support.plans import minors, privileged

from gpuhook import sim
from gpuhook.model.errors import Refusal


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("0", [2]),
        ("3", [1]),
        ("003", [1]),
        ("+3", [1]),
        ("ALL", [0, 1, 2, 3]),
        ("None", []),
        ("nvidia.com/gpu=gpu3", [1]),
        ("nvidia.com/gpu=all", [0, 1, 2, 3]),
        ("0:18:0", [3]),
        ("0x0000:0x18:0x00.0", [3]),
        ("GPU-" + sim.uuid(1)[4:].replace("-", ""), [3]),
        (sim.uuid(1), [3]),
        (sim.uuid(1).lower(), [3]),
        (sim.uuid(1) + "::4", [3]),
        ("0000:18:00.0", [3]),
        ("00000000:18:00.0", [3]),
        ("all", [0, 1, 2, 3]),
        ("none", []),
        ("cdi/nvidia.com/gpu/2", [0]),
        ("cdi/nvidia.com/gpu=2", [0]),
        ("runtime.nvidia.com/gpu=2", [0]),
    ],
)
def test_each_form_of_id_by_marker_and_by_env(plan_for, name, expected):
    for plan in (plan_for(name), plan_for(config=privileged(f"NVIDIA_VISIBLE_DEVICES={name}"))):
        assert minors(plan) == expected
        assert "/dev/nvidiactl" in plan.nodes


@pytest.mark.parametrize(
    ("value", "expected"),
    [(" 0 , 1,,", [2, 3]), ("0,0," + sim.uuid(0), [2]), ("none,all", []), ("9,all", [0, 1, 2, 3])],
)
def test_lists_of_ids(plan_for, value, expected):
    plan = plan_for(config=privileged(f"NVIDIA_VISIBLE_DEVICES={value}"))
    assert minors(plan) == expected and len(plan.gpus) == len(expected)


@pytest.mark.parametrize(
    "value", ["", "void", "VOID", "0,void", "/var/run/nvidia-container-devices"]
)
def test_values_that_are_no_request(plan_for, value):
    assert not plan_for(
        config=privileged(f"NVIDIA_VISIBLE_DEVICES={value}", "CUDA_VERSION=9.0")
    ).nodes


@pytest.mark.parametrize(
    "name", ["4", "-1", "GPU-12345678", "18:00.0", "\u0663", "9" * 5000, "cdi/x.com/y/0"]
)
def test_an_unknown_id_is_refused_with_the_valid_ones(plan_for, name):
    with pytest.raises(Refusal, match=f"unknown GPU.*valid ids: 0, {sim.uuid(0)}") as caught:
        plan_for(name)
    assert len(str(caught.value)) < 600


def test_an_ambiguous_id_is_refused(plan_for, paper):
    file = paper.path(INFORMATION.format(sim.address(1)))
    file.write_text(file.read_text().replace(sim.uuid(1), sim.uuid(0)))
    with pytest.raises(Refusal, match="several GPUs answer"):
        plan_for(sim.uuid(0))


def test_too_many_ids_are_refused(plan_for):
    with pytest.raises(Refusal, match="at most 4096"):
        plan_for(*["0"] * 4097)

"""Ids that only NVML can resolve, with its answers given. containers/test_mig.py has it asked."""

import pytest
from support.hosts import INFORMATION
from support.plans import minors, notes

from gpuhook import sim
from gpuhook.diagnose import containers
from gpuhook.model.errors import Refusal
from gpuhook.vendors.nvidia import nvml

SLICES = {sim.address(1): [[0, "MIG-a", 5, 0], [1, "MIG-b", 2, 0], [2, "MIG-gone", 9, 0]]}


@pytest.fixture
def answer(paper, monkeypatch):
    def answer(facts, failure=""):
        def ask(*_, needed=False):
            return (facts, failure) if needed else pytest.fail("a start must wait for this")

        monkeypatch.setattr(nvml, "ask", ask)

    paper.add_mig_device(1, 5), paper.add_mig_device(1, 2)
    answer(SLICES)
    return answer


def slices(plan):
    return [(gpu.slice, gpu.lasting_id) for gpu in plan.gpus if gpu.slice]


@pytest.mark.parametrize("name", ["1:1", "01:01", "mig1:1", "MIG-b", "mig-B"])
def test_a_slice_is_known_by_its_uuid(plan_for, answer, name):
    assert slices(plan_for(name)) == [("2/0", "MIG-b")]


def test_a_slice_by_its_numbers_and_all_need_no_nvml(plan_for, answer):
    answer({}, "broken")
    assert slices(plan_for(f"MIG-{sim.uuid(1)}/5/0")) == [("5/0", f"MIG-{sim.address(1)}/5/0")]
    assert len(slices(plan_for("all"))) == 2
    with pytest.raises(Refusal, match=r"NVML failed \(broken\)"):
        plan_for("MIG-a")


@pytest.mark.parametrize("name", ["MIG-gone", "0:0", "MIG-1/a/0", "MIG-1/5", "x=MIG-a"])
def test_an_unknown_slice(plan_for, answer, name):
    with pytest.raises(Refusal, match=r"unknown (MIG device.*valid ids: 1:0, MIG-a|GPU 'x=)"):
        plan_for(name)


def test_a_node_without_slices_says_so(plan_for):
    with pytest.raises(Refusal, match="has no MIG device"):
        plan_for("MIG-a")


def test_the_engines_nodes_name_a_slice(plan_for, paper, answer):
    config, caps = containers.config([], [], []), paper.majors["nvidia-caps"]
    for major, minor in ((195, 3), (caps, sim.cap_minor(3, 5)), (caps, sim.cap_minor(3, 5, 0))):
        numbers = {"type": "c", "major": major, "minor": minor}
        config["linux"].setdefault("devices", []).append({"path": "/dev/x"} | numbers)
        config["linux"]["resources"]["devices"].append({"allow": True, "access": "rw"} | numbers)
    assert [part for part, _ in slices(plan_for(config=config))] == ["5/0"]


def test_the_uuid_of_a_cold_gpu(plan_for, paper, answer):
    file = paper.path(INFORMATION.format(sim.address(0)))
    file.write_text(file.read_text().replace(sim.uuid(0), "GPU-????"))
    answer({}, nvml.WORKING)
    assert minors(plan_for(sim.uuid(1))) == [3]
    for name, cause in ((sim.uuid(0), "GPUs are cold"), ("odd", "once initialised")):
        with pytest.raises(Refusal, match=cause):
            plan_for(name)
    answer({sim.address(0): {"uuid": sim.uuid(0)}}, nvml.WORKING)
    assert minors(plan_for(sim.uuid(0))) == [2]
    answer({}, "broken")
    with pytest.raises(Refusal, match="unknown GPU"):
        plan_for(sim.uuid(0))


def test_all_names_a_gpu_that_does_not_answer(plan_for, paper):
    paper.write(INFORMATION.format(sim.address(0)), "")
    plan = plan_for("all")
    assert minors(plan) == [0, 1, 3] and [n[:5] for n in notes(plan) if "answer" in n] == ["GPU 0"]

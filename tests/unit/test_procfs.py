"""GPUs as the driver lists them."""

import pytest
from support.hosts import INFORMATION
from support.plans import minors

from gpuhook import sim
from gpuhook.model.errors import Refusal


def test_an_excluded_gpu_has_no_index(plan_for, paper):
    file = paper.path(INFORMATION.format(sim.address(0)))
    file.write_text(file.read_text().replace("Excluded:\t No", "Excluded:\t Yes"))
    assert minors(plan_for("0")) == [3]


def test_a_folder_with_an_odd_name_shifts_no_index(plan_for, paper):
    gpus = paper.path("/proc/driver/nvidia/gpus")
    (gpus / "0000:00:00.0.tmp").mkdir()
    (gpus / sim.address(1)).rename(gpus / "odd")
    assert [minors(plan_for(index)) for index in "0123"] == [[2], [3], [0], [1]]
    (gpus / "odd/information").write_text("Device Minor: 3")  # now its place is unknown
    with pytest.raises(Refusal, match="unknown GPU '2'"):
        plan_for("2")
    assert minors(plan_for(sim.uuid(2))) == [0]


def test_one_faulty_gpu_blocks_only_requests_for_it(plan_for, paper):
    paper.write(INFORMATION.format(sim.address(1)), "")
    assert minors(plan_for("2")) == minors(plan_for(sim.uuid(2))) == [0]
    assert minors(plan_for("all")) == [0, 1, 2]
    with pytest.raises(Refusal, match="nothing usable for GPU 1"):
        plan_for("1")


def test_the_open_module_and_leading_zeros(plan_for, paper):
    line = (
        "NVRM version: NVIDIA UNIX Open Kernel Module for x86_64  580.82.07  Release Build  (a@b.c)"
    )
    paper.write("/proc/driver/nvidia/version", line + "\nGCC version: gcc 12.2.0\n")
    paper.install_driver(version="580.82.07")
    assert plan_for("0").driver.links["lib/libcuda.so.1"] == "libcuda.so.580.82.07"

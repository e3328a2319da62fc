"""How AMD and Intel GPUs are named."""

import pytest
from support.hosts import NODES, add_amd, add_intel

from gpuhook.diagnose import containers
from gpuhook.model.errors import Refusal


def renders(plan):
    return sorted(minor for major, minor in plan.nodes.values() if major == 226 and minor >= 128)


@pytest.fixture
def by_env(paper, plan_for):
    add_amd(paper)
    add_intel(paper)
    paper.write("/etc/gpuhook/config.toml", 'trust_env = "always"')
    return lambda variable: plan_for(env=[variable])


@pytest.mark.parametrize(
    ("variable", "expected"),
    [
        ("AMD_VISIBLE_DEVICES=0", [140]),
        ("AMD_VISIBLE_DEVICES=1-2", [141, 142]),
        ("AMD_VISIBLE_DEVICES=ALL", [140, 141, 142]),
        ("AMD_VISIBLE_DEVICES=0xABC,2", [140, 142]),
        ("AMD_VISIBLE_DEVICES=beef00112233", [141, 142]),
        ("AMD_VISIBLE_DEVICES=0000:c1:00.0", [141, 142]),
        ("AMD_VISIBLE_DEVICES=none", []),
        ("INTEL_VISIBLE_DEVICES=all", [150, 151]),
        ("INTEL_VISIBLE_DEVICES=1", [151]),
        ("INTEL_VISIBLE_DEVICES=card22", [150]),
    ],
)
def test_ids(by_env, variable, expected):
    assert renders(by_env(variable)) == expected


@pytest.mark.parametrize("name", ["3", "1-3", "2-1", "abc", "0x1", "renderD150"])
def test_an_unknown_id_is_refused_with_the_valid_ones(by_env, name):
    with pytest.raises(Refusal, match=r"unknown amd GPU.*valid ids: 0, 0xabc"):
        by_env(f"AMD_VISIBLE_DEVICES={name}")


def test_no_index_is_guessed_past_an_unreadable_gpu(by_env, paper):
    paper.write(f"{NODES}/3/properties", "")
    assert renders(by_env("AMD_VISIBLE_DEVICES=0xbeef00112233")) == [141, 142]
    with pytest.raises(Refusal, match="unknown amd GPU"):
        by_env("AMD_VISIBLE_DEVICES=0")


def test_another_vendors_render_node_is_none_of_our_business(paper, plan_for):
    paper.write("/etc/gpuhook/config.toml", "broken")
    config = containers.config([], [], [])
    node = {"type": "c", "major": 226, "minor": 130}
    config["linux"]["devices"] = [node]
    config["linux"]["resources"]["devices"].append(node | {"allow": True, "access": "rw"})
    assert not plan_for(config=config).nodes


def test_a_partition_has_an_id_that_is_no_number_of_the_kernels(by_env):
    assert renders(by_env("AMD_VISIBLE_DEVICES=0000:c1:00.0/1")) == [142]

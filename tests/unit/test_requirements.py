"""The language of NVIDIA_REQUIRE_*."""

import pytest

from gpuhook.vendors.nvidia.requirements import evaluate

FACTS = {"cuda": "12.4", "driver": "550.54.15", "arch": "8.0", "brand": "tesla"}


@pytest.mark.parametrize(
    ("rule", "verdict"),
    [
        ("", True),
        ("cuda>=12.4", True),
        ("cuda>=12.10", False),
        ("CUDA=12.4.0", True),
        ("cuda>12.4 driver>=550,driver<551", True),
        ("cuda>=12,brand=geforce", False),
        ("brand!=GeForce,arch<=8", True),
        ("cuda>=9 nonsense", True),
    ],
)
def test_space_is_or_and_comma_is_and(rule, verdict):
    assert evaluate(rule, FACTS.get) is verdict


def test_an_unknown_fact_leaves_the_verdict_open_only_if_it_matters():
    known = {"driver": "550"}.get
    assert [evaluate(r, known) for r in ("cuda>=9", "cuda>=9 driver=550", "cuda>=9,driver=1")] == [
        None,
        True,
        False,
    ]

"""Our device filter beside the runtime's, over generated rule lists."""

import copy
import stat

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.container import Refused

rules = st.fixed_dictionaries(
    {
        "allow": st.booleans(),
        "type": st.sampled_from("ccb"),
        "access": st.sampled_from(["r", "w", "rw", "rwm", "m"]),
    },
    optional={"major": st.sampled_from([195, 400]), "minor": st.sampled_from([0, 2])},
)


@pytest.mark.parametrize("runtime", ["runc-v2", "crun-v2"], indirect=True)
def test_our_filter_agrees_with_the_runtimes_on_every_other_device(make, host):
    devices = [
        (a, b, kind)
        for a in (1, 10, 195, 400)
        for b in (0, 2, 3, 200)
        for kind in (stat.S_IFCHR, stat.S_IFBLK)
    ]
    compared = []

    @settings(max_examples=25)
    @given(st.booleans(), st.lists(rules, max_size=6))
    def check(default, generated):
        answers = []
        for markers in ([], ["0"]):
            container = make(*markers)
            listed = [{"allow": default, "access": "rwm"}, *copy.deepcopy(generated)]
            container.config["linux"]["resources"]["devices"] = listed
            paths = [container.node(*device) for device in devices]
            try:
                container.start()
                answers.append(container.sh(f"probe access {' '.join(paths)}").split())
            except Refused:
                assert not markers  # the runtime rejects some lists by itself
                return
            finally:
                container.cleanup.close()
        answers[0][devices.index((195, 2, stat.S_IFCHR))] = "1111"
        assert answers[0] == answers[1]
        compared.append(generated)

    check()
    assert len(compared) >= 10

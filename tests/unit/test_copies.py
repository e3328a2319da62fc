"""The chart's copies on the host, and the links to them. tests/cluster has the pod itself."""

import fcntl
import os

import pytest
from support.programs import run

from gpuhook.kube import copies
from gpuhook.model.errors import Refusal


@pytest.fixture
def homes(tmp_path):
    homes = [tmp_path / f"pod-{name}-0123abcd" for name in "ab"]
    for home in homes:
        (hook := home / copies.TREE / copies.CDI_HOOK).parent.mkdir(parents=True)
        hook.touch()
    return homes


def test_another_tools_file_stays_even_in_our_folder(homes, tmp_path):
    (theirs := tmp_path / "nvidia-ctk").write_text("theirs")
    copies.supply([theirs], homes[0], take_over=True)
    copies.hand_over([theirs], homes[0])
    assert theirs.read_text() == "theirs"
    theirs.unlink()
    copies.supply([theirs], homes[0], take_over=False)
    assert theirs.resolve().is_relative_to(homes[0])


def test_a_link_goes_to_the_newest_pod_then_to_one_that_lives_on_then_away(homes, tmp_path):
    (old, new), names = homes, [tmp_path / "nvidia-ctk"]
    for home, take_over, owner in ((old, True, old), (new, True, new), (old, False, new)):
        copies.supply(names, home, take_over=take_over)
        assert names[0].resolve().is_relative_to(owner)
    fcntl.flock(lock := os.open(old, os.O_RDONLY), fcntl.LOCK_EX)
    copies.hand_over(names, new)
    copies.remove_others(new)
    assert names[0].resolve().is_relative_to(old) and old.exists()
    os.close(lock)
    copies.hand_over(names, old)
    copies.remove_others(old)
    assert list(tmp_path.iterdir()) == [old]


@pytest.mark.parametrize(("option", "cause"), [("noexec", "noexec"), ("exec", "others than root")])
def test_a_folder_that_will_not_do_is_named(scratch, option, cause):
    (folder := scratch / option).mkdir()
    run("mount", "-t", "tmpfs", "-o", f"{option},mode=777", "none", folder)
    with pytest.raises(Refusal, match=f"{cause}.*hostFolder"):
        copies.install(scratch, folder / "pod-a-0123abcd", {})

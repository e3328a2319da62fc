"""The chart's copies on the host. tests/cluster has the pod itself."""

import fcntl
import os

import pytest
from support.programs import run

from gpuhook.kube import copies
from gpuhook.model.errors import Refusal


def test_only_a_copy_that_nothing_can_name_is_removed(tmp_path):
    names = ["copy-0", "copy-1", "copy-2", "copy-3", "copy-4", "pod-5-0123abcd", "theirs"]
    ours, active, held, recent, *_ = folders = [tmp_path / name for name in names]
    for folder in folders:
        folder.mkdir()
        os.utime(folder, None if folder == recent else (0, 0))
    (tmp_path / copies.ACTIVE).symlink_to(active)
    fcntl.flock(lock := os.open(held, os.O_RDONLY), fcntl.LOCK_EX)
    copies.remove_others(ours)
    assert [folder.name for folder in folders if not folder.exists()] == names[4:6]
    assert [copies.has_pod(folder) for folder in folders[1:5]] == [False, True, False, False]
    os.close(lock)


@pytest.mark.parametrize(
    ("name", "option", "cause"),
    [("a", "noexec", "noexec"), ("b", "exec", "others than root"), ("c d", "exec", "odd")],
)
def test_a_folder_that_will_not_do_is_named(scratch, name, option, cause):
    (folder := scratch / name).mkdir()
    run("mount", "-t", "tmpfs", "-o", f"{option},mode=777", "none", folder)
    with pytest.raises(Refusal, match=f"{cause}.*hostFolder"):
        copies.install(scratch, folder / "copy-0", {})

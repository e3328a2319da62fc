"""Device rules on bare cgroups, with the kernel as the judge. They need no runtime."""

import itertools
import os
import subprocess
from contextlib import ExitStack
from pathlib import Path

import pytest
from support.container import deny_major
from support.images import put
from support.programs import run

from gpuhook.apply import cgroup
from gpuhook.apply.cgroup import group as groups
from gpuhook.apply.cgroup import systemd, v2
from gpuhook.apply.cgroup.group import MOUNT, Cgroup, is_unified
from gpuhook.base import files
from gpuhook.base.linux import bpf
from gpuhook.base.linux.mounts import mounted
from gpuhook.model.errors import Refusal
from gpuhook.model.rules import Rule
from gpuhook.model.spec import Spec

both = pytest.mark.parametrize("runtime", ["runc-v1", "runc-v2"], indirect=True)
A, B, OTHER, NULL = (195, 0), (195, 1), (399, 0), (1, 3)
UNIT = "test-a.scope"
_numbers = itertools.count()


@pytest.fixture
def leaf(runtime):
    """The innermost of three cgroups: shared, a scope, and crun's below that."""
    top = Path(MOUNT, "" if is_unified() else "devices", f"gpuhook-{os.getpid()}-{next(_numbers)}")
    (leaf := top / UNIT / "container").mkdir(parents=True)
    yield leaf
    for folder, _, _ in os.walk(top, topdown=False):
        os.rmdir(folder)


def restrict(folder, name="runtimes"):
    if is_unified():
        with files.Owner() as opened:
            program = opened.own(bpf.prog_load(deny_major(195), name))
            bpf.prog_attach(opened.own(os.open(folder, os.O_RDONLY)), program)
    else:
        Path(folder, "devices.deny").write_text("c 195:0 rwm")
        Path(folder, "devices.deny").write_text("c 195:1 rwm")


def denied(folder):
    return cgroup.denied([(Cgroup(str(folder), 0, ""), [A, B, OTHER, NULL])])[0]


def filters(folder):
    with files.Descriptor(os.open(folder, os.O_RDONLY)) as fd:
        return bpf.prog_query(fd)


@both
def test_a_grant_and_its_withdrawal(leaf):
    (child := leaf / "its-own").mkdir()
    restrict(leaf.parent), restrict(leaf)
    assert denied(leaf) == [A, B]
    cgroup.allow(group := Cgroup(str(leaf), 2, ""), [A])
    assert denied(leaf) == denied(child) == [B] and denied(leaf.parents[1]) == []
    cgroup.withdraw(group, [A, OTHER])
    assert denied(leaf) == [A, B, OTHER]


@both
@pytest.mark.parametrize("own", [0, 1])
def test_a_shared_cgroup_is_never_changed(leaf, own):
    restrict(leaf.parent)
    with pytest.raises(Refusal, match="shared with others, denies device 195:0"):
        cgroup.allow(Cgroup(str(leaf), own, ""), [A])
    cgroup.allow(Cgroup(str(leaf), own, ""), [OTHER])
    assert denied(leaf) == [A, B]


@both
def test_several_questions_and_a_cgroup_that_has_gone(leaf):
    restrict(leaf)
    asked = [(Cgroup(str(path), 0, ""), [A]) for path in (leaf, leaf / "gone", leaf.parent)]
    assert cgroup.denied(asked) == [[A], [], []] and cgroup.denied([]) == []
    assert not Path(MOUNT, f"gpuhook-probe-{os.getpid()}").exists()


def test_the_probes_of_killed_processes_are_swept(leaf):
    killed, living = (Path(MOUNT, f"gpuhook-probe-{pid}") for pid in (2**22 + os.getpid(), 1))
    with ExitStack() as stack:
        for folder in (killed, living):
            folder.mkdir()
        stack.callback(living.rmdir)
        denied(leaf)
        assert (killed.exists(), living.exists()) == (False, True)


def test_a_second_grant_and_systemds_filter_stay_as_they_are(leaf):
    restrict(leaf), restrict(leaf, v2.SYSTEMDS)
    before = filters(leaf)
    assert v2.allow(group := Cgroup(str(leaf), 1, ""), [A])
    assert (after := filters(leaf)) != before and after[1] == before[1]
    assert v2.allow(group, [A]) and filters(leaf) == after


def test_a_filter_that_cannot_be_read_back_is_jumped_to(leaf, monkeypatch):
    restrict(leaf)
    with mounted("tmpfs", "/sys/fs/bpf", "tmpfs"), mounted("bpf", "/sys/fs/bpf", "bpf"):
        os.mkdir("/sys/fs/bpf/gpuhook-other")
        with monkeypatch.context() as patch:
            patch.setattr(bpf, "prog_instructions", lambda _: b"")
            cgroup.allow(Cgroup(str(leaf), 1, ""), [A])
        v2.sweep()
        assert denied(leaf) == [B]
        cgroup.allow(Cgroup(str(leaf), 1, ""), [B])  # its calls cannot be copied either
        assert denied(leaf) == []
        for pin in Path("/sys/fs/bpf").glob("gpuhook-[0-9]*"):
            pin.rename(pin.with_name(f"gpuhook-{2**30 + int(pin.name[8:])}"))
        v2.sweep()
        assert [path.name for path in Path("/sys/fs/bpf").glob("gpuhook*")] == ["gpuhook-other"]


@both
@pytest.mark.parametrize(
    ("wanted", "name", "own", "unit"),
    [("a.slice:test:a", "x", 2, UNIT), ("/a", "x", 1, ""), ("a.slice:other:a", "x", 1, "")],
)
def test_which_cgroups_are_a_containers_own(leaf, wanted, name, own, unit):
    (spec := Spec([], [])).cgroups_path = wanted
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as process:
        assert groups.of_container(process.pid, name, spec, inside=False).own == 0
        Path(leaf, "cgroup.procs").write_text(str(process.pid))
        found = groups.of_container(process.pid, name, spec, inside=False)
    assert (found.path, found.own, found.unit) == (str(leaf), own, unit)
    assert found.identity() == leaf.stat().st_ino and not Cgroup("/gone", 0, "").identity()


@pytest.fixture
def scope(bare_host):
    """A scope's file as systemd writes it, and a systemctl that notes its arguments.

    guest/test_lasting.py has the real systemd judge these calls.
    """
    with mounted("tmpfs", "/usr/local/sbin", "tmpfs"):
        script = '#!/bin/sh\necho "$*" >>/run/calls; echo DevicePolicy=shown; ! test -e /run/fail'
        put(Path("/usr/local/sbin"), "systemctl", script).chmod(0o755)

        def scope(*lines):
            put(Path(systemd.TRANSIENT), UNIT, "\n".join(["[Scope]", *lines, ""]))
            return Cgroup("/nowhere", 1, UNIT)

        yield scope


def calls():
    return [line.partition(f"{UNIT} ")[2] for line in files.text("/run/calls").splitlines()]


def rule(kind, major, minor, access="rw", allow=True):
    return Rule(allow=allow, kind=kind, major=major, minor=minor, access=access)


@pytest.mark.parametrize(
    ("lines", "told"),
    [
        ([], False),
        (["DevicePolicy=auto"], False),
        (["DevicePolicy=strict"], True),
        (["DeviceAllow=/dev/char/1:3 rwm"], True),
        (["DeviceAllow=/dev/char/195:0 r"], True),
        (["DeviceAllow=/dev/char/195:0 rwm"], False),
        (["DevicePolicy=strict", "DeviceAllow=/dev/char/195:0 rwm", "DeviceAllow="], True),
    ],
)
def test_systemd_is_told_only_where_it_restricts_devices(scope, lines, told):
    cgroup.Lasting(scope(*lines), [A], []).wait()
    assert calls() == ["DeviceAllow=/dev/char/195:0 rwm"] * told


def test_the_engines_own_devices_go_along(scope):
    rules = [rule("c", 7, 7), rule("a", None, None, allow=False), rule("b", 8, 0, "wr")]
    rules += [rule("c", 9, None), rule("c", None, 9), rule("a", 9, 9), rule("c", 9, 9, "")]
    cgroup.Lasting(scope("DevicePolicy=strict"), [A], rules).wait()
    assert calls() == ["DeviceAllow=/dev/block/8:0 rw DeviceAllow=/dev/char/195:0 rwm"]


@pytest.mark.parametrize("is_open", [False, True])
def test_cruns_pinned_filter_is_forgotten(scope, is_open):
    group = scope("BPFProgram=device:/pin", "Delegate=yes")
    lasting = cgroup.Lasting(group, [A], [rule("a", None, None, allow=is_open)])
    text = Path(systemd.TRANSIENT, UNIT).read_text()
    assert lasting.was_pinned == ("BPFProgram" not in text) == (not is_open) and "Delegate" in text
    assert not cgroup.Lasting(scope(), [A], []).was_pinned
    assert not cgroup.Lasting(None, [A], []).was_pinned


def test_a_withdrawal_fills_the_units_list_again(scope):
    group = scope("DeviceAllow=/dev/char/1:3 rwm", "DeviceAllow=/dev/char/195:0 rwm")
    systemd.withdraw(group, [B]), systemd.withdraw(group, [A, NULL]), systemd.withdraw(group, [A])
    assert calls() == ["DeviceAllow= DeviceAllow=/dev/char/1:3 rwm"]


def test_a_unit_whose_file_is_hidden_is_asked_for_and_a_failure_is_named(scope):
    assert systemd.properties(UNIT) == {"DevicePolicy": ["shown"]}
    run("touch", "/run/fail")
    with pytest.raises(Refusal, match="systemd did not take"):
        cgroup.Lasting(scope("DevicePolicy=strict"), [A], []).wait()

"""The decision log."""

import pytest
from support.container import Refused
from support.fixtures import everywhere
from support.programs import log

from gpuhook import sim
from gpuhook.host import Host, journal


@everywhere
def test_a_refusal_is_logged_and_is_in_the_runtimes_own_output(make):
    with pytest.raises(Refused, match="gpuhook: unknown GPU '8'"):
        make("8").start()
    reason = make("7").refusal()
    assert "unknown GPU '7'" in reason and sim.uuid(3) in reason


def test_a_grant_is_logged_as_one_line(make):
    container = make("1")
    container.config["annotations"] = {
        "io.kubernetes.pod.name": "a\nb\x1b[2J",
        "io.kubernetes.pod.namespace": "ml",
    }
    container.start()
    (entry,) = log()
    assert (entry["event"], entry["container"], entry["source"]) == (
        "granted",
        container.id,
        "marker",
    )
    assert (entry["pod"], entry["gpus"]) == ("ml/a\nb\x1b[2J", [sim.uuid(1)])


def test_debug_logs_the_plan_in_the_same_schema(make, host):
    host.write("/etc/gpuhook/config.toml", "debug = true")
    make("1").start()
    granted, plan = log()
    assert {"timestamp", "level", "event", "container", "pod"} <= granted.keys() & plan.keys()
    assert len(plan["timestamp"]) == len(granted["timestamp"])
    assert "lib/libcuda.so.1" in plan["links"]


def test_the_log_is_bounded(make, host):
    host.write("/var/log/gpuhook.log", "x" * (8 << 20))
    make("0").start()
    make("0").start()
    assert len(log()) == 1 and host.path("/var/log/gpuhook.log.1").exists()


def test_two_writers_that_rotate_the_log_at_once_keep_the_previous_file(host, monkeypatch):
    host.write("/var/log/gpuhook.log", "x" * (8 << 20))
    rename = journal.posix.rename

    def append(line):
        with journal.Journal(Host.current(), None, None) as writer:
            writer.append(line)

    def after_the_other(*paths):
        monkeypatch.undo()
        for line in (b"other", b"later"):
            append(line)
        rename(*paths)

    monkeypatch.setattr(journal.posix, "rename", after_the_other)
    append(b"first")
    assert host.path("/var/log/gpuhook.log.1").stat().st_size > 8 << 20

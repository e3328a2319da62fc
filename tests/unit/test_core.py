"""The small decisions of `core` and `model`, one by one."""

import json
import os
from types import SimpleNamespace

import pytest
from support import kubelet
from support.container import ALLOW_ALL, volume
from support.hosts import add_amd
from support.images import put
from support.plans import privileged

from gpuhook.core import admit, edits, policy, requests
from gpuhook.diagnose import containers
from gpuhook.host import Host
from gpuhook.host.store import Store
from gpuhook.model import spec as specs
from gpuhook.model.errors import Refusal
from gpuhook.model.rules import Allowed, Rule
from gpuhook.oci.bundle import to_spec

ALL, ZERO = "NVIDIA_VISIBLE_DEVICES=all", "NVIDIA_VISIBLE_DEVICES=0"


def spec_of(*markers, env=(), config=None, **facts):
    spec = to_spec(config or containers.config([], list(env), list(markers)), "/config.json")
    vars(spec).update(facts)
    return spec


def with_node(major, minor, access="rw"):
    config, numbers = containers.config([], [], []), {"type": "c", "major": major, "minor": minor}
    config["linux"]["devices"] = [{"path": "/dev/x"} | numbers]
    config["linux"]["resources"]["devices"].append({"allow": True, "access": access} | numbers)
    return config


@pytest.fixture
def node(paper):
    def node(settings=None, **traits):
        if settings is not None:
            paper.write("/etc/gpuhook/config.toml", settings)
        return Host(Store(str(paper.path("/run/gpuhook"))), prefix=str(paper.root), **traits)

    return node


def codes(spec, host):
    return [why.code for _, why in policy.decide(spec, host).verdicts]


def test_each_verdict_has_its_code(node):
    assert codes(spec_of(env=[ZERO]), node()) == ["unprivileged"]
    assert codes(spec_of(env=[ALL]), node()) == ["images-blanket"]
    assert codes(spec_of(env=[ALL], is_sys_admin=True), node()) == ["only-sys-admin"]
    assert codes(spec_of("1", env=[ZERO]), node()) == ["trusted", "outranked"]
    other = spec_of("1", env=["AMD_VISIBLE_DEVICES=0"])
    assert codes(other, node('trust_env = "always"')) == ["trusted", "trusted"]


def test_an_ignored_variable_says_when_the_settings_are_broken(node):
    for settings, is_told in (("", False), ("odd = 1", True)):
        ((_, why),) = policy.decide(spec_of(env=[ZERO]), node(settings)).verdicts
        assert ("settings not in force" in why.text) == is_told


@pytest.mark.parametrize(
    ("has_card", "loads", "code"),
    [(False, True, "no-driver"), (True, False, "no-driver"), (True, True, "trusted")],
)
def test_an_images_all_without_a_driver(node, paper, has_card, loads, code):
    paper.remove("/proc/driver/nvidia")
    for name, text in {"vendor": "0x10de", "class": "0x030200"}.items() if has_card else ():
        paper.write(f"/sys/bus/pci/devices/0000:01:00.0/{name}", text)
    host = node(f"load_modules = {json.dumps(loads)}")
    assert codes(spec_of(config=privileged(ALL)), host) == [code]
    assert codes(spec_of(config=privileged(ZERO)), host) == codes(spec_of("all"), host)


def test_a_drm_node_counts_only_for_its_own_vendor(node, paper):
    add_amd(paper)
    config = with_node(226, 140)
    config["process"]["env"].append("INTEL_VISIBLE_DEVICES=0")
    decision = policy.decide(spec_of(config=config), node())
    assert [(r.vendor, r.source) for r, _ in decision.verdicts] == [
        ("amd", "engine"),
        ("intel", "env"),
    ]
    assert decision.is_optional and not policy.decide(spec_of("0"), node()).is_optional


@pytest.mark.parametrize(
    ("change", "is_trusted"),
    [
        ({}, True),
        ({"is_sys_admin": False}, False),
        ({"has_masked_paths": True}, False),
        ({"has_masked_paths": None}, False),
        ({"rules": [Rule(allow=False, kind="a", major=None, minor=None, access="")]}, False),
        ({"namespaces": {"user"}}, False),
        ({"namespaces": {"user"}, "mounts": [specs.Mount("/dev/nvidia0", "/a", "bind", [])]}, True),
    ],
)
def test_privilege_under_a_rootless_engine(node, change, is_trusted):
    spec = spec_of(**{"is_sys_admin": True, "has_masked_paths": False, "rules": []} | change)
    assert policy.is_env_trusted(spec, node(rootless=True)) == is_trusted
    assert not policy.is_env_trusted(spec, node())


def test_who_may_need_us_when_no_decision_was_reached(node):
    needy = [spec_of("0"), spec_of(config=privileged(ALL)), spec_of(promised=[(195, 0)])]
    others = [spec_of(), spec_of(env=[ALL]), spec_of(config=with_node(226, 128))]
    assert [policy.may_be_needed(spec, node()) for spec in needy + others] == [1, 1, 1, 0, 0, 0]


def in_a_pod(*env, markers=()):
    config = containers.config([], list(env), list(markers))
    config["mounts"].append(kubelet.termination_log())
    return config


def test_a_pod_may_need_us_if_it_names_a_gpu(node):
    values = ("0", "all", "all,none,void")
    specs = [spec_of(config=in_a_pod(f"NVIDIA_VISIBLE_DEVICES={value}")) for value in values]
    specs += [spec_of(env=[ZERO]), spec_of("void")]
    assert [policy.may_be_needed(spec, node()) for spec in specs] == [1, 0, 0, 0, 0]
    by_cdi = with_node(195, 2)
    by_cdi["mounts"].append(containers.marker("void"))
    assert policy.may_be_needed(spec_of(config=by_cdi), node())
    assert codes(spec_of(config=by_cdi), node()) == ["trusted", "trusted"]


def test_the_kubelets_record_is_read_only_if_nothing_comes_before(node, paper):
    kubelet.write_record(paper, (kubelet.UID, "app", kubelet.answer("1")))
    assert codes(spec_of(config=in_a_pod(ALL, markers=["0"])), node()) == ["trusted", "outranked"]


def test_only_a_drm_node_from_the_engine_works_without_us(node):
    (by_marker,) = requests.read(spec_of(mounts=[edits.marker("amd", "0")]))
    (by_node,) = requests.read(spec_of(config=with_node(195, 2)))
    assert requests.is_essential(by_marker) and requests.is_essential(by_node)


@pytest.mark.parametrize(
    ("text", "needed", "by_any_env"),
    [
        ('"/run/nvidia-container-devices/0', True, True),
        ('"major": 195', True, True),
        ('"major": 226', False, False),
        (f'"{ALL}', False, True),
        (f'"CAP_SYS_ADMIN", "{ALL}', True, True),
        ('"CAP_SYS_ADMIN"', False, False),
        ("x" * ((1 << 20) - 5) + '"major": 195', True, True),
    ],
    ids=range(7),
)
def test_a_request_in_a_file_that_cannot_be_parsed(node, tmp_path, text, needed, by_any_env):
    path = str(put(tmp_path, "config.json", text))
    assert policy.may_be_needed_by_file(path, node()) == needed
    assert policy.may_be_needed_by_file(path, node('trust_env = "always"')) == by_any_env
    assert not policy.may_be_needed_by_file(f"{path}x", node())
    assert not policy.may_be_needed_by_file("\0", node())


@pytest.mark.parametrize(
    ("point", "numbers", "asks"),
    [
        ("/r/run/nvidia-container-devices/0", None, True),
        ("/r/dev", (195, 0), True),
        ("/r/dev", (195, 255), False),
        ("/r/dev", None, False),
        ("/r/other", (195, 0), False),
    ],
)
def test_a_request_in_a_process(monkeypatch, point, numbers, asks):
    points = {1: {point, "/"}, 2: {"/"}}
    monkeypatch.setattr(requests.linux, "mount_points", points.get)
    files = SimpleNamespace(
        names=lambda _: ["a"], stat=lambda *_, **__: 1, device=lambda _: numbers
    )
    monkeypatch.setattr(requests, "files", files)
    assert requests.is_in_process(1, 2) == asks and not requests.is_in_process(1, 1)


def test_settings_are_checked_before_a_grant_or_a_trusted_namespace(node):
    node('trusted_namespaces = ["a"]', checked=False)
    for spec, is_checked in (
        (spec_of(env=[ZERO]), False),
        (spec_of(env=[ZERO], pod_namespace="a"), True),
    ):
        decision = admit.admit(spec, host := node(checked=False))
        assert host.settings.is_checked == bool(decision.plan) == is_checked


def test_broken_settings_refuse_all_but_what_works_without_us(node, paper):
    add_amd(paper)
    assert admit.admit(spec_of("0"), node("odd = 1")).refusal.code == "settings"
    assert admit.admit(spec_of(config=with_node(226, 140)), node()).refusal is None


@pytest.mark.parametrize(
    ("markers", "promised", "code"),
    [
        (["0"], (195, 2), None),
        (["0"], (195, 3), "stale-numbers"),
        ([], (195, 2), "stale-numbers"),
        (["9"], (195, 2), "unknown-id"),
    ],
)
def test_what_the_engine_allowed_for_us_must_still_be_the_plans(node, markers, promised, code):
    decision = admit.admit(spec_of(*markers, promised=[promised]), node())
    assert (decision.refusal and decision.refusal.code) == code and not decision.is_optional


def test_a_plan_that_waits_for_a_module_is_not_judged_yet(node, paper):
    paper.remove("/proc/driver/nvidia")
    decision = admit.admit(spec_of("0", promised=[(195, 2)]), node())
    assert list(decision.plan.modules) == ["nvidia"] and not decision.refusal
    assert not edits.of(decision, spec_of("0"), node()).hooks


def test_an_engines_stale_number_is_refused(node, paper):
    config = with_node(paper.majors["nvidia-uvm"] - 20, 0)
    config["linux"]["devices"][0]["path"] = "/dev/nvidia-uvm"
    config["mounts"].append(containers.marker("0"))
    assert admit.admit(spec_of(config=config), node()).refusal.code == "stale-numbers"
    majors = admit.admit(spec_of("0"), node()).plan.majors
    assert "nvidia-uvm" in majors and "gdrdrv" not in majors


def test_the_oldest_kernel_and_other_machines(monkeypatch):
    def check(release, machine):
        system = os.uname_result(("Linux", "", release, "", machine))
        monkeypatch.setattr(admit.posix, "uname", lambda: system)
        return admit.check_kernel()

    assert check("5.14", "x86_64") is None
    with pytest.raises(Refusal, match="does not support s390x"):
        check("6.1", "s390x")


def test_edits_have_rules_only_where_the_engine_has_none(node, paper):
    paper.write("/dev/nvidia2", "")
    config = with_node(195, 255)
    config["mounts"].append(containers.marker("0"))
    config["process"]["env"].append("NVIDIA_DRIVER_CAPABILITIES=display")
    spec, host = spec_of(config=config), node("load_modules = false")
    made = edits.of(decision := admit.admit(spec, host), spec, host)
    assert made.host_paths == {"/dev/nvidia2": str(paper.path("/dev/nvidia2"))}
    assert "/dev/nvidiactl" in made.nodes and "/dev/nvidia-modeset" not in made.nodes
    assert (195, 2) in made.rules and (195, 255) not in made.rules and len(made.hooks) == 1
    assert edits.of(decision, spec, node(rootless=True)).rules == []
    assert not edits.of(admit.admit(spec_of(), host), spec_of(), host).hooks


@pytest.mark.parametrize(
    ("rules", "allowed", "everything"),
    [
        ("+a*:*", [True, True, True], True),
        ("+a*:* -c195:0", [False, True, True], False),
        ("+a*:* -b195:0", [True, True, True], True),
        ("+a*:* -a195:0", [False, False, False], False),
        ("-a*:* +c195:*", [True, True, False], False),
        ("-a*:* +c*:0", [True, False, True], False),
        ("+c195:-1 -c-1:1", [True, False, False], False),
        ("+b*:*", [False, False, False], False),
        ("", [False, False, False], False),
    ],
)
def test_what_a_list_of_rules_allows(rules, allowed, everything):
    def rule(text):
        major, minor = (None if n == "*" else int(n) for n in text[2:].split(":"))
        return Rule(allow=text[0] == "+", kind=text[1], major=major, minor=minor, access="rwm")

    found = Allowed(list(map(rule, rules.split())))
    assert [pair in found for pair in ((195, 0), (195, 1), (1, 0))] == allowed
    assert found.everything == everything


def test_a_privileged_containers_nodes_are_no_request():
    config = with_node(195, 0)
    assert [request.numbers for request in requests.read(spec_of(config=config))] == [[(195, 0)]]
    config["linux"]["resources"]["devices"] = ALLOW_ALL
    assert requests.read(spec_of(config=config))
    assert not requests.read(spec_of(config=config, is_sys_admin=True))


def test_mounts_paths_and_numbers():
    kinds = [("bind", []), ("", ["bind"]), ("", ["rbind"]), ("tmpfs", ["ro"])]
    assert [specs.Mount("", "", *kind).is_bind for kind in kinds] == [True, True, True, False]
    config = containers.config([], [], [])
    config["mounts"].append(volume("/dev/null", "/var/run/nvidia-container-devices/imex/0"))
    assert not requests.read(spec_of(config=config))
    assert spec_of(folder="/a").rootfs() == "/a/rootfs"
    with pytest.raises(Refusal, match="no root"):
        spec_of(root="").rootfs()
    assert [specs.is_number(text) for text in ("9" * 9, "9" * 10, "²", "a")] == [1, 0, 0, 0]
    assert specs.distinct(["0"] * specs.MAX_IDS) == ["0"]
    titles = [str(request) for request in requests.read(spec_of("1", config=with_node(195, 0)))]
    assert titles == ["nvidia nodes granted by the engine"]
    assert str(requests.read(spec_of("1"))[0]) == "nvidia markers='1'"

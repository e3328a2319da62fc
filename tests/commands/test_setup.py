"""`gpuhook setup`, on engines' settings below a root of its own."""

import json
import shutil
import tomllib

import pytest
from support.images import put
from support.programs import PROJECT, gpuhook, run

CRI = 'plugins."io.containerd.grpc.v1.cri".containerd.runtimes.runc'
CONTAINERD = f"""# Managed by hand
version = 2

[{CRI}]
  runtime_type = "io.containerd.runc.v2"  # keep me
  [{CRI}.options]
    SystemdCgroup = true
    BinaryName = "%s"
"""
CASES = {
    "crio": (
        "crio",
        {"/etc/crio/crio.conf.d/99-own.conf": '[crio.runtime]\nhooks_dir = ["/run/hooks"]\n'},
    ),
    "podman": ("podman", {}),
    "docker": (
        "docker",
        {"/etc/docker/daemon.json": '{ "data-root":"/d", "runtimes": {"x": {"path": "y"}} }'},
    ),
    "containerd runc": ("containerd", {"/etc/containerd/config.toml": CONTAINERD % ""}),
    "containerd crun": (
        "containerd",
        {"/etc/containerd/config.toml": (CONTAINERD % "/usr/bin/crun").replace("\n", "\r\n")},
    ),
    "containerd without settings": ("containerd", {}),
    "containerd 2": (
        "containerd",
        {"/etc/containerd/config.toml": 'version = 3\nimports = ["conf.d/*.toml"]\n'},
    ),
}


def contents(root):
    return {
        f"/{p.relative_to(root)}": p.read_bytes().decode()
        for p in root.rglob("*")
        if p.is_file() and not p.is_symlink()
    }


@pytest.fixture
def setup(tmp_path):
    def setup(case, *options, **more):
        engine, files = CASES[case]
        if engine == "containerd" and not shutil.which("ctr"):
            pytest.skip("containerd is not installed")
        if not any(tmp_path.iterdir()):
            for path, text in files.items():
                put(tmp_path, path, text).chmod(0o600)
        return gpuhook("setup", engine, "--root", tmp_path, *options, **more)

    return setup


@pytest.mark.parametrize("case", CASES)
def test_dry_run_then_twice_then_undo(setup, tmp_path, case):
    diff = setup(case, "--dry-run").stdout
    assert "\n+" in diff and "gpuhook" in diff and contents(tmp_path) == CASES[case][1]
    assert "estart" in setup(case).stdout
    after = contents(tmp_path)
    assert "nothing to change" in setup(case).stdout and contents(tmp_path) == after
    assert all((tmp_path / path[1:]).stat().st_mode & 0o777 == 0o600 for path in CASES[case][1])
    setup(case, "--undo")
    assert contents(tmp_path) == CASES[case][1]


def test_crio_keeps_its_other_hook_folders(setup, tmp_path):
    setup("crio")
    drop_in = tomllib.loads(contents(tmp_path)["/etc/crio/crio.conf.d/zz-gpuhook.conf"])
    assert drop_in["crio"]["runtime"]["hooks_dir"] == ["/run/hooks", "/etc/containers/oci/hooks.d"]


def test_the_packages_hook_needs_no_setup(setup, tmp_path):
    put(
        tmp_path,
        "/usr/share/containers/oci/hooks.d/nvidia-gpu.json",
        (PROJECT / "hooks.d/nvidia-gpu.json").read_text(),
    )
    assert "nothing to change" in setup("podman").stdout


@pytest.mark.parametrize(
    "case", ["containerd runc", "containerd crun", "containerd without settings"]
)
def test_containerd_itself_reads_the_result(setup, tmp_path, case):
    setup(case)
    if not run("containerd", "--version").stdout.split()[2].lstrip("v").startswith("1."):
        pytest.skip("containerd 2 dumps another layout; the guest starts pods with it")
    dump = tomllib.loads(
        run(
            "containerd", "--config", tmp_path / "etc/containerd/config.toml", "config", "dump"
        ).stdout
    )
    runc = dump["plugins"]["io.containerd.grpc.v1.cri"]["containerd"]["runtimes"]["runc"]
    files = contents(tmp_path)
    assert runc["runtime_type"] == "io.containerd.runc.v2"
    assert ("# keep me" in files["/etc/containerd/config.toml"]) == bool(CASES[case][1])
    if "crun" in case:
        assert (tmp_path / runc["options"]["BinaryName"][1:]).resolve().name == "gpuhook-runc"
        assert "crun version" in run(tmp_path / runc["options"]["BinaryName"][1:], "-V").stdout
    else:
        spec = json.loads(files[runc["base_runtime_spec"]])
        assert len(spec["hooks"]["createRuntime"]) == 1 and "rlimits" not in spec["process"]


def test_an_existing_base_spec_keeps_its_hooks(setup, tmp_path):
    put(
        tmp_path,
        "/etc/containerd/config.toml",
        f'version = 2\n[{CRI}]\nbase_runtime_spec = "/base.json"',
    )
    put(tmp_path, "/base.json", '{"hooks": {"createRuntime": [{"path": "/theirs"}]}}')
    setup("containerd runc")
    hooks = json.loads(contents(tmp_path)["/base.json"])["hooks"]["createRuntime"]
    assert len(hooks) == 2 and hooks[0] == {"path": "/theirs"}


def test_undo_keeps_edits_made_since(setup, tmp_path):
    setup("docker")
    file = tmp_path / "etc/docker/daemon.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"debug": True}))
    setup("docker", "--undo")
    assert json.loads(file.read_text()) == {
        "data-root": "/d",
        "runtimes": {"x": {"path": "y"}},
        "debug": True,
    }


def test_undo_keeps_hooks_that_others_added(setup, tmp_path):
    put(
        tmp_path,
        "/etc/containerd/config.toml",
        f'version = 2\n[{CRI}]\nbase_runtime_spec = "/b.json"',
    )
    spec = put(tmp_path, "/b.json", '{"ociVersion": "1"}')
    for engine in ("containerd runc", "podman"):
        setup(engine)
    hooks = json.loads(spec.read_text())["hooks"]["createRuntime"]
    spec.write_text(json.dumps({"hooks": {"createRuntime": [*hooks, {"path": "/theirs"}]}}))
    put(tmp_path, "/etc/containers/oci/hooks.d/theirs.json", "{}")
    for engine in ("containerd runc", "podman"):
        setup(engine, "--undo")
    assert json.loads(spec.read_text()) == {"hooks": {"createRuntime": [{"path": "/theirs"}]}}
    assert "oci/hooks.d" in contents(tmp_path)["/etc/containers/containers.conf.d/zz-gpuhook.conf"]
    assert "/etc/containers/oci/hooks.d/nvidia-gpu.json" not in contents(tmp_path)


@pytest.mark.parametrize("link", ["etc", "etc/docker", "etc/docker/daemon.json"])
def test_a_link_below_the_root_leads_where_it_would_on_that_host(tmp_path, link):
    outside, root = tmp_path / "outside", tmp_path / "root"
    host_file = put(outside, "etc/docker/daemon.json", "{}")
    (root / link).parent.mkdir(parents=True)
    (root / link).symlink_to(outside / link)
    gpuhook("setup", "docker", "--root", root)
    assert contents(outside) == {"/etc/docker/daemon.json": "{}"}
    assert "gpuhook" in (root / str(host_file)[1:]).read_text()


def test_what_it_writes_suits_every_user_whatever_the_callers_environment(setup, tmp_path):
    setup("podman", umask=0o077, env={"PYTHONPATH": "/home/me/site-packages"})
    assert {path.stat().st_mode & 0o777 for path in tmp_path.rglob("*")} == {0o644, 0o755}
    assert "/home/me" not in str(contents(tmp_path))


def test_a_drop_in_that_sorts_after_ours_does_not_undo_it(setup, tmp_path):
    put(tmp_path, "/etc/crio/crio.conf.d/zzz.conf", '[crio.runtime]\nhooks_dir = ["/run/hooks"]')
    setup("crio")
    assert "oci/hooks.d" in max((tmp_path / "etc/crio/crio.conf.d").iterdir()).read_text()


def test_settings_that_do_not_parse_are_left_alone(setup, tmp_path):
    put(tmp_path, "/etc/docker/daemon.json", "{,}")
    assert "cannot parse" in setup("docker", check=False).stderr
    assert contents(tmp_path) == {"/etc/docker/daemon.json": "{,}"}

"""After `setup`, and after `--undo`, the real containerd starts pods."""

import json
import shutil
import tomllib
from pathlib import Path

import pytest
import tomlkit
from support import cri
from support.cri import CRI_3, PLAIN, TOP, V3
from support.images import put
from support.programs import gpuhook, run

ROOT = Path("/")
MAIN = "/etc/containerd/config.toml"
V2 = 'plugins."io.containerd.grpc.v1.cri"'
CRI_2 = f'[{V2}]\nsandbox_image = "{cri.IMAGE}"\n{PLAIN}'
IMPORTS = 'imports = ["/etc/containerd/conf.d/*.toml"]\n'
DROP_IN = "/etc/containerd/conf.d/registry.toml"
RUNC = '.containerd.runtimes.runc]\nruntime_type = "io.containerd.runc.v2"\n'
NVIDIA = """[{0}.containerd]\ndefault_runtime_name = "nvidia"
[{0}.containerd.runtimes.nvidia]\nruntime_type = "io.containerd.runc.v2"
[{0}.containerd.runtimes.nvidia.options]\nBinaryName = "/usr/local/sbin/nvidia-container-runtime"
"""
CASES = {
    "1, dotted keys": {
        MAIN: f'version = 2\n{TOP}{CRI_2}containerd.snapshotter = "overlayfs"\nenable_cdi = false\n'
    },
    "1, inline table": {
        MAIN: f'version = 2\n{TOP}{CRI_2}containerd = {{ snapshotter = "overlayfs" }}\n'
    },
    "1, a drop-in that hides the runtime": {
        MAIN: f"version = 2\n{TOP}{IMPORTS}[{V2}{RUNC}",
        DROP_IN: f'version = 2\n{CRI_2}[{V2}.registry]\nconfig_path = "/x"\n',
    },
    "1, a drop-in that it does not find": {
        MAIN: f'version = 2\n{TOP}imports = ["conf.d/*.toml"]\n{CRI_2}',
        DROP_IN: f"version = 2\n{CRI_2}",
    },
    "2, drop-ins": {MAIN: f"version = 3\n{TOP}{IMPORTS}{CRI_3}"},
    "2, dotted keys": {
        MAIN: f'version = 3\n{TOP}{CRI_3}containerd.default_runtime_name = "runc"\n'
    },
    "2, the older format": {MAIN: f"version = 2\n{TOP}{CRI_2}"},
}

pytestmark = pytest.mark.parametrize("runtime", ["runc"], indirect=True)


@pytest.fixture
def pod_gets(engine_files, runtime, archive, request):
    """Starts containerd 1 or 2 on today's files, and tells what a pod with a marker can open."""

    def pod_gets(major, *options):
        folder = request.getfixturevalue("newer") / "bin" if major == "2" else "/usr/bin"
        if major == "1" and "/v2 " in run(f"{folder}/containerd", "--version").stdout:
            pytest.skip("this machine has no containerd 1")
        with cri.containerd(folder, archive, *options) as engine:
            container = engine.start("1")
            engine.update(container)
            return engine.minors(container)

    if not shutil.which("containerd"):
        pytest.skip("containerd is not installed")
    return pod_gets


def write(files):
    for path, text in files.items():
        put(ROOT, path, text)


@pytest.mark.parametrize("case", CASES)
def test_pods_start_after_setup_and_after_undoing_an_edited_file(pod_gets, case):
    write(CASES[case])
    gpuhook("setup", "containerd")
    assert pod_gets(case[0]) == [3]
    for path in Path("/etc/containerd").rglob("*.toml"):
        path.write_text(path.read_text() + "\n# mine\n")
    gpuhook("setup", "containerd", "--undo")
    assert pod_gets(case[0]) == []
    for path, text in CASES[case].items():
        assert tomllib.loads(Path(path).read_text()) == tomllib.loads(text)


@pytest.mark.parametrize("major", "12")
def test_the_hook_outlasts_nvidias_runtime(pod_gets, major):
    put(ROOT, "/usr/local/sbin/nvidia-container-runtime", '#!/bin/sh\nexec runc "$@"').chmod(0o755)
    version, table, plugin = (2, CRI_2, V2) if major == "1" else (3, CRI_3, V3)
    theirs = f"version = {version}\n{table}{NVIDIA.format(plugin)}"
    write(
        {
            MAIN: f"version = {version}\n{TOP}{IMPORTS}{table}",
            "/etc/containerd/conf.d/99-nvidia.toml": theirs,
        }
    )
    gpuhook("setup", "containerd")
    assert pod_gets(major) == [3]
    Path("/etc/containerd/conf.d/99-nvidia.toml").unlink()
    assert pod_gets(major) == [3]


@pytest.mark.parametrize("age", ["imports drop-ins", "has a template", "has containerd 1"])
@pytest.mark.parametrize("name", ["k3s", "rke2"])
def test_a_file_that_is_generated_at_each_start(pod_gets, name, age):
    folder = Path(f"/var/lib/rancher/{name}/agent/etc/containerd")
    base = f"version = 2\n{TOP}{CRI_2}" if "1" in age else f"version = 3\n{TOP}{CRI_3}"
    if "imports" in age:
        base = f'imports = ["{folder}/config-v3.toml.d/*.toml"]\n{base}'

    def generate():
        text = next((p.read_text() for p in folder.glob("*.tmpl")), '{{ template "base" . }}')
        return put(folder, "config.toml", text.replace('{{ template "base" . }}', base))

    generate()
    gpuhook("setup", "containerd")
    assert "nothing to change" in gpuhook("setup", "containerd").stdout
    assert pod_gets("1" if "1" in age else "2", "--config", generate()) == [3]
    assert "nothing to change" in gpuhook("setup", "containerd").stdout
    gpuhook("setup", "containerd", "--undo")
    assert generate().read_text() == base and not list(folder.rglob("*gpuhook*"))


def test_config_names_another_file_and_a_running_containerd_names_its_own(pod_gets, archive):
    path = put(ROOT, "/run/elsewhere.toml", f"version = 2\n{TOP}{CRI_2}")
    with cri.containerd("/usr/bin", archive, "--config", path):
        assert str(path) in gpuhook("setup", "containerd", "--dry-run").stdout
    gpuhook("setup", "containerd", "--config", path, "--via", "shim")
    assert pod_gets("1", "--config", path) == [3]


def test_undo_keeps_a_hook_that_someone_added_to_our_base_spec(pod_gets):
    write(CASES["2, drop-ins"])
    gpuhook("setup", "containerd")
    path = Path("/etc/containerd/gpuhook-base-spec.json")
    spec = json.loads(path.read_text())
    spec["hooks"]["createRuntime"].append({"path": "/bin/touch", "args": ["touch", "/run/theirs"]})
    path.write_text(json.dumps(spec))
    assert "base_runtime_spec stays" in gpuhook("setup", "containerd", "--undo").stdout
    assert pod_gets("2") == [] and Path("/run/theirs").exists()


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('disabled_plugins = ["cri"]', "CRI plugin off"),
        (
            f'version = 2\n[{V2}.containerd.runtimes.runc]\nruntime_type = "io.containerd.kata.v2"',
            "no OCI hooks",
        ),
    ],
)
def test_setup_that_could_have_no_effect_fails(engine_files, runtime, text, cause):
    write({MAIN: text})
    result = gpuhook("setup", "containerd", check=False)
    assert result.returncode == 1 and cause in result.stderr and Path(MAIN).read_text() == text


def test_a_new_runtime_does_not_hide_the_built_in_one(pod_gets):
    write({MAIN: f"version = 2\n{TOP}{CRI_2}"})
    gpuhook("setup", "containerd", "--keep-default")
    assert pod_gets("1") == []


def test_what_the_toolkit_has_built_on_ours_outlasts_undo(pod_gets):
    """It makes its runtime as a copy of the default one, with our base spec."""
    write({MAIN: f"version = 2\n{TOP}{CRI_2}"})
    gpuhook("setup", "containerd")
    table = Path(MAIN).read_text().partition(CRI_2)[2]
    write({MAIN: Path(MAIN).read_text() + table.replace(".runc]", ".nvidia]")})
    assert "gpuhook-base-spec.json stays" in gpuhook("setup", "containerd", "--undo").stdout
    assert pod_gets("1") == []


def test_a_runtime_that_is_taken_over_runs_what_the_default_runs(engine_files, runtime):
    table = f'[{V2}.containerd.runtimes.%s]\nruntime_type = "io.containerd.runc.v2"\n'
    text = f'version = 2\n[{V2}.containerd]\ndefault_runtime_name = "crun"\n'
    for name, binary in {"crun": "crun", "nvidia": "nvidia-container-runtime"}.items():
        text += table % name + f'options.BinaryName = "{binary}"\n'
    write({MAIN: text})
    gpuhook("setup", "containerd")
    (plugin,) = tomllib.loads(Path(MAIN).read_text())["plugins"].values()
    binary = plugin["containerd"]["runtimes"]["nvidia"]["options"]["BinaryName"]
    assert "crun version" in run(binary, "--version").stdout


def test_undo_leaves_the_cgroup_driver_of_a_runtime_that_stays(engine_files, runtime):
    write({MAIN: f"version = 2\n[{V2}{RUNC}options.SystemdCgroup = true\n"})
    gpuhook("setup", "containerd", "--nvidia-runtime")
    document = tomlkit.parse(Path(MAIN).read_text())
    (plugin,) = document["plugins"].values()
    plugin["containerd"]["runtimes"]["nvidia"]["options"]["BinaryName"] = "theirs"
    write({MAIN: tomlkit.dumps(document)})
    gpuhook("setup", "containerd", "--undo")
    (plugin,) = tomllib.loads(Path(MAIN).read_text())["plugins"].values()
    assert plugin["containerd"]["runtimes"]["nvidia"]["options"]["SystemdCgroup"]

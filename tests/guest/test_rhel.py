"""RHEL 9's SELinux policy and CRI-O, with every boolean at its default and no module of ours."""

import json
import os
import re
import socket
from contextlib import contextmanager
from pathlib import Path

import grpc
import pytest
from support import cri, nri
from support.container import verdicts
from support.cri import field
from support.device_plugin import CDI_KIND, cdi_spec
from support.hosts import DRIVER, LIBS, install_cuda
from support.images import put
from support.programs import gpuhook, log, run, wait_for

from gpuhook import __version__, sim

ROOT = Path("/")
HOOKS_FILE = Path("/usr/share/containers/oci/hooks.d/nvidia-gpu.json")
CHARTS_FILE = HOOKS_FILE.with_name("gpuhook-chart.json")
CRIO = f"""[crio.image]
pause_image = "{cri.IMAGE}"
pause_command = ""
[crio.runtime]
selinux = true
hostnetwork_disable_selinux = false
default_runtime = "crun"
disable_hostport_mapping = true
"""
RUNTIMES = {"crun": "/usr/bin/crun", "runc": "/usr/sbin/runc"}
NODES = ["/dev/nvidia2", "/dev/nvidiactl", "/dev/nvidia-uvm"]
# Debian's own services are strangers to this policy, and have denials of their own.
OURS = re.compile(r"scontext=\S+:(container\w*|spc|kmod|setfiles|unconfined\w*)_t:")


class Crio(cri.Cri):
    def remove_pod(self):
        """Left to itself, CRI-O gives each container half a minute."""
        for container in self.call("ListContainers", field(1, field(3, self.pods[-1]))).get(1, ()):
            self.call("StopContainer", field(1, cri.fields(container)[1][0]))
        super().remove_pod()


def label(path):
    return os.getxattr(path, "security.selinux").decode().split(":")[2]


def denials():
    return [line for line in run("dmesg", "-c").stdout.splitlines() if OURS.search(line)]


@pytest.fixture(scope="module", autouse=True)
def enforcing(host, archive):
    """Debian does not boot under this policy, so it is enforced from here on."""
    install_cuda("!access(path, R_OK)")
    run("podman", "load", "-i", *Path("/payload/bin").glob("*.oci.tar"))
    for path, kind in {"/proc": "proc_t", "/sys": "sysfs_t", "/run": "var_run_t"}.items():
        run("chcon", "-R", "-t", kind, host.path(path))
    run("chcon", "-R", "system_u:object_r:container_file_t:s0", DRIVER)  # as the operator's pod's
    run("sysctl", "kernel.printk_ratelimit=0")
    run("setenforce", "1")


@pytest.fixture(scope="module")
def engine(enforcing):
    """Each runtime has a handler of its own, and another with the shim in front."""
    text = CRIO
    for name, path in RUNTIMES.items():
        shim = put(ROOT, f"/etc/gpuhook/links/{name}/gpuhook-runc", "")
        shim.unlink()
        shim.symlink_to("/usr/bin/gpuhook-runc")
        shim.with_name("runtime").symlink_to(path)
        for handler, program in {name: path, f"shim-{name}": shim}.items():
            text += f'[crio.runtime.runtimes.{handler}]\nruntime_path = "{program}"\n'
            text += f'runtime_root = "/run/{handler}"\n'
    put(ROOT, "/etc/crio/crio.conf.d/10-test.conf", text)
    Path("/etc/cdi").mkdir(exist_ok=True)
    run("systemctl", "start", "crio", timeout=300)
    assert ":container_runtime_t:" in run("ps", "-Z", "-C", "crio").stdout
    return Crio("/run/crio/crio.sock")


@pytest.fixture(scope="class", params=["in a container", "on the host"])
def driver(request, enforcing):
    """The folder of its libraries."""
    if request.param == "in a container":
        yield LIBS
        return
    run("sh", "-c", f"tar -C {DRIVER} -c usr etc | tar -C / -x --no-overwrite-dir")
    run("sh", "-c", "restorecon -F /usr/lib/*/lib*[nc][vu]* /usr/bin/nvidia-smi")
    os.rename(DRIVER, f"{DRIVER}.away")
    yield LIBS.removeprefix(DRIVER)
    os.rename(f"{DRIVER}.away", DRIVER)


@pytest.fixture
def no_denial():
    denials()
    yield
    assert denials() == []


@pytest.fixture
def without_hooks_d():
    text = HOOKS_FILE.read_text()
    HOOKS_FILE.unlink()
    yield
    HOOKS_FILE.write_text(text)


def assert_served(engine, *markers, handler, **traits):
    pod = engine.pod(handler=handler, parent="system.slice")
    try:
        container = engine.start(*markers, pod=pod, env=["NVIDIA_GDRCOPY=enabled"], **traits)
        script = "cat /proc/self/attr/current; echo; probe dlopen libcuda.so.1; "
        script += f"probe open {' '.join(NODES)} /dev/gdrdrv /probe/03"
        context, library, *opened = engine.execute(container, "sh", "-c", script).splitlines()
        assert ":container_t:" in context and library.startswith("/usr/lib/")
        assert verdicts(" ".join(opened)) == [True] * 4 + [False]
        assert [e["event"] for e in log() if e.get("container") == container.decode()] == [
            "granted"
        ]
    finally:
        engine.remove_pod()


def by_cdi(name):
    return field(17, field(1, name))


@contextmanager
def charts_pod(engine, mode):
    """As the chart's DaemonSet describes it."""
    words = ["pod", "--", f"--mode={mode}", "--cdi-hook=/usr/bin/nvidia-ctk"]
    more = field(2, field(1, f"localhost/gpuhook:{__version__}"))
    more += b"".join(field(4, word) for word in words)
    env = ["GPUHOOK_HOST_FOLDER=/var/lib/gpuhook/pods", f"POD_UID={os.urandom(4).hex()}"]
    connections = len(nri.events("connected"))
    pod = engine.pod(privileged=True, parent="system.slice", host_pid=True)
    engine.start(pod=pod, privileged=True, host_pid=True, env=env, more=more)
    try:
        wait_for(lambda: len(nri.events("connected")) > connections, 240)
        yield
    finally:
        engine.remove_pod()


@pytest.mark.usefixtures("driver", "no_denial")
class TestEachWayIn:
    def test_hooks_d(self, engine):
        for runtime in RUNTIMES:
            assert_served(engine, "0", handler=runtime)

    def test_the_shim(self, engine, without_hooks_d):
        for runtime in RUNTIMES:
            assert_served(engine, "0", handler=f"shim-{runtime}")

    def test_our_cdi_spec(self, engine, without_hooks_d):
        gpuhook("cdi", "generate")
        for runtime in RUNTIMES:
            assert_served(engine, handler=runtime, more=by_cdi("nvidia.com/gpu=0"))

    def test_the_chart(self, engine, driver, without_hooks_d):
        with charts_pod(engine, "hook"):
            wait_for(CHARTS_FILE.exists, 60)
            for runtime in RUNTIMES:
                assert_served(engine, "0", handler=runtime)
        for runtime in RUNTIMES:  # its pod has gone, and the engine calls its copy
            assert_served(engine, "0", handler=runtime)
        with charts_pod(engine, "plugin"):
            wait_for(lambda: not CHARTS_FILE.exists(), 60)
            for runtime in RUNTIMES:
                assert_served(engine, "0", handler=runtime)
        devices = {"0": NODES[:1]}
        spec = cdi_spec(devices, f"{driver}/libcuda.so.{sim.VERSION}", "/usr/bin/nvidia-ctk")
        put(ROOT, "/etc/cdi/plugin.json", json.dumps(spec))
        for runtime in RUNTIMES:
            assert_served(engine, handler=runtime, more=by_cdi(f"{CDI_KIND}=0"))


def findings():
    found = json.loads(gpuhook("doctor", "--json", check=False).stdout)["findings"]
    return [(f["verdict"], f["message"]) for f in found if f["check"] == "selinux"]


def test_verify_and_doctor_pass_where_a_confined_pod_works(no_denial):
    said = gpuhook("verify", "--compute", check=False, timeout=1200).stdout
    assert " 0 failed" in said and ":container_t:" in said, said[:2000]
    assert [verdict for verdict, _ in findings()] == ["ok"]


def test_verify_and_doctor_fail_where_it_does_not(engine):
    """A driver container without `level: s0` has categories of its own."""
    run("chcon", "-R", "-l", "s0:c1,c2", LIBS)
    try:
        with pytest.raises(AssertionError):
            assert_served(engine, "0", handler="crun")
        assert any(verdict == "fail" and "libcuda" in text for verdict, text in findings())
        assert not json.loads(gpuhook("verify", "--json", check=False, timeout=1200).stdout)["ok"]
    finally:
        run("chcon", "-R", "-l", "s0", LIBS)


def test_doctor_looks_at_a_running_containers_nodes(engine):
    """This one has the host's /dev, where we put no node."""
    gpuhook("watch", "--once")
    volume = field(7, field(1, "/dev"), field(2, "/dev"))
    container = engine.start("0", pod=engine.pod(parent="system.slice"), more=volume)
    assert engine.execute(container, "probe", "open", "/dev/nvidia2") == "13"
    assert any(verdict == "fail" and "/dev/nvidia2" in text for verdict, text in findings())
    engine.remove_pod()


def test_a_link_in_a_nodes_place_does_not_fail_doctor(engine):
    container = engine.start("0", pod=engine.pod(parent="system.slice"))
    assert engine.execute(container, "sh", "-c", "ln -sf /etc/shadow /dev/nvidia2") == ""
    assert [verdict for verdict, _ in findings()] == ["ok"]
    engine.remove_pod()


def test_the_hosts_nodes_get_the_label_of_their_path(engine, no_denial):
    run("sh", "-c", "rm -f /dev/nvidia[0-9]* /dev/nvidia-uvm*")
    assert_served(engine, "0", handler="crun")
    made = Path("/dev").glob("nvidia*")
    assert {label(path) for path in made if path.is_char_device()} == {"xserver_misc_device_t"}


def test_a_denied_modprobe_is_quoted(engine, host):
    """A driver container's modules have a container's label, which the kernel does not load."""
    release = os.uname().release
    (module,) = Path("/lib/modules", release).rglob("dummy.ko*")
    ours = put(Path(DRIVER), f"/lib/modules/{release}/nvidia-uvm{''.join(module.suffixes)}", "")
    ours.write_bytes(module.read_bytes())
    run("depmod", "-b", DRIVER, check=False)
    major = host.majors.pop("nvidia-uvm")
    host.publish_majors()
    try:
        with pytest.raises(grpc.RpcError):
            engine.start("0", pod=engine.pod(parent="system.slice"))
        assert "modprobe: " in log()[-1]["reason"] and "Permission denied" in log()[-1]["reason"]
    finally:
        host.majors["nvidia-uvm"] = major
        host.publish_majors()
        engine.remove_pod()


def test_doctor_tells_whether_the_persistence_daemon_can_be_reached(engine):
    path = put(ROOT, "/run/nvidia-persistenced/socket", "")
    path.unlink()
    with socket.create_server(str(path), family=socket.AF_UNIX):
        path.chmod(0o777)
        run("restorecon", "-RF", path.parent)
        container = engine.start("0", pod=engine.pod(parent="system.slice"))
        assert engine.execute(container, "probe", "connect", str(path)) == "13"
        assert any(verdict == "warn" and str(path) in text for verdict, text in findings())
    path.unlink()
    engine.remove_pod()


def test_the_one_file_that_checks_a_machine(no_denial):
    result = run("sh", *Path("/payload/bin").glob("*.check"), check=False, timeout=1200)
    assert result.returncode == 0 and "a repair          pass" in result.stdout, result.stdout

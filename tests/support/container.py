"""Real containers for tests. Each runs a shell that the test talks to."""

import errno
import itertools
import json
import os
import select
import shlex
import shutil
import stat
import struct
import subprocess
import time
from contextlib import ExitStack
from pathlib import Path

from gpuhook.apply.cgroup.group import MOUNT as CGROUPS
from gpuhook.apply.cgroup.group import is_unified
from gpuhook.base import linux
from gpuhook.base.linux import bpf
from gpuhook.base.linux.mounts import mounted
from gpuhook.diagnose import containers
from gpuhook.diagnose.containers import marker

from .programs import CDI_HOOK, hook_entry, log, run

ALLOW_ALL = [{"allow": True, "access": "rwm"}]
USER_MAP = [{"containerID": 0, "hostID": 1000000, "size": 65536}]
# A real driver is in every procfs; the simulated one has to be put in the container's.
_SCRIPT = 'read -r state; pid=${state#*\\"pid\\":}; exec nsenter -m -t ${pid%%,*} '
_SCRIPT += 'busybox mount --bind /proc/driver "$PWD/rootfs/proc/driver"'
SHOW_SIMULATED_PROCFS = {"path": "/bin/sh", "args": ["sh", "-c", _SCRIPT]}
_numbers = itertools.count()


def volume(source, destination, *options):
    return {
        "destination": destination,
        "type": "bind",
        "source": str(source),
        "options": ["rbind", *options],
    }


class Refused(AssertionError):
    pass


class Container:
    """Made in two steps, so that a test can change `config` and `rootfs` before `start`."""

    def __init__(self, scratch, image, runtime, markers=(), env=(), stage="createRuntime"):
        self.id = f"gpuhook-test-{os.getpid()}-{next(_numbers)}"
        self.runtime = list(runtime)
        self.bundle = scratch / self.id
        self.rootfs = self.bundle / "rootfs"
        self.cleanup = ExitStack()
        self.shell = None
        for name in ("rootfs", "upper", "work"):
            (self.bundle / name).mkdir(parents=True)
        self.cleanup.callback(shutil.rmtree, self.bundle)
        layers = f"lowerdir={image},upperdir={self.bundle}/upper,workdir={self.bundle}/work"
        self.cleanup.enter_context(mounted("overlay", self.rootfs, "overlay", layers))
        self.config = containers.config(["/bin/sh"], list(env), list(markers))
        self.config["hooks"] = {stage: [hook_entry(stage)]} if stage else {}
        self.config["linux"]["cgroupsPath"] = f"/{self.id}"
        if "--systemd-cgroup" in self.runtime:
            self.config["linux"]["cgroupsPath"] = f"system.slice:test:{self.id}"

    def with_capabilities(self, *names):
        sets = ("bounding", "effective", "permitted")
        self.config["process"]["capabilities"] = {
            kind: [f"CAP_{n}" for n in names] for kind in sets
        }
        return self

    def privileged(self):
        self.config["linux"]["resources"]["devices"] = list(ALLOW_ALL)
        self.config["linux"]["maskedPaths"] = []
        return self.with_capabilities("SYS_ADMIN")

    def restricted(self):
        self.config["process"]["user"] = {"uid": 1000, "gid": 1000}
        self.config["process"]["noNewPrivileges"] = True
        self.config["root"]["readonly"] = True
        return self

    def in_user_namespace(self):
        self.config["linux"]["namespaces"].append({"type": "user"})
        self.config["linux"] |= {"uidMappings": USER_MAP, "gidMappings": USER_MAP}
        return self.owned_by(USER_MAP[0]["hostID"])

    def owned_by(self, uid):
        for path in [self.rootfs, *self.rootfs.rglob("*")]:
            if path.is_dir() and not path.is_symlink():
                os.chown(path, uid, uid)
        return self

    def with_simulated_procfs(self):
        self.config["hooks"]["prestart"] = [SHOW_SIMULATED_PROCFS]
        return self

    def with_mount(self, mount):
        self.config["mounts"].append(mount)
        return self

    def with_device(self, path, major, minor, access="rw", **fields):
        numbers = {"type": "c", "major": major, "minor": minor}
        self.config["linux"].setdefault("devices", []).append(
            {"path": path, "uid": 0, "gid": 0} | numbers | fields
        )
        if access:
            self.config["linux"]["resources"]["devices"].append(
                {"allow": True, "access": access} | numbers
            )
        return self

    def call(self, *words, **options):
        return run(*self.runtime, *words, **options)

    def write_config(self):
        (self.bundle / "config.json").write_text(json.dumps(self.config))
        return self

    def start(self, **options):
        self.write_config()
        self.cleanup.callback(self.delete)
        began = time.perf_counter()
        self.shell = subprocess.Popen(
            [*self.runtime, "create", "--bundle", self.bundle, self.id],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            **options,
        )
        with open(linux.pidfd_open(self.shell.pid)) as process:  # wait(timeout) would poll
            select.select([process], [], [], 120)
        self.create_seconds = time.perf_counter() - began
        if self.shell.wait(1):
            self.delete_only()
            raise Refused(self.shell.stdout.read())
        self.call("start", self.id)
        self.sh("true")
        return self

    def restart(self, *markers):
        """On the files that it left, as after a restart or a commit, with these markers instead."""
        if self.shell:
            self.delete()
        mounts = [mount for mount in self.config["mounts"] if mount["source"] != "/dev/null"]
        self.config["mounts"] = mounts + [marker(name) for name in markers]
        return self.start()

    def refusal(self):
        """The reason that gpuhook logs for refusing this container."""
        try:
            self.start()
        except Refused as error:
            assert "Traceback" not in str(error)
            assert log() and log()[-1]["event"] == "refused", str(error)
            return log()[-1]["reason"]
        raise AssertionError("the container started")

    def sh(self, script, check=True):
        self.shell.stdin.write(f'{{ {script}\n}} </dev/null 2>&1; echo "\n@done $?"\n')
        self.shell.stdin.flush()
        lines = []
        while not (line := self.shell.stdout.readline()).startswith("@done"):
            assert line, f"the container ended: {lines}"
            lines.append(line)
        output = "".join(lines).strip()
        assert not check or line.split()[1] == "0", f"{script}: {output}"
        return output

    def exists(self, path):
        return self.sh(f"test -e {shlex.quote(path)} && echo yes", check=False) == "yes"

    def node(self, major, minor, kind=stat.S_IFCHR):
        """A node that the image brought, as a tenant could."""
        path = f"/probe/{kind}-{major}-{minor}"
        if not (self.rootfs / path[1:]).exists():
            os.mknod(self.rootfs / path[1:], kind, os.makedev(major, minor))
            (self.rootfs / path[1:]).chmod(0o666)
        return path

    def opens(self, *devices, by_exec=False):
        """Whether the kernel lets each path, or (major, minor), be opened."""
        paths = [d if isinstance(d, str) else self.node(*d) for d in devices]
        if by_exec:
            output = self.call("exec", self.id, "probe", "open", *paths).stdout
        else:
            output = self.sh(shlex.join(["probe", "open", *paths]))
        return verdicts(output)

    def minors(self, count=8):
        """The minors of the NVIDIA GPUs that it can open."""
        paths = [self.node(195, minor) for minor in range(count)]
        return open_minors(self.sh(shlex.join(["probe", "open", *paths])))

    def dlopen(self, name):
        return self.sh(f"probe dlopen {name}").splitlines()[-1]

    def state(self):
        return json.loads(self.call("state", self.id).stdout)

    def update(self, resources):
        self.call("update", "--resources", "-", self.id, input=json.dumps(resources))

    def delete_only(self):
        self.call("delete", "--force", self.id, check=False)

    def delete(self):
        self.delete_only()
        self.shell.stdin.close()
        self.shell.stdout.close()


def verdicts(output):
    """ENXIO: allowed, with no driver behind the node (EIO: a decoy). EPERM: denied."""
    numbers = [int(word) for word in output.split()]
    assert set(numbers) <= {0, errno.EIO, errno.ENXIO, errno.ENODEV, errno.EPERM}, [
        os.strerror(n) for n in numbers
    ]
    return [number != errno.EPERM for number in numbers]


def open_minors(output):
    """From what `probe open` printed for the nodes of minors 0, 1, 2 and so on."""
    return [minor for minor, allowed in enumerate(verdicts(output)) if allowed]


def deny_major(major):
    """A device filter that denies one major and allows the rest."""
    load_major, allow, skip_unless = (0x61, 0x12, 4, 0), (0xB7, 0, 0, 1), (0x55, 2, 1, major)
    deny, end = (0xB7, 0, 0, 0), (0x95, 0, 0, 0)
    return b"".join(struct.pack("<BBhi", *op) for op in (load_major, allow, skip_unless, deny, end))


def apply_cdi(config, spec, name):
    """What an engine does with a CDI device, before it calls the runtime."""
    (device,) = [device for device in spec["devices"] if device["name"] == name]
    for edits in (spec["containerEdits"], device["containerEdits"]):
        config["process"]["env"] += edits.get("env", [])
        for mount in edits.get("mounts", []):
            paths = {"source": mount["hostPath"], "destination": mount["containerPath"]}
            config["mounts"].append(
                paths | {k: mount[k] for k in ("options", "type") if k in mount}
            )
        for node in edits.get("deviceNodes", []):
            numbers = {"type": "c", "major": node["major"], "minor": node.get("minor", 0)}
            config["linux"].setdefault("devices", []).append(
                {"path": node["path"], "fileMode": 0o666} | numbers
            )
            config["linux"]["resources"]["devices"].append(
                {"allow": True, "access": "rwm"} | numbers
            )
        for hook in edits.get("hooks", []):
            entry = {key: value for key, value in hook.items() if key != "hookName"}
            config["hooks"].setdefault(hook["hookName"], []).append(entry)


def with_hooks(container, *lines, path=CDI_HOOK):
    """As a CDI spec of NVIDIA's calls its hook."""
    hooks = container.config["hooks"].setdefault("createContainer", [])
    for line in lines:
        name = os.path.basename(path)
        hooks.append({"path": path, "args": [name, *line.split()], "env": ["NVIDIA_CTK_DEBUG=0"]})
    return container


def assert_rules_outlast_a_new_root(container):
    """Its only process moves to mounts of its own, without /dev. It has 195:2 and 399:7."""
    paths = [container.node(*pair) for pair in ((195, 2), (399, 7), (195, 0))]
    container.start().shell.stdin.write("exec unshare -m sh\n")
    container.shell.stdin.flush()
    time.sleep(0.5)
    container.sh("true")
    container.shell.stdin.write(f"umount -l /dev; sleep 1; probe open {' '.join(paths)}\n")
    container.shell.stdin.flush()
    assert verdicts("".join(container.shell.stdout.readline() for _ in paths)) == [
        True,
        True,
        False,
    ]


def is_whole(container, minor=2):
    return container.minors() == [minor] and container.dlopen("libcuda.so.1") != "missing"


GPU_BY_ENV = ["NVIDIA_VISIBLE_DEVICES=all"]


def revoke(container):
    """As when a runtime applies its own list again."""
    if is_unified():
        group = os.open(f"{CGROUPS}/{container.id}", os.O_RDONLY)
        bpf.prog_attach(group, bpf.prog_load(deny_major(195), "revoker"))
    else:
        Path(CGROUPS, "devices", container.id, "devices.deny").write_text("c 195:2 rwm")

"""Fuzz one of our parsers: fuzz.py TARGET [OPTIONS OF LIBFUZZER]. A Refusal is a fine answer."""

import contextlib
import json
import os
import sys
import tempfile
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["gpuhook"]):
    from gpuhook import sim
    from gpuhook.base import elf, ldcache, linux
    from gpuhook.core import requests
    from gpuhook.core.admit import admit
    from gpuhook.diagnose import containers
    from gpuhook.host import Host
    from gpuhook.host.store import Store
    from gpuhook.model.errors import Refusal
    from gpuhook.nri import translate, wire
    from gpuhook.nri.schema import messages
    from gpuhook.oci import arguments
    from gpuhook.oci.bundle import to_spec
    from gpuhook.sim.library import shared_object
    from gpuhook.vendors import drm  # noqa: F401
    from gpuhook.vendors.nvidia import features, mig, nvml, planning, requirements  # noqa: F401

work = tempfile.TemporaryDirectory()
host = sim.SimulatedHost(Path(work.name)).with_nvidia([1, 0])
host.add_mig_device(0, 1)
host.write("/etc/gpuhook/config.toml", 'trust_env = "always"')
host.write("/sys/class/kfd/kfd/topology/nodes/1/properties", "drm_render_minor 130\nunique_id 77\n")
nvml.ask = lambda *_, **__: ({}, "not asked")  # a child for each input would take all the time
memory = linux.memfd_create("elf")
PROCFS = [
    path for top in ("proc", "sys") for path in sorted(host.path(top).rglob("*")) if path.is_file()
]


def plan(config):
    with contextlib.suppress(Refusal):
        here = Host(Store(f"{work.name}/run/gpuhook"), prefix=work.name)
        made = admit(to_spec(config, "/config.json"), here).plan
        for major, minor in made.numbers() if made else ():
            assert 0 <= major < 4096 and 0 <= minor < 1 << 20


def loader_cache(data):
    cache = ldcache.Cache(data)
    cache.lookup("libcuda.so.1")
    merged = cache.merged([("libcuda.so.1", 0x303, "/a"), ("libb.so.10", 3, "/b")], [])[0]
    assert ldcache.Cache(merged).count >= 2 and len(merged) < 3 * len(data) + 300


def elf_file(data):
    os.ftruncate(memory, 0)
    os.pwrite(memory, data, 0)
    elf.read(memory)


def procfs(data):
    path = PROCFS[sum(data[:1]) % len(PROCFS)]
    original = path.read_bytes()
    path.write_bytes(data[1:])
    config = containers.config(
        [], ["NVIDIA_MIG_CONFIG_DEVICES=all", "AMD_VISIBLE_DEVICES=0"], ["all", "imex/1"]
    )
    config["process"]["capabilities"] = {"bounding": ["CAP_SYS_ADMIN"]}
    plan(config)
    path.write_bytes(original)


def requests(data):
    try:
        config = json.loads(data)
    except ValueError, RecursionError:
        value = data.decode(errors="surrogateescape")
        for name in ("AMD_VISIBLE_DEVICES", "NVIDIA_VISIBLE_DEVICES"):
            plan(containers.config([], [f"{name}={value}"], []))
        config = containers.config([], [], ["0", value])
    plan(config)


def requirement(data):
    """More facts can settle an open verdict, and never overturn one."""
    rule, some = data.decode(errors="surrogateescape"), {"driver": "550.54.15", "brand": "tesla"}
    try:
        partial = requirements.evaluate(rule, some.get)
        whole = requirements.evaluate(rule, (some | {"cuda": "12.4", "arch": "8.0"}).get)
    except ValueError as error:
        assert str(error)[0] in "'\""  # a malformed term, quoted
        return
    assert whole is not None and partial in (None, whole)


def runc_arguments(data):
    words = os.fsdecode(data).split("\0")
    call = arguments.parse(list(words))
    assert call.words == words
    assert all(words[call.places[name]].endswith(value) for name, value in call.options.items())


def nri_frames(data):
    """However the bytes are cut, the same messages come of them."""

    def read(size):
        reader, found = wire.Reader(), []
        with contextlib.suppress(wire.Broken):
            for at in range(0, len(data), size):
                for *place, message in reader.feed(data[at : at + size]):
                    found.append((place, message.SerializeToString()))
                    creation = wire.parse(messages.Subject, message.payload)
                    requests.read(translate.to_spec(creation.pod, creation.container))
        return found

    assert read(7) == read(len(data) + 1)


creation = messages.Subject(container={"env": [b"A=b"], "mounts": [{"source": b"/dev/null"}]})
call = wire.pack(wire.THEIR_CALLS, 1, messages.Call(payload=creation.SerializeToString()))
small = containers.config([], ["NVIDIA_VISIBLE_DEVICES=0"], ["1"]) | {"hooks": {}}
small["linux"]["devices"] = [{"type": "c", "major": 195, "minor": 0}]
SEEDS = {
    nri_frames: [call * 2],
    loader_cache: [
        Path("/etc/ld.so.cache").read_bytes(),
        ldcache.Cache(b"").merged([("liba.so", 3, "/a")], [])[0],
        ldcache.OLD_MAGIC + bytes(40),
    ],
    elf_file: [shared_object("a", ("b",), machine, b"{}") for machine in (0, 3)],
    procfs: [bytes([index]) + path.read_bytes()[:600] for index, path in enumerate(PROCFS)],
    requests: [
        json.dumps(small).encode(),
        b"0,0:1",
        f"MIG-{sim.uuid(0)}/1/0".encode(),
        b"0000:10:00.0",
        b"cdi/nvidia.com/gpu=0",
        b"0-0,0x4d",
        b"imex/1",
    ],
    requirement: [b"cuda>=12.4 brand=tesla,driver>=470,driver<471 arch!=8.0"],
    runc_arguments: [b"--root\0r\0--log=x\0run\0-db\0B\0--\0id", b"update\0--resources=-\0id"],
}

(target,) = [function for function in SEEDS if function.__name__ == sys.argv[1]]
corpus = Path(work.name, "corpus")
corpus.mkdir()
for number, seed in enumerate(SEEDS[target]):
    (corpus / str(number)).write_bytes(seed)
atheris.Setup([sys.argv[0], *sys.argv[2:], str(corpus)], atheris.instrument_func(target))
atheris.Fuzz()

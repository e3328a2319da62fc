"""The tarball, and the OCI image."""

import gzip
import hashlib
import json
import os
import sys

import binaries
import components
from common import GO_ARCH, VERSION, copy, run_with_tools, write, write_tar

from gpuhook.base import launchers

MAX_TARBALL = 30 << 20
OCI = "application/vnd.oci.image"


def tarball(build):
    path = build.output / f"{build.name}.tar.gz"
    write_tar(path, "w:gz", build.folder, build.name, compresslevel=6)
    if path.stat().st_size > MAX_TARBALL:
        path.unlink()
        sys.exit(f"{path.name} would be larger than {MAX_TARBALL >> 20} MiB")
    return [path]


def image(build):
    """The build at /opt/gpuhook, and a C library. It has no shell."""
    root, layout = build.work / "image", build.work / "layout"
    (glibc,) = components.conda("image", build)
    (source,) = glibc.folder.glob("*/sysroot/lib64")
    for place in (binaries.LOADERS[build.arch], *(f"lib64/{n}" for n in binaries.GLIBC_PARTS)):
        copy(source / os.path.basename(place), root / place)
    copy(build.folder, root / "opt/gpuhook")
    components.credit([glibc], root / "opt/gpuhook/share/licenses")
    run_with_tools("sbom.py", share := root / "opt/gpuhook/share")
    copy(share / "gpuhook/sbom.cdx.json", build.output / f"{build.name}.oci.cdx.json")
    for program in launchers.PROGRAMS:
        text = launchers.without_shell(program, "/opt/gpuhook/python/bin/python3")
        write(root / "usr/bin" / program, text, 0o755)
    (root / "tmp").mkdir()

    def blob(kind, data):
        digest = hashlib.sha256(data).hexdigest()
        write(layout / "blobs/sha256" / digest, data)
        return {"mediaType": f"{OCI}.{kind}", "digest": f"sha256:{digest}", "size": len(data)}

    files = write_tar(build.work / "layer.tar", "w", root, ".").read_bytes()
    layer = blob("layer.v1.tar+gzip", gzip.compress(files, 6, mtime=0))
    platform = {"architecture": GO_ARCH[build.arch], "os": "linux"}
    settings = platform | {
        "config": {"Entrypoint": ["/usr/bin/gpuhook"], "Env": ["PATH=/usr/bin"]},
        "rootfs": {"type": "layers", "diff_ids": [f"sha256:{hashlib.sha256(files).hexdigest()}"]},
    }
    config = blob("config.v1+json", json.dumps(settings).encode())
    manifest = {"schemaVersion": 2, "mediaType": f"{OCI}.manifest.v1+json", "config": config}
    entry = blob("manifest.v1+json", json.dumps(manifest | {"layers": [layer]}).encode())
    name = f"localhost/gpuhook:{VERSION}"
    names = {"io.containerd.image.name": name, "org.opencontainers.image.ref.name": name}
    config_path, layer_path = (f"blobs/{b['digest'].replace(':', '/')}" for b in (config, layer))
    for file, content in {
        "oci-layout": {"imageLayoutVersion": "1.0.0"},
        "index.json": {
            "schemaVersion": 2,
            "manifests": [entry | {"platform": platform, "annotations": names}],
        },
        # What `docker load` reads.
        "manifest.json": [{"Config": config_path, "RepoTags": [name], "Layers": [layer_path]}],
    }.items():
        write(layout / file, json.dumps(content))
    return [write_tar(build.output / f"{build.name}.oci.tar", "w", layout, "")]

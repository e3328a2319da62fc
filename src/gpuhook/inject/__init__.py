"""The applier: carries a plan out inside a container. It knows nothing of vendors."""

from .. import linux
from ..bundle import Bundle
from ..plan import Plan
from . import nodes, trees
from .container import Container
from .image import FOLDER


def apply(
    plan: Plan, container: Container, bundle: Bundle, rootless: bool, privileged: bool
) -> None:
    if plan.driver.mounts:
        from . import driver  # no imports work inside the container
    # Mounts over /proc stop a nested sandbox from mounting its own, so an unmasked one stays so.
    procfs = plan.procfs if bundle.get(list, "linux", "maskedPaths") else {}
    binds = nodes.host_nodes(plan) if rootless else {}
    sources = trees.open_sources(plan.driver)
    procfs_sources = {path: trees.open_sources(tree) for path, tree in procfs.items()}
    with container as image:
        nodes.place(plan, container, binds, privileged)
        if plan.driver.mounts:
            if driver.is_present(image):
                return  # registered twice, say in hooks.d and in a CDI spec
            driver.add(plan, container, sources)
        for path, tree in procfs.items():
            try:
                target = linux.openat2(image.root, path[1:], FOLDER, linux.RESOLVE_NO_SYMLINKS)
            except OSError:  # no /proc, or this part of it is masked already
                continue
            linux.move_mount(tmpfs := container.new_tmpfs(), target)
            trees.fill(tmpfs, tree, procfs_sources[path])

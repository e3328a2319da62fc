"""AMD GPUs and their partitions, as the KFD topology has them, in the order of AMD's tools."""

from ...host import Host
from .. import drm_minor
from .gpu import DrmGpu

TOPOLOGY = "/sys/class/kfd/kfd/topology/nodes"
ON_PCI = "/sys/module/amdgpu/drivers/pci:amdgpu"
PLATFORM = "/sys/devices/platform"


def find(host: Host) -> list[DrmGpu]:
    cards = {name: host.names(f"{ON_PCI}/{name}/drm") for name in host.names(ON_PCI) if ":" in name}
    partitions = [
        host.names(f"{PLATFORM}/{name}/drm")
        for name in host.names(PLATFORM)
        if name.startswith("amdgpu_xcp")  # followed by "_N" or ".N"
    ]
    siblings = {name: nodes for nodes in (*cards.values(), *partitions) for name in nodes}
    owners = {name: address for address, nodes in cards.items() for name in nodes}
    found = []
    unreadable = False
    for node in host.names(TOPOLOGY):
        rows = [line.split() for line in host.text(f"{TOPOLOGY}/{node}/properties").splitlines()]
        facts = {row[0]: int(row[1]) for row in rows if len(row) == 2 and row[1].isdecimal()}
        unreadable |= not facts
        if minor := facts.get("drm_render_minor"):  # CPUs have 0
            render, location = f"renderD{minor}", facts.get("location_id", 0)
            # A partition's number stands in the function's bits.
            address = (
                f"{facts.get('domain', 0):04x}:{location >> 8 & 255:02x}:{location >> 3 & 31:02x}.0"
            )
            unique = hex(facts["unique_id"]) if facts.get("unique_id") else ""
            model = f"gfx target {facts.get('gfx_target_version', 'unknown')}"
            nodes = siblings.get(render, [render])
            gpu = DrmGpu("amd", unique, owners.get(render, address), model, nodes)
            gpu.on_pci = render in owners
            found.append(gpu)
    found.sort(key=lambda gpu: (gpu.address, max(drm_minor(name) or 0 for name in gpu.nodes)))
    # Past a GPU that we could not read, an index might name its neighbour: give none.
    gaps = set(cards) - {gpu.address for gpu in found if gpu.on_pci} if unreadable else set()
    for index, gpu in enumerate(found):
        gpu.index = "" if gaps and gpu.address >= min(gaps) else str(index)
    return found

"""A GPU that is reached through DRM nodes."""

from ...model.plan import Gpu
from .. import drm_minor


class DrmGpu(Gpu):
    def __init__(self, vendor: str, uuid: str, address: str, model: str, nodes: list[str]) -> None:
        super().__init__(vendor, "", uuid, address, model)
        self.nodes = {name: minor for name in nodes if (minor := drm_minor(name)) is not None}
        self.on_pci = True  # false for a partition, which has no by-path name of its own

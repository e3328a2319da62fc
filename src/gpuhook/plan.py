"""What a container is to receive, as plain data. Vendors fill it in; the applier carries it out."""

from .fastjson import Json

HOME = "/usr/lib/gpuhook"


class Gpu:
    def __init__(self, vendor: str, index: str, uuid: str, address: str, model: str) -> None:
        self.vendor = vendor
        self.index = index
        self.uuid = uuid  # empty where the driver gives none
        self.address = address
        self.model = model
        self.slice = ""  # a MIG device's "gi/ci"

    @property
    def name(self) -> str:
        """The same for every grant of this device, however it was asked for."""
        if self.vendor != "nvidia":
            return f"{self.vendor}:{self.index or self.address}"
        whole = self.uuid or self.address
        return f"MIG-{whole}/{self.slice}" if self.slice else whole


class Tree:
    """A read-only tmpfs of our own. Keys are paths inside it."""

    def __init__(self) -> None:
        self.files: dict[str, bytes] = {}
        self.links: dict[str, str] = {}
        self.mounts: dict[str, str] = {}  # read-only binds of host paths
        self.shared: dict[str, str] = {}  # writable binds of host folders


class Plan:
    def __init__(self) -> None:
        self.gpus: list[Gpu] = []
        self.nodes: dict[str, tuple[int, int]] = {}  # path: major, minor
        self.node_links: dict[str, str] = {}
        self.device_roots = [""]  # where the host's own nodes are, for engines that cannot mknod
        self.driver_version = ""
        self.driver = Tree()  # mounted at HOME
        self.procfs: dict[str, Tree] = {}  # mounted over these folders of /proc
        # A path in `driver`, and places for a link to it: the first free one is used.
        self.exports: dict[str, list[str]] = {}
        # Name, loader cache flags, and folder: relative in `driver`, absolute in the image.
        self.libraries: list[tuple[str, int, str]] = []
        self.image_needs: dict[str, str] = {}  # libraries that the image must bring, and what for
        self.notes: list[str] = []

    def share(self, path: str, source: str, places: list[str]) -> None:
        """A host file at `path` in the driver's tree, and a link to it in the image."""
        self.driver.mounts[path] = source
        self.exports[path] = places

    def generate(self, place: str, text: str) -> None:
        self.driver.files[place[1:]] = text.encode()
        self.exports[place[1:]] = [place]

    def view_of(self, folder: str) -> Tree:
        return self.procfs.setdefault(folder, Tree())

    def numbers(self) -> list[tuple[int, int]]:
        """The devices that the cgroup must allow: exactly those of the nodes."""
        return sorted(set(self.nodes.values()))

    def rules(self) -> list[Json]:
        return [
            {"allow": True, "type": "c", "major": major, "minor": minor, "access": "rwm"}
            for major, minor in self.numbers()
        ]

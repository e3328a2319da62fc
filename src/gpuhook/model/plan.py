"""What a container is to receive, as plain data. Vendors fill it in; the applier carries it out."""

from .errors import Note
from .rules import Numbers, Pair

HOME = "/usr/lib/gpuhook"
LIB = "$LIB"  # at the start of a place: the folder in which this image keeps its libraries
LIB32 = "$32"


class Gpu:
    def __init__(self, vendor: str, index: str, uuid: str, address: str, model: str) -> None:
        self.vendor = vendor
        self.index = index  # empty where a neighbour's place in the order is unknown
        self.uuid = uuid  # empty where the driver gives none
        self.address = address
        self.model = model
        self.slice = ""  # which part of the GPU it is, if not the whole
        self.lasting_id = address  # names the same device after a reload of the driver

    @property
    def name(self) -> str:
        """The same for every grant of this device, however it was asked for."""
        return f"{self.vendor}:{self.index or self.address}"


class Tree:
    """A read-only tmpfs of our own. Keys are paths inside it."""

    def __init__(self) -> None:
        self.files: dict[str, bytes] = {}
        self.links: dict[str, str] = {}
        self.mounts: dict[str, str] = {}  # read-only binds of host paths
        self.shared: dict[str, str] = {}  # writable binds of host folders
        self.covers: dict[str, str] = {}  # places in the image, and the file or link to mount there

    def cover(self, place: str, content: str | bytes) -> None:
        """With a link's target, or with a file's data."""
        self.covers[place] = path = f"covers/{len(self.files) + len(self.links)}"
        if isinstance(content, str):
            self.links[path] = content
        else:
            self.files[path] = content


class HostNode:
    """A node that the host itself lacks."""

    def __init__(self, numbers: Pair, mode: int, owner: tuple[int, int] = (0, 0)) -> None:
        self.numbers = numbers
        self.mode = mode
        self.owner = owner


class Plan:
    def __init__(self) -> None:
        # What the host needs first. With modules to load, the rest of the plan is incomplete.
        self.modules: dict[str, list[str]] = {}  # each with the roots that may hold it
        self.host_nodes: dict[str, HostNode] = {}

        self.gpus: list[Gpu] = []
        self.nodes: dict[str, Pair] = {}  # path: major, minor
        self.majors: dict[str, int] = {}  # whose each of their majors is
        self.optional_nodes: set[str] = set()  # no reason to refuse, where they cannot be had
        self.read_only_nodes: set[str] = set()  # their users only read them
        self.node_links: dict[str, str] = {}
        self.device_roots = [""]  # where the host's own nodes are, for engines that cannot mknod
        self.driver_version = ""
        self.driver = Tree()  # mounted at HOME
        self.procfs: dict[str, Tree] = {}  # mounted over these folders of /proc
        self.exports: dict[str, list[str]] = {}  # a path in `driver`, and the places of its links
        self.texts: dict[str, str] = {}  # small files, such as manifests, by their places
        self.stand_ins: dict[str, str] = {}  # the same, but only where the image has its own
        self.libraries: dict[str, int] = {}  # a path in `driver`, and its loader cache flags
        self.image_needs: dict[str, str] = {}  # libraries that the image must bring, and what for
        self.notes: list[Note] = []

    def share(self, path: str, source: str, places: list[str]) -> None:
        """A host file at `path` in the driver's tree, and links to it in the image."""
        self.driver.mounts[path] = source
        self.exports[path] = places

    def add_drm_node(self, name: str, numbers: Pair, address: str) -> None:
        """With the link that udev makes, if the GPU has a PCI address of its own."""
        self.nodes[f"/dev/dri/{name}"] = numbers
        if address:
            kind = "card" if name.startswith("card") else "render"
            self.node_links[f"/dev/dri/by-path/pci-{address}-{kind}"] = f"../{name}"

    def view_of(self, folder: str) -> Tree:
        return self.procfs.setdefault(folder, Tree())

    def numbers(self) -> Numbers:
        """The devices that the cgroup must allow: exactly those of the nodes."""
        return sorted(set(self.nodes.values()))

    def note(self, code: str, text: str) -> None:
        self.notes.append(Note(code, text))

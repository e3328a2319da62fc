"""What `admit` answers, and what comes of it: edits for an engine."""

from .errors import Note, Refusal
from .spec import Mount, Request
lazy from .plan import Plan
lazy from .rules import Numbers, Pair
lazy from .shapes import HookEntry, Verdict


class Decision:
    def __init__(self, *, trusts_env: bool, privileged: bool) -> None:
        self.trusts_env = trusts_env
        self.privileged = privileged  # may have devices that all tenants share
        self.allocated_env: dict[str, str] = {}  # what device plugins have told the kubelet
        self.verdicts: list[tuple[Request, Note]] = []  # each request, and why it counts or not
        self.granted: list[Request] = []
        self.is_optional = True  # the container does as well, or nearly, without us
        self.plan: Plan | None = None  # None where nothing is granted, or planning was refused
        self.refusal: Refusal | None = None

    def summary(self) -> list[Verdict]:
        """As the log keeps it, for when the bundle is gone."""
        return [
            {
                "vendor": request.vendor,
                "source": request.source,
                "ids": request.ids or ["{}:{}".format(*pair) for pair in request.numbers],
                "trusted": why.code == "trusted",
                "reason": why.text,
            }
            for request, why in self.verdicts
        ]

    def ignored(self) -> list[tuple[Request, Note]]:
        return [(request, why) for request, why in self.verdicts if why.code != "trusted"]


class Edits:
    """What an engine or a runtime is to add to a container: CDI's ContainerEdits."""

    def __init__(self) -> None:
        self.rules: Numbers = []
        self.nodes: dict[str, Pair] = {}
        self.host_paths: dict[str, str] = {}  # for the nodes that the host has too
        self.mounts: list[Mount] = []  # markers: each in place of any other at its path
        self.files: dict[str, str] = {}  # the driver's: each path in its tree, and on the host
        self.hooks: list[HookEntry] = []

"""The engine that runs the chart's pod: have it call our hook, or no longer."""

from dataclasses import dataclass
from pathlib import Path

from ..base import files
from ..host import Host
from ..host.logs import Log
from ..model.errors import Refusal
from ..setup import links, plan, restart, undo
from ..setup.documents import Root
from ..setup.facts import Options, flag

STALE = "stale-engine.json"  # the containerd that has not read our settings yet


@dataclass
class Engine:
    name: str
    address: str = ""  # containerd's socket
    has_restarted: bool = False  # once is enough, whoever takes our settings out again
    failure: Refusal | None = None

    @classmethod
    def above(cls, monitor: int) -> Engine:
        words = files.text(f"/proc/{monitor}/cmdline").split("\0")
        if "containerd-shim" not in words[0]:
            return cls("crio")
        return cls("containerd", "".join(flag(words, "-address")[:1]))

    def register(self, log: Log) -> None:
        if self.failure:
            raise self.failure
        store = Host.real().store
        plan.plan(self.name, root := Root(Path("/")), Options(beside=True))
        running = restart.process_at(self.address) if self.address else None
        if root.texts:
            store.put(STALE, running)
            try:
                plan.write(root)
            except OSError:
                self.unregister(log)
                raise
            log.info("registered", engine=self.name, files=list(root.texts))
        if not running or store.get(STALE) != running:
            return
        if self.has_restarted:
            raise Refusal("something has taken our settings out of its files", restart.BY_HAND)
        unit, self.has_restarted = restart.unit_of(running[0]), True
        if why := restart.restart(unit, self.address):
            self.unregister(log)
            restart.restart(unit, self.address)
            cause = f"it did not come back with our settings ({why}), so they are undone"
            self.failure = Refusal(cause, f"see `journalctl -u {unit}`")
            raise self.failure
        log.info("restarted", engine=self.name)

    def unregister(self, log: Log) -> None:
        """It needs no restart: until the next, the engine's links lead past gpuhook."""
        undo.plan(self.name, root := Root(Path("/")))
        changes = {path: text for path, text in root.texts.items() if text != root.stored(path)}
        if changes:
            plan.write(Root(root.folder, changes))
            log.info("unregistered", engine=self.name, files=list(changes))
        for warning in links.retire(Host.real().settings.runtime):
            raise Refusal("the engine's link to the shim must stay", warning)

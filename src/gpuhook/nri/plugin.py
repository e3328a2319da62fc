"""The conversation with the engine. All its starts wait for each answer, so none may be slow."""

import socket
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from os import fsdecode, getpid

from ..base import faults, linux, programs
from ..core import requests
from ..host import Host, records
from ..host.logs import Log
from ..host.store import FOLDER, Store
from ..model.decision import Edits
from ..model.errors import Refusal
from ..model.spec import Spec
from ..oci.bundle import PLUGINS_VARIABLE
from . import creation, translate, unserved, wire
from .schema import Message, messages

SOCKET = "/var/run/nri/nri.sock"
RUNTIME = "nri.pkg.api.v1alpha1.Runtime"
INDEX = "90"  # late, to see what other plugins have added
EVENTS = {"CreateContainer": 4, "PostStartContainer": 7, "UpdateContainer": 8}
UNKNOWN, UNIMPLEMENTED = 2, 12
PATIENCE_SECONDS = 0.5  # the engine drops a plugin after two
# An engine gathers all its state for each new connection, and can crash if that is too large.
FIRST_RETRY_SECONDS, LAST_RETRY_SECONDS, STEADY_SECONDS = 0.2, 60, 10
NRI_IS_OFF = (
    "turn NRI on. containerd 1.7: disable = false under "
    '[plugins."io.containerd.nri.v1.nri"]; CRI-O: enable_nri = true under [crio.nri]'
)


class Plugin:
    def __init__(self, log: Log, timed: Callable[[float], None]) -> None:
        """`timed` is told how many seconds each answer took."""
        self._log, self._timed = log, timed
        self.fault = "not connected yet"  # empty while the engine asks us
        # Threads, since the driver can hang them. Whoever finds the first busy does not wait.
        self._planner, self._janitor = ThreadPoolExecutor(1), ThreadPoolExecutor(1)
        self._planning: Future[Edits | None] | None = None
        self._pods: dict[bytes, Message] = {}
        self._running: list[Message] = []

    def run(self, path: str, own_pod: dict[str, str]) -> None:
        """For ever. Each new cause of a failure is logged once."""
        pause = FIRST_RETRY_SECONDS
        while True:
            connected_at = None
            try:
                with socket.socket(socket.AF_UNIX) as engine:
                    engine.connect(path)
                    connected_at = time.monotonic()
                    self._converse(engine)
                reason = "the engine has closed the connection"
            except FileNotFoundError, ConnectionRefusedError:
                reason = f"no engine listens on {path}; start it, or {NRI_IS_OFF}"
            except (OSError, wire.Broken) as error:
                reason = f"{path}: {error}"
            if reason != self.fault:
                Store(FOLDER).put(records.PLUGIN, None)
                self._log.warning("disconnected", reason=reason, **own_pod)
            self.fault = reason
            if connected_at is None or time.monotonic() - connected_at > STEADY_SECONDS:
                pause = FIRST_RETRY_SECONDS
            time.sleep(pause)
            pause = min(2 * pause, LAST_RETRY_SECONDS)

    def _converse(self, engine: socket.socket) -> None:
        self._pods, self._running = {}, []
        hello = messages.Registration(name="gpuhook", index=INDEX).SerializeToString()
        call = messages.Call(service=RUNTIME, method="RegisterPlugin", payload=hello)
        engine.sendall(wire.pack(wire.OUR_CALLS, 1, call))
        reader = wire.Reader()
        while data := engine.recv(1 << 16):
            for connection, stream, message in reader.feed(data):
                if connection == wire.THEIR_CALLS:
                    began = time.perf_counter()
                    engine.sendall(wire.pack(connection, stream, self.reply_to(message)))
                    self._timed(time.perf_counter() - began)
                elif message.status.code:
                    raise wire.Broken(f"the engine refuses us: {message.status.message}")

    def reply_to(self, call: Message) -> Message:
        answer = None
        try:
            if call.method == "CreateContainer":
                asked = wire.parse(messages.Subject, call.payload)
                if translate.may_ask(asked.container, call.payload):
                    answer = self._create(asked)
            elif call.method == "UpdateContainer":
                _guard_update(wire.parse(messages.Subject, call.payload).container)
            elif call.method in ("PostStartContainer", "StateChange"):  # older engines send this
                kind = messages.Change if call.method == "StateChange" else messages.Subject
                change = wire.parse(kind, call.payload)
                if translate.may_ask(change.container, call.payload):
                    self._look_at(change.pod, change.container)
            elif call.method == "Configure":
                events = sum(1 << event - 1 for event in EVENTS.values())
                answer = messages.Subscription(events=events)
            elif call.method == "Synchronize":
                answer = self._synchronize(wire.parse(messages.State, call.payload))
            elif call.method != "Shutdown":
                return messages.Reply(status={"code": UNIMPLEMENTED, "message": call.method})
        except Refusal as error:
            return messages.Reply(status={"code": UNKNOWN, "message": f"gpuhook: {error}"})
        return messages.Reply(payload=answer.SerializeToString() if answer else b"")

    def _create(self, message: Message) -> Message:
        spec = translate.to_spec(message.pod, message.container)
        if not requests.read(spec):
            return None
        programs.leave_if_uninstalled()  # the engine then goes on without us
        hooks = translate.our_hooks(message.container)
        if any(entry.startswith(PLUGINS_VARIABLE) for env in hooks for entry in env):
            return None  # our other instance, during an upgrade
        made = self._edits(spec, fsdecode(message.container.id), has_hook=bool(hooks))
        return made and messages.CreationReply(adjust=translate.to_adjustment(made, spec))

    def _edits(self, spec: Spec, container: str, *, has_hook: bool) -> Edits | None:
        if self._planning and not self._planning.done():
            return creation.hook_alone(spec)
        self._planning = self._planner.submit(
            lambda: creation.edits_for(spec, container, Host.real(), has_hook=has_hook)
        )
        try:
            return self._planning.result(PATIENCE_SECONDS)
        except Refusal:
            raise
        except Exception as error:
            is_slow = isinstance(error, TimeoutError)
            why = {"reason": "the driver is slow"} if is_slow else faults.fields(error)
            self._log.warning("left to the hook", container=container, pod=spec.pod, **why)
            return creation.hook_alone(spec)

    def _synchronize(self, state: Message) -> Message:
        """A large node's state comes in several messages."""
        self._pods |= {pod.id: pod for pod in state.pods}
        self._running += state.containers
        if not state.more:
            for container in self._running:
                self._look_at(self._pods.get(container.pod_id, messages.Pod()), container)
            Store(FOLDER).put(records.PLUGIN, {"pid": getpid(), "started": linux.started(getpid())})
            self._log.info("connected", containers=len(self._running))
            self._pods, self._running = {}, []
            self.fault = ""
        return messages.StateReply(more=state.more)

    def _look_at(self, pod: Message, container: Message) -> None:
        """Also after each start: a container may have been created while we were away."""
        if container.pid:
            self._janitor.submit(self._end_if_unserved, pod, container)

    def _end_if_unserved(self, pod: Message, container: Message) -> None:
        name = fsdecode(container.id)
        try:
            spec = translate.to_spec(pod, container)
            if requests.read(spec):
                unserved.judge(spec, name, container.pid, Host.real(), self._log)
        except Exception as error:
            self._log.error("check failed", container=name, **faults.fields(error))


def _guard_update(container: Message) -> None:
    """With each update crun takes the engine's own rules again, and we cannot edit those."""
    record = records.of(container.pid, Store(FOLDER))
    if record and record.get("has_moved") and record.get("by_crun", True):
        cause = "an update would give the container a device number that is no longer its own"
        raise Refusal(cause, "restart it", "stale-numbers")

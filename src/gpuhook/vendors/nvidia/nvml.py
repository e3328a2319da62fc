"""Facts that only NVML has. It can hang or crash, so a child asks, and the answers are kept."""

import time

from ... import fastjson, files
from ...errors import Refusal
from ...fastjson import Json
from ...host import Host
from ...installation import python_command
from . import driver, gpus

DEADLINE_SECONDS = 7
RETRY_SECONDS = 60


def ask(
    topic: str, addresses: list[str], host: Host, state: Json = None, needed: bool = False
) -> tuple[Json, str]:
    """What NVML says, and why it said less than was asked, if so.

    Answers last while the driver and `state` stay the same. A failure is remembered for a
    minute, so that a hung NVML does not slow each start, unless the answer is `needed`.
    """
    try:
        found = driver.find(host, gpus.driver_version(host))
    except Refusal as error:
        return {}, error.cause
    paths = {lib["stem"]: lib["path"] for lib in found["libraries"] if lib["wide"]}
    if "libnvidia-ml" not in paths:
        return {}, "libnvidia-ml is not installed"
    # NVML loads libcuda by name, which the host's loader cannot find in a driver container.
    libraries = [paths[stem] for stem in ("libcuda", "libnvidia-ml") if stem in paths]
    key = [addresses, state, [files.stamp(path) for path in libraries]]
    began = time.monotonic()

    def is_usable(answer: Json) -> bool:
        return not answer["failure"] or answer["at"] > began - (0 if needed else RETRY_SECONDS)

    answer = host.store.cached(
        f"nvml-{topic}.json", key, lambda: _run(topic, addresses, libraries), is_usable
    )
    return answer["facts"], answer["failure"]


def _run(topic: str, addresses: list[str], libraries: list[str]) -> Json:
    from ...linux import child

    question = fastjson.dumps([topic, addresses, libraries]).decode()
    command = [*python_command("gpuhook.nvml_child"), question]
    result = child.run(command, DEADLINE_SECONDS)
    try:
        answer = fastjson.loads(result.output.splitlines()[-1])
        facts, failure = answer["facts"], answer["failure"]
    except (ValueError, LookupError, TypeError):
        facts, failure = {}, result.failure
    return {"facts": facts, "failure": failure, "at": time.monotonic()}


def describe(cards: list[gpus.Device], host: Host, needed: bool = False) -> tuple[Json, str]:
    """Each GPU's uuid, brand and arch, by address."""
    state = [[card.minor, card.uuid] for card in cards]
    return ask("gpus", [card.address for card in cards], host, state, needed)


def fill_in_uuids(cards: list[gpus.Device], host: Host) -> None:
    facts, _ = describe(cards, host, needed=True)
    for card in cards:
        card.uuid = card.uuid or facts.get(card.address, {}).get("uuid", "")

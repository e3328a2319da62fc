"""Facts that only NVML has. It can be slow, hang or crash, so a child asks, and answers are kept.

Without persistence mode NVML can take longer than a start may. The child is then left to finish
and store its answer, which the next start finds.
"""

import time
lazy from typing import Any

from ...base import fastjson, files
from ...base.programs import python_command
from ...host import Host
from ...model.errors import Refusal
from . import driver, procfs
lazy from ...base.linux import child
lazy from .shapes import Answer

OPTIONAL_SECONDS = 7  # how long after NVML began a start still waits for a fact it can do without
NEEDED_SECONDS = 20
LIFE_SECONDS = 180
RETRY_SECONDS = 60
WORKING = "it has not answered yet, as the GPUs are cold; try again, or run: nvidia-smi -pm 1"


def ask(
    topic: str,
    addresses: list[str],
    host: Host,
    state: object = None,
    *,
    needed: bool = False,
    libraries: list[str] | None = None,
) -> tuple[dict[str, Any], str]:
    """What NVML says, and why it said less than was asked, if so.

    Answers last while the driver and `state` stay the same. A failure is remembered for a
    minute, so that a broken NVML does not slow each start, unless the answer is `needed`.
    """
    try:
        libraries = libraries or driver.core_libraries(
            driver.find(host, procfs.driver_version(host))
        )
    except Refusal as error:
        return {}, error.cause
    name, key = f"nvml-{topic}.json", [addresses, state, [files.stamp(p) for p in libraries]]
    began = time.monotonic()
    children = []

    def is_usable(answer: Answer) -> bool:
        if answer["failure"] == WORKING:  # if it hangs, another try may fare better
            return bool(answer["at"] > began - (NEEDED_SECONDS if needed else LIFE_SECONDS))
        return not answer["failure"] or answer["at"] > began - (0 if needed else RETRY_SECONDS)

    def launch() -> Answer:
        folder = host.store.folder if host.store.writable else ""
        question = fastjson.dumps([topic, addresses, libraries, [folder, name, key], LIFE_SECONDS])
        command = python_command(f"{__name__}_child")
        children.append(child.Child([*command, question.decode()]))
        return {"facts": {}, "failure": WORKING, "at": began}

    answer = host.store.cached(name, key, launch, is_usable)
    deadline = began + NEEDED_SECONDS if needed else answer["at"] + OPTIONAL_SECONDS
    while answer["failure"] == WORKING and time.monotonic() < deadline:
        if not children:
            time.sleep(0.01)
        elif result := children[0].wait(0.05):
            host.store.remember(name, key, answer := _answer_in(result.output, result.failure))
            break
        answer = host.store.recall(name, key) or answer
    for started in children:
        started.close()
    return answer["facts"], answer["failure"]


def _answer_in(output: bytes, failure: str) -> Answer:
    try:
        answer: Answer = fastjson.loads(output.splitlines()[-1]) | {}
        return answer
    except ValueError, LookupError, TypeError:
        return {"facts": {}, "failure": failure, "at": time.monotonic()}


def describe(
    cards: list[procfs.Device], host: Host, *, needed: bool = False
) -> tuple[dict[str, dict[str, str]], str]:
    """Each GPU's uuid, brand and arch, by address."""
    state = [card.stamp for card in cards]
    return ask("gpus", [card.address for card in cards], host, state, needed=needed)

"""NVIDIA_REQUIRE_*: space means or, comma means and. An unknown fact refuses nothing."""

lazy from collections.abc import Callable

from ...host import Host
from ...model.errors import Refusal, quoted
from ...model.plan import Plan
from ...model.spec import is_number
from .. import is_legacy_cuda_image
from . import nvml, procfs
from .procfs import Device

type Lookup = Callable[[str], str | None]

KEYS = ("cuda", "driver", "arch", "brand")
# Operator: the results of a comparison (less, equal, greater) that satisfy it.
OPERATORS = {"<=": (-1, 0), ">=": (0, 1), "!=": (-1, 1), "=": (0,), "<": (-1,), ">": (1,)}
TRUE = ("1", "t", "T", "true", "TRUE", "True")
ANY = "*"  # what arch and brand are when no GPU is selected


def check(
    plan: Plan,
    env: dict[str, str],
    devices: list[Device],
    host: Host,
    libraries: list[str] | None = None,
) -> None:
    if not host.settings.check_requirements or env.get("NVIDIA_DISABLE_REQUIRE") in TRUE:
        return
    rules = {
        name: value
        for name, value in env.items()
        if name.startswith("NVIDIA_REQUIRE_") and not name.startswith("NVIDIA_REQUIRE_JETPACK")
    }
    if is_legacy_cuda_image(env) and version(cuda := ".".join(env["CUDA_VERSION"].split(".")[:2])):
        rules["CUDA_VERSION"] = f"cuda>={cuda}"
    facts = Facts(plan, host, libraries)
    for name, rule in rules.items():
        for address in dict.fromkeys(device.address for device in devices) or [""]:
            facts.address = address
            try:
                verdict = evaluate(rule, facts.get)
            except ValueError as error:
                raise Refusal(
                    f"{name} has the malformed term {error}",
                    f"write one of {', '.join(KEYS)}, an operator and a value, as in cuda>=12.4",
                ) from None
            if verdict is None:
                plan.note("unchecked", f"{name} is not checked: NVML failed ({facts.failure})")
                break
            if not verdict:
                first, *others = rule.split()
                more = f" (or one of {len(others)} other setups)" if others else ""
                raise Refusal(
                    f"unsatisfied condition: the image's {name} needs {quoted(first)}{more}, "
                    f"but this node has {facts}",
                    "update the driver, use an older image, or set NVIDIA_DISABLE_REQUIRE=1",
                    "requirement",
                )


class Facts:
    """Learned on demand: most images never get as far as brand or arch, which wake the GPUs."""

    def __init__(self, plan: Plan, host: Host, libraries: list[str] | None) -> None:
        self.host, self.libraries = host, libraries
        self.address = ""
        self.failure = ""
        self.known: dict[str, dict[str, str]] = {"": {"driver": plan.driver_version}}
        self.asked: set[str] = set()

    def get(self, key: str) -> str | None:
        of_gpu = key in ("arch", "brand")
        if of_gpu and not self.address:
            return ANY
        if key == "cuda" and "cuda" not in self.asked:
            self.asked.add("cuda")
            answer, self.failure = nvml.ask("cuda", [], self.host, libraries=self.libraries)
            self.known[""] |= answer
        if of_gpu and "gpus" not in self.asked:
            self.asked.add("gpus")
            answer, failure = nvml.describe(procfs.read(self.host), self.host)
            self.known |= answer
            self.failure = failure or self.failure
        return self.known.get(self.address if of_gpu else "", {}).get(key) or None

    def __str__(self) -> str:
        found = self.known.get(self.address, {}) | self.known[""]
        return ", ".join(f"{key} {found[key]}" for key in KEYS if found.get(key))


def evaluate(rule: str, lookup: Lookup) -> bool | None:
    """None where the answer hangs on a fact that `lookup` does not have."""
    verdict: bool | None = not rule.split()
    for setup in rule.split():
        holds: bool | None = True
        for term in sorted(filter(None, setup.split(",")), key=_is_costly):
            result = _term(term, lookup)
            if result is False:
                break
            holds = holds and result
        else:
            if holds:
                return True
            verdict = None
    return verdict


def _is_costly(term: str) -> bool:
    """The driver's version is free, and usually settles it."""
    return not term.lower().startswith("driver")


def _term(term: str, lookup: Lookup) -> bool | None:
    key = next((key for key in KEYS if term[: len(key)].lower() == key), "")
    operator = next((op for op in OPERATORS if term.startswith(op, len(key))), "")
    wanted = term[len(key) + len(operator) :]
    sound = operator in ("=", "!=") and wanted if key == "brand" else version(wanted)
    if not (key and operator and sound):
        raise ValueError(quoted(term))
    found = lookup(key)
    if found is None or found == ANY:
        return None if found is None else True
    if key == "brand":
        return (found.lower() == wanted.lower()) == (operator == "=")
    return compare(found, wanted) in OPERATORS[operator]


def version(text: str) -> list[int]:
    """Empty where `text` is no version."""
    parts = text.split(".")
    return [int(part) for part in parts] if all(map(is_number, parts)) else []


def compare(left: str, right: str) -> int:
    a, b = version(left), version(right)
    a, b = a + [0] * (len(b) - len(a)), b + [0] * (len(a) - len(b))
    return (a > b) - (a < b)

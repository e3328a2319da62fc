"""Device cgroup rules."""

Pair = tuple[int, int]  # a device's major and minor
Numbers = list[Pair]


class Rule:
    __slots__ = ("access", "allow", "kind", "major", "minor")

    def __init__(
        self, *, allow: bool, kind: str, major: int | None, minor: int | None, access: str
    ) -> None:
        self.allow = allow
        self.kind = kind or "a"
        self.major = None if major == -1 else major  # None: any
        self.minor = None if minor == -1 else minor
        self.access = access


class Allowed:
    """Which character devices a list of rules surely lets a container use in that `way`.

    runc and crun read unusual lists differently; wherever they may, the answer is no.
    """

    def __init__(self, rules: list[Rule], way: str = "rw") -> None:
        self.everything = False
        self._last: dict[tuple[int | None, int | None], tuple[int, bool]] = {}
        for position, rule in enumerate(rules):
            pattern = (rule.major, rule.minor)
            if rule.kind != "b" and not rule.allow:
                self._last[(None, None) if rule.kind == "a" else pattern] = (position, False)
                self.everything = False
            elif rule.kind != "b" and all(letter in rule.access for letter in way):
                self._last[pattern] = (position, True)
                self.everything |= pattern == (None, None)

    def __contains__(self, device: Pair) -> bool:
        patterns = ((a, b) for a in (device[0], None) for b in (device[1], None))
        return max(self._last.get(pattern, (-1, False)) for pattern in patterns)[1]

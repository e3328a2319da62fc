"""One call of the CDI hook: a subcommand, and the values of its flags."""


class Step:
    def __init__(self) -> None:
        self.command = ""
        self.values: dict[str, list[str]] = {}

    def last(self, flag: str) -> str:
        return self.values.get(flag, [""])[-1]

    def each(self, flag: str) -> list[str]:
        """A flag that may be repeated also takes a list with commas."""
        parts = (part for value in self.values.get(flag, []) for part in value.split(","))
        return list(dict.fromkeys(parts))

"""The one kind of failure that people see: a cause and a remedy, on one line."""


class Refusal(Exception):
    traceback = ""  # of an unforeseen error that it stands for

    def __init__(self, cause: str, remedy: str, code: str = "other") -> None:
        super().__init__(printable(f"{cause[:2000]}; {remedy[:10000]}"))
        self.cause = cause
        self.remedy = remedy
        self.code = code


class Note:
    """Something worth saying. Programs go by its code, and people by its text."""

    __slots__ = ("code", "text")

    def __init__(self, code: str, text: str) -> None:
        self.code = code
        self.text = text


def wrong_stage(trait: str) -> Refusal:
    cause = f"a createContainer hook cannot serve a container with {trait}"
    return Refusal(cause, "register gpuhook at createRuntime", "stage")


def is_reserved(gpu: str) -> Refusal:
    return Refusal(
        f"{gpu} is reserved", "choose another, or take it out of reserved_gpus", "reserved"
    )


def printable(text: str) -> str:
    """Escape control characters, so that text from a bundle or an image stays text."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def quoted(value: object) -> str:
    """Someone else's value, cut to a length that suits a message."""
    text = repr(value)
    return text if len(text) <= 120 else text[:117] + "..."


def explain(error: BaseException) -> str:
    if isinstance(error, Refusal) or not isinstance(error, Exception):  # or a timeout
        return str(error)
    if isinstance(error, OSError):
        where = f"{error.filename}: " if error.filename else ""
        return printable(f"{where}{error.strerror or error}; run `gpuhook doctor` on this node")
    return printable(f"internal error {quoted(error)}; please report it, with its input")

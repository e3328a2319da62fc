"""What the log says of an error."""

lazy import traceback

from ..model.errors import Refusal, explain

MAX_TRACEBACK = 8000


def fields(error: BaseException) -> dict[str, str]:
    """One that gpuhook did not foresee has its traceback, also if it came from a forked child."""
    code, trace = type(error).__name__, ""
    if isinstance(error, Refusal):
        code, trace = error.code, error.traceback
    else:
        try:
            trace = "".join(traceback.format_exception(error))[-MAX_TRACEBACK:]
        except ImportError, MemoryError, OSError:  # the fault may be a lack of these very means
            pass
    return {"reason": explain(error), "code": code} | ({"traceback": trace} if trace else {})

"""Run a function in a forked child, so that what it does to its process ends with it."""

import os
lazy from collections.abc import Callable

from ...model.errors import Refusal
from .. import fastjson, faults
from ..deadline import Timeout
from .privileges import end_with_parent


def call[T](task: str, function: Callable[[], T]) -> T:
    reader, writer = os.pipe()
    child = os.fork()
    if not child:
        try:
            try:
                end_with_parent()
                reply: dict[str, object] = {"result": function()}
            except (Exception, Timeout) as error:
                reply = {**faults.fields(error)}
            with open(writer, "wb") as pipe:
                pipe.write(fastjson.dumps(reply))
        finally:
            os._exit(0)
    os.close(writer)
    with open(reader, "rb") as replies:
        answer = fastjson.loads(replies.read() or b'{"reason": "its process was killed"}')
    os.waitpid(child, 0)
    if "reason" in answer:
        refusal = Refusal(f"cannot {task}", answer["reason"])
        refusal.traceback = answer.get("traceback", "")
        raise refusal
    result: T = answer["result"]
    return result

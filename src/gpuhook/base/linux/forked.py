"""Run a function in a forked child, so that what it does to its process ends with it."""

import os

from ...model.errors import Refusal, explain
from .. import fastjson
from ..deadline import Timeout
from .privileges import end_with_parent

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import TypeVar

    T = TypeVar("T")


def call(task: str, function: Callable[[], T]) -> T:
    reader, writer = os.pipe()
    child = os.fork()
    if not child:
        try:
            try:
                end_with_parent()
                reply: dict[str, object] = {"result": function()}
            except (Exception, Timeout) as error:
                reply = {"error": explain(error)}
            with open(writer, "wb") as pipe:
                pipe.write(fastjson.dumps(reply))
        finally:
            os._exit(0)
    os.close(writer)
    with open(reader, "rb") as replies:
        answer = fastjson.loads(replies.read() or b'{"error": "its process was killed"}')
    os.waitpid(child, 0)
    if "error" in answer:
        raise Refusal(f"cannot {task}", answer["error"])
    result: T = answer["result"]
    return result

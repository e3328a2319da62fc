"""Run a function in a forked child, so that what it does to its process ends with it."""

import os

from .. import fastjson
from ..deadline import Timeout
from ..errors import Refusal, explain
from ..fastjson import Json

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable


def call(task: str, function: "Callable[[], Json]") -> Json:
    reader, writer = os.pipe()
    child = os.fork()
    if not child:
        try:
            try:
                reply = {"result": function()}
            except (Exception, Timeout) as error:
                reply = {"error": explain(error)}
            with open(writer, "wb") as pipe:
                pipe.write(fastjson.dumps(reply))
        finally:
            os._exit(0)
    os.close(writer)
    with open(reader, "rb") as replies:
        reply = fastjson.loads(replies.read() or b'{"error": "its process was killed"}')
    os.waitpid(child, 0)
    if "error" in reply:
        raise Refusal(f"cannot {task}", reply["error"])
    return reply["result"]

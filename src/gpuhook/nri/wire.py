"""ttrpc, in the two connections that NRI carries over one socket."""

import struct
from collections.abc import Iterator

from google.protobuf.message import DecodeError

from .schema import Message, messages

THEIR_CALLS, OUR_CALLS = 1, 2
CALL, REPLY = 1, 2
CHUNK = struct.Struct(">II")  # connection and length
FRAME = struct.Struct(">IIBB")  # length, stream, kind and flags
MAX_FRAME = 16 << 20  # NRI 0.6 sends a node's whole state at once, up to this size


class Broken(Exception):
    """The other side does not speak NRI."""


class Reader:
    """Takes bytes as they come, and gives each call and each reply once it is whole."""

    def __init__(self) -> None:
        self._chunks = bytearray()
        self._frames = {THEIR_CALLS: bytearray(), OUR_CALLS: bytearray()}

    def feed(self, data: bytes) -> Iterator[tuple[int, int, Message]]:
        """Yields the connection, the stream and the message."""
        self._chunks += data
        while len(self._chunks) >= CHUNK.size:
            connection, length = CHUNK.unpack_from(self._chunks)
            if connection not in self._frames or length > MAX_FRAME + FRAME.size:
                raise Broken(f"a chunk of {length} bytes for connection {connection}")
            if len(self._chunks) < (end := CHUNK.size + length):
                return
            self._frames[connection] += self._chunks[CHUNK.size : end]
            del self._chunks[:end]
            yield from self._whole(connection)

    def _whole(self, connection: int) -> Iterator[tuple[int, int, Message]]:
        frames = self._frames[connection]
        while len(frames) >= FRAME.size:
            length, stream, kind, _ = FRAME.unpack_from(frames)
            if length > MAX_FRAME or kind != (CALL if connection == THEIR_CALLS else REPLY):
                raise Broken(f"a frame of {length} bytes and kind {kind}")
            if len(frames) < (end := FRAME.size + length):
                return
            body = bytes(frames[FRAME.size : end])
            del frames[:end]
            yield connection, stream, parse(messages.Call if kind == CALL else messages.Reply, body)


def parse(kind: Message, data: bytes) -> Message:
    try:
        return kind.FromString(data)
    except DecodeError as error:
        raise Broken(str(error)) from None


def pack(connection: int, stream: int, message: Message) -> bytes:
    body = message.SerializeToString()
    frame = FRAME.pack(len(body), stream, REPLY if connection == THEIR_CALLS else CALL, 0) + body
    return CHUNK.pack(connection, len(frame)) + bytes(frame)

"""The frames of NRI. containers/test_nri.py has a real engine at the other end."""

import pytest

from gpuhook.nri import wire
from gpuhook.nri.schema import messages


def chunk(connection, data):
    return wire.CHUNK.pack(connection, len(data)) + data


def frame(message, kind=wire.CALL, stream=7):
    body = message.SerializeToString()
    return wire.FRAME.pack(len(body), stream, kind, 0) + body


@pytest.mark.parametrize(
    "data",
    [
        wire.CHUNK.pack(3, 0),
        wire.CHUNK.pack(1, wire.MAX_FRAME + wire.FRAME.size + 1),
        chunk(1, wire.FRAME.pack(wire.MAX_FRAME + 1, 1, wire.CALL, 0)),
        chunk(1, wire.FRAME.pack(1, 1, wire.CALL, 0) + b"\xff"),
        chunk(1, wire.FRAME.pack(0, 1, wire.REPLY, 0)),
    ],
)
def test_what_is_not_nri_ends_the_connection_at_once(data):
    with pytest.raises(wire.Broken):
        list(wire.Reader().feed(data))


@pytest.mark.parametrize("size", [1, 5, 1000])
def test_messages_come_whole_however_they_are_cut(size):
    call, reply = frame(messages.Call(method="A")), frame(messages.Reply(), wire.REPLY, 1)
    data = chunk(1, call[:11]) + chunk(2, reply) + chunk(1, b"") + chunk(1, call[11:] + call)
    reader = wire.Reader()
    found = [row for at in range(0, len(data), size) for row in reader.feed(data[at : at + size])]
    assert found == [(2, 1, messages.Reply()), *[(1, 7, messages.Call(method="A"))] * 2]


def test_an_unsplit_state_of_16_mib():
    call = messages.Call(payload=bytes((16 << 20) - 5))
    assert len(data := frame(call)) == wire.MAX_FRAME + wire.FRAME.size
    assert list(wire.Reader().feed(chunk(1, data))) == [(1, 7, call)]


def test_each_connection_has_its_own_kind_of_message():
    message = messages.Reply(payload=b"x")
    assert wire.pack(1, 7, message) == chunk(1, frame(message, wire.REPLY))
    assert wire.pack(2, 7, message) == chunk(2, frame(message, wire.CALL))

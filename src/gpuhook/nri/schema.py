"""The classes of nri.proto's messages, made without protoc, which an install from git lacks."""

import re
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from google.protobuf import descriptor_pb2, message_factory

Message = Any


def _load() -> SimpleNamespace:
    text = Path(__file__).with_name("nri.proto").read_text()
    file = descriptor_pb2.FileDescriptorProto(name="nri.proto", syntax="proto3")
    for name, body in re.findall(r"(?m)^message (\w+) \{([^}]*)\}", text):
        fields = file.message_type.add(name=name).field
        for repeated, kind, key, number in re.findall(r"(repeated )?(\w+) (\w+) = (\d+);", body):
            shape = {"type": f"TYPE_{kind.upper()}"} if kind.islower() else {"type_name": kind}
            label = "LABEL_REPEATED" if repeated else "LABEL_OPTIONAL"
            fields.add(name=key, number=int(number), label=label, **shape)
    return SimpleNamespace(**message_factory.GetMessages([file]))


messages = _load()

"""A kubelet device plugin that answers as NVIDIA's does, under either of its two strategies."""

import threading
from concurrent.futures import ThreadPoolExecutor

import grpc

FOLDER = "/var/lib/kubelet/device-plugins"
MARKERS = "/var/run/nvidia-container-devices"
CONTROL_NODES = ["/dev/nvidiactl", "/dev/nvidia-uvm", "/dev/nvidia-uvm-tools"]


def field(number, *parts):
    """One length-delimited protobuf field, which is all that this API needs of us."""
    body = b"".join(part.encode() if isinstance(part, str) else part for part in parts)
    size, length = len(body), b""
    while size > 127:
        size, length = size >> 7, length + bytes([size & 127 | 128])
    return bytes([number << 3 | 2]) + length + bytes([size]) + body


def bodies(message):
    while message:
        size, shift, at = 0, 0, 1
        while shift == 0 or message[at - 1] > 127:
            size, shift, at = size | (message[at] & 127) << shift, shift + 7, at + 1
        yield message[at : at + size]
        message = message[at + size :]


class Plugin:
    """`devices` maps each id to its nodes. `strategy` may change between pods."""

    def __init__(self, resource, devices):
        self.devices, self.strategy = devices, "markers"
        handlers = {
            "GetDevicePluginOptions": grpc.unary_unary_rpc_method_handler(lambda *_: b""),
            "ListAndWatch": grpc.unary_stream_rpc_method_handler(self.list_and_watch),
            "Allocate": grpc.unary_unary_rpc_method_handler(self.allocate),
        }
        self.server = grpc.server(ThreadPoolExecutor(4))
        self.server.add_generic_rpc_handlers(
            [grpc.method_handlers_generic_handler("v1beta1.DevicePlugin", handlers)]
        )
        socket = resource.replace("/", "-") + ".sock"
        self.server.add_insecure_port(f"unix://{FOLDER}/{socket}")
        self.server.start()
        with grpc.insecure_channel(f"unix://{FOLDER}/kubelet.sock") as channel:
            register = channel.unary_unary("/v1beta1.Registration/Register")
            register(
                field(1, "v1beta1") + field(2, socket) + field(3, resource),
                timeout=60,
                wait_for_ready=True,
            )

    def list_and_watch(self, _request, _context):
        yield b"".join(field(1, field(1, name), field(2, "Healthy")) for name in self.devices)
        threading.Event().wait()

    def allocate(self, request, _context):
        return b"".join(
            field(1, *self.answer([name.decode() for name in bodies(one)]))
            for one in bodies(request)
        )

    def answer(self, ids):
        if self.strategy == "markers":
            value = MARKERS
            yield from (
                field(2, field(1, f"{MARKERS}/{name}"), field(2, "/dev/null")) for name in ids
            )
        else:
            value = ",".join(ids)
            nodes = CONTROL_NODES + [node for name in ids for node in self.devices[name]]
            yield from (field(3, field(1, node), field(2, node), field(3, "rw")) for node in nodes)
        yield field(1, field(1, "NVIDIA_VISIBLE_DEVICES"), field(2, value))

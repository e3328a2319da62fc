"""A kubelet device plugin that answers as NVIDIA's does, under each of its strategies."""

import threading
from concurrent.futures import ThreadPoolExecutor

import grpc

from .cri import MARKERS, field, fields

FOLDER = "/var/lib/kubelet/device-plugins"
CDI_KIND = "k8s.device-plugin.nvidia.com/gpu"
CONTROL_NODES = ["/dev/nvidiactl", "/dev/nvidia-uvm", "/dev/nvidia-uvm-tools"]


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
            field(1, *self.answer([name.decode() for name in fields(one)[1]]))
            for one in fields(request)[1]
        )

    def answer(self, replicas):
        ids = self.latest = [name.partition("::")[0] for name in replicas]
        if self.strategy == "markers":
            value = MARKERS
            yield from (
                field(2, field(1, f"{MARKERS}/{name}"), field(2, "/dev/null")) for name in ids
            )
        elif self.strategy == "cdi":
            value = "void"
            yield from (field(5, field(1, f"{CDI_KIND}={name}")) for name in ids)
        else:
            value = ",".join(ids)
        if self.strategy == "specs":
            nodes = CONTROL_NODES + [node for name in ids for node in self.devices.get(name, ())]
            yield from (field(3, field(1, node), field(2, node), field(3, "rw")) for node in nodes)
        yield field(1, field(1, "NVIDIA_VISIBLE_DEVICES"), field(2, value))


def cdi_spec(devices, libcuda, hook):
    """As NVIDIA's plugin writes one, with fewer libraries."""

    def nodes(paths):
        return {"deviceNodes": [{"path": path} for path in paths]}

    place = libcuda.removeprefix("/run/nvidia/driver")
    calls = ["nvidia-ctk", "hook", "update-ldcache", "--folder", place.rpartition("/")[0]]
    common = nodes(CONTROL_NODES) | {
        "env": ["NVIDIA_VISIBLE_DEVICES=void"],
        "mounts": [
            {"hostPath": source, "containerPath": to, "options": ["ro", "rbind"]}
            for source, to in ((libcuda, place), ("/dev/null", f"{MARKERS}/void"))
        ],
        "hooks": [{"hookName": "createContainer", "path": hook, "args": calls, "env": ["A=1"]}],
    }
    listed = [{"name": name, "containerEdits": nodes(paths)} for name, paths in devices.items()]
    return {"cdiVersion": "0.5.0", "kind": CDI_KIND, "devices": listed, "containerEdits": common}

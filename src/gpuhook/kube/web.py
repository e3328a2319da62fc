"""The plugin's HTTP port: /metrics, and the kubelet's probes."""

import contextlib
import socket
import socketserver
import threading
from collections.abc import Callable

from prometheus_client import REGISTRY, MetricsHandler

from . import metrics

MAX_CONNECTIONS = 32


def serve(address: str, port: int, fault: Callable[[], str]) -> None:
    """`fault` says why the plugin is not ready, if it is not."""

    class Handler(MetricsHandler):
        timeout = 10

        def do_GET(self) -> None:
            if self.path not in ("/livez", "/readyz"):
                return super().do_GET()
            why = "" if self.path == "/livez" else fault()
            self.send_response(503 if why else 200)
            self.send_header("Content-Type", "text/plain; charset=utf-8")
            self.end_headers()
            self.wfile.write(f"{why or 'ok'}\n".encode())

    latest: list[socket.socket] = []

    # Not http.server's, which asks DNS for its own name before it starts.
    class Server(socketserver.ThreadingTCPServer):
        address_family = socket.AF_INET6 if ":" in address else socket.AF_INET
        allow_reuse_address = daemon_threads = True

        request_queue_size = 128

        def verify_request(self, request: object, _: object) -> bool:
            """Any pod can connect. The oldest gives way, so that the probes still get through."""
            assert isinstance(request, socket.socket)
            latest.append(request)
            if len(latest) > MAX_CONNECTIONS:
                with contextlib.suppress(OSError):
                    latest.pop(0).shutdown(socket.SHUT_RDWR)
            return True

        def handle_error(self, *_: object) -> None:
            """A client has gone away."""

    REGISTRY.register(metrics.Node())
    threading.Thread(target=Server((address, port), Handler).serve_forever, daemon=True).start()

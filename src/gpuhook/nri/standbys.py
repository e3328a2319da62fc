"""The plugin's side of the nursery. Without it a start is slower, and no different."""

import os
import socket
import struct
import subprocess
import threading

from ..admin import standby
from ..base.programs import ENV, python_command
from ..host.store import FOLDER, Store


class Standbys:
    """For one connection to an engine."""

    def __init__(self, engine: socket.socket) -> None:
        peer = engine.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, struct.calcsize("3i"))
        self._engine = struct.unpack("3i", peer)[0]
        self._start()

    def _start(self) -> None:
        reader, self._orders = os.pipe2(os.O_CLOEXEC)
        os.set_blocking(self._orders, False)
        command = [*python_command(f"{__package__}.nursery"), str(self._engine)]
        quiet = subprocess.DEVNULL
        self._nursery = subprocess.Popen(command, stdin=reader, stdout=quiet, cwd="/", env=ENV)
        os.close(reader)
        threading.Thread(target=self._nursery.wait, daemon=True).start()

    def close(self) -> None:
        os.close(self._orders)

    def order(self) -> str:
        """The folder at which one will wait. Empty where none will."""
        if (self._nursery.returncode or 0) < 0:  # killed
            self.close()
            self._start()
        folder = standby.place(store := Store(FOLDER), os.urandom(8).hex())
        try:
            return (
                folder if store.prepare() and os.write(self._orders, f"{folder}\n".encode()) else ""
            )
        except OSError:
            return ""

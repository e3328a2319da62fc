"""The plugin's side of the nursery. Without that a start is slower, and no different."""

import os
import socket
import struct
import threading
from subprocess import DEVNULL, PIPE, Popen

from ..admin import standby
from ..admin.logs import Log
from ..base.programs import ENV, python_command
from ..host.store import FOLDER, Store

CREDENTIALS = struct.Struct("3i")  # pid, user and group


class Standbys:
    """For one connection to an engine."""

    def __init__(self, engine: socket.socket, log: Log) -> None:
        peer = engine.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, CREDENTIALS.size)
        self._engine, self._log = CREDENTIALS.unpack(peer)[0], log
        self._start()

    def _start(self) -> None:
        reader, self._orders = os.pipe()
        os.set_blocking(self._orders, False)
        self._was_killed = False
        threading.Thread(target=self._run, args=(reader,), daemon=True).start()

    def _run(self, reader: int) -> None:
        command = [*python_command(f"{__package__}.nursery"), str(self._engine)]
        try:
            with open(reader, "rb") as orders:
                nursery = Popen(
                    command,
                    stdin=orders,
                    stdout=DEVNULL,
                    stderr=PIPE,
                    env=ENV,
                    start_new_session=True,
                )
            fault = nursery.communicate()[1].decode(errors="replace").strip()
            self._was_killed = nursery.returncode < 0
        except OSError as error:
            fault = str(error)
        if fault:
            self._log.info("no standbys", reason=fault)

    def close(self) -> None:
        os.close(self._orders)

    def order(self) -> str:
        """The folder at which one will be ready. Empty where none will."""
        if self._was_killed:
            self.close()
            self._start()
        if not (store := Store(FOLDER)).prepare():
            return ""
        folder = standby.place(store, os.urandom(8).hex())
        try:
            os.write(self._orders, f"{folder}\n".encode())
        except OSError:
            return ""
        return folder

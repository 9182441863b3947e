"""A slow network link on loopback: a TCP relay that delays and counts what passes."""

import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from queue import SimpleQueue

from fl_app.runtimes.services import LOOPBACK


class Link:
    """Listens at `address`, and passes each connection on to `port` with a delay each way."""

    def __init__(self, port: int, seconds: float) -> None:
        self.bytes = {"up": 0, "down": 0}
        self._port = port
        self._seconds = seconds
        self._listener = socket.create_server((LOOPBACK, 0))
        self.address = f"{LOOPBACK}:{self._listener.getsockname()[1]}"
        _in_thread(self._accept)

    def _accept(self) -> None:
        while True:
            site, _ = self._listener.accept()
            server = socket.create_connection((LOOPBACK, self._port))
            for source, target, direction in [(site, server, "up"), (server, site, "down")]:
                target.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                under_way: SimpleQueue[tuple[float, bytes]] = SimpleQueue()
                _in_thread(self._read, source, under_way, direction)
                _in_thread(self._write, target, under_way)

    def _read(self, source: socket.socket, under_way: SimpleQueue, direction: str) -> None:
        with suppress(OSError):
            while data := source.recv(2**18):
                self.bytes[direction] += len(data)
                under_way.put((time.monotonic() + self._seconds, data))
        under_way.put((time.monotonic() + self._seconds, b""))

    def _write(self, target: socket.socket, under_way: SimpleQueue) -> None:
        with suppress(OSError):
            while True:
                due, data = under_way.get()
                time.sleep(max(0.0, due - time.monotonic()))
                if not data:
                    target.shutdown(socket.SHUT_WR)
                    return
                target.sendall(data)


def _in_thread(function: Callable[..., None], *arguments: object) -> None:
    threading.Thread(target=function, args=arguments, daemon=True).start()

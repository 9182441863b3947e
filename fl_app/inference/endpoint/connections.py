"""Limits on connections that send no request. Uvicorn lets those wait for ever."""

import asyncio
from typing import cast

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

MOST_CONNECTIONS = 256  # with the limit on a request's size, this bounds the memory
HEADER_SECONDS = 10
MOST_HEADER_BYTES = 2**16


class Connection(HttpToolsProtocol):
    """Is closed when its headers take too long, and makes room for a new one while it is idle."""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._header_bytes: int | None = None  # None outside a request's headers
        self._idle_since = self.loop.time()
        self._timer = self.loop.call_later(HEADER_SECONDS, self._check_time)
        if len(self.connections) > MOST_CONNECTIONS:
            idle = [other for other in cast(set[Connection], self.connections) if other._is_idle]
            longest = min(idle, key=lambda other: other._idle_since)
            if longest is not self:  # which gets the answer 503
                longest._drop()

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        if self._header_bytes is not None:
            self._header_bytes += len(data)
            if self._header_bytes > MOST_HEADER_BYTES:
                self._drop()

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._header_bytes = 0

    def on_headers_complete(self) -> None:
        self._header_bytes = None
        super().on_headers_complete()

    def on_response_complete(self) -> None:
        self._idle_since = self.loop.time()
        super().on_response_complete()

    @property
    def _is_idle(self) -> bool:
        """Whether it waits for the client to send a request, or to read an answer."""
        return self.cycle is None or self.cycle.response_complete or self.flow.write_paused

    def _check_time(self) -> None:
        waited = self.loop.time() - self._idle_since if self._is_idle else 0
        if waited >= HEADER_SECONDS:
            self._drop()
        else:
            self._timer = self.loop.call_later(HEADER_SECONDS - waited, self._check_time)

    def _drop(self) -> None:
        self.connections.discard(self)
        self.transport.abort()

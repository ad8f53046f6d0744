"""Limits on how many connections the server keeps, and on how long it waits for each. uvicorn has neither."""

import asyncio
import time
from typing import Any, cast

from starlette.types import ASGIApp, Message, Receive, Scope, Send
from uvicorn.protocols.http.auto import AutoHTTPProtocol

MOST_CONNECTIONS = 900
"""This leaves files for loading a model, within the usual limit of 1,024 for a process."""
PATIENCE_SECONDS = 20.0
BYTES_PER_SECOND_EARNED = 64 << 10
_CHECK_SECONDS = 1.0


class Connection(AutoHTTPProtocol):  # type: ignore[misc,valid-type]
    """uvicorn's protocol, which also drops a client that stalls while it sends a request or takes an answer.

    A client has some seconds of patience, which run down while the server waits for it. Bytes that it moves earn them
    back, so a large request on a slow line gets through, and a trickle doesn't.
    """

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self._application: ASGIApp = self.app
        self.app: ASGIApp = self._answer
        self._patience = PATIENCE_SECONDS
        self._awaiting_bytes = True
        self._requests_in_hand = 0
        self._unsent = 0
        self._last_heard = time.monotonic()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        self._socket = cast(asyncio.Transport, transport)
        self._timer = asyncio.get_running_loop().call_later(_CHECK_SECONDS, self._check)
        if len(self.connections) > MOST_CONNECTIONS:
            self._make_room()

    def connection_lost(self, error: Exception | None) -> None:
        self._timer.cancel()
        super().connection_lost(error)

    def data_received(self, data: bytes) -> None:
        self._last_heard = time.monotonic()
        self._earn(len(data))
        if not self._requests_in_hand:
            self._awaiting_bytes = True
        super().data_received(data)

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def patiently_receive() -> Message:
            self._awaiting_bytes = True
            try:
                return await receive()
            finally:
                self._awaiting_bytes = False

        self._awaiting_bytes = False
        self._requests_in_hand += 1
        try:
            await self._application(scope, patiently_receive, send)
        finally:
            self._requests_in_hand -= 1
            self._patience = PATIENCE_SECONDS

    def _earn(self, size: int) -> None:
        self._patience = min(self._patience + size / BYTES_PER_SECOND_EARNED, PATIENCE_SECONDS)

    def _check(self) -> None:
        unsent = self._socket.get_write_buffer_size()
        self._earn(max(self._unsent - unsent, 0))
        self._unsent = unsent
        if self._awaiting_bytes or unsent:
            self._patience -= _CHECK_SECONDS
        if self._patience < 0:
            self._socket.abort()
        else:
            self._timer = asyncio.get_running_loop().call_later(_CHECK_SECONDS, self._check)

    def _make_room(self) -> None:
        """Drop the connection that has been quiet for longest, so that a health check can always get in."""
        others = [other for other in self.connections if other is not self and not other._socket.is_closing()]
        if len(others) >= MOST_CONNECTIONS:
            min(others, key=lambda other: (other._is_being_served(), other._last_heard))._socket.abort()

    def _is_being_served(self) -> bool:
        return self._requests_in_hand > 0 and not self._awaiting_bytes

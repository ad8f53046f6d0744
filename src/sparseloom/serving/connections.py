"""Limits on how many connections the server keeps, and on how long it waits for each. uvicorn has neither."""

import asyncio
import time
from typing import Any, cast

from starlette.types import ASGIApp, Message, Receive, Scope, Send
from uvicorn.protocols.http.h11_impl import H11Protocol

MAX_CONNECTIONS = 900
"""This leaves files for loading a model, within the usual limit of 1,024 for a process."""
MAX_STALL_SECONDS = 20.0
BYTES_PER_SECOND_EARNED = 64 << 10
_CHECK_SECONDS = 1.0


class Connection(H11Protocol):
    """uvicorn's protocol, which also drops a client that stalls while it sends a request or takes an answer.

    A client has `MAX_STALL_SECONDS`, which run down while the server waits for it. Bytes that it moves earn them back,
    so a large request on a slow line gets through, and a trickle doesn't.

    It always parses with h11. uvicorn would take httptools if that is installed, which sets no limit on the headers.
    """

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self._inner_app: ASGIApp = self.app
        self.app: ASGIApp = self._run_app
        self._seconds_left = MAX_STALL_SECONDS
        self._awaiting_bytes = True
        self._requests_in_hand = 0
        self._unsent_bytes = 0
        self._last_heard = time.monotonic()

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._socket = transport
        self._schedule_check()
        if len(self.connections) > MAX_CONNECTIONS:
            self._drop_quietest()

    def connection_lost(self, error: Exception | None) -> None:
        self._timer.cancel()
        super().connection_lost(error)

    def data_received(self, data: bytes) -> None:
        self._last_heard = time.monotonic()
        self._earn(len(data))
        if not self._requests_in_hand:  # A new request has begun, so the connection is no longer just idle.
            self._awaiting_bytes = True
        super().data_received(data)

    async def _run_app(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Run the application for one request. Only its waiting for the body counts against the client."""

        async def timed_receive() -> Message:
            self._awaiting_bytes = True
            try:
                return await receive()
            finally:
                self._awaiting_bytes = False

        self._awaiting_bytes = False
        self._requests_in_hand += 1
        try:
            await self._inner_app(scope, timed_receive, send)
        finally:
            self._requests_in_hand -= 1
            self._seconds_left = MAX_STALL_SECONDS

    def _earn(self, num_bytes: int) -> None:
        self._seconds_left = min(self._seconds_left + num_bytes / BYTES_PER_SECOND_EARNED, MAX_STALL_SECONDS)

    def _schedule_check(self) -> None:
        self._timer = asyncio.get_running_loop().call_later(_CHECK_SECONDS, self._check)

    def _check(self) -> None:
        unsent_bytes = self._socket.get_write_buffer_size()
        self._earn(max(self._unsent_bytes - unsent_bytes, 0))
        self._unsent_bytes = unsent_bytes
        if self._awaiting_bytes or unsent_bytes:
            self._seconds_left -= _CHECK_SECONDS
        if self._seconds_left < 0:
            self._socket.abort()
        else:
            self._schedule_check()

    def _drop_quietest(self) -> None:
        """Drop the connection that has been quiet for longest, so that a health check can always get in."""
        connections = cast(set[Connection], self.connections)
        others = [other for other in connections if other is not self and not other._socket.is_closing()]
        if len(others) >= MAX_CONNECTIONS:
            quietest = min(others, key=lambda other: (other._is_being_served(), other._last_heard))
            quietest._socket.abort()

    def _is_being_served(self) -> bool:
        return self._requests_in_hand > 0 and not self._awaiting_bytes

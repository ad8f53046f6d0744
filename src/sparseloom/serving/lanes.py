"""When and on which thread a request is read and answered, so that memory stays bounded however many come at once."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from starlette.requests import Request
from starlette.responses import Response

from sparseloom.serving.limits import TOO_LARGE, Limits
from sparseloom.serving.responses import EarlyResponse, TrackedResponse, error_response

Compute = Callable[[bytes, Limits], Response]
"""Answers a body, or refuses it with the status `TOO_LARGE` if it is beyond the limits."""

QUEUE_SECONDS = 30.0
"""How long a large request may wait for its turn."""

_TINY_BYTES = 2048
_TINY_OBJECTS = 32
_LIGHT_BYTES = 1 << 20
_LIGHT_IDS = 1 << 16
_HEAVY_RESPONSES = 2
"""With a second one, a client that is slow to take its answer doesn't hold up the next."""

_UNCOUNTED_BYTES = 64 << 10
"""A body up to this size is read without waiting for memory. The HTTP server would buffer as much anyway."""
_LARGEST_BODIES_AT_ONCE = 2


class Lanes:
    """Three ways to answer, by the memory and the time that a request takes.

    - A tiny one is answered on the event loop, since handing it to a thread takes a good part of its time.
    - Light ones are answered side by side. One that proves to be beyond the light limits starts again as heavy.
    - Heavy ones are answered one at a time, and never hold up the others.

    Args:
        limits: The limits on any request, which are those of the heavy lane.
        light_threads: How many light requests are answered at once.
        may_block: Says that any request may wait for the network, and so must stay off the event loop.
    """

    def __init__(self, limits: Limits, light_threads: int, *, may_block: bool) -> None:
        self._limits = limits
        self._light_limits = limits._replace(
            body_bytes=min(limits.body_bytes, _LIGHT_BYTES), ids=min(limits.ids, _LIGHT_IDS)
        )
        self._may_block = may_block
        self._light_pool = ThreadPoolExecutor(light_threads, "sparseloom-request")
        self._heavy_pool = ThreadPoolExecutor(1, "sparseloom-heavy-request")
        self._heavy_responses = asyncio.Semaphore(_HEAVY_RESPONSES)
        self._body_budget = _BodyBudget(_LARGEST_BODIES_AT_ONCE * limits.body_bytes)

    async def answer(self, request: Request, compute: Compute, *, is_slow: bool = False) -> Response:
        """Read a request's body, and return what `compute` makes of it. One that `is_slow` is never taken for tiny."""
        try:
            body = await self._read_body(request)
            if isinstance(body, Response):
                return body
            if len(body) <= self._light_limits.body_bytes:
                response = await self._compute_light(body, compute, is_slow)
                if response.status_code != TOO_LARGE:
                    return response
            return await self._compute_heavy(body, compute)
        finally:
            self._body_budget.release(request)

    async def _read_body(self, request: Request) -> bytes | Response:
        """Return the body, or else its refusal, before more than the limit is in memory.

        Starlette's middleware for this limit would replace the refusal with plain text, and then close the connection
        on a client that is still sending.
        """
        announced = int(request.headers.get("content-length", 0))
        if announced > self._limits.body_bytes:
            return EarlyResponse(self._too_large())

        deadline = asyncio.get_running_loop().time() + QUEUE_SECONDS
        parts = []
        received = 0
        while True:
            is_counted = max(received, announced) > _UNCOUNTED_BYTES
            if is_counted and not await self._body_budget.wait_for_room(request, received, deadline):
                return EarlyResponse(_busy())
            message = await request.receive()
            if message["type"] == "http.disconnect":
                return error_response(408, "body never arrived whole.", "body")  # Only the metrics see this.

            parts.append(message.get("body", b""))
            received += len(parts[-1])
            is_whole = not message.get("more_body", False)
            if received > self._limits.body_bytes:
                return self._too_large() if is_whole else EarlyResponse(self._too_large())
            if is_whole:
                return b"".join(parts)

    def _too_large(self) -> Response:
        error = f"body has more than the limit of {self._limits.body_bytes:,} bytes. Split it."
        return error_response(TOO_LARGE, error, "body")

    async def _compute_light(self, body: bytes, compute: Compute, is_slow: bool) -> Response:
        is_tiny = len(body) <= _TINY_BYTES and body.count(b"{") <= _TINY_OBJECTS
        if is_tiny and not (is_slow or self._may_block):
            return compute(body, self._light_limits)
        return await asyncio.get_running_loop().run_in_executor(self._light_pool, compute, body, self._light_limits)

    async def _compute_heavy(self, body: bytes, compute: Compute) -> Response:
        try:
            async with asyncio.timeout(QUEUE_SECONDS):
                await self._heavy_responses.acquire()
        except TimeoutError:
            return _busy()
        try:
            response = await asyncio.get_running_loop().run_in_executor(self._heavy_pool, compute, body, self._limits)
        except BaseException:
            self._heavy_responses.release()
            raise
        return TrackedResponse(response, when_gone=self._heavy_responses.release)


class _BodyBudget:
    """Memory for bodies, counted as they arrive. When it is full only the oldest is read on, so one always ends."""

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self._bytes_by_request: dict[int, int] = {}  # The oldest first.
        self._freed = asyncio.Event()

    async def wait_for_room(self, request: Request, received: int, deadline: float) -> bool:
        """Note the bytes that a request has so far, and return whether there came to be room for more in time."""
        self._bytes_by_request[id(request)] = received
        try:
            async with asyncio.timeout_at(deadline):
                while not self._may_read(request):
                    await self._freed.wait()
        except TimeoutError:
            return False
        return True

    def _may_read(self, request: Request) -> bool:
        oldest = next(iter(self._bytes_by_request))
        return id(request) == oldest or sum(self._bytes_by_request.values()) < self._max_bytes

    def release(self, request: Request) -> None:
        """Free a request's bytes, if it has any counted, and wake those that wait."""
        if self._bytes_by_request.pop(id(request), None) is not None:
            self._freed.set()
            self._freed.clear()


def _busy() -> Response:
    error = (
        f"The server is busy with other large requests, and this one has waited {QUEUE_SECONDS:g} seconds. "
        "Send it again, or in smaller parts."
    )
    return error_response(503, error, headers={"Retry-After": "1", "Connection": "close"})

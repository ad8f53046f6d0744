"""When and on which thread a request is read and answered, so that memory stays bounded however many come at once."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from starlette.requests import Request
from starlette.responses import Response

from sparseloom.serving.limits import Limits
from sparseloom.serving.responses import Awaited, Early, refusal

Compute = Callable[[bytes, Limits], Response]

QUEUE_SECONDS = 30.0
"""How long a large request may wait for its turn."""
_TINY_BYTES = 2048
_TINY_OBJECTS = 32
_SMALL_BYTES = 64 << 10
"""A body up to this size is read without waiting for room. The HTTP server would buffer as much anyway."""
_BODIES_IN_HAND = 2
"""There is room for this many bodies of the greatest size."""
_LIGHT_BYTES = 1 << 20
_LIGHT_IDS = 1 << 16
_HEAVY_ANSWERS = 2
"""With a second one, a client that is slow to take its answer doesn't hold up the next."""


class Lanes:
    """Three ways to answer, by the memory and the time that a request takes.

    - A tiny one is answered on the event loop, since handing it to a thread takes a good part of its time.
    - Light ones are answered side by side. One that proves to be beyond the light limits starts again as heavy.
    - Heavy ones are answered one at a time, and never hold up the others.
    """

    def __init__(self, limits: Limits, light_threads: int, *, may_block: bool) -> None:
        """`may_block` says that any request may wait for the network, and so must stay off the event loop."""
        self._limits = limits
        self._light_limits = limits._replace(
            body_bytes=min(limits.body_bytes, _LIGHT_BYTES), ids=min(limits.ids, _LIGHT_IDS)
        )
        self._may_block = may_block
        self._light = ThreadPoolExecutor(light_threads, "sparseloom-request")
        self._heavy = ThreadPoolExecutor(1, "sparseloom-heavy-request")
        self._heavy_answers = asyncio.Semaphore(_HEAVY_ANSWERS)
        self._room = _Room(_BODIES_IN_HAND * limits.body_bytes)

    async def answer(self, request: Request, compute: Compute) -> Response:
        try:
            body = await self._read(request)
            return body if isinstance(body, Response) else await self._compute(body, compute)
        finally:
            self._room.leave(request)

    async def _read(self, request: Request) -> bytes | Response:
        """Return the body, or else its refusal, before more than the limit is in memory."""
        limit = self._limits.body_bytes
        announced = int(request.headers.get("content-length", 0))
        deadline = asyncio.get_running_loop().time() + QUEUE_SECONDS
        parts, size, more = [], 0, True
        while more and max(size, announced) <= limit:
            if max(size, announced) > _SMALL_BYTES and not await self._room.wait(request, size, deadline):
                return Early(_busy())
            message = await request.receive()
            if message["type"] == "http.disconnect":
                return refusal(408, "body never arrived whole.", "body")  # Only the metrics see this.
            parts.append(message.get("body", b""))
            size += len(parts[-1])
            more = message.get("more_body", False)
        if max(size, announced) <= limit:
            return b"".join(parts)
        too_large = refusal(413, f"body has more than the limit of {limit:,} bytes. Split it.", "body")
        return Early(too_large) if more else too_large

    async def _compute(self, body: bytes, compute: Compute) -> Response:
        loop = asyncio.get_running_loop()
        if len(body) <= self._light_limits.body_bytes:
            if len(body) <= _TINY_BYTES and body.count(b"{") <= _TINY_OBJECTS and not self._may_block:
                answer = compute(body, self._light_limits)
            else:
                answer = await loop.run_in_executor(self._light, compute, body, self._light_limits)
            if answer.status_code != 413:
                return answer

        try:
            async with asyncio.timeout(QUEUE_SECONDS):
                await self._heavy_answers.acquire()
        except TimeoutError:
            return _busy()
        try:
            answer = await loop.run_in_executor(self._heavy, compute, body, self._limits)
        except BaseException:
            self._heavy_answers.release()
            raise
        return Awaited(answer, self._heavy_answers.release)


class _Room:
    """Memory for bodies, counted as they arrive. When it is full only the oldest is read on, so one always ends."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._held: dict[int, int] = {}  # Bytes by request, the oldest first.
        self._freed = asyncio.Event()

    async def wait(self, request: Request, held: int, deadline: float) -> bool:
        """Note the bytes that a request has so far, and return whether there came to be room for more in time."""
        self._held[id(request)] = held
        try:
            async with asyncio.timeout_at(deadline):
                while sum(self._held.values()) >= self._size and next(iter(self._held)) != id(request):
                    await self._freed.wait()
        except TimeoutError:
            return False
        return True

    def leave(self, request: Request) -> None:
        if self._held.pop(id(request), None) is not None:
            self._freed.set()
            self._freed.clear()


def _busy() -> Response:
    fault = f"The server is busy with other large requests, and this one has waited {QUEUE_SECONDS:g} seconds."
    headers = {"Retry-After": "1", "Connection": "close"}
    return refusal(503, f"{fault} Send it again, or in smaller parts.", headers=headers)

"""When and on which thread a request is read and answered, so that memory stays bounded however many come at once."""

import asyncio
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from starlette.requests import Request
from starlette.responses import Response

from sparseloom.serving.limits import TOO_LARGE, Limits
from sparseloom.serving.pending import Pending
from sparseloom.serving.responses import EarlyResponse, TrackedResponse, error_response

Begin = Callable[[bytes, Limits], Pending[Response]]
"""Reads a request, which is mostly Python. The response has the status `TOO_LARGE` if the body is beyond the limits."""

QUEUE_SECONDS = 30.0
"""How long a large request may wait for its turn."""

_HANDOVER_SECONDS = 0.0003
"""About what it costs to compute a request on another thread."""
_QUICK_SECONDS = 0.003
"""The event loop may be held up for so long, while no other request is in hand."""
_WEIGHT_OF_NEWEST = 0.1
_LIGHT_BYTES = 1 << 20
_LIGHT_IDS = 1 << 16
_HEAVY_RESPONSES = 2
"""With a second one, a client that is slow to take its answer doesn't hold up the next."""

_UNCOUNTED_BYTES = 64 << 10
"""A body up to this size is read without waiting for memory. The HTTP server would buffer as much anyway."""
_LARGEST_BODIES_AT_ONCE = 2


class Lanes:
    """Two ways to answer, by the memory that a request takes.

    - Light ones are answered side by side. Each is begun and concluded on the event loop, as threads would only pass
      the GIL to and fro, and is computed on a thread if that pays. One beyond the light limits starts again as heavy.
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
        self._requests_in_hand = 0
        self._usual_seconds = 0.0
        """A moving average of the processor time that it takes to compute a light request."""
        self._light_turns = asyncio.Semaphore(light_threads + 1)
        self._light_pool = ThreadPoolExecutor(light_threads, "sparseloom-request")
        self._heavy_pool = ThreadPoolExecutor(1, "sparseloom-heavy-request")
        self._heavy_responses = asyncio.Semaphore(_HEAVY_RESPONSES)
        self._body_budget = _BodyBudget(_LARGEST_BODIES_AT_ONCE * limits.body_bytes)

    async def answer(self, request: Request, begin: Begin) -> Response:
        """Read a request's body, and return the response that `begin` leads to."""
        self._requests_in_hand += 1
        try:
            body = await self._read_body(request)
            if isinstance(body, Response):
                return body
            if len(body) <= self._light_limits.body_bytes:
                response = await self._answer_light(body, begin)
                if response.status_code != TOO_LARGE:
                    return response
            return await self._answer_heavy(body, begin)
        finally:
            self._requests_in_hand -= 1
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

    async def _answer_light(self, body: bytes, begin: Begin) -> Response:
        if self._may_block:
            return await _answer_in(self._light_pool, body, begin, self._light_limits)
        usual_seconds = self._usual_seconds
        if usual_seconds < _HANDOVER_SECONDS or (usual_seconds < _QUICK_SECONDS and await self._is_alone()):
            pending = begin(body, self._light_limits)
            return pending.conclude(self._timed(pending.compute))
        async with self._light_turns:  # One that has been begun holds its rows.
            pending = begin(body, self._light_limits)
            computed = await asyncio.get_running_loop().run_in_executor(self._light_pool, self._timed, pending.compute)
            return pending.conclude(computed)

    async def _is_alone(self) -> bool:
        if self._requests_in_hand == 1:
            await asyncio.sleep(0)  # Any that came with it are then in hand too.
        return self._requests_in_hand == 1

    def _timed(self, compute: Callable[[], object]) -> object:
        started = time.thread_time()
        computed = compute()
        self._usual_seconds += _WEIGHT_OF_NEWEST * (time.thread_time() - started - self._usual_seconds)
        return computed

    async def _answer_heavy(self, body: bytes, begin: Begin) -> Response:
        try:
            async with asyncio.timeout(QUEUE_SECONDS):
                await self._heavy_responses.acquire()
        except TimeoutError:
            return _busy()
        try:
            response = await _answer_in(self._heavy_pool, body, begin, self._limits)
        except BaseException:
            self._heavy_responses.release()
            raise
        return TrackedResponse(response, when_gone=self._heavy_responses.release)


async def _answer_in(pool: ThreadPoolExecutor, body: bytes, begin: Begin, limits: Limits) -> Response:
    return await asyncio.get_running_loop().run_in_executor(pool, lambda: begin(body, limits)())


class _BodyBudget:
    """Memory for bodies, counted as they arrive. When it is full only the oldest is read on, so one always ends."""

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self._bytes_by_request: dict[int, int] = {}  # The oldest first.
        self._freed = asyncio.Event()

    async def wait_for_room(self, request: Request, received: int, deadline: float) -> bool:
        """Note the bytes that a request has so far, and return whether there came to be room for more in time."""
        self._bytes_by_request[id(request)] = received
        if self._may_read(request):
            return True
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

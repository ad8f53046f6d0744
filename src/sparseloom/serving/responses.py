"""The server's HTTP responses."""

import asyncio
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from pydantic_core import to_json
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

_SECONDS_DISCARDING = 10


def json_response(content: Mapping[str, Any], status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    """Return a response with this content as JSON."""
    return Response(to_json(content), status_code=status, headers=headers, media_type="application/json")


def error_response(
    status: int, error: str, field: str | None = None, headers: Mapping[str, str] | None = None
) -> Response:
    """Return a response in the form of `schemas.Refusal`. `field` is the part of the request that is at fault."""
    return json_response({"error": error, "field": field}, status, headers)


class EarlyResponse(Response):
    """A response to a request whose body hasn't been read.

    It is sent at once, and the body is then thrown away as it comes: closing the connection on a client that is still
    sending would show it a reset in place of the response.
    """

    def __init__(self, response: Response) -> None:
        super().__init__(response.body, response.status_code, response.headers)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await _send_all_but_the_end(self, send)
        with suppress(TimeoutError):
            async with asyncio.timeout(_SECONDS_DISCARDING):
                while (await receive()).get("more_body"):
                    pass
        await _send_the_end(send)


class TrackedResponse(Response):
    """A response that calls `when_gone` once it has left the server's memory, for the client or with its connection."""

    def __init__(self, response: Response, when_gone: Callable[[], None]) -> None:
        super().__init__(response.body, response.status_code, response.headers)
        self._when_gone = when_gone

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await _send_all_but_the_end(self, send)
            await _send_the_end(send)  # This waits for the part before it to be taken.
        finally:
            self._when_gone()


async def _send_all_but_the_end(response: Response, send: Send) -> None:
    await send({"type": "http.response.start", "status": response.status_code, "headers": response.raw_headers})
    await send({"type": "http.response.body", "body": response.body, "more_body": True})


async def _send_the_end(send: Send) -> None:
    await send({"type": "http.response.body"})

"""The server's HTTP answers."""

import asyncio
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from pydantic_core import to_json
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

_SECONDS_DISCARDING = 10


def json_answer(content: Mapping[str, Any], status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(to_json(content), status, headers, "application/json")


def refusal(status: int, error: str, field: str | None = None, headers: Mapping[str, str] | None = None) -> Response:
    return json_answer({"error": error, "field": field}, status, headers)


class Early(Response):
    """An answer before the body has been read. It is sent at once, and the body is then thrown away as it comes:
    closing the connection on a client that is still sending would show it a reset in place of the answer."""

    def __init__(self, answer: Response) -> None:
        super().__init__(answer.body, answer.status_code, answer.headers)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await _send_all_but_the_end(self, send)
        with suppress(TimeoutError):
            async with asyncio.timeout(_SECONDS_DISCARDING):
                while (await receive()).get("more_body"):
                    pass
        await send({"type": "http.response.body"})


class Awaited(Response):
    """An answer that calls `when_gone` once it has left the server's memory, for the client or with its connection."""

    def __init__(self, answer: Response, when_gone: Callable[[], None]) -> None:
        super().__init__(answer.body, answer.status_code, answer.headers)
        self._when_gone = when_gone

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await _send_all_but_the_end(self, send)
            await send({"type": "http.response.body"})  # This waits for the part before it to be taken.
        finally:
            self._when_gone()


async def _send_all_but_the_end(answer: Response, send: Send) -> None:
    await send({"type": "http.response.start", "status": answer.status_code, "headers": answer.raw_headers})
    await send({"type": "http.response.body", "body": answer.body, "more_body": True})

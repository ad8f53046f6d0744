"""What every request passes before it reaches its route."""

import time
from collections.abc import Awaitable, Callable, Collection

from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from sparseloom.serving.metrics import Metrics
from sparseloom.serving.responses import EarlyResponse
from sparseloom.serving.tokens import Tokens


class AuthMiddleware:
    """Checks the token before any of a body is read, and measures every request.

    Args:
        app: The application with the routes.
        tokens: The tokens that open them.
        metrics: Where each request is counted.
        known_paths: The paths that are counted by name. Others count together, or a caller could make any number of
            series.
        predict: The route for POST /v1/predict. It is called directly, since FastAPI's routing takes about as long as
            a small model's forward pass.
    """

    def __init__(
        self,
        app: ASGIApp,
        *,
        tokens: Tokens,
        metrics: Metrics,
        known_paths: Collection[str],
        predict: Callable[[Request], Awaitable[Response]],
    ) -> None:
        self._app = app
        self._tokens = tokens
        self._metrics = metrics
        self._known_paths = known_paths
        self._predict = predict

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        started = time.perf_counter()
        status = 500

        async def send_and_note_status(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            responder = await self._responder(scope, receive)
            await responder(scope, receive, send_and_note_status)
        finally:
            path = scope["path"] if scope["path"] in self._known_paths else "other"
            self._metrics.observe(path, status, time.perf_counter() - started)

    async def _responder(self, scope: Scope, receive: Receive) -> ASGIApp:
        """Return what will send the response: a refusal, the predictions, or the application."""
        authorization = dict(scope["headers"]).get(b"authorization", b"")
        refusal = self._tokens.refusal(scope["path"], authorization)
        if refusal is not None:
            return EarlyResponse(refusal)
        if scope["method"] == "POST" and scope["path"] == "/v1/predict":
            return await self._predict(Request(scope, receive))
        return self._app

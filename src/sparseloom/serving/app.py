"""The HTTP interface."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Collection, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

import prometheus_client as prometheus
from fastapi import FastAPI, Request, Response
from pydantic_core import to_json
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from sparseloom.errors import ShardError
from sparseloom.kernels import threads as thread_pool
from sparseloom.remote.access import is_bearer
from sparseloom.serving import messages
from sparseloom.serving.bodies import BadRequest, Limits
from sparseloom.serving.follower import Follower
from sparseloom.serving.metrics import Metrics
from sparseloom.serving.model import Served
from sparseloom.version import __version__

_log = logging.getLogger("sparseloom")

_SMALL_BODY = 2048
"""Bytes. Such a request is answered on the event loop, since handing it to a thread takes a good part of its time."""
_WAITING_FOR_SHARDS = 32
"""Threads."""
_SECONDS_DISCARDING = 10


def make_app(follower: Follower, limits: Limits, token: str | None = None, threads: int | None = None) -> ASGIApp:
    # FastAPI's own pages of docs would load their scripts from another site, and its redirects know of no proxy.
    app = FastAPI(title="Sparseloom", version=__version__, docs_url=None, redoc_url=None, redirect_slashes=False)
    metrics, cores = Metrics(follower), threads or thread_pool.count()
    pool = ThreadPoolExecutor(max(cores, _WAITING_FOR_SHARDS * bool(follower.shards)), "sparseloom-request")

    async def answer(request: Request, method: Callable[[Served, bytes, Limits], dict[str, Any]]) -> Response:
        def compute(body: bytes) -> Response:
            try:
                with thread_pool.limit(cores):
                    content = method(follower.current, body, limits)
            except BadRequest as error:
                return _refusal(error.status, str(error), error.field)
            except ShardError as error:
                return _refusal(503, str(error))
            except Exception as error:
                _log.exception("A request failed.")
                return _refusal(500, f"The model failed with {type(error).__name__}. See the server's log.")
            metrics.instances.inc(len(content.get("predictions", ())))
            return _json(content)

        if isinstance(body := await _body(request, limits.body_bytes), Response):
            return body
        if len(body) <= _SMALL_BODY and not follower.shards:
            return compute(body)
        return await asyncio.get_running_loop().run_in_executor(pool, compute, body)

    @app.post("/v1/predict", **messages.posting(messages.PredictRequest, messages.Predictions))
    async def predict(request: Request) -> Response:
        """A probability or a value for each instance, all from one checkpoint."""
        return await answer(request, Served.predict)

    @app.post("/v1/embeddings", **messages.posting(messages.EmbeddingsRequest, messages.Embeddings))
    async def embeddings(request: Request) -> Response:
        """Some rows of a table."""
        return await answer(request, Served.embeddings)

    @app.get("/v1/model", response_model=messages.About)
    async def model() -> Response:
        """The model being served, and what a request needs."""
        own = {"limits": limits._asdict(), "pinned": bool(follower.folder.pin), "reload_error": follower.reload_error}
        return _json(follower.current.describe() | own)

    @app.head("/health", include_in_schema=False)
    @app.get("/health", response_model=messages.Health, responses={503: {"model": messages.Health}})
    async def health() -> Response:
        """Whether requests can be answered. It needs no token."""
        return _json({"status": "unavailable"}, 503) if follower.shard_error else _json({"status": "ok"})

    @app.get("/metrics", response_class=Response)
    async def scrape() -> Response:
        """For Prometheus."""
        return Response(prometheus.generate_latest(metrics.registry), media_type=prometheus.CONTENT_TYPE_PLAIN_0_0_4)

    @app.exception_handler(HTTPException)
    async def lost(request: Request, error: HTTPException) -> Response:
        return _refusal(error.status_code, f"{error.detail}. See /openapi.json.", headers=error.headers)

    described = app.openapi()
    if token:
        described["components"]["securitySchemes"] = {"token": {"type": "http", "scheme": "bearer"}}
        described["security"], described["paths"]["/health"]["get"]["security"] = [{"token": []}], []
    return _Gate(app, token, metrics, {*described["paths"], "/openapi.json"}, predict)


class _Gate:
    """Checks the token before any of a body is read, and measures every request.

    It calls `predict` itself, since FastAPI's routing takes about as long as a small model's forward pass.
    """

    def __init__(
        self,
        app: ASGIApp,
        token: str | None,
        metrics: Metrics,
        paths: Collection[str],
        predict: Callable[[Request], Awaitable[Response]],
    ) -> None:
        self._app, self._token, self._metrics, self._paths, self._predict = app, token, metrics, paths, predict

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        started, status, app, path = time.perf_counter(), 500, self._app, scope["path"]

        async def noting(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        if self._token and path != "/health":
            given = dict(scope["headers"]).get(b"authorization", b"")
            if not is_bearer(given, self._token):
                fault = "The token is missing or wrong. Send the header Authorization: Bearer TOKEN."
                app = _Early(_refusal(401, fault, "Authorization", {"WWW-Authenticate": "Bearer"}))
        try:
            if app is self._app and (scope["method"], path) == ("POST", "/v1/predict"):
                app = await self._predict(Request(scope, receive))
            return await app(scope, receive, noting)
        finally:
            self._metrics.observe(path if path in self._paths else "other", status, time.perf_counter() - started)


async def _body(request: Request, limit: int) -> bytes | Response:
    """Or its refusal, before more than the limit is in memory."""
    parts, size, more = [], 0, True
    announced = int(request.headers.get("content-length", 0))
    while more and max(size, announced) <= limit:
        message = await request.receive()
        parts.append(message.get("body", b""))
        size, more = size + len(parts[-1]), message.get("more_body", False)
    if max(size, announced) <= limit:
        return b"".join(parts)
    refusal = _refusal(413, f"body has more than the limit of {limit:,} bytes. Split it.", "body")
    return _Early(refusal) if more else refusal


class _Early(Response):
    """An answer before the body has been read. It is sent at once, and the body is then thrown away as it comes:
    closing the connection on a client that is still sending would show it a reset in place of the answer."""

    def __init__(self, answer: Response) -> None:
        super().__init__(answer.body, answer.status_code, answer.headers)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await send({"type": "http.response.start", "status": self.status_code, "headers": self.raw_headers})
        await send({"type": "http.response.body", "body": self.body, "more_body": True})
        with suppress(TimeoutError):
            async with asyncio.timeout(_SECONDS_DISCARDING):
                while (await receive()).get("more_body"):
                    pass
        await send({"type": "http.response.body"})


def _json(content: Mapping[str, Any], status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(to_json(content), status, headers, "application/json")


def _refusal(status: int, error: str, field: str | None = None, headers: Mapping[str, str] | None = None) -> Response:
    return _json({"error": error, "field": field}, status, headers)

"""The HTTP interface."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Collection
from functools import partial
from typing import Any

import prometheus_client as prometheus
from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from sparseloom.errors import ShardError
from sparseloom.kernels import parallel as thread_pool
from sparseloom.serving import schemas
from sparseloom.serving.lanes import Lanes
from sparseloom.serving.limits import BadRequest, Limits
from sparseloom.serving.metrics import Metrics
from sparseloom.serving.model import LoadedModel
from sparseloom.serving.reloader import ModelReloader
from sparseloom.serving.responses import Early, json_answer, refusal
from sparseloom.serving.tokens import Tokens
from sparseloom.version import __version__

_log = logging.getLogger("sparseloom")

_THREADS_WAITING_FOR_SHARDS = 32

Method = Callable[[LoadedModel, bytes, Limits], dict[str, Any]]


def make_app(
    follower: ModelReloader, limits: Limits, tokens: Tokens | None = None, threads: int | None = None
) -> ASGIApp:
    # FastAPI's own pages of docs would load their scripts from another site, and its redirects know of no proxy.
    app = FastAPI(title="Sparseloom", version=__version__, docs_url=None, redoc_url=None, redirect_slashes=False)
    tokens = tokens or Tokens()
    metrics = Metrics(follower)
    checkup = _Checkup(follower)
    cores = threads or thread_pool.count()
    if follower.shards:
        lanes = Lanes(limits, max(cores, _THREADS_WAITING_FOR_SHARDS), may_block=True)
    else:
        lanes = Lanes(limits, cores, may_block=False)

    def compute(method: Method, body: bytes, limits_of_lane: Limits) -> Response:
        try:
            with thread_pool.limit(cores):
                content = method(follower.current, body, limits_of_lane)
        except BadRequest as error:
            return refusal(error.status, str(error), error.field)
        except ShardError as error:
            return refusal(503, str(error))
        except Exception as error:
            _log.exception("A request failed.")
            return refusal(500, f"The model failed with {type(error).__name__}. See the server's log.")
        metrics.instances.inc(len(content.get("predictions", ())))
        return json_answer(content)

    @app.post("/v1/predict", **schemas.posting(schemas.PredictRequest, schemas.Predictions))
    async def predict(request: Request) -> Response:
        """A probability or a value for each instance, all from one checkpoint."""
        return await lanes.answer(request, partial(compute, LoadedModel.predict))

    @app.post("/v1/embeddings", **schemas.posting(schemas.EmbeddingsRequest, schemas.Embeddings))
    async def embeddings(request: Request) -> Response:
        """Some rows of a table."""
        return await lanes.answer(request, partial(compute, LoadedModel.embeddings))

    @app.get("/v1/model", response_model=schemas.About)
    async def model() -> Response:
        """The model being served, and what a request needs."""
        own = {"limits": limits._asdict(), "pinned": bool(follower.folder.pin), "reload_error": follower.reload_error}
        return json_answer(follower.current.describe() | own)

    @app.head("/health", include_in_schema=False)
    @app.get("/health", response_model=schemas.Health, responses={503: {"model": schemas.Health}})
    async def health() -> Response:
        """Whether requests can be answered. It needs no token."""
        return json_answer({"status": "ok"}) if await checkup.passes() else json_answer({"status": "unavailable"}, 503)

    @app.get("/metrics", response_class=Response)
    async def scrape() -> Response:
        """For Prometheus."""
        return Response(prometheus.generate_latest(metrics.registry), media_type=prometheus.CONTENT_TYPE_PLAIN_0_0_4)

    @app.exception_handler(HTTPException)
    async def lost(request: Request, error: HTTPException) -> Response:
        return refusal(error.status_code, f"{error.detail}. See /openapi.json.", headers=error.headers)

    described = app.openapi()
    if tokens.scoring:
        described["components"]["securitySchemes"] = {"token": {"type": "http", "scheme": "bearer"}}
        described["security"], described["paths"]["/health"]["get"]["security"] = [{"token": []}], []
    return AuthMiddleware(app, tokens, metrics, {*described["paths"], "/openapi.json"}, predict)


class AuthMiddleware:
    """Checks the token before any of a body is read, and measures every request.

    It calls `predict` itself, since FastAPI's routing takes about as long as a small model's forward pass.
    """

    def __init__(
        self,
        app: ASGIApp,
        tokens: Tokens,
        metrics: Metrics,
        paths: Collection[str],
        predict: Callable[[Request], Awaitable[Response]],
    ) -> None:
        self._app, self._tokens, self._metrics, self._paths, self._predict = app, tokens, metrics, paths, predict

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        started, status, app, path = time.perf_counter(), 500, self._app, scope["path"]

        async def noting(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        if refused := self._tokens.refusal(path, dict(scope["headers"]).get(b"authorization", b"")):
            app = Early(refused)
        try:
            if app is self._app and (scope["method"], path) == ("POST", "/v1/predict"):
                app = await self._predict(Request(scope, receive))
            return await app(scope, receive, noting)
        finally:
            self._metrics.observe(path if path in self._paths else "other", status, time.perf_counter() - started)


class _Checkup:
    """Asks the shards whenever /health is asked. That route needs no token, so its callers share the call in hand."""

    def __init__(self, follower: ModelReloader) -> None:
        self._follower = follower
        self._in_hand: asyncio.Future[bool] | None = None

    async def passes(self) -> bool:
        if not self._follower.shards:
            return True
        if self._in_hand is None or self._in_hand.done():
            self._in_hand = asyncio.get_running_loop().run_in_executor(None, self._follower.shards_can_answer)
        return await asyncio.shield(self._in_hand)

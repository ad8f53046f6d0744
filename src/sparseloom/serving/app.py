"""The HTTP routes."""

import asyncio
import logging
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import prometheus_client as prometheus
from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp

from sparseloom.errors import ShardError
from sparseloom.kernels import parallel
from sparseloom.serving import schemas
from sparseloom.serving.lanes import Lanes
from sparseloom.serving.limits import BadRequest, Limits
from sparseloom.serving.metrics import Metrics
from sparseloom.serving.middleware import AuthMiddleware
from sparseloom.serving.model import LoadedModel, PendingAnswer
from sparseloom.serving.pending import Pending
from sparseloom.serving.reloader import ModelReloader
from sparseloom.serving.responses import error_response, json_response
from sparseloom.serving.tokens import Tokens
from sparseloom.version import __version__

_log = logging.getLogger("sparseloom")

_THREADS_WAITING_FOR_SHARDS = 32

_Result = TypeVar("_Result")
_ModelMethod = Callable[[LoadedModel, bytes, Limits], PendingAnswer]


def make_app(
    reloader: ModelReloader, limits: Limits, tokens: Tokens | None = None, threads: int | None = None
) -> ASGIApp:
    """Return the ASGI application that serves a reloader's current model.

    Args:
        reloader: Has the model.
        limits: What one request may cost.
        tokens: The tokens that the routes ask for. Without any, they answer everyone.
        threads: How many threads a request may compute on. The default is the process's own number.
    """
    tokens = tokens or Tokens()
    metrics = Metrics(reloader)
    model_runner = _ModelRunner(reloader, limits, metrics, threads or parallel.count())
    health_check = _HealthCheck(reloader)

    # FastAPI's own pages of docs would load their scripts from another site, and its redirects know of no proxy.
    app = FastAPI(title="Sparseloom", version=__version__, docs_url=None, redoc_url=None, redirect_slashes=False)

    # The routes' names and docstrings are published in /openapi.json.

    @app.post("/v1/predict", **schemas.post_route(schemas.PredictRequest, schemas.Predictions))
    async def predict(request: Request) -> Response:
        """A probability or a value for each instance, all from one checkpoint."""
        return await model_runner.answer(request, LoadedModel.begin_predict)

    @app.post("/v1/recommend", **schemas.post_route(schemas.RecommendRequest, schemas.Recommendations))
    async def recommend(request: Request) -> Response:
        """The best items for one user, from a two-tower model."""
        return await model_runner.answer(request, LoadedModel.begin_recommend)

    @app.post(
        "/v1/embeddings", **schemas.post_route(schemas.EmbeddingsRequest, schemas.Embeddings, is_for_any_model=True)
    )
    async def embeddings(request: Request) -> Response:
        """Some rows of a table."""
        return await model_runner.answer(request, LoadedModel.begin_embeddings)

    @app.get("/v1/model", response_model=schemas.About)
    async def model() -> Response:
        """The model being served, and what a request needs."""
        about_server = {
            "limits": limits._asdict(),
            "pinned": bool(reloader.folder.pin),
            "reload_error": reloader.reload_error,
        }
        return json_response(reloader.current.describe() | about_server)

    @app.head("/health", include_in_schema=False)
    @app.get("/health", response_model=schemas.Health, responses={503: {"model": schemas.Health}})
    async def health() -> Response:
        """Whether requests can be answered. It needs no token."""
        if await health_check.passes():
            return json_response({"status": "ok"})
        return json_response({"status": "unavailable"}, 503)

    @app.get("/metrics", response_class=Response)
    async def scrape() -> Response:
        """For Prometheus."""
        return Response(prometheus.generate_latest(metrics.registry), media_type=prometheus.CONTENT_TYPE_PLAIN_0_0_4)

    @app.exception_handler(HTTPException)
    async def no_such_route(request: Request, error: HTTPException) -> Response:
        return error_response(error.status_code, f"{error.detail}. See /openapi.json.", headers=error.headers)

    openapi = app.openapi()  # FastAPI keeps this very dict, and serves it.
    if tokens.scoring:
        _document_bearer_token(openapi)
    known_paths = {*openapi["paths"], "/openapi.json"}
    return AuthMiddleware(app, tokens=tokens, metrics=metrics, known_paths=known_paths, predict=predict)


def _document_bearer_token(openapi: dict[str, Any]) -> None:
    openapi["components"]["securitySchemes"] = {"token": {"type": "http", "scheme": "bearer"}}
    openapi["security"] = [{"token": []}]
    openapi["paths"]["/health"]["get"]["security"] = []


class _ModelRunner:
    """Calls a method of the current model on a request's body, and makes a response of its result or its error."""

    def __init__(self, reloader: ModelReloader, limits: Limits, metrics: Metrics, num_threads: int) -> None:
        self._reloader = reloader
        self._metrics = metrics
        self._num_threads = num_threads
        if reloader.shards:
            self._lanes = Lanes(limits, max(num_threads, _THREADS_WAITING_FOR_SHARDS), may_block=True)
        else:
            self._lanes = Lanes(limits, num_threads, may_block=False)

    async def answer(self, request: Request, method: _ModelMethod) -> Response:
        return await self._lanes.answer(request, partial(self._begin, method))

    def _begin(self, method: _ModelMethod, body: bytes, limits: Limits) -> Pending[Response]:
        answer = self._attempt(method, self._reloader.current, body, limits)
        if isinstance(answer, Response):
            return Pending(lambda: answer)
        return Pending(partial(self._attempt, answer.compute), partial(self._conclude, answer))

    def _attempt(self, step: Callable[..., _Result], *arguments: object) -> _Result | Response:
        """Return what a step of an answer gives, or the response to its error."""
        try:
            with parallel.limit(self._num_threads):
                return step(*arguments)
        except Exception as error:
            return _response_to(error)

    def _conclude(self, answer: PendingAnswer, computed: object) -> Response:
        content = computed if isinstance(computed, Response) else self._attempt(answer.conclude, computed)
        if isinstance(content, Response):
            return content
        self._metrics.count(content)
        return json_response(content)


def _response_to(error: Exception) -> Response:
    if isinstance(error, BadRequest):
        return error_response(error.status, str(error), error.field)
    if isinstance(error, ShardError):
        return error_response(503, str(error))
    _log.error("A request failed.", exc_info=error)
    return error_response(500, f"The model failed with {type(error).__name__}. See the server's log.")


class _HealthCheck:
    """Asks the shards whenever /health is asked. That route needs no token, so its callers share the call in hand."""

    def __init__(self, reloader: ModelReloader) -> None:
        self._reloader = reloader
        self._last_check: asyncio.Future[bool] | None = None

    async def passes(self) -> bool:
        if not self._reloader.shards:
            return True
        if self._last_check is None or self._last_check.done():
            self._last_check = asyncio.get_running_loop().run_in_executor(None, self._reloader.shards_can_answer)
        return await asyncio.shield(self._last_check)

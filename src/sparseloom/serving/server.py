"""`sparseloom serve` as a process: it binds, loads, announces its address, and answers until a signal comes."""

import gc
import logging
import socket
import threading
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field

from sparseloom.checkpoint.directory import CheckpointDirectory
from sparseloom.errors import InputError, missing_extra
from sparseloom.models.catalog import ModelFn
from sparseloom.remote.address import Address
from sparseloom.remote.auth import TOKEN_VARIABLE, ClientAccess, ServerAccess, tls_context
from sparseloom.remote.snapshots import ReadOnlyShards
from sparseloom.serving.limits import Limits
from sparseloom.serving.reloader import ModelReloader

try:
    import fastapi  # noqa: F401
    import prometheus_client  # noqa: F401
    import uvicorn
except ImportError:
    raise missing_extra("sparseloom serve", "serve") from None

from sparseloom.serving.app import make_app
from sparseloom.serving.connections import Connection
from sparseloom.serving.tokens import Tokens

_SECONDS_TO_FINISH = 30
_SECONDS_IDLE = 75
"""Longer than a load balancer keeps an idle connection, so that it never sends on one that is being closed."""


@dataclass(frozen=True)
class Settings:
    """The flags of `sparseloom serve`, with their files read."""

    listen: Address
    access: ServerAccess = field(default_factory=ServerAccess)
    """Its token is the one for scoring."""
    embeddings_token: str | None = field(default=None, repr=False)
    metrics_token: str | None = field(default=None, repr=False)
    limits: Limits = field(default_factory=Limits)
    poll_secs: float = 1.0
    threads: int | None = None
    exact: bool = False
    shards: str | None = None
    """The addresses of read-only shards that have the rows. Without them, the rows are loaded here."""
    shard_access: ClientAccess = field(default_factory=ClientAccess)


def serve(run: str, model_fn: ModelFn | None, settings: Settings, announce: Callable[[str], None]) -> None:
    """Make this process a `Server`, until SIGINT or SIGTERM."""
    _log_to_stderr()
    gc.freeze()  # Else every full collection holds up requests while it walks through all that PyTorch has imported.
    Server(run, model_fn, settings, announce).answer()


class Server(uvicorn.Server):
    """An HTTP server that has its model and its port once it is made, and takes connections during `answer`.

    Args:
        run: The run's folder, which may be pinned to one checkpoint.
        model_fn: The user's own model, if the run has one.
        settings: All the rest.
        announce: Is given "listening on HOST:PORT" once connections are taken.
    """

    def __init__(self, run: str, model_fn: ModelFn | None, settings: Settings, announce: Callable[[str], None]) -> None:
        self._poll_secs = settings.poll_secs
        self._announce = announce
        _check_access(settings.listen, settings.access)
        tls = tls_context(settings.access)

        with ExitStack() as stack:
            self._socket = stack.enter_context(bind(settings.listen))
            shards = None
            if settings.shards is not None:
                shards = ReadOnlyShards(settings.shards, settings.shard_access)
                stack.callback(shards.close)
            self.reloader = ModelReloader(CheckpointDirectory(run), model_fn, shards, exact=settings.exact)
            self._resources = stack.pop_all()
        self.address = Address(settings.listen.host, self._socket.getsockname()[1])

        tokens = Tokens(
            scoring=settings.access.token, embeddings=settings.embeddings_token, metrics=settings.metrics_token
        )
        config = uvicorn_config(make_app(self.reloader, settings.limits, tokens, settings.threads))
        config.ssl = tls
        super().__init__(config)

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        self._announce(f"listening on {self.address}")
        self.reloader.announce()

    def answer(self) -> None:
        """Answer requests and follow the run until SIGINT or SIGTERM, and then finish the requests in hand."""
        stop = threading.Event()
        threading.Thread(target=self.reloader.follow, args=(self._poll_secs, stop), daemon=True).start()
        with self._resources:
            self._resources.callback(stop.set)
            self.run([self._socket])


def _check_access(listen: Address, access: ServerAccess) -> None:
    if listen.is_loopback:
        return
    if not access.token:
        raise InputError(
            f"To listen on {listen}, the server needs a token, from --token-file or {TOKEN_VARIABLE}. Make one with "
            "`openssl rand -hex 32`."
        )
    if not (access.certificate or access.insecure):
        raise InputError(
            f"On {listen}, tokens and requests would travel in the clear. Give --tls-cert and --tls-key. If a proxy "
            "ends TLS or the network protects them, pass --insecure."
        )


def _log_to_stderr() -> None:
    log = logging.getLogger("sparseloom")
    log.addHandler(logging.StreamHandler())
    log.setLevel(logging.INFO)


def uvicorn_config(app: Callable[..., object]) -> uvicorn.Config:
    """Return uvicorn's settings for an application, already loaded."""
    config = uvicorn.Config(
        app,
        http=Connection,
        interface="asgi3",
        lifespan="off",
        ws="none",
        log_config=None,
        access_log=False,
        proxy_headers=False,
        server_header=False,
        timeout_keep_alive=_SECONDS_IDLE,
        timeout_graceful_shutdown=_SECONDS_TO_FINISH,
    )
    config.load()
    return config


def bind(address: Address) -> socket.socket:
    """Return a socket that has the port but doesn't listen yet, so that nothing connects before there is a model."""
    # asyncio turns Nagle's delay off only for a socket that names its protocol.
    bound = socket.socket(address.family, proto=socket.IPPROTO_TCP)
    try:
        bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        bound.bind((address.host, address.port))
    except OSError as error:
        bound.close()
        raise InputError(f"Can't listen on {address}: {error.strerror}. Choose another --listen.") from None
    return bound

"""A shard's Prometheus metrics, over HTTP on a port of their own."""

import socket
import socketserver
import threading
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from wsgiref.simple_server import WSGIRequestHandler, WSGIServer
from wsgiref.types import StartResponse, WSGIEnvironment

from sparseloom.errors import ShardError, missing_extra
from sparseloom.remote.address import Address
from sparseloom.remote.auth import ServerAccess, check_access, is_bearer, tls_context
from sparseloom.remote.read_only import ReadOnlyShard
from sparseloom.remote.shard import Shard
from sparseloom.remote.wire import Message

try:
    import prometheus_client as prometheus
    from prometheus_client.core import GaugeMetricFamily
except ImportError:
    raise missing_extra("--metrics", "serve") from None

LATENCY_BUCKETS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10)
"""The upper bounds of a histogram of response times, in seconds."""


def new_registry() -> prometheus.CollectorRegistry:
    """Return a registry that has only the process's own metrics, such as its memory."""
    registry = prometheus.CollectorRegistry()
    prometheus.ProcessCollector(registry=registry)
    return registry


def gauge_by_table(name: str, documentation: str, values: Mapping[str, float]) -> GaugeMetricFamily:
    """Return a gauge that has a series for each table."""
    gauge = GaugeMetricFamily(name, documentation, labels=["table"])
    for table, value in values.items():
        gauge.add_metric([table], value)
    return gauge


class InstrumentedShard:
    """Stands between a shard and its server, and measures each call."""

    def __init__(self, shard: Shard | ReadOnlyShard) -> None:
        self._shard = shard
        self.registry = new_registry()
        self._calls = prometheus.Counter(
            "sparseloom_shard_calls", "Calls answered.", ["call", "outcome"], registry=self.registry
        )
        self._bytes = prometheus.Counter(
            "sparseloom_shard_bytes", "Bytes of arrays.", ["direction"], registry=self.registry
        )
        self._seconds = prometheus.Histogram(
            "sparseloom_shard_call_seconds",
            "Time to answer.",
            ["call"],
            buckets=LATENCY_BUCKETS,
            registry=self.registry,
        )
        self.registry.register(self)

    def answer(self, request: Message) -> Message:
        """Return the shard's answer."""
        started = time.perf_counter()
        call = str(request.header.get("call"))
        if not self._shard.has_call(call):  # Or a caller could make any number of series.
            call = "other"
        outcome = "error"
        try:
            self._bytes.labels("in").inc(request.size)
            reply = self._shard.answer(request)
            self._bytes.labels("out").inc(reply.size)
            outcome = "pending" if reply.is_pending else "ok"
            return reply
        finally:
            self._calls.labels(call, outcome).inc()
            self._seconds.labels(call).observe(time.perf_counter() - started)

    def collect(self) -> Iterator[GaugeMetricFamily]:
        """Yield the metrics that are read from the shard at each scrape."""
        step, memories = self._shard.contents()
        rows = Counter[str]()
        row_bytes = Counter[str]()
        for memory in memories:
            for name, spec in dict(memory.specs).items():  # A copy, as a client may be making a table.
                rows[name] += memory.size(name)
                row_bytes[name] += memory.size(name) * spec.stride
        yield GaugeMetricFamily("sparseloom_shard_step", "Pushes applied.", step)
        yield gauge_by_table("sparseloom_shard_rows", "Rows held.", rows)
        yield gauge_by_table("sparseloom_shard_row_bytes", "Their size, before the index.", row_bytes)


class MetricsServer(socketserver.ThreadingMixIn, WSGIServer):
    """Serves prometheus_client's app at /metrics, from the moment that it is made until `stop`.

    It asks for the token in `access`, if there is one. The library's own server has no tokens, and does each TLS
    handshake on the one thread that accepts connections.
    """

    daemon_threads = True

    def __init__(self, registry: prometheus.CollectorRegistry, listen: Address, access: ServerAccess) -> None:
        check_access(listen, access)
        self._listen = listen
        self._token = access.token
        self._tls = tls_context(access)
        self._metrics_app = prometheus.make_wsgi_app(registry)
        self.address_family = listen.family
        try:
            super().__init__((listen.host, listen.port), _QuietHandler)
        except OSError as error:
            raise ShardError(f"Can't listen on {listen}: {error.strerror}.") from None
        self.address = Address(listen.host, self.server_port)
        self.set_app(self._guarded_app)
        threading.Thread(target=self.serve_forever, kwargs={"poll_interval": 0.1}, daemon=True).start()

    def _guarded_app(self, environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        authorization = environ.get("HTTP_AUTHORIZATION", "").encode()
        if self._token and not is_bearer(authorization, self._token):
            start_response("401 Unauthorized", [("Content-Type", "text/plain")])
            return [b"The token is missing or wrong.\n"]
        if environ["PATH_INFO"] != "/metrics":
            start_response("404 Not Found", [("Content-Type", "text/plain")])
            return [b"Ask for /metrics.\n"]
        body: Iterable[bytes] = self._metrics_app(environ, start_response)
        return body

    def server_bind(self) -> None:
        """Bind as `WSGIServer` does, but without looking up the host's name, which can take seconds."""
        socketserver.TCPServer.server_bind(self)
        self.server_name = self._listen.host
        self.server_port = self.socket.getsockname()[1]
        self.setup_environ()

    def get_request(self) -> tuple[socket.socket, object]:
        """Accept a connection. Its TLS handshake is left to its own thread, so that a slow one holds up no other."""
        connection, peer = super().get_request()
        if self._tls:
            connection = self._tls.wrap_socket(connection, server_side=True, do_handshake_on_connect=False)
        return connection, peer

    def handle_error(self, *_: object) -> None:
        """Say nothing, as a scraper that hangs up is no news."""

    def stop(self) -> None:
        """Stop serving, and free the port."""
        self.shutdown()
        self.server_close()


class _QuietHandler(WSGIRequestHandler):
    timeout = 10  # Seconds for which a scraper may stall.

    def log_message(self, *_: object) -> None:
        """Keep no access log."""

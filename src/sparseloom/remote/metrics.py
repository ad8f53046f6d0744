"""A shard's Prometheus metrics, over HTTP on a port of their own."""

import socket
import socketserver
import threading
import time
from collections import Counter
from collections.abc import Iterator
from http.server import BaseHTTPRequestHandler
from typing import Any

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

SECONDS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10)


def new_registry() -> prometheus.CollectorRegistry:
    registry = prometheus.CollectorRegistry()
    prometheus.ProcessCollector(registry=registry)
    return registry


class InstrumentedShard:
    """Stands between a shard and its server."""

    def __init__(self, shard: Shard | ReadOnlyShard) -> None:
        self._shard, self.registry = shard, new_registry()
        own: dict[str, Any] = {"namespace": "sparseloom_shard", "registry": self.registry}
        self._calls = prometheus.Counter("calls", "Calls answered.", ["call", "outcome"], **own)
        self._bytes = prometheus.Counter("bytes", "Bytes of arrays.", ["direction"], **own)
        self._seconds = prometheus.Histogram("call_seconds", "Time to answer.", ["call"], buckets=SECONDS, **own)
        self.registry.register(self)

    def answer(self, request: Message) -> Message:
        started, outcome, call = time.perf_counter(), "error", str(request.header.get("call"))
        if not hasattr(self._shard, f"_on_{call}"):  # Or a caller could make any number of series.
            call = "other"
        try:
            self._bytes.labels("in").inc(request.size)
            reply = self._shard.answer(request)
            self._bytes.labels("out").inc(reply.size)
            outcome = "pending" if reply.header.get("pending") else "ok"
            return reply
        finally:
            self._calls.labels(call, outcome).inc()
            self._seconds.labels(call).observe(time.perf_counter() - started)

    def collect(self) -> Iterator[GaugeMetricFamily]:
        step, arenas = self._shard.contents()
        rows, sizes = Counter[str](), Counter[str]()
        for arena in arenas:
            for name, spec in dict(arena.specs).items():
                rows[name] += arena.size(name)
                sizes[name] += arena.size(name) * spec.stride
        yield GaugeMetricFamily("sparseloom_shard_step", "Pushes applied.", step)
        for name, text, values in (("rows", "Rows held.", rows), ("row_bytes", "Their size, before the index.", sizes)):
            family = GaugeMetricFamily(f"sparseloom_shard_{name}", text, labels=["table"])
            for table, value in values.items():
                family.add_metric([table], value)
            yield family


class MetricsServer(socketserver.ThreadingTCPServer):
    """Serves from the moment that it is made until `stop`. It asks for the token in `access`, if there is one."""

    daemon_threads = allow_reuse_address = True

    def __init__(self, registry: prometheus.CollectorRegistry, listen: Address, access: ServerAccess) -> None:
        check_access(listen, access)
        self.registry, self.token, self._tls = registry, access.token, tls_context(access)
        self.address_family = socket.AF_INET6 if ":" in listen.host else socket.AF_INET
        try:
            super().__init__(tuple(listen), _Handler)  # type: ignore[arg-type]
        except OSError as error:
            raise ShardError(f"Can't listen on {listen}: {error.strerror}.") from None
        self.address = Address(listen.host, self.server_address[1])
        threading.Thread(target=self.serve_forever, args=(0.1,), daemon=True).start()

    def get_request(self) -> tuple[socket.socket, object]:
        connection, peer = super().get_request()
        if self._tls:  # The handshake is left to the connection's own thread.
            connection = self._tls.wrap_socket(connection, server_side=True, do_handshake_on_connect=False)
        return connection, peer

    def handle_error(self, *_: object) -> None:
        """A scraper that hangs up is no news."""

    def stop(self) -> None:
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    server: MetricsServer
    timeout = 10

    def do_GET(self) -> None:
        if self.server.token and not is_bearer(self.headers.get("authorization", "").encode(), self.server.token):
            self.send_error(401, "The token is missing or wrong")
        elif self.path.partition("?")[0] != "/metrics":
            self.send_error(404, "Ask for /metrics")
        else:
            body = prometheus.generate_latest(self.server.registry)
            self.send_response(200)
            self.send_header("Content-Type", prometheus.CONTENT_TYPE_PLAIN_0_0_4)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

    def log_message(self, *_: object) -> None:
        pass

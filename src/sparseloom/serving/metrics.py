"""The server's Prometheus metrics."""

from collections.abc import Iterator
from datetime import datetime
from typing import Any

import prometheus_client as prometheus
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, InfoMetricFamily, Metric

from sparseloom.remote.metrics import LATENCY_BUCKETS, new_registry
from sparseloom.serving.reloader import ModelReloader


class Metrics:
    def __init__(self, follower: ModelReloader) -> None:
        self._follower, self.registry = follower, new_registry()
        own: dict[str, Any] = {"namespace": "sparseloom", "registry": self.registry}
        self.instances = prometheus.Counter("instances", "Instances scored.", **own)
        self._requests = prometheus.Counter("requests", "Requests answered.", ["path", "status"], **own)
        self._seconds = prometheus.Histogram(
            "request_seconds", "Time to answer.", ["path"], buckets=LATENCY_BUCKETS, **own
        )
        self._series: dict[tuple[str, int], tuple[prometheus.Counter, prometheus.Histogram]] = {}
        self.registry.register(self)

    def observe(self, path: str, status: int, seconds: float) -> None:
        if (path, status) not in self._series:
            self._series[path, status] = self._requests.labels(path, status), self._seconds.labels(path)
        requests, times = self._series[path, status]
        requests.inc()
        times.observe(seconds)

    def collect(self) -> Iterator[Metric]:
        follower, model = self._follower, self._follower.current
        about, created = model.describe(), datetime.fromisoformat(model.manifest.created).timestamp()
        names = {key: about[key] for key in ("checkpoint", "fingerprint", "model")}
        yield InfoMetricFamily("sparseloom_model", "The model being served.", names)
        yield GaugeMetricFamily("sparseloom_model_step", "Its step.", about["step"])
        yield GaugeMetricFamily("sparseloom_model_saved_seconds", "When it was saved, in Unix time.", created)
        stale = follower.reload_error is not None
        yield GaugeMetricFamily("sparseloom_model_stale", "1 if the best checkpoint can't be loaded.", stale)
        rows = GaugeMetricFamily("sparseloom_model_rows", "Its tables' rows.", labels=["table"])
        for name, table in about["tables"].items():
            rows.add_metric([name], table["rows"])
        reloads = CounterMetricFamily("sparseloom_reloads", "Attempts to take up a checkpoint.", labels=["outcome"])
        for outcome, count in follower.reloads.items():
            reloads.add_metric([outcome], count)
        yield from (rows, reloads)

"""The server's Prometheus metrics."""

from collections.abc import Iterator, Mapping
from datetime import datetime
from typing import Any

import numpy as np
import prometheus_client as prometheus
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    InfoMetricFamily,
    Metric,
)

from sparseloom.arrays import Array
from sparseloom.remote.metrics import LATENCY_BUCKETS, gauge_by_table, new_registry
from sparseloom.serving.reloader import ModelReloader
from sparseloom.serving.traffic import Counts, Traffic


class Metrics:
    """Counts requests as they are answered, and describes the current model at each scrape."""

    def __init__(self, reloader: ModelReloader) -> None:
        self._reloader = reloader
        self.registry = new_registry()
        self._instances = prometheus.Counter("sparseloom_instances", "Instances scored.", registry=self.registry)
        self._recommendations = prometheus.Counter(
            "sparseloom_recommendations", "Lists of items given.", ["popular"], registry=self.registry
        )
        self._requests = prometheus.Counter(
            "sparseloom_requests", "Requests answered.", ["path", "status"], registry=self.registry
        )
        self._seconds = prometheus.Histogram(
            "sparseloom_request_seconds", "Time to answer.", ["path"], buckets=LATENCY_BUCKETS, registry=self.registry
        )
        # By path and status, which spares each request two calls of `labels`.
        self._series: dict[tuple[str, int], tuple[prometheus.Counter, prometheus.Histogram]] = {}
        self.registry.register(self)

    def observe(self, path: str, status: int, seconds: float) -> None:
        """Count a request that has been answered."""
        if (path, status) not in self._series:
            self._series[path, status] = (self._requests.labels(path, status), self._seconds.labels(path))
        requests, latencies = self._series[path, status]
        requests.inc()
        latencies.observe(seconds)

    def count(self, answer: Mapping[str, Any]) -> None:
        """Count what a model's answer holds."""
        if "predictions" in answer:
            self._instances.inc(len(answer["predictions"]))
        elif "popular" in answer:
            self._recommendations.labels("true" if answer["popular"] else "false").inc()

    def collect(self) -> Iterator[Metric]:
        """Yield the metrics that are read from the reloader at each scrape."""
        model = self._reloader.current
        about = model.describe()
        identity = {key: about[key] for key in ("checkpoint", "fingerprint", "model")}
        yield InfoMetricFamily("sparseloom_model", "The model being served.", identity)
        yield GaugeMetricFamily("sparseloom_model_step", "Its step.", about["step"])

        saved_at = datetime.fromisoformat(model.manifest.created).timestamp()
        yield GaugeMetricFamily("sparseloom_model_saved_seconds", "When it was saved, in Unix time.", saved_at)

        is_stale = self._reloader.reload_error is not None
        yield GaugeMetricFamily("sparseloom_model_stale", "1 if the best checkpoint can't be loaded.", is_stale)

        rows = {name: table["rows"] for name, table in about["tables"].items()}
        yield gauge_by_table("sparseloom_model_rows", "Its tables' rows.", rows)

        reloads = CounterMetricFamily("sparseloom_reloads", "Attempts to take up a checkpoint.", labels=["outcome"])
        for outcome, count in self._reloader.reloads.items():
            reloads.add_metric([outcome], count)
        yield reloads

        if model.traffic:
            totals = model.traffic.totals()
            yield _histogram_of_predictions(model.traffic, totals)
            yield from _column_metrics(model.traffic, totals)


def _histogram_of_predictions(traffic: Traffic, totals: Counts) -> Metric:
    histogram = HistogramMetricFamily("sparseloom_predictions", "Predictions given.", labels=["label"])
    for number, (label, edges) in enumerate(traffic.edges.items()):
        buckets = zip([*map(str, edges), "+Inf"], totals.buckets[number].cumsum().tolist(), strict=True)
        histogram.add_metric([label], list(buckets), float(totals.prediction_sums[number]))
    return histogram


def _column_metrics(traffic: Traffic, totals: Counts) -> Iterator[Metric]:
    """Yield counters, for a share over any window of time, and the shares under the checkpoint being served."""
    columns = traffic.columns
    id_columns = traffic.id_columns
    cells = totals.instances.repeat(len(columns))
    yield _by_column(CounterMetricFamily, "cells", "Cells scored.", columns, cells)
    yield _by_column(CounterMetricFamily, "blanks", "Those that were blank.", columns, totals.blanks)
    yield _by_column(CounterMetricFamily, "ids", "Ids looked up.", id_columns, totals.ids)
    yield _by_column(CounterMetricFamily, "unknown_ids", "Those that had no row.", id_columns, totals.unknown_ids)

    recent = traffic.since_start(totals)
    blank_shares = recent.blanks / np.maximum(recent.instances, 1)
    unknown_shares = recent.unknown_ids / np.maximum(recent.ids, 1)
    yield _by_column(GaugeMetricFamily, "blank_share", "Of cells, under this checkpoint.", columns, blank_shares)
    yield _by_column(GaugeMetricFamily, "unknown_share", "Of ids, under this checkpoint.", id_columns, unknown_shares)


def _by_column(
    kind: type[CounterMetricFamily | GaugeMetricFamily], name: str, about: str, columns: list[str], values: Array
) -> Metric:
    family = kind(f"sparseloom_column_{name}", about, labels=["column"])
    for column, value in zip(columns, values.tolist(), strict=True):
        family.add_metric([column], value)
    return family

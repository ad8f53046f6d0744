"""The rows that a stretch of steps is taken over: a run's, or one day's."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cache
from typing import Self

from sparseloom.data.examples import Examples
from sparseloom.data.feed import Feed, OrderedFeed, StreamFeed, encode_all
from sparseloom.data.order import Order, scattered, window_rows
from sparseloom.data.schema import Schema
from sparseloom.data.shelf import Shelf
from sparseloom.data.source import Source
from sparseloom.errors import InputError
from sparseloom.repro import seeds
from sparseloom.training.intake import PROBE_ROWS, Surveyed
from sparseloom.training.job import Job

Rereadable = Callable[[], Iterable[Examples]]


@dataclass(frozen=True)
class Stint:
    feed: Feed
    full_size: int
    """The rows in a batch, unless it is an epoch's last."""
    probe: list[Examples]
    """A few rows from all over."""
    shelf: Shelf | None = None
    order: Order | None = None
    """Like `shelf`, None for a stream."""
    held_out: Rereadable | None = None

    @classmethod
    def of_run(cls, job: Job, schema: Schema, source: Source, found: Surveyed) -> Self:
        assert job.batch_size is not None
        shelf, window, probe = (
            found.shelf,
            found.window_rows,
            [schema.encode(each, source.locate) for each in found.probe],
        )
        if shelf is None:
            return cls(StreamFeed(source, schema, job.batch_size), min(job.batch_size, found.surveyed_rows), probe)
        count = min(max(round(job.holdout * len(shelf)), 1), len(shelf) - 1) if job.holdout else 0
        if job.holdout and not count:
            raise InputError(f"{source.name} has too few rows to hold any out. Give --epochs instead.")
        order = Order(len(shelf), count, job.batch_size, job.slice_size, window, not job.no_shuffle, job.seed)
        feed, rows = OrderedFeed(source.locate, shelf, schema, order), order.held_out_rows
        full_size = min(job.batch_size, (found.surveyed_rows if job.no_shuffle and not count else len(shelf)) - count)

        def held_out() -> Iterator[Examples]:
            return (feed.load(rows[at : at + window]) for at in range(0, count, window))

        in_memory = cache(lambda: list(held_out()))
        return cls(
            feed, full_size, probe, shelf, order, None if not count else in_memory if count <= window else held_out
        )

    @classmethod
    def of_day(cls, job: Job, schema: Schema, source: Source, shelf: Shelf, day: str) -> Self:
        """An example counts the same on a day that is shorter than a batch."""
        assert job.batch_size is not None
        rows, seed = len(shelf), int(seeds.stream(job.seed, "day", day))
        order = Order(
            rows, 0, job.batch_size, job.slice_size, window_rows(len(schema.features)), not job.no_shuffle, seed
        )
        feed = OrderedFeed(source.locate, shelf, schema, order)
        return cls(
            feed, job.batch_size, [feed.load(scattered(rows, min(rows, PROBE_ROWS), seed, "probe"))], shelf, order
        )


def validation_on(source: Source, schema: Schema) -> Rereadable:
    schema = schema.for_evaluation(source)
    if not sum(map(len, encode_all(source, schema))):  # A bad row should show now, not at the first validation.
        raise source.empty()
    return lambda: encode_all(source, schema)

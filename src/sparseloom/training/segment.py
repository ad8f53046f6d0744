"""The rows that a stretch of steps is taken over: a run's, or one day's."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cache
from typing import Self

from sparseloom.config.job import Job
from sparseloom.data.dataset import IndexedDataset
from sparseloom.data.examples import Examples
from sparseloom.data.formats.chunks import in_parts
from sparseloom.data.loader import DataLoader, SampledLoader, StreamLoader, encode_all
from sparseloom.data.sampler import BLOCK_ROWS, Sampler, stratified_sample, window_rows, window_rows_with_lists
from sparseloom.data.schema import Schema
from sparseloom.data.source import Source
from sparseloom.errors import InputError
from sparseloom.repro import seeds
from sparseloom.training.prepare import SANITY_ROWS, PreparedData

BatchFactory = Callable[[], Iterable[Examples]]

_ROWS_FOR_LIST_LENGTHS = 1 << 14


@dataclass(frozen=True)
class TrainingSegment:
    feed: DataLoader
    full_size: int
    """The rows in a batch, unless it is an epoch's last."""
    probe: list[Examples]
    """A few rows from all over."""
    shelf: IndexedDataset | None = None
    order: Sampler | None = None
    """Like `shelf`, None for a stream."""
    held_out: BatchFactory | None = None

    @classmethod
    def of_run(cls, job: Job, schema: Schema, source: Source, found: PreparedData) -> Self:
        """Return the rows of a run without --days, less any that are held out."""
        assert job.batch_size is not None
        shelf = found.dataset
        probe = [schema.encode(each, source.locate) for each in found.sanity_sample]
        if shelf is None:
            return cls(StreamLoader(source, schema, job.batch_size), min(job.batch_size, found.surveyed_rows), probe)

        count = min(max(round(job.holdout * len(shelf)), 1), len(shelf) - 1) if job.holdout else 0
        if job.holdout and not count:
            raise InputError(f"{source.name} has too few rows to hold any out. Give --epochs instead.")
        window = _window_rows(job, schema, source, shelf, found.window_rows)
        order = Sampler(
            rows=len(shelf),
            held_out=count,
            batch_size=job.batch_size,
            slice_size=job.slice_size,
            window_rows=window,
            shuffle=not job.no_shuffle,
            seed=job.seed,
            # Rows that are kept in order are in order of time, and validation must not see the future.
            holds_out_last=job.no_shuffle if job.holdout_rows is None else job.holdout_rows == "last",
        )
        feed = SampledLoader(source.locate, shelf, schema, order)
        if not count:
            rows = found.surveyed_rows if job.no_shuffle else len(shelf)
            return cls(feed, min(job.batch_size, rows), probe, shelf, order)

        def read_held_out() -> Iterator[Examples]:
            return (feed.load(order.held_out_rows[at : at + window]) for at in range(0, count, window))

        held_out: BatchFactory = cache(lambda: list(read_held_out())) if count <= window else read_held_out
        return cls(feed, min(job.batch_size, len(shelf) - count), probe, shelf, order, held_out)

    @classmethod
    def of_day(cls, job: Job, schema: Schema, source: Source, shelf: IndexedDataset, day: str) -> Self:
        """Return a day's rows. An example counts the same on a day that is shorter than a batch."""
        assert job.batch_size is not None
        rows = len(shelf)
        seed = int(seeds.stream(job.seed, "day", day))
        order = Sampler(
            rows=rows,
            held_out=0,
            batch_size=job.batch_size,
            slice_size=job.slice_size,
            window_rows=_window_rows(job, schema, source, shelf, window_rows(len(schema.features))),
            shuffle=not job.no_shuffle,
            seed=seed,
        )
        feed = SampledLoader(source.locate, shelf, schema, order)
        probe = feed.load(stratified_sample(rows, min(rows, SANITY_ROWS), seed, "probe"))
        return cls(feed, job.batch_size, [probe], shelf, order)


def _window_rows(job: Job, schema: Schema, source: Source, shelf: IndexedDataset, usual: int) -> int:
    """Return the rows in a window. Ids are counted as they are encoded, so the result is the same in any format."""
    if job.window_rows is not None:
        return job.window_rows
    if all(feature.role in ("categorical", "numeric") for feature in schema.features):
        return usual
    sample = stratified_sample(len(shelf), min(len(shelf), _ROWS_FOR_LIST_LENGTHS), job.seed, "list lengths")
    chunks = in_parts(shelf.take(sample, schema.columns), BLOCK_ROWS)
    ids = sum(len(schema.encode(chunk, source.locate).ids) for chunk in chunks)
    return window_rows_with_lists(usual, len(shelf), len(schema.features), ids / len(sample))


def validation_on(source: Source, schema: Schema) -> BatchFactory:
    schema = schema.for_validation(source)
    if not sum(map(len, encode_all(source, schema))):  # A bad row should show now, not at the first validation.
        raise source.no_rows_error()
    return lambda: encode_all(source, schema)

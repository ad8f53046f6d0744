"""Reading data under a run's stored schema: a later day's, or all of it again on a resume."""

from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from typing import Any, NamedTuple

import pyarrow as pa

from sparseloom.config import defaults
from sparseloom.config.job import Job
from sparseloom.config.roles import options_of
from sparseloom.data import sampler
from sparseloom.data.dataset import IndexedDataset
from sparseloom.data.join_checks import check_matches
from sparseloom.data.joins import Join, SideFile, apply_joins, source_columns
from sparseloom.data.schema import Schema
from sparseloom.data.source import Source
from sparseloom.data.spill import SpillFile
from sparseloom.errors import InputError
from sparseloom.fs.files import Location
from sparseloom.training import prepare
from sparseloom.training.callbacks import Callbacks
from sparseloom.training.prepare import PreparedData

_ROWS_MATCHED = 1 << 14


def open_data(job: Job, schema: Schema, data: Any) -> Source:
    """Open data whose columns are spelled as the schema's."""
    return Source(data, options_of(job)._replace(known=schema.columns))


@contextmanager
def indexed(
    job: Job, schema: Schema, source: Source, folder: Location, callbacks: Callbacks
) -> Iterator[IndexedDataset]:
    """Yield all of a source's rows, bad ones included. Any temporary copy is in `folder` until the block ends."""
    schema.for_training(source)
    window_rows = None if job.no_shuffle else sampler.window_rows(len(schema.features))
    with closing(SpillFile(folder, callbacks.on_rows_read, shared=job.distributed)) as spool:
        yield IndexedDataset.from_source(source, schema.columns, spool, window_rows)


def valid_rows(job: Job, schema: Schema, source: Source, shelf: IndexedDataset) -> IndexedDataset:
    """Return the shelf without the bad rows that the job skips. If none is left, the fault is not in a few rows."""
    schema.for_training(source)
    sound = shelf.without_bad_rows(source, schema.columns) if job.on_bad_rows == "skip" else shelf
    if len(shelf) and not len(sound):
        raise source.no_rows_error()
    source.report()
    return sound


@contextmanager
def reread(
    job: Job, schema: Schema, source: Source, folder: Location, callbacks: Callbacks, streams: bool
) -> Iterator[PreparedData]:
    """Yield the rows of a run that is resumed. There is no survey, so nothing is guessed again."""

    def surveyed(shelf: IndexedDataset | None, seen: IndexedDataset) -> PreparedData:
        rows = min(len(seen), defaults.HEAD_ROWS) if job.no_shuffle else len(seen)
        probe = seen.take(
            sampler.stratified_sample(rows, min(rows, prepare.SANITY_ROWS), job.seed, "probe"), schema.columns
        )
        window_rows = sampler.window_rows(len(schema.features))
        return PreparedData(job, schema, shelf, window_rows, rows, list(probe), notes=[], guessed=[], unsettled=[])

    if streams:
        schema.for_training(source)
        yield surveyed(None, IndexedDataset.head(source, schema.columns, defaults.HEAD_ROWS))
        source.report()
        return
    with indexed(job, schema, source, folder, callbacks) as everything:
        shelf = valid_rows(job, schema, source, everything)
        yield surveyed(shelf, shelf)


def joined_files(job: Job) -> list[SideFile]:
    try:
        return [SideFile(join, options_of(job)) for join in job.join]
    except InputError as error:
        raise InputError(f"{error} The run joins that file. If it has moved, give --join again.") from None


class Rejoined(NamedTuple):
    """A joined file as it is now."""

    join: Join
    file_name: str
    file_keys: pa.Array


def rejoined(schema: Schema, job: Job) -> list[Rejoined]:
    """Read the schema's joined files again, since new keys arrive with new days."""
    sides = joined_files(job)
    result = []
    for old in schema.joins:
        names = {name.casefold() for name in old.columns}
        alike = [side for side in sides if side.key.casefold() == old.key.casefold()]
        side = max(alike, key=lambda each: len(names & {name.casefold() for name in each.columns}))
        join, everything = side.read(old.columns, old.rules)
        result.append(Rejoined(Join(**{**dict(old), "table": join.table}), side.source.name, everything.batch[0]))
    return result


def check_joins(files: Sequence[Rejoined], source: Source, shelf: IndexedDataset) -> None:
    """Refuse a day whose rows match none of a joined file's, or miss them by a slip of spelling."""
    joins = [file.join for file in files]
    sample = sampler.stratified_sample(len(shelf), min(len(shelf), _ROWS_MATCHED), 0, "sample")
    for join, file_name, file_keys in files:
        chunks = (
            apply_joins(joins, chunk, source.locate) for chunk in shelf.take(sample, source_columns(joins, [join.key]))
        )
        check_matches(join, file_name, file_keys, (chunk.batch[join.key] for chunk in chunks))

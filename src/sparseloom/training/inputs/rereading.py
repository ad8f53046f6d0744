"""Reading data under a run's stored schema: a later day's, or all of it again on a resume."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from sparseloom import notices
from sparseloom.config import defaults
from sparseloom.config.job import Job
from sparseloom.config.reading import reader_options
from sparseloom.data import indexing, sampler, spread
from sparseloom.data.dataset import IndexedDataset
from sparseloom.data.join_checks import check_matches
from sparseloom.data.join_files import SideFile, compress
from sparseloom.data.joins import Join, apply_joins, source_columns
from sparseloom.data.schema import Schema
from sparseloom.data.source import Source
from sparseloom.errors import InputError
from sparseloom.fs.files import Location
from sparseloom.training.callbacks import Callbacks
from sparseloom.training.inputs.prepare import PreparedData, expected_window, sanity_sample, spill_in, with_own_events

_EXAMPLES_MATCHED = 1 << 14


def open_data(job: Job, schema: Schema, data: Any) -> Source:
    """Open data so that its columns are spelled as the schema's."""
    return Source(data, reader_options(job)._replace(known=schema.columns))


@contextmanager
def indexed(
    job: Job, schema: Schema, source: Source, folder: Location, callbacks: Callbacks
) -> Iterator[IndexedDataset]:
    """Yield all of a source's examples, bad ones included. Any temporary copy is in `folder` until the block ends."""
    schema.for_training(source)
    window_rows = expected_window(job, len(schema.features))
    with spill_in(folder, callbacks) as spill:
        yield indexing.index(source, schema.columns, spill, window_rows)


def valid_rows(job: Job, schema: Schema, dataset: IndexedDataset) -> IndexedDataset:
    """Return the dataset without the bad examples that the job skips. If none is left, the fault is not in a few."""
    source = dataset.source
    schema.for_training(source)
    valid = dataset
    if job.on_bad_rows == "skip":
        valid = dataset.without_bad_rows(schema.columns)
    if len(dataset) and not len(valid):
        raise source.no_rows_error()
    source.report()
    return valid


@contextmanager
def reread(
    job: Job,
    schema: Schema,
    source: Source,
    folder: Location,
    callbacks: Callbacks,
    streams: bool,
    *,
    is_resumed: bool = True,
) -> Iterator[PreparedData]:
    """Yield the data of a run that is resumed, or else other data. There is no survey, so nothing is guessed again."""
    if streams:
        schema.for_training(source)
        yield _as_prepared(job, schema, IndexedDataset.head(source, schema.columns, defaults.HEAD_ROWS), streams=True)
        source.report()
    else:
        with indexed(job, schema, source, folder, callbacks) as dataset:
            prepared = _as_prepared(job, schema, valid_rows(job, schema, dataset), streams=False)
            with with_own_events(prepared, folder, is_resumed) as recorded:
                yield recorded


def _as_prepared(job: Job, schema: Schema, dataset: IndexedDataset, streams: bool) -> PreparedData:
    """Return what the run's first command prepared. For a stream, `dataset` has only the first examples."""
    surveyed_rows = min(len(dataset), defaults.HEAD_ROWS) if job.no_shuffle else len(dataset)
    return PreparedData(
        job=job,
        schema=schema,
        dataset=None if streams else dataset,
        window_rows=sampler.window_rows(len(schema.features)),
        surveyed_rows=surveyed_rows,
        sanity_sample=spread.run(sanity_sample, dataset, surveyed_rows, schema, job.seed),
    )


def joined_files(job: Job) -> list[SideFile]:
    """Open the files that a stored job joins."""
    options = reader_options(job)
    try:
        return [SideFile(join, options) for join in job.join]
    except InputError as error:
        raise InputError(f"{error} The run joins that file. If it has moved, give --join again.") from None


class Rejoined(NamedTuple):
    """A joined file as it is now."""

    join: Join
    file_name: str
    file_keys: pa.Array


def rejoined(schema: Schema, job: Job) -> list[Rejoined]:
    """Read the schema's joined files again, since new keys arrive with new days."""
    if not schema.joins:
        return []
    files = spread.run(_read_joins, schema, joined_files(job))
    for file in files:
        if file.join.forgotten:
            notices.note(
                f"{file.file_name} still has {len(file.join.forgotten):,} id(s) that were forgotten, so their lines "
                "are left out. Take them out of the file."
            )
    return files


@spread.task
def _read_joins(schema: Schema, sides: list[SideFile]) -> list[Rejoined]:
    files = []
    for stored in schema.joins:
        side = file_of(stored, sides)
        current, content = side.read(stored.columns, stored.rules)
        join = Join(**{**dict(stored), "table": current.table})
        keys = content.batch[0]
        if stored.forgotten:
            join = _without_forgotten(join)
            keys = keys.filter(join.match_keys(keys).is_valid())
        files.append(Rejoined(join, file_name=side.source.name, file_keys=keys))
    return files


def _without_forgotten(join: Join) -> Join:
    """Leave out the lines that `forget` has erased. Of those that the file no longer has, no trace is kept."""
    hashes = join.key_hashes()
    is_forgotten = np.isin(hashes, np.array(join.forgotten, np.uint64))
    table = compress(join.batch.filter(~is_forgotten)).to_pybytes()
    return Join(**{**dict(join), "table": table, "forgotten": tuple(hashes[is_forgotten].tolist())})


def file_of(join: Join, sides: Sequence[SideFile]) -> SideFile:
    """Return the file that has the join's key and most of its columns. Its path may have changed."""
    wanted = {name.casefold() for name in join.columns}
    with_key = [side for side in sides if side.key.casefold() == join.key.casefold()]
    return max(with_key, key=lambda side: len(wanted & {name.casefold() for name in side.columns}))


def check_joins(files: Sequence[Rejoined], dataset: IndexedDataset) -> None:
    """Refuse a day whose examples match none of a joined file's keys, or miss them by a slip of spelling."""
    joins = [file.join for file in files]
    sample = sampler.stratified_sample(len(dataset), min(len(dataset), _EXAMPLES_MATCHED), 0, "sample")
    for join, file_name, file_keys in files:
        chunks = dataset.gather(sample, source_columns(joins, [join.key]))
        keys = (apply_joins(joins, chunk, dataset.source.locate).batch[join.key] for chunk in chunks)
        check_matches(join, file_name, file_keys, keys)

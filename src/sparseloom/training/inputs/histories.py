"""Where a command's histories are recorded. A job without any gets no further than this module."""

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from sparseloom import notices
from sparseloom.arrays import Ints
from sparseloom.checkpoint.shared_files import SharedFile
from sparseloom.config.job import Job
from sparseloom.data import spread
from sparseloom.data.dataset import IndexedDataset
from sparseloom.data.formats.chunks import Chunk
from sparseloom.data.histories.history import History
from sparseloom.data.joins import apply_joins
from sparseloom.data.label import Label
from sparseloom.data.schema import Schema
from sparseloom.data.source import Source
from sparseloom.errors import writing
from sparseloom.fs import files
from sparseloom.fs.files import Location

TRAINING = ".events"
VALIDATION = ".valid-events"
"""The folders of a run in which a command sorts its logs."""

_MOST_IDLE_DAYS = 365


class Recorder:
    """Adds logs to schemas. Their sorted events last for as long as both this is open and a schema refers to them.

    Args:
        folder: Its own, which any workers can reach. A killed command's files there are removed. Without one, the
            events are in nameless files of this process, which outlast this object.
    """

    def __init__(self, folder: Location | None = None) -> None:
        is_of_use = isinstance(folder, Path) or spread.num_workers() > 0
        self._folder = folder.absolute() if folder is not None and is_of_use else None
        self._has_made_folder = False

    def record(
        self, schema: Schema, dataset: IndexedDataset, *, labels: Sequence[Label] | None = None, again: bool = False
    ) -> tuple[Schema, Ints]:
        """Do as `recording.record` does."""
        if not schema.histories:
            return schema, np.empty(0, np.int64)
        from sparseloom.data.histories import recording

        with self._place() as folder:
            schema = schema.with_histories([self._within_reach(history, folder) for history in schema.histories])
            recorded = recording.record(schema, dataset, folder, labels=labels, again=again)
            self._keep(recorded.schema, folder)
        return recorded

    def compact(self, schema: Schema, job: Job) -> Schema:
        """Return a schema with its histories within their bounds, before a further log is added for good."""
        if not schema.histories:
            return schema
        from sparseloom.data.histories import recording

        is_evicted_if_idle = job.max_idle_days is not None and not job.evict_both
        most_idle_days = job.max_idle_days if is_evicted_if_idle else None
        with self._place() as folder:
            schema = recording.compacted(
                schema, folder, round(24 * (_MOST_IDLE_DAYS if most_idle_days is None else most_idle_days))
            )
            self._keep(schema, folder)
        return schema

    def remove_all_but(self, schema: Schema) -> None:
        """Remove the files that this schema doesn't need."""
        if self._folder is not None and self._has_made_folder:
            needed = {file.path.name for file in _files_of(schema)}
            with writing(f"to {self._folder}"):
                for path in files.children(self._folder):
                    if path.name not in needed:
                        path.unlink(missing_ok=True)

    def close(self) -> None:
        if self._folder is not None and self._has_made_folder:
            files.remove_tree(self._folder)

    @contextmanager
    def _place(self) -> Iterator[Location]:
        if self._folder is None:
            with writing("a temporary folder"):
                temporary = tempfile.TemporaryDirectory(prefix="sparseloom-", ignore_cleanup_errors=True)
            with temporary as folder:
                yield Path(folder)
            return
        if not self._has_made_folder:
            files.remove_tree(self._folder)
            with writing(f"to {self._folder}"):
                self._folder.mkdir(parents=True, exist_ok=True)
            self._has_made_folder = True
        yield self._folder

    def _keep(self, schema: Schema, folder: Location) -> None:
        """Open the new files if their folder is about to go."""
        if self._folder is None:
            for file in _files_of(schema):
                if file.path.parent == folder:
                    file.open()

    def _within_reach(self, history: History, folder: Location) -> History:
        """Copy for the workers the files that only this process still has, as an updated model's."""
        if not spread.num_workers():
            return history
        logs = []
        for log in history.logs:
            copies = (file if file.path.exists() else SharedFile.write(folder, file.blocks()) for file in log.files)
            logs.append(log.model_copy(update={"files": tuple(copies)}))
        return history.model_copy(update={"logs": tuple(logs)})


@spread.task
def warn_if_empty(schema: Schema, sample: Sequence[Chunk], source: Source) -> None:
    """Warn of a history that none of some examples from all over has anything in."""
    chunks = [apply_joins(schema.joins, chunk, source.locate) for chunk in sample]
    for history in schema.histories:
        lists = (history.lists(history.queries(chunk, source.locate)) for chunk in chunks)
        if history.label is None and not any(len(of_chunk.values) for of_chunk in lists):
            when = f' "{history.time.name}"' if history.time else " row"
            notices.warn(
                f'"{history.name}" is empty, as hardly any "{history.user}" has an earlier{when} in {source.name}. '
                "Check that --history names the item and then the user."
            )


def inherited(schema: Schema, old: Sequence[History]) -> Schema:
    """Return a new run's schema with the events of an old run's histories, where those are of the same columns."""
    by_columns = {_identity(history): history for history in old}
    histories = []
    for history in schema.histories:
        earlier = by_columns.get(_identity(history), history)
        carried = {name: getattr(earlier, name) for name in ("logs", "rows", "first_row", "hours")}
        histories.append(history.model_copy(update=carried))
    return schema.with_histories(histories)


def after_days(schema: Schema, days: float) -> Schema:
    """Return the schema with its histories' count of hours moved on."""
    hours = round(24 * days)
    return schema.with_histories([each.model_copy(update={"hours": each.hours + hours}) for each in schema.histories])


def _identity(history: History) -> tuple[object, ...]:
    kind_of_time = None if history.time is None else history.time.is_ordinal
    return history.item, history.user, history.label, kind_of_time


def _files_of(schema: Schema) -> list[SharedFile]:
    return [file for history in schema.histories for log in history.logs for file in log.files]

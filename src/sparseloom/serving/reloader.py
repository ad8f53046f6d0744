"""Which model is being served: a run's best, as that changes."""

import gc
import logging
import threading
import time
import weakref
from collections import Counter

from sparseloom import notices
from sparseloom.checkpoint.directory import CheckpointDirectory
from sparseloom.checkpoint.manifest import Manifest
from sparseloom.errors import SparseloomError
from sparseloom.fs.files import Location
from sparseloom.models.catalog import ModelFn
from sparseloom.remote.snapshots import ReadOnlyShards
from sparseloom.serving.model import LoadedModel
from sparseloom.store.read_only import ReadOnlyBackend
from sparseloom.training.model import saved_runtime
from sparseloom.training.state import RunState

_log = logging.getLogger("sparseloom")

_LONGEST_TICK = 5.0
"""Seconds. Well within the shards' lease."""
_LONGEST_PAUSE = 60.0


class ModelReloader:
    """A request takes `current` once and keeps it. A new model is loaded and tried beside it, and then put in place."""

    def __init__(
        self, folder: CheckpointDirectory, own: ModelFn | None = None, shards: ReadOnlyShards | None = None
    ) -> None:
        self.folder, self.shards, self._own = folder, shards, own
        self.reloads = Counter({"ok": 0, "failed": 0})
        self.reload_error: str | None = None
        """Why the best checkpoint isn't the one being served."""
        self.shard_error: str | None = None
        self._failed: str | None = None
        self._pause = self._retry_at = 0.0
        self._retired = weakref.WeakSet[LoadedModel]()
        self.current = folder.read("best", self._load)

    def _load(self, manifest: Manifest, path: Location, earlier: ReadOnlyBackend | None = None) -> LoadedModel:
        record = RunState.of(manifest, self.folder.path)
        model = saved_runtime(record, manifest, self._own, self.folder.path)
        rows = self.shards.open(manifest, path) if self.shards else ReadOnlyBackend(manifest, path, earlier=earlier)
        return LoadedModel(record, model, rows)

    def follow(self, seconds: float, stop: threading.Event) -> None:
        due = time.monotonic() + seconds
        while not stop.wait(min(seconds, _LONGEST_TICK)):
            if self._retired:  # Held by a request in hand, or by the traceback of one that failed.
                gc.collect()
            if time.monotonic() >= due:
                self.refresh()
                due = time.monotonic() + seconds
            self.watch_shards()

    def refresh(self) -> None:
        """Take up the best checkpoint, if it is another. Whatever goes wrong, the old one goes on being served."""
        if self.folder.pin:
            return
        best, started = None, time.monotonic()
        try:
            best = self.folder.head().best
            if best == self.current.manifest.id:
                self.reload_error = self._failed = None
                return
            if best and best == self._failed and started < self._retry_at:
                return
            earlier = self.current.rows if isinstance(self.current.rows, ReadOnlyBackend) else None
            new = self.folder.read("best", lambda manifest, path: self._load(manifest, path, earlier))
        except Exception as error:
            self._fail(_explained(error), best, time.monotonic() - started)
            return
        self._retired.add(self.current)
        self.current, self.reload_error, self._failed = new, None, None
        self.reloads["ok"] += 1
        self.announce()

    def announce(self) -> None:
        _log.info("Serving checkpoint %s, of step %s.", self.current.manifest.id, f"{self.current.manifest.step:,}")

    def _fail(self, cause: str, checkpoint: str | None, took: float) -> None:
        """It is tried again, ever less often, since a file may be put back or a file server return."""
        self._pause = min(2 * self._pause, _LONGEST_PAUSE) if checkpoint == self._failed and self._pause else 0.5
        self._failed, self._retry_at = checkpoint, time.monotonic() + max(self._pause, 2 * took)
        if cause != self.reload_error:
            notices.warn(f"{cause} Still serving checkpoint {self.current.manifest.id}.")
        self.reloads["failed"] += 1
        self.reload_error = cause

    def shards_can_answer(self) -> bool:
        """Return whether every shard answers for the checkpoint being served, now and not just at the last look."""
        if self.shards is None:
            return True
        return self.shard_error is None and self.shards.can_answer(self.current.manifest)

    def watch_shards(self) -> None:
        if self.shards:
            try:
                self.shards.hold(self.current.manifest)
                self.shard_error = None
            except Exception as error:
                if _explained(error) != self.shard_error:
                    notices.warn(_explained(error))
                self.shard_error = _explained(error)


def _explained(error: Exception) -> str:
    return str(error) if isinstance(error, SparseloomError) else f"{error!r}."

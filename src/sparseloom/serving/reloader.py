"""Which model is being served: a run's best, as that changes."""

import gc
import logging
import threading
import time
import weakref
from collections import Counter
from functools import partial

from sparseloom import notices
from sparseloom.checkpoint.directory import CheckpointDirectory
from sparseloom.checkpoint.manifest import Manifest
from sparseloom.errors import SparseloomError
from sparseloom.fs.files import Location
from sparseloom.inference.saved_runtime import saved_runtime
from sparseloom.models.catalog import ModelFn
from sparseloom.remote.snapshots import ReadOnlyShards
from sparseloom.serving.model import LoadedModel
from sparseloom.store.served_rows import ServedRows
from sparseloom.training.state import RunState

_log = logging.getLogger("sparseloom")

_MAX_TICK_SECONDS = 5.0
"""The shards' lease is renewed at each tick, so this is well within it."""
_FIRST_BACKOFF_SECONDS = 0.5
_MAX_BACKOFF_SECONDS = 60.0
_SECONDS_FOR_REQUESTS_IN_HAND = 0.25
"""How long after a switch to wait for them. If they take longer, the rows are settled at a later tick."""


class ModelReloader:
    """Keeps a run's best checkpoint loaded as `current`.

    A request takes `current` once and keeps it. A new model is tried beside it and then put in place. The two share
    their rows in memory, which take up the difference once the last request has left the old one.

    Args:
        folder: The run's folder. If it is pinned to a checkpoint, only `forget`'s rewriting of that is loaded.
        model_fn: The user's own model, if the run has one.
        shards: Read-only shards that have the rows. Without them, the rows are loaded into this process.
        exact: Whether a two-tower model scores every item for a request, however many there are.
    """

    def __init__(
        self,
        folder: CheckpointDirectory,
        model_fn: ModelFn | None = None,
        shards: ReadOnlyShards | None = None,
        *,
        exact: bool = False,
    ) -> None:
        self.folder = folder
        self.shards = shards
        self._model_fn = model_fn
        self._exact = exact

        self.reloads = Counter({"ok": 0, "failed": 0})
        self.reload_error: str | None = None
        """Why the best checkpoint isn't the one being served."""
        self.shard_error: str | None = None
        """Why the shards didn't hold the checkpoint when they were last asked to."""

        self._failed_checkpoint: str | None = None
        self._backoff_seconds = 0.0
        self._retry_at = 0.0
        self._retired = weakref.WeakSet[LoadedModel]()
        self.current: LoadedModel = folder.read("best", self._load)

    def _load(self, manifest: Manifest, path: Location, earlier: LoadedModel | None = None) -> LoadedModel:
        """Load a checkpoint. If it rests on the `earlier` one, only the increments since then are read."""
        state = RunState.of(manifest, self.folder.path)
        runtime = saved_runtime(state, manifest, self._model_fn, self.folder.path)
        if self.shards:
            return LoadedModel(state, runtime, self.shards.open(manifest, path), exact=self._exact)
        earlier_rows = earlier.rows if earlier and isinstance(earlier.rows, ServedRows) else None
        return LoadedModel(state, runtime, ServedRows(manifest, path, earlier=earlier_rows), exact=self._exact)

    def follow(self, poll_secs: float, stop: threading.Event) -> None:
        """Look for a new best checkpoint this often, and keep the shards' lease, until `stop` is set."""
        next_poll = time.monotonic() + poll_secs
        while not stop.wait(min(poll_secs, _MAX_TICK_SECONDS)):
            self._settle()
            if time.monotonic() >= next_poll:
                self.refresh()
                next_poll = time.monotonic() + poll_secs
            self.watch_shards()

    def refresh(self) -> None:
        """Take up the best checkpoint, if it is another. Whatever goes wrong, the old one goes on being served."""
        started = time.monotonic()
        best = None
        try:
            best = self._wanted_checkpoint()
            if best == self.current.manifest.id:
                self._clear_failure()
                return
            is_backing_off = best and best == self._failed_checkpoint and started < self._retry_at
            if is_backing_off:
                return
            selector = best if best and self.folder.pin else "best"
            model = CheckpointDirectory(self.folder.path).read(selector, partial(self._load, earlier=self.current))
        except Exception as error:
            self._note_failure(_explain(error), best, seconds_taken=time.monotonic() - started)
            return

        if model.traffic and self.current.traffic:
            model.traffic.carry_on_from(self.current.traffic)
        self._retired.add(self.current)
        self.current = model
        self._clear_failure()
        self.reloads["ok"] += 1
        self.announce()

        deadline = time.monotonic() + _SECONDS_FOR_REQUESTS_IN_HAND
        while self._retired and time.monotonic() < deadline:
            time.sleep(0.001)
        self._settle()

    def _wanted_checkpoint(self) -> str | None:
        """Return the best checkpoint's id, or with a pin the id that the one being served has now."""
        if not self.folder.pin:
            return self.folder.head().best
        current = self.current.manifest.id
        try:
            return self.folder.head().successor(current) or current
        except SparseloomError:  # A pinned server has no more need of its folder.
            return current

    def _settle(self) -> None:
        """Let go of the earlier models, and then apply the current one's changes to the rows in memory."""
        if self._retired:  # Held by a request in hand, or by the traceback of one that failed.
            gc.collect()
        rows = self.current.rows
        if isinstance(rows, ServedRows) and not self._retired:
            try:
                rows.settle()
            except MemoryError as error:
                notices.warn(f"{error} Some rows of checkpoint {rows.manifest.id} are read from a temporary file.")
            if not rows.is_settled:  # A model that failed its trial may still share the rows.
                gc.collect()

    def announce(self) -> None:
        """Log which checkpoint is being served."""
        manifest = self.current.manifest
        _log.info("Serving checkpoint %s, of step %s.", manifest.id, f"{manifest.step:,}")

    def _clear_failure(self) -> None:
        self.reload_error = None
        self._failed_checkpoint = None

    def _note_failure(self, cause: str, checkpoint: str | None, seconds_taken: float) -> None:
        """Warn once, and have later polls try ever less often, since a file may be put back or a file server return."""
        if checkpoint == self._failed_checkpoint and self._backoff_seconds:
            self._backoff_seconds = min(2 * self._backoff_seconds, _MAX_BACKOFF_SECONDS)
        else:
            self._backoff_seconds = _FIRST_BACKOFF_SECONDS
        self._failed_checkpoint = checkpoint
        self._retry_at = time.monotonic() + max(self._backoff_seconds, 2 * seconds_taken)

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
        """Renew the shards' lease on the checkpoint being served, and warn once if that fails."""
        if self.shards is None:
            return
        try:
            self.shards.hold(self.current.manifest)
        except Exception as error:
            cause = _explain(error)
            if cause != self.shard_error:
                notices.warn(cause)
            self.shard_error = cause
        else:
            self.shard_error = None


def _explain(error: Exception) -> str:
    if isinstance(error, SparseloomError):
        return str(error)
    return f"{error!r}."

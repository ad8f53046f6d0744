"""The store of a worker in a job that `ps_hosts` and `worker_hosts` describe.

As in TensorFlow's parameter server programs, worker 0 is the chief. It sets the rows up while the others wait, so that
a restore can't undo their training. The shards remember that the job has started, so a worker that comes late or is
started again, the chief too, joins it as it is.
"""

import os
import threading
import time
from collections.abc import Sequence
from typing import NamedTuple, cast

from sparseloom import notices
from sparseloom.arrays import Floats, Ids
from sparseloom.checkpoint.directory import CheckpointDirectory
from sparseloom.checkpoint.manifest import Ageing
from sparseloom.errors import InputError, JobError, ShardError, SparseloomError
from sparseloom.remote.backend import ShardedBackend
from sparseloom.remote.cluster import Cluster
from sparseloom.remote.discovery import Role
from sparseloom.store.eviction import EvictionThreshold
from sparseloom.store.store import Store
from sparseloom.store.unique_ids import SparseGradients, UniqueIds

_CHIEF = 0
_POLL_SECS = 0.05
_QUIET_WAIT_SECS = 10.0
_MAX_WAIT_SECS = 7200.0


class _JobState(NamedTuple):
    started: bool
    departed: set[int] | None
    """The workers that have left, or None if the shards weren't started with the job's variables and don't know."""


class _WorkerBackend(ShardedBackend):
    """A backend that uses no row before the job has started. The chief's first push starts it."""

    def __init__(self, cluster: Cluster, worker: int) -> None:
        super().__init__(cluster, worker)
        self.is_chief = worker == _CHIEF
        self.has_pushed = False
        self._has_started = False

    def job_state(self, *, start: bool = False) -> _JobState:
        """Ask every shard, as one that has replaced another knows nothing of the past."""
        replies = [reply.header for reply in self.cluster.broadcast("job", start=start)]
        lists = [reply["departed"] for reply in replies if reply["departed"] is not None]
        return _JobState(any(reply["started"] for reply in replies), set().union(*lists) if lists else None)

    def start(self) -> None:
        """As the chief, let the others go on. As another, wait for that."""
        if self._has_started:
            return
        if self.is_chief:
            self.job_state(start=True)
        else:
            self._wait_for_chief()
        self._has_started = True

    def _wait_for_chief(self) -> None:
        waiting_for = "the chief, whose task_index is 0, to restore, push or call store.start()"
        began = time.monotonic()
        has_told = False
        while not (state := self.job_state()).started:
            waited = time.monotonic() - began
            if _CHIEF in (state.departed or ()):
                raise JobError("The chief, whose task_index is 0, has failed before starting the job. See its error.")
            if waited > _MAX_WAIT_SECS:
                raise JobError(f"This worker has waited two hours for {waiting_for}. Is it running?")
            if waited > _QUIET_WAIT_SECS and not has_told:
                notices.note(f"This worker is waiting for {waiting_for}.")
                has_told = True
            time.sleep(_POLL_SECS)

    def _wait_unless_chief(self) -> None:
        if not self.is_chief:
            self.start()

    def pull(self, requests: Sequence[UniqueIds], train: bool) -> list[Floats]:
        self._wait_unless_chief()
        return super().pull(requests, train)

    def push(self, updates: Sequence[SparseGradients]) -> None:
        self.start()
        super().push(updates)
        self.has_pushed = True

    def assign(self, unique_ids: UniqueIds, values: Floats) -> None:
        self._wait_unless_chief()
        super().assign(unique_ids, values)

    def delete(self, name: str, ids: Ids) -> int:
        self._wait_unless_chief()
        return super().delete(name, ids)

    def age(self, names: Sequence[str], ageing: Ageing) -> None:
        self._wait_unless_chief()
        super().age(names, ageing)

    def evict(self, names: Sequence[str], threshold: EvictionThreshold) -> list[int]:
        self._wait_unless_chief()
        return super().evict(names, threshold)


class WorkerStore(Store):
    """What `sl.connect()` gives a worker of such a job.

    Attributes:
        is_chief: Whether this is worker 0.
    """

    def __init__(self, cluster: Cluster, role: Role) -> None:
        super().__init__()
        self._backend = _WorkerBackend(cluster, role.task_index)
        self.is_chief = role.task_index == _CHIEF
        self._other_workers = set(range(role.num_workers)) - {role.task_index}
        self._has_restored = False
        self._saver: _TimedSaver | None = None
        self._is_closed = False

    @property
    def _job(self) -> _WorkerBackend:
        return cast(_WorkerBackend, self._backend)

    @property
    def step(self) -> int:
        """How many pushes all workers have made. A checkpoint holds it."""
        return self._backend.step

    def start(self) -> None:
        """As the chief, say that the rows are set up. As another worker, wait for that."""
        self._job.start()

    def restore(self, uri: str | os.PathLike[str]) -> None:
        """Become a checkpoint, as `Store.restore` does, unless that would undo the other workers' training.

        Before a worker has pushed, its first restore only means to begin from there. So if the job has already started
        from that folder or saved to it, the worker joins the job as it is.
        """
        job = self._job
        if not self.is_chief:
            job.start()
        is_beginning = not self._has_restored and not job.has_pushed
        if not (is_beginning and job.job_state().started and self._join(CheckpointDirectory(uri))):
            super().restore(uri)
        self._has_restored = True
        job.start()

    def _join(self, folder: CheckpointDirectory) -> bool:
        """Take up the running job's rows in place of a folder's. Returns False if they should be restored after all."""
        tables = self._backend.specs
        try:
            if tables:
                self._backend.size(next(iter(tables)))
        except ShardError:  # As when a shard has come back with older rows, which only a restore mends.
            return False
        if str(folder.path.resolve()) not in self._backend.lineage.seen:
            if not self.step:
                return False
            raise InputError(
                f"The job has trained without {folder.path}, and restoring it would undo that. Have the chief, whose "
                "task_index is 0, restore before its first push."
            )

        if self.is_chief:
            notices.note(f"The job is still running from {folder.path}, so the chief joins it at step {self.step:,}.")
        with self._backend.lock:
            self._declarations.after_restore(tables)
            for listener in self._listeners:
                listener.reload(tables)
        return True

    def save(
        self,
        uri: str | os.PathLike[str],
        *,
        incremental: bool = False,
        keep: int | None = None,
        overwrite: bool = False,
    ) -> str:
        """Write a new checkpoint, as `Store.save` does."""
        self._job.start()
        return super().save(uri, incremental=incremental, keep=keep, overwrite=overwrite)

    def keep_in(self, folder: str | os.PathLike[str], save_every: float) -> None:
        """Begin from a folder's checkpoint if it has one, and have the chief save there. Every worker calls this."""
        directory = CheckpointDirectory(folder)
        self._backend.check_folder(directory.path)
        if not self.is_chief:
            self.start()
        if directory.head().latest is not None:
            self.restore(folder)
        if self.is_chief:
            self.start()
            self._saver = _TimedSaver(self, folder, save_every)

    def close(self) -> None:
        """Leave the job. A chief that saves first waits for the others, so that its last checkpoint has all."""
        if self._is_closed:
            return
        try:
            if self.is_chief:
                self.start()
            if self._saver is not None:
                self._wait_for_others()
                self._saver.stop()
                self.save(self._saver.folder, incremental=True)
        finally:
            self._leave()

    def __exit__(self, *error: object) -> None:
        if error[0] is None:
            self.close()
        else:
            self._leave()

    def _wait_for_others(self) -> None:
        while True:
            departed = self._job.job_state().departed
            if departed is None or departed >= self._other_workers:
                return
            time.sleep(_POLL_SECS)

    def _leave(self) -> None:
        self._is_closed = True
        if self._saver is not None:
            self._saver.stop()
        super().close()


class _TimedSaver:
    """A thread that saves a store at intervals, if it has been trained since."""

    def __init__(self, store: WorkerStore, folder: str | os.PathLike[str], interval_secs: float) -> None:
        self.folder = folder
        self._store = store
        self._interval_secs = interval_secs
        self._saved_step = store.step
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._run, name="sparseloom-saver", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        self._stopping.set()
        self._thread.join()

    def _run(self) -> None:
        while not self._stopping.wait(self._interval_secs):
            try:
                step = self._store.step
                if step != self._saved_step:
                    self._store.save(self.folder, incremental=True)
                    self._saved_step = step
            except (SparseloomError, OSError) as error:
                notices.warn(f"The chief couldn't save, and will try again in {self._interval_secs:g} s. {error}")

"""A search's trials as ordinary runs, all on one reading of the data and on one set of processes."""

from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from sparseloom import notices
from sparseloom.checkpoint.directory import CheckpointDirectory
from sparseloom.config import defaults
from sparseloom.config.command import TrainCommand
from sparseloom.errors import InputError, writing
from sparseloom.fs import files
from sparseloom.store.store import Store
from sparseloom.training.callbacks import Callback, Callbacks
from sparseloom.training.plan import EpochPlan
from sparseloom.training.planner import EpochPlanner, RunData
from sparseloom.training.request import Request, request_of
from sparseloom.training.setup import ready_for
from sparseloom.training.state import RunState
from sparseloom.training.trials import TRIALS_FOLDER
from sparseloom.tuning.space import with_settings

if TYPE_CHECKING:
    from sparseloom.engines.pool import WorkerPool


class UnfitSettingsError(InputError):
    """A trial's settings can't be trained on this data, though the command's own can."""


class TrialRuns:
    """Plans and trains runs that differ from a command in a few settings. `open_runs` makes one."""

    def __init__(self, request: Request, data: RunData, pool: "WorkerPool | None") -> None:
        self.request = request
        self.data = data
        self._pool = pool
        self._has_trained = False
        """Whether the pool's shards hold a run's rows."""
        self._digests: dict[str, str] = {}
        """Of the examples, by their crosses."""

    def folder_of(self, number: int) -> CheckpointDirectory:
        """Return where a trial is trained."""
        search_folder = self.request.command.folder
        folder = CheckpointDirectory(search_folder.path / TRIALS_FOLDER / str(number))
        folder.scratch = search_folder.scratch  # That is where a table in memory has been copied to.
        return folder

    def remove_folders(self, kept: int | None = None) -> None:
        """Remove the trials' folders, but for that of one number."""
        parent = self.request.command.folder.path / TRIALS_FOLDER
        if kept is None:
            files.remove_tree(parent)
            return
        with writing(f"to {parent}"):
            for path in files.children(parent):
                if path.name != str(kept):
                    files.remove_tree(path)

    @contextmanager
    def planned(self, settings: dict[str, Any], folder: CheckpointDirectory, callback: Callback) -> Iterator[EpochPlan]:
        """Yield the plan of the run that `train` would make of the command with these further flags."""
        if self._pool is not None and self._has_trained:
            self._pool.clear()
            self._has_trained = False
        command = replace(self.request.command, folder=folder)
        request = replace(self.request, command=command, given=self.request.given | settings)
        crosses = repr(settings.get("cross"))
        prepared = with_settings(self.data.prepared, settings)
        data = self.data._replace(prepared=prepared, digest=self._digests.get(crosses, ""))

        with ExitStack() as stack:
            stack.enter_context(folder.locked())
            callbacks = stack.enter_context(closing(Callbacks([callback, *self._watchers()])))
            try:
                plan = EpochPlanner(request, callbacks, stack).plan_new(data)
            except InputError as error:
                if not settings:
                    raise
                raise UnfitSettingsError(str(error)) from None
            self._digests[crosses] = plan.start.data_digest
            yield plan

    @contextmanager
    def planned_as_given(self, callback: Callback) -> Iterator[EpochPlan]:
        """Yield the plan of the command itself, to be looked at and not trained. It leaves no folder."""
        folder = self.folder_of(0)
        try:
            with self.planned({}, folder, callback) as plan:
                yield plan
        finally:
            files.remove_tree(folder.path)
            if not files.children(folder.path.parent):
                files.remove_tree(folder.path.parent)

    def _watchers(self) -> list[Callback]:
        if self._pool is None:
            return []
        from sparseloom.engines.runner import ProgressWatcher

        return [ProgressWatcher(self._pool)]

    def train(self, plan: EpochPlan) -> RunState:
        """Carry out a plan, from any checkpoint that its folder has."""
        if self._pool is None:
            return plan.train(Store(plan.start.job.seed))
        from sparseloom.engines.driver import train_on

        self._has_trained = True
        return train_on(self._pool, plan)


@contextmanager
def open_runs(command: TrainCommand, progress: Callback) -> Iterator[TrialRuns]:
    """Start any workers and shards, lock the search's folder and read the data. All that lasts for the block."""
    with ExitStack() as stack:
        pool = None
        if command.flags.distributed:
            from sparseloom.engines.driver import with_processes

            command, pool = stack.enter_context(with_processes(command, command.folder.path / TRIALS_FOLDER))
        request = request_of(command, is_search=True)
        stack.enter_context(ready_for(request.job))
        data = EpochPlanner(request, Callbacks([progress]), stack).read()
        yield TrialRuns(request, _with_rows_held_out(data, request), pool)


def _with_rows_held_out(data: RunData, request: Request) -> RunData:
    """Hold out the usual share even under --epochs, where `train` would hold out none."""
    prepared = data.prepared
    assert prepared.dataset is not None
    share = defaults.holdout_for(len(prepared.dataset))
    if request.valid is not None or request.job.holdout or request.job.epochs is None or not share:
        return data
    notices.note(f"The trials are compared on {100 * share:.2g}% of the rows, which are held out. See --refit.")
    return data._replace(prepared=with_settings(prepared, {"holdout": share}))

"""The search itself: propose crosses, run one trial after another, and keep the best one's run in the folder.

    DIR/                 the best trial so far, as an ordinary run
      trials.json        written before and after each trial
      .trials/7/         the trial in hand, as an ordinary run too

A trial's result is recorded before its run replaces the folder's, and its own folder is removed only after that. So
wherever a search is killed, the next command finds what is left to do.
"""

import time
from collections.abc import Mapping
from contextlib import ExitStack, closing
from functools import partial
from typing import Any

from sparseloom import notices
from sparseloom.checkpoint.document import FORMAT_VERSION
from sparseloom.checkpoint.replacing import replace_run
from sparseloom.config.command import TrainCommand
from sparseloom.engines import precompile
from sparseloom.errors import CheckpointError, InputError, NonFiniteError, RejectedModelError
from sparseloom.report.events import TensorBoardWriter
from sparseloom.report.reporter import Reporter, rewrite_report
from sparseloom.report.search_progress import SearchProgress
from sparseloom.training.callbacks import Callback, Callbacks
from sparseloom.training.inputs import input_paths
from sparseloom.training.plan import EpochPlan, write_settings
from sparseloom.training.state import RunState, Validation
from sparseloom.training.trials import SearchLog, Trial
from sparseloom.tuning import crosses
from sparseloom.tuning.request import ANEW, SearchRequest, fixed_flags, search_request_of
from sparseloom.tuning.runs import TrialRuns, UnfitSettingsError, open_runs
from sparseloom.tuning.space import Space


@notices.collected()
def run_search(options: Mapping[str, Any], quiet: bool) -> SearchLog:
    """Search with the options that `merge_options` has returned, and return the log of all the trials."""
    for_train = dict(options)
    trials = for_train.pop("trials", None)
    max_crosses = for_train.pop("max_crosses", None)
    command = TrainCommand.of(for_train)

    search = partial(_search, command, trials, max_crosses, quiet)
    if command.flags.engine == "launcher":
        from sparseloom.engines.driver import as_the_driver

        as_the_driver(command, search)
    else:
        search()
    log = SearchLog.of(command.folder.path)
    assert log is not None
    return log


def _search(command: TrainCommand, trials: int | None, max_crosses: int | None, quiet: bool) -> RunState:
    folder = command.folder
    with ExitStack() as stack:
        # A new search takes the lock later, so that a mistake in its command leaves no folder behind.
        if SearchLog.of(folder.path) is not None:
            stack.enter_context(folder.locked())
        request = search_request_of(command, trials, max_crosses)
        progress = stack.enter_context(closing(SearchProgress(quiet)))
        stack.enter_context(precompile.with_help(request.command.flags, progress))
        runs = stack.enter_context(open_runs(request.command, progress))
        if request.log is None and (SearchLog.of(folder.path) or folder.head().latest):
            raise CheckpointError(f"Another run has just saved to {folder.path}. Choose another folder.")
        search = _Search(request, runs, progress)
        try:
            return search.run()
        except (KeyboardInterrupt, SystemExit):
            progress.end_steps()
            progress.on_message("Stopped, with the trials so far saved. The same command resumes.")
            raise


def _without_advice(error: Exception) -> str:
    """Return an error's message without its last sentence, which says what to give `train` instead."""
    message = str(error) or "Out of memory."
    cause, _, _ = message.rpartition(". ")
    return f"{cause}." if cause else message


class _Search:
    """One command's part in a search. The folder is locked, and the data has been read."""

    def __init__(self, request: SearchRequest, runs: TrialRuns, progress: SearchProgress) -> None:
        self._runs = runs
        self._progress = progress
        self._folder = request.command.folder
        self._flags = request.command.flags

        # Planning what `train` would do refuses all that `train` would, and shows the columns' roles.
        with runs.planned_as_given(progress.for_summary()) as plan:
            if plan.validation is None:
                source = runs.data.preparer.source.name
                raise InputError(
                    f"{source} has too few rows to hold some out for comparing trials. Give more, or --valid."
                )
            self._log = self._new_log(request, plan) if request.log is None else self._resumed_log(request, plan)
            self._refits = bool(plan.start.job.refit)
        self._space = Space(self._flags, runs.data.prepared, plan.start.job, self._log.crosses)
        self._trial_in_folder()  # It refuses a run that isn't the search's.
        if request.log is None:
            runs.remove_folders()
        self._log.write(self._folder.path)

    def _new_log(self, request: SearchRequest, plan: EpochPlan) -> SearchLog:
        proposed = []
        if request.max_crosses and "cross" not in self._flags.model_fields_set and plan.model_fn is None:
            proposed = crosses.proposed_for(plan, request.max_crosses)
            self._progress.on_crosses(proposed)
        return SearchLog(
            format_version=FORMAT_VERSION,
            flags=request.flags,
            paths=plan.start.paths,
            relative_paths=plan.start.relative_paths,
            data_digest=plan.start.data_digest,
            valid_digest=plan.start.valid_digest,
            num_trials=request.num_trials,
            max_crosses=request.max_crosses,
            crosses=tuple(proposed),
        )

    def _resumed_log(self, request: SearchRequest, plan: EpochPlan) -> SearchLog:
        log = request.log
        assert log is not None
        start = plan.start
        if (start.data_digest, start.valid_digest) != (log.data_digest, log.valid_digest):
            what = "training data" if start.data_digest != log.data_digest else "validation data (--valid)"
            raise InputError(
                f"{self._folder.path} holds a search on other {what}. To resume it, give it the data that it began "
                f"with. {ANEW}"
            )
        self._progress.on_message(f"Resuming after {len(log.finished)} trial(s).")
        changes = {
            "flags": request.flags,
            "paths": start.paths,
            "relative_paths": log.relative_paths | start.relative_paths,
            "num_trials": request.num_trials,
        }
        return log.model_copy(update=changes)

    def run(self) -> RunState:
        self._publish_best()
        while len(self._log.finished) < self._log.num_trials:
            trial = self._next_trial()
            if trial is None:
                notices.note(f"The flags leave only {len(self._log.trials)} setting(s) to try, and all have been.")
                break
            self._record(trial)
            self._record(self._run_trial(trial))
            self._progress.on_trial(self._log)
            self._publish_best()

        best = self._log.best
        if best is None:
            first = self._log.trials[0]
            raise RejectedModelError(
                f"No trial gave a model. The first failed so: {first.failure} Check the data, and any rate or "
                f"--require that you have given. {ANEW}"
            )
        if self._refits:
            self._refit(best)
        return RunState.of(self._folder.manifest("latest"), self._folder.path)

    # Trials.

    def _record(self, trial: Trial) -> None:
        self._log = self._log.with_trial(trial)
        self._log.write(self._folder.path)

    def _next_trial(self) -> Trial | None:
        from sparseloom.tuning.sampling import next_point

        trials = self._log.trials
        if trials and trials[-1].state == "running":
            return trials[-1]
        point = next_point(self._space, trials, self._flags.seed)
        if point is None:
            return None
        return Trial(number=len(trials) + 1, point=point, settings=self._space.settings_of(point))

    def _run_trial(self, trial: Trial) -> Trial:
        """Train a trial, or go on with it, and return it with its result."""
        from sparseloom.tuning.pruning import PrunedError, Pruner

        started = time.monotonic()
        pruner = Pruner(self._log.finished)
        outcome: dict[str, object] = {"state": "pruned"}
        best: Validation | None = None
        try:
            best = self._train(trial, pruner).position.chosen
            outcome = {"state": "complete"}
        except PrunedError:
            pass
        except (NonFiniteError, RejectedModelError, UnfitSettingsError, MemoryError) as error:
            outcome = {"state": "failed", "failure": _without_advice(error)}
            if isinstance(error, RejectedModelError) and self._flags.require:  # The search may yet climb from there.
                best = min(pruner.validations, key=lambda validation: validation.cost, default=None)

        validations = pruner.validations
        if pruner.is_pruned:  # Whatever a resumed trial went on to do, it ended there.
            outcome = {"state": "pruned"}
            best = min(validations, key=lambda validation: validation.cost)
        if best is not None:
            outcome |= {"cost": best.cost, "loss": best.loss, "scores": best.scores}
        outcome["costs"] = tuple(validation.cost for validation in validations)
        outcome["steps"] = validations[-1].step if validations else 0
        outcome["seconds"] = round(time.monotonic() - started, 2)
        return trial.model_copy(update=outcome)

    def _train(self, trial: Trial, *watchers: Callback) -> RunState:
        settings = trial.settings | {"refit": False} if self._refits else trial.settings
        title = f"trial {trial.number}/{max(self._log.num_trials, trial.number)}"
        callbacks = Callbacks([self._progress.for_steps(title), TensorBoardWriter(f"trial-{trial.number}"), *watchers])
        with self._runs.planned(settings, self._runs.folder_of(trial.number), callbacks) as plan:
            return self._runs.train(plan)

    # The folder's own run.

    def _trial_in_folder(self) -> Trial | None:
        """Return the trial whose run the folder holds, if it holds all of it. Refuse a run that is none of them."""
        if self._folder.head().latest is None:
            return None
        latest = self._folder.manifest("latest")
        state = RunState.of(latest, self._folder.path)
        for trial in self._log.finished:
            has_its_flags = fixed_flags(state.given) == fixed_flags(self._runs.request.given | trial.settings)
            if has_its_flags and not state.is_updated:
                return trial if latest.step >= trial.steps else None
        raise InputError(f"The run in {self._folder.path} has changed since it was tuned, and would be lost. {ANEW}")

    def _publish_best(self) -> None:
        """Make the best trial the folder's run, unless it is, and clear away the other finished ones."""
        best = self._log.best
        if best is not None and self._trial_in_folder() != best:
            source = self._runs.folder_of(best.number)
            if source.head().latest is None:  # The folder's copy was the only one, and has been rolled back or deleted.
                self._train(best)
            replace_run(self._folder, source)

        running = [trial.number for trial in self._log.trials if trial.state == "running"]
        self._runs.remove_folders(kept=running[0] if running else None)
        if best is not None:
            self._rewrite_files()

    def _rewrite_files(self) -> None:
        latest = self._folder.manifest("latest")
        state = RunState.of(latest, self._folder.path)
        preparer = self._runs.data.preparer
        sources = {"data": preparer.source, "valid": preparer.valid}
        paths = {name: input_paths.files_of(source, self._folder) for name, source in sources.items()}
        write_settings(state, {name: paths[name] for name in paths if paths[name]}, self._folder)
        if not self._flags.no_report:
            rewrite_report(state, self._folder, latest)

    def _refit(self, best: Trial) -> None:
        """Resume the folder's run with --refit."""
        watchers = [
            self._progress.for_steps(f"trial {best.number}"),
            TensorBoardWriter(f"trial-{best.number}"),
            Reporter(),
        ]
        with self._runs.planned(best.settings, self._folder, Callbacks(watchers)) as plan:
            if RunState.of(self._folder.manifest("latest"), self._folder.path).position.refit is None:
                self._progress.on_message(f"Refitting trial {best.number} with the held-out rows.")
            self._runs.train(plan)

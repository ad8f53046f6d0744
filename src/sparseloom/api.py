"""`sl.train`, `sl.tune`, `sl.load` and `sl.compare`, and what `sparseloom train` shares with the first."""

import os
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from sparseloom import notices
from sparseloom.checkpoint.directory import CheckpointDirectory
from sparseloom.config.command import TrainCommand, merge_options
from sparseloom.config.job import Job
from sparseloom.config.values import split_commas
from sparseloom.errors import InputError
from sparseloom.fs import files
from sparseloom.inference.model import Model, scorer_of
from sparseloom.inference.saved_runtime import is_built_in
from sparseloom.inference.scoring_cluster import Cluster, Rows
from sparseloom.models import catalog
from sparseloom.models.catalog import ModelFn
from sparseloom.report.cell import model_as_html
from sparseloom.report.page import evaluation_page
from sparseloom.store.settings import check_int
from sparseloom.store.store import Store
from sparseloom.training.callbacks import Callbacks
from sparseloom.training.state import RunState
from sparseloom.training.trials import SearchLog
from sparseloom.training.user_callbacks import Callback, UserCallbacks

__all__ = ["Model", "compare", "load", "train", "tune"]

_LAUNCHER_NEEDS_OUT = 'engine="launcher" needs out, a folder that every rank can see.'


def train(
    data: Any = None,
    *,
    out: str | os.PathLike[str] | None = None,
    config: str | os.PathLike[str] | None = None,
    quiet: bool = False,
    callbacks: Iterable[Callback | Callable[[dict[str, Any]], object]] | None = None,
    **options: Any,
) -> Model:
    """Train a model, or resume the run in `out`, and return the best one. A large one is loaded when first used.

    Ctrl-C saves and then raises KeyboardInterrupt; SIGTERM, SystemExit; a callback's exception, that exception. Without
    `out`, only then does anything stay on disk: in a temporary folder, which the exception names and which can be given
    as `out`.

    Args:
        data: Paths, or a pandas, Polars or Arrow table. So is the option `valid`.
        out: The run's folder. If it holds a run, that is resumed: an option that is left out keeps its stored value,
            and `unset` names those to put back to the default.
        config: A TOML file of options.
        quiet: Whether to show no progress.
        callbacks: `sl.Callback` objects or functions, which watch the run and may stop it.
        **options: The command line's flags as keywords, such as `batch_size=1024`. They override those in `config`.

    Example:
        model = sl.train("clicks.csv", label="click", model="fm", out="runs/fm")
        probabilities = model.predict("new.csv")
    """
    options = merge_options(config, {**options, "data": data, "out": out})
    watchers = UserCallbacks(callbacks)
    if "out" in options:
        return _train_and_load(TrainCommand.of(options), quiet, watchers)
    if options.get("engine") == "launcher":
        raise InputError(_LAUNCHER_NEEDS_OUT)
    with _temporary_run_folder(watchers) as folder, files.not_durable(folder):
        model = _train_and_load(TrainCommand.of({**options, "out": folder, "no_report": True}), quiet, watchers)
        scorer_of(model).outlive_folder()
        return model


class TunedModel(Model):
    """The best model of a search, as `sl.tune` returns it."""

    settings: dict[str, Any]
    """What the search chose, as keywords of `sl.train`."""
    trials: list[dict[str, Any]]
    """Each finished trial's `number`, `settings`, `state`, `loss`, `scores` and so on, as trials.json has them."""


def tune(
    data: Any = None,
    trials: int | None = None,
    *,
    out: str | os.PathLike[str] | None = None,
    max_crosses: int | None = None,
    config: str | os.PathLike[str] | None = None,
    quiet: bool = False,
    **options: Any,
) -> TunedModel:
    """Search for the best model, dim, learning rates, penalty and crosses, and return the best trial's model.

    The first trial is what `train` would do, so the result is never worse on the held-out rows. An interrupt loses
    nothing, as in `train`.

    Args:
        data: Paths, or a pandas, Polars or Arrow table. So is the option `valid`.
        trials: How many settings to try in all. Default: 20, or what the search in `out` was last asked for.
        out: The folder for the best run. If it holds a search, that is resumed.
        max_crosses: The most crosses to propose. Default: 8.
        config: A TOML file of options.
        quiet: Whether to show no progress.
        **options: Those of `train`. Any that is given is held fixed.

    Example:
        model = sl.tune("clicks.csv", trials=20, out="runs/tuned")
        again = sl.train("clicks.csv", **model.settings)
    """
    options = merge_options(config, {**options, "data": data, "out": out, "trials": trials, "max_crosses": max_crosses})
    if "out" in options:
        return _tune_and_load(options, quiet)
    if options.get("engine") == "launcher":
        raise InputError(_LAUNCHER_NEEDS_OUT)
    with _temporary_run_folder(UserCallbacks(None)) as folder, files.not_durable(folder):
        model = _tune_and_load({**options, "out": folder, "no_report": True}, quiet)
        scorer_of(model).outlive_folder()
        return model


def load(
    path: str | os.PathLike[str],
    *,
    model: str | ModelFn | None = None,
    threads: int | None = None,
    workers: int | None = None,
    shards: int | None = None,
    engine: str | None = None,
) -> Model:
    """Return the best model of a run.

    Args:
        path: The run's folder. `DIR@STEP`, `DIR@DAY` or `DIR@ID` picks another of its checkpoints.
        model: The function, or its `pkg.module:function`, if the run had a model of your own. Loading never imports
            what a checkpoint names.
        threads: How many threads to score on. Default: all cores.
        workers: Have `predict` and `evaluate` read and score in this many processes.
        shards: Have them hold the rows in this many processes.
        engine: Who starts those, as for `train`.

    Example:
        scores = sl.load("runs/fm").evaluate("test.csv")
    """
    model_fn = None if model is None else catalog.find(model)
    folder = CheckpointDirectory(path)
    if threads is not None:
        threads = check_int("threads", threads, 1, 2**31)
    layout = merge_options(None, {"workers": workers, "shards": shards, "engine": engine})
    if not Job.of(layout).distributed:
        layout = {}
    return _model(folder, model_fn, threads, layout)


def compare(
    runs: Sequence[str | os.PathLike[str]],
    data: Any = None,
    *,
    ignore: str | Sequence[str] = (),
    top: int | None = None,
    include_seen: bool = False,
    report: str | os.PathLike[str] | None = None,
    model: str | ModelFn | None = None,
    threads: int | None = None,
    **options: Any,
) -> dict[str, Any]:
    """Return how some runs differ, and with `data`, whether each scores better than the first by more than noise.

    Args:
        runs: Two or more folders, each as for `load`. One model is in memory at a time, and none without `data`.
        data: Labelled rows, or events, that none of them was trained on.
        ignore: The weight or group columns to do without.
        top: As for `Model.evaluate`.
        include_seen: As for `Model.evaluate`.
        report: An HTML file to draw the results in.
        model: As for `load`, for those of the runs that had a model of your own.
        threads: As for `load`.
        **options: As for `Model.evaluate`.

    Returns:
        `runs`, with each one's `history` and `scores`; the `settings` that differ; and for each run but the first, one
        of the `differences`, whose `verdict` is "better", "worse", "noise", "mixed" or "unknown".

    Example:
        sl.compare(["runs/fm", "runs/deepfm"], "test.csv")["differences"][0]["verdict"]
    """
    from sparseloom.inference.explaining import comparison, evaluation
    from sparseloom.inference.explaining.report_file import ReportFile
    from sparseloom.report.comparison import render

    if isinstance(runs, str | os.PathLike) or len(runs) < 2:
        raise InputError(
            "compare needs two or more runs. For a run and its own past, name that as DIR@STEP or DIR@DAY."
        )
    if data is None and (ignore or top is not None or include_seen or options):
        raise InputError("Those options are for scoring the runs, so give rows to score them on, as --data.")
    opened = [comparison.Run.open(os.fspath(run)) for run in runs]
    report_file = None if report is None else ReportFile(report)

    def evaluate(run: comparison.Run, questions: evaluation.Questions) -> evaluation.Evaluation:
        loaded = load(run.name, model=None if is_built_in(run.state) else model, threads=threads)
        return evaluation.evaluate(scorer_of(loaded), data, questions, options)

    compared = comparison.Comparison(opened, evaluations=[], differences=[])
    if data is not None:
        questions = evaluation.Questions(ignore=split_commas(ignore), top=top, include_seen=include_seen)
        with notices.collected():  # So that what is said of the data is said once.
            compared = comparison.on_data(opened, questions, evaluate)
    result = compared.as_json()
    if report_file:
        report_file.write(render(result))
    return result


def run_command(command: TrainCommand, quiet: bool, *watchers: UserCallbacks) -> RunState:
    """Train as a command says, and return the run's state. The tables are freed before it returns."""
    if command.flags.engine == "launcher":
        from sparseloom.engines.driver import as_the_driver

        return as_the_driver(command, lambda: _carry_out(command, quiet, watchers))
    return _carry_out(command, quiet, watchers)


def _carry_out(command: TrainCommand, quiet: bool, watchers: Sequence[UserCallbacks]) -> RunState:
    """Carry out a command. A follower and a backfill each come to several plain ones."""
    flags = command.flags
    if not flags.follow and flags.backfill is None and command.folder.head().backfill is None:
        return _train_once(command, quiet, watchers)

    from sparseloom.report.progress import Progress
    from sparseloom.training.daily import backfill, following

    callbacks = Callbacks([Progress(quiet), *watchers])
    if flags.follow:
        return following.follow(command, lambda of_days: _carry_out(of_days, quiet, watchers), callbacks)
    return backfill.carry_out(command, lambda of_days: _train_once(of_days, quiet, watchers), callbacks)


@notices.collected()
def _train_once(command: TrainCommand, quiet: bool, watchers: Sequence[UserCallbacks]) -> RunState:
    # Only now, as `load` needs none of these.
    from sparseloom.engines import precompile
    from sparseloom.report.events import TensorBoardWriter
    from sparseloom.report.progress import Progress
    from sparseloom.report.reporter import Reporter
    from sparseloom.training.setup import plan

    callbacks = Callbacks([Progress(quiet), TensorBoardWriter(), Reporter(), *watchers])
    with precompile.with_help(command.flags, callbacks):
        if command.flags.distributed:
            from sparseloom.engines import driver

            return driver.train(command, callbacks)
        with plan(command, callbacks) as planned:
            return planned.train(Store(planned.start.job.seed))


def _train_and_load(command: TrainCommand, quiet: bool, watchers: UserCallbacks) -> Model:
    state = run_command(command, quiet, watchers)
    Callbacks([watchers]).raise_any_failure()  # From `on_train_end`.
    return _model(CheckpointDirectory(command.out), command.model_fn, state.job.threads, {})


def _tune_and_load(options: dict[str, Any], quiet: bool) -> TunedModel:
    from sparseloom.tuning.search import run_search

    log = run_search(options, quiet)
    assert log.best is not None
    folder = CheckpointDirectory(options["out"])
    model_fn = catalog.find(options["model"]) if "model" in options else None
    threads = options.get("threads")
    model = TunedModel(
        folder, model_fn, threads, {}, open_cluster=_open_cluster, as_html=model_as_html, as_report=evaluation_page
    )
    model.settings = log.best.settings | ({"model": model_fn} if model_fn else {})
    model.trials = [trial.model_dump(mode="json") for trial in log.finished]
    return model


def _model(folder: CheckpointDirectory, model_fn: ModelFn | None, threads: int | None, layout: dict[str, Any]) -> Model:
    return Model(
        folder, model_fn, threads, layout, open_cluster=_open_cluster, as_html=model_as_html, as_report=evaluation_page
    )


def _open_cluster(layout: Job, rows: Rows) -> AbstractContextManager[Cluster]:
    from sparseloom.engines import scoring

    return scoring.open_cluster(layout, rows)


@contextmanager
def _temporary_run_folder(watchers: UserCallbacks) -> Iterator[str]:
    """Yield a folder that is removed afterwards, unless an interrupt or a callback has left a run in it to resume."""
    folder = tempfile.mkdtemp(prefix="sparseloom-")
    is_kept = False
    try:
        yield folder
    except BaseException as interrupt:
        is_interrupt = isinstance(interrupt, KeyboardInterrupt | SystemExit) or interrupt is watchers.failure()
        is_kept = is_interrupt and _can_be_resumed(CheckpointDirectory(folder))
        if not is_kept:
            raise
        message = f"The run so far is saved in {folder}. To resume it, repeat the call with out={folder!r}."
        notices.note(message)
        if isinstance(interrupt, KeyboardInterrupt):
            raise KeyboardInterrupt(message) from None
        interrupt.add_note(message)
        raise
    finally:
        if not is_kept:
            shutil.rmtree(folder, ignore_errors=True)


def _can_be_resumed(folder: CheckpointDirectory) -> bool:
    return folder.head().latest is not None or SearchLog.of(folder.path) is not None

"""`train` and `load`."""

import os
import shutil
import tempfile
from typing import Any

from sparseloom import notices
from sparseloom.checkpoint.directory import CheckpointDirectory
from sparseloom.config.job import Job, merge_options
from sparseloom.errors import InputError
from sparseloom.models import catalog
from sparseloom.models.catalog import ModelFn
from sparseloom.report.progress import Progress
from sparseloom.store.settings import check_int
from sparseloom.store.store import Store
from sparseloom.training.model import Model
from sparseloom.training.setup import plan
from sparseloom.training.state import RunState

__all__ = ["Model", "load", "train"]


def train(
    data: Any = None,
    *,
    out: str | os.PathLike[str] | None = None,
    config: str | os.PathLike[str] | None = None,
    quiet: bool = False,
    **options: Any,
) -> Model:
    """Train a model, or resume the run in `out`, and return the best one.

    `data`, and the option `valid`, are paths or a pandas, Polars or Arrow table. The options are the command line's,
    such as `label="click"`, `model="fm"` or `batch_size=1024`, and they override those in the TOML file `config`.
    On a resume, an option that is left out keeps its stored value, and `unset` names those to put back to the default.

    Ctrl-C saves and then raises KeyboardInterrupt; SIGTERM, SystemExit. Without `out`, that is the only time when
    anything stays on disk: in a temporary folder, which the exception names and which can be given as `out`.
    """
    settings = merge_options(config, {**options, "data": data, "out": out})
    if "out" in settings:
        return _train(settings, quiet)

    temporary = tempfile.mkdtemp(prefix="sparseloom-")
    is_kept = False
    try:
        return _train({**settings, "out": temporary, "no_report": True}, quiet)
    except (KeyboardInterrupt, SystemExit) as interrupt:
        is_kept = CheckpointDirectory(temporary).head().latest is not None
        if not is_kept:
            raise
        message = f"The run so far is saved in {temporary}. To resume it, repeat the call with out={temporary!r}."
        notices.note(message)
        if isinstance(interrupt, KeyboardInterrupt):
            raise KeyboardInterrupt(message) from None
        interrupt.add_note(message)
        raise
    finally:
        if not is_kept:
            shutil.rmtree(temporary, ignore_errors=True)


def load(path: str | os.PathLike[str], *, model: str | ModelFn | None = None, threads: int | None = None) -> Model:
    """The best model of the run in `path`.

    Loading never imports what a checkpoint names, so a model of your own is given again as `model`.
    """
    own = None if model is None else catalog.find(model)
    return Model(CheckpointDirectory(path), own, None if threads is None else check_int("threads", threads, 1, 2**31))


def _train(settings: dict[str, Any], quiet: bool) -> Model:
    record, own = _fit(settings, quiet)
    return Model(CheckpointDirectory(settings["out"]), own, record.job.threads)


@notices.collected()
def _fit(settings: dict[str, Any], quiet: bool) -> tuple[RunState, ModelFn | None]:
    """Train, and return the run's record and the user's own model, if any. The tables are freed before it returns."""
    options = dict(settings)
    data, valid, out = (options.pop(key, None) for key in ("data", "valid", "out"))
    if out is None:
        raise InputError("Give the folder to save the model in, with --out.")
    model = options.get("model")
    if model is not None:
        options["model"] = catalog.name_of(model)
    command = Job.of(options)
    own = None if model is None else catalog.find(model)

    folder = CheckpointDirectory(out)
    if command.distributed:
        from sparseloom.engines import driver

        return driver.train(command, own, data, valid, folder, Progress(quiet)), own
    with plan(command, own, data, valid, folder, Progress(quiet)) as planned:
        return planned.train(Store(planned.start.job.seed)), own

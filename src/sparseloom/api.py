"""`train` and `load`."""

import os
import tempfile
from contextlib import ExitStack
from typing import Any

from sparseloom import notices
from sparseloom.checkpoint.folder import Folder
from sparseloom.errors import InputError
from sparseloom.models import catalog
from sparseloom.models.catalog import Builder
from sparseloom.store.settings import whole
from sparseloom.store.store import Store
from sparseloom.training.job import Job, gather
from sparseloom.training.progress import Progress
from sparseloom.training.record import Record
from sparseloom.training.run import plan
from sparseloom.training.trained import Model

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
    Without `out`, nothing is kept on disk. Ctrl-C saves and then raises KeyboardInterrupt; SIGTERM, SystemExit.
    """
    settings = gather(config, {**options, "data": data, "out": out})
    with ExitStack() as stack:
        if "out" not in settings:
            settings["out"] = stack.enter_context(tempfile.TemporaryDirectory(prefix="sparseloom-"))
            settings["no_report"] = True
        record, own = _fit(settings, quiet)
        return Model(Folder(settings["out"]), own, record.job.threads)


def load(path: str | os.PathLike[str], *, model: str | Builder | None = None, threads: int | None = None) -> Model:
    """The best model of the run in `path`.

    Loading never imports what a checkpoint names, so a model of your own is given again as `model`.
    """
    own = None if model is None else catalog.find(model)
    return Model(Folder(path), own, None if threads is None else whole("threads", threads, 1, 2**31))


@notices.collected()
def _fit(settings: dict[str, Any], quiet: bool) -> tuple[Record, Builder | None]:
    options = dict(settings)
    data, valid, out = (options.pop(key, None) for key in ("data", "valid", "out"))
    if data is None:
        raise InputError("Give the data to train on.")
    if out is None:
        raise InputError("Give the folder to save the model in, with --out.")
    model = options.get("model", Job().model)
    job, own = Job.of(options | ({"model": catalog.name_of(model)} if "model" in options else {})), catalog.find(model)
    folder = Folder(out)
    if job.distributed:
        from sparseloom.engines import driver

        return driver.train(job, own, data, valid, folder, Progress(quiet)), own
    with plan(job, own, data, valid, folder, Progress(quiet)) as planned:
        return planned.train(Store(job.seed)), own

"""Rehearsals that train on a generated click log."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet

from sparseloom import api
from sparseloom.checkpoint.directory import CheckpointDirectory
from sparseloom.config.command import TrainCommand
from sparseloom.config.job import Job
from sparseloom.data.synthetic import click_log
from sparseloom.engines import driver
from sparseloom.forgetting.erase import forget
from sparseloom.inference.model import scorer_of
from sparseloom.models import catalog
from sparseloom.serving.reloader import ModelReloader
from sparseloom.training.callbacks import Callbacks
from sparseloom.training.setup import plan
from sparseloom.tuning.additive_model import AdditiveModel, CodedExamples

_ROWS = 6000  # Enough for several slices, and for a second thread.
_SHORT_RUN: dict[str, Any] = {
    "epochs": 1,
    "batch_size": 2048,
    "no_report": True,
    "publish_anyway": True,
}


def steps(folder: Path, **settings: Any) -> None:
    """Train on ids that are in memory, which gets to the steps' kernels without a parser's."""
    log, _ = click_log(_ROWS)
    ids = log.select(["click", "user", "hour"]).rename_columns(["click", "user", "item"])
    model = Job.of(settings).model  # Left open, it would be the one for a matrix of two columns.
    api.train(ids, out=folder, quiet=True, **_options(settings | {"model": model}))


def job(folder: Path, **settings: Any) -> None:
    """Train, resume, score and serve, with and without a column of lists."""
    log, _ = click_log(_ROWS)
    for name, data in {"plain": log, "lists": _with_lists(log)}.items():
        api.train(data, out=folder / name, max_steps=1, quiet=True, **_options(settings))
        model = api.train(data, out=folder / name, max_steps=2, quiet=True, **_options(settings))
        model.evaluate(data)
        if settings.get("model") == catalog.TWO_TOWER:
            model.recommend(log["user"][:2])
            model.similar(log["item"][:2])
        ModelReloader(CheckpointDirectory(folder / name))  # It tries each kind of request as it loads.


def features(folder: Path) -> None:
    """Train and serve with each kind of derived feature, forget an id, and look for crosses as `tune` does."""
    log, _ = click_log(_ROWS)
    hours = log["hour"].to_pylist()
    log = log.append_column("time", pa.array([f"2026-01-05 {hour:02}:00:00" for hour in hours]))
    log = log.append_column("title", pa.array([f"Seen at {hour}" for hour in hours]))
    log = log.append_column("image", pa.array([[hour / 24, 0.5] for hour in hours]))
    log = log.append_column("rank", pa.array([hour % 4 for hour in hours]))
    options: dict[str, Any] = {
        "time": "time",
        "text": "title",
        "vector": "image",
        "position": "rank",
        "history": "item:user",
    }
    model = api.train(
        log, out=folder, cross=["device,hour", "device,title"], quiet=True, **options, **_options({"model": "lr"})
    )
    model.evaluate(log)
    ModelReloader(CheckpointDirectory(folder))
    forget(folder, "device", log["device"][:1])

    examples = CodedExamples(np.zeros((2, 2), np.uint32), np.zeros((2, 1), np.float32), np.ones(2, np.float32))
    additive = AdditiveModel(examples, examples, dict(enumerate(scorer_of(model).schema.labels)))
    additive.gains(additive.padded([(0,)]))


def cluster(folder: Path, models: list[dict[str, Any]]) -> None:
    """Train each model on the same workers and shards."""
    log, _ = click_log(_ROWS)
    path = folder / "clicks.parquet"
    _write(log, path)
    layout = {"data": path, "workers": 2, "shards": 2}
    with driver.with_processes(TrainCommand.of({**layout, "out": folder}), trials=folder) as (_, pool):
        for number, settings in enumerate(models):
            command = TrainCommand.of({**layout, **_options(settings), "out": folder / str(number)})
            with plan(command, Callbacks([])) as planned:
                driver.train_on(pool, planned)
            pool.clear()


def reading(folder: Path, format: str) -> None:
    """Train on a file of this format, and score it."""
    log, _ = click_log(_ROWS)
    path = folder / f"clicks.{format}"
    _write(log, path)
    model = api.train(path, out=folder / "run", quiet=True, **_options({"model": "lr"}))
    model.predict(path)


def _options(settings: dict[str, Any]) -> dict[str, Any]:
    """Return the options of a short run on the click log."""
    if settings.get("model") == catalog.TWO_TOWER:
        return _SHORT_RUN | settings | {"user": "user", "item": "item", "ignore": "click", "holdout": 0.1}
    return _SHORT_RUN | settings


def _with_lists(log: pa.Table) -> pa.Table:
    tags = [list(range(hour % 4)) for hour in log["hour"].to_pylist()]
    return log.append_column("tags", pa.array(tags))


def _write(log: pa.Table, path: Path) -> None:
    rows = log.to_pylist()
    match path.suffix:
        case ".csv":
            pa.csv.write_csv(log, path)
        case ".tsv":  # Text without quotes has kernels of its own.
            lines = [log.column_names, *(["" if cell is None else str(cell) for cell in row.values()] for row in rows)]
            path.write_text("".join("\t".join(cells) + "\n" for cells in lines))
        case ".parquet":
            pa.parquet.write_table(_with_lists(log), path)
        case ".jsonl":
            path.write_text("".join(f"{json.dumps(row)}\n" for row in _with_lists(log).to_pylist()))
        case ".libsvm":
            path.write_text("".join(f"{row['click']} {row['hour'] + 1}:1 99:0.5\n" for row in rows))
        case ".vw":
            path.write_text("".join(f"{row['click'] or -1} |item {row['item']} {row['device']}\n" for row in rows))

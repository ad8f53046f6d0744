"""A process that runs parts of a job on generated rows, only so that their kernels are compiled.

`engines/precompile.py` starts it with a scratch folder and a JSON list of `Rehearsal`s. It prints an empty line before
each kernel that isn't in the cache. Several processes share the list: whoever makes a rehearsal's folder runs it.
"""

import json
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet

from sparseloom import api, notices
from sparseloom.checkpoint.directory import CheckpointDirectory
from sparseloom.config.command import TrainCommand
from sparseloom.config.job import Job
from sparseloom.data.synthetic import click_log
from sparseloom.errors import SparseloomError
from sparseloom.kernels import compile_events
from sparseloom.kernels.embedding.dedupe_columns import Columns
from sparseloom.models import catalog
from sparseloom.models.shapes import field_aware_row_size
from sparseloom.serving.reloader import ModelReloader
from sparseloom.store.lookup import FieldLayout, Lookup
from sparseloom.store.store import Store, backend_of
from sparseloom.training.callbacks import Callbacks
from sparseloom.training.setup import plan

_ROWS = 6000  # Enough for several slices, and for a second thread.
_FIELDS = 6  # Of the click log.
_SHORT_RUN: dict[str, Any] = {
    "epochs": 1,
    "batch_size": 2048,
    "quiet": True,
    "no_report": True,
    "publish_anyway": True,
}


def steps(folder: Path, **settings: Any) -> None:
    """Train on ids that are in memory, which gets to the steps' kernels without a parser's."""
    log, _ = click_log(_ROWS)
    api.train(log.select(["click", "user", "hour"]), out=folder, **_SHORT_RUN, **settings)


def tables(folder: Path, **settings: Any) -> None:
    """Do to a job's tables what its steps and checkpoints do, with neither its reader nor its model."""
    job = Job.of(settings)
    store = Store()
    backend = backend_of(store)
    layout = FieldLayout([(store.table(f"dim{dim}", dim).name, dim) for dim in _table_dims(job)])
    ids = np.zeros((layout.num_fields, 1), np.uint64)
    columns = Columns(
        is_bag=np.zeros(layout.num_fields, np.bool_),
        ids=ids,
        present=np.ones(ids.shape, np.bool_),
        bag_offsets=np.zeros(1, np.uint32),
        bag_ids=np.zeros(0, np.uint64),
        bag_weights=np.zeros(0, np.float32),
    )
    lookup = Lookup(layout, columns)
    backend.pull([lookup.unique_ids], train=True)
    has_layers = catalog.BUILT_IN[job.model].hidden is not None
    dense = store.dense("weights", np.zeros(1000 if has_layers else 1, np.float32))
    grad_dense = dense.pull()

    bags = lookup.gradients_of(np.zeros(lookup.shape, np.float32))
    backend.push([lookup.gradients(bags._replace(max_abs=0))])
    dense.push(grad_dense)
    store.save(folder)


def own_tables(folder: Path, **settings: Any) -> None:
    """Read, update, save and restore rows as a program of the user's does."""
    store = Store()
    table = store.table("rows", _table_dims(Job.of(settings))[-1])
    ids = np.arange(_ROWS)
    table.push(ids, table.pull(ids))
    store.save(folder)
    store.restore(folder)


def job(folder: Path, **settings: Any) -> None:
    """Train, resume, score and serve, with and without a column of lists."""
    log, _ = click_log(_ROWS)
    for name, data in {"plain": log, "lists": _with_lists(log)}.items():
        api.train(data, out=folder / name, max_steps=1, **_SHORT_RUN, **settings)
        model = api.train(data, out=folder / name, max_steps=2, **_SHORT_RUN, **settings)
        model.evaluate(data)
        ModelReloader(CheckpointDirectory(folder / name))  # It tries each kind of request as it loads.


def cluster(folder: Path, models: list[dict[str, Any]]) -> None:
    """Train each model on the same workers and shards."""
    from sparseloom.engines import driver

    log, _ = click_log(_ROWS)
    path = folder / "clicks.parquet"
    _write(log, path)
    options = {**_SHORT_RUN, "data": path, "workers": 2, "shards": 2}
    del options["quiet"]
    with driver.with_processes(TrainCommand.of({**options, "out": folder}), trials=folder) as (_, pool):
        for number, settings in enumerate(models):
            command = TrainCommand.of({**options, **settings, "out": folder / str(number)})
            with plan(command, Callbacks([])) as planned:
                driver.train_on(pool, planned)
            pool.clear()


def reading(folder: Path, format: str) -> None:
    """Train on a file of this format, and score it."""
    log, _ = click_log(_ROWS)
    path = folder / f"clicks.{format}"
    _write(log, path)
    model = api.train(path, out=folder / "run", model="lr", **_SHORT_RUN)
    model.predict(path)


def histories(folder: Path) -> None:
    """Train with histories, and score the same log, which is then searched for among the stored events."""
    log, _ = click_log(_ROWS)
    model = api.train(log.select(["click", "user", "item"]), out=folder, model="lr", history="item:user", **_SHORT_RUN)
    model.predict(log)


def _table_dims(job: Job) -> list[int]:
    """Return dims for which the tables' kernels are those of a job."""
    built_in = catalog.BUILT_IN[job.model]
    dim = built_in.dim or job.dim
    if built_in.field_aware:
        return [field_aware_row_size(_FIELDS, dim)]
    return sorted({dim, 1}) if built_in.wide else [dim]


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


_PARTS = {part.__name__: part for part in (steps, tables, own_tables, job, cluster, reading, histories)}


def _main(scratch: str, rehearsals: str) -> None:
    try:
        with compile_events.listening(lambda: print(flush=True)), notices.collected(shown=False):
            for number, (part, settings) in enumerate(json.loads(rehearsals)):
                claim = Path(scratch, str(number))
                try:
                    claim.mkdir()
                except FileExistsError:
                    continue
                with tempfile.TemporaryDirectory(dir=claim) as folder:  # Whoever made `scratch` may have been killed.
                    _PARTS[part](Path(folder), **settings)
    except SparseloomError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    _main(*sys.argv[1:])

"""Rehearsals that need only the store, and so begin soonest."""

from pathlib import Path
from typing import Any

import numpy as np

from sparseloom.config import two_tower
from sparseloom.config.job import Job
from sparseloom.kernels.embedding.dedupe_columns import Columns
from sparseloom.models import catalog
from sparseloom.models.shapes import field_aware_row_size
from sparseloom.store.lookup import FieldLayout, Lookup
from sparseloom.store.store import Store, backend_of

_ROWS = 6000  # Enough for a second thread.
_FIELDS = 6  # Any number would do.


def of_job(folder: Path, **settings: Any) -> None:
    """Do to a job's tables what its steps and checkpoints do, with neither its reader nor its model."""
    job = Job.of(settings)
    store = Store()
    backend = backend_of(store)
    layout = FieldLayout([(store.table(f"dim{dim}", dim).name, dim) for dim in _table_dims(job)])
    ids = np.tile(np.arange(_ROWS, dtype=np.uint64), (layout.num_fields, 1))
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
    has_layers = job.model == catalog.TWO_TOWER or catalog.BUILT_IN[job.model].hidden is not None
    dense = store.dense("weights", np.zeros(1000 if has_layers else 1, np.float32))
    grad_dense = dense.pull()

    bags = lookup.gradients_of(np.zeros(lookup.shape, np.float32))
    backend.push([lookup.gradients(bags._replace(max_abs=0))])
    dense.push(grad_dense)
    store.save(folder)
    backend.pull([lookup.unique_ids.for_counts()], train=False)


def of_program(folder: Path, **settings: Any) -> None:
    """Read, update, save and restore rows as a program of the user's does."""
    store = Store()
    table = store.table("rows", _table_dims(Job.of(settings))[-1])
    ids = np.arange(_ROWS)
    table.push(ids, table.pull(ids))
    store.save(folder)
    store.restore(folder)
    table.assign(table.ids(), table.pull(ids))


def over_days(folder: Path) -> None:
    """Age and evict rows, and fill a table beyond its limit, as a daily run does."""
    table = Store().table("rows", 1, max_rows=_ROWS // 2)
    for day in range(2):
        ids = np.arange(_ROWS) + day * _ROWS
        table.push(ids, table.pull(ids))
        table.age(days=1, decay=0.5)
    table.evict(min_show=1)


def _table_dims(job: Job) -> list[int]:
    """Return dims for which the tables' kernels are those of a job."""
    if job.model == catalog.TWO_TOWER:
        return [job.dim if "dim" in job.model_fields_set else two_tower.DIM]
    built_in = catalog.BUILT_IN[job.model]
    dim = built_in.dim or job.dim
    if built_in.field_aware:
        return [field_aware_row_size(_FIELDS, dim)]
    return sorted({dim, 1}) if built_in.wide else [dim]

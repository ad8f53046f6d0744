"""Which tables a job has, and how a slice's bags of ids become the matrix that its model is given."""

from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np

from sparseloom.arrays import Floats, Ints
from sparseloom.config.job import Job
from sparseloom.data.examples import Examples
from sparseloom.errors import InputError
from sparseloom.models.catalog import BUILT_IN
from sparseloom.runtime.base import Slices
from sparseloom.runtime.lifecycle import with_count_columns
from sparseloom.store.initializers import Constant, Initializer, Normal
from sparseloom.store.lookup import FieldLayout, Lookup
from sparseloom.store.optimizers import Optimizer
from sparseloom.store.settings import from_dict
from sparseloom.store.spec import WIDE


class TableSettings(NamedTuple):
    dim: int
    optimizer: Optimizer
    init: Initializer
    l2: float
    schedule: dict[str, Any] | None


class Inputs:
    """A column is one bag, pooled into one row; but a padded sequence is a bag for each place, of one id or none."""

    def __init__(self, job: Job) -> None:
        job, built_in = with_count_columns(job), BUILT_IN.get(job.model)
        self._wide = bool(built_in and built_in.wide)
        self.table_of = {name: column.table or name for name, column in job.columns.items()}
        self.tables = {table: _settings(job, table) for table in dict.fromkeys(self.table_of.values())}
        if self._wide:
            for name in (name for name in (*self.table_of, *self.tables) if name.endswith(WIDE)):
                raise InputError(f'{job.model} keeps names that end in "{WIDE}" for itself. Rename "{name}".')
            optimizer = from_dict(Optimizer, job.wide_optimizer or {})
            self.table_of |= {name + WIDE: table + WIDE for name, table in self.table_of.items()}
            self.tables |= {
                name + WIDE: table._replace(dim=1, optimizer=optimizer, init=Constant(0), l2=0.0)
                for name, table in self.tables.items()
            }
        padded = built_in is None or built_in.padded
        self.sequences = {name: column.length for name, column in job.columns.items() if column.length and padded}
        self.shapes: dict[str, tuple[int, ...]] = {
            name: (*([self.sequences[name]] if name in self.sequences else []), self.tables[table].dim)
            for name, table in self.table_of.items()
        }
        bags = [(n, place) for n, name in enumerate(self.shapes) for place in range(self.sequences.get(name, 1))]
        self._column, self._place = np.array(bags, np.uint32).T
        self._is_padded = np.array([name in self.sequences for name in self.shapes])
        tables = list(self.table_of.values())
        self._layout = FieldLayout([(tables[n], self.tables[tables[n]].dim) for n, _ in bags])

    def slices(self, examples: Examples, sizes: Sequence[int], shares: Floats, seed: Callable[[int], int]) -> Slices:
        """The examples, in slices of these sizes."""
        return Slices(examples, list(pairwise([0, *accumulate(sizes)])), *self._look_up(examples), shares, seed)

    def _look_up(self, examples: Examples) -> tuple[Lookup, Ints]:
        rows = len(examples)
        if self._wide:  # Each row twice over is each row with its columns twice.
            examples = examples.take(np.arange(rows).repeat(2))
        offsets, weights, lengths = examples.offsets, examples.id_weights, np.zeros((rows, 0), np.int64)
        if self.sequences and weights is not None:
            starts, sizes = (each.reshape(rows, len(self.shapes)) for each in (offsets[:-1], np.diff(offsets)))
            places = starts[:, self._column] + np.minimum(self._place, sizes[:, self._column])
            weights = np.where(np.tile(self._is_padded, rows).repeat(sizes.reshape(-1)), np.float32(1), weights)
            offsets, lengths = np.append(places, offsets[-1:]), sizes[:, self._is_padded].astype(np.int64)
        # As many ids as bags, and no bag empty.
        single = len(examples.ids) == len(offsets) - 1 and (offsets[1:] != offsets[:-1]).all()
        return Lookup(self._layout, examples.ids, None if single else offsets, weights), lengths


def slice_sizes(rows: int, size: int) -> list[int]:
    return [min(size, rows - first) for first in range(0, rows, size)]


def _settings(job: Job, table: str) -> TableSettings:
    """What one of a table's columns sets holds for them all."""
    columns = [column for name, column in job.columns.items() if (column.table or name) == table]

    def setting(key: str) -> Any:
        given = [value for column in columns if (value := getattr(column, key)) is not None]
        if any(value != given[0] for value in given):
            raise InputError(f'The columns that share the table "{table}" need one {key}. Set it for just one of them.')
        return given[0] if given else getattr(job, key)

    dim = setting("dim")
    init = Constant(0) if dim == 1 else Normal(0.01 if job.init_std is None else job.init_std)
    return TableSettings(
        dim, from_dict(Optimizer, setting("optimizer") or {}), init, setting("l2") or 0.0, setting("schedule")
    )

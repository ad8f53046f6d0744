"""A layer's tables as entries of a PyTorch `state_dict`.

A layer "users" over a table "user", with n rows, has these entries:

    users.seed              [2]         the store's seed, in two halves, as neither int64 nor uint64 holds every seed
    users.step              []          the store's step
    users.user.ids          [n]         as int64
    users.user.counts       [n, 2]      shows and clicks
    users.user.idle         [n]         as int32
    users.user.weights      [n, dim]
    users.user.state        [n, ...]    the optimizer's
    users.user.optimizer    []          the code of the optimizer's kind

The ids that wait to be admitted to a table have the same six entries, under their own table's name.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from sparseloom.checkpoint.row_files import Rows
from sparseloom.errors import InputError
from sparseloom.store import guards
from sparseloom.store.reading import with_waiting_table
from sparseloom.store.settings import check_int, checked_seed
from sparseloom.store.store import Store, Table, backend_of, table_spec

_TABLE_ENTRIES = ("ids", "counts", "idle", "weights", "state", "optimizer")


class _Clock(NamedTuple):
    seed: int
    step: int


class TableEntries:
    """The entries of a state dict that hold some tables of one store, with keys that start with `prefix`."""

    def __init__(self, store: Store, tables: Sequence[Table], prefix: str) -> None:
        self._store = store
        self._tables = tables
        self._prefix = prefix
        self._seed_key = f"{prefix}seed"
        self._step_key = f"{prefix}step"

    def save(self, state_dict: dict[str, Any]) -> None:
        """Add copies of the tables to a state dict."""
        backend = backend_of(self._store)
        with backend.lock:
            state_dict[self._seed_key] = torch.tensor(divmod(backend.seed, 2**32))
            state_dict[self._step_key] = torch.tensor(backend.step)
            for name, keys in self._keys_by_table().items():
                ids, counts, idle, weights, state = backend.export(name).arrays
                optimizer_code = np.array(table_spec(self._store, name).rule.code)
                arrays = (ids.view(np.int64), counts, idle.view(np.int32), weights, state, optimizer_code)
                for key, array in zip(keys, arrays, strict=True):
                    state_dict[key] = torch.from_numpy(array)

    def missing_keys(self, state_dict: Mapping[str, Any]) -> list[str]:
        """Return the tables' keys that a state dict lacks. It may do without the seed and the step."""
        return [key for key in self._table_keys() if key not in state_dict]

    def unexpected_keys(self, state_dict: Mapping[str, Any]) -> list[str]:
        """Return the keys with this prefix that are none of these entries."""
        expected = {self._seed_key, self._step_key, *self._table_keys()}
        return [key for key in state_dict if key.startswith(self._prefix) and key not in expected]

    def load(self, state_dict: Mapping[str, Any], error_messages: list[str]) -> None:
        """Replace each table that the state dict has in full. If any is unfit, say why and change nothing."""
        keys_by_table = self._keys_by_table()
        rows_by_table = {}
        try:
            for name, keys in keys_by_table.items():
                if all(key in state_dict for key in keys):
                    rows_by_table[name] = self._checked_rows(name, [state_dict[key] for key in keys])
            clock = _checked_clock(state_dict.get(self._seed_key), state_dict.get(self._step_key))
        except InputError as error:
            error_messages.append(str(error))
            return
        self._replace(rows_by_table, clock)

    def _keys_by_table(self) -> dict[str, list[str]]:
        keys = {}
        for table in self._tables:
            for name in with_waiting_table(backend_of(self._store), table.name):
                keys[name] = [f"{self._prefix}{name}.{entry}" for entry in _TABLE_ENTRIES]
        return keys

    def _table_keys(self) -> list[str]:
        return [key for keys in self._keys_by_table().values() for key in keys]

    def _checked_rows(self, name: str, tensors: Sequence[torch.Tensor]) -> Rows:
        ids, counts, idle, weights, state, optimizer_code = (tensor.numpy(force=True) for tensor in tensors)
        if ids.dtype == np.int64:
            ids = ids.view(np.uint64)
        rows = Rows(ids, counts, idle.astype(np.uint32), weights, state)

        spec = table_spec(self._store, name)
        if optimizer_code.tolist() != spec.rule.code:
            raise InputError(
                f'The rows for table "{name}" were saved with another kind of optimizer than {spec.optimizer}.'
            )
        spec.check(name, rows)
        if len(np.unique(ids)) < ids.size:
            raise InputError(f'The ids for table "{name}" must be distinct.')
        return rows

    @guards.uninterrupted
    def _replace(self, rows_by_table: Mapping[str, Rows], clock: _Clock | None) -> None:
        backend = backend_of(self._store)
        with backend.lock:
            for name, rows in rows_by_table.items():
                backend.replace(name, rows)
            if rows_by_table and clock is not None:
                backend.set_clock(clock.seed, clock.step)


def _checked_clock(seed: torch.Tensor | None, step: torch.Tensor | None) -> _Clock | None:
    """Return the seed and the step that a state dict holds, if it holds them."""
    if seed is None or step is None:
        return None
    if seed.shape != (2,) or step.shape != ():
        raise InputError(f"The seed and the step must be [2] and [], not {list(seed.shape)} and {list(step.shape)}.")
    high, low = seed.tolist()
    return _Clock(seed=checked_seed(high * 2**32 + low), step=check_int("step", step.item(), 0, 2**63 - 1))

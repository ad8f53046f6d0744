"""Rows into a table: outside embeddings, or copies of its own rows under new ids."""

from collections.abc import Iterator, Sequence
from contextlib import closing

import numpy as np

from sparseloom.checkpoint import files
from sparseloom.checkpoint.files import Uri
from sparseloom.checkpoint.manifest import Manifest
from sparseloom.data.source import find_files
from sparseloom.errors import InputError
from sparseloom.kernels.index import ABSENT
from sparseloom.store.arena import Arena
from sparseloom.store.initializers import Normal
from sparseloom.store.optimizers import Adagrad
from sparseloom.store.share import Share
from sparseloom.store.spec import TableSpec, check_table_name
from sparseloom.tools import vectors
from sparseloom.tools.ranges import Checkpoint, ranges_for, write_new
from sparseloom.tools.spill import FINEST, Spill


def import_vectors(
    paths: Sequence[str], ids: Uri | None, table: str, into: Uri | None, out: Uri
) -> tuple[Manifest, int]:
    """As `Table.assign` would, in a copy of the checkpoint `into` or in an empty store. Also returns how many."""
    base, inputs = None if into is None else Checkpoint.open(into), find_files(paths)
    if ids is not None and len(inputs) > 1:
        raise InputError(f"--ids goes with one npy file, not {len(inputs)}.")
    check_table_name(table)
    spec = base.specs.get(table) if base else None
    with closing(Spill()) as spill:
        for path in inputs:
            for keys, values in vectors.read_vectors(path, None if ids is None else files.locate(ids)):
                spec = spec or TableSpec(values.shape[1], Adagrad(), Normal())
                if values.shape[1] != spec.dim:
                    raise InputError(
                        f'{path} has vectors of dim {values.shape[1]}, and table "{table}" has dim {spec.dim}.'
                    )
                spill.add(*spec.new_rows(keys, values).arrays)
        if spec is None or not spill.count:
            raise InputError(f"There are no vectors in {', '.join(paths)}.")
        return _write(base, table, spec, spill, out, weights_only=True), spill.count


def copy_rows(map_path: Uri, table: str, into: Uri, out: Uri) -> tuple[Manifest, int, int]:
    """Each new id gets all of its old id's row. Also returns how many did, and how many old ids have no row."""
    base = Checkpoint.open(into)
    spec, own = base.require(table), base.only([table])
    with closing(Spill()) as pairs, closing(Spill()) as copies:
        for old, new in vectors.read_map(files.locate(map_path), table):
            pairs.add(old, new)
        if not pairs.count:
            raise InputError(f'{map_path} has no OLD:NEW lines for table "{table}".')
        count = min(ranges_for(own.size + pairs.count * spec.stride), FINEST)
        for number, arena in enumerate(own.shares(count)):
            old, new = pairs.read(Share(number, count))
            found = arena.find(table, old)
            copies.add(new[found != ABSENT], *arena.read(table, found[found != ABSENT]).arrays[1:])
        return _write(base, table, spec, copies, out, weights_only=False), copies.count, pairs.count - copies.count


def _write(
    base: Checkpoint | None, table: str, spec: TableSpec, spill: Spill, out: Uri, weights_only: bool
) -> Manifest:
    count = min(ranges_for(2 * spill.size + (base.size if base else 0)), FINEST)

    def arenas() -> Iterator[Arena]:
        total = 0
        for number, arena in enumerate(base.shares(count) if base else (Arena(0) for _ in range(count))):
            if table not in arena.specs:
                arena.add(table, spec)
            rows = spill.rows(Share(number, count))
            ordered = np.sort(rows.ids)
            for key in ordered[1:][ordered[1:] == ordered[:-1]][:1]:
                raise InputError(f'The id {key} is given twice for table "{table}". Nothing was written.')
            if weights_only:
                found = arena.find(table, rows.ids)
                existing = arena.read(table, found[found != ABSENT])
                rows.state[found != ABSENT], rows.counts[found != ABSENT] = existing.state, existing.counts
            arena.write(table, rows)
            if (total := total + arena.size(table)) > (spec.max_rows or total):
                raise InputError(f'Table "{table}" would have more than its max_rows, {spec.max_rows:,}.')
            yield arena

    if base is None:
        return write_new(out, arenas(), count, 0, None)
    return write_new(out, arenas(), count, base.manifest.step, base.manifest.run, base.manifest.day)

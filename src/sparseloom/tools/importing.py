"""Rows into a table: outside embeddings, or copies of its own rows under new ids."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing
from typing import NamedTuple

import numpy as np

from sparseloom.checkpoint.damage import interpreting
from sparseloom.checkpoint.row_files import Rows
from sparseloom.data.cells.rules import DEFAULT_RULES, CellRules
from sparseloom.data.discovery import find
from sparseloom.errors import InputError
from sparseloom.fs import files
from sparseloom.fs.files import Uri
from sparseloom.kernels.table.hash_index import ABSENT
from sparseloom.store.eviction import imported_show
from sparseloom.store.initializers import Normal
from sparseloom.store.optimizers import Adagrad
from sparseloom.store.share import Share
from sparseloom.store.spec import WIDE, TableSpec, check_table_name
from sparseloom.store.table_memory import TableMemory
from sparseloom.tools import vectors
from sparseloom.tools.ranges import Checkpoint, ranges_for, write_new
from sparseloom.tools.spill import FINEST, Spill

_PLACE_BITS = 40
_SKIP = "Mend the file, or pass --skip-bad-ids."


class _Incoming(NamedTuple):
    spec: TableSpec
    spill: Spill
    """Rows, each with the number of the place that it came from."""


def import_vectors(
    paths: Sequence[str],
    ids: Uri | None,
    table: str,
    into: Uri | None,
    out: Uri,
    skip_bad_ids: bool,
    encoding: str | None = None,
) -> tuple[int, int, bool]:
    """As `Table.assign` would, in a copy of the checkpoint `into` or in an empty store.

    Returns how many were set and passed over, and whether the table is new.
    """
    base, inputs = None if into is None else Checkpoint.open(into), find(paths)
    if ids is not None and len(inputs) > 1:
        raise InputError(f"--ids goes with one npy file, not {len(inputs)}.")
    check_table_name(table)
    known = spec = base.specs.get(table) if base else None
    ids_path = None if ids is None else files.locate(ids)
    locators: dict[int, vectors.Locate] = {}
    reading = vectors.IdReading(encoding, _rules_of(base, table))
    total = 0
    with closing(Spill()) as spill:
        for number, file in enumerate(inputs):
            for bags, values, rows, locate in vectors.read_vectors(file, ids_path, reading):
                locators[number] = locate
                spec = spec or TableSpec(values.shape[1], Adagrad(), Normal())
                named, total = bags.lengths > 0, total + len(values)
                if values.shape[1] != spec.dim:
                    raise InputError(
                        f'{file.path} has vectors of dim {values.shape[1]}, and table "{table}" has dim {spec.dim}.'
                    )
                if not (skip_bad_ids or named.all()):
                    raise InputError(f"{locate(int(rows[~named][0]))} has no id. {_SKIP}")
                spill.add(*spec.new_rows(bags.ids, values[named]).arrays, rows[named] + (number << _PLACE_BITS))
        if spec is None or not spill.count:
            raise InputError(f"There are no vectors in {', '.join(paths)}.")

        def repeated(key: int, *places: int) -> None:
            if not skip_bad_ids:
                first, again = (locators[n](row) for n, row in (divmod(each, 1 << _PLACE_BITS) for each in places))
                raise InputError(f"The id {key} is given twice: at {first} and at {again}. {_SKIP}")

        count = _write(base, {table: _Incoming(spec, spill)}, out, repeated, weights_only=True)
        return count, total - count, known is None


def copy_rows(map_path: Uri, table: str, into: Uri, out: Uri, encoding: str | None = None) -> tuple[int, int]:
    """Each new id gets all of its old id's row. Returns how many did, and how many old ids have no row."""
    base = Checkpoint.open(into)
    base.require(table)
    own = base.only(names := base.with_twins([table]))

    def repeated(key: int, *places: int) -> None:
        raise InputError(f"The new id {key} is given twice: on lines {' and '.join(map(str, places))} of {map_path}.")

    with ExitStack() as stack:
        pairs = stack.enter_context(closing(Spill()))
        copies = {name: _Incoming(base.specs[name], stack.enter_context(closing(Spill()))) for name in names}
        reading = vectors.IdReading(encoding, _rules_of(base, table))
        for lot in vectors.read_map(files.locate(map_path), table, reading):
            pairs.add(*lot)
        if not pairs.count:
            raise InputError(f'{map_path} has no OLD:NEW lines for table "{table}".')
        count = min(ranges_for(own.size + pairs.count * base.specs[table].stride), FINEST)
        for number, arena in enumerate(own.read_ranges(count)):
            old, new, lines = pairs.read(Share(number, count))
            for name in names:
                present = (found := arena.find(name, old)) != ABSENT
                copies[name].spill.add(new[present], *arena.read(name, found[present]).arrays[1:], lines[present])
        _write(base, copies, out, repeated, weights_only=False)
        return copies[table].spill.count, pairs.count - copies[table].spill.count


def _rules_of(base: Checkpoint | None, table: str) -> CellRules:
    """Return the rules by which a run's model reads this table's ids, so that it will find the imported rows."""
    if base is None or base.manifest.run is None:
        return DEFAULT_RULES
    run = base.manifest.run
    with interpreting(base.path):
        for feature in run["encoding"]["features"]:
            settings = run["job"]["columns"].get(feature["name"], {})
            if (settings.get("table") or feature["name"]) == table.removesuffix(WIDE):
                return CellRules.model_validate(feature["rules"])
    return DEFAULT_RULES


def _write(
    base: Checkpoint | None, tables: dict[str, _Incoming], out: Uri, repeated: Callable[..., None], weights_only: bool
) -> int:
    """`repeated` is told of an id that comes twice, and where from. If it doesn't raise, the first one counts."""
    count = min(ranges_for(2 * sum(each.spill.size for each in tables.values()) + (base.size if base else 0)), FINEST)
    sizes, written = Counter[str](), []

    def arenas() -> Iterator[TableMemory]:
        for number, arena in enumerate(base.read_ranges(count) if base else (TableMemory(0) for _ in range(count))):
            for name, (spec, spill) in tables.items():
                if name not in arena.specs:
                    arena.add(name, spec)
                *arrays, places = spill.read(Share(number, count))
                order = np.lexsort((places, arrays[0]))
                rows, places = Rows(*arrays)[order], places[order]
                if len(again := np.flatnonzero(rows.ids[1:] == rows.ids[:-1])):
                    repeated(rows.ids[again[0]], *places[again[0] : again[0] + 2].tolist())
                    rows = rows[np.delete(np.arange(len(rows)), again + 1)]
                if weights_only:
                    spread = base.manifest.tables[name].shows if base and spec.max_rows else []
                    rows.counts[:, 0] = imported_show(spread)
                    present = (found := arena.find(name, rows.ids)) != ABSENT
                    existing = arena.read(name, found[present])
                    rows.state[present], rows.counts[present] = existing.state, existing.counts
                arena.write(name, rows)
                written.append(len(rows))
                sizes[name] += arena.size(name)
                if sizes[name] > arena.row_limits.get(name, sizes[name]):
                    raise InputError(f'Table "{name}" would have more than its max_rows, {spec.max_rows:,}.')
            yield arena

    manifest = base.manifest if base else None
    write_new(out, arenas(), count, *((manifest.step, manifest.run, manifest.day) if manifest else (0, None, None)))
    return sum(written)

"""A TensorNet checkpoint into one of ours, a hash range at a time."""

import math
from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack, closing

import numpy as np

from sparseloom.checkpoint.damage import damaged
from sparseloom.checkpoint.directory import CheckpointDirectory
from sparseloom.checkpoint.manifest import Manifest
from sparseloom.checkpoint.row_files import Rows
from sparseloom.errors import CheckpointError, InputError, choices
from sparseloom.fs import files
from sparseloom.fs.files import Location, Uri
from sparseloom.store.settings import check_float
from sparseloom.store.share import Share
from sparseloom.store.spec import check_table_name
from sparseloom.store.table_memory import TableMemory
from sparseloom.tools.ranges import ranges_for, write_new
from sparseloom.tools.spill import FINEST, Spill
from sparseloom.tools.tensornet import layout, variables
from sparseloom.tools.tensornet.optimizers import table_spec
from sparseloom.tools.tensornet.sparse import NAMES, SavedTable

_LIKELY_RANKS, _ENOUGH_IDS = 1024, 16


def import_checkpoint(
    source: Uri,
    out: Uri,
    optimizers: Mapping[str, str],
    *,
    ranks: int | None = None,
    learning_rate: float | None = None,
    seed: int = 0,
    only: Collection[str] | None = None,
) -> Manifest:
    """`optimizers` has those of binary tables by name, and under "" that of the rest."""
    root = files.locate(source)
    folder = _find(root)
    paths = {name: path for name, path in layout.tables(folder).items() if only is None or name in only}
    _check_options(optimizers, paths, out)
    given = {} if learning_rate is None else {"learning_rate": check_float("--learning-rate", learning_rate)}
    tables = {name: SavedTable(path, optimizers.get(name) or optimizers.get("")) for name, path in paths.items()}
    specs = {name: table_spec(table.kind, given, table.dim) for name, table in tables.items()}
    parameters, dense_ranks = variables.read(folder)
    if not layout.tables(folder) and not parameters:
        raise damaged(folder, "has no tables")
    hints = {dense_ranks, *(table.ranks for table in tables.values())} - {0}

    with ExitStack() as stack:
        spills = {name: stack.enter_context(closing(Spill())) for name in tables}
        for name, table in tables.items():
            spills[name].add(*specs[name].no_rows().arrays)
            for rows in checked_rows(table, ranks, hints, proven=bool(dense_ranks)):
                spills[name].add(*rows.arrays)
        count = min(ranges_for(2 * sum(spill.size for spill in spills.values())), FINEST)

        def arenas() -> Iterator[TableMemory]:
            for share in (Share(n, count) for n in range(count)):
                arena = TableMemory.of(seed, specs | {name: spec for name, (spec, _) in parameters.items()})
                for name, spill in spills.items():
                    arena.write(name, require_distinct(spill.rows(share), paths[name]))
                for name, (_, rows) in parameters.items():
                    arena.write(name, share.filter(rows))
                yield arena
                arena.clear()

        return write_new(out, arenas(), count, 0, None, layout.last_day(root) or None)


def _find(root: Location) -> Location:
    if layout.is_checkpoint(folder := layout.day_folder(root)):
        return folder
    if not folder.exists():
        raise CheckpointError(f"{folder} doesn't exist. Give the folder that TensorNet saved to.")
    if folder.is_dir() and CheckpointDirectory(folder).head().latest:
        raise CheckpointError(f"{folder} is already in Sparseloom's format. Use it as it is.")
    days = sorted(each.name for each in files.children(folder) if layout.is_checkpoint(each))
    advice = (
        f"Give one day's folder, such as {folder / days[-1]}" if days else "Give the folder that TensorNet saved to"
    )
    raise CheckpointError(f"{folder} has neither a {layout.POINTER} file nor a {layout.SPARSE} folder. {advice}.")


def _check_options(optimizers: Mapping[str, str], tables: Collection[str], out: Uri) -> None:
    for name in tables:
        check_table_name(name)
    for name, kind in optimizers.items():
        if kind not in NAMES:
            raise InputError(f'TensorNet has no optimizer "{kind}". {choices(kind, NAMES)}')
        if name and name not in tables:
            raise InputError(f'The checkpoint has no table "{name}". {choices(name, tables)}')
    if (folder := CheckpointDirectory(out)).head().latest:  # Before the hours that reading may take.
        raise CheckpointError(f"{folder.path} already holds checkpoints. Give a new folder as --out.")


def checked_rows(table: SavedTable, ranks: int | None, hints: Collection[int], proven: bool) -> Iterator[Rows]:
    """Nothing records how many ranks saved a table, but rank r of R has only ids that leave r when divided by R.

    `hints` are the numbers of ranks that saved other tables, and `proven` says that one of them was recorded.
    """
    missing = table.folder / f"rank_{table.ranks}"
    if ranks is not None and ranks != table.ranks:
        raise CheckpointError(f"{table.folder} has the folders of {table.ranks} rank(s), and --ranks is {ranks}.")
    divisor = large = 0
    for block, rows in table.read():
        for key in rows.ids[rows.ids % np.uint64(table.ranks) != block.rank][:1]:
            raise damaged(missing, f"is missing, or the id {key} doesn't belong in {block.path}")
        divisor = math.gcd(divisor, int(np.gcd.reduce(rows.ids - np.uint64(block.rank))))
        large += int((rows.ids >> np.uint64(40) > 0).sum())
        yield rows
    if ranks is None and any(hint > table.ranks and divisor % hint == 0 for hint in hints):
        raise damaged(missing, "is missing")
    if ranks is None and not proven and table.ranks < divisor <= _LIKELY_RANKS and large >= _ENOUGH_IDS:
        raise CheckpointError(
            f"{missing} seems to be missing: the ids are spread as over {divisor} ranks. If all ranks are there, run "
            f"sparseloom tensornet import with --ranks {table.ranks}."
        )


def require_distinct(rows: Rows, table: Location) -> Rows:
    ordered = np.sort(rows.ids)
    for key in ordered[1:][ordered[1:] == ordered[:-1]][:1]:
        raise damaged(table, f"has the id {key} twice")
    return rows

"""`tensornet import`, which turns a TensorNet checkpoint into one of ours, a hash range at a time."""

import math
from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack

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
from sparseloom.tools.ranges import require_unused, write_new
from sparseloom.tools.spill import Spill, spill_ranges_for
from sparseloom.tools.tensornet import layout, variables
from sparseloom.tools.tensornet.optimizers import NAMES, table_spec
from sparseloom.tools.tensornet.sparse import SavedTable

_MAX_LIKELY_RANKS = 1024
_SMALLEST_HASHED_ID = 1 << 40
_ENOUGH_HASHED_IDS = 16
"""So many hashed ids have no common divisor by chance. Small ids may well be numbered in steps."""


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
    """Write a checkpoint with a TensorNet checkpoint's tables, dense weights and normalization tables.

    Args:
        source: The folder that TensorNet saved to, or one day's.
        out: A new folder.
        optimizers: The kinds of binary tables by name, and under "" that of the rest. Any may be left out.
        ranks: How many ranks saved it. None goes by the files.
        learning_rate: For training the tables further. None is TensorNet's default.
        seed: The new store's, for the rows of ids that it has yet to see.
        only: The tables to import. None is all of them.
    """
    root = files.locate(source)
    folder = _find_day_folder(root)
    all_paths = layout.tables(folder)
    paths = {name: path for name, path in all_paths.items() if only is None or name in only}
    _check_names(optimizers, paths)
    require_unused(CheckpointDirectory(out))  # Before the hours that reading may take.
    given = {} if learning_rate is None else {"learning_rate": check_float("--learning-rate", learning_rate)}

    tables = {name: SavedTable(path, optimizers.get(name) or optimizers.get("")) for name, path in paths.items()}
    specs = {name: table_spec(table.kind, given, table.dim) for name, table in tables.items()}
    parameters, dense_ranks = variables.read(folder)
    if not all_paths and not parameters:
        raise damaged(folder, "has no tables")
    specs.update({name: spec for name, (spec, _) in parameters.items()})
    hints = {table.ranks for table in tables.values()}
    if dense_ranks:
        hints.add(dense_ranks)

    with ExitStack() as stack:
        spills = {name: stack.enter_context(Spill()) for name in tables}
        for name, table in tables.items():
            spills[name].add(*specs[name].no_rows().arrays)  # So that an empty table can be read back too.
            for rows in checked_rows(table, ranks, hints, proven=bool(dense_ranks)):
                spills[name].add(*rows.arrays)
        count = spill_ranges_for(2 * sum(spill.size for spill in spills.values()))

        def ranges() -> Iterator[TableMemory]:
            for number in range(count):
                share = Share(number, count)
                memory = TableMemory.of(seed, specs)
                for name, spill in spills.items():
                    memory.write(name, require_distinct(Rows(*spill.read_range(share)), paths[name]))
                for name, (_, rows) in parameters.items():
                    memory.write(name, share.filter(rows))
                yield memory
                memory.clear()

        return write_new(out, ranges(), count, step=0, run=None, day=layout.last_day(root) or None)


def _find_day_folder(root: Location) -> Location:
    """Return the day's folder to import, or say what the user has given instead."""
    folder = layout.day_folder(root)
    if layout.is_checkpoint(folder):
        return folder
    if not folder.exists():
        raise CheckpointError(f"{folder} doesn't exist. Give the folder that TensorNet saved to.")
    if folder.is_dir() and CheckpointDirectory(folder).head().latest:
        raise CheckpointError(f"{folder} is already in Sparseloom's format. Use it as it is.")

    days = [path.name for path in files.children(folder) if layout.is_checkpoint(path)]
    if days:
        advice = f"Give one day's folder, such as {folder / max(days)}"
    else:
        advice = "Give the folder that TensorNet saved to"
    raise CheckpointError(f"{folder} has neither a {layout.POINTER} file nor a {layout.SPARSE} folder. {advice}.")


def _check_names(optimizers: Mapping[str, str], tables: Collection[str]) -> None:
    for name in tables:
        check_table_name(name)
    for name, kind in optimizers.items():
        if kind not in NAMES:
            raise InputError(f'TensorNet has no optimizer "{kind}". {choices(kind, NAMES)}')
        if name and name not in tables:
            raise InputError(f'The checkpoint has no table "{name}". {choices(name, tables)}')


def checked_rows(table: SavedTable, ranks: int | None, hints: Collection[int], proven: bool) -> Iterator[Rows]:
    """Yield a table's rows, and raise a CheckpointError if they show that the last ranks' folders are missing.

    Nothing records how many ranks saved a table, but rank r of R has only ids that leave r when divided by R.

    Args:
        table: The table.
        ranks: How many ranks the user says that there were, if any.
        hints: The numbers of ranks that saved other tables.
        proven: Whether one of the hints was recorded, as a dense table's is.
    """
    if ranks is not None and ranks != table.ranks:
        raise CheckpointError(f"{table.folder} has the folders of {table.ranks} rank(s), and --ranks is {ranks}.")
    next_rank = table.folder / f"rank_{table.ranks}"

    common_divisor = 0  # Of each id less its rank, so a multiple of the true number of ranks.
    hashed_ids = 0
    for block, rows in table.read():
        misplaced = rows.ids[rows.ids % np.uint64(table.ranks) != block.rank]
        if len(misplaced):
            raise damaged(next_rank, f"is missing, or the id {misplaced[0]} doesn't belong in {block.path}")
        common_divisor = math.gcd(common_divisor, int(np.gcd.reduce(rows.ids - np.uint64(block.rank))))
        hashed_ids += int((rows.ids >= np.uint64(_SMALLEST_HASHED_ID)).sum())
        yield rows

    if ranks is not None:
        return
    if any(hint > table.ranks and common_divisor % hint == 0 for hint in hints):
        raise damaged(next_rank, "is missing")
    if not proven and table.ranks < common_divisor <= _MAX_LIKELY_RANKS and hashed_ids >= _ENOUGH_HASHED_IDS:
        raise CheckpointError(
            f"{next_rank} seems to be missing: the ids are spread as over {common_divisor} ranks. If all ranks are "
            f"there, run sparseloom tensornet import with --ranks {table.ranks}."
        )


def require_distinct(rows: Rows, table: Location) -> Rows:
    """Return the rows, unless an id comes twice among them. `table` is the folder to name then."""
    ids = np.sort(rows.ids)
    repeated = ids[1:][ids[1:] == ids[:-1]]
    if len(repeated):
        raise damaged(table, f"has the id {repeated[0]} twice")
    return rows

"""One table to files of Parquet, Arrow or text."""

from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from itertools import takewhile

import numpy as np
import pyarrow as pa

from sparseloom.checkpoint.row_files import Rows, as_arrow
from sparseloom.data import writers
from sparseloom.errors import InputError, choices, writing
from sparseloom.fs import files
from sparseloom.fs.files import Location, Uri
from sparseloom.kernels.table import bulk_io
from sparseloom.kernels.table.gather_update import MINUTES_A_DAY
from sparseloom.store.settings import check_int
from sparseloom.store.table_memory import TableMemory
from sparseloom.tools.ranges import Checkpoint, ranges_for

_PARQUET_OPTIONS = {"use_dictionary": False, "compression": "none", "write_page_checksum": True}


def export(uri: Uri, table: str, out: Uri, form: str | None, count: int, counts: bool) -> int:
    """Write to the file `out` if it ends in a format's name, else to `count` files in a new folder. Return the rows."""
    path = files.locate(out)
    named_form = _format_named_by(path)
    form = _choose_format(path, named_form, form)
    is_one_file = check_int("--files", count, 1, 65536) == 1 and named_form is not None
    if is_one_file and path.is_dir():
        raise InputError(f"{path} is a folder. Choose another --out.")
    writers.require_outside_checkpoints(path)
    targets = [path] if is_one_file else [path / f"part-{number:05d}.{form}" for number in range(count)]

    source = Checkpoint.open(uri)
    writers.require_outside_run_data(path, source.manifest.run)
    schema = _as_table(source.require(table).no_rows(), counts).schema
    source = source.only([table])
    total = source.manifest.tables[table].rows
    stream = (
        rows for arena in source.read_ranges(ranges_for(source.size)) for rows in rows_in_hash_order(arena, table)
    )
    lots = _dealt(stream, -(-total // count))
    with writing(str(path)), nullcontext() if is_one_file else files.filling(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        for target in targets:
            parts = (_as_table(rows, counts) for rows in takewhile(len, lots))
            with files.replace(target) as file:
                writers.write(file, form, schema, parts, **_PARQUET_OPTIONS)
    return total


def _format_named_by(path: Location) -> str | None:
    """A folder that is already there may have any name."""
    try:
        return writers.format_named_by(path)
    except InputError:
        if path.is_dir():
            return None
        raise


def _choose_format(path: Location, named: str | None, given: str | None) -> str:
    if given is not None and given not in writers.FORMATS:
        raise InputError(f'There is no format "{given}". {choices(given, writers.FORMATS)}')
    if given and named and given != named:
        raise InputError(f"{path} is named as {named}, but --format is {given}. Leave --format out, or rename --out.")
    return given or named or "parquet"


def _dealt(stream: Iterable[Rows], size: int) -> Iterator[Rows]:
    """The same rows, with an empty lot between each `size` of them and the next."""
    room = size
    for rows in stream:
        while len(rows):
            if not room:
                yield rows[:0]
                room = size
            lot, rows = rows[:room], rows[room:]
            room -= len(lot)
            yield lot


def rows_in_hash_order(arena: TableMemory, name: str) -> Iterator[Rows]:
    """By the ids' hashes, so that the order of arrival, the layout and the number of ranges don't show."""
    ids = arena.ids(name)
    bulk_io.mix_ids(ids, ids)
    return arena.chunks(name, np.argsort(ids))


def _as_table(rows: Rows, counts: bool) -> pa.Table:
    offsets = np.arange(len(rows) + 1, dtype=np.int32) * rows.weights.shape[1]
    embedding = pa.ListArray.from_arrays(as_arrow(offsets), as_arrow(rows.weights.astype(np.float32).reshape(-1)))
    more = (
        {"show": rows.shows, "click": rows.counts[:, 1], "idle_days": rows.idle_minutes / MINUTES_A_DAY}
        if counts
        else {}
    )
    others = {name: as_arrow(np.ascontiguousarray(values)) for name, values in more.items()}
    return pa.table({"id": as_arrow(rows.ids), "embedding": embedding, **others})

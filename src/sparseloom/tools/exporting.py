"""One table to Parquet or TSV files."""

from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from itertools import takewhile
from typing import BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from sparseloom.checkpoint import files
from sparseloom.checkpoint.files import Uri
from sparseloom.checkpoint.parts import Rows, wrap
from sparseloom.errors import InputError, choices, writing
from sparseloom.kernels import bulk
from sparseloom.kernels.rows import MINUTES_A_DAY
from sparseloom.store.arena import Arena
from sparseloom.store.settings import whole
from sparseloom.tools.ranges import Checkpoint, ranges_for

FORMATS = ("parquet", "tsv")


def export(uri: Uri, table: str, out: Uri, form: str | None, count: int, counts: bool) -> int:
    """To the file `out` if it ends in a format's name, else to `count` files in a new folder. Returns the rows."""
    source, path = Checkpoint.open(uri), files.locate(out)
    spec, suffix = source.require(table), path.suffix.lower().removeprefix(".")
    form = form or (suffix if suffix in FORMATS else "parquet")
    if form not in FORMATS:
        raise InputError(f'There is no format "{form}". {choices(form, FORMATS)}')
    if suffix in ("csv", "txt", "json", "npy", "gz", "zst", "pq"):
        raise InputError(f"{path}: a table is written to a .parquet or .tsv file, or into a folder.")
    single = whole("--files", count, 1, 65536) == 1 and suffix in FORMATS
    if single and path.is_dir():
        raise InputError(f"{path} is a folder. Choose another --out.")
    targets = [path] if single else [path / f"part-{number:05d}.{form}" for number in range(count)]
    source = source.only([table])
    total = source.manifest.tables[table].rows
    stream = (rows for arena in source.shares(ranges_for(source.size)) for rows in in_order(arena, table))
    lots = _dealt(stream, -(-total // count))
    nothing = _as_table(spec.no_rows(), counts)
    with writing(str(path)), nullcontext() if single else files.filling(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        for target in targets:
            parts = (_as_table(rows, counts) for rows in takewhile(len, lots))
            with files.replace(target) as file:
                (_write_tsv if form == "tsv" else _write_parquet)(file, nothing.schema, parts)
    return total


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


def in_order(arena: Arena, name: str) -> Iterator[Rows]:
    """By the ids' hashes, so that the order of arrival, the layout and the number of ranges don't show."""
    ids = arena.ids(name)
    bulk.mix_ids(ids, ids)
    return arena.chunks(name, np.argsort(ids))


def _as_table(rows: Rows, counts: bool) -> pa.Table:
    offsets = np.arange(len(rows) + 1, dtype=np.int32) * rows.weights.shape[1]
    embedding = pa.ListArray.from_arrays(wrap(offsets), wrap(rows.weights.astype(np.float32).reshape(-1)))
    more = {"show": rows.shows, "click": rows.counts[:, 1], "idle_days": rows.idle / MINUTES_A_DAY} if counts else {}
    others = {name: wrap(np.ascontiguousarray(values)) for name, values in more.items()}
    return pa.table({"id": wrap(rows.ids), "embedding": embedding, **others})


def _write_parquet(file: BinaryIO, schema: pa.Schema, tables: Iterable[pa.Table]) -> None:
    with pq.ParquetWriter(file, schema, use_dictionary=False, compression="none", write_page_checksum=True) as writer:
        for table in tables:
            writer.write_table(table)


def _write_tsv(file: BinaryIO, schema: pa.Schema, tables: Iterable[pa.Table]) -> None:
    """Floats get the fewest digits that read back the same."""
    file.write("\t".join(schema.names).encode() + b"\n")
    for table in tables:
        cells = [
            pc.binary_join(column.cast(pa.list_(pa.string())), ",") if name == "embedding" else column.cast(pa.string())
            for name, column in zip(schema.names, table.to_batches()[0].columns, strict=True)
        ]
        lines = pc.binary_join_element_wise(pc.binary_join_element_wise(*cells, "\t"), "", "\n")
        file.write(pc.binary_join(pa.ListArray.from_arrays([0, len(lines)], lines), "")[0].as_buffer())

"""Lines of numbers with tabs between them."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from sparseloom.arrays import Array
from sparseloom.checkpoint.damage import damaged
from sparseloom.checkpoint.row_files import as_arrow
from sparseloom.fs.files import Location


def parse(data: bytes, kinds: Sequence[type], path: Location, first_line: int) -> list[Array]:
    """A column of each type. Any line may end in a tab."""
    data = data.replace(b"\t\n", b"\n")
    try:
        return _columns(data, kinds)
    except ValueError:
        lines = data.splitlines(keepends=True)
    good, bad = 0, len(lines)
    while bad - good > 1:
        try:
            _columns(b"".join(lines[good : (middle := (good + bad) // 2)]), kinds)
            good = middle
        except ValueError:
            bad = middle
    fields = lines[good].count(b"\t") + 1
    fault = (
        "a field that isn't a finite number of its kind" if fields == len(kinds) else f"{fields} of {len(kinds)} fields"
    )
    raise damaged(path, f"has {fault} on line {first_line + good:,}")


def _columns(data: bytes, kinds: Sequence[type]) -> list[Array]:
    if not data.strip():
        return [np.zeros(0, kind) for kind in kinds]
    types = {str(number): pa.from_numpy_dtype(kind) for number, kind in enumerate(kinds)}
    table = csv.read_csv(
        pa.BufferReader(data),
        csv.ReadOptions(column_names=list(types), block_size=len(data) + 1, use_threads=False),
        csv.ParseOptions(delimiter="\t", quote_char=False),
        csv.ConvertOptions(column_types=types, null_values=[]),
    )
    columns = [column.combine_chunks().to_numpy() for column in table.columns]
    if not all(np.isfinite(column).all() for column in columns):
        raise ValueError("not finite")
    return columns


def lines(columns: Sequence[Array], end: str = "\n") -> bytes:
    """Floats get the fewest digits that read back the same."""
    if not len(columns[0]):
        return b""
    cells = [as_arrow(np.ascontiguousarray(column)).cast(pa.string()) for column in columns]
    rows = pc.binary_join_element_wise(*cells, "\t")
    joined = pc.binary_join(pa.ListArray.from_arrays(as_arrow(np.array([0, len(rows)], np.int32)), rows), end)
    return bytes(joined[0].as_buffer()) + end.encode()

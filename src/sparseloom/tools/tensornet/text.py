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


def parse(data: bytes, types: Sequence[type], path: Location, first_line: int) -> list[Array]:
    """Return a column of finite numbers for each of the types. Any line may end in a tab.

    `path` and the number of the `first_line` are for the error, which names the first bad line.
    """
    data = data.replace(b"\t\n", b"\n")
    try:
        return _parse_columns(data, types)
    except ValueError:
        lines = data.splitlines(keepends=True)

    bad_line = _first_bad_line(lines, types)
    num_fields = lines[bad_line].count(b"\t") + 1
    if num_fields == len(types):
        fault = "a field that isn't a finite number of its kind"
    else:
        fault = f"{num_fields} of {len(types)} fields"
    raise damaged(path, f"has {fault} on line {first_line + bad_line:,}")


def _first_bad_line(lines: list[bytes], types: Sequence[type]) -> int:
    """Find it by bisection, so that it is the parser itself that judges each line."""
    start = 0
    stop = len(lines)
    while stop - start > 1:
        middle = (start + stop) // 2
        try:
            _parse_columns(b"".join(lines[start:middle]), types)
        except ValueError:
            stop = middle
        else:
            start = middle
    return start


def _parse_columns(data: bytes, types: Sequence[type]) -> list[Array]:
    if not data.strip():
        return [np.zeros(0, dtype) for dtype in types]
    column_types = {str(number): pa.from_numpy_dtype(dtype) for number, dtype in enumerate(types)}
    table = csv.read_csv(
        pa.BufferReader(data),
        csv.ReadOptions(column_names=list(column_types), block_size=len(data) + 1, use_threads=False),
        csv.ParseOptions(delimiter="\t", quote_char=False),
        csv.ConvertOptions(column_types=column_types, null_values=[]),
    )
    columns = [column.combine_chunks().to_numpy() for column in table.columns]
    if not all(np.isfinite(column).all() for column in columns):
        raise ValueError("not finite")
    return columns


def format_lines(columns: Sequence[Array], end: str = "\n") -> bytes:
    """Return a line for each element of the columns. Floats get the fewest digits that read back the same."""
    if not len(columns[0]):
        return b""
    cells = [as_arrow(np.ascontiguousarray(column)).cast(pa.string()) for column in columns]
    lines = pc.binary_join_element_wise(*cells, "\t")
    as_one_list = pa.ListArray.from_arrays(as_arrow(np.array([0, len(lines)], np.int32)), lines)
    joined = pc.binary_join(as_one_list, end)[0]
    return bytes(joined.as_buffer()) + end.encode()

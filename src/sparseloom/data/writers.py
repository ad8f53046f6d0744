"""Tables to files, in the format that a file's name says."""

import json
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, BinaryIO

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from sparseloom.data.bad_rows import BadCell
from sparseloom.data.cells.arrow_text import all_bytes, as_lists, as_text, list_lengths
from sparseloom.data.cells.spellings import may_start_with
from sparseloom.data.formats.arrow_types import is_list
from sparseloom.errors import InputError
from sparseloom.fs.files import Location
from sparseloom.kernels import parallel

FORMATS = ("csv", "tsv", "jsonl", "parquet", "arrow")
_OTHER_SUFFIXES = {"ndjson": "jsonl", "pq": "parquet", "feather": "arrow"}
_COMPRESSED_SUFFIXES = ("gz", "zst", "bz2", "xz", "zip")

# A spreadsheet runs a cell that starts so. A number or a key such as -Ab3 can do nothing, and must stay as it is.
_FORMULA_SIGNS = tuple("=+-@\t\r")
_FORMULA = r"^[=+\-@\t\r]"
_HARMLESS = r"^[+-][\w.+-]*$"
_ROWS_AS_TEXT_AT_ONCE = 1 << 13


def format_named_by(path: Location) -> str | None:
    """Return the format that a name ends in, and refuse an unknown one. `out` and `out-1.5` name none."""
    suffix = path.suffix.lower().removeprefix(".")
    if not suffix[:1].isalpha():
        return None
    form = _OTHER_SUFFIXES.get(suffix, suffix)
    if form in _COMPRESSED_SUFFIXES:
        raise InputError(f"{path}: text isn't written compressed. Use .parquet, or compress the file afterwards.")
    if form not in FORMATS:
        known = ", ".join(f".{name}" for name in FORMATS)
        raise InputError(f'{path}: ".{suffix}" is no format that can be written. End --out in one of {known}.')
    return form


def write(file: BinaryIO, form: str, schema: pa.Schema, tables: Iterable[pa.Table], **parquet_options: Any) -> None:
    """Write tables one after another. As text, floats get the fewest digits that read back.

    Args:
        file: Is left open.
        form: One of `FORMATS`.
        schema: That of every table. It gives the header, even if there are none.
        tables: Are taken one at a time, so they needn't all fit in memory.
        parquet_options: Those of Arrow's `ParquetWriter`.
    """
    if form == "parquet":
        _write_with(pq.ParquetWriter(file, schema, **parquet_options), tables)
    elif form == "arrow":
        _write_with(pa.ipc.new_file(file, schema), tables)
    elif form == "jsonl":
        _write_lines(file, _json_lines, tables)
    else:
        to_lines = partial(_delimited_lines, delimiter="\t" if form == "tsv" else ",")
        header = pa.table([[name] for name in schema.names], schema.names)
        _write_lines(file, to_lines, [header])
        _write_lines(file, to_lines, tables)


def _write_with(writer: Any, tables: Iterable[pa.Table]) -> None:
    with writer:
        for table in tables:
            writer.write_table(table)


def _write_lines(file: BinaryIO, to_lines: Callable[[pa.RecordBatch], pa.Array], tables: Iterable[pa.Table]) -> None:
    for table in tables:
        batches = table.to_batches(_ROWS_AS_TEXT_AT_ONCE)
        num_threads = parallel.count()
        for first in range(0, len(batches), num_threads):
            for lines in parallel.parallel_map(to_lines, batches[first : first + num_threads]):
                file.write(all_bytes(lines).data)
        file.flush()  # The next table may be waiting for a pipe.


def _concatenate(*parts: pa.Array | str) -> pa.Array:
    return pc.binary_join_element_wise(*parts, "")


def _is_number(data_type: pa.DataType) -> bool:
    return bool(pa.types.is_integer(data_type) or pa.types.is_floating(data_type))


def _column_text(name: str, values: pa.Array) -> pa.Array:
    """Return cells as they would be written in a text file, with empty text for a null."""
    try:
        return as_text(values).cast(pa.string())
    except (BadCell, pa.ArrowException):
        raise InputError(
            f'The column "{name}" is {values.type}, which this format can\'t hold. Use --out FILE.parquet.'
        ) from None


def _join_items(lists: pa.Array, items: pa.Array) -> pa.Array:
    """Return each list as its items' text, joined by commas."""
    return pc.binary_join(as_lists(list_lengths(lists), items), ",")


def _delimited_lines(batch: pa.RecordBatch, delimiter: str) -> pa.Array:
    """Return CSV or TSV lines, with quotes only where they are needed.

    Arrow's own writer quotes either all text or none, and Python's needs an object for every cell.
    """
    parts = []
    for name in batch.schema.names:
        parts += [_delimited_cells(name, batch[name], delimiter), delimiter]
    return _concatenate(*parts[:-1], "\n")


def _delimited_cells(name: str, values: pa.Array, delimiter: str) -> pa.Array:
    if _is_number(values.type):
        return _column_text(name, values)
    if is_list(values.type) and _is_number(values.type.value_type):
        vectors = _join_items(values, _column_text(name, values.flatten()))
        return _concatenate('"', vectors, '"') if delimiter == "," else vectors

    text = _column_text(name, values)
    if may_start_with(text, _FORMULA_SIGNS).any():
        is_formula = pc.and_not(pc.match_substring_regex(text, _FORMULA), pc.match_substring_regex(text, _HARMLESS))
        text = pc.if_else(is_formula, _concatenate("'", text), text)

    content = all_bytes(text).tobytes()
    if not any(byte in content for byte in f'"{delimiter}\r\n'.encode()):
        return text
    quoted = _concatenate('"', pc.replace_substring(text, '"', '""'), '"')
    needs_quotes = pc.match_substring_regex(text, f'["{delimiter}\r\n]')
    return pc.if_else(needs_quotes, quoted, text)


def _json_lines(batch: pa.RecordBatch) -> pa.Array:
    """Return an object for each row. Arrow has no JSON writer, and Python's needs an object for every cell."""
    return _json_object({name: _json_values(name, batch[name]) for name in batch.schema.names}, end="\n")


def _json_object(members: dict[str, pa.Array], end: str = "") -> pa.Array:
    parts: list[pa.Array | str] = []
    for key, values in members.items():
        separator = "," if parts else "{"
        parts += [f"{separator}{json.dumps(key, ensure_ascii=False)}:", values]
    return _concatenate(*parts, "}" + end)


def _json_values(name: str, values: pa.Array) -> pa.Array:
    data_type = values.type
    if is_list(data_type):
        text = _concatenate("[", _join_items(values, _json_values(name, values.flatten())), "]")
    elif pa.types.is_struct(data_type):
        fields = zip(data_type, values.flatten(), strict=True)
        text = _json_object({field.name: _json_values(name, array) for field, array in fields})
    elif _is_number(data_type) or pa.types.is_boolean(data_type):
        text = _column_text(name, values)
    else:
        text = _json_strings(_column_text(name, values))

    is_float = pa.types.is_floating(data_type)  # JSON has neither NaN nor infinity.
    has_value = pc.is_finite(values).fill_null(False) if is_float else values.is_valid()
    return pc.if_else(has_value, text, "null") if has_value.false_count else text


def _json_strings(text: pa.Array) -> pa.Array:
    content = all_bytes(text)
    if ((content < ord(" ")) | (content == ord('"')) | (content == ord("\\"))).any():
        for character in ("\\", '"', *map(chr, range(32))):
            text = pc.replace_substring(text, character, json.dumps(character)[1:-1])
    return _concatenate('"', text, '"')

"""Tables to files, in the format that a file's name says."""

import json
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from sparseloom.data import discovery
from sparseloom.data.bad_rows import BadCell
from sparseloom.data.cells.numbers import as_text
from sparseloom.data.formats.arrow_types import is_list
from sparseloom.errors import InputError
from sparseloom.fs import files
from sparseloom.fs.files import Location

FORMATS = ("csv", "tsv", "jsonl", "parquet", "arrow")
_OTHER_SUFFIXES = {"ndjson": "jsonl", "pq": "parquet", "feather": "arrow"}
_COMPRESSED_SUFFIXES = ("gz", "zst", "bz2", "xz", "zip")

# A spreadsheet runs a cell that starts so. A number or a key such as -Ab3 can do nothing, and must stay as it is.
_FORMULA, _HARMLESS = r"^[=+\-@\t\r]", r"^[+-][\w.+-]*$"
_ROWS_AS_TEXT_AT_ONCE = 1 << 14
_DAY_OR_HOUR = re.compile(r"\{(day|hour)(:[^{}]*)?\}")


def format_named_by(path: Location) -> str | None:
    """Return the format that a name ends in, and refuse an unknown one. `out` and `out-1.5` name none."""
    suffix = path.suffix.lower().removeprefix(".")
    if not suffix[:1].isalpha():
        return None
    form = _OTHER_SUFFIXES.get(suffix, suffix)
    if form in _COMPRESSED_SUFFIXES:
        raise InputError(f"{path}: text isn't written compressed. Use .parquet, or compress the file afterwards.")
    if form not in FORMATS:
        known = ", ".join(f".{each}" for each in FORMATS)
        raise InputError(f'{path}: ".{suffix}" is no format that can be written. End --out in one of {known}.')
    return form


def require_outside_checkpoints(path: Location) -> None:
    """Refuse a place among a run's checkpoints, where a write would damage the model that is being read."""
    folder = path.resolve()
    while folder.parent != folder:
        if folder.name == "checkpoints" and discovery.is_run(files.children(folder.parent)):
            raise InputError(f"{path} is among the checkpoints of {folder.parent}. Choose another --out.")
        folder = folder.parent


def require_outside_run_data(path: Location, run: Mapping[str, Any] | None) -> None:
    """Refuse a file that a run was trained or validated on, or joined with. `run` is as a manifest holds it."""
    if run is None or not path.exists():
        return
    stored_paths = [text for texts in run.get("paths", {}).values() for text in texts]
    patterns = [_DAY_OR_HOUR.sub(_as_glob, text) for text in stored_paths]
    joins = run.get("job", {}).get("join", ())
    patterns += [text[: colon.start()] for text in joins for colon in re.finditer(":(?!/)", text)]
    # Listing remote data may need credentials that writing a local file doesn't.
    of_the_same_kind = [pattern for pattern in patterns if ("://" in pattern) != isinstance(path, Path)]
    if any(_still_holds(pattern, path) for pattern in of_the_same_kind):
        raise InputError(f"{path} is data that the run was trained with. Choose another --out.")


def _as_glob(placeholder: re.Match[str]) -> str:
    """Return a * for each level of folders that a day or an hour stands for."""
    return "/".join("*" for _ in placeholder[0].split("/"))


def _still_holds(pattern: str, path: Location) -> bool:
    try:
        return is_among_files(path, [pattern])
    except InputError:  # The data is gone, or this isn't the colon that ends a join's path.
        return False


def is_among_files(path: Location, data: Sequence[str]) -> bool:
    """Return whether an existing file is one of those that some paths, folders or globs mean."""
    return any(_is_same_file(path, file.path) for file in discovery.find(data))


def _is_same_file(one: Location, other: Location) -> bool:
    if isinstance(one, Path) or isinstance(other, Path):
        return isinstance(one, Path) and isinstance(other, Path) and one.samefile(other)
    return replace(one, query="") == replace(other, query="")


def write(file: BinaryIO, form: str, schema: pa.Schema, tables: Iterable[pa.Table], **parquet_options: Any) -> None:
    """Write tables with this schema, one after another. As text, floats get the fewest digits that read back."""
    if form == "parquet":
        _write_with(pq.ParquetWriter(file, schema, **parquet_options), tables)
    elif form == "arrow":
        _write_with(pa.ipc.new_file(file, schema), tables)
    elif form == "jsonl":
        _write_lines(file, _json_lines, tables)
    else:
        to_lines = partial(_delimited_lines, delimiter="\t" if form == "tsv" else ",")
        _write_lines(file, to_lines, [pa.table([[name] for name in schema.names], schema.names)])
        _write_lines(file, to_lines, tables)


def _write_with(writer: Any, tables: Iterable[pa.Table]) -> None:
    with writer:
        for table in tables:
            writer.write_table(table)


def _write_lines(file: BinaryIO, to_lines: Callable[[pa.RecordBatch], pa.Array], tables: Iterable[pa.Table]) -> None:
    for table in tables:
        for batch in table.to_batches(_ROWS_AS_TEXT_AT_ONCE):
            lines = _concatenated(to_lines(batch), "\n")
            file.write(pc.binary_join(pa.ListArray.from_arrays([0, len(lines)], lines), "")[0].as_buffer())


def _concatenated(*parts: pa.Array | str) -> pa.Array:
    return pc.binary_join_element_wise(*parts, "")


def _is_number(kind: pa.DataType) -> bool:
    return bool(pa.types.is_integer(kind) or pa.types.is_floating(kind))


def _text(name: str, values: pa.Array) -> pa.Array:
    """Return cells as they would be written in a text file, with empty text for a null."""
    try:
        return as_text(values).cast(pa.string())
    except (BadCell, pa.ArrowException):
        raise InputError(
            f'The column "{name}" is {values.type}, which this format can\'t hold. Use --out FILE.parquet.'
        ) from None


def _joined(lists: pa.Array, items: pa.Array) -> pa.Array:
    """Return each list as its items' text, joined by commas."""
    offsets = np.append(0, np.cumsum(pc.list_value_length(lists).fill_null(0)))
    return pc.binary_join(pa.LargeListArray.from_arrays(offsets, items), ",")


def _delimited_lines(batch: pa.RecordBatch, delimiter: str) -> pa.Array:
    """Arrow's own writer quotes either all text or none, so ids would come out in quotes."""
    cells = [_delimited_cells(name, batch[name], delimiter) for name in batch.schema.names]
    return pc.binary_join_element_wise(*cells, delimiter)


def _delimited_cells(name: str, values: pa.Array, delimiter: str) -> pa.Array:
    if _is_number(values.type):
        return _text(name, values)
    if is_list(values.type) and _is_number(values.type.value_type):
        vectors = _joined(values, _text(name, values.flatten()))
        return _concatenated('"', vectors, '"') if delimiter == "," else vectors

    text = _text(name, values)
    is_formula = pc.and_not(pc.match_substring_regex(text, _FORMULA), pc.match_substring_regex(text, _HARMLESS))
    text = pc.if_else(is_formula, _concatenated("'", text), text)
    quoted = _concatenated('"', pc.replace_substring(text, '"', '""'), '"')
    return pc.if_else(pc.match_substring_regex(text, f'["{delimiter}\r\n]'), quoted, text)


def _json_lines(batch: pa.RecordBatch) -> pa.Array:
    """Arrow has no JSON writer, and Python's would need an object for every cell."""
    members = [_json_member(name, _json_values(name, batch[name])) for name in batch.schema.names]
    return _json_object(members)


def _json_member(key: str, values: pa.Array) -> pa.Array:
    return _concatenated(json.dumps(key, ensure_ascii=False) + ":", values)


def _json_object(members: list[pa.Array]) -> pa.Array:
    return _concatenated("{", pc.binary_join_element_wise(*members, ","), "}")


def _json_values(name: str, values: pa.Array) -> pa.Array:
    kind = values.type
    is_known = pc.is_finite(values).fill_null(False) if pa.types.is_floating(kind) else values.is_valid()
    if is_list(kind):
        text = _concatenated("[", _joined(values, _json_values(name, values.flatten())), "]")
    elif pa.types.is_struct(kind):
        fields = zip(kind, values.flatten(), strict=True)
        text = _json_object([_json_member(field.name, _json_values(name, array)) for field, array in fields])
    elif _is_number(kind) or pa.types.is_boolean(kind):
        text = _text(name, values)
    else:
        text = _json_strings(_text(name, values))
    return pc.if_else(is_known, text, "null")


def _json_strings(text: pa.Array) -> pa.Array:
    if pc.any(pc.match_substring_regex(text, r'["\\\x00-\x1f]')).as_py():
        for character in ("\\", '"', *map(chr, range(32))):
            text = pc.replace_substring(text, character, json.dumps(character)[1:-1])
    return _concatenated('"', text, '"')

"""Delimited text. Every cell is read as text, so no guess about a column's type can change an id."""

import csv
import io
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path

import pyarrow as pa
import pyarrow.csv

from sparseloom.data import criteo
from sparseloom.data.base import check_names, file_digest
from sparseloom.errors import InputError

LONGEST_RECORD = 2 << 20
UNNAMED = "unnamed column "

_DELIMITERS = "\t,;|"
_COMPRESSION = {b"\x1f\x8b": "gzip", b"\x28\xb5": "zstd"}
_SNIFFED_RECORDS = 32


class TextInput:
    def __init__(self, path: Path, names: Sequence[str] | None, optional: Sequence[str]) -> None:
        """`names` are for a file without a header, which may lack the `optional` ones."""
        self.name, self._path = str(path), path
        with path.open("rb") as file:
            self._compression = _COMPRESSION.get(file.read(2))
        csv.field_size_limit(max(csv.field_size_limit(), LONGEST_RECORD))
        self._quotes_checked = False
        head = self._head()
        self.estimated_rows = None if self._compression else path.stat().st_size * head.count("\n") // (len(head) or 1)
        self._delimiter, records = max(((each, _split(head, each)) for each in _DELIMITERS), key=lambda t: _fit(t[1]))
        if records and len(records[0]) == 1:
            self._delimiter, records = ",", _split(head, ",")
        self._has_header, self.columns = self._find_columns(records, names, optional) if records else (False, [])

    def _open(self) -> pa.NativeFile:
        return pa.input_stream(str(self._path), compression=self._compression)

    def _head(self) -> str:
        """The first whole lines."""
        try:
            with self._open() as stream:
                data: bytes = stream.read(LONGEST_RECORD)
        except OSError as error:
            raise self._cut_off(error) from None
        if data[:2] in (b"\xff\xfe", b"\xfe\xff"):
            raise InputError(f"{self.name} is UTF-16 text. Save it as UTF-8.")
        if b"\0" in data[:4096]:
            raise InputError(f"{self.name} is not CSV, TSV or Parquet.")
        if len(data) == LONGEST_RECORD:
            data = data[: max(data.rfind(b"\n"), data.rfind(b"\r")) + 1]
            if not data:
                raise InputError(f"{self.name} line 1 is longer than {LONGEST_RECORD:,} bytes.")
        return data.decode("utf-8-sig", errors="replace")

    def _find_columns(
        self, records: list[list[str]], names: Sequence[str] | None, optional: Sequence[str]
    ) -> tuple[bool, list[str]]:
        first = [cell.strip() for cell in records[0]]
        if names is None and (known := criteo.column_names(records)):
            return False, known
        if names is None or 2 * len(set(first) & set(names)) > min(len(first), len(names)):
            columns = [cell or f"{UNNAMED}{number}" for number, cell in enumerate(first, 1)]
            check_names(self.name, columns, ", or if the file has no header, name its columns with --columns")
            return True, columns
        for columns in (list(names), [name for name in names if name not in optional]):
            if len(columns) == len(first):
                return False, columns
        raise InputError(f"{self.name} line 1 has {len(first)} cells, but --columns gives {len(names)} names.")

    def batches(self, columns: Sequence[str]) -> Iterator[pa.RecordBatch]:
        if not self.columns:
            return
        read = pa.csv.ReadOptions(column_names=self.columns, block_size=LONGEST_RECORD, use_threads=False)
        parse = pa.csv.ParseOptions(
            delimiter=self._delimiter, newlines_in_values=True, ignore_empty_lines=len(self.columns) > 1
        )
        types = {name: pa.string() if name in columns else pa.binary() for name in self.columns}
        skip = int(self._has_header)
        try:
            with self._open() as stream:
                for batch in pa.csv.open_csv(stream, read, parse, pa.csv.ConvertOptions(column_types=types)):
                    # A stray quote takes in the rows that follow it, and Arrow doesn't object.
                    if not self._quotes_checked and any(map(_has_line_break, batch.columns)):
                        self._find_fault()
                        self._quotes_checked = True
                    if batch.num_rows:
                        yield batch.select(columns).slice(skip)
                        skip = 0
        except pa.ArrowInvalid as error:
            self._find_fault()
            raise InputError(f"{self.name} can't be read: {str(error).splitlines()[0]}") from None
        except OSError as error:
            raise self._cut_off(error) from None

    def _cut_off(self, error: OSError) -> InputError:
        return InputError(f"{self.name} is cut off or damaged ({error}). Fetch or write it again.")

    def pieces(self) -> None:
        return None

    def digest(self) -> str:
        return file_digest(self._path)

    # Arrow doesn't count lines, so once something is wrong the file is read again, slowly, to say where.

    def locate(self, row: int) -> str:
        for line, _ in islice(self._records(), row + self._has_header, None):
            return f"{self.name} line {line}"
        return f"{self.name} row {row + 1}"

    def _find_fault(self) -> None:
        for line, record in self._records():
            where = f"{self.name} line {line}"
            if len(record) != len(self.columns):
                raise InputError(f"{where} has {len(record)} cells, not {len(self.columns)}. Fix or remove the row.")
            try:
                size = len("".join(record).encode())
            except UnicodeEncodeError:
                raise InputError(f"{where} is not UTF-8 text. Save the file as UTF-8.") from None
            if size > LONGEST_RECORD:
                raise InputError(f"{where} is longer than {LONGEST_RECORD:,} bytes. Fix or remove the row.")

    def _records(self) -> Iterator[tuple[int, list[str]]]:
        """Each record with the line on which it starts."""
        ended, spanned = False, []

        def lines(text: io.TextIOWrapper) -> Iterator[str]:
            nonlocal ended
            for each in text:
                spanned.append(each)
                yield each
            ended = True

        with io.TextIOWrapper(self._open(), "utf-8-sig", "surrogateescape", newline="") as text:
            reader, line = csv.reader(lines(text), delimiter=self._delimiter), 1
            with suppress(csv.Error):
                for record in reader:
                    if ended:  # The reader wanted more of this record when the file ran out.
                        break
                    if len(spanned) > 1 and self._are_rows(spanned):
                        raise InputError(
                            f"{self.name} line {line} has a stray quote, which takes in the rows up to line "
                            f"{reader.line_num}. Remove it, or put the cell in quotes and double those inside."
                        )
                    if record or len(self.columns) == 1:
                        yield line, record or [""]
                    line = reader.line_num + 1
                    spanned.clear()
                else:
                    return
            raise InputError(
                f"{self.name} line {line} has a quote that is never closed, or a cell of over {LONGEST_RECORD:,} "
                "bytes. Fix or remove the row."
            )

    def _are_rows(self, lines: list[str]) -> bool:
        """Whether lines that were read as one record are really several: badly quoted, or each as wide as a row."""
        try:
            next(csv.reader(lines, delimiter=self._delimiter, strict=True))
        except csv.Error:
            return True
        widths = {line.count(self._delimiter) + 1 for line in lines}
        return widths == {len(self.columns)} and len(self.columns) > 1 and len(lines) + len(self.columns) > 4


def _has_line_break(cells: pa.Array) -> bool:
    return b"\n" in (cells.buffers()[2] or pa.py_buffer(b"")).to_pybytes()


def _split(head: str, delimiter: str) -> list[list[str]]:
    records: list[list[str]] = []
    with suppress(csv.Error):
        records += islice(
            filter(None, csv.reader(io.StringIO(head, newline=""), delimiter=delimiter)), _SNIFFED_RECORDS
        )
    return records if head.strip() else []


def _fit(records: list[list[str]]) -> tuple[bool, int, int]:
    """How well a delimiter suits a file: it cuts the first line, cuts the others alike, and cuts often."""
    width = len(records[0]) if records else 0
    return width > 1, sum(len(record) == width for record in records), width

"""Which format a file has, told by its content. A new format is one `FormatReader` and its line in `READERS`."""

import re

from sparseloom.data import discovery
from sparseloom.data.formats.arrow import ArrowReader, ParquetReader
from sparseloom.data.formats.base import Reader
from sparseloom.data.formats.blocks import too_long
from sparseloom.data.formats.csv import CsvReader
from sparseloom.data.formats.file_reader import HEAD_BYTES, LONGEST_RECORD, FileReader, LongLine, Version
from sparseloom.data.formats.format_reader import SNIFFED_LINES, FileHead, FormatReader
from sparseloom.data.formats.jsonl import JsonlReader
from sparseloom.data.formats.libsvm import LibffmReader, LibsvmReader
from sparseloom.data.formats.options import Options
from sparseloom.data.formats.tfrecord import TfRecordReader
from sparseloom.data.formats.wabbit import WabbitReader
from sparseloom.errors import InputError
from sparseloom.fs.files import Location

READERS: dict[str, type[FormatReader]] = {
    "tfrecord": TfRecordReader,
    "parquet": ParquetReader,
    "arrow": ArrowReader,
    "jsonl": JsonlReader,
    "libffm": LibffmReader,
    "libsvm": LibsvmReader,
    "libfm": LibsvmReader,
    "xgboost": LibsvmReader,
    "vw": WabbitReader,
    "csv": CsvReader,
    "tsv": CsvReader,
}
"""Each format's reader. The first that recognizes a file reads it, and CSV takes any text, so it stays last.

--format offers the names that `sparseloom.data.options.Format` lists, since the help must not load the readers.
"""

_UNREADABLE_BINARY = {
    (b"PK\x03\x04",): "a zip archive or an Excel workbook. Unpack it, or save the sheet as CSV",
    (b"\xd0\xcf\x11\xe0",): "an Excel workbook. Save the sheet as CSV",
    (b"\xfd7zXZ", b"\x04\x22\x4d\x18", b"7z\xbc\xaf"): "compressed with xz, lz4 or 7z. Unpack it, or use gzip or zstd",
    (b"Obj\x01", b"ORC\x00", b"ORC\n", b"ORC\x11", b"FEA1"): "Avro, ORC or Feather 1. Convert it to Parquet",
}
_UNREADABLE_TEXT = {
    ("```",): "wrapped in a Markdown code fence. Remove the lines of backticks",
    ("version https://git-lfs",): "a Git LFS pointer. Fetch the data with: git lfs pull",
    ("<!DOCTYPE html", "<!doctype html", "<html"): "a web page, as a failed download leaves. Fetch it again",
}
_CONTROL_BYTE = re.compile(rb"[\x00\x03-\x08\x0e-\x19\x1c-\x1f]")
"""Bytes that text doesn't have. Hive separates cells with Ctrl-A, and items with Ctrl-B."""
_PYTHON_DICT = re.compile(r"""\s*\{\s*u?'[^'\n]*'\s*:""")


def open_file(
    path: Location,
    options: Options = Options(),  # noqa: B008
    version: Version | None = None,
    name: str | None = None,
) -> Reader:
    """Open a file in whatever format it has.

    Args:
        path: A file, which may be compressed.
        options: What the user has said of it.
        version: The file as another process has opened it. Any other is then refused.
        name: What messages call it, if not its path.

    Example:
        reader = open_file(Path("clicks.csv.gz"))
        for batch in reader.batches(["label", "user"]): ...
    """
    reader = reader_of(FileReader(path, options, version, name), options)
    reader.constants = discovery.partition_values(str(path.absolute()))
    return reader


def reader_of(file: FileReader, options: Options) -> Reader:
    """Return the reader of the format that an open file has."""
    if file.compression and TfRecordReader.recognizes(FileHead(file.raw_start), options):
        file.compression = None  # The length of its first record may look like anything.

    # A binary format's own mark outranks --format, so that text may be validated on Parquet.
    head = FileHead(file.start())
    reader_type = _binary_format(file.name, head, options)
    if reader_type is None:
        head = _with_text(file, head)
        file.note_encoding()
        reader_type = _text_format(file.name, head, options)

    reader = reader_type(file, options, head)
    if file.compression:
        reader.format += f", {file.compression}"
    return reader


def is_binary(file: FileReader) -> bool:
    """Return whether a file has one of the binary formats. One that isn't text either is refused."""
    head = FileHead(file.start())
    if _binary_format(file.name, head, Options()) is not None:
        return True
    _with_text(file, head)
    return False


def _binary_format(file_name: str, head: FileHead, options: Options) -> type[FormatReader] | None:
    """Return the reader of a binary file, or None if the file may be text."""
    is_declared_binary = options.format is not None and READERS[options.format].is_binary

    # Some marks are plain letters, with which a header may also start. A binary file soon has other bytes.
    if is_declared_binary or _CONTROL_BYTE.search(head.start[:64]):
        for reader_type in READERS.values():
            if reader_type.is_binary and reader_type.recognizes(head, options):
                return reader_type
        for marks, description in _UNREADABLE_BINARY.items():
            if head.start.startswith(marks):
                raise InputError(f"{file_name} is {description}.")

    if head.start[257:263] in (b"ustar\0", b"ustar ") and b"\0" in head.start[:257]:
        raise InputError(f"{file_name} is a tar archive. Unpack it.")
    if is_declared_binary and head.start:
        raise InputError(
            f"{file_name} doesn't start as {options.format} does. Leave --format out, or fetch the file again."
        )
    return None


def _with_text(file: FileReader, head: FileHead) -> FileHead:
    """Return the head with the file's first whole lines, or refuse a file that isn't text."""
    lines = b""
    try:
        for block in file.lines(HEAD_BYTES):
            lines += block
            if _is_enough_to_sniff(lines):
                break
        sample = lines[:4096]
    except LongLine:
        sample = head.start[:4096]

    if 20 * len(_CONTROL_BYTE.findall(sample)) > len(sample):
        raise InputError(
            f"{file.name} is not text, Parquet, Arrow or TFRecord, or its start is damaged. Convert it or leave "
            "it out, or if it is text, name its --encoding."
        )
    if sample and not lines:
        raise too_long(f"{file.name} line 1")
    return FileHead(head.start, lines.decode(errors="surrogateescape"))


def _is_enough_to_sniff(lines: bytes) -> bool:
    num_lines = lines.count(b"\n")
    if num_lines > HEAD_BYTES or len(lines) > LONGEST_RECORD:
        return True
    return num_lines >= SNIFFED_LINES and lines.strip().count(b"\n") >= SNIFFED_LINES


def _text_format(file_name: str, head: FileHead, options: Options) -> type[FormatReader]:
    """Return the reader of a text file."""
    for marks, description in _UNREADABLE_TEXT.items():
        if options.format is None and head.text.startswith(marks):
            raise InputError(f"{file_name} is {description}.")
    if options.format in (None, "jsonl") and _PYTHON_DICT.match(head.text):
        raise InputError(
            f"{file_name} has lines written as Python dicts, with single quotes, which isn't JSON. Convert its "
            'text with: python -c "import ast, json, sys; [print(json.dumps(ast.literal_eval(line))) for line in '
            'sys.stdin if line.strip()]" < OLD > NEW.jsonl'
        )

    if options.format is None:
        text_readers = (reader_type for reader_type in READERS.values() if not reader_type.is_binary)
        return next(reader_type for reader_type in text_readers if reader_type.recognizes(head, options))
    declared = READERS[options.format]
    if declared.is_binary:  # Only an empty file gets this far.
        return CsvReader
    return declared

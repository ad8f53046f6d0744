"""Which format a file has, told by its content. A new format is one `Reader` and its lines here."""

import re
from collections.abc import Callable
from contextlib import suppress

from sparseloom.data import discovery
from sparseloom.data.formats import tfrecord
from sparseloom.data.formats.arrow import ARROW_FILE, ARROW_STREAM, PARQUET, ArrowReader, ParquetReader
from sparseloom.data.formats.base import Reader
from sparseloom.data.formats.blocks import too_long
from sparseloom.data.formats.csv import CsvReader
from sparseloom.data.formats.file_reader import HEAD, LONGEST_RECORD, FileReader, LongLine, Version
from sparseloom.data.formats.jsonl import JsonlReader
from sparseloom.data.formats.libsvm import NUMBER, SEPARATOR, LibffmReader, LibsvmReader, WabbitReader
from sparseloom.data.formats.options import Options
from sparseloom.data.options import Format
from sparseloom.errors import InputError
from sparseloom.fs.files import Location

_BINARY: dict[Format, Callable[[FileReader, Options], Reader]] = {
    "parquet": ParquetReader,
    "arrow": ArrowReader,
    "tfrecord": tfrecord.TfRecordReader,
}
_KEYED_TEXT: dict[Format, Callable[[FileReader, Options], Reader]] = {
    "jsonl": JsonlReader,
    "libffm": LibffmReader,
    "vw": WabbitReader,
}
_OTHER_BINARY = {
    (b"PK\x03\x04",): "a zip archive or an Excel workbook. Unpack it, or save the sheet as CSV",
    (b"\xd0\xcf\x11\xe0",): "an Excel workbook. Save the sheet as CSV",
    (b"\xfd7zXZ", b"\x04\x22\x4d\x18", b"7z\xbc\xaf"): "compressed with xz, lz4 or 7z. Unpack it, or use gzip or zstd",
    (b"Obj\x01", b"ORC\x00", b"ORC\n", b"ORC\x11", b"FEA1"): "Avro, ORC or Feather 1. Convert it to Parquet",
}
_OTHER_TEXT = {
    ("```",): "wrapped in a Markdown code fence. Remove the lines of backticks",
    ("version https://git-lfs",): "a Git LFS pointer. Fetch the data with: git lfs pull",
    ("<!DOCTYPE html", "<!doctype html", "<html"): "a web page, as a failed download leaves. Fetch it again",
}
_CONTROL = re.compile(rb"[\x00\x03-\x08\x0e-\x19\x1c-\x1f]")
"""Bytes that text doesn't have. Hive separates cells with Ctrl-A, and items with Ctrl-B."""

# A bar next to a space is Vowpal Wabbit's.
_GAP = rf"(?!\S*\s+\||\|.*\s){SEPARATOR}+"
_LABELLED = rf"(?:(?:[-+\d][^\s:|;,]*(?:,\d+)*|{NUMBER}:{NUMBER}){_GAP})?(?:qid:[^\s,;|]+{_GAP})?"
_STARTS: dict[Format, str] = {
    "libffm": rf"{_LABELLED}\d+:\d+:{NUMBER}(?:{_GAP}\d+:\d+:|{SEPARATOR}*(?:#|$))",
    "libsvm": rf"{_LABELLED}\d+:{NUMBER}(?:{_GAP}\d+:|{SEPARATOR}*(?:#|$))",
    # Unlike cells joined by bars, it has a space before the first bar, or after every namespace.
    "vw": rf"{NUMBER} +(?:[^\s|]+ +){{0,3}}[^\s|]*\||(?:{NUMBER}|'[^\s|]* *)?(?:\|[^\s|]* [^|]*)+$",
}
_TAGGED = re.compile(r"[^\s|]+\|(?P<namespace>[^\s|:]*)(?::\S+)? (?P<rest>.*)")
_PYTHON_DICT = re.compile(r"""\s*\{\s*u?'[^'\n]*'\s*:""")
_SNIFFED_LINES, _SNIFFED_WIDTH = 32, 400


def open_file(path: Location, options: Options = Options(), version: Version | None = None) -> Reader:  # noqa: B008
    """Open a file in whatever format it has. With the `version` that another process has opened, no other will do."""
    content = FileReader(path, options, version)
    if content.compression and tfrecord.starts(content.raw_start):  # Its first length may look like anything.
        content.compression = None
    opened = _open(content, options)
    opened.format += f", {content.compression}" if content.compression else ""
    opened.constants = discovery.partition_values(str(path.absolute()))
    return opened


def _open(content: FileReader, options: Options) -> Reader:
    """A binary format's own mark outranks --format, so that text may be validated on Parquet."""
    start = content.start()
    if kind := _binary_format(content.name, start, options):
        return _BINARY[kind](content, options)

    head = _head(content, start)
    content.note_encoding()
    for marks, what in _OTHER_TEXT.items():
        if head.startswith(marks) and options.format is None:
            raise InputError(f"{content.name} is {what}.")
    kind = options.format or _text_format(head, options)
    if _PYTHON_DICT.match(head) and options.format in (None, "jsonl"):
        raise InputError(
            f"{content.name} has lines written as Python dicts, with single quotes, which isn't JSON. Convert its "
            'text with: python -c "import ast, json, sys; [print(json.dumps(ast.literal_eval(line))) for line in '
            'sys.stdin if line.strip()]" < OLD > NEW.jsonl'
        )
    reader: Reader
    if kind in ("libsvm", "libfm", "xgboost"):
        reader = LibsvmReader(content, options, head)
    elif kind in _KEYED_TEXT:
        reader = _KEYED_TEXT[kind](content, options)
    else:
        reader = CsvReader(content, options, head)
    reader.legacy_encoding = content.legacy_encoding
    return reader


def _binary_format(name: str, start: bytes, options: Options) -> Format | None:
    """Return the binary format of a file with these first bytes, or None if it may be text."""
    if tfrecord.starts(start):
        return "tfrecord"
    # Some marks are plain letters, with which a header may also start. A binary file soon has other bytes.
    if _CONTROL.search(start[:64]) or options.format in _BINARY:
        if start.startswith(PARQUET):
            return "parquet"
        if start.startswith((ARROW_FILE, ARROW_STREAM)):
            return "arrow"
        for marks, what in _OTHER_BINARY.items():
            if start.startswith(marks):
                raise InputError(f"{name} is {what}.")
    if start[257:263] in (b"ustar\0", b"ustar ") and b"\0" in start[:257]:
        raise InputError(f"{name} is a tar archive. Unpack it.")
    if options.format in _BINARY and start:
        raise InputError(f"{name} doesn't start as {options.format} does. Leave --format out, or fetch the file again.")
    return None


def _head(content: FileReader, start: bytes) -> str:
    """The first whole lines."""
    head = b""
    with suppress(LongLine):
        for block in content.lines(HEAD):
            head += block
            lines = head.count(b"\n")
            if lines > HEAD or len(head) > LONGEST_RECORD:
                break
            if lines >= _SNIFFED_LINES and head.strip().count(b"\n") >= _SNIFFED_LINES:
                break
        start = head
    if 20 * len(_CONTROL.findall(start[:4096])) > len(start[:4096]):
        raise InputError(
            f"{content.name} is not text, Parquet, Arrow or TFRecord, or its start is damaged. Convert it or leave "
            "it out, or if it is text, name its --encoding."
        )
    if start and not head:
        raise too_long(f"{content.name} line 1")
    return head.decode(errors="surrogateescape")


def _text_format(head: str, options: Options) -> Format:
    lines = [line.strip()[:_SNIFFED_WIDTH] for line in head.split("\n", 4 * _SNIFFED_LINES)[:-1]]
    lines = [line for line in lines if line and not line.startswith(("#", "//", "```"))][:_SNIFFED_LINES]
    objects = sum(bool(re.match(r'\{\s*("[^"]*"\s*:|\}|$)', line)) for line in lines)
    if lines and (re.match(r'\{\s*("|$)|\[\s*(\{|$)', lines[0]) or 2 * objects > len(lines)):
        return "jsonl"
    # A line may be a label alone; and any other first line is a header.
    lines = [line for line in lines if not re.fullmatch(NUMBER, line)]
    if not lines or options.names is not None or options.vectors:
        return "csv"
    for kind, pattern in _STARTS.items():
        fitting = [bool(re.match(pattern, line)) or (kind == "vw" and _is_tagged(line, options)) for line in lines]
        if 2 * sum(fitting) > len(lines) and (fitting[0] or re.match(NUMBER, lines[0])):
            return kind
    return "csv"


def _is_tagged(line: str, options: Options) -> bool:
    """Tell whether a line is Vowpal Wabbit's with a tag and no label, such as `req7|user u5 |item i1`.

    With one namespace it might be two cells, so the model must know that namespace.
    """
    tagged = _TAGGED.match(line)
    if tagged is None:
        return False
    return bool(re.search(r" \|\S* +[^\s|]", tagged["rest"])) or (tagged["namespace"] or "features") in options.known

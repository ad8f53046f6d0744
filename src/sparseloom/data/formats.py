"""Which format a file has, told by its content. A new format is one `Input` and its lines here."""

import re
from collections.abc import Callable
from contextlib import suppress

from sparseloom.checkpoint.files import Location
from sparseloom.data import paths, tfrecord
from sparseloom.data.base import Format, Input, Options
from sparseloom.data.columnar import ARROW_FILE, ARROW_STREAM, PARQUET, ArrowInput, ParquetInput
from sparseloom.data.content import HEAD, LONGEST_RECORD, Content, LongLine
from sparseloom.data.json_lines import JsonInput
from sparseloom.data.parsed import too_long
from sparseloom.data.sparse_text import LibffmInput, LibsvmInput, WabbitInput
from sparseloom.data.text import TextInput
from sparseloom.errors import InputError

_BINARY: dict[Format, Callable[[Content, Options], Input]] = {
    "parquet": ParquetInput,
    "arrow": ArrowInput,
    "tfrecord": tfrecord.TfRecordInput,
}
_KEYED_TEXT: dict[Format, Callable[[Content, Options], Input]] = {
    "jsonl": JsonInput,
    "libsvm": LibsvmInput,
    "libfm": LibsvmInput,
    "libffm": LibffmInput,
    "vw": WabbitInput,
}
_OTHERS = {
    (b"PK\x03\x04",): "a zip archive or an Excel workbook. Unpack it, or save the sheet as CSV",
    (b"\xd0\xcf\x11\xe0",): "an Excel workbook. Save the sheet as CSV",
    (b"\xfd7zXZ", b"\x04\x22\x4d\x18", b"7z\xbc\xaf"): "compressed with xz, lz4 or 7z. Unpack it, or use gzip or zstd",
    (b"Obj\x01", b"ORC\x00", b"ORC\n", b"ORC\x11", b"FEA1"): "Avro, ORC or Feather 1. Convert it to Parquet",
    (b"version https://git-lfs",): "a Git LFS pointer. Fetch the data with: git lfs pull",
    (b"<!DOCTYPE html", b"<!doctype html", b"<html"): "a web page, as a failed download leaves. Fetch it again",
}

_NUMBER = r"[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?"
_LABELLED = r"(?:[-+\d][^\s:|;]*\s+)?(?:qid:\S+\s+)?"
_STARTS: dict[Format, str] = {
    "libffm": rf"{_LABELLED}\d+:\d+:{_NUMBER}(?:\s+\d+:\d+:|\s*#|$)",
    "libsvm": rf"{_LABELLED}\d+:{_NUMBER}(?:\s+\d+:|\s*#|$)",
    # Unlike cells joined by bars, it has a space before the first bar, or after every namespace.
    "vw": rf"(?:{_NUMBER} +(?:[^\s|]+ +){{0,3}}[^\s|]*\||(?:{_NUMBER}|'[^\s|]* *)?(?:\|[^\s|]* [^|]*)+$)",
}
_SNIFFED_LINES, _SNIFFED_WIDTH = 32, 400


def open_file(path: Location, options: Options = Options()) -> Input:  # noqa: B008
    content = Content(path)
    if content.compression and tfrecord.starts(content.raw_start):  # Its first length may look like anything.
        content = Content(path, may_be_compressed=False)
    opened = _open(content, options)
    opened.format += f", {content.compression}" if content.compression else ""
    opened.constants = paths.constants(str(path.absolute()))
    return opened


def _open(content: Content, options: Options) -> Input:
    """A binary format's own mark outranks --format, so that text may be validated on Parquet."""
    start, kind = content.start(), options.format
    if tfrecord.starts(start):
        kind = "tfrecord"
    elif start.startswith((PARQUET, ARROW_FILE, ARROW_STREAM)):
        kind = "parquet" if start.startswith(PARQUET) else "arrow"
    elif kind in _BINARY and start:
        raise InputError(f"{content.name} doesn't start as {kind} does. Leave --format out, or fetch the file again.")
    if kind in _BINARY and start:
        return _BINARY[kind](content, options)

    for marks, what in _OTHERS.items():
        if start.startswith(marks):
            raise InputError(f"{content.name} is {what}.")
    if start[257:263] in (b"ustar\0", b"ustar "):
        raise InputError(f"{content.name} is a tar archive. Unpack it.")
    head = _head(content, start)
    kind = kind or _text_format(head, options)
    return _KEYED_TEXT[kind](content, options) if kind in _KEYED_TEXT else TextInput(content, options, head)


def _head(content: Content, start: bytes) -> str:
    """The first whole lines."""
    head = b""
    with suppress(LongLine):
        for block in content.lines(HEAD):
            head += block
            if head.strip().count(b"\n") >= _SNIFFED_LINES or len(head) > LONGEST_RECORD:
                break
        start = head
    if 20 * len(re.findall(rb"[\x00\x02-\x08\x0e-\x1a\x1c-\x1f]", start[:4096])) > len(start[:4096]):
        raise InputError(
            f"{content.name} is not text, Parquet, Arrow or TFRecord, or its start is damaged. Convert it or leave "
            "it out."
        )
    if start and not head:
        raise too_long(f"{content.name} line 1")
    return head.decode()


def _text_format(head: str, options: Options) -> Format:
    lines = [line.strip()[:_SNIFFED_WIDTH] for line in head.split("\n", 4 * _SNIFFED_LINES)[:-1]]
    lines = [line for line in lines if line and not line.startswith(("#", "//", "```"))][:_SNIFFED_LINES]
    objects = sum(bool(re.match(r'\{\s*("[^"]*"\s*:|\}|$)', line)) for line in lines)
    if lines and (re.match(r'\{\s*("|$)|\[\s*(\{|$)', lines[0]) or 2 * objects > len(lines)):
        return "jsonl"
    # A line may be a label alone; and any other first line is a header.
    lines = [line for line in lines if not re.fullmatch(_NUMBER, line)]
    for kind, pattern in _STARTS.items() if lines and options.names is None else ():
        fitting = [bool(re.match(pattern, line)) for line in lines]
        if 2 * sum(fitting) > len(lines) and (fitting[0] or re.match(_NUMBER, lines[0])):
            return kind
    return "csv"

"""JSON Lines: an object a line. Arrays are lists, and the keys of inner objects are columns such as `user.id`."""

import re

import numpy as np

from sparseloom.data.formats.format_reader import FileHead
from sparseloom.data.formats.keyed import KeyedTextReader
from sparseloom.data.formats.options import Options
from sparseloom.data.formats.records import ParsedRecords
from sparseloom.kernels.parse import jsonl

_STARTS_JSON = re.compile(r'\{\s*("|$)|\[\s*(\{|$)')
"""It also matches an array of objects, which is then refused with advice that fits."""
_STARTS_OBJECT = re.compile(r'\{\s*("[^"]*"\s*:|\}|$)')


class JsonlReader(KeyedTextReader):
    format = "JSON Lines"

    @classmethod
    def recognizes(cls, head: FileHead, options: Options) -> bool:
        lines = head.sniffed_lines
        if lines and _STARTS_JSON.match(lines[0]):
            return True
        num_objects = sum(bool(_STARTS_OBJECT.match(line)) for line in lines)
        return 2 * num_objects > len(lines)

    def _parse_lines(self, data: bytes) -> tuple[ParsedRecords, int]:
        text = np.frombuffer(bytearray(data), np.uint8)  # A copy, as strings are unescaped in place.
        parsed = ParsedRecords(text)
        stack = np.empty(jsonl.DEEPEST, np.int64)
        return parsed, jsonl.parse(text, stack, parsed.out)

    def _explain(self, parsed: ParsedRecords, fault: int, detail: int) -> str:
        if fault == jsonl.NOT_JSON:
            return f" is not valid JSON at byte {detail + 1}. Write each object whole on its own line"
        if fault == jsonl.NOT_AN_OBJECT:
            return " is not a JSON object. Write one object a line, with no array around them"
        if fault == jsonl.TOO_DEEP:
            return f" is nested deeper than the limit of {jsonl.DEEPEST}. Fix or remove it"
        return super()._explain(parsed, fault, detail)

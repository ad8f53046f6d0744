"""JSON Lines: an object a line. Arrays are lists, and the keys of inner objects are columns such as `user.id`."""

import numpy as np

from sparseloom.data.formats.records import KeyedTextReader, ParsedRecords
from sparseloom.kernels.parse import jsonl


class JsonlReader(KeyedTextReader):
    format = "JSON Lines"

    def _parse_lines(self, data: bytes) -> tuple[ParsedRecords, int]:
        text = np.frombuffer(bytearray(data), np.uint8)
        grid = ParsedRecords(text)
        lines = jsonl.parse(text, np.empty(jsonl.DEEPEST, np.int64), grid.out)
        return grid, lines

    def _explain(self, found: ParsedRecords, fault: int, detail: int) -> str:
        reasons = {
            jsonl.NOT_JSON: f" is not valid JSON at byte {detail + 1}. Write each object whole on its own line",
            jsonl.NOT_AN_OBJECT: " is not a JSON object. Write one object a line, with no array around them",
            jsonl.TOO_DEEP: f" is nested deeper than the limit of {jsonl.DEEPEST}. Fix or remove it",
        }
        return reasons.get(fault) or super()._explain(found, fault, detail)

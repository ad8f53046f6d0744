"""Criteo's click logs: tabs, no header, a label, 13 counts and 26 hexadecimal tokens."""

import re
from collections.abc import Collection, Sequence

COUNTS = [f"I{number}" for number in range(1, 14)]
TOKENS = [f"C{number}" for number in range(1, 27)]

_FEATURES = r"(-?\d*\t){13}(([0-9a-f]{8})?\t){25}([0-9a-f]{8})?"
_HEADER_CELL = r"\t[A-Z]\w*\t"


def column_names(records: Sequence[Sequence[str]]) -> list[str] | None:
    """Return the columns, if most of a file's first records have this layout, with or without the label."""
    lines = ["\t".join(record) for record in records]
    if re.search(_HEADER_CELL, lines[0]):
        return None
    if _at_least_half_match(rf"[^\t]*\t{_FEATURES}", lines):
        return ["label", *COUNTS, *TOKENS]
    if _at_least_half_match(_FEATURES, lines):
        return [*COUNTS, *TOKENS]
    return None


def _at_least_half_match(pattern: str, lines: Sequence[str]) -> bool:
    return 2 * sum(bool(re.fullmatch(pattern, line)) for line in lines) >= len(lines)


def counts_among(columns: Collection[str]) -> list[str]:
    """Return the columns that are numeric although whole, if these are Criteo's columns in any format."""
    return COUNTS if {*COUNTS, *TOKENS} <= set(columns) else []

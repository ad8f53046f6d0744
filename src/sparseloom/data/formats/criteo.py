"""Criteo's click logs: tabs, no header, a label, 13 counts and 26 hexadecimal tokens."""

import re
from collections.abc import Collection, Sequence

COUNTS = [f"I{n}" for n in range(1, 14)]
TOKENS = [f"C{n}" for n in range(1, 27)]

_FEATURES = r"(-?\d*\t){13}(([0-9a-f]{8})?\t){25}([0-9a-f]{8})?"


def column_names(records: Sequence[Sequence[str]]) -> list[str] | None:
    """The columns, if most of a file's first records have this layout, with or without the label."""
    lines = ["\t".join(record) for record in records]
    if re.search(r"\t[A-Z]\w*\t", lines[0]):  # A header.
        return None
    for pattern, names in ((rf"[^\t]*\t{_FEATURES}", ["label", *COUNTS, *TOKENS]), (_FEATURES, [*COUNTS, *TOKENS])):
        if 2 * sum(bool(re.fullmatch(pattern, line)) for line in lines) >= len(lines):
            return names
    return None


def counts_among(columns: Collection[str]) -> list[str]:
    """The columns that are numeric although whole, if these are Criteo's columns in any format."""
    return COUNTS if {*COUNTS, *TOKENS} <= set(columns) else []

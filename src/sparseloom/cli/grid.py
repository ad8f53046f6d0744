"""Tables in a terminal."""

import unicodedata
from collections.abc import Sequence
from typing import Any

from sparseloom.notices import printable


def print_grid(titles: Sequence[str], lines: Sequence[Sequence[Any]]) -> None:
    """Print lines under their titles, if there are any. The first and last columns are text, and the rest numbers."""
    if not lines:
        return
    cells = [[_cell(value) for value in line] for line in (titles, *lines)]
    first_width, *middle_widths, _ = (max(map(_width, column)) for column in zip(*cells, strict=True))
    print()
    for first, *middle, last in cells:
        aligned = [_padding(cell, width) + cell for cell, width in zip(middle, middle_widths, strict=True)]
        print("  ".join([first + _padding(first, first_width), *aligned, last]).rstrip())


def _cell(value: Any) -> str:
    return f"{value:,}" if isinstance(value, int) else printable(str(value))


def _padding(text: str, width: int) -> str:
    return " " * (width - _width(text))


def _width(text: str) -> int:
    """A Chinese character, for one, takes two places."""
    return len(text) + sum(unicodedata.east_asian_width(character) in "WF" for character in text)

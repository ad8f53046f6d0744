"""A TensorNet table's text blocks, which have a line of tab-separated fields for each row.

Adam and Ftrl            id, (weight, first state, second state) for each of dim, show
AdaGrad                  id, weights, sum of squares, show
AdaGrad, release 0.1.0   id, dim, weights, sum of squares, version, show
AdaGrad, from 0.1.3      id, dim, weights, sum of squares, show, idle days, and any click
"""

from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from sparseloom.arrays import Array
from sparseloom.checkpoint.damage import damaged
from sparseloom.checkpoint.row_files import Rows
from sparseloom.fs.files import Location
from sparseloom.tools.tensornet import layout, text
from sparseloom.tools.tensornet.block import BlockRows, Header, make_rows, sums_of_squares
from sparseloom.tools.tensornet.layout import Block

_CHUNK_BYTES = 8 << 20


class _Lines(NamedTuple):
    """Some whole lines of a block."""

    data: bytes
    columns: list[Array]
    """One for each field. There are none until the block has shown a row."""
    ends_in_tab: bool
    """Whether the block's first row does."""


class TextFormat:
    """The text layout of one table. `filled` has the headers of its blocks that have rows."""

    def __init__(self, kind: str, dim: int, filled: Mapping[Block, Header]) -> None:
        self.kind = kind
        self._dim = dim
        self._filled = filled

    def read(self, block: Block, file: Any) -> BlockRows:
        """Yield the rows of a block that has been read past its header."""
        last_two_bytes = b"\n"
        for lines in self._parse(block.path, file):
            last_two_bytes = (last_two_bytes + lines.data[-4:].replace(b"\r", b""))[-2:]
            if not lines.columns:
                continue
            rows = self._adagrad_rows(block.path, lines) if self.kind == "adagrad" else _adam_or_ftrl_rows(lines)
            if (rows.counts < 0).any() or (sums_of_squares(rows.state, self.kind) < 0).any():
                raise damaged(block.path, "has a negative count or sum of squares")
            yield block, rows
        return last_two_bytes == b"\n\n"

    def _parse(self, path: Location, file: Any) -> Iterator[_Lines]:
        line_number = 3 if file.tell() else 1  # A header takes two lines.
        types: list[type] = []
        ends_in_tab = False
        while data := file.read(_CHUNK_BYTES) + file.readline():
            if not data.endswith(b"\n"):
                raise damaged(path, "is cut off within a row")
            if not types:
                first_row = data.lstrip(b"\r\n").partition(b"\n")[0].rstrip(b"\r")
                if first_row:
                    ends_in_tab = first_row.endswith(b"\t")
                    types = self._field_types(path, len(first_row.split()))
            columns = text.parse(data.replace(b"\r", b""), types, path, line_number) if types else []
            yield _Lines(data, columns, ends_in_tab)
            line_number += data.count(b"\n")

    def _field_types(self, path: Location, num_fields: int) -> list[type]:
        """Return the type of each field, for a block whose first row has `num_fields`. Counts are read as float64."""
        if self.kind != "adagrad":
            return [np.uint64, *[np.float32] * (3 * self._dim), np.float64]
        if not self._dim + 3 <= num_fields <= self._dim + 6:
            raise damaged(
                path, f"begins with a row of {num_fields} fields, which doesn't fit AdaGrad of dim {self._dim}"
            )
        before_counts = min(num_fields - 2, self._dim + 2)
        num_counts = num_fields - 1 - before_counts
        return [np.uint64, *[np.float32] * before_counts, *[np.float64] * num_counts]

    def _adagrad_rows(self, path: Location, lines: _Lines) -> Rows:
        ids, *fields = lines.columns
        if len(fields) > self._dim + 2:
            stated_dims = fields.pop(0)
            if (stated_dims != self._dim).any():
                raise damaged(path, f"has a row whose dim isn't {self._dim}")
        weights = np.stack(fields[: self._dim], axis=1)
        sum_of_squares, *counts = fields[self._dim :]
        if len(counts) == 2 and not lines.ends_in_tab and self._has_versions:
            del counts[0]
        named_counts = dict(zip(("show", "idle_days", "click"), counts, strict=False))
        return make_rows(ids, weights, state=sum_of_squares[:, None], **named_counts)

    @cached_property
    def _has_versions(self) -> bool:
        """Whether rows end in (version, show), as release 0.1.0's do, and not in (show, idle days).

        Only a show has fractions. If none has, a missing header points to the old release.
        """
        for block, header in self._filled.items():
            with layout.unzipped(block.path) as file:
                file.read(header.size)
                for lines in self._parse(block.path, file):
                    if lines.columns and (lines.columns[-1] % 1).any():
                        return True
                    if lines.columns and (lines.columns[-2] % 1).any():
                        return False
        first_header = next(iter(self._filled.values()))
        return first_header.kind is None


def _adam_or_ftrl_rows(lines: _Lines) -> Rows:
    ids, *triples, show = lines.columns
    weights = np.stack(triples[0::3], axis=1)
    state = np.stack(triples[1::3] + triples[2::3], axis=1)
    return make_rows(ids, weights, state, show)

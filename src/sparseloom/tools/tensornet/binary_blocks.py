"""A TensorNet table's binary blocks: the dim in four bytes, and then a record for each row.

Nothing in them names the optimizer or the release, which decide a record's fields. So each possible record is tried
on the first rows, and the one that makes sense of them is taken.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from sparseloom.arrays import Array
from sparseloom.checkpoint.damage import damaged
from sparseloom.errors import CheckpointError
from sparseloom.fs.files import Location
from sparseloom.tools.tensornet import layout
from sparseloom.tools.tensornet.block import BINARY_HEADER_BYTES, BlockRows, make_rows, sums_of_squares
from sparseloom.tools.tensornet.layout import Block
from sparseloom.tools.tensornet.optimizers import NAMES

_CHUNK_BYTES = 8 << 20
_SAMPLE_BYTES = 1 << 20
_BLOCKS_SAMPLED = 16
_MAX_IDLE_DAYS = 1 << 20

_SHOW = ("show", "<f4")
_IDLE_DAYS = ("idle_days", "<i4")
_CLICK = ("click", "<f4")


class BinaryFormat(NamedTuple):
    """An optimizer, and one of the records that its rows have been saved as."""

    kind: str
    dtype: np.dtype[Any]
    """Its fields are named as the arguments of `make_rows`."""

    def read(self, block: Block, file: Any) -> BlockRows:
        """Yield the rows of a block that has been read past its header."""
        rest = b""
        while data := file.read(_CHUNK_BYTES):
            records, rest = self.split(rest + data)
            if not self.is_plausible(records):
                raise damaged(block.path, f"has a row that isn't {NAMES[self.kind]}'s, or isn't finite")
            yield block, make_rows(**{name: records[name] for name in self.dtype.names or ()})
        if rest not in (b"", b"\n"):
            raise damaged(block.path, "is cut off within a row")
        return rest == b"\n"

    def split(self, data: bytes) -> tuple[Array, bytes]:
        """Return the whole records in `data`, and the bytes after them."""
        records = np.frombuffer(data, self.dtype, len(data) // self.dtype.itemsize)
        return records, data[records.nbytes :]

    def is_plausible(self, records: Array) -> bool:
        """Return whether these could be rows.

        Bytes read by the wrong record soon give a NaN, a negative count, or an integer taken for a float.
        """
        counts = [records[name] for name in ("show", "idle_days", "click") if name in (self.dtype.names or ())]
        with np.errstate(invalid="ignore"):
            if not all(np.isfinite(values).all() for values in (records["weights"], records["state"], *counts)):
                return False
            if any((values < 0).any() for values in (sums_of_squares(records["state"], self.kind), *counts)):
                return False
            if "idle_days" in (self.dtype.names or ()) and (records["idle_days"] >= _MAX_IDLE_DAYS).any():
                return False
            is_subnormal = (records["show"] > 0) & (records["show"] < 1e-39)  # As a small integer's bits are.
            return self.kind == "adagrad" or not is_subnormal.any()


def recognise(filled: Sequence[Block], dim: int, given_kind: str | None, path: Location) -> BinaryFormat:
    """Return the format that fits the first rows of some blocks best.

    Args:
        filled: The table's blocks that have rows.
        dim: The table's.
        given_kind: The optimizer, if the user has named it.
        path: The block to name in an error.
    """
    samples = {}
    for block in filled[:_BLOCKS_SAMPLED]:
        with layout.unzipped(block.path) as file:
            samples[block] = file.read(_SAMPLE_BYTES)[BINARY_HEADER_BYTES:]

    scores = {}
    for kind in [given_kind] if given_kind else NAMES:
        for candidate in _formats(kind, dim):
            score = _score(candidate, samples)
            if score is not None:
                scores[candidate] = score
    if not scores:
        expected = f"{NAMES[given_kind]} rows" if given_kind else "rows of any optimizer"
        raise CheckpointError(f"{path} and the blocks beside it aren't {expected}. They are another's, or damaged.")

    best = [candidate for candidate, score in scores.items() if score == max(scores.values())]
    kinds = dict.fromkeys(candidate.kind for candidate in best)
    if len(kinds) > 1:
        raise CheckpointError(
            f"{path} is binary and doesn't name its optimizer, which could be {' or '.join(kinds)}. "
            "Say which with --optimizer."
        )
    return best[0]


def _formats(kind: str, dim: int) -> list[BinaryFormat]:
    """Return the formats in which an optimizer's rows have been saved, the likeliest first."""
    state_size = 1 if kind == "adagrad" else 2 * dim
    common = [("ids", "<u8"), ("weights", "<f4", (dim,)), ("state", "<f4", (state_size,))]
    if kind != "adagrad":
        return [BinaryFormat(kind, np.dtype([*common, _SHOW]))]
    endings = [[_SHOW, _IDLE_DAYS], [_SHOW, _IDLE_DAYS, _CLICK], [_SHOW]]  # The last is release 0.1.1's.
    return [BinaryFormat(kind, np.dtype([*common, *ending])) for ending in endings]


def _score(candidate: BinaryFormat, samples: Mapping[Block, bytes]) -> tuple[bool, int] | None:
    """Return whether all ids belong in their blocks, and how many samples end with a record; or None if implausible."""
    ids_belong = True
    whole_samples = 0
    for block, data in samples.items():
        records, rest = candidate.split(data)
        if not candidate.is_plausible(records):
            return None
        if (layout.block_numbers(records["ids"]) != block.number).any():
            ids_belong = False
        if rest in (b"", b"\n"):
            whole_samples += 1
    return ids_belong, whole_samples

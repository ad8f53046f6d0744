"""The rows of one TensorNet table, in any of the layouts that its releases have written."""

import re
from collections.abc import Iterator
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from sparseloom.arrays import Array
from sparseloom.checkpoint.damage import damaged
from sparseloom.checkpoint.row_files import Rows
from sparseloom.errors import CheckpointError
from sparseloom.fs.files import Location
from sparseloom.kernels.table.gather_update import MINUTES_A_DAY
from sparseloom.kernels.table.hash_index import MINUTES
from sparseloom.tools.tensornet import layout, text
from sparseloom.tools.tensornet.layout import BLOCKS, Block

NAMES = {"adagrad": "AdaGrad", "adam": "Adam", "ftrl": "Ftrl"}

_CHUNK_BYTES = 8 << 20
_SAMPLE_BYTES, _SAMPLES = 1 << 20, 16
_HEADER = re.compile(rb"opt_name:(\w+)\r?\ndim:([0-9]{1,5})\r?\n")
_COUNTS = [("show", "<f4"), ("idle", "<i4"), ("click", "<f4")]


class Start(NamedTuple):
    """What a block says before its rows."""

    binary: bool
    kind: str | None
    dim: int
    size: int  # Bytes.
    empty: bool


class SavedTable:
    def __init__(self, folder: Location, told: str | None) -> None:
        """`told` is the optimizer to assume where the files don't name one."""
        self.folder, self.blocks = folder, layout.blocks(folder)
        self.ranks = self.blocks[-1].rank + 1
        self._starts = {block: _start(block.path) for block in self.blocks}
        # TensorNet's resizing tool labels every empty block as dim 8.
        self._filled = [block for block in self.blocks if not self._starts[block].empty]
        first = self._starts[(self._filled or self.blocks)[0]]
        for block in self._filled:
            if self._starts[block][:3] != first[:3]:
                raise damaged(block.path, f"has another format, optimizer or dim than {self._filled[0].path}")
        self.dim, self.kind = first.dim, first.kind or "adagrad"
        if first.binary:
            self.kind, self._record = self._recognise(told)
        elif not self.dim:
            raise damaged(folder, "has only empty files")

    def read(self) -> Iterator[tuple[Block, Rows]]:
        closed = {}
        for block, start in self._starts.items():
            reader = self._binary_rows if start.binary else self._text_rows
            with layout.unzipped(block.path) as file:
                file.read(start.size)
                for rows in reader(block.path, file):
                    if isinstance(rows, bool):
                        closed[block] = rows
                    else:
                        yield block, rows
        # TensorNet ends each block with a spare newline, and its tools don't.
        if any(closed[block] for block in self._filled):
            for block in (block for block in self.blocks if not closed[block]):
                raise damaged(block.path, "is cut off after a row")

    # Binary

    def _recognise(self, told: str | None) -> tuple[str, np.dtype[Any]]:
        """The optimizer and the record whose fields make sense of the first rows of some blocks."""
        samples = {}
        for block in self._filled[:_SAMPLES]:
            with layout.unzipped(block.path) as file:
                samples[block] = file.read(_SAMPLE_BYTES)[4:]
        fits = []
        for kind, record in ((it, record) for it in ([told] if told else NAMES) for record in self._records(it)):
            found = {
                block: np.frombuffer(data, record, len(data) // record.itemsize) for block, data in samples.items()
            }
            if all(_sound(records, kind) for records in found.values()):
                placed = all(((each["id"] >> 32) % BLOCKS == block.number).all() for block, each in found.items())
                whole = sum(data[found[block].nbytes :] in (b"", b"\n") for block, data in samples.items())
                fits.append(((placed, whole), kind, record))
        best = [(kind, record) for score, kind, record in fits if score == max(each[0] for each in fits)]
        path = (self._filled or self.blocks)[0].path
        if not best:
            expected = f"{NAMES[told]} rows" if told else "rows of any optimizer"
            raise CheckpointError(f"{path} and the blocks beside it aren't {expected}. They are another's, or damaged.")
        if len(kinds := dict.fromkeys(kind for kind, _ in best)) > 1:
            raise CheckpointError(
                f"{path} is binary and doesn't name its optimizer, which could be {' or '.join(kinds)}. "
                "Say which with --optimizer."
            )
        return best[0]

    def _records(self, kind: str) -> list[np.dtype[Any]]:
        state = ("state", "<f4", (1 if kind == "adagrad" else 2 * self.dim,))
        counts = (2, 3, 1) if kind == "adagrad" else (1,)  # Plain, with clicks, and as release 0.1.1 wrote them.
        return [np.dtype([("id", "<u8"), ("weights", "<f4", (self.dim,)), state, *_COUNTS[:n]]) for n in counts]

    def _binary_rows(self, path: Location, file: Any) -> Iterator[Rows | bool]:
        """Last comes whether the block ends in the spare newline."""
        rest = b""
        while data := file.read(_CHUNK_BYTES):
            data = rest + data
            records = np.frombuffer(data, self._record, len(data) // self._record.itemsize)
            rest = data[records.nbytes :]
            if not _sound(records, self.kind):
                raise damaged(path, f"has a row that isn't {NAMES[self.kind]}'s, or isn't finite")
            yield _rows(*(records[name] for name in self._record.names or ()))
        if rest not in (b"", b"\n"):
            raise damaged(path, "is cut off within a row")
        yield bool(rest)

    # Text

    def _text_rows(self, path: Location, file: Any) -> Iterator[Rows | bool]:
        ending = b"\n"
        for data, columns, tabbed in self._columns(path, file):
            ending = (ending + data[-4:].replace(b"\r", b""))[-2:]
            if not columns:
                continue
            ids, *values = columns
            if self.kind != "adagrad":
                weights, *state = (np.stack(values[n:-1:3], axis=1) for n in range(3))
                rows = _rows(ids, weights, np.hstack(state), values[-1])
            else:
                if len(values) > self.dim + 2 and (values.pop(0) != self.dim).any():
                    raise damaged(path, f"has a row whose dim isn't {self.dim}")
                squares, *counts = values[self.dim :]
                if len(counts) == 2 and not tabbed and self._has_versions:
                    del counts[0]
                rows = _rows(ids, np.stack(values[: self.dim], axis=1), squares[:, None], *counts)
            if (rows.counts < 0).any() or (_squares(rows.state, self.kind) < 0).any():
                raise damaged(path, "has a negative count or sum of squares")
            yield rows
        yield ending == b"\n\n"

    def _columns(self, path: Location, file: Any) -> Iterator[tuple[bytes, list[Array], bool]]:
        """Some lines at a time: as they are, parsed, and whether the block's rows end in a tab."""
        line, kinds, tabbed = 3 if file.tell() else 1, list[type](), False
        while data := file.read(_CHUNK_BYTES) + file.readline():
            if not data.endswith(b"\n"):
                raise damaged(path, "is cut off within a row")
            if not kinds and (first := data.lstrip(b"\r\n").partition(b"\n")[0].rstrip(b"\r")):
                tabbed, kinds = first.endswith(b"\t"), self._kinds(path, len(first.split()))
            yield data, text.parse(data.replace(b"\r", b""), kinds, path, line) if kinds else [], tabbed
            line += data.count(b"\n")

    def _kinds(self, path: Location, fields: int) -> list[type]:
        """After the id come: w and G, then show; or from release 0.1.3, dim, w, G, show, idle days and any click."""
        if self.kind != "adagrad":
            return [np.uint64, *[np.float32] * (3 * self.dim), np.float64]
        if not self.dim + 3 <= fields <= self.dim + 6:
            raise damaged(path, f"begins with a row of {fields} fields, which doesn't fit AdaGrad of dim {self.dim}")
        singles = min(fields - 2, self.dim + 2)
        return [np.uint64, *[np.float32] * singles, *[np.float64] * (fields - 1 - singles)]

    @cached_property
    def _has_versions(self) -> bool:
        """Release 0.1.0 ends a row in (version, show), and later ones in (show, idle days). Only show has fractions."""
        for block in self._filled:
            with layout.unzipped(block.path) as file:
                file.read(self._starts[block].size)
                for _, columns, _ in self._columns(block.path, file):
                    for place in (-1, -2) if columns else ():
                        if (columns[place] % 1).any():
                            return place == -1
        return self._starts[self._filled[0]].kind is None


def _start(path: Location) -> Start:
    with layout.unzipped(path) as file:
        data = file.read(64)
        if header := _HEADER.match(data):
            kind, dim = header[1].decode().lower(), int(header[2])
            if kind not in NAMES or not 0 < dim <= 1 << 16:
                raise damaged(path, f"names the optimizer {header[1].decode()} and the dim {dim}")
            return Start(False, kind, dim, header.end(), not data[header.end() :].strip())
        if len(data) >= 4 and 0 < (dim := int.from_bytes(data[:4], "little")) <= 1 << 16:
            return Start(True, None, dim, 4, len(data) <= 5)
        if data == b"\n":
            return Start(False, None, 0, 0, True)
        if re.match(rb"[0-9]+\t", data):  # The oldest have no header.
            fields = (data + file.readline()).partition(b"\n")[0].split()
            spare = len(fields) - int(fields[1]) if fields[1:] and fields[1].isdigit() else 0
            return Start(False, None, max(len(fields) - (spare if 4 <= spare <= 6 else 3), 1), 0, False)
    raise damaged(path, "doesn't begin as a block of rows does" if data else "is empty")


def _squares(state: Array, kind: str) -> Array:
    return state if kind == "adagrad" else state[:, state.shape[1] // 2 :]


def _sound(records: Array, kind: str) -> bool:
    """Bytes read by the wrong record soon give a NaN, a negative count, or an integer taken for a float."""
    names = records.dtype.names or ()
    with np.errstate(invalid="ignore"):
        counts = [records[name] for name in names[3:]]
        return bool(
            all(np.isfinite(records[name]).all() for name in names[1:])
            and all((each >= 0).all() for each in (_squares(records["state"], kind), *counts))
            and ("idle" not in names or (records["idle"] < 1 << 20).all())
            and (kind == "adagrad" or not ((counts[0] > 0) & (counts[0] < 1e-39)).any())
        )


def _rows(ids: Array, weights: Array, state: Array, show: Array, idle: Any = 0, click: Any = 0) -> Rows:
    counts, minutes = np.empty((len(ids), 2)), np.empty(len(ids), np.uint32)
    counts[:, 0], counts[:, 1] = show + 0.0, click + 0.0  # Adding takes the sign off a zero.
    minutes[:] = np.clip(np.float64(MINUTES_A_DAY) * idle, 0, MINUTES)
    return Rows(np.ascontiguousarray(ids), counts, minutes, weights, state)

"""Generated click logs on disk, for the benchmarks that train from files."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from workloads import CARDINALITIES, FIELDS

# About as often as each of the 13 counts and 26 tokens is blank in Criteo's own log, in percent.
_BLANKS = [
    45, 0, 21, 22, 3, 22, 4, 0, 4, 45, 4, 77, 22,
    0, 0, 3, 3, 0, 12, 0, 0, 0, 0, 0, 3, 0, 0, 0, 3, 0, 0, 44, 44, 3, 76, 0, 3, 44, 44,
]  # fmt: skip
_COUNT_MEANS = (0, 1, 2, 1, 7, 3, 1, 2, 3, -1, 0, -1, 1)
_HEX = np.frombuffer(b"".join(b"%02x" % n for n in range(256)), np.uint16)
_CHUNK = 250_000


def _effects(numbers):
    """A fixed, evenly spread number from -1 to 1 for each."""
    mixed = numbers.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    return ((mixed ^ (mixed >> np.uint64(29))) * np.uint64(0xBF58476D1CE4E5B9)).view(np.int64) / 2.0**63


def criteo_like(rows, seed):
    """Chunks of (clicks, 39 Arrow columns). A click's logit adds a term for each cell and two products of pairs."""
    rng = np.random.default_rng(seed)
    laws = [np.cumsum(np.arange(1, size + 1) ** -1.05) for size in CARDINALITIES]
    for first in range(0, rows, _CHUNK):
        count = min(_CHUNK, rows - first)
        cells = [rng.lognormal(mean, 1.7, count).astype(np.int64) for mean in _COUNT_MEANS]
        terms = [0.1 * (-1) ** n * (np.log1p(each) - max(_COUNT_MEANS[n], 0)) for n, each in enumerate(cells)]
        for field, law in enumerate(laws):
            cells.append((np.searchsorted(law, rng.random(count) * law[-1]) + (field << 24)) * 2654435761 % 2**32)
            terms.append(0.35 * _effects(cells[-1]))
        blanks = [rng.random(count) < share / 100 for share in _BLANKS]
        terms = np.where(blanks, 0, terms)
        logits = -1.4 + terms.sum(axis=0) + 5 * (terms[13] * terms[14] + terms[17] * terms[20])
        columns = [pa.array(each, mask=blank) for each, blank in zip(cells, blanks, strict=True)]
        yield rng.random(count) < 1 / (1 + np.exp(-logits)), columns


def _hexadecimal(column):
    digits = _HEX[np.asarray(column.fill_null(0)).astype(">u4").view(np.uint8)].view("S8")
    return pc.if_else(column.is_valid(), pa.array(digits, pa.binary(8)).cast(pa.binary()).cast(pa.string()), None)


def _lines(columns, separator, blanks):
    joined = pc.binary_join_element_wise(*columns, separator, null_handling=blanks)
    return pc.binary_join_element_wise(joined, "", "\n").buffers()[2]


def write_text(stem, rows, seed):
    """STEM.tsv in Criteo's raw layout, and the same rows as STEM.vw, with each count as the bucket of its logarithm."""
    with stem.with_suffix(".tsv").open("wb") as raw, stem.with_suffix(".vw").open("wb") as for_vw:
        for clicks, columns in criteo_like(rows, seed):
            counts, tokens = columns[:13], list(map(_hexadecimal, columns[13:]))
            label = pc.if_else(clicks, "1", "0")
            raw.write(_lines([label, *(each.cast(pa.string()) for each in counts), *tokens], "\t", "replace"))
            buckets = [pc.floor(pc.multiply(pc.log1p(each), 2)).cast(pa.int64()).cast(pa.string()) for each in counts]
            named = [pc.binary_join_element_wise(chr(ord("a") + n), each, "") for n, each in enumerate(buckets)]
            for_vw.write(_lines([pc.if_else(clicks, "1 |", "-1 |"), *named, *tokens], " ", "skip"))


def clicks_of(ids):
    """For rows of [rows, fields] ids."""
    chances = 1 / (1 + np.exp(1.5 - 0.35 * _effects(ids).sum(axis=1)))
    return np.random.default_rng(0).random(len(ids)) < chances


def write_parquet(path, ids):
    """The ids of a workload with a label, as PyArrow writes them by default but for smaller row groups."""
    rows = ids.reshape(-1, FIELDS)
    columns = {"label": clicks_of(rows), **{f"f{f}": rows[:, f] for f in range(FIELDS)}}
    pq.write_table(pa.table(columns), path, row_group_size=1 << 16)
    return path

"""Whether two runs are the same, and if not, where they part."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from sparseloom.fs.files import Uri
from sparseloom.store.table_memory import TableMemory
from sparseloom.tools.ranges import Checkpoint, ranges_for

_EXAMPLES = 3


@dataclass
class TableDifference:
    only_first: int = 0
    only_second: int = 0
    changed: int = 0
    """Rows that both have, with other weights, optimizer state or counts."""
    largest: float = 0.0
    """Of the differences between two weights."""
    ids: list[int] = field(default_factory=list)
    """The lowest of those that differ."""


@dataclass
class Difference:
    identical: bool
    """Whether both have the same rows, bit for bit, and read data alike. Layouts and versions may differ."""
    fingerprints: tuple[str, str]
    settings: dict[str, tuple[Any, Any]]
    versions: dict[str, tuple[Any, Any]]
    encoding: list[str]
    """The parts of two runs' rules for reading data that differ, such as "features" or "joins"."""
    tables: dict[str, TableDifference]
    parted_at: int | None
    """The first logged step whose losses differ."""
    agreed_to: int | None
    """The logged step before that."""


def diff(first: Uri, second: Uri) -> Difference:
    a, b = pair = Checkpoint.open(first), Checkpoint.open(second)
    runs = [each.manifest.run or {} for each in pair]
    fingerprints = a.manifest.fingerprint, b.manifest.fingerprint
    same_rows = fingerprints[0] == fingerprints[1]
    encodings = [run["encoding"] for run in runs] if all(runs) else [{}, {}]
    encoding = [part for part, _ in _differences(*encodings)]
    settings = dict(_differences(_settings(a), _settings(b)))
    versions = dict(_differences(a.manifest.environment, b.manifest.environment))
    logs = [dict(run.get("position", {}).get("losses", ())) for run in runs]
    common = sorted(logs[0].keys() & logs[1].keys())
    parted = next((step for step in common if logs[0][step] != logs[1][step]), None)
    agreed = max((step for step in common if parted is None or step < parted), default=None)
    return Difference(
        identical=same_rows and not encoding,
        fingerprints=fingerprints,
        settings=settings,
        versions=versions,
        encoding=encoding,
        tables={} if same_rows else _tables(a, b),
        parted_at=parted,
        agreed_to=agreed,
    )


def _settings(checkpoint: Checkpoint) -> dict[str, Any]:
    manifest, common = checkpoint.manifest, {"step": checkpoint.manifest.step, "seed": checkpoint.manifest.seed}
    if manifest.run is None:
        return {**common, "tables": {name: table.settings for name, table in manifest.tables.items()}}
    inputs = {key: [each["digest"][:8] for each in manifest.run[key]] for key in ("data", "valid")}
    days = {day["day"]: day["digest"][:8] for day in manifest.run.get("days", ())}
    return {**common, **manifest.run["job"], **inputs, "day": days}


def _differences(a: Any, b: Any, path: str = "") -> Iterator[tuple[str, tuple[Any, Any]]]:
    if isinstance(a, Mapping) and isinstance(b, Mapping):
        for key in {**a, **b}:
            yield from _differences(a.get(key), b.get(key), f"{path}.{key}" if path else key)
    elif a != b:
        yield path, (a, b)


def _tables(a: Checkpoint, b: Checkpoint) -> dict[str, TableDifference]:
    found = {name: TableDifference() for name in {**a.specs, **b.specs}}
    count = ranges_for(a.size + b.size)
    for first, second in zip(a.read_ranges(count), b.read_ranges(count), strict=True):
        for name, difference in found.items():
            _compare(name, first, second, difference)
    return {name: each for name, each in found.items() if each.ids or (name in a.specs) != (name in b.specs)}


def _compare(name: str, first: TableMemory, second: TableMemory, found: TableDifference) -> None:
    mine, theirs = (each.ids(name) if name in each.specs else np.zeros(0, np.uint64) for each in (first, second))
    shared, here, there = np.intersect1d(mine, theirs, assume_unique=True, return_indices=True)
    found.only_first += len(mine) - len(shared)
    found.only_second += len(theirs) - len(shared)
    differing = [np.setxor1d(mine, theirs, assume_unique=True)]
    if len(shared) and first.specs[name].columns != second.specs[name].columns:
        differing.append(shared)
    elif len(shared):
        for a, b in zip(first.chunks(name, here), second.chunks(name, there), strict=True):
            differing.append(a.ids[a.differs(b)])
            found.largest = max(found.largest, float(np.abs(a.weights.astype(np.float64) - b.weights).max()))
    found.changed += sum(map(len, differing[1:]))
    found.ids = sorted([*found.ids, *np.sort(np.concatenate(differing))[:_EXAMPLES].tolist()])[:_EXAMPLES]

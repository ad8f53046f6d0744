"""Whether two runs are the same, and if not, where they part."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from sparseloom.arrays import Ids
from sparseloom.checkpoint.manifest import Manifest
from sparseloom.fs.files import Uri
from sparseloom.store.table_memory import TableMemory
from sparseloom.tools.ranges import Checkpoint, ranges_for

_IDS_LISTED = 3
_DIGEST_CHARACTERS = 8


@dataclass
class TableDifference:
    """How one table differs between two checkpoints. The fields' names are those of `diff --json`."""

    only_first: int = 0
    only_second: int = 0
    changed: int = 0
    """Rows that both have, with other weights, optimizer state or counts."""
    largest: float = 0.0
    """The largest difference between two weights."""
    ids: list[int] = field(default_factory=list)
    """The lowest few ids whose rows differ or are missing from one."""


@dataclass
class Difference:
    """How two checkpoints differ. Each pair has the first's value and then the second's."""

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
    """Compare the best checkpoints of two folders, or those that DIR@SELECTOR names.

    Rows are read only if the fingerprints differ.
    """
    left = Checkpoint.open(first)
    right = Checkpoint.open(second)
    has_same_rows = left.manifest.fingerprint == right.manifest.fingerprint

    encoding = []
    if left.manifest.run and right.manifest.run:
        encoding = [part for part, _ in _differences(left.manifest.run["encoding"], right.manifest.run["encoding"])]
    agreed_to, parted_at = _compare_losses(left.manifest, right.manifest)
    return Difference(
        identical=has_same_rows and not encoding,
        fingerprints=(left.manifest.fingerprint, right.manifest.fingerprint),
        settings=dict(_differences(settings_of(left.manifest), settings_of(right.manifest))),
        versions=dict(_differences(left.manifest.environment, right.manifest.environment)),
        encoding=encoding,
        tables={} if has_same_rows else _compare_tables(left, right),
        parted_at=parted_at,
        agreed_to=agreed_to,
    )


def settings_of(manifest: Manifest) -> dict[str, Any]:
    """Return what decides a checkpoint's bits: a run's settings and data, or a store's tables' settings."""
    settings: dict[str, Any] = {"step": manifest.step, "seed": manifest.seed}
    if manifest.run is None:
        settings["tables"] = {name: table.settings for name, table in manifest.tables.items()}
        return settings

    settings.update(manifest.run["job"])
    for key in ("data", "valid"):
        settings[key] = [file["digest"][:_DIGEST_CHARACTERS] for file in manifest.run[key]]
    settings["day"] = {day["day"]: day["digest"][:_DIGEST_CHARACTERS] for day in manifest.run.get("days", ())}
    return settings


def _differences(left: Any, right: Any, path: str = "") -> Iterator[tuple[str, tuple[Any, Any]]]:
    """Yield the dotted path and both values of each place where two nested mappings differ."""
    if isinstance(left, Mapping) and isinstance(right, Mapping):
        for key in {**left, **right}:
            yield from _differences(left.get(key), right.get(key), f"{path}.{key}" if path else key)
    elif left != right:
        yield path, (left, right)


def _compare_losses(left: Manifest, right: Manifest) -> tuple[int | None, int | None]:
    """Return the step up to which the losses that both logged agree, and the first at which they don't."""
    left_losses = _logged_losses(left)
    right_losses = _logged_losses(right)
    agreed_to = None
    for step in sorted(left_losses.keys() & right_losses.keys()):
        if left_losses[step] != right_losses[step]:
            return agreed_to, step
        agreed_to = step
    return agreed_to, None


def _logged_losses(manifest: Manifest) -> dict[int, float]:
    run = manifest.run or {}
    return dict(run.get("position", {}).get("losses", ()))


def _compare_tables(left: Checkpoint, right: Checkpoint) -> dict[str, TableDifference]:
    """Return the tables that have differing rows, or are in only one of the checkpoints."""
    differences = {name: TableDifference() for name in {**left.specs, **right.specs}}
    count = ranges_for(left.size + right.size)
    for left_range, right_range in zip(left.read_ranges(count), right.read_ranges(count), strict=True):
        for name, difference in differences.items():
            _add_range(difference, name, left_range, right_range)

    in_only_one = left.specs.keys() ^ right.specs.keys()
    return {name: difference for name, difference in differences.items() if difference.ids or name in in_only_one}


def _add_range(difference: TableDifference, name: str, left: TableMemory, right: TableMemory) -> None:
    """Add to `difference` how one hash range of a table differs."""
    left_ids = _ids(left, name)
    right_ids = _ids(right, name)
    shared, left_indices, right_indices = np.intersect1d(left_ids, right_ids, assume_unique=True, return_indices=True)
    difference.only_first += len(left_ids) - len(shared)
    difference.only_second += len(right_ids) - len(shared)

    changed_ids = []
    if len(shared) and left.specs[name].columns != right.specs[name].columns:
        changed_ids.append(shared)
    elif len(shared):
        pairs = zip(left.chunks(name, left_indices), right.chunks(name, right_indices), strict=True)
        for left_rows, right_rows in pairs:
            changed_ids.append(left_rows.ids[left_rows.differs(right_rows)])
            gaps = np.abs(left_rows.weights.astype(np.float64) - right_rows.weights)
            difference.largest = max(difference.largest, float(gaps.max()))
    difference.changed += sum(map(len, changed_ids))

    unshared = np.setxor1d(left_ids, right_ids, assume_unique=True)
    lowest = np.sort(np.concatenate([unshared, *changed_ids]))[:_IDS_LISTED]
    difference.ids = sorted(difference.ids + lowest.tolist())[:_IDS_LISTED]


def _ids(memory: TableMemory, name: str) -> Ids:
    return memory.ids(name) if name in memory.specs else np.zeros(0, np.uint64)

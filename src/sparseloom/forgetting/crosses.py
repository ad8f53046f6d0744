"""Which rows of a cross are some people's.

A row of `user*item` has only a hash of the two ids. So each person is paired with every id that any kept checkpoint
has for `item`, and those pairs are looked for among the rows.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence

import numpy as np

from sparseloom import notices
from sparseloom.arrays import Ids, Ints
from sparseloom.checkpoint.manifest import ChainLink
from sparseloom.errors import InputError
from sparseloom.forgetting.people import People, Targets
from sparseloom.forgetting.places import Cross
from sparseloom.forgetting.rows import stored_ids
from sparseloom.kernels import parallel
from sparseloom.kernels.features.cross_search import Combinations, RowSet, fill_filter, find_combinations

MOST_COMBINATIONS = 10**11
"""For one person in one cross. That is an hour or so for one core."""

_WORTH_A_NOTE = 10**9
_ROWS_AT_ONCE = 1 << 24
_COMBINATIONS_PER_TASK = 1 << 26
_LARGEST_COUNTER = 1 << 24
_NO_IDS = np.zeros(0, np.uint64)


def rows_of(people: People, crosses: Collection[Cross], kept: Sequence[ChainLink]) -> dict[str, Targets]:
    """Return, by table, the ids of the people's rows in these crosses."""
    partners = _partner_ids(crosses, kept)
    parts = {cross: _parts_of(cross, people, partners) for cross in crosses}

    num_combinations = sum(math.prod(map(len, of_cross)) for of_cross in parts.values())
    if num_combinations > _WORTH_A_NOTE:
        notices.note(f"Looking for {num_combinations:,} possible rows in the crosses, which takes a while.")

    found = defaultdict(list)
    for table, ids in _in_batches(kept, {cross.table for cross in crosses}):
        rows = _row_set(ids)
        for cross in crosses:
            if cross.table == table:
                choices = _search(parts[cross], cross.part, rows)
                owners = people.targets(cross.rules).owners[choices[choices >= 0]]
                found[table].append(Targets(rows.ids[choices >= 0], owners))
    return {table: Targets.union(targets) for table, targets in found.items()}


def _partner_ids(crosses: Collection[Cross], kept: Sequence[ChainLink]) -> dict[str, Ids]:
    """Return the ids of each table that the people's are crossed with."""
    tables = {table for cross in crosses for part, table in enumerate(cross.part_tables) if part != cross.part}
    stored = {table: [_NO_IDS] for table in sorted(tables)}
    for table, ids in stored_ids(kept, tables):
        stored[table].append(ids)
    partners = {table: np.unique(np.concatenate(ids)) for table, ids in stored.items()}

    for table, ids in partners.items():
        if not any(_may_lack_ids(link, table) for link in kept):
            continue
        largest = int(ids.max(initial=0))
        if len(ids) and largest < _LARGEST_COUNTER:  # Ids that count up can be tried without having been seen.
            partners[table] = np.arange(2 * largest + 256, dtype=np.uint64)
        else:
            notices.warn(
                f'Table "{table}" is frozen or has --max-rows, so it may lack ids that are in its crosses. A row of a '
                "cross with such an id can't be traced to anyone, and stays until it is evicted."
            )
    return partners


def _may_lack_ids(link: ChainLink, table: str) -> bool:
    """Otherwise an id outlasts all its crosses' rows, as it is shown whenever they are."""
    entry = link.manifest.tables.get(table)
    return entry is not None and bool(entry.settings.get("max_rows") or entry.settings.get("frozen"))


def _parts_of(cross: Cross, people: People, partners: dict[str, Ids]) -> list[Ids]:
    """Return the ids to try for each part of a cross, or refuse a search that would never end."""
    parts = [partners[table] for part, table in enumerate(cross.part_tables) if part != cross.part]
    per_person = math.prod(map(len, parts))
    if per_person > MOST_COMBINATIONS:
        raise InputError(
            f'One id has {per_person:.0e} possible rows in the cross "{cross.table}", and the limit for searching is '
            f"{MOST_COMBINATIONS:.0e}. Nothing was erased. Train on without that cross until no kept checkpoint has "
            "it, and then run this again."
        )
    parts.insert(cross.part, people.targets(cross.rules).ids)
    return parts


def _in_batches(kept: Sequence[ChainLink], tables: Collection[str]) -> Iterator[tuple[str, Ids]]:
    """Yield the tables' ids, as many at a time as there is room for. Each batch costs a whole search."""
    batches: defaultdict[str, list[Ids]] = defaultdict(list)
    for table, ids in stored_ids(kept, tables):
        batches[table].append(ids)
        if sum(map(len, batches[table])) >= _ROWS_AT_ONCE:
            yield table, np.concatenate(batches.pop(table))
    for table, batch in batches.items():
        yield table, np.concatenate(batch)


def _row_set(ids: Ids) -> RowSet:
    ids = np.unique(ids)
    rows = RowSet(ids, bits=np.zeros(1 << (len(ids) // 2).bit_length(), np.uint64))
    fill_filter(rows)
    return rows


def _search(parts: list[Ids], own_part: int, rows: RowSet) -> Ints:
    """Return for each row the index of its id in `parts[own_part]`, or -1 if it is no combination of the parts."""
    choices = np.full(len(rows.ids), -1)
    num_combinations = math.prod(map(len, parts))
    if not num_combinations:
        return choices

    # Tasks take slices of the longest part that isn't reported, so that a choice means the same in all of them.
    split = max((part for part in range(len(parts)) if part != own_part), key=lambda part: len(parts[part]))
    num_tasks = min(num_combinations // _COMBINATIONS_PER_TASK + 1, len(parts[split]))

    def search_slice(ids: Ids) -> None:
        sliced = [*parts[:split], ids, *parts[split + 1 :]]
        combinations = Combinations(np.concatenate(sliced), np.cumsum([0, *map(len, sliced)]), own_part)
        find_combinations(combinations, rows, np.zeros(len(parts), np.int64), np.zeros(len(parts), np.uint64), choices)

    parallel.parallel_map(search_slice, np.array_split(parts[split], num_tasks))
    return choices

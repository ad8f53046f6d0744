"""Which id, if any, only fills a column's lists up to a length."""

import numpy as np
import pyarrow.compute as pc

from sparseloom.arrays import Array, Ints
from sparseloom.data.cells.arrow_text import matches
from sparseloom.data.cells.numbers import to_numbers
from sparseloom.data.profiling.sample import Lists, commonest, count_distinct

_USUAL_PADDING = r"(?i)^((0|-1)(\.0+)?|[<\[]?pad[>\]]?)$"
_FEWEST_LONG_RUNS = 5


def find_padding(lists: Lists) -> str | None:
    """Return the id that stands in runs at one end of the lists, and hardly anywhere else.

    That is "0" for [4, 8, 0, 0] and [5, 0, 0, 0]. It is None for the sorted [0, 0, 3] and [0, 2, 2], in which 0 repeats
    no more than the other ids do.
    """
    if not len(lists.items) or lists.distinct_lengths[-1] < 3:
        return None
    has_one_length = len(lists.distinct_lengths) == 1
    usual_pads = commonest(lists.items.filter(matches(lists.items, _USUAL_PADDING)), 2)
    candidates = usual_pads.copy()
    if has_one_length:
        candidates += commonest(lists.items, 1)

    for candidate in candidates:
        is_candidate = np.asarray(pc.equal(lists.items, candidate))
        if count_distinct(lists.items.filter(~is_candidate)) < 2:
            continue
        is_usual = candidate in usual_pads
        if _pads_one_end(lists, is_candidate, is_usual, at_end=True):
            return candidate
        # Sorted lists begin with their zeros too, so padding in front needs the evidence of one length.
        if has_one_length and _pads_one_end(lists, is_candidate, is_usual, at_end=False):
            return candidate
    return None


def _pads_one_end(lists: Lists, is_candidate: Array, is_usual: bool, at_end: bool) -> bool:
    runs = _runs_at_edge(lists, is_candidate, at_end)[lists.lengths > 0]
    long_runs = int(np.count_nonzero(runs > 1))
    elsewhere = int(is_candidate.sum() - runs.sum())
    if 20 * long_runs >= len(runs):
        stays_at_edge = 10 * elsewhere <= runs.sum()
    else:
        stays_at_edge = long_runs >= _FEWEST_LONG_RUNS and not elsewhere
    if not stays_at_edge:
        return False
    if not is_usual and np.ptp(runs) == 0:  # Slots that always hold this id.
        return False

    # Sorting puts a real id at the edge too, and the most popular one has the longest runs.
    margin = 2 if is_usual and not _are_sorted(lists) else 20
    repeats_previous = _repeats_previous(lists)
    return _repeats_per_run(repeats_previous[is_candidate]) > margin * _repeats_per_run(repeats_previous[~is_candidate])


def _runs_at_edge(lists: Lists, is_candidate: Array, at_end: bool) -> Ints:
    """Return how many candidates each list ends with, or begins with."""
    list_indices = lists.list_indices
    distance_from_edge = lists.positions
    if at_end:
        distance_from_edge = lists.lengths[list_indices] - 1 - distance_from_edge
    runs = lists.lengths.copy()
    np.minimum.at(runs, list_indices[~is_candidate], distance_from_edge[~is_candidate])
    return runs


def _repeats_previous(lists: Lists) -> Array:
    """Mark the items that are the same as the one before them in their list."""
    codes = lists.codes
    return np.asarray((codes == np.roll(codes, 1)) & (lists.positions > 0))


def _repeats_per_run(repeats_previous: Array) -> float:
    return int(np.count_nonzero(repeats_previous)) / int(np.count_nonzero(~repeats_previous))


def _are_sorted(lists: Lists) -> bool:
    """Return whether the items are numbers that rise in every list, or fall in every one."""
    steps = np.diff(to_numbers(lists.items).values)[lists.positions[1:] > 0]
    return bool(np.mean(steps >= 0) > 0.99 or np.mean(steps <= 0) > 0.99)

"""Labels that nothing can be learned from, or whose task is unclear."""

import numpy as np

from sparseloom import notices
from sparseloom.arrays import Array, Floats
from sparseloom.data.label import Label
from sparseloom.data.profiling.column_names import plain_name
from sparseloom.data.profiling.column_stats import ColumnStats
from sparseloom.errors import InputError

_CLICK_NAMES = ("click", "clicked", "is_click", "clk")
_MAX_FAULT_CODES = 3
_ENOUGH_IN_A_SAMPLE = 20


def check_label(label: Label, stats: ColumnStats, where: str, is_daily: bool = False) -> None:
    """Refuse a label with one value, or one of zeros and ones with many faults among them.

    Args:
        label: A label whose task no flag has named.
        stats: What the label's column holds.
        where: Which examples were counted, such as "all 600 rows of a.csv".
        is_daily: Whether those are a daily run's first day, which could be skipped.
    """
    _check_several_values(label, stats, where, is_daily)
    if label.positive is not None or label.task != "regression" or not stats.has_both_classes:
        return

    is_mostly_binary = 2 * stats.strays < stats["number"]
    if _are_counts(stats):
        if is_mostly_binary:
            notices.note(
                f'The label "{label.name}" is read as counts from 0 to {stats.highest:g}, so the task is regression. '
                "To predict whether it is above 0, store it as 0 and 1."
            )
    elif _are_strays_faults(label, stats, is_mostly_binary):
        raise InputError(
            f'The label "{label.name}" is binary in {"most" if is_mostly_binary else "some"} rows, but '
            f"{stats.strays:,} of {stats['number']:,} have other numbers. If those are faults, fix them, or pass "
            "--task binary with --on-bad-rows skip. To predict the number, pass --task regression. For more than "
            "two classes, train on a label of 0 and 1 for each."
        )


def _check_several_values(label: Label, stats: ColumnStats, where: str, is_daily: bool) -> None:
    if label.positive is None:
        if stats.lowest != stats.highest:
            return
        value = f"{stats.lowest:g}"
        lacks_positives = stats.lowest in (0, -1)
    else:
        missing = {"", *label.rules.missing_numbers} - {label.negative}
        words = [word for word in stats.words if word not in missing]
        if len(words) != 1:
            return
        value = f'"{words[0]}"'
        lacks_positives = words[0] != label.positive

    if lacks_positives:
        advice = "Training needs positives as well as negatives: add rows of items that were clicked or bought."
    else:
        advice = "Training needs negatives as well as positives: add rows of items that were shown and not chosen."
    if is_daily:
        advice += " To begin with a later day, name this one in --skip-days."
    raise InputError(
        f'The label "{label.name}" has only one value, {value}, in {where}, so there is nothing to tell apart. '
        f"{advice} To train on one value all the same, pass --task {label.task}."
    )


def _are_counts(stats: ColumnStats) -> bool:
    """Return whether a label runs on from 0 and 1 to 2, 3 and beyond, as counts do.

    Counts thin out smoothly. Faults are a cliff after 1 and then flat, or have a peak of their own, such as 999.
    """
    if stats["negative"] or stats["fraction"]:
        return False
    twos, threes, fours = (stats.other_values.get(value, 0) for value in (2, 3, 4))
    if not (twos and threes) or max(stats.other_values.values()) > 2 * twos:
        return False
    has_cliff = 3 * twos < stats["one"]
    keeps_falling = threes <= 0.75 * twos and fours <= 0.6 * twos
    return keeps_falling or not has_cliff


def _are_strays_faults(label: Label, stats: ColumnStats, is_mostly_binary: bool) -> bool:
    """Return whether the numbers beside 0 and 1 are faults, such as -999 for "unknown", and no amounts or ratings."""
    is_a_scale = 2 in stats.other_values and 3 in stats.other_values
    if plain_name(label.name) in _CLICK_NAMES and (is_mostly_binary or not is_a_scale):
        return True

    codes = sorted(stats.other_values, key=stats.other_values.__getitem__)[-_MAX_FAULT_CODES:]
    are_few_codes = not is_a_scale and sum(stats.other_values[code] for code in codes) >= 0.95 * stats["other"]
    if is_mostly_binary:
        # An amount that is mostly 0 is now and then 1 by chance.
        return are_few_codes or 10 * stats["one"] >= stats.strays
    far_from_binary = sum(stats.other_values[code] for code in codes if code < 0 or code >= 9)
    return are_few_codes and far_from_binary >= 0.9 * stats["other"]


def check_weighted_label(label: Label, values: Floats, weights: Array, weight_name: str, is_whole: bool) -> None:
    """Refuse weights that leave a label one value, as a revenue does that is 0 on every negative.

    `values` and `weights` are those of a sample, or if it `is_whole` of all examples. Blank values are NaN.
    """
    values_that_count = np.unique(values[(weights > 0) & ~np.isnan(values)])
    if len(values_that_count) != 1:
        return
    weightless = int(np.count_nonzero(~np.isnan(values) & (values != values_that_count[0])))
    if weightless >= (1 if is_whole else _ENOUGH_IN_A_SAMPLE):
        raise InputError(
            f'The weight "{weight_name}" is 0 wherever the label "{label.name}" isn\'t {values_that_count[0]:g}, so '
            "there is nothing to tell apart. Give the other rows a weight above 0, or leave out --weight."
        )

"""Fitting what vectors and positions store, from a sample."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from sparseloom.data.bad_rows import column_errors, without_bad_cells
from sparseloom.data.cells.ids import to_id
from sparseloom.data.features.feature import Feature
from sparseloom.data.features.positions import Positions
from sparseloom.data.features.vectors import VectorScaling
from sparseloom.data.options import DecimalSeparator
from sparseloom.data.profiling.profiler import SAMPLE_ROWS, Profiler

_VECTORS_SAMPLED = 4096


def fit_transforms(
    features: Sequence[Feature], profiler: Profiler, decimal_separator: DecimalSeparator | None, seed: int
) -> tuple[Feature, ...]:
    """Return the features with each vector's scaling, and with the positions that have a bias."""
    fitted = []
    for feature in features:
        if feature.role == "vector":
            fitted.append(_with_scaling(feature, profiler, decimal_separator, seed))
        elif feature.role == "position":
            fitted.append(_with_positions(feature, profiler, seed))
        else:
            fitted.append(feature)
    return tuple(fitted)


def _with_scaling(
    feature: Feature, profiler: Profiler, decimal_separator: DecimalSeparator | None, seed: int
) -> Feature:
    read = partial(feature.numbers, decimal_separator=decimal_separator)
    parts = []
    for chunk in profiler.sample([feature.column], _VECTORS_SAMPLED, seed):
        with column_errors("column", feature.column, chunk, profiler.locate) as cells:
            parts.append(without_bad_cells(read, cells))
    return feature.model_copy(update={"scaling": VectorScaling.of(np.concatenate(parts))})


def _with_positions(feature: Feature, profiler: Profiler, seed: int) -> Feature:
    parts = []
    for chunk in profiler.sample([feature.column], SAMPLE_ROWS, seed):
        with column_errors("column", feature.column, chunk, profiler.locate) as cells:
            parts.append(without_bad_cells(partial(to_id, rules=feature.rules), cells).ids)
    return feature.model_copy(update={"positions": Positions.of(np.concatenate(parts))})

"""A column's statistics don't depend on how its cells are stored."""

import numpy as np
import pyarrow as pa
import pytest

from sparseloom.data.cells.rules import CellRules
from sparseloom.data.profiling.column_stats import ColumnStats

COLUMNS = {
    "small": pa.array([3, 1, 2], pa.uint8()),
    "negative": pa.array([5, 0, -999, -(2**40)]),
    "huge": pa.array([7, 2**63, 2**64 - 1], pa.uint64()),
    "blank": pa.array([None, 4]),
    "a slice": pa.array([-1, 8, 9, -2])[1:3],
    "empty": pa.array([], pa.int32()),
}


@pytest.mark.parametrize("name", COLUMNS)
@pytest.mark.parametrize("read_as", ["undecided", "numbers", "label"])
@pytest.mark.parametrize("missing", [("",), ("", "-999")])
def test_stored_integers_count_as_their_text_does(name, read_as, missing):
    cells = COLUMNS[name]
    stored, written = (ColumnStats(read_as, rules=CellRules(missing_numbers=missing)) for _ in range(2))
    for first_example in (100, 10):
        examples = np.arange(len(cells)) + first_example
        stored.add(cells, examples)
        written.add(cells.cast(pa.string()), examples)
    assert stored == written
    assert stored["number"] + stored["missing"] == 2 * len(cells)

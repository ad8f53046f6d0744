"""`predict --unknown`."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparseloom.data.cells.arrow_text import as_lists
from sparseloom.data.examples import Examples
from sparseloom.runtime.objectives import Outputs
from sparseloom.runtime.unknown_ids import UnknownIdFinder
from sparseloom.store.store import backend_of
from sparseloom.training.scoring import AddedColumns, Scorer


class UnknownColumn(AddedColumns):
    """Names each example's columns that have an id without a row, as "item|tags". It is empty if there are none."""

    def fields(self) -> list[pa.Field]:
        return [pa.field("unknown", pa.string())]

    def compute(self, scorer: Scorer, examples: Examples, outputs: Outputs) -> list[pa.Array]:
        finder = UnknownIdFinder(scorer.schema, scorer.runtime.config.inputs)
        _, tally = finder.pull(backend_of(scorer.store), scorer.predictor.plan(examples), by_example=True)
        _, columns = np.nonzero(tally.has_unknown.T)
        names = pa.array(finder.columns, pa.string()).take(columns)
        return [pc.binary_join(as_lists(tally.has_unknown.sum(axis=0), names), "|")]

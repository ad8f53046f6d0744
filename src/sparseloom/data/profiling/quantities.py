"""Whether a column's whole numbers or dates are ids or quantities, by its name and by how its values are spread.

Ids that are read as quantities lose all that tells one from its neighbour, while a quantity that is also read as ids
only costs a little. So a column is a quantity alone only if nothing speaks against it, and in doubt it is both.
"""

from functools import cached_property, partial
from typing import Literal, NamedTuple

import numpy as np

from sparseloom.arrays import Array
from sparseloom.data.bad_rows import without_bad_cells
from sparseloom.data.cells.numbers import to_numbers
from sparseloom.data.cells.rules import CellRules
from sparseloom.data.profiling.column_stats import ColumnStats
from sparseloom.data.profiling.quantity_names import named_as
from sparseloom.data.profiling.sample import ColumnSample, count_distinct, share, without_words

_FEW_VALUES = 31
"""So few, such as the days of a month, lose nothing as ids."""
_LONG_NUMBER = 1e8
_LARGEST_EXACT_FLOAT64 = 2.0**53
_FEWEST_CELLS_FOR_A_SHAPE = 500
_FEWEST_PAIRS = 50
_FEWEST_IN_A_CATALOGUE = 100
_LIKENESS_BEYOND_CHANCE = 0.3
"""A correlation of three standard errors, in the smallest catalogue."""
_RARE_REPEATS = 3
_CELLS_MATCHED = 64
_ISO_DATE = r"^\d{4}-[01]\d-[0-3]\d($|[T ]\d\d:)"
_SHAPE_QUANTILES = np.array([0.005, *np.linspace(0.05, 0.95, 10), 0.995])


class Reading(NamedTuple):
    """How whole numbers or dates are to be read, with the reason as `peek` gives it."""

    kind: Literal["ids", "quantity", "both"]
    reason: str


DATES = Reading("both", "many dates")


def read_whole_numbers(name: str, sample: ColumnSample, stats: ColumnStats, examples: int) -> Reading | None:
    """Return the reading of a column of whole numbers, or None if that is not what it mostly holds.

    Args:
        name: The column's name.
        sample: Some of its cells.
        stats: The counts of all its cells.
        examples: How many examples the data has.
    """
    if stats["fraction"] or stats["number"] <= stats["text"]:
        return None
    named = named_as(name)
    if named == "id":
        return Reading("ids", "an id's name")
    if not stats.lowest < stats.highest:
        return Reading("ids", "only one number")
    if stats["unclear"] or stats["rounded"]:  # These cells can't be read in both ways.
        is_quantity = named == "quantity" and not (stats["text"] or stats["huge"])
        return Reading("quantity", "a quantity's name") if is_quantity else None

    # A sample of a column that is nearly blank may hold no number.
    values = _numbers_in(sample, stats.rules)
    is_whole = sum(map(len, sample.parts)) == examples
    numbers = _WholeNumbers(values if len(values) else np.array([stats.lowest, stats.highest]), examples, is_whole)
    is_padded = sample.has_text and share(sample.cells, r"^0\d") > 0 and not numbers.are_clock_times
    judge = _by_a_quantitys_name if named == "quantity" else _by_values
    reading = judge(numbers, is_padded)
    if reading.kind == "quantity" and (stats["text"] or stats["huge"]):
        return Reading("both", f"{reading.reason}, but other cells too")
    return reading


def read_dates(sample: ColumnSample, rules: CellRules) -> Reading | None:
    """Return the reading of a column of many dates, stored or in ISO 8601, or None if it is no such column.

    A date of birth or of release is a quantity, and yet one day may be unlike its neighbours.
    """
    if not share(sample.cells[:_CELLS_MATCHED], _ISO_DATE):
        return None
    cells = without_words(sample.cells, (*rules.missing_numbers, "nat"))
    has_many_dates = share(cells, _ISO_DATE) >= 0.99 and count_distinct(cells) > _FEW_VALUES
    return DATES if has_many_dates else None


def _numbers_in(sample: ColumnSample, rules: CellRules) -> Array:
    read = partial(to_numbers, rules=rules)
    values = np.concatenate([without_bad_cells(read, part).values for part in sample.parts], dtype=np.float64)
    return np.asarray(values[np.isfinite(values)])


def _by_a_quantitys_name(numbers: "_WholeNumbers", is_padded: bool) -> Reading:
    if numbers.usual_size > _LARGEST_EXACT_FLOAT64:
        return Reading("ids", "as long as hashes")
    if is_padded or numbers.usual_size >= _LONG_NUMBER:
        return Reading("both", "a quantity's name, but written like codes")
    if numbers.are_like_a_catalogue and not numbers.are_clock_times:
        return Reading("both", "a quantity's name, but spread like ids")
    return Reading("quantity", "a quantity's name")


def _by_values(numbers: "_WholeNumbers", is_padded: bool) -> Reading:
    if not numbers.are_many:
        return Reading("ids", "few values")
    if is_padded:
        return Reading("ids", "leading zeros")
    if numbers.usual_size >= _LONG_NUMBER:
        return Reading("ids", "as long as hashes")
    if numbers.are_clock_times:
        return Reading("both", "like clock times")
    if numbers.are_like_a_catalogue:
        return Reading("ids", "popular values scattered among rare ones")

    if numbers.are_smooth or numbers.hardly_recur:
        if numbers.form_a_bell:
            return Reading("quantity", "one peak, and thin tails")
        if numbers.are_signed:
            return Reading("quantity", "on both sides of zero")
    return Reading("both", "could be ids or a quantity")


class _WholeNumbers:
    """A sample of a column's numbers, and what their frequencies show.

    Neighbouring values of a quantity are about equally common, so two cells are no likelier to be equal than to be
    one step apart. An id's popularity says nothing of the next one's, so ids are equal far more often.
    """

    def __init__(self, values: Array, examples: int, is_whole: bool) -> None:
        self._values = np.sort(values)
        self._examples = examples
        self._distinct, self._counts = np.unique(values, return_counts=True)
        # A column that is nearly always 0 shows few values, but if most of those came once, the data has many more.
        seen_once = int(np.count_nonzero(self._counts == 1))
        has_unseen = not is_whole and 2 * seen_once > len(self._distinct)
        self.are_many = len(self._distinct) > _FEW_VALUES or has_unseen
        self.usual_size = float(np.median(np.abs(self._distinct)))

    @cached_property
    def _step(self) -> float:
        """The least distance between values, which is 100 for amounts in round hundreds."""
        return float(np.diff(self._distinct).min(initial=np.inf))

    @cached_property
    def _pairs(self) -> tuple[int, int]:
        """How many ordered pairs of cells are equal, and how many rise by a step."""
        counts = self._counts.copy()
        commonest = counts.argmax()
        if self._distinct[commonest] in (0, -1):  # These stand for "none", among ids and quantities alike.
            counts[commonest] = 0
        are_neighbours = np.diff(self._distinct) == self._step
        equal = counts @ (counts - 1)
        adjacent = (counts[:-1] * counts[1:])[are_neighbours].sum()
        return int(equal), int(adjacent)

    @property
    def are_smooth(self) -> bool:
        """Whether values recur, and each about as often as its neighbours."""
        equal, adjacent = self._pairs
        return _FEWEST_PAIRS <= equal <= 1.25 * adjacent

    @property
    def are_spiky(self) -> bool:
        """Whether some values are much commoner than their neighbours."""
        equal, adjacent = self._pairs
        return equal >= max(2 * adjacent, _FEWEST_PAIRS) and not self.hardly_recur

    @property
    def hardly_recur(self) -> bool:
        """Whether an example shares its value with so few others, in all the data, that ids would teach nothing."""
        equal, _ = self._pairs
        cells = len(self._values)
        return (equal + 2) / cells**2 * self._examples < _RARE_REPEATS

    @property
    def are_clock_times(self) -> bool:
        """Whether they are hours and minutes, such as 1530."""
        hours, minutes = np.divmod(self._distinct, 100)
        are_valid = (self._distinct >= 0) & (self._distinct <= 2400) & (minutes < 60)
        return bool(self.are_many and are_valid.all() and len(np.unique(hours)) > 3)

    @property
    def _fill_their_range_evenly(self) -> bool:
        """Whether the distinct values are uniform, by the Kolmogorov-Smirnov distance."""
        positions = (self._distinct - self._distinct[0]) / np.ptp(self._distinct)
        distance = np.abs(positions - np.linspace(0, 1, len(positions))).max()
        return bool(distance < 0.05 + 1 / np.sqrt(len(positions)))

    @property
    def are_like_a_catalogue(self) -> bool:
        """Whether they were dealt out without regard to popularity. People favour round amounts, and prices in 9."""
        last_digits = self._values[self._values != 0] % 10
        favour_round_ones = np.isin(last_digits, (0, 5, 9)).mean() > 0.5
        is_large = len(self._distinct) >= _FEWEST_IN_A_CATALOGUE
        is_scattered = is_large and self.are_spiky and self._fill_their_range_evenly
        return is_scattered and not favour_round_ones and not self._neighbours_are_alike

    @property
    def _neighbours_are_alike(self) -> bool:
        """Whether common values lie near common ones, as they do between the spikes at 52 and 104 weeks."""
        deviations = np.log(self._counts) - np.log(self._counts).mean()
        return bool(deviations[:-1] @ deviations[1:] > _LIKENESS_BEYOND_CHANCE * (deviations @ deviations))

    @property
    def are_signed(self) -> bool:
        """Whether they crowd around zero from both sides. Signed hashes don't crowd, and -1 alone is a code."""
        negative_share = np.mean(self._distinct < 0)
        if not 0.1 <= negative_share <= 0.9 or len(self._values) < _FEWEST_CELLS_FOR_A_SHAPE:
            return False
        densities = self._densities()
        return bool(max(densities[0], densities[-1]) < densities.max() / 3)

    @property
    def form_a_bell(self) -> bool:
        """Whether their density rises to one peak and falls again. That of ids is flat, lumpy, or only falls."""
        if len(self._values) < _FEWEST_CELLS_FOR_A_SHAPE:
            return False
        densities = self._densities()
        peak = densities.max()
        from_left = np.maximum.accumulate(densities)
        from_right = np.maximum.accumulate(densities[::-1])[::-1]
        has_a_valley = (1.5 * densities < np.minimum(from_left, from_right)).any()
        return bool(densities[0] < peak / 2.5 and densities[-1] < peak / 3 and not has_a_valley)

    def _densities(self) -> Array:
        """Return the density between each two `_SHAPE_QUANTILES`. Equal values are spread out over their step."""
        first_of_equals = np.repeat(np.cumsum(self._counts) - self._counts, self._counts)
        place_among_equals = (np.arange(len(self._values)) - first_of_equals) / np.repeat(self._counts, self._counts)
        spread_out = self._values + self._step * place_among_equals
        return np.asarray(np.diff(_SHAPE_QUANTILES) / np.diff(np.quantile(spread_out, _SHAPE_QUANTILES)))

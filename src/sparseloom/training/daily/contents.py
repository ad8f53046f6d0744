"""What a day's examples hold, added up as they are scored."""

from collections.abc import Iterable, Iterator

import numpy as np

from sparseloom.arrays import Ids
from sparseloom.data.examples import Examples
from sparseloom.data.schema import Schema

_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
"""Any odd number with well-spread bits will do."""


class DayContents:
    """Which columns were blank, how many examples had each label, and a digest that ignores the examples' order."""

    def __init__(self, schema: Schema) -> None:
        self._features = schema.features
        self._blank_fields = set(range(len(schema.features)))
        self._digest = 0
        self.labelled = np.zeros(len(schema.labels), np.int64)
        """For each label, the examples in which it isn't blank."""

    def watch(self, chunks: Iterable[Examples]) -> Iterator[Examples]:
        """Yield the chunks, and add each one."""
        for examples in chunks:
            self.add(examples)
            yield examples

    def add(self, examples: Examples) -> None:
        self.labelled += np.count_nonzero(~np.isnan(examples.labels), axis=0)
        self._blank_fields = {field for field in self._blank_fields if self._is_blank(examples, field)}
        self._digest = (self._digest + int(_hash_examples(examples).sum())) % 2**64

    @property
    def blank_columns(self) -> list[str]:
        return [self._features[field].name for field in sorted(self._blank_fields)]

    @property
    def digest(self) -> str:
        """The same for the same examples, in any files, format and order."""
        return f"{self._digest:016x}"

    def _is_blank(self, examples: Examples, field: int) -> bool:
        starts = examples.offsets[field : -1 : examples.fields]
        ends = examples.offsets[field + 1 :: examples.fields]
        feature = self._features[field]
        if feature.role == "numeric" and not feature.is_list:  # A missing number is the id 0.
            return not examples.ids[starts].any()
        return bool((starts == ends).all())


def _hash_examples(examples: Examples) -> Ids:
    """Return a hash of each example's ids in their places, their weights, its labels and its weight."""
    example_offsets = examples.offsets[:: examples.fields].astype(np.int64)
    places = np.arange(len(examples.ids)) - np.repeat(example_offsets[:-1], np.diff(example_offsets))
    occurrences = examples.ids * _MULTIPLIER + places.view(np.uint64)
    if examples.id_weights is not None:
        occurrences ^= examples.id_weights.view(np.uint32).astype(np.uint64) << np.uint64(32)

    running_sums = np.zeros(len(occurrences) + 1, np.uint64)
    np.cumsum(_mix(occurrences), out=running_sums[1:])
    of_ids = np.diff(running_sums[example_offsets])

    bag_lengths = np.diff(examples.offsets).reshape(len(examples), examples.fields)
    others = np.hstack([bag_lengths, examples.labels.view(np.uint32), examples.weights.view(np.uint32)[:, None]])
    factors = _mix(np.arange(1, others.shape[1] + 1, dtype=np.uint64)) | np.uint64(1)
    return _mix(of_ids + others @ factors)


def _mix(values: Ids) -> Ids:
    """Scramble the bits in place, so that sums of different values differ."""
    values ^= values >> np.uint64(32)
    values *= _MULTIPLIER
    values ^= values >> np.uint64(29)
    return values

"""`eval --importance`: how far the loss rises when a column is shuffled among the examples.

The examples are a seeded sample from all over the data, in a random order. So neither the data's own order nor the
layout shows in the result, and memory is bounded.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from sparseloom.arrays import Array
from sparseloom.data import sampler, spread
from sparseloom.data.examples import Examples, concatenate
from sparseloom.data.features.crosses import append_crosses
from sparseloom.data.selection import AllExamples, Share
from sparseloom.inference.explaining.columns import fields_by_column, with_fields_of
from sparseloom.repro import seeds
from sparseloom.runtime.tasks import Task
from sparseloom.training.scoring import Scorer

_MOST_EXAMPLES = 1 << 20
_MOST_IDS = 1 << 24
_PROBED_EXAMPLES = 256
_PROBED_BLOCKS = 8
_IDS_PER_BATCH = 1 << 20
_IDS_PER_ROUND = 500_000_000
_FEWEST_EXAMPLES_PER_ROUND = 256
_FEWEST_COLUMNS_PER_ROUND = 12
_MOST_SHUFFLES = 8
_IDS_WORTH_ANOTHER_SHUFFLE = 20_000_000
"""A small job shuffles each column several times, for as long as it scores no more ids than this."""


class Importance(NamedTuple):
    """Each column's rise in loss, the largest first."""

    rises: dict[str, float]
    standard_errors: dict[str, float]
    examples: int
    """How many the sample has."""


def importance(scorer: Scorer, selection: AllExamples) -> Importance:
    """Shuffle each column in turn, with all the features that follow from it.

    With many columns that goes in rounds. The first has all columns and few examples. Each later one has further
    examples for the quarter whose figures are least sure, as a column that hardly moves any score needs no more.
    """
    scorer.load_weights()
    sample = _sample(selection, scorer.job.seed)
    fields = fields_by_column(selection.schema)
    rises = {column: _MeanRise(scorer.runtime.objective.tasks) for column in fields}
    ids_per_example = _ids_per_example(sample) + len(selection.schema.crosses)
    batch_size = min(max(_IDS_PER_BATCH // ids_per_example, 1), scorer.batch_size)
    num_shuffles = _IDS_WORTH_ANOTHER_SHUFFLE // (len(fields) * len(sample) * ids_per_example)
    shuffler = _Shuffler(scorer, sample, min(max(num_shuffles, 1), _MOST_SHUFFLES))

    columns = list(fields)
    done = 0
    while done < len(sample):
        affordable = max(_IDS_PER_ROUND // (len(columns) * ids_per_example), _FEWEST_EXAMPLES_PER_ROUND)
        stop = min(done + affordable, len(sample))
        for start in range(done, stop, batch_size):
            batch = shuffler.batch(start, min(start + batch_size, stop))
            for column in columns:
                rises[column].add(shuffler.rises(batch, fields[column]), batch.examples)
        done = stop
        columns.sort(key=lambda column: -rises[column].standard_error())
        columns = columns[: max(len(columns) // 4, _FEWEST_COLUMNS_PER_ROUND)]

    ranked = sorted(rises, key=lambda column: -rises[column].mean())
    return Importance(
        rises={column: rises[column].mean() for column in ranked},
        standard_errors={column: rises[column].standard_error() for column in ranked},
        examples=len(sample),
    )


class _Batch(NamedTuple):
    examples: Examples
    donors: list[Examples]
    """For each shuffle, the examples whose cells these get."""
    losses: Array  # [examples, labels], unshuffled


class _Shuffler:
    """Scores a sample's examples with the cells of others. The sample has no crosses, as those are made anew."""

    def __init__(self, scorer: Scorer, sample: Examples, num_shuffles: int) -> None:
        self._scorer = scorer
        self._sample = sample
        self._crosses = scorer.schema.crosses
        self._shuffles = [
            seeds.shuffled(np.arange(len(sample)), seeds.stream(scorer.job.seed, "importance", "donors", number))
            for number in range(num_shuffles)
        ]

    def batch(self, start: int, stop: int) -> _Batch:
        examples = self._sample.part(start, stop)
        donors = [self._sample.take(shuffle[start:stop]) for shuffle in self._shuffles]
        return _Batch(examples, donors, self._losses(examples))

    def rises(self, batch: _Batch, fields: Sequence[int]) -> Array:
        """Return each example's mean rise in loss with these fields shuffled, as [examples, labels]."""
        rises = [self._losses(with_fields_of(donors, fields, batch.examples)) - batch.losses for donors in batch.donors]
        return np.asarray(np.mean(rises, axis=0))

    def _losses(self, examples: Examples) -> Array:
        if self._crosses:
            examples = append_crosses(examples, self._crosses)
        outputs = self._scorer.outputs(examples, with_losses=True)
        if outputs.own_losses is not None:
            return outputs.own_losses[:, :, 0].astype(np.float64)
        by_label = zip(self._scorer.runtime.objective.tasks, outputs.raw.T, examples.labels.T, strict=True)
        return np.stack([task.losses(raw.astype(np.float64), labels) for task, raw, labels in by_label], axis=1)


class _MeanRise:
    """One column's rise in the model's loss: each label's weighted mean, times that label's weight."""

    def __init__(self, tasks: Sequence[Task]) -> None:
        self._label_weights = np.array([task.weight for task in tasks])
        # An example's terms are its weighted rise for each label, and then its weight for each.
        self._sums = np.zeros(2 * len(tasks))
        self._products = np.zeros((2 * len(tasks), 2 * len(tasks)))

    def add(self, rises: Array, examples: Examples) -> None:
        is_known = ~np.isnan(examples.labels)
        weights = is_known * examples.weights[:, None].astype(np.float64)
        terms = np.vstack([(weights * np.where(is_known, rises, 0)).T, weights.T])
        self._sums += terms.sum(axis=1)
        self._products += np.einsum("in,jn->ij", terms, terms)  # Not BLAS, whose sums depend on its threads.

    def mean(self) -> float:
        weighted_rises, _ = np.split(self._sums, 2)
        return float((self._label_weights * weighted_rises * self._inverse_weights()).sum())

    def standard_error(self) -> float:
        """Return that of the `mean`, by the delta method."""
        weighted_rises, _ = np.split(self._sums, 2)
        inverse = self._inverse_weights()
        slopes = np.append(self._label_weights * inverse, -self._label_weights * weighted_rises * inverse**2)
        return float(np.sqrt(max((np.outer(slopes, slopes) * self._products).sum(), 0)))

    def _inverse_weights(self) -> Array:
        """A label that no example has counts for nothing."""
        _, weights = np.split(self._sums, 2)
        return np.asarray(np.divide(1, weights, out=np.zeros_like(weights), where=weights > 0))


def _sample(selection: AllExamples, seed: int) -> Examples:
    """Return as many examples as memory allows, in a random order and without their crosses."""
    schema = selection.schema
    uncrossed = AllExamples(selection.dataset, schema.model_copy(update={"features": tuple(schema.column_features)}))
    size = len(selection.dataset)

    def read(count: int, num_blocks: int) -> Examples:
        numbers = sampler.stratified_sample(size, min(count, size), seed, "importance", num_blocks)
        shares = [Share(0, share) for share in selection.dataset.split(numbers)]
        return concatenate(list(spread.stream(_read_share, uncrossed, shares)))

    affordable = _MOST_IDS // _ids_per_example(read(_PROBED_EXAMPLES, _PROBED_BLOCKS))
    sample = read(min(max(affordable, _PROBED_EXAMPLES), _MOST_EXAMPLES), sampler.BLOCKS_SAMPLED)
    return sample.take(seeds.shuffled(np.arange(len(sample)), seeds.stream(seed, "importance", "order")))


@spread.task
def _read_share(selection: AllExamples, share: Share) -> Iterator[Examples]:
    return selection.read(share)


def _ids_per_example(examples: Examples) -> int:
    """Return about how much room an example takes, in ids. A blank or an empty bag takes that of one."""
    return examples.fields + len(examples.bag_ids) // len(examples)

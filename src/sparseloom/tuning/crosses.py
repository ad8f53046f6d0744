"""Which crosses are worth a trial: those that gain most on the held-out examples, each beside the ones before it.

An additive model is fitted to a sample. The pair that gains most on its residuals is added to it, that pair with each
other column joins the candidates, and so on until no gain is beyond chance.

Time and memory are bounded. The sample has fewer examples if there are more columns, and candidates are weeded out by
successive halving: all are tried on a few examples, and only the best on more.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from sparseloom.arrays import Floats, Ids, Indices, Ints
from sparseloom.data import spread
from sparseloom.data.features.crosses import cross_name
from sparseloom.data.sampler import stratified_sample
from sparseloom.data.selection import AllExamples, Share
from sparseloom.repro import seeds
from sparseloom.training.plan import EpochPlan
from sparseloom.training.trials import Cross
from sparseloom.tuning.additive_model import AdditiveModel, CodedExamples, numbered

_SAMPLE_IDS = 1 << 24
_MOST_SAMPLED = 1 << 19
_FEWEST_SAMPLED = 1 << 12
_MOST_COLUMNS = 1024
"""Of more, only those that say most on their own are crossed."""
_PASSES_OVER_COLUMNS = 3
_VISITS_PER_ROUND = 1 << 27  # Of one candidate to one example.
_FEWEST_SCREENED = 1 << 9
_KEPT_PER_ROUND = 1 / 16
_SHORTLIST = 48
_CHANCE = 0.05
"""How likely it may be that any useless cross is proposed."""
_BLANK = np.uint64(0x9E3779B97F4A7C15)
"""Stands for a blank. An id that happens to be the same costs nothing but a little precision."""


class Sample(NamedTuple):
    """Some of a dataset's examples."""

    examples: AllExamples
    numbers: Ints


class Question(NamedTuple):
    """All that the choice goes by."""

    fitted: Sample
    held_out: Sample
    fields: dict[str, int]
    """The columns that may be crossed, each with its place among the one-hot fields."""
    labels: list[int]
    """The places of the labels that count."""
    most_crosses: int
    seed: int


def proposed_for(plan: EpochPlan, most_crosses: int) -> list[Cross]:
    """Return the crosses of a run's ids, buckets and derived columns that gain more than chance would, best first."""
    job = plan.start.job
    schema = plan.start.encoding
    one_hot = [feature for feature in schema.features if not feature.weighted]
    fields = {feature.name: field for field, feature in enumerate(one_hot) if feature.may_be_crossed}
    labels = [index for index, label in enumerate(schema.labels) if job.labels[label.name].weight]
    if len(fields) < 2 or not labels:
        return []

    dataset = plan.segment.dataset
    sampler = plan.segment.sampler
    assert dataset is not None
    assert sampler is not None
    size = min(max(_SAMPLE_IDS // len(fields), _FEWEST_SAMPLED), _MOST_SAMPLED)
    examples = AllExamples(dataset, schema)
    fitted = Sample(examples, np.setdiff1d(_some_of(len(dataset), size, job.seed), sampler.held_out_rows))
    if isinstance(plan.validation, AllExamples):
        held_out = Sample(plan.validation, _some_of(len(plan.validation.dataset), size, job.seed))
    else:
        held_out = Sample(examples, sampler.held_out_rows[_some_of(sampler.held_out, size, job.seed)])
    if not len(fitted.numbers):
        return []
    proposed = spread.run(_propose, Question(fitted, held_out, fields, labels, most_crosses, job.seed))
    names = {feature.name for feature in schema.features}
    return [cross for cross in proposed if cross_name(cross.columns) not in names]


def _some_of(count: int, most: int, seed: int) -> Ints:
    return stratified_sample(count, min(count, most), seed, "crosses")


@spread.task
def _propose(question: Question) -> list[Cross]:
    labels = question.fitted.examples.schema.labels
    fitted, held_out = _coded_samples(question)
    model = AdditiveModel(fitted, held_out, {index: labels[index] for index in question.labels})
    names = list(question.fields)
    return [
        Cross(columns=tuple(names[column] for column in columns), gain=gain / len(held_out.weights))
        for columns, gain in choose(model, question.most_crosses)
    ]


def choose(model: AdditiveModel, most_crosses: int) -> list[tuple[list[int], float]]:
    """Fit a new model's columns and then its best crosses, and return each cross's columns and gain."""
    columns = _fit_columns(model)
    if len(columns) < 2:
        return []
    pairs = model.padded(columns[np.column_stack(np.triu_indices(len(columns), 1))])
    num_tried = len(pairs)
    candidates = _shortlist(model, pairs)

    chosen: list[tuple[list[int], float]] = []
    while len(candidates) and len(chosen) < most_crosses:
        gains = model.gains(candidates)
        if gains.max() < math.log(num_tried / _CHANCE):
            break
        best = candidates[gains.argmax()]
        candidates = np.delete(candidates, gains.argmax(), axis=0)
        cross = [int(column) for column in best if column < model.num_columns]
        chosen.append((cross, model.add(best)))

        if len(cross) == 2:
            triples = _extensions(cross, columns, [earlier for earlier, _ in chosen])
            num_tried += len(triples)
            candidates = _shortlist(model, np.unique(np.concatenate([candidates, triples]), axis=0))
    return chosen


def _fit_columns(model: AdditiveModel) -> Ints:
    """Add the columns themselves to the model, and return those to cross, ascending."""
    columns = np.flatnonzero(model.sizes > 1)
    if not len(columns):
        return columns
    terms = model.padded(columns[:, None])
    strongest_first = np.argsort(-model.gains(terms), kind="stable")[:_MOST_COLUMNS]
    for _ in range(_PASSES_OVER_COLUMNS):
        for term in terms[strongest_first]:
            model.add(term)
    return np.sort(columns[strongest_first])


def _extensions(pair: list[int], columns: Ints, chosen: Sequence[list[int]]) -> Ints:
    """Return the pair with each other column, as [triples, 3], but for those that have been chosen."""
    triples = [sorted([*pair, column]) for column in columns.tolist() if column not in pair]
    return np.array([triple for triple in triples if triple not in chosen], np.int64).reshape(-1, 3)


def _shortlist(model: AdditiveModel, candidates: Ints) -> Ints:
    """Return the most promising few candidates."""
    while len(candidates) > _SHORTLIST:
        num_examples = max(_VISITS_PER_ROUND // len(candidates), _FEWEST_SCREENED)
        gains = model.gains(candidates, num_examples)
        is_last_round = num_examples >= model.num_examples
        num_kept = _SHORTLIST if is_last_round else max(int(_KEPT_PER_ROUND * len(candidates)), _SHORTLIST)
        candidates = candidates[np.argsort(-gains, kind="stable")[:num_kept]]
    return candidates


# Reading the samples.


class _Columns(NamedTuple):
    ids: Ids  # [columns, examples]
    labels: Floats
    weights: Floats


class _Reading(NamedTuple):
    examples: AllExamples
    fields: list[int]


def _coded_samples(question: Question) -> tuple[CodedExamples, CodedExamples]:
    fitted = _read(question.fitted, question)
    held_out = _read(question.held_out, question)
    fitted_order = _random_order(fitted, question.seed, "fitted")
    held_out_order = _random_order(held_out, question.seed, "held out")

    num_columns = len(question.fields)
    fitted_codes = np.zeros((num_columns + 1, len(fitted_order)), np.uint32)
    held_out_codes = np.zeros((num_columns + 1, len(held_out_order)), np.uint32)
    for column in range(num_columns):
        codes = numbered(np.concatenate([part.ids[column] for part in (*fitted, *held_out)]))
        fitted_codes[column] = codes[fitted_order]
        held_out_codes[column] = codes[len(fitted_order) + held_out_order]
    return _with_targets(fitted_codes, fitted, fitted_order), _with_targets(held_out_codes, held_out, held_out_order)


def _random_order(parts: Sequence[_Columns], seed: int, purpose: str) -> Ints:
    num_examples = sum(len(part.weights) for part in parts)
    return seeds.shuffled(np.arange(num_examples), seeds.stream(seed, "crosses", purpose))


def _with_targets(codes: Indices, parts: Sequence[_Columns], order: Ints) -> CodedExamples:
    labels = np.concatenate([part.labels for part in parts])
    weights = np.concatenate([part.weights for part in parts])
    return CodedExamples(codes, labels[order], weights[order])


def _read(sample: Sample, question: Question) -> list[_Columns]:
    dataset = sample.examples.dataset
    reading = _Reading(sample.examples, list(question.fields.values()))
    return [part for share in dataset.map(_read_share, reading, dataset.split(sample.numbers)) for part in share]


@spread.task
def _read_share(reading: _Reading, numbers: Ints) -> list[_Columns]:
    parts = []
    for examples in reading.examples.read(Share(0, numbers)):
        ids = np.where(examples.present[reading.fields], examples.ids[reading.fields], _BLANK)
        parts.append(_Columns(ids, examples.labels, examples.weights))
    return parts

"""--refit-buckets: buckets that fit one day's numbers, and rows for them that give those numbers their old scores."""

from collections.abc import Sequence

import numpy as np

from sparseloom.arrays import Array
from sparseloom.config.features import resurvey
from sparseloom.config.whole_numbers import BUCKETS
from sparseloom.data import sampler, spread
from sparseloom.data.dataset import IndexedDataset
from sparseloom.data.features.feature import Feature
from sparseloom.data.schema import Schema
from sparseloom.errors import InputError, choices
from sparseloom.training.daily import settling
from sparseloom.training.daily.carrying import Overlap, bucket_pairs
from sparseloom.training.state import RunState

_MOST_SAMPLED = 1 << 18


def bucketed_feature(state: RunState, name: str) -> str:
    """Return the feature that --refit-buckets means by a name, or refuse it."""
    bucketed = [feature.name for feature in state.encoding.features if feature.transform == "buckets"]
    for candidate in (name, name + BUCKETS):
        if candidate in bucketed:
            if not settling.has_own_rows(state.job, candidate):
                raise InputError(f'--refit-buckets names "{name}", whose table is shared or frozen. Leave it out.')
            return candidate
    fault = "has no buckets" if name in state.job.columns else "is no feature"
    others = choices(name, bucketed) if bucketed else "No column of this run has buckets."
    raise InputError(f'--refit-buckets names "{name}", which {fault}. {others}')


@spread.task
def refitted(
    state: RunState, names: Sequence[str], dataset: IndexedDataset, day: str
) -> tuple[Schema, dict[str, Overlap]]:
    """Return the schema with new buckets for some features, and the overlap of each feature whose ids that changes."""
    before = state.encoding
    findings = resurvey(state.job, before, dataset, names, unsettled=())
    features = []
    for feature in before.features:
        now = feature
        if feature.name in findings:
            fitted, varies = findings[feature.name]
            if not varies or not any([fitted.edges, *fitted.vector_edges]) or fitted.vector_size != feature.vector_size:
                raise InputError(
                    f'--refit-buckets names "{feature.name}", but on {day} it is blank, has one value or has another '
                    "length. Give the flag with another day."
                )
            now = Feature(**{**dict(feature), "edges": fitted.edges, "vector_edges": fitted.vector_edges})
        features.append(now)
    after = before.model_copy(update={"features": tuple(features)})

    changed = {
        new.name for old, new in zip(before.features, features, strict=True) if new.model_dump() != old.model_dump()
    }
    fields = [field for field, new in enumerate(features) if not changed.isdisjoint([new.name, *new.crossed])]
    for field in fields:
        if not settling.has_own_rows(state.job, features[field].name):
            raise InputError(f'--refit-buckets would change "{features[field].name}", whose table is shared or frozen.')
    return after, _overlaps(before, after, fields, dataset, state.job.seed)


def _overlaps(
    before: Schema, after: Schema, fields: Sequence[int], dataset: IndexedDataset, seed: int
) -> dict[str, Overlap]:
    """Encode a sample both ways. A bucket is one id, so the two have their ids in the same places."""
    source = dataset.source
    before = before.for_training(source)
    after = after.for_training(source)
    numbers = sampler.stratified_sample(len(dataset), min(len(dataset), _MOST_SAMPLED), seed, "buckets")
    pairs: dict[int, list[Array]] = {field: [] for field in fields}
    for chunk in dataset.take(numbers, before.columns):
        old = before.encode(chunk, source.locate)
        new = after.encode(chunk, source.locate)
        for field in fields:
            pairs[field].append(np.stack([new.field(field).ids, old.field(field).ids], axis=1))

    overlaps = {}
    for field in fields:
        feature = after.features[field]
        if not (feature.crossed or feature.vector_size):  # So that every bucket has a row, and a missing number too.
            pairs[field].append(bucket_pairs(before.features[field], feature))
        overlaps[feature.name] = Overlap.of(np.concatenate(pairs[field]))
    return overlaps

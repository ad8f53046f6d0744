"""--refit-buckets: buckets that fit one day's numbers, and rows for them that give those numbers their old scores."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from sparseloom.arrays import Array, Ids, Ints
from sparseloom.config.features import resurvey
from sparseloom.config.whole_numbers import BUCKETS
from sparseloom.data import sampler, spread
from sparseloom.data.dataset import IndexedDataset
from sparseloom.data.schema import Feature, Schema
from sparseloom.errors import InputError, choices
from sparseloom.store.backend import Backend
from sparseloom.store.optimizers.ftrl import Ftrl
from sparseloom.store.spec import WAITING, WIDE
from sparseloom.training.daily import settling
from sparseloom.training.state import RunState

_MOST_SAMPLED = 1 << 18


class Overlap(NamedTuple):
    """How many of a day's examples have each pair of a new id and an old one, in ascending order of the pairs."""

    new_ids: Ids
    old_ids: Ids
    examples: Ints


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
            old_buckets = settling.old_buckets(before.features[field], feature)
            pairs[field].append(np.stack([np.arange(len(old_buckets), dtype=np.uint64), old_buckets], axis=1))
        distinct, examples = np.unique(np.concatenate(pairs[field]), axis=0, return_counts=True)
        overlaps[feature.name] = Overlap(distinct[:, 0].copy(), distinct[:, 1].copy(), examples)
    return overlaps


def carry_rows(backend: Backend, table: str, overlap: Overlap) -> None:
    """Give each new id of a table, and of its wide twin, the mean of the rows that its examples had."""
    for name in (table, table + WIDE):
        if name in backend.specs:
            _carry(backend, name, overlap)


def _carry(backend: Backend, table: str, overlap: Overlap) -> None:
    spec = backend.specs[table]
    old = backend.export(table)
    order = np.argsort(old.ids)
    has_row = np.isin(overlap.old_ids, old.ids)
    places = order[np.searchsorted(old.ids[order], overlap.old_ids[has_row])]

    new_ids, new_places = np.unique(overlap.new_ids, return_inverse=True)
    _, old_places = np.unique(overlap.old_ids, return_inverse=True)
    share_of_new = overlap.examples / np.bincount(new_places, overlap.examples)[new_places]
    share_of_old = overlap.examples / np.bincount(old_places, overlap.examples)[old_places]

    def summed(values: Array, shares: Array) -> Array:
        sums = np.zeros((len(new_ids), values.shape[1]))
        np.add.at(sums, new_places[has_row], shares[has_row, None] * values[places])
        return sums[np.unique(new_places[has_row])]

    rows = spec.new_rows(np.unique(overlap.new_ids[has_row]), summed(old.weights, share_of_new))
    rows.counts[:] = summed(old.counts, share_of_old)
    # FTRL works its weights out from its state. Any other optimizer starts afresh, so that new buckets part quickly.
    if isinstance(spec.optimizer, Ftrl):
        rows.state[:] = summed(old.state, share_of_new)
    backend.replace(table, rows)
    if WAITING + table in backend.specs:
        backend.replace(WAITING + table, backend.specs[WAITING + table].no_rows())

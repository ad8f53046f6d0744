"""What the towers read, and where their gradients go. None of this needs a weight, so it is done ahead of a step."""

from typing import NamedTuple

import numpy as np

from sparseloom.arrays import Array, Floats, Indices, Ints
from sparseloom.config.resolved import InputConfig
from sparseloom.data.retrieval import Retrieval
from sparseloom.kernels.dense.two_tower import Bags, Softmax, Users
from sparseloom.repro import seeds
from sparseloom.runtime.base import Slices, check_gradients_fit
from sparseloom.runtime.retrieval_objective import RetrievalObjective
from sparseloom.store.lookup import Lookup

NUM_DROPOUT_MASKS = 4096

_FEATURE_DROPOUT = 0.1
"""How often a feature is hidden in training, so that the model can do without one that is blank."""
_ID_DROPOUT = 0.3
"""How often the id of an item with features is hidden, so that the features alone can place a new item."""


class TowerFields:
    """Which tower reads each of a lookup's fields. Each position of the history is a field.

    The columns (item, genre, city, item:history), with a history of two, give:

        item_id          0
        history_table    3
        is_item          [True,  True,  False, False, False]
        is_user          [False, False, True,  False, False]
        is_item_column   [True,  True,  False, False]           where the history is one field
    """

    def __init__(self, inputs: InputConfig, retrieval: Retrieval) -> None:
        names = [name for name in inputs.table_of for _ in range(inputs.sequences.get(name, 1))]
        self.item_id = names.index(retrieval.item)
        self.history_table = list(inputs.tables).index(inputs.table_of[retrieval.history])
        item_columns = {retrieval.item, *retrieval.item_features}
        self.is_item_column = np.array([name in item_columns for name in inputs.table_of])
        self.is_item = np.array([name in item_columns for name in names])
        is_history = np.array([name == retrieval.history for name in names])
        self.is_user = ~(self.is_item | is_history)

        self.dropout = np.where(is_history, 0.0, _FEATURE_DROPOUT)
        """[fields]: the chance that each is hidden from an example in training."""
        self.dropout[self.item_id] = _ID_DROPOUT if retrieval.item_features else 0.0


class Histories(NamedTuple):
    """The items in a batch's histories, example after example and oldest first. They have a table to themselves."""

    table: int
    offsets: Ints  # [examples + 1]
    indices: Ints  # [items]: each one's place among the table's distinct ids.
    positions: Indices  # [items]: its example and field, as in `BagIndex`.

    @classmethod
    def of(cls, lookup: Lookup, table: int) -> "Histories":
        index = lookup.bag_index
        span = slice(*index.occurrence_offsets[table : table + 2])
        positions = index.bag_positions[span]
        example_starts = np.arange(lookup.shape[0] + 1, dtype=np.uint32) << index.field_bits
        return cls(
            table, np.searchsorted(positions, example_starts), index.inverse_indices[span].astype(int), positions
        )


class Occurrences(NamedTuple):
    """Some occurrences of ids in a batch, outside the histories. Each array is [occurrences]."""

    examples: Ints
    fields: Ints
    indices: Ints
    """Each id's place among its table's distinct ids."""
    row_offsets: Ints
    weights: Floats

    @classmethod
    def of(cls, lookup: Lookup, history_table: int) -> "Occurrences":
        """Return all of a lookup's: table after table, and within a table by example and then by field."""
        index = lookup.bag_index
        histories = slice(*index.occurrence_offsets[history_table : history_table + 2])
        by_table = np.diff(index.occurrence_offsets)
        by_table[history_table] = 0

        positions = np.delete(index.bag_positions, histories).astype(np.int64)
        indices = np.delete(index.inverse_indices, histories).astype(np.int64)
        weights = np.ones(len(indices), np.float32) if lookup.weights is None else np.delete(lookup.weights, histories)
        return cls(
            examples=positions >> index.field_bits,
            fields=positions & ((1 << index.field_bits) - 1),
            indices=indices,
            row_offsets=np.repeat(index.value_offsets[:-1], by_table) + indices * index.dims[0],
            weights=weights,
        )

    def take(self, chosen: Array) -> "Occurrences":
        """Return those that a mask or some indices choose."""
        indices = np.flatnonzero(chosen) if chosen.dtype == bool else chosen
        return Occurrences._make(array.take(indices) for array in self)

    def in_fields(self, is_wanted: Array) -> "Occurrences":
        """Return those in some fields, which are given as a mask."""
        return self.take(is_wanted.take(self.fields))

    def as_bags(self, bags: Ints, num_bags: int) -> Bags:
        """Put each into one of some bags."""
        order = np.argsort(bags, kind="stable")
        offsets = np.append(0, np.cumsum(np.bincount(bags, minlength=num_bags)))
        return Bags(offsets, self.row_offsets[order], self.weights[order])


def users_of(lookup: Lookup, histories: Histories, features: Occurrences) -> Users:
    """Return what the user tower reads."""
    index = lookup.bag_index
    return Users(
        history_offsets=histories.offsets,
        history_rows=index.value_offsets[histories.table] + histories.indices * index.dims[histories.table],
        features=features.as_bags(features.examples, lookup.shape[0]),
    )


class TrainingPlan(NamedTuple):
    """Some slices, ready for their rows.

    Their gradients will be one matrix: a row of zeros, a row for each example's user features, one for each candidate,
    and one for each distinct item of a slice's histories. An id that is in several examples of a slice has its
    gradient added up there by the kernel, so one of its occurrences gets that row, and the others get the zeros.
    """

    users: Users
    softmax: Softmax
    vector_offsets: Indices  # [fields, examples], as in `BagGradients`.
    first_item_row: int
    first_history_row: int
    num_rows: int


class _Slice(NamedTuple):
    """One slice's part of a `Softmax`, with numbers that count within the slice."""

    owners: Ints  # [candidates]: the first example that has each as its target.
    corrections: Floats
    targets: Ints
    seen: Ints
    sum_owners: Ints  # [distinct items in histories]: one occurrence of each.
    sum_indices: Ints


def plan_training(slices: Slices, fields: TowerFields, width: int) -> TrainingPlan:
    """Plan some slices whose examples are all events, with their items' shares as their labels."""
    num_examples = len(slices.examples)
    slice_offsets = np.array([0, *(stop for _, stop in slices.ranges)], np.int64)
    lookup = slices.lookup
    history = Histories.of(lookup, fields.history_table)
    others = Occurrences.of(lookup, fields.history_table)
    history_starts = history.offsets[slice_offsets]

    parts = _plan_slices(slices, fields, others, history, history_starts)
    candidate_offsets = np.cumsum([0, *(len(part.owners) for part in parts)])
    sum_offsets = np.cumsum([0, *(len(part.sum_owners) for part in parts)])
    owners = _renumbered([part.owners for part in parts], slice_offsets)
    sum_owners = _renumbered([part.sum_owners for part in parts], history_starts)
    candidate_of_owner = np.full(num_examples, -1)
    candidate_of_owner[owners] = np.arange(len(owners))

    dropout_offsets, is_kept = draw_dropout(slices, fields)
    others = others.take(is_kept[others.fields, others.examples])
    user_features = others.in_fields(fields.is_user)
    item_features = others.take(fields.is_item[others.fields] & (candidate_of_owner[others.examples] >= 0))
    item_candidates = candidate_of_owner[item_features.examples]

    first_item_row = 1 + num_examples
    first_history_row = first_item_row + len(owners)
    num_rows = first_history_row + len(sum_owners)
    check_gradients_fit(num_rows * width)
    vector_offsets = np.zeros((len(fields.is_user), num_examples), np.uint32)
    vector_offsets[user_features.fields, user_features.examples] = (1 + user_features.examples) * width
    vector_offsets[item_features.fields, item_features.examples] = (first_item_row + item_candidates) * width
    history_rows = np.arange(first_history_row, num_rows)
    owner_examples, owner_fields = np.divmod(history.positions[sum_owners], 1 << lookup.layout.field_bits)
    vector_offsets[owner_fields, owner_examples] = history_rows * width

    softmax = Softmax(
        slice_offsets=slice_offsets,
        candidate_offsets=candidate_offsets,
        items=item_features.as_bags(item_candidates, len(owners)),
        corrections=np.concatenate([part.corrections for part in parts]),
        targets=np.concatenate([part.targets for part in parts]),
        seen=np.concatenate([part.seen for part in parts]),
        loss_weights=slices.loss_weights,
        dropout_offsets=dropout_offsets,
        sum_offsets=sum_offsets,
        sum_indices=_renumbered([part.sum_indices for part in parts], sum_offsets),
    )
    users = users_of(lookup, history, user_features)
    return TrainingPlan(users, softmax, vector_offsets, first_item_row, first_history_row, num_rows)


def _plan_slices(
    slices: Slices, fields: TowerFields, others: Occurrences, history: Histories, history_starts: Ints
) -> list[_Slice]:
    """Find each slice's candidates. They are in the order of their ids, which no other slice has a part in."""
    lookup = slices.lookup
    item_ids = _distinct_ids(lookup, lookup.layout.table_of_field[fields.item_id])
    history_ids = _distinct_ids(lookup, history.table)

    # From here on an item is known by its place among the batch's targets. One place more stands for any other.
    target_ids = item_ids[others.indices[others.fields == fields.item_id]]
    assert len(target_ids) == len(slices.examples), "An example has no item."
    distinct_targets, targets = np.unique(target_ids, return_inverse=True)
    places = np.searchsorted(distinct_targets, history_ids)
    places[np.append(distinct_targets, np.uint64(0))[places] != history_ids] = len(distinct_targets)

    shares = slices.examples.labels[:, 0]
    owner_of_id = np.empty(len(history_ids), np.int64)
    parts = []
    for index, (start, stop) in enumerate(slices.ranges):
        candidates, owners, slice_targets = np.unique(targets[start:stop], return_index=True, return_inverse=True)
        candidate_of_place = np.full(len(distinct_targets) + 1, -1)
        candidate_of_place[candidates] = np.arange(len(candidates))

        in_histories = history.indices[history_starts[index] : history_starts[index + 1]]
        numbers = np.arange(len(in_histories))
        owner_of_id[in_histories] = numbers
        owner_of_occurrence = owner_of_id[in_histories]
        is_owner = owner_of_occurrence == numbers
        parts.append(
            _Slice(
                owners=owners,
                corrections=RetrievalObjective.corrections(shares[start + owners], stop - start),
                targets=slice_targets,
                seen=candidate_of_place[places[in_histories]],
                sum_owners=np.flatnonzero(is_owner),
                sum_indices=(np.cumsum(is_owner) - 1)[owner_of_occurrence],
            )
        )
    return parts


def draw_dropout(slices: Slices, fields: TowerFields) -> tuple[Ints, Array]:
    """Return where each example's dropout mask starts, and which of its fields are kept, as [fields, examples]."""
    may_be_hidden = np.flatnonzero(fields.dropout)
    draws = np.empty((1 + len(may_be_hidden), len(slices.examples)))
    for index, (start, stop) in enumerate(slices.ranges):
        of_slice = draws[:, start:stop]
        of_slice[...] = seeds.uniform(of_slice.size, np.uint64(slices.seed(index))).reshape(of_slice.shape)

    is_kept = np.ones((len(fields.dropout), len(slices.examples)), bool)
    is_kept[may_be_hidden] = draws[1:] >= fields.dropout[may_be_hidden, None]
    return (draws[0] * NUM_DROPOUT_MASKS).astype(np.int64), is_kept


def _distinct_ids(lookup: Lookup, table: int) -> Array:
    unique_ids = lookup.unique_ids
    return unique_ids.ids[unique_ids.id_offsets[table] : unique_ids.id_offsets[table + 1]]


def _renumbered(by_slice: list[Ints], starts: Ints) -> Ints:
    """Return numbers that count within their slices as one array of numbers that count through them all."""
    return np.concatenate([numbers + start for numbers, start in zip(by_slice, starts, strict=False)])

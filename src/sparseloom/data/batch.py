"""Encoded examples in the shapes that a user's own layers take."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from sparseloom.arrays import Array
from sparseloom.data.examples import Examples
from sparseloom.errors import InputError, choices


class Bag(NamedTuple):
    """One feature's ids, as the arguments of `EmbeddingBag`."""

    ids: Any  # [occurrences]
    offsets: Any  # [examples]: where each example's ids start
    weights: Any  # [occurrences], or None for a feature of one id an example


class Framework(NamedTuple):
    """What a batch needs to know of the library whose arrays it hands out."""

    convert: Callable[[Array], Any]
    call_eagerly: Callable[..., Any]
    """Calls a function with some arguments, so that no compiler traces its NumPy."""


class Batch:
    """Some examples of `sl.batches`. `sl.nn.EmbeddingBags` takes it whole, as it reads like a `KeyedJaggedTensor`.

    What that layer and a loss read is converted at once, so a compiled model finds it ready.

    Args:
        examples: The examples.
        fields: Each feature's place among them.
        framework: Gives arrays the type that the user has asked for.
    """

    __iter__ = None  # Or Python would unpack a batch by calling `__getitem__` with numbers.

    def __init__(self, examples: Examples, fields: Mapping[str, int], framework: Framework) -> None:
        self._examples = examples
        self._fields = fields
        self._framework = framework
        self._names = tuple(fields)
        convert = framework.convert

        labels = examples.labels[:, 0] if examples.labels.shape[1] == 1 else examples.labels
        self._labels = convert(np.ascontiguousarray(labels)) if labels.size else None
        self._example_weights = convert(np.ascontiguousarray(examples.weights))
        self._lengths = convert(examples.lengths.astype(np.int64).reshape(-1))
        self._weights = None
        if examples.bag_fields:
            self._values = convert(np.concatenate([examples.field(field).ids for field in fields.values()]))
            self._weights = convert(np.concatenate([examples.id_weights(field) for field in fields.values()]))
        else:
            self._values = convert(
                examples.ids.reshape(-1) if examples.present.all() else examples.ids[examples.present]
            )

    def __len__(self) -> int:
        """Return the number of examples."""
        return len(self._example_weights)

    def __contains__(self, name: object) -> bool:
        """Return whether there is a feature of this name."""
        return name in self._names

    @property
    def labels(self) -> Any:
        """Float32, [examples], or for several labels [examples, labels] with NaN for a blank."""
        if self._labels is None:
            raise InputError("The data has no label that sl.batches knows of. Name its column, with label=.")
        return self._labels

    @property
    def example_weights(self) -> Any:
        """Float32, [examples]: the `weight` column, or ones."""
        return self._example_weights

    def to(self, device: Any, non_blocking: bool = False) -> "Batch":
        """Return the batch with its tensors on a device."""
        convert = self._framework.convert
        if isinstance(self._values, np.ndarray):
            raise InputError('to() needs a batch of tensors, and this one was read with framework="numpy".')

        def convert_and_move(array: Array) -> Any:
            return convert(array).to(device=device, non_blocking=non_blocking)

        return Batch(self._examples, self._fields, self._framework._replace(convert=convert_and_move))

    def __getitem__(self, name: str) -> Bag:
        """Return a feature's `(ids, offsets, weights)`. Summed with the weights, its rows are what `train` pools."""
        return self._framework.call_eagerly(self._bag, name)  # type: ignore[no-any-return]

    def _bag(self, name: str) -> Bag:
        convert = self._framework.convert
        field = self._field(name)
        lengths, ids = self._examples.field(field)
        offsets = np.cumsum(lengths, dtype=np.int64) - lengths
        weights = convert(self._examples.id_weights(field)) if self._examples.is_bag[field] else None
        return Bag(convert(ids), convert(offsets), weights)

    def ids(self, *names: str, blank: int | None = None) -> Any:
        """Return [examples, features] for `EmbeddingFields`, of features that have one id an example.

        Args:
            *names: The features. By default, all.
            blank: The id to put in a blank cell. By default one is an error, as no id is free to stand for it.
        """
        return self._framework.call_eagerly(self._one_hot_ids, names, blank)

    def _one_hot_ids(self, names: tuple[str, ...], blank: int | None) -> Any:
        examples = self._examples
        names = names or tuple(self._fields)
        fields = [self._field(name) for name in names]
        for name, field in zip(names, fields, strict=True):
            if examples.is_bag[field]:
                raise InputError(f'"{name}" has lists or weights, not one id an example. Read it as batch["{name}"].')

        columns = (np.cumsum(~examples.is_bag) - 1)[fields]
        ids = examples.ids[columns]
        present = examples.present[columns]
        if blank is not None:
            if not isinstance(blank, int | np.integer) or not -(2**63) <= int(blank) < 2**64:
                raise InputError(f"blank must be a 64-bit integer, not {blank!r}.")
            ids[~present] = int(blank) % 2**64
        elif not present.all():
            name = names[int(present.all(axis=1).argmin())]
            raise InputError(f'"{name}" has a blank cell. Give it an id, as in blank=-1, or use sl.nn.EmbeddingBags.')
        return self._framework.convert(np.ascontiguousarray(ids.T))

    # What a KeyedJaggedTensor has.

    def keys(self) -> list[str]:
        """Return the features' names."""
        return list(self._names)

    def values(self) -> Any:
        """Return all ids, flat: the first feature's, and then the next one's."""
        return self._values

    def lengths(self) -> Any:
        """Return the number of ids in each cell, flat: [features * examples]."""
        return self._lengths

    def weights_or_none(self) -> Any:
        """Return a weight for each of the `values`, or None if no feature has any."""
        return self._weights

    def _field(self, name: str) -> int:
        if name not in self._fields:
            raise InputError(f"There is no feature {name!r}. {choices(str(name), self._fields)}")
        return self._fields[name]

    def __repr__(self) -> str:
        return f"Batch({len(self):,} examples, features={self.keys()})"

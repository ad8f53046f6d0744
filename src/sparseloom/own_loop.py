"""`sl.batches` and `sl.ids`: training's readers, for a loop of one's own."""

import operator
import tempfile
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, closing
from itertools import islice
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pyarrow as pa

from sparseloom import notices
from sparseloom.arrays import Array, Ids
from sparseloom.config.about import Group
from sparseloom.config.command import merge_options
from sparseloom.config.job import Job, keywords_of
from sparseloom.config.resolved import SamplingConfig
from sparseloom.data.bad_rows import BadCell, raise_if_any, shown
from sparseloom.data.batch import Batch, Framework
from sparseloom.data.cells.ids import to_id
from sparseloom.data.features.feature import Feature
from sparseloom.data.formats.chunks import Chunk
from sparseloom.data.formats.dataframe import FrameReader
from sparseloom.data.joins import source_columns
from sparseloom.data.schema import Schema
from sparseloom.data.source import Source
from sparseloom.errors import InputError, choices
from sparseloom.inference.model import Model, scorer_of
from sparseloom.inference.source_scorer import check_options
from sparseloom.store.settings import check_int
from sparseloom.training.callbacks import Callbacks
from sparseloom.training.inputs import rereading
from sparseloom.training.inputs.prepare import DataPreparer, PreparedData
from sparseloom.training.segment import TrainingSegment

_FILE_OPTIONS = keywords_of(Group.FILES)
_OPTIONS = [*_FILE_OPTIONS, *keywords_of(Group.FEATURES), "label", "labels", "weight", "task", "positive"]


class Batches:
    """What `sl.batches` returns. Each `for` loop over it is one epoch, and the next loop is the next epoch."""

    features: dict[str, str]
    """Each feature's role, by its name."""
    tables: dict[str, str]
    """The name of the table that `train` would give each feature. Some may share one."""
    epoch: int
    """The epoch that the next loop will be, from 0. Set it to resume in the same order."""

    def __init__(
        self, prepared: PreparedData, segment: TrainingSegment, framework: Framework, stack: ExitStack
    ) -> None:
        self._job = prepared.job
        self._schema = prepared.schema
        self._loader = segment.loader
        self._framework = framework
        self.features = {feature.name: feature.role for feature in self._schema.features}
        self.tables = {name: self._job.columns[name].table or name for name in self.features}
        self.epoch = 0
        weakref.finalize(self, stack.close)

    def __len__(self) -> int:
        """Return the number of batches in an epoch. The last may be short."""
        return self._loader.steps_per_epoch or 0

    def __iter__(self) -> Iterator[Batch]:
        """Iterate over the next epoch's batches. It counts as begun once its first is asked for."""
        epoch = check_int("epoch", self.epoch, 0, 2**31)
        self.epoch = epoch + 1
        fields = {name: field for field, name in enumerate(self.features)}
        with closing(self._loader.batches(epoch * len(self))) as loaded:
            for batch in islice(loaded, len(self)):
                yield Batch(batch.examples, fields, self._framework)

    def __repr__(self) -> str:
        return f"Batches({len(self):,} an epoch, features={self.features})"


@notices.collected()
def batches(
    data: Any,
    *,
    batch_size: int = 1024,
    shuffle: bool = False,
    seed: int = 0,
    like: Batches | Model | None = None,
    framework: Literal["torch", "numpy"] = "torch",
    **options: Any,
) -> Batches:
    """Read data in any format as batches of the ids that `train` would make, for a loop of your own.

    The result has `features` and `tables`, by each feature's name. Each loop over it is the next epoch. A batch goes
    into `sl.nn.EmbeddingBags` whole, and has `labels`, `example_weights`, `batch[name]` and `ids(*names)`.

    Args:
        data: Paths, or a pandas, Polars or Arrow table. It needs no label.
        batch_size: The examples in a batch.
        shuffle: Whether each epoch has a new order, as in `train`. Otherwise it has the data's own.
        seed: What that order follows from.
        like: Earlier batches or a model, whose roles, bucket edges and rules to read by. Give it for all data but the
            training data, or one number would be another id.
        framework: "torch" for tensors, whose ids are int64, or "numpy" for arrays, whose ids are uint64.
        **options: Those of `train` for files, features and labels. With `like`, only those for files.

    Example:
        training = sl.batches("train.csv", label="click", shuffle=True)
        test = sl.batches("test.csv", like=training)
        for batch in training:
            loss = loss_of(model(batch), batch.labels)
    """
    chosen_framework = _framework(framework)
    if not isinstance(shuffle, bool):
        raise InputError(f"shuffle must be True or False, not {shuffle!r}.")
    check_options(options, _OPTIONS if like is None else _FILE_OPTIONS)
    batch_size = check_int("batch_size", batch_size, 1, 2**24)
    given = Job.of(merge_options(None, {**options, "seed": seed}))
    config = SamplingConfig(
        seed=given.seed,
        batch_size=batch_size,
        slice_size=given.slice_size,
        shuffle=shuffle,
        holdout=0.0,
        holds_out_last=False,
        holds_out_newest=False,
        window_rows=None,
    )

    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="sparseloom-")))
        if like is None:
            preparer = DataPreparer(given, data, valid=None, needs_label=False)
            source = preparer.source
            reading = preparer.prepare(folder, Callbacks(), streams=False)
        else:
            job, schema, source = _open_like(like, data, given)
            job = job.model_copy(update={"days": None})  # These rows are one log, whatever the model's were.
            reading = rereading.reread(job, schema, source, folder, Callbacks(), streams=False, is_resumed=False)
        prepared = stack.enter_context(reading)
        if not prepared.surveyed_rows:
            raise source.no_rows_error()
        segment = TrainingSegment.of_run(config, prepared.schema, source, prepared)
        return Batches(prepared, segment, chosen_framework, stack.pop_all())


def ids(values: Any, *, like: Batches | Model | None = None, column: str | None = None) -> Ids:
    """Return the id that `train` makes of each value, as uint64 in the values' shape.

    A whole number is its own id, however it is written or stored, and other text is hashed. A blank has no id, and is
    an error.

    Args:
        values: A value, or a list, an array, a tensor or a column of them.
        like: A model, or batches.
        column: One of its features, whose own rules then hold: its buckets, `fold` and `missing`.

    >>> import sparseloom as sl
    >>> sl.ids([42, "42", 42.0, -1]).tolist() == [42, 42, 42, 2**64 - 1]
    True
    """
    feature, schema = _feature_of(like, column)
    cells, shape = as_column(values)
    parts = [np.zeros(0, np.uint64)]
    if len(cells):
        reader = FrameReader({"values": cells})
        if reader.readable_columns != ["values"]:
            raise InputError("values must be text and numbers, or else all of one type, such as bytes or dates.")
        parts += [_ids_in(chunk, feature, schema) for chunk in Source(reader).chunks(["values"])]
    return np.concatenate(parts).reshape(shape)


def _ids_in(chunk: Chunk, feature: Feature, schema: Schema) -> Ids:
    cells = chunk.batch.column(0)
    try:
        bags = feature.encode(cells, schema.decimal)[0] if feature.role == "numeric" else to_id(cells, feature.rules)
        raise_if_any(bags.lengths == 0, "which is blank and has no id. Leave it out, or put a value in its place")
    except BadCell as error:
        position = int(chunk.rows[error.position])
        raise InputError(f'Position {position} of values is "{shown(cells[error.position])}", {error.fault}.') from None
    return bags.ids


def _framework(name: str) -> Framework:
    if name == "numpy":
        return Framework(np.asarray, operator.call)
    if name != "torch":
        raise InputError(f'framework must be "torch" or "numpy", not {name!r}.')
    import torch

    from sparseloom.nn.compiling import outside_graph

    def to_tensor(array: Array) -> torch.Tensor:
        return torch.from_numpy(array.view(np.int64) if array.dtype == np.uint64 else array)

    return Framework(to_tensor, outside_graph)


def _rules_of(like: Any) -> tuple[Job, Schema]:
    if isinstance(like, Batches):
        return like._job, like._schema
    if isinstance(like, Model):
        return scorer_of(like).job, scorer_of(like).schema
    raise InputError(f"like must be a model or what sl.batches has returned, not {type(like).__name__}.")


def _open_like(like: Any, data: Any, given: Job) -> tuple[Job, Schema, Source]:
    """Open data under stored rules. It may lack the labels, and no row is left out unasked."""
    job, schema = _rules_of(like)
    reading = {name: getattr(given, name) for name in ("on_bad_rows", "format", *given.model_fields_set)}
    job = job.model_copy(update=reading)
    schema = schema.model_copy(update={"decimal": given.decimal or schema.decimal, "group": None})
    source = rereading.open_data(job, schema, data)
    labels = source_columns(schema.joins, [label.name for label in schema.labels])
    if not any(map(source.has, labels)):
        return job, schema.for_prediction(source), source
    if schema.weight:
        source.require(source_columns(schema.joins, [schema.weight]), "which is the weight")
    return job, schema.for_evaluation(source), source


def _feature_of(like: Any, column: str | None) -> tuple[Feature, Schema]:
    if (like is None) != (column is None):
        raise InputError("like and column go together: a model or batches, and the name of one of its features.")
    if column is None:
        return Feature(name="values", role="categorical"), Schema(features=(), labels=())
    _, schema = _rules_of(like)
    features = {feature.name: feature for feature in schema.features}
    if column not in features:
        raise InputError(f"column is {column!r}, which is no feature. {choices(str(column), features)}")
    feature = features[column]
    if feature.vector_size or feature.role == "text":
        holds = "vectors" if feature.vector_size else "text"
        raise InputError(f'column must have one id a value, and "{column}" holds {holds}.')
    if feature.crossed:
        raise InputError(f'column must have one id a value, and "{column}" is a cross. For its ids, use sl.batches.')
    return feature, schema


def as_column(values: Any) -> tuple[Any, tuple[int, ...]]:
    """Return the values as one column, and their shape."""
    if hasattr(values, "detach"):
        values = values.detach().cpu().numpy()
    is_column = hasattr(values, "__arrow_c_stream__") or hasattr(values, "__arrow_c_array__")
    if is_column and hasattr(values, "columns"):
        raise InputError("values must be one column, not a table. For a table, use sl.batches.")
    if is_column:
        return values if hasattr(values, "iloc") else pa.chunked_array(values), (len(values),)
    if isinstance(values, set | frozenset | dict | Iterator):
        raise InputError(f"values must be a list, an array or a column, not {type(values).__name__}.")

    # As objects, since NumPy would make floats of a list that has large ids and fractions.
    array = values if isinstance(values, np.ndarray) else np.array(values, dtype=object)
    if array.dtype == object:
        kinds = set(map(type, array.flat))
        if any(issubclass(kind, list | tuple | np.ndarray) for kind in kinds):
            raise InputError("values must be lists of one length. Give ragged lists as one flat list.")
    return array.reshape(-1), array.shape

"""What each part of training needs to know of a job, with every default filled in.

`Job` is the flat form that users write and checkpoints store. Once `defaults.resolve` has made its choices, it is cut
into the frozen configs here, and no component of `runtime` or of the training loop reads the job itself:

    InputConfig      the tables, and which columns read them      runtime.inputs, export
    ModelConfig      the dense model and its labels               runtime.factory, runtime.predictor
    SamplingConfig   how examples become batches                  training.segment
    StepConfig       how a batch becomes an update                training.step
    TrainerConfig    when to validate, save and stop              training.trainer

A field is None only where "there is none" is itself the setting, as with `max_rows`.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

from sparseloom.arrays import ceil_div
from sparseloom.checkpoint.directory import KEEP
from sparseloom.config.histories import items_by_history
from sparseloom.config.job import ColumnSettings, Job
from sparseloom.config.values import Dtype
from sparseloom.data.histories.history import history_name
from sparseloom.data.label import Label
from sparseloom.data.retrieval import Retrieval
from sparseloom.data.schema import Schema
from sparseloom.errors import InputError, choices
from sparseloom.models.catalog import BUILT_IN
from sparseloom.models.shapes import Shapes, field_aware_row_size
from sparseloom.store.initializers import Constant, Initializer, Normal
from sparseloom.store.optimizers import Optimizer
from sparseloom.store.optimizers.adagrad import Adagrad
from sparseloom.store.settings import from_dict
from sparseloom.store.spec import WIDE

_COUNT_SUFFIXES = (":show", ":rate")
_INIT_STD = 0.01
_TEXT_LR_FACTOR = 3
"""A word has a small weight in its bag, so its row must move further than an id's for the same effect."""
_VECTOR_LR_FACTOR = 0.5
"""An embedding's elements are correlated, so the steps of its rows add up."""
_POSITION_LR = 0.3
"""The biases must settle before the rows do, or the items that were mostly at the top get their credit."""
_VALIDATIONS_PER_EPOCH = 4
_RANKINGS_PER_EPOCH = 2
_MIN_IMPROVEMENT = 1e-4
_MIN_IMPROVEMENT_OF_RANKS = 2e-3
"""Ranks far down a list go on creeping up long after its top has stopped changing."""
_DAYS_KEPT = 8
_DAILY_SLICES = 32
"""Running statistics have room for a fixed number of slices, and a later day may have larger batches."""


@dataclass(frozen=True, kw_only=True)
class TableConfig:
    """One embedding table: the arguments of `Store.table`, and how training treats its rows."""

    dim: int
    optimizer: Optimizer
    init: Initializer
    l2: float
    schedule: Mapping[str, Any] | None
    dtype: Dtype
    admit_after: int
    max_rows: int | None
    frozen: bool
    average: bool


class CountedColumn(NamedTuple):
    """A column that --counts names. Its id's show and click counts become two more features."""

    field: int  # Its position among the data's features.
    table: str


class PositionColumn(NamedTuple):
    """A column that --position names. It is no input of the model, and has a bias for each position."""

    field: int  # Its place among the data's features.
    parameter: str
    counts: tuple[int, ...]  # As in `Positions`.


@dataclass(frozen=True, kw_only=True)
class InputConfig:
    """The inputs of a model, in their order, and the tables that they read.

    `--features user,item --sequence history:item --dim 8 --model din`, with a history of 50 ids, gives:

        columns     ("user", "item", "history")
        table_of    {"user": "user", "item": "item", "history": "item"}
        sequences   {"history": 50}
        shapes      {"user": (8,), "item": (8,), "history": (50, 8)}
    """

    columns: tuple[str, ...]
    """The data's features but for the positions, and then two for each of `counted`."""
    position_fields: tuple[int, ...]
    counted: tuple[CountedColumn, ...]
    wide: bool
    """Whether the inputs end with every column once more, reading a table of dim 1."""
    tables: Mapping[str, TableConfig]
    table_of: Mapping[str, str]
    sequences: Mapping[str, int]
    """The length of each input that is given to the model id by id, padded, and not pooled."""
    shapes: Shapes

    @classmethod
    def of(cls, job: Job) -> Self:
        built_in = BUILT_IN.get(job.model)
        columns = {name: column for name, column in job.columns.items() if column.role != "position"}
        for name in job.counts:
            for suffix in _COUNT_SUFFIXES:
                columns[name + suffix] = ColumnSettings(role="categorical")

        table_of = {name: column.table or name for name, column in columns.items()}
        dim = job.dim
        if built_in and built_in.field_aware:
            dim = field_aware_row_size(len(columns), job.dim)
        tables = {}
        for table in dict.fromkeys(table_of.values()):
            readers = {name: column for name, column in columns.items() if table_of[name] == table}
            tables[table] = _table_config(job, table, readers, dim)

        wide = built_in is not None and built_in.wide
        if wide:
            _check_no_wide_names(job.model, [*table_of, *tables])
            table_of |= {name + WIDE: table + WIDE for name, table in table_of.items()}
            tables |= {name + WIDE: _wide_table_config(job, table) for name, table in tables.items()}

        sequences = {}
        if built_in is None or built_in.padded:
            sequences = {name: column.length for name, column in columns.items() if column.length}
        if job.item is not None:  # A two-tower model weighs its history by age, and pools any other sequence.
            sequences = {history_name(job.item): sequences[history_name(job.item)]}

        shapes: dict[str, tuple[int, ...]] = {}
        for name, table in table_of.items():
            dim = tables[table].dim
            shapes[name] = (sequences[name], dim) if name in sequences else (dim,)

        return cls(
            columns=tuple(columns),
            position_fields=tuple(field for field, name in enumerate(job.columns) if name not in columns),
            counted=tuple(CountedColumn(list(job.columns).index(name), table_of[name]) for name in job.counts),
            wide=wide,
            tables=tables,
            table_of=table_of,
            sequences=sequences,
            shapes=shapes,
        )


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    """All that it takes to build a model and to compute its outputs."""

    name: str
    hidden: tuple[int, ...] | None
    """None for a model without layers, and for a user's own if --hidden was left out."""
    seed: int
    device: str
    slice_size: int
    inputs: InputConfig
    positions: tuple[PositionColumn, ...]
    numeric_columns: tuple[str, ...]
    labels: tuple[Label, ...]
    label_weights: tuple[float, ...]
    retrieval: Retrieval | None

    @classmethod
    def of(cls, job: Job, schema: Schema) -> Self:
        return cls(
            name=job.model,
            hidden=job.hidden,
            seed=job.seed,
            device=job.device,
            slice_size=job.slice_size,
            inputs=InputConfig.of(job),
            positions=tuple(
                PositionColumn(field, f"{feature.name}:bias", feature.positions.counts)
                for field, feature in enumerate(schema.features)
                if feature.positions is not None
            ),
            numeric_columns=dense_columns(job),
            labels=schema.labels,
            label_weights=tuple(job.labels[label.name].weight for label in schema.labels),
            retrieval=schema.retrieval,
        )


@dataclass(frozen=True, kw_only=True)
class SamplingConfig:
    """Which examples are held out, and the order and the batches in which the others come."""

    seed: int
    batch_size: int
    slice_size: int
    shuffle: bool
    holdout: float
    holds_out_last: bool
    holds_out_newest: bool
    """By --time. This comes before `holds_out_last`."""
    window_rows: int | None
    """None leaves it to the number of columns and the length of their lists."""

    @classmethod
    def of(cls, job: Job) -> Self:
        assert job.batch_size is not None
        # Examples that are kept in order are in order of time, and validation must not see the future.
        holds_out_last = job.no_shuffle if job.holdout_rows is None else job.holdout_rows == "last"
        return cls(
            seed=job.seed,
            batch_size=job.batch_size,
            slice_size=job.slice_size,
            shuffle=not job.no_shuffle,
            holdout=job.holdout or 0.0,
            holds_out_last=holds_out_last,
            holds_out_newest=job.time is not None and job.holdout_rows is None,
            window_rows=job.window_rows,
        )


@dataclass(frozen=True, kw_only=True)
class StepConfig:
    """What a training step needs beyond the model. Each table's own optimizer is in its `TableConfig`."""

    dense_optimizer: Optimizer
    dense_schedule: Mapping[str, Any] | None
    position_optimizer: Optimizer
    negative_rate: float
    """The share of the first label's negatives that is kept."""
    kept_share: float
    """The share of all examples that this leaves, on average."""
    mean_weight: float
    """The mean of the training examples' weights."""
    max_slices: int
    """The most slices that a batch of this run can have."""

    @classmethod
    def of(cls, job: Job, schema: Schema) -> Self:
        assert job.batch_size is not None
        max_slices = ceil_div(job.batch_size, job.slice_size)
        if job.days:
            max_slices = max(max_slices, _DAILY_SLICES)
        return cls(
            dense_optimizer=from_dict(Optimizer, job.dense_optimizer or {}),
            dense_schedule=job.dense_schedule,
            position_optimizer=Adagrad(lr=_POSITION_LR, initial_accumulator=1 / job.batch_size**2),
            negative_rate=job.negative_rate or 1.0,
            kept_share=kept_share(job, schema),
            mean_weight=schema.mean_weight,
            max_slices=max_slices,
        )


@dataclass(frozen=True, kw_only=True)
class TrainerConfig:
    """When the trainer validates, saves, publishes and stops."""

    epochs: int | None
    """None trains until validation stops improving."""
    max_steps: int | None
    patience: int
    validations_per_epoch: int
    min_improvement: float
    """The least gain that counts, as a share of the best loss, or of the metric of --best-by."""
    checkpoint_steps: int | None
    checkpoint_secs: float
    keep: int
    keeps_first_checkpoint: bool
    """Whether a refit is to begin with the rows that --init-from gave."""
    incremental: bool
    publish_anyway: bool
    counted_tables: tuple[str, ...]
    """The tables whose counts are features, and so start from 0 in each epoch."""
    withholds_rows: bool
    """Whether --admit-after or --min-show could be why a model is bad."""
    ranks_items: bool
    """Whether it is a two-tower model, which the gate compares with popularity."""

    @classmethod
    def of(cls, job: Job) -> Self:
        daily = job.days is not None
        ranks_items = job.item is not None
        validations_per_epoch = _RANKINGS_PER_EPOCH if ranks_items else _VALIDATIONS_PER_EPOCH
        return cls(
            epochs=job.epochs,
            max_steps=job.max_steps,
            patience=job.patience or 1,
            # An unshuffled run may be a stream, which doesn't know where its quarters are.
            validations_per_epoch=1 if job.no_shuffle else validations_per_epoch,
            min_improvement=_MIN_IMPROVEMENT_OF_RANKS if ranks_items else _MIN_IMPROVEMENT,
            checkpoint_steps=job.checkpoint_steps,
            checkpoint_secs=job.checkpoint_secs,
            keep=job.keep or (_DAYS_KEPT if daily else KEEP),
            keeps_first_checkpoint=bool(job.refit and job.init_from),
            incremental=daily,
            publish_anyway=job.publish_anyway,
            counted_tables=tuple(dict.fromkeys(job.columns[name].table or name for name in job.counts)),
            withholds_rows=bool(job.admit_after or job.min_show),
            ranks_items=ranks_items,
        )


def dense_columns(job: Job) -> tuple[str, ...]:
    """Return the columns of `dlrm`'s bottom network. An added one isn't, as a first one would displace all the ids."""
    return tuple(name for name, column in job.columns.items() if column.role == "numeric" and not column.added)


def kept_share(job: Job, schema: Schema) -> float:
    """Return the share of all examples that --negative-rate keeps on average, or of a log's rows that are events."""
    if schema.retrieval is not None:
        return schema.retrieval.event_share
    if job.negative_rate is None:
        return 1.0
    label = schema.labels[0]
    if label.task != "binary":
        raise InputError(f'--negative-rate needs a binary first label, and "{label.name}" is a number to predict.')
    positives = 1 / (1 + math.exp(-label.offset))
    return positives + job.negative_rate * (1 - positives)


def check_life_cycle(job: Job, has_rows: bool) -> None:
    """Refuse a --frozen, --counts or --evict-both that can't work. `has_rows` says whether the run starts from any."""
    for option, names in (("--frozen", job.frozen), ("--counts", job.counts)):
        for name in names:
            if name not in job.columns:
                raise InputError(f'{option} names "{name}", which isn\'t a feature. {choices(name, job.columns)}')

    for name, column in job.columns.items():
        of_table = column.model_dump(exclude={"role", "separator", "pad", "added"}, exclude_none=True)
        if column.role == "position" and (of_table or name in job.frozen):
            raise InputError(f'"{name}" is a position, which has no table. Take it out of --frozen and [columns].')

    for name in job.counts:
        role = job.columns[name].role
        if role not in ("categorical", "numeric"):
            raise InputError(f'--counts takes columns of one id, and "{name}" is {role}.')
        for suffix in _COUNT_SUFFIXES:
            if name + suffix in job.columns:
                raise InputError(f'--counts needs the name "{name + suffix}" for itself. Rename that column.')

    freezes = job.frozen or any(column.frozen for column in job.columns.values())
    if freezes and not has_rows:
        raise InputError("A table that is frozen from the start stays empty. Give its rows with --init-from.")
    if job.evict_both and None in (job.min_show, job.max_idle_days):
        raise InputError("--evict-both needs both --min-show and --max-idle-days.")


def _table_config(job: Job, table: str, readers: Mapping[str, ColumnSettings], usual_dim: int) -> TableConfig:
    """Resolve the table that these columns read. What one of them sets holds for them all, in place of the job's."""

    def setting(key: str, default: Any) -> Any:
        given = [getattr(column, key) for column in readers.values() if getattr(column, key) is not None]
        if any(value != given[0] for value in given):
            raise InputError(f'The columns that share the table "{table}" need one {key}. Set it for just one of them.')
        return given[0] if given else default

    dim = setting("dim", usual_dim)
    # Every example uses all the rows of a vector. They are a layer's weights, and no ids that come and go.
    is_projection = any(column.role == "vector" for column in readers.values())
    init_std = _INIT_STD if job.init_std is None else job.init_std
    # In `ffm`, the factors of two added columns meet only each other, and from zeros neither could learn.
    starts_at_zero = all(column.added for column in readers.values()) and job.model != "ffm"
    return TableConfig(
        dim=dim,
        optimizer=from_dict(Optimizer, setting("optimizer", _usual_optimizer(job, readers, dim))),
        init=Constant(0) if dim == 1 or starts_at_zero else Normal(init_std),
        l2=setting("l2", 0.0 if is_projection else (job.l2 or 0.0) / _uses_per_example(job, readers)),
        schedule=setting("schedule", job.schedule),
        dtype=setting("dtype", job.dtype or "float32"),
        admit_after=1 if is_projection else setting("admit_after", job.admit_after or 1),
        max_rows=None if is_projection else setting("max_rows", job.max_rows),
        frozen=setting("frozen", any(name in job.frozen for name in readers)),
        average=job.average,
    )


def _usual_optimizer(job: Job, readers: Mapping[str, ColumnSettings], dim: int) -> Mapping[str, Any]:
    """Return the optimizer of a table that has none of its own: the job's, at another rate for text or a vector."""
    optimizer = job.optimizer or {}
    roles = {column.role for column in readers.values()}
    if "lr" in optimizer and roles == {"text"}:
        return optimizer | {"lr": _TEXT_LR_FACTOR * optimizer["lr"]}
    if "lr" in optimizer and roles == {"vector"} and dim > 1:
        return optimizer | {"lr": _VECTOR_LR_FACTOR * optimizer["lr"]}
    return optimizer


def _uses_per_example(job: Job, readers: Mapping[str, ColumnSettings]) -> int:
    """Return what a table's penalty is divided by. Each id of a history pays it, which flattens the items' rows."""
    histories = items_by_history(job, job.label)
    if readers.keys() <= histories.keys():
        return 1
    return max((column.length or 1 for name, column in readers.items() if name in histories), default=1)


def _wide_table_config(job: Job, deep: TableConfig) -> TableConfig:
    """Return the table of linear weights that goes with a table of embeddings."""
    optimizer = from_dict(Optimizer, job.wide_optimizer or {})
    return replace(deep, dim=1, optimizer=optimizer, init=Constant(0), l2=0.0)


def _check_no_wide_names(model: str, names: list[str]) -> None:
    for name in names:
        if name.endswith(WIDE):
            raise InputError(f'{model} keeps names that end in "{WIDE}" for itself. Rename "{name}".')

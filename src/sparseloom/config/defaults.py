"""The choices that a job leaves open. They follow from the data and the model, never from the machine."""

import math
from collections.abc import Collection, Iterator, Mapping
from typing import Any, TypeAlias

from sparseloom.arrays import ceil_div
from sparseloom.config import schedules, two_tower
from sparseloom.config.job import ColumnSettings, Job, flag
from sparseloom.config.resolved import kept_share
from sparseloom.data.schema import Schema
from sparseloom.errors import InputError
from sparseloom.models.catalog import BUILT_IN, Tuning
from sparseloom.store.optimizers import Optimizer
from sparseloom.store.settings import from_dict, to_dict

DECAY = 0.98
HEAD_ROWS = 1 << 18
"""An unshuffled run goes by this many first examples, so that it gives the same model whether or not it can stream."""

_EPOCHS_WITHOUT_VALIDATION = 10
_TOO_FEW_TO_HOLD_OUT = 50
_MOST_HELD_OUT = 1 << 17
_SMALLEST_BATCH = 32
_LARGEST_BATCH = 32_768
_UNSHUFFLED_BATCH = 4096
_USUAL_SLICE = 512
_SMALLEST_SLICE = 128
_SMALLEST_SLICE_WITH_LAYERS = 256  # Each slice has its own gradient of every layer.
_MOST_SLICES = 64
"""Large data's batches have this many, so that as many workers or threads have one each."""
_GPU_SLICE = 4096
_MOST_GROWTH = 16

_OptimizerDict: TypeAlias = dict[str, Any]
"""An optimizer as a job stores it, such as `{"name": "sgd", "lr": 0.1}`."""


def resolve(job: Job, schema: Schema, surveyed_examples: int, examples: int | None, has_valid: bool) -> Job:
    """Return a new run's job with every choice made, in a form that resolves to itself.

    Args:
        job: The job, with its columns' roles and its labels' tasks settled.
        schema: How its data is encoded.
        surveyed_examples: How many examples the survey went by.
        examples: How many the data has. None for a stream.
        has_valid: Whether the run has --valid.
    """
    job = job.model_copy(update={"model": _model_name(job, schema)})
    job = job.model_copy(update=_model_settings(job))
    job = job.model_copy(update=_batch_settings(job, schema, surveyed_examples))
    job = job.model_copy(update=_stopping_settings(job, surveyed_examples, examples, has_valid))
    job = job.model_copy(update=_optimizer_settings(job, schema, surveyed_examples))
    return schedules.resolve(job, last_step=last_step(job, examples), previous=None)


def _model_name(job: Job, schema: Schema) -> str:
    labels = len(schema.labels)
    if labels == 1 and "model" not in job.model_fields_set and _is_a_matrix(job, schema):
        return "fm"
    if labels <= 1:
        return job.model
    if "model" not in job.model_fields_set:
        return "mmoe"
    built_in = BUILT_IN.get(job.model)
    if built_in and not built_in.several_labels:
        raise InputError(f"{job.model} predicts one label, and --label names {labels}. Use --model mmoe.")
    return job.model


def _is_a_matrix(job: Job, schema: Schema) -> bool:
    """Return whether the features are just two columns of ids, such as a user and an item. Layers overfit those."""
    roles = [feature.role for feature in schema.features if not feature.is_second_reading]
    return roles == ["categorical", "categorical"] and job.hidden is None and not job.counts


def _model_settings(job: Job) -> dict[str, Any]:
    """Return the sizes and the first weights' spread of a built-in model. A user's own has only what was given."""
    if job.item is not None:
        return two_tower.model_settings(job)
    built_in = BUILT_IN.get(job.model)
    if built_in is None:
        return {}
    settings: dict[str, Any] = {}
    if job.hidden is None:
        settings["hidden"] = built_in.hidden
    if job.init_std is None:
        settings["init_std"] = built_in.tuning.init_std
    if built_in.field_aware and "dim" not in job.model_fields_set:
        settings["dim"] = field_aware_dim_for(len(job.columns))
    if built_in.dim:
        settings["dim"] = built_in.dim
        settings["columns"] = {name: column.model_copy(update={"dim": None}) for name, column in job.columns.items()}
    return settings


def _batch_settings(job: Job, schema: Schema, surveyed_examples: int) -> dict[str, Any]:
    default_batch_size = None if job.batch_size else _default_batch_size(job, schema, surveyed_examples)
    slice_size = job.slice_size
    if "slice_size" not in job.model_fields_set:
        slice_size = _default_slice_size(job, schema, default_batch_size)
    return {
        "batch_size": job.batch_size or default_batch_size,
        "slice_size": slice_size,
        "negative_rate": None if job.negative_rate == 1 else job.negative_rate,
    }


def _stopping_settings(job: Job, surveyed_examples: int, examples: int | None, has_valid: bool) -> dict[str, Any]:
    """Return what is held out, and whether the run ends by validation or after a number of epochs."""
    if job.holdout is not None:
        holdout = job.holdout
    elif has_valid or examples is None:
        holdout = 0.0
    elif not job.epochs or (job.require and job.item is None):
        holdout = holdout_for(examples)
    else:
        holdout = 0.0
    if holdout and has_valid:
        raise InputError("Give either --valid or --holdout.")

    epochs = job.epochs
    if not (epochs or holdout or has_valid):
        if job.holdout is not None:
            raise InputError("With --holdout 0, nothing says when to stop. Give --epochs or --valid.")
        epochs = _EPOCHS_WITHOUT_VALIDATION

    patience = patience_for(surveyed_examples, job.no_shuffle)
    if job.epochs and job.patience not in (None, patience):  # A run's own settings.toml has the default.
        length = "--days trains on each day once" if job.days else "--epochs fixes how long the run is"
        raise InputError(f"--patience is for stopping early, but {length}. Leave one of them out.")
    return {"epochs": epochs, "holdout": holdout, "patience": job.patience or patience}


def _optimizer_settings(job: Job, schema: Schema, surveyed_examples: int) -> dict[str, Any]:
    """Return the penalty and each optimizer in full. This is where --lr and --dense-lr go into their optimizers."""
    assert job.batch_size is not None
    built_in = BUILT_IN.get(job.model)
    tuning = _tuning(job)
    is_linear = _is_linear(job)
    batch_size = min(job.batch_size, surveyed_examples)

    for_tables = table_defaults(is_linear, len(schema.features), batch_size, tuning.lr_factor)
    if job.item is not None:
        for_tables = two_tower.table_defaults(batch_size)
    optimizer = _full_optimizer(job.optimizer, lr=job.lr, usual_name="adagrad", defaults=for_tables)

    for_dense = {"adam": {"lr": tuning.dense_lr}}
    dense_optimizer = _full_optimizer(job.dense_optimizer, lr=job.dense_lr, usual_name="adam", defaults=for_dense)

    wide_optimizer = None
    if built_in and built_in.wide:
        for_wide = table_defaults(is_linear=True, features=len(schema.features), batch_size=batch_size)
        wide_optimizer = _full_optimizer(job.wide_optimizer, lr=None, usual_name="ftrl", defaults=for_wide)

    if (job.item or (built_in and built_in.hidden)) and dense_optimizer["name"] == "ftrl":
        raise InputError(
            "FTRL forgets a layer's first weights, and from zeros it can't learn. Change --dense-optimizer."
        )

    l2 = job.l2
    if l2 is None:
        l2 = 0.0 if is_linear else l2_for(schema, surveyed_examples, tuning.l2_factor)
    return {
        "l2": l2,
        "lr": None,
        "optimizer": optimizer,
        "dense_lr": None,
        "dense_optimizer": dense_optimizer,
        "wide_optimizer": wide_optimizer,
        "columns": {name: _with_full_optimizer(column, optimizer, for_tables) for name, column in job.columns.items()},
    }


def _with_full_optimizer(
    column: ColumnSettings, job_optimizer: _OptimizerDict, defaults: Mapping[str, _OptimizerDict]
) -> ColumnSettings:
    """Fill in a column's own optimizer, if it has one: from the job's if that is of the same kind."""
    if column.optimizer is None:
        return column
    name = job_optimizer["name"]
    optimizer = _full_optimizer(column.optimizer, lr=None, usual_name=name, defaults={**defaults, name: job_optimizer})
    return column.model_copy(update={"optimizer": optimizer})


def _full_optimizer(
    given: _OptimizerDict | None, *, lr: float | None, usual_name: str, defaults: Mapping[str, _OptimizerDict]
) -> _OptimizerDict:
    """Return an optimizer with all its settings checked: `lr` over those given, over the `defaults` for its name."""
    given = given or {}
    name = str(given.get("name", usual_name)).lower()
    settings = {**defaults.get(name, {}), **given, "name": name}
    if lr is not None:
        settings["lr"] = lr
    return to_dict(from_dict(Optimizer, settings))


def last_step(job: Job, examples: int | None) -> int | None:
    """Return the step at which a resolved job is known to end, if any. `examples` is None for a stream."""
    if job.days:
        return None
    if not (job.epochs and examples):
        return job.max_steps
    assert job.batch_size is not None
    held_out = round((job.holdout or 0) * examples)
    return job.epochs * ceil_div(examples - held_out, job.batch_size)


def resized(job: Job, schema: Schema, old_examples: int, examples: int, given: Collection[str]) -> Job:
    """Return a resolved job with the defaults that follow from the data's size chosen again. What was given stays."""
    assert job.batch_size is not None
    tuning = _tuning(job)
    is_linear = _is_linear(job)
    batch_size = job.batch_size if "batch_size" in given else _default_batch_size(job, schema, examples)
    old_batch = min(job.batch_size, old_examples)
    new_batch = min(batch_size, examples)

    def rescaled(optimizer: _OptimizerDict | None, is_linear: bool, lr_factor: float) -> _OptimizerDict | None:
        """Give the new default to each setting that still has the old one."""
        if optimizer is None or job.item is not None:
            return optimizer
        old = table_defaults(is_linear, len(schema.features), old_batch, lr_factor).get(optimizer["name"], {})
        new = table_defaults(is_linear, len(schema.features), new_batch, lr_factor).get(optimizer["name"], {})
        return optimizer | {key: new[key] for key in new if optimizer[key] == old[key]}

    columns = {
        name: column.model_copy(update={"optimizer": rescaled(column.optimizer, is_linear, tuning.lr_factor)})
        for name, column in job.columns.items()
    }
    settings: dict[str, Any] = {
        "batch_size": batch_size,
        "optimizer": rescaled(job.optimizer, is_linear, tuning.lr_factor),
        "wide_optimizer": rescaled(job.wide_optimizer, is_linear=True, lr_factor=1.0),
        "columns": columns,
    }
    if "batch_size" not in given and "slice_size" not in given:
        settings["slice_size"] = _default_slice_size(job, schema, batch_size)
    if "l2" not in given and not is_linear and job.item is None:
        settings["l2"] = l2_for(schema, examples, tuning.l2_factor)
    return job.model_copy(update=settings)


def refuse_unused(model: str, flags: Job) -> None:
    """Refuse a flag that the model has no use for."""
    unused = next(_unused_flags(model, flags), None)
    if unused is not None:
        option, reason = unused
        raise InputError(f"{model} {reason}, so it can't use {option}. Leave that out, or choose another --model.")


def _unused_flags(model: str, flags: Job) -> Iterator[tuple[str, str]]:
    """Yield each flag that the model can't use, with the reason."""
    built_in = BUILT_IN.get(model)
    if built_in and built_in.dim:
        if "dim" in flags.model_fields_set and flags.dim != built_in.dim:
            yield flag("dim"), f"always has dim {built_in.dim}"
        for name, column in flags.columns.items():
            if column.dim not in (None, built_in.dim):
                yield flag("columns", name, "dim"), f"always has dim {built_in.dim}"
        if flags.init_std:
            yield flag("init_std"), "starts its rows at 0"
    if built_in and built_in.field_aware:
        for name, column in flags.columns.items():
            if column.dim is not None:
                yield flag("columns", name, "dim"), "has one dim for all columns"
    if flags.hidden is not None and built_in and not built_in.hidden:
        yield flag("hidden"), "has no layers"
    if flags.wide_optimizer is not None and not (built_in and built_in.wide):
        yield flag("wide_optimizer"), "has no wide part"


def _tuning(job: Job) -> Tuning:
    built_in = BUILT_IN.get(job.model)
    return built_in.tuning if built_in else Tuning()


def _is_linear(job: Job) -> bool:
    """Return whether a row is a single weight."""
    built_in = BUILT_IN.get(job.model)
    return job.dim == 1 and not (built_in and built_in.field_aware)


def _growth(job: Job, schema: Schema) -> int:
    """Return how many times batches and slices grow, so that --negative-rate leaves about as many examples in them."""
    doublings = round(-math.log2(kept_share(job, schema)))
    return min(1 << doublings, _MOST_GROWTH)


def _default_batch_size(job: Job, schema: Schema, surveyed_examples: int) -> int:
    built_in = BUILT_IN.get(job.model)
    growth = _growth(job, schema)
    # An unshuffled run has seen only its first examples. Should few follow, large batches harm only models with layers.
    if job.no_shuffle and surveyed_examples >= HEAD_ROWS and built_in and not built_in.hidden:
        return growth * _UNSHUFFLED_BATCH
    return growth * batch_size_for(ceil_div(surveyed_examples, growth))


def _default_slice_size(job: Job, schema: Schema, default_batch_size: int | None) -> int:
    """Return the slice for a batch of the default size, or for None, of one that was given."""
    growth = _growth(job, schema)
    if job.item is not None:
        return growth * two_tower.SLICE_EVENTS
    if job.device == "cuda":
        return growth * _GPU_SLICE
    slice_size = (default_batch_size or 0) // _MOST_SLICES
    if slice_size < growth * _SMALLEST_SLICE:
        return growth * _USUAL_SLICE
    built_in = BUILT_IN.get(job.model)
    has_layers = built_in is None or bool(built_in.hidden)
    return max(slice_size, growth * _SMALLEST_SLICE_WITH_LAYERS) if has_layers else slice_size


def field_aware_dim_for(columns: int) -> int:
    """Return the factors that `ffm` keeps for each column. The more pairs there are, the less each has to say."""
    if columns <= 16:
        return 8
    return 4 if columns <= 64 else 2


def batch_size_for(examples: int) -> int:
    """Return the power of two nearest to 2 * sqrt(examples): 256 for 20 thousand, 4096 for five million."""
    size = 1 << round(math.log2(2 * math.sqrt(examples)))
    return min(max(size, _SMALLEST_BATCH), _LARGEST_BATCH)


def holdout_for(examples: int) -> float:
    """Return the share to validate on: a tenth of small data, a twentieth of more, and at most 131,072 examples."""
    if examples < _TOO_FEW_TO_HOLD_OUT:
        return 0.0
    share = min(max(4096 / examples, 0.05), 0.1)
    return _two_digits(min(share, _MOST_HELD_OUT / examples))


def patience_for(examples: int, no_shuffle: bool) -> int:
    """Return how many validations may pass without a gain. A shuffled epoch has four, and an unshuffled one has one."""
    if no_shuffle:
        return 2
    return 3 if examples > 1_000_000 else 8


def l2_for(schema: Schema, examples: int, factor: float = 1.0) -> float:
    """Return the penalty on rows. It falls as the data grows, and is higher for squared error's larger gradients."""
    is_regression = all(label.task == "regression" for label in schema.labels)
    for_small_data = 0.04 if is_regression else 0.004
    return _two_digits(factor * for_small_data * min(1.0, math.sqrt(100_000 / examples)))


def table_defaults(
    is_linear: bool, features: int, batch_size: int, lr_factor: float = 1.0
) -> dict[str, _OptimizerDict]:
    """Return the default settings of the tables' optimizers, by name.

    Every feature's row moves the same output, so with more features each takes smaller steps. The loss is a mean over a
    batch, so one example's gradient is of the order 1 / `batch_size`. Adagrad's accumulator starts at its square: from
    0, an id seen once would move as far as one seen a thousand times.
    """
    base_lr = 0.45 if is_linear else 0.16
    lr = _two_digits(lr_factor * base_lr / math.sqrt(features + 4))
    return {
        "adagrad": {"lr": lr, "initial_accumulator": 1 / batch_size**2},
        "adam": {"lr": lr / 10},
        "ftrl": {"lr": lr, "beta": 1 / batch_size},
        "sgd": {"lr": lr * math.sqrt(batch_size)},
    }


def _two_digits(number: float) -> float:
    """Round a default, since users read it in settings.toml and may type it again."""
    return float(f"{number:.2g}")

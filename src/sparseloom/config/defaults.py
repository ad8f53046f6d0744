"""The choices that a job leaves open. They follow from the data and the model, never from the machine."""

import math
from collections.abc import Collection
from typing import Any

from sparseloom.config import schedules
from sparseloom.config.job import Job, flag
from sparseloom.config.resolved import kept_share
from sparseloom.data.schema import Schema
from sparseloom.errors import InputError
from sparseloom.models.catalog import BUILT_IN, Tuning
from sparseloom.store.optimizers import Optimizer
from sparseloom.store.settings import from_dict, to_dict

DECAY = 0.98
HEAD_ROWS = 1 << 18
"""An unshuffled run goes by this many first rows, so that it gives the same model whether or not it can stream."""

_TOO_FEW_TO_HOLD_OUT = 50
_MOST_HELD_OUT = 1 << 17
_GPU_SLICE = _LARGEST_BATCH = 4096


def resolve(job: Job, schema: Schema, surveyed_rows: int, rows: int | None, has_valid: bool) -> Job:
    """Return a new run's job with every choice made, in a form that resolves to itself. `rows` is None for a stream."""
    labels = len(schema.labels)
    model = "mmoe" if labels > 1 and "model" not in job.model_fields_set else job.model
    built_in = BUILT_IN.get(model)
    if built_in and labels > 1 and not built_in.several_labels:
        raise InputError(f"{model} predicts one label, and --label names {labels}. Use --model mmoe.")
    thinning = _thinning(job, schema)
    batch_size = job.batch_size or _default_batch_size(job.model_copy(update={"model": model}), schema, surveyed_rows)
    slice_size = job.slice_size
    if "slice_size" not in job.model_fields_set:
        slice_size = thinning * (_GPU_SLICE if job.device == "cuda" else slice_size)
    epochs, holdout = job.epochs, job.holdout
    if holdout is None:
        holdout = 0.0 if epochs or has_valid or rows is None else holdout_for(rows)
    if holdout and has_valid:
        raise InputError("Give either --valid or --holdout.")
    if not (epochs or holdout or has_valid):
        if job.holdout is not None:
            raise InputError("With --holdout 0, nothing says when to stop. Give --epochs or --valid.")
        epochs = 10
    patience = patience_for(surveyed_rows, job.no_shuffle)
    if job.epochs and job.patience not in (None, patience):  # A run's own settings.toml has the default.
        length = "--days trains on each day once" if job.days else "--epochs fixes how long the run is"
        raise InputError(f"--patience is for stopping early, but {length}. Leave one of them out.")

    hidden = built_in.hidden if built_in else None
    fixed_dim = built_in.dim if built_in else None
    linear = (fixed_dim or job.dim) == 1
    tuning, examples = built_in.tuning if built_in else Tuning(), min(batch_size, surveyed_rows)
    by_name = table_defaults(linear, len(schema.features), examples, tuning.lr_factor)
    optimizer = _optimizer(job.optimizer, job.lr, "adagrad", by_name)
    dense_optimizer = _optimizer(job.dense_optimizer, job.dense_lr, "adam", {"adam": {"lr": tuning.dense_lr}})
    wide_optimizer = None
    if built_in and built_in.wide:
        for_wide = table_defaults(True, len(schema.features), examples)
        wide_optimizer = _optimizer(job.wide_optimizer, None, "ftrl", for_wide)
    if hidden and dense_optimizer["name"] == "ftrl":
        raise InputError(
            "FTRL forgets a layer's first weights, and from zeros it can't learn. Change --dense-optimizer."
        )
    columns = {}
    for name, own in job.columns.items():
        full = None
        if own.optimizer is not None:
            full = _optimizer(own.optimizer, None, optimizer["name"], by_name | {optimizer["name"]: optimizer})
        columns[name] = own.model_copy(update={"optimizer": full} | ({"dim": None} if fixed_dim else {}))
    folded_in: dict[str, Any] = dict.fromkeys(("lr", "dense_lr"))
    chosen = {
        "model": model,
        "columns": columns,
        "dim": fixed_dim or job.dim,
        "hidden": hidden if job.hidden is None else job.hidden,
        "l2": job.l2 if job.l2 is not None else 0.0 if linear else l2_for(schema, surveyed_rows, tuning.l2_factor),
        "optimizer": optimizer,
        "dense_optimizer": dense_optimizer,
        "wide_optimizer": wide_optimizer,
        "init_std": tuning.init_std if job.init_std is None else job.init_std,
        "negative_rate": None if job.negative_rate == 1 else job.negative_rate,
        "batch_size": batch_size,
        "slice_size": slice_size,
        "epochs": epochs,
        "holdout": holdout,
        "patience": job.patience or patience,
    }
    job = job.model_copy(update=folded_in | chosen)
    return schedules.resolve(job, span_of(job, rows), None)


def span_of(job: Job, rows: int | None) -> int | None:
    """Return the step at which a resolved job is known to end, if any."""
    if job.days:
        return None
    if job.epochs and rows:
        assert job.batch_size is not None
        return job.epochs * math.ceil((rows - round((job.holdout or 0) * rows)) / job.batch_size)
    return job.max_steps


def resized(job: Job, schema: Schema, old_rows: int, rows: int, given: Collection[str]) -> Job:
    """Return a resolved job with the defaults that follow from the data's size chosen again. What was given stays."""
    assert job.batch_size is not None
    built_in = BUILT_IN.get(job.model)
    tuning = built_in.tuning if built_in else Tuning()
    linear = job.dim == 1
    batch_size = job.batch_size if "batch_size" in given else _default_batch_size(job, schema, rows)
    examples = (min(job.batch_size, old_rows), min(batch_size, rows))

    def rescaled(optimizer: dict[str, Any] | None, linear: bool, factor: float) -> dict[str, Any] | None:
        if optimizer is None:
            return None
        old, new = (table_defaults(linear, len(schema.features), each, factor)[optimizer["name"]] for each in examples)
        return optimizer | {key: new[key] for key in new if optimizer[key] == old[key]}

    columns = {
        name: column.model_copy(update={"optimizer": rescaled(column.optimizer, linear, tuning.lr_factor)})
        for name, column in job.columns.items()
    }
    chosen = {
        "batch_size": batch_size,
        "l2": job.l2 if "l2" in given or linear else l2_for(schema, rows, tuning.l2_factor),
        "optimizer": rescaled(job.optimizer, linear, tuning.lr_factor),
        "wide_optimizer": rescaled(job.wide_optimizer, True, 1.0),
        "columns": columns,
    }
    return job.model_copy(update=chosen)


def refuse_unused(job: Job, command: Job) -> None:
    """Refuse a flag of the command that the job's model has no use for."""
    built_in = BUILT_IN.get(job.model)
    reasons = {}
    if built_in and built_in.dim:
        if command.dim != built_in.dim and "dim" in command.model_fields_set:
            reasons[flag("dim")] = f"always has dim {built_in.dim}"
        for name, column in command.columns.items():
            if column.dim not in (None, built_in.dim):
                reasons[flag("columns", name, "dim")] = f"always has dim {built_in.dim}"
        if command.init_std:
            reasons[flag("init_std")] = "starts its rows at 0"
    if command.hidden is not None and built_in and not built_in.hidden:
        reasons[flag("hidden")] = "has no layers"
    if command.wide_optimizer is not None and not (built_in and built_in.wide):
        reasons[flag("wide_optimizer")] = "has no wide part"

    if reasons:
        option, reason = next(iter(reasons.items()))
        raise InputError(f"{job.model} {reason}, so it can't use {option}. Leave that out, or choose another --model.")


def _thinning(job: Job, schema: Schema) -> int:
    """Return how many times batches and slices grow, so that --negative-rate leaves about the usual rows in them."""
    return min(1 << round(-math.log2(kept_share(job, schema))), 16)


def _default_batch_size(job: Job, schema: Schema, surveyed_rows: int) -> int:
    built_in = BUILT_IN.get(job.model)
    thinning = _thinning(job, schema)
    # An unshuffled run has seen only its first rows. Should few follow, large batches harm a model with layers alone.
    if job.no_shuffle and surveyed_rows >= HEAD_ROWS and built_in and not built_in.hidden:
        return thinning * _LARGEST_BATCH
    return thinning * batch_size_for(math.ceil(surveyed_rows / thinning))


def batch_size_for(rows: int) -> int:
    """The power of two nearest to 2 * sqrt(rows): 256 for 20 thousand rows, and 4096 from two million up."""
    return min(max(1 << round(math.log2(2 * math.sqrt(rows))), 32), _LARGEST_BATCH)


def holdout_for(rows: int) -> float:
    if rows < _TOO_FEW_TO_HOLD_OUT:
        return 0.0
    return float(f"{min(0.1, max(0.05, 4096 / rows), _MOST_HELD_OUT / rows):.2g}")


def patience_for(rows: int, no_shuffle: bool) -> int:
    """In validations, of which a shuffled epoch has four and an unshuffled one has one."""
    return 2 if no_shuffle else 3 if rows > 1_000_000 else 8


def l2_for(schema: Schema, rows: int, factor: float = 1.0) -> float:
    """Ten times as much for squared error, whose gradients are larger; and less as the data grows."""
    small_data = 0.04 if all(label.task == "regression" for label in schema.labels) else 0.004
    return float(f"{factor * small_data * min(1.0, math.sqrt(100_000 / rows)):.2g}")


def table_defaults(linear: bool, columns: int, examples: int, factor: float = 1.0) -> dict[str, dict[str, Any]]:
    """By optimizer.

    Every column's row moves the same output, so with more columns each takes smaller steps. The loss is a mean over a
    batch, so one example's gradient is of the order 1 / `examples`. Adagrad's accumulator starts at its square: from 0,
    an id seen once would move as far as one seen a thousand times.
    """
    lr = float(f"{factor * (0.45 if linear else 0.16) / math.sqrt(columns + 4):.2g}")
    return {
        "adagrad": {"lr": lr, "initial_accumulator": 1 / examples**2},
        "adam": {"lr": lr / 10},
        "ftrl": {"lr": lr, "beta": 1 / examples},
        "sgd": {"lr": lr * math.sqrt(examples)},
    }


def _optimizer(
    given: dict[str, Any] | None, lr: float | None, default: str, by_name: dict[str, dict[str, Any]]
) -> dict[str, Any]:
    settings = {**(given or {}), **({} if lr is None else {"lr": lr})}
    name = str(settings.get("name", default)).lower()
    return to_dict(from_dict(Optimizer, {**by_name.get(name, {}), **settings, "name": name}))

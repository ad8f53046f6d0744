"""The choices that a job leaves open. They follow from the data and the model, never from the machine."""

import math
from typing import Any

from sparseloom.data.schema import Schema
from sparseloom.errors import InputError
from sparseloom.models.catalog import BUILT_IN
from sparseloom.store.optimizers import Optimizer
from sparseloom.training.job import ColumnSettings, Job, LabelSettings

_TOO_FEW_TO_HOLD_OUT = 50
_MOST_HELD_OUT = 1 << 17


def resolve(job: Job, schema: Schema, surveyed_rows: int, rows: int | None, has_valid: bool) -> Job:
    """The job with every choice made, in a form that resolves to itself. `rows` is None for a stream."""
    built_in = BUILT_IN.get(job.model)
    if built_in and len(schema.labels) > 1:
        raise InputError(f"{job.model} predicts one label, and --label names {len(schema.labels)}.")
    batch_size = job.batch_size or batch_size_for(surveyed_rows)
    epochs, holdout = job.epochs, job.holdout
    if holdout is None:
        holdout = 0.0 if epochs or has_valid or rows is None else holdout_for(rows)
    if holdout and has_valid:
        raise InputError("Give either --valid or --holdout.")
    if not (epochs or holdout or has_valid):
        if job.holdout is not None:
            raise InputError("With --holdout 0, nothing says when to stop. Give --epochs or --valid.")
        epochs = 10

    examples = min(batch_size, surveyed_rows)
    optimizer = _optimizer(job.optimizer, job.lr, "adagrad", table_defaults(job.model, schema, examples))
    hidden = built_in.hidden if built_in else None
    fixed_dim = built_in.dim if built_in else None
    columns = {}
    for feature in schema.features:
        own = job.columns.get(feature.name, ColumnSettings())
        full = None
        if own.optimizer is not None:
            inherited = table_defaults(job.model, schema, examples) | {optimizer["name"]: optimizer}
            full = _optimizer(own.optimizer, None, optimizer["name"], inherited)
        changes = {"role": feature.role, "transform": feature.transform, "optimizer": full}
        columns[feature.name] = own.model_copy(update=changes | ({"dim": None} if fixed_dim else {}))
    labels = {
        label.name: job.labels.get(label.name, LabelSettings()).model_copy(update={"task": label.task})
        for label in schema.labels
    }
    folded_in: dict[str, Any] = dict.fromkeys(("categorical", "numeric", "multi", "ignore"), ())
    folded_in |= dict.fromkeys(("task", "lr", "dense_lr"))
    chosen = {
        "label": tuple(labels),
        "labels": labels,
        "features": tuple(columns),
        "columns": columns,
        "dim": fixed_dim or job.dim,
        "hidden": hidden if hidden is None or job.hidden is None else job.hidden,
        "l2": l2_for(schema) if job.l2 is None else job.l2,
        "optimizer": optimizer,
        "dense_optimizer": _optimizer(job.dense_optimizer, job.dense_lr, "adam", {}),
        "batch_size": batch_size,
        "epochs": epochs,
        "holdout": holdout,
        "patience": job.patience or patience_for(surveyed_rows, job.no_shuffle),
    }
    return job.model_copy(update=folded_in | chosen)


def batch_size_for(rows: int) -> int:
    """The power of two nearest to 2 * sqrt(rows): 256 for 20 thousand rows, and 4096 from two million up."""
    return min(max(1 << round(math.log2(2 * math.sqrt(rows))), 32), 4096)


def holdout_for(rows: int) -> float:
    if rows < _TOO_FEW_TO_HOLD_OUT:
        return 0.0
    return float(f"{min(0.1, max(0.05, 4096 / rows), _MOST_HELD_OUT / rows):.2g}")


def patience_for(rows: int, no_shuffle: bool) -> int:
    """In validations, of which a shuffled epoch has four and an unshuffled one has one."""
    return 2 if no_shuffle else 3 if rows > 1_000_000 else 8


def l2_for(schema: Schema) -> float:
    return 0.0


def table_defaults(model: str, schema: Schema, examples: int) -> dict[str, dict[str, Any]]:
    """By optimizer. A gradient is a mean over a batch, so what is compared with one is scaled by its `examples`."""
    return {
        "adagrad": {"lr": 0.05, "initial_accumulator": 1 / examples**2, "rowwise": True},
        "adam": {"lr": 0.001},
        "ftrl": {"lr": 0.05, "beta": 1 / examples},
        "sgd": {"lr": 0.005 * examples},
    }


def _optimizer(
    given: dict[str, Any] | None, lr: float | None, default: str, by_name: dict[str, dict[str, Any]]
) -> dict[str, Any]:
    settings = {**(given or {}), **({} if lr is None else {"lr": lr})}
    name = str(settings.get("name", default)).lower()
    return Optimizer._from_plain({**by_name.get(name, {}), **settings, "name": name})._to_plain()

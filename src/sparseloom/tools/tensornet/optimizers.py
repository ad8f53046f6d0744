"""TensorNet's optimizers, by its names for their arguments, as the store's."""

from collections.abc import Mapping
from typing import Any, cast

from sparseloom.store import optimizers
from sparseloom.store.initializers import Normal
from sparseloom.store.optimizers import Optimizer
from sparseloom.store.spec import TableSpec

_COMMON = {"learning_rate": 0.01, "show_decay_rate": 0.98, "initial_scale": 1.0}
DEFAULTS: dict[str, dict[str, Any]] = {
    "adagrad": {
        **_COMMON,
        "initial_g2sum": 0.0,
        "epsilon": 1e-8,
        "grad_decay_rate": 1.0,
        "mom_decay_rate": 1.0,
        "show_threshold": 0.0,
        "no_show_days": 1000,
        "elimination_logic": 0,
    },
    "adam": {**_COMMON, "beta1": 0.9, "beta2": 0.999, "epsilon": 1e-8},
    "ftrl": {**_COMMON, "beta": 1.0, "lambda1": 0.1, "lambda2": 1.0, "show_threshold": 0.0},
}


def optimizer_of(kind: str, given: Mapping[str, Any], dense: bool) -> Optimizer:
    each = {**DEFAULTS[kind], **given}
    lr = each["learning_rate"]
    if kind == "ftrl":
        return optimizers.Ftrl(ftrl_rate(lr), each["beta"], each["lambda1"], each["lambda2"])
    if kind == "adam":
        adam = optimizers.TensorNetDenseAdam if dense else optimizers.TensorNetAdam
        return adam(lr, (each["beta1"], each["beta2"]), each["epsilon"])
    shared = (lr, each["initial_g2sum"], each["epsilon"])
    if dense:
        decays = (each["grad_decay_rate"], each["mom_decay_rate"])
        return cast(Optimizer, optimizers.TensorNetDenseAdagrad(*shared, *decays))
    return optimizers.Adagrad(*shared, rowwise=True)


def ftrl_rate(lr: float) -> float:
    """TensorNet multiplies by its rate where FTRL divides by alpha."""
    return 1 / max(lr, 1e-29)


def table_spec(kind: str, given: Mapping[str, Any], dim: int) -> TableSpec:
    scale = {**DEFAULTS[kind], **given}["initial_scale"]
    return TableSpec(dim, optimizer_of(kind, given, dense=False), Normal(scale / dim**0.5))

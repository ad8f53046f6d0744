"""The models that `--model` knows by name, and how any other is found."""

import importlib
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

from sparseloom.errors import InputError, choices
from sparseloom.models.shapes import Shapes

if TYPE_CHECKING:
    from torch.nn import Module

ModelFn: TypeAlias = Callable[..., "Module"]
"""A user's function of the columns' shapes, and of the sizes in --hidden if those are given."""


class ModelContext(NamedTuple):
    """What a built-in model may know of a job."""

    shapes: Shapes
    hidden: tuple[int, ...]
    labels: int  # How many.
    numeric: Sequence[str]  # The names of the numeric columns.
    tables: Mapping[str, str]  # The table that each column reads.


class Tuning(NamedTuple):
    """How a model's defaults differ from the common ones. Chosen on rows held out from training files."""

    lr_factor: float = 1.0
    l2_factor: float = 1.0
    dense_lr: float = 0.001
    init_std: float | None = None


class BuiltIn(NamedTuple):
    """What is known of a built-in model without loading PyTorch. To add a model, add its file and its entry below."""

    module: str
    """Its file and its class, which is imported only when it is built."""
    takes: tuple[str, ...] = ()
    """What the class is given of a `ModelContext`, after the shapes."""
    hidden: tuple[int, ...] | None = None
    """The default layer sizes, if it has layers."""
    dim: int | None = None
    """The only dim that it can have."""
    field_aware: bool = False
    """Whether a row has --dim factors for each column, so that its size follows from their number."""
    wide: bool = False
    """Whether each column also has a table of dim 1."""
    padded: bool = False
    """Whether it takes a sequence's rows one by one, and not their mean."""
    several_labels: bool = False
    fused: bool = False
    """Whether kernels compute it on a CPU: `runtime.factorization`, `runtime.field_aware` or `runtime.fused`."""
    tuning: Tuning = Tuning()

    def build(self, context: ModelContext) -> "Module":
        file_name, class_name = self.module.split(".")
        file = importlib.import_module(f"{__package__}.{file_name}")
        model_class: Callable[..., Module] = getattr(file, class_name)
        arguments = {name: getattr(context, name) for name in self.takes}
        return model_class(context.shapes, **arguments)


BUILT_IN = {
    "lr": BuiltIn("lr.Linear", dim=1, fused=True),
    "fm": BuiltIn("fm.FactorizationMachine", fused=True),
    "ffm": BuiltIn("ffm.FieldAwareFactorizationMachine", field_aware=True, fused=True, tuning=Tuning(l2_factor=0.5)),
    "wide-deep": BuiltIn("wide_deep.WideAndDeep", takes=("hidden",), hidden=(256, 128), wide=True, fused=True),
    "deepfm": BuiltIn("deepfm.DeepFM", takes=("hidden",), hidden=(256, 128), fused=True),
    "dcnv2": BuiltIn(
        "dcnv2.DeepAndCross", takes=("hidden",), hidden=(256, 128), fused=True, tuning=Tuning(lr_factor=0.5)
    ),
    "dlrm": BuiltIn(
        "dlrm.DLRM",
        takes=("hidden", "numeric"),
        hidden=(256, 128),
        fused=True,
        tuning=Tuning(lr_factor=0.6, dense_lr=5e-4),
    ),
    "din": BuiltIn(
        "din.DeepInterest",
        takes=("hidden", "tables"),
        hidden=(128, 64),
        padded=True,
        tuning=Tuning(lr_factor=5, l2_factor=0.5, init_std=0.03),
    ),
    "mmoe": BuiltIn("mmoe.MixtureOfExperts", takes=("hidden", "labels"), hidden=(128, 64), several_labels=True),
}

TWO_TOWER = "two-tower"
"""The model of a run with --user and --item. It predicts no label, so it has no place among the others."""


def is_built_in(model: str) -> bool:
    return model in BUILT_IN or model == TWO_TOWER


def name_of(model: str | ModelFn) -> str:
    """Return what a job stores as its model: the name that was given, or for a function, `pkg.module:function`."""
    if isinstance(model, str):
        return model
    from torch.nn import Module

    if not callable(model) or isinstance(model, Module):
        raise InputError("model must be a name, or a function that takes the features' shapes and returns a module.")
    named: Any = getattr(model, "func", model)  # A functools.partial has no name of its own.
    qualified_name = getattr(named, "__qualname__", type(named).__qualname__)
    return f"{named.__module__}:{qualified_name}"


def find(model: str | ModelFn) -> ModelFn | None:
    """Return the user's own function, given as itself or as `pkg.module:function`, or None for a built-in model."""
    if not isinstance(model, str):
        return model
    if is_built_in(model):
        return None
    module, _, function = model.partition(":")
    if not module or module.startswith(".") or not function:
        raise InputError(
            f'There is no model "{model}". {choices(model, BUILT_IN)} Give your own as pkg.module:function.'
        )
    sys.path.append("")  # A console script doesn't look in the current folder, as `python -m` does.
    try:
        model_fn: ModelFn = getattr(importlib.import_module(module), function)
    except (ImportError, AttributeError) as error:
        raise InputError(f'Can\'t import the model "{model}": {error}.') from None
    finally:
        sys.path.remove("")
    if not callable(model_fn):
        raise InputError(f'The model "{model}" is not a function.')
    return model_fn

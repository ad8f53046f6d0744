"""The models that `--model` knows by name, and how any other is found."""

import importlib
import sys
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import torch

from sparseloom.errors import InputError, choices
from sparseloom.models.deepfm import DeepFM
from sparseloom.models.features import Shapes
from sparseloom.models.fm import FactorizationMachine
from sparseloom.models.lr import Linear

Builder: TypeAlias = Callable[[Shapes], torch.nn.Module]


class BuiltIn(NamedTuple):
    build: Callable[..., torch.nn.Module]
    hidden: tuple[int, ...] | None = None
    """The default layer sizes, if `build` takes them."""
    dim: int | None = None
    """The only dim that it can have."""


BUILT_IN = {
    "lr": BuiltIn(Linear, dim=1),
    "fm": BuiltIn(FactorizationMachine),
    "deepfm": BuiltIn(DeepFM, hidden=(256, 128)),
}


def name_of(model: str | Builder) -> str:
    if isinstance(model, str):
        return model
    if not callable(model) or isinstance(model, torch.nn.Module):
        raise InputError("model must be a name, or a function that takes the features' shapes and returns a module.")
    named: Any = getattr(model, "func", model)  # A functools.partial has no name of its own.
    return f"{named.__module__}:{getattr(named, '__qualname__', type(named).__qualname__)}"


def find(model: str | Builder) -> Builder | None:
    """The user's own function, given as itself or as `pkg.module:function`. None for a built-in model."""
    if not isinstance(model, str):
        return model
    if model in BUILT_IN:
        return None
    module, _, function = model.partition(":")
    if not module or module.startswith(".") or not function:
        raise InputError(
            f'There is no model "{model}". {choices(model, BUILT_IN)} Give your own as pkg.module:function.'
        )
    sys.path.append("")  # A console script doesn't look in the current folder, as `python -m` does.
    try:
        builder: Builder = getattr(importlib.import_module(module), function)
    except (ImportError, AttributeError) as error:
        raise InputError(f'Can\'t import the model "{model}": {error}.') from None
    finally:
        sys.path.remove("")
    if not callable(builder):
        raise InputError(f'The model "{model}" is not a function.')
    return builder

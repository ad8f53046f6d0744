"""A trial of a user's module: what it needs to give the same bits on any layout, or why it can't."""

from collections.abc import Callable, Mapping
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from sparseloom.errors import InputError
from sparseloom.nn.layer import TableLayer
from sparseloom.runtime import rng

_USE_GLOBAL_NORM = "Use sl.nn.GlobalNorm for running statistics, or torch.nn.LayerNorm."
_WORK_IN_BOTH_MODES = "Validation goes by that loss too, so make it work in both modes, or test self.training in it."


class RngIsolation(IntEnum):
    """How much of a slice must run while no other does."""

    NOTHING = 0
    FORWARD = 1
    EVERYTHING = 2


class Trial(NamedTuple):
    """A forward pass over a slice of made-up examples."""

    loss: torch.Tensor
    inputs: torch.Tensor


def check_parts(module: Any) -> None:
    """Refuse what isn't a module, or has a part that a run can't train. This leaves it in training mode."""
    if not isinstance(module, torch.nn.Module):
        raise InputError(f"The model function must return a torch.nn.Module, not {type(module).__name__}.")
    module.train()
    for name, part in module.named_modules():
        described = f'"{name}" ({type(part).__name__})'
        if isinstance(part, TableLayer):
            raise InputError(
                f"The model's {described} reads a store of its own, which the run wouldn't train or save. Columns "
                "arrive already embedded; to share a table, set `table` in [columns.NAME]."
            )
        if getattr(part, "track_running_stats", False) and part.training:
            raise InputError(
                f"The model's {described} keeps statistics that would depend on the layout. {_USE_GLOBAL_NORM}"
            )


def dry_run(module: torch.nn.Module, run_trial: Callable[[], Trial]) -> RngIsolation:
    """Run the same slice twice. Refuse a module that remembers the first, and return how its slices must be isolated.

    The caller must have the random generators to itself.
    """
    for name, parameter in module.named_parameters():
        if parameter.dtype != torch.float32 or not parameter.is_cpu:
            raise InputError(f'The parameter "{name}" must be float32 and on the CPU. --device moves the model.')

    tensors = {name: tensor.detach().clone() for name, tensor in _tensors(module).items()}
    attributes = _attributes(module)
    rng.reseed(0)
    undrawn = rng.state()
    first = run_trial()
    draws = rng.state() != undrawn
    _check_same_tensors(module, tensors)
    # Such as a gate's output, left on the module for its loss to read.
    sets_attributes = any(
        name not in attributes or attributes[name] is not value for name, value in _attributes(module).items()
    )

    numbers = _numbers(module)
    rng.reseed(0)
    second = run_trial()
    _check_same_numbers(module, numbers)
    if not _same(first.loss, second.loss):
        raise InputError(
            "The model gives other outputs for the same inputs and seed, so runs wouldn't repeat. Keep no counters or "
            "generators in it, and draw with torch.rand, torch.nn.Dropout and the like, which are seeded for it."
        )

    if not (draws or sets_attributes):
        return RngIsolation.NOTHING
    if _backward_uses_generators(module, second):
        return RngIsolation.EVERYTHING
    return RngIsolation.FORWARD


def check_loss_in_validation(module: torch.nn.Module, run_trial: Callable[[int], Trial]) -> None:
    """Refuse a loss that reads what only a training pass leaves on the module. `run_trial` takes a slice's seed."""

    def validation_loss_after(training_seed: int) -> torch.Tensor:
        module.train()
        run_trial(training_seed)
        module.eval()
        rng.reseed(0)
        try:
            with torch.no_grad():
                return run_trial(0).loss
        except Exception as error:
            raise InputError(
                f"The model's loss fails under eval() and no_grad(): {error!r}. {_WORK_IN_BOTH_MODES}"
            ) from error

    first = validation_loss_after(training_seed=1)
    second = validation_loss_after(training_seed=2)
    module.train()
    if not _same(first, second):
        raise InputError(
            f"Under eval(), the model's loss reads what the last training pass left behind. {_WORK_IN_BOTH_MODES}"
        )


def _check_same_tensors(module: torch.nn.Module, before: Mapping[str, torch.Tensor]) -> None:
    for name, tensor in _tensors(module).items():
        if name not in before or not _same(tensor, before[name]):
            raise InputError(
                f'The model changes "{name}" as it runs, which would depend on the layout. {_USE_GLOBAL_NORM}'
            )


def _check_same_numbers(module: torch.nn.Module, before: Mapping[str, torch.Tensor]) -> None:
    for name, value in _numbers(module).items():
        if name in before and not _same(value, before[name]):
            raise InputError(
                f'The model changes "{name}" with each call, which would depend on the layout. {_USE_GLOBAL_NORM}'
            )


def _backward_uses_generators(module: torch.nn.Module, trial: Trial) -> bool:
    rng.reseed(1)
    undrawn = rng.state()
    with _GeneratorWatch() as watch:
        if trial.loss.requires_grad:
            trained = [parameter for parameter in module.parameters() if parameter.requires_grad]
            torch.autograd.grad(trial.loss, [trial.inputs, *trained], allow_unused=True)
    return watch.saw_change or rng.state() != undrawn


class _GeneratorWatch(TorchDispatchMode):
    """Sees a backward pass use PyTorch's generator even if it puts it back, as `torch.utils.checkpoint` does."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.saw_change = False
        self._first_state = torch.get_rng_state()

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not torch.equal(torch.get_rng_state(), self._first_state):
            self.saw_change = True
        return function(*args, **(kwargs or {}))


def _tensors(module: torch.nn.Module) -> dict[str, torch.Tensor]:
    return {**dict(module.named_parameters()), **dict(module.named_buffers())}


def _attributes(module: torch.nn.Module) -> dict[str, Any]:
    """Return the plain attributes of the module and of all its parts, by their dotted names."""
    attributes = {}
    for part_name, part in module.named_modules():
        for name, value in vars(part).items():
            attributes[f"{part_name}.{name}".lstrip(".")] = value
    return attributes


def _numbers(module: torch.nn.Module) -> dict[str, torch.Tensor]:
    """Return copies of the attributes in which the module could keep a count or an average."""
    numbers = {}
    for name, value in _attributes(module).items():
        if isinstance(value, torch.Tensor) and value.layout == torch.strided:
            numbers[name] = value.detach().clone()
        elif isinstance(value, int | float | np.number | np.ndarray) and np.asarray(value).dtype.kind in "fiu":
            numbers[name] = torch.from_numpy(np.array(value, np.float64))
    return numbers


def _same(one: torch.Tensor, other: torch.Tensor) -> bool:
    """Return whether two tensors are equal, with NaN equal to NaN."""
    if one.shape != other.shape:
        return False
    return bool(((one == other) | (one.isnan() & other.isnan())).all())

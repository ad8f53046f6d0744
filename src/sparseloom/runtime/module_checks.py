"""A trial of a user's module: what it needs to give the same bits on any layout, or why it can't."""

from collections.abc import Callable
from enum import IntEnum
from typing import Any

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from sparseloom.errors import InputError
from sparseloom.nn.layer import TableLayer
from sparseloom.runtime import rng

_INSTEAD = "Use sl.nn.GlobalNorm for running statistics, or torch.nn.LayerNorm."
_IN_BOTH = "Validation goes by that loss too, so make it work in both modes, or test self.training in it."


class RngIsolation(IntEnum):
    """How much of a slice must run while no other does."""

    NOTHING = 0
    FORWARD = 1
    EVERYTHING = 2


def check_parts(module: Any) -> None:
    """Leaves it in training mode."""
    if not isinstance(module, torch.nn.Module):
        raise InputError(f"The model function must return a torch.nn.Module, not {type(module).__name__}.")
    module.train()
    for name, part in module.named_modules():
        kind = f'"{name}" ({type(part).__name__})'
        if isinstance(part, TableLayer):
            raise InputError(
                f"The model's {kind} reads a store of its own, which the run wouldn't train or save. Columns arrive "
                "already embedded; to share a table, set `table` in [columns.NAME]."
            )
        if getattr(part, "track_running_stats", False) and part.training:
            raise InputError(f"The model's {kind} keeps statistics that would depend on the layout. {_INSTEAD}")


def dry_run(module: torch.nn.Module, forward: Callable[[], tuple[torch.Tensor, torch.Tensor]]) -> RngIsolation:
    """`forward` gives the loss of one fixed slice, and its inputs. The caller has the generators to itself."""
    for name, parameter in module.named_parameters():
        if parameter.dtype != torch.float32 or not parameter.is_cpu:
            raise InputError(f'The parameter "{name}" must be float32 and on the CPU. --device moves the model.')
    tensors = {name: each.detach().clone() for name, each in _tensors(module).items()}
    attributes = _attributes(module)
    rng.reseed(0)
    untouched = rng.state()
    first, _ = forward()
    draws = rng.state() != untouched
    for name, tensor in _tensors(module).items():
        if name not in tensors or not _same(tensor, tensors[name]):
            raise InputError(f'The model changes "{name}" as it runs, which would depend on the layout. {_INSTEAD}')
    # Such as a gate's output, left on the module for its loss to read.
    keeps_notes = any(key not in attributes or attributes[key] is not each for key, each in _attributes(module).items())

    numbers = _numbers(module)
    rng.reseed(0)
    loss, inputs = forward()
    for name, value in _numbers(module).items():
        if name in numbers and not _same(value, numbers[name]):
            raise InputError(f'The model changes "{name}" with each call, which would depend on the layout. {_INSTEAD}')
    if not _same(first, loss):
        raise InputError(
            "The model gives other outputs for the same inputs and seed, so runs wouldn't repeat. Keep no counters or "
            "generators in it, and draw with torch.rand, torch.nn.Dropout and the like, which are seeded for it."
        )
    if not (draws or keeps_notes):
        return RngIsolation.NOTHING
    with _Watch() as watch:
        if loss.requires_grad:
            trained = [each for each in module.parameters() if each.requires_grad]
            torch.autograd.grad(loss, [inputs, *trained], allow_unused=True)
    return RngIsolation.EVERYTHING if watch.disturbed or rng.state() != watch.state else RngIsolation.FORWARD


def check_loss_in_validation(module: torch.nn.Module, loss_of: Callable[[int], torch.Tensor]) -> None:
    """Refuse a loss that reads what only a training pass leaves on the module. `loss_of` takes the seed of a slice."""
    losses = []
    for training_seed in (1, 2):
        module.train()
        loss_of(training_seed)
        module.eval()
        rng.reseed(0)
        try:
            with torch.no_grad():
                losses.append(loss_of(0))
        except Exception as error:
            raise InputError(f"The model's loss fails under eval() and no_grad(): {error!r}. {_IN_BOTH}") from error
    module.train()
    if not _same(*losses):
        raise InputError(f"Under eval(), the model's loss reads what the last training pass left behind. {_IN_BOTH}")


class _Watch(TorchDispatchMode):
    """Sees a backward pass use the generators even if it puts them back, as `torch.utils.checkpoint` does."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        rng.reseed(1)
        self.state, self.disturbed = rng.state(), False
        self._of_torch = torch.get_rng_state()

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.disturbed |= not torch.equal(torch.get_rng_state(), self._of_torch)
        return function(*args, **(kwargs or {}))


def _tensors(module: torch.nn.Module) -> dict[str, torch.Tensor]:
    return {**dict(module.named_parameters()), **dict(module.named_buffers())}


def _attributes(module: torch.nn.Module) -> dict[str, Any]:
    parts = module.named_modules()
    return {f"{name}.{key}".lstrip("."): value for name, part in parts for key, value in vars(part).items()}


def _numbers(module: torch.nn.Module) -> dict[str, torch.Tensor]:
    """Copies of the attributes in which it could keep a count or an average."""
    numbers = {}
    for name, value in _attributes(module).items():
        if isinstance(value, torch.Tensor) and value.layout == torch.strided:
            numbers[name] = value.detach().clone()
        elif isinstance(value, int | float | np.number | np.ndarray) and np.asarray(value).dtype.kind in "fiu":
            numbers[name] = torch.from_numpy(np.array(value, np.float64))
    return numbers


def _same(one: torch.Tensor, other: torch.Tensor) -> bool:
    return one.shape == other.shape and bool(((one == other) | (one.isnan() & other.isnan())).all())

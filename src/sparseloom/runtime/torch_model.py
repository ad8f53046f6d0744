"""A PyTorch module as the step loop sees it: arrays in, arrays out, and safe to call from several threads."""

import inspect
import os
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch

from sparseloom.arrays import Array, Floats
from sparseloom.config.resolved import ModelConfig
from sparseloom.errors import InputError
from sparseloom.fs.files import checksum
from sparseloom.kernels import parallel
from sparseloom.models.catalog import BUILT_IN, ModelContext, ModelFn
from sparseloom.models.features import Columns, Matrix
from sparseloom.models.shapes import width
from sparseloom.nn.norm import GlobalNorm, use_running_stats
from sparseloom.repro import seeds
from sparseloom.runtime import module_checks, rng
from sparseloom.runtime.base import Gradients, Slices, StatisticsSpec
from sparseloom.runtime.devices import Cpu
from sparseloom.runtime.module_checks import RngIsolation
from sparseloom.runtime.objectives import Outputs
from sparseloom.runtime.torch_objective import OwnLossObjective, TorchObjective, objective_of
from sparseloom.store.running_stats import RunningStats
from sparseloom.store.statistics import Moments

Result = TypeVar("Result")

_TRIAL_ROWS = 8


class TorchRuntime:
    """See `Computation`. The module is made on the CPU, so that it starts the same on any device."""

    def __init__(self, config: ModelConfig, own: ModelFn | None, device: Cpu | None = None) -> None:
        self.config = config
        self._inputs, self._labels, self._own = config.inputs, len(config.labels), own is not None
        self._device, self._needs = device or Cpu(), RngIsolation.NOTHING
        self._whole = not (own or self._inputs.sequences)
        with rng.exclusive_rng(int(seeds.stream(config.seed, "dense"))), _plain_torch(), _float32_by_default():
            self.module = self._build(config, own)
            module_checks.check_parts(self.module)
            norms = {name: part for name, part in self.module.named_modules() if isinstance(part, GlobalNorm)}
            self._tallies = {name: _SliceTally(norm) for name, norm in norms.items()}
            head = partial(objective_of, config, self.module)
            if own:
                trial = partial(self._trial, head(Cpu.place))
                trial()  # Lazy modules make their parameters now.
                self._needs = module_checks.dry_run(self.module, trial)
            self.module.to(self._device.place)
            self.objective = head(self._device.place)
        if self._device.one_at_a_time:
            self._needs = RngIsolation.EVERYTHING
        self._parameters = {name: each for name, each in self.module.named_parameters() if each.requires_grad}

    def _build(self, config: ModelConfig, own: ModelFn | None) -> torch.nn.Module:
        shapes = dict(self._inputs.shapes)
        if own and config.hidden is None:
            return own(shapes)
        if own:
            try:
                inspect.signature(own).bind(shapes, config.hidden)
            except TypeError:
                raise InputError(
                    f"{config.name} takes no second argument, so it can't use --hidden. Leave that out."
                ) from None
            return own(shapes, config.hidden)
        numeric = config.numeric_columns
        blueprint = ModelContext(shapes, config.hidden or (), self._labels, numeric, self._inputs.table_of)
        return BUILT_IN[config.name].build(blueprint)

    def _trial(self, head: TorchObjective, seed: int = 0) -> tuple[torch.Tensor, torch.Tensor]:
        shape, lengths = (_TRIAL_ROWS, width(self._inputs.shapes)), list(self._inputs.sequences.values())
        inputs = torch.rand(shape, generator=torch.Generator().manual_seed(seed), requires_grad=True)
        outputs = self._forward(inputs, torch.tensor([lengths] * _TRIAL_ROWS))
        labels = (torch.arange(_TRIAL_ROWS) % 2.0)[:, None].repeat(1, self._labels)
        return head.loss(outputs, labels, torch.ones(_TRIAL_ROWS)), inputs

    def check_trainable(self) -> None:
        if isinstance(self.objective, OwnLossObjective):
            with rng.exclusive_rng(0), _plain_torch(), _float32_by_default():
                module_checks.check_loss_in_validation(self.module, lambda seed: self._trial(self.objective, seed)[0])

    def weights(self) -> Mapping[str, Floats]:
        return {name: parameter.numpy(force=True) for name, parameter in self._parameters.items()}

    def statistics(self) -> Mapping[str, StatisticsSpec]:
        return {name: tally.watched for name, tally in self._tallies.items()}

    def constants(self) -> str:
        frozen = [pair for pair in self.module.named_parameters() if not pair[1].requires_grad]
        tensors = [each.detach().contiguous().reshape(-1) for _, each in [*frozen, *self.module.named_buffers()]]
        return "".join(checksum(each.view(torch.uint8).numpy(force=True))[:8] for each in tensors)

    def load(self, weights: Sequence[Floats], moments: Sequence[Moments], training: bool) -> None:
        with _plain_torch():
            for mine, value in zip(self._parameters.values(), self._device.send(weights), strict=True):
                mine.data.copy_(value)
        for tally, stored in zip(self._tallies.values(), moments, strict=True):
            tally.assign(stored)
        if self.module.training != training:
            self.module.train(training)

    def gradients(self, rows: Floats, slices: Slices, dense: Sequence[Floats]) -> Gradients:
        results = parallel.parallel_map(partial(self._gradients, rows, slices, dense), range(len(slices.ranges)))
        pooled, losses, magnitudes, moments = zip(*results, strict=True)
        return Gradients(pooled, losses, magnitudes, list(zip(*moments, strict=True)))

    def _gradients(
        self, rows: Floats, slices: Slices, dense: Sequence[Floats], number: int
    ) -> tuple[Floats, float, float, Sequence[Moments | None]]:
        own, pooled = slice(*slices.ranges[number]), slices.lookup.pool(rows, slices.ranges[number])

        def compute(turn: AbstractContextManager[None]) -> tuple[Floats, list[Floats | None], Sequence[Moments | None]]:
            arrays: list[Array] = [
                pooled,
                slices.lengths[own],
                slices.examples.labels[own].copy(),
                slices.loss_weights[own],
            ]
            inputs, lengths, labels, shares = self._device.send(arrays)
            for tally in self._tallies.values():
                tally.clear()
            with turn:
                outputs = self._forward(inputs.requires_grad_(), lengths)
                loss = self.objective.loss(outputs, labels, shares)
            moments = [tally.seen for tally in self._tallies.values()]
            # Not backward(), which would add into .grad in whatever order the threads arrive.
            found = torch.autograd.grad(loss, [inputs, *self._parameters.values()], allow_unused=True)
            figures = torch.stack([loss.detach().float(), outputs.detach().abs().sum()])
            received = iter(self._device.receive([figures, *(each.to_dense() for each in found if each is not None)]))
            return next(received), [None if each is None else next(received) for each in found], moments

        if len(pooled):
            figures, found, moments = self._run(compute, partial(slices.seed, number))
        else:  # It had only negatives, and none was kept.
            figures, found, moments = np.zeros(2, np.float32), [None] * (1 + len(dense)), [None] * len(self._tallies)
        for target, gradient in zip(dense, found[1:], strict=True):
            target[number] = 0 if gradient is None else gradient
        return np.zeros_like(pooled) if found[0] is None else found[0], float(figures[0]), float(figures[1]), moments

    def outputs(self, rows: Floats, slices: Slices, with_losses: bool = False) -> Outputs:
        of_slice = partial(self._outputs, rows, slices, with_losses and isinstance(self.objective, OwnLossObjective))
        if len(slices.ranges) == 1:
            return Outputs(*of_slice(0))
        results = parallel.parallel_map(of_slice, range(len(slices.ranges)))
        return Outputs(*map(np.concatenate, zip(*results, strict=True)))

    def _outputs(self, rows: Floats, slices: Slices, with_losses: bool, number: int) -> list[Floats]:
        """Return the fields of one slice's `Outputs`."""
        examples = slice(*slices.ranges[number])
        pooled = slices.lookup.pool(rows, slices.ranges[number])
        if (
            self._whole and self._needs == RngIsolation.NOTHING and _is_plain()
        ):  # For one row, the guards outlast the model.
            with torch.inference_mode():
                outputs = self.module(Matrix(torch.from_numpy(pooled), self._inputs.shapes)).reshape(-1, self._labels)
                return [each.numpy() for each in self.objective.predict(outputs)]

        def compute(turn: AbstractContextManager[None]) -> list[Floats]:
            arrays: list[Array] = [pooled, slices.lengths[examples], slices.examples.labels[examples]]
            inputs, lengths, labels = self._device.send(arrays)
            with turn, torch.no_grad():
                outputs = self._forward(inputs, lengths)
                results = list(self.objective.predict(outputs))
                if with_losses and isinstance(self.objective, OwnLossObjective):
                    results.append(self.objective.losses_beside_constant(outputs, labels))
                return self._device.receive(results)

        return self._run(compute, partial(slices.seed, number))

    def _run(self, compute: Callable[[AbstractContextManager[None]], Result], seed: Callable[[], int]) -> Result:
        """A slice, beside others as far as the module allows. `compute` is given what guards its forward pass."""
        with _plain_torch():
            if self._needs == RngIsolation.FORWARD:
                return compute(rng.exclusive_rng(seed()))
            if self._needs == RngIsolation.NOTHING:
                if not self._own:
                    return compute(nullcontext())
                with rng.shared_rng():
                    before, result = rng.state(), compute(nullcontext())
                    if rng.state() == before:
                        return result
                self._needs = RngIsolation.EVERYTHING  # It draws after all, which it didn't in its trial.
            with rng.exclusive_rng(seed()), self._device.computing(seed()):
                return compute(nullcontext())

    def _forward(self, inputs: torch.Tensor, lengths: torch.Tensor) -> torch.Tensor:
        by_name = {name: lengths[:, n].long() for n, name in enumerate(self._inputs.sequences)}
        features = Matrix(inputs, self._inputs.shapes) if self._whole else Columns(inputs, self._inputs.shapes, by_name)
        if not self._own and inputs.is_cpu:  # The built-in models take any length, and padding costs them time.
            features.update({name: features[name][:, : max(int(each.max()), 1)] for name, each in by_name.items()})
        outputs, shape = self.module(features), (len(inputs), self._labels)
        if not isinstance(outputs, torch.Tensor) or tuple(outputs.shape) not in (shape, shape[:1] * (shape[1] == 1)):
            found = list(outputs.shape) if isinstance(outputs, torch.Tensor) else type(outputs).__name__
            raise InputError(f"The model must return one output a label, [rows, {shape[1]}], not {found}.")
        return outputs.reshape(shape).float()


class _SliceTally(RunningStats):
    """Takes the place of a GlobalNorm's own. A slice sees the store's statistics and itself, never another slice."""

    def __init__(self, norm: GlobalNorm) -> None:
        super().__init__(norm.num_features, 1, norm.max_count, None)
        self.watched, self._local = StatisticsSpec(norm.num_features, norm.max_count), threading.local()
        use_running_stats(norm, self)

    @property
    def seen(self) -> Moments:
        """By this thread, since it last cleared."""
        return getattr(self._local, "seen", self._unsent)

    def clear(self) -> None:
        self._local.seen = self._unsent

    def observe(self, batch: Moments, gather: Any = None) -> Moments:
        self._local.seen = self.seen.merged(batch)
        return self._synced.merged(batch, self._max_count)

    def sync(self, gather: Any = None) -> None:
        pass


class _TorchThreads:
    """The caller's setting, which is read when the first use of a network begins, as later ones would read 1."""

    lock = threading.Lock()
    users = 0
    of_caller = 1

    @classmethod
    def renew_lock(cls) -> None:
        cls.lock = threading.Lock()


os.register_at_fork(after_in_child=_TorchThreads.renew_lock)


@contextmanager
def one_torch_thread() -> Iterator[None]:
    """Around all use of a network, as `_plain_torch` changes the setting that new threads start with."""
    with _TorchThreads.lock:
        if not _TorchThreads.users:
            _TorchThreads.of_caller = torch.get_num_threads()
        _TorchThreads.users += 1
    try:
        yield
    finally:
        with _TorchThreads.lock:
            _TorchThreads.users -= 1
            torch.set_num_threads(_TorchThreads.of_caller)


def _is_plain() -> bool:
    return torch.get_num_threads() == 1 and not torch.is_autocast_enabled("cpu")


@contextmanager
def _plain_torch() -> Iterator[None]:
    """The same modes on every thread, whatever the caller's are."""
    if torch.get_num_threads() != 1:
        torch.set_num_threads(1)
    with torch.inference_mode(False), torch.enable_grad(), torch.autocast("cpu", enabled=False):
        yield


@contextmanager
def _float32_by_default() -> Iterator[None]:
    before = torch.get_default_dtype()
    torch.set_default_dtype(torch.float32)
    try:
        yield
    finally:
        torch.set_default_dtype(before)

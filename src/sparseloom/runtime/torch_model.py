"""A PyTorch module as a `ModelRuntime`: arrays in, arrays out, and safe to call from several threads."""

import inspect
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch

from sparseloom.arrays import Floats
from sparseloom.config.resolved import ModelConfig
from sparseloom.errors import InputError
from sparseloom.fs.files import checksum
from sparseloom.kernels import memory, parallel
from sparseloom.models.catalog import BUILT_IN, ModelContext, ModelFn
from sparseloom.models.features import Columns, Matrix
from sparseloom.models.shapes import width
from sparseloom.nn.norm import GlobalNorm, use_running_stats
from sparseloom.repro import seeds
from sparseloom.runtime import module_checks, rng
from sparseloom.runtime.base import Gradients, ModelRuntime, Slices, StatisticsSpec
from sparseloom.runtime.devices import Cpu
from sparseloom.runtime.module_checks import RngIsolation, Trial
from sparseloom.runtime.objectives import Outputs
from sparseloom.runtime.torch_modes import float32_by_default, is_plain, plain_torch
from sparseloom.runtime.torch_objective import OwnLossObjective, TorchObjective, objective_of, shape_or_type
from sparseloom.runtime.tree_sum import GradientsBySlice
from sparseloom.store.running_stats import RunningStats
from sparseloom.store.statistics import Moments

Result = TypeVar("Result")
Guard = AbstractContextManager[None]

_TRIAL_EXAMPLES = 8


class _SliceGradients(NamedTuple):
    """One slice's backward pass. A gradient is None where the loss doesn't depend on the tensor."""

    loss: float
    sum_abs_output: float
    grad_pooled: Floats | None
    grad_parameters: Sequence[Floats | None]
    moments: Sequence[Moments | None]


class TorchRuntime(ModelRuntime):
    """A built-in module, or a user's own. It is made on the CPU, so that it starts the same on any device."""

    objective: TorchObjective

    def __init__(self, config: ModelConfig, model_fn: ModelFn | None, device: Cpu | None = None) -> None:
        self.config = config
        self._device = device or Cpu()
        self._is_built_in = model_fn is None
        self._takes_matrix = self._is_built_in and not config.inputs.sequences
        self._isolation = RngIsolation.NOTHING

        with rng.exclusive_rng(int(seeds.stream(config.seed, "dense"))), plain_torch(), float32_by_default():
            self.module = _build_module(config, model_fn)
            module_checks.check_parts(self.module)
            self._norms = {
                name: _SliceRunningStats(part)
                for name, part in self.module.named_modules()
                if isinstance(part, GlobalNorm)
            }
            if not self._is_built_in:
                trial = partial(self._trial, objective_of(config, self.module, Cpu.torch_device))
                trial()  # Lazy modules make their parameters now.
                self._isolation = module_checks.dry_run(self.module, trial)
            self.module.to(self._device.torch_device)
            self.objective = objective_of(config, self.module, self._device.torch_device)

        if self._device.one_at_a_time:
            self._isolation = RngIsolation.EVERYTHING
        self._parameters = {name: tensor for name, tensor in self.module.named_parameters() if tensor.requires_grad}

    def weights(self) -> Mapping[str, Floats]:
        return {name: parameter.numpy(force=True) for name, parameter in self._parameters.items()}

    def statistics(self) -> Mapping[str, StatisticsSpec]:
        return {name: norm.spec for name, norm in self._norms.items()}

    def constants(self) -> str:
        if self._is_built_in:  # Theirs follow from the settings, and their fused steps have none.
            return ""
        frozen = [parameter for parameter in self.module.parameters() if not parameter.requires_grad]
        digests = []
        for tensor in (*frozen, *self.module.buffers()):
            as_bytes = tensor.detach().contiguous().reshape(-1).view(torch.uint8)
            digests.append(checksum(as_bytes.numpy(force=True))[:8])
        return "".join(digests)

    def check_trainable(self) -> None:
        if isinstance(self.objective, OwnLossObjective):
            with rng.exclusive_rng(0), plain_torch(), float32_by_default():
                module_checks.check_loss_in_validation(self.module, partial(self._trial, self.objective))

    def load(self, weights: Sequence[Floats], moments: Sequence[Moments], training: bool) -> None:
        with plain_torch():
            for parameter, value in zip(self._parameters.values(), self._device.send(weights), strict=True):
                parameter.data.copy_(value)
        for norm, stored in zip(self._norms.values(), moments, strict=True):
            norm.assign(stored)
        if self.module.training != training:
            self.module.train(training)

    def gradients(self, rows: Floats, slices: Slices, grad_dense: Sequence[Floats]) -> Gradients:
        grad_pooled = memory.empty(slices.lookup.shape, np.float32)
        by_slice = GradientsBySlice(grad_dense, len(slices.ranges))
        of_slice = partial(self._slice_gradients, rows, slices, grad_pooled, by_slice.arrays)
        results = parallel.parallel_map(of_slice, range(len(slices.ranges)))
        by_slice.add_up()
        return Gradients(
            bags=slices.lookup.gradients_of(grad_pooled),
            losses=[result.loss for result in results],
            sum_abs_outputs=[result.sum_abs_output for result in results],
            moments=list(zip(*(result.moments for result in results), strict=True)),
        )

    def outputs(self, rows: Floats, slices: Slices, with_losses: bool = False) -> Outputs:
        of_slice = partial(self._slice_outputs, rows, slices, with_losses)
        if len(slices.ranges) == 1:
            return of_slice(0)
        parts = parallel.parallel_map(of_slice, range(len(slices.ranges)))
        own_losses = [part.own_losses for part in parts if part.own_losses is not None]
        return Outputs(
            raw=np.concatenate([part.raw for part in parts]),
            predictions=np.concatenate([part.predictions for part in parts]),
            own_losses=np.concatenate(own_losses) if own_losses else None,
        )

    def _slice_gradients(
        self, rows: Floats, slices: Slices, grad_pooled: Floats, grad_dense: Sequence[Floats], index: int
    ) -> _SliceGradients:
        """Fill in one slice's part of `grad_pooled` and of `grad_dense`, and return the rest."""
        pooled = slices.lookup.pool(rows, slices.ranges[index])
        if len(pooled):
            result = self._isolated(partial(self._backward, pooled, slices, index), partial(slices.seed, index))
        else:  # It had only negatives, and none was kept.
            result = _SliceGradients(
                loss=0.0,
                sum_abs_output=0.0,
                grad_pooled=None,
                grad_parameters=[None] * len(grad_dense),
                moments=[None] * len(self._norms),
            )

        for by_slice, gradient in zip(grad_dense, result.grad_parameters, strict=True):
            by_slice[index] = 0 if gradient is None else gradient
        grad_pooled[slice(*slices.ranges[index])] = 0 if result.grad_pooled is None else result.grad_pooled
        return result._replace(grad_pooled=None, grad_parameters=[])  # So that their memory serves the next slice.

    def _backward(self, pooled: Floats, slices: Slices, index: int, forward_guard: Guard) -> _SliceGradients:
        examples = slice(*slices.ranges[index])
        inputs, lengths, labels, loss_weights = self._device.send(
            [pooled, slices.lengths[examples], slices.examples.labels[examples].copy(), slices.loss_weights[examples]]
        )
        for norm in self._norms.values():
            norm.begin_slice()
        shifts = [shift.requires_grad_() for shift in self._shifts(slices, examples)]
        with forward_guard:
            outputs = sum(shifts, self._forward(inputs.requires_grad_(), lengths))
            loss = self.objective.loss(outputs, labels, loss_weights)
        moments = [norm.of_slice for norm in self._norms.values()]

        # Not backward(), which would add into .grad in whatever order the threads arrive.
        gradients = torch.autograd.grad(loss, [inputs, *self._parameters.values(), *shifts], allow_unused=True)

        # Everything leaves the device in one copy.
        totals = torch.stack([loss.detach().float(), outputs.detach().abs().sum()])
        present = [gradient.to_dense() for gradient in gradients if gradient is not None]
        received = iter(self._device.receive([totals, *present]))
        loss_value, sum_abs_output = next(received).tolist()
        grad_pooled, *grad_parameters = (None if gradient is None else next(received) for gradient in gradients)
        if shifts:
            slices.shifts[examples] = grad_parameters.pop()
        return _SliceGradients(loss_value, sum_abs_output, grad_pooled, grad_parameters, moments)

    def _shifts(self, slices: Slices, examples: slice) -> Sequence[torch.Tensor]:
        """Return the one tensor that is added to some examples' outputs, or none."""
        return self._device.send([slices.shifts[examples].copy()]) if slices.shifts.size else []

    def _slice_outputs(self, rows: Floats, slices: Slices, with_losses: bool, index: int) -> Outputs:
        pooled = slices.lookup.pool(rows, slices.ranges[index])
        if self._takes_matrix and self._isolation == RngIsolation.NOTHING and is_plain() and not slices.shifts.size:
            return self._unguarded_outputs(pooled)

        def forward(guard: Guard) -> Outputs:
            examples = slice(*slices.ranges[index])
            inputs, lengths, labels = self._device.send(
                [pooled, slices.lengths[examples], slices.examples.labels[examples]]
            )
            with guard, torch.no_grad():
                outputs = sum(self._shifts(slices, examples), self._forward(inputs, lengths))
                fields = list(self.objective.predict(outputs))
                if with_losses and isinstance(self.objective, OwnLossObjective):
                    fields.append(self.objective.losses_beside_constant(outputs, labels))
                return Outputs(*self._device.receive(fields))

        return self._isolated(forward, partial(slices.seed, index))

    def _unguarded_outputs(self, pooled: Floats) -> Outputs:
        """Run a built-in model bare. For a request of one example, the guards would take longer than the model."""
        with torch.inference_mode():
            outputs = self.module(Matrix(torch.from_numpy(pooled), self.config.inputs.shapes))
            raw, predictions = self.objective.predict(outputs.reshape(-1, len(self.config.labels)))
            return Outputs(raw.numpy(), predictions.numpy())

    def _isolated(self, compute: Callable[[Guard], Result], seed: Callable[[], int]) -> Result:
        """Compute a slice, beside others as far as the module allows. `compute` is given its forward pass's guard."""
        with plain_torch():
            if self._isolation == RngIsolation.FORWARD:
                return compute(rng.exclusive_rng(seed()))

            if self._isolation == RngIsolation.NOTHING:
                if self._is_built_in:
                    return compute(nullcontext())
                with rng.shared_rng():
                    before = rng.state()
                    result = compute(nullcontext())
                    if rng.state() == before:
                        return result
                self._isolation = RngIsolation.EVERYTHING  # It draws after all, which it didn't in its trial.

            with rng.exclusive_rng(seed()), self._device.computing(seed()):
                return compute(nullcontext())

    def _forward(self, inputs: torch.Tensor, lengths: torch.Tensor) -> torch.Tensor:
        """Return [examples, labels], from the pooled matrix and the sequences' lengths, [examples, sequences]."""
        outputs = self.module(self._features(inputs, lengths))
        num_labels = len(self.config.labels)
        allowed_shapes: list[tuple[int, ...]] = [(len(inputs), num_labels)]
        if num_labels == 1:
            allowed_shapes.append((len(inputs),))
        if not isinstance(outputs, torch.Tensor) or tuple(outputs.shape) not in allowed_shapes:
            raise InputError(
                f"The model must return one output a label, [rows, {num_labels}], not {shape_or_type(outputs)}."
            )
        return outputs.reshape(len(inputs), num_labels).float()

    def _features(self, inputs: torch.Tensor, lengths: torch.Tensor) -> Columns:
        config = self.config.inputs
        if self._takes_matrix:
            return Matrix(inputs, config.shapes)
        lengths_by_name = {name: lengths[:, index].long() for index, name in enumerate(config.sequences)}
        features = Columns(inputs, config.shapes, lengths_by_name)
        if self._is_built_in and inputs.is_cpu:  # The built-in models take any length, and padding costs them time.
            for name, sequence_lengths in lengths_by_name.items():
                longest = max(int(sequence_lengths.max()), 1)
                features[name] = features[name][:, :longest]
        return features

    def _trial(self, objective: TorchObjective, seed: int = 0) -> Trial:
        """Take the loss of a few made-up examples, which are the same for the same seed."""
        config = self.config.inputs
        generator = torch.Generator().manual_seed(seed)
        inputs = torch.rand((_TRIAL_EXAMPLES, width(config.shapes)), generator=generator, requires_grad=True)
        lengths = torch.tensor([list(config.sequences.values())] * _TRIAL_EXAMPLES)
        outputs = self._forward(inputs, lengths)
        labels = (torch.arange(_TRIAL_EXAMPLES) % 2.0)[:, None].repeat(1, len(self.config.labels))
        return Trial(objective.loss(outputs, labels, torch.ones(_TRIAL_EXAMPLES)), inputs)


def _build_module(config: ModelConfig, model_fn: ModelFn | None) -> torch.nn.Module:
    shapes = dict(config.inputs.shapes)
    if model_fn is None:
        context = ModelContext(
            shapes=shapes,
            hidden=config.hidden or (),
            labels=len(config.labels),
            numeric=config.numeric_columns,
            tables=config.inputs.table_of,
        )
        return BUILT_IN[config.name].build(context)

    if config.hidden is None:
        return model_fn(shapes)
    try:
        inspect.signature(model_fn).bind(shapes, config.hidden)
    except TypeError:
        raise InputError(f"{config.name} takes no second argument, so it can't use --hidden. Leave that out.") from None
    return model_fn(shapes, config.hidden)


class _SliceRunningStats(RunningStats):
    """Takes the place of a `GlobalNorm`'s own. A slice sees the store's statistics and itself, never another slice."""

    def __init__(self, norm: GlobalNorm) -> None:
        super().__init__(norm.num_features, sync_every=1, max_count=norm.max_count, stored=None)
        self.spec = StatisticsSpec(norm.num_features, norm.max_count)
        self._no_moments = Moments.none(norm.num_features)
        self._store_moments = self._no_moments
        self._thread = threading.local()
        use_running_stats(norm, self)

    @property
    def of_slice(self) -> Moments:
        """What this thread has observed since `begin_slice`."""
        return getattr(self._thread, "observed", self._no_moments)

    def begin_slice(self) -> None:
        self._thread.observed = self._no_moments

    def assign(self, moments: Moments) -> None:
        super().assign(moments)
        self._store_moments = moments

    def observe(self, batch: Moments, gather: Any = None) -> Moments:
        self._thread.observed = self.of_slice.merged(batch)
        return self._store_moments.merged(batch, self.spec.max_count)

    def sync(self, gather: Any = None) -> None:
        """Do nothing, as the training step sends the slices' moments to the store."""

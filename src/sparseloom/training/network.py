"""A PyTorch module as the step loop sees it: arrays in, arrays out, and safe to call from several threads."""

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch

from sparseloom.checkpoint.files import checksum
from sparseloom.data.schema import Schema
from sparseloom.errors import InputError
from sparseloom.kernels.jit import Array, Floats
from sparseloom.models.catalog import BUILT_IN, Blueprint, Builder
from sparseloom.models.features import Columns, width
from sparseloom.nn.norm import GlobalNorm
from sparseloom.repro import seeds
from sparseloom.store.statistics import Moments, Tally
from sparseloom.training import turns, vetting
from sparseloom.training.computation import Gradients, Outputs, Slice, Watched
from sparseloom.training.devices import Cpu
from sparseloom.training.inputs import Inputs
from sparseloom.training.job import Job
from sparseloom.training.losses import Head
from sparseloom.training.vetting import Needs

Result = TypeVar("Result")

_TRIAL_ROWS = 8


class Network:
    """See `Computation`. The module is made on the CPU, so that it starts the same on any device."""

    def __init__(self, job: Job, schema: Schema, own: Builder | None, device: Cpu | None = None) -> None:
        self._inputs, self._labels, self._own = Inputs(job), len(schema.labels), own is not None
        self._device, self._needs = device or Cpu(), Needs.NOTHING
        with turns.alone(int(seeds.stream(job.seed, "dense"))), _plain_torch(), _float32_by_default():
            self.module = self._build(job, schema, own)
            vetting.check_parts(self.module)
            norms = {name: part for name, part in self.module.named_modules() if isinstance(part, GlobalNorm)}
            self._tallies = {name: _SliceTally(norm) for name, norm in norms.items()}
            head = partial(Head, job, schema, getattr(self.module, "loss", None))
            if own:
                trial = partial(self._trial, head(Cpu.place))
                trial()  # Lazy modules make their parameters now.
                self._needs = vetting.try_out(self.module, trial)
            self.module.to(self._device.place)
            self._head = head(self._device.place)
        if self._device.one_at_a_time:
            self._needs = Needs.EVERYTHING
        self._parameters = {name: each for name, each in self.module.named_parameters() if each.requires_grad}

    def _build(self, job: Job, schema: Schema, own: Builder | None) -> torch.nn.Module:
        shapes = dict(self._inputs.shapes)
        if own:
            return own(shapes, *(() if job.hidden is None else (job.hidden,)))
        numeric = [feature.name for feature in schema.features if feature.role == "numeric"]
        blueprint = Blueprint(shapes, job.hidden or (), self._labels, numeric, self._inputs.table_of)
        return BUILT_IN[job.model].build(blueprint)

    def _trial(self, head: Head) -> tuple[torch.Tensor, torch.Tensor]:
        shape, lengths = (_TRIAL_ROWS, width(self._inputs.shapes)), list(self._inputs.sequences.values())
        inputs = torch.rand(shape, generator=torch.Generator().manual_seed(0), requires_grad=True)
        outputs = self._forward(inputs, torch.tensor([lengths] * _TRIAL_ROWS))
        labels = (torch.arange(_TRIAL_ROWS) % 2.0)[:, None].repeat(1, self._labels)
        return head.loss(outputs, labels, torch.ones(_TRIAL_ROWS)), inputs

    def weights(self) -> Mapping[str, Floats]:
        return {name: parameter.numpy(force=True) for name, parameter in self._parameters.items()}

    def statistics(self) -> Mapping[str, Watched]:
        return {name: tally.watched for name, tally in self._tallies.items()}

    def parameters(self) -> list[str]:
        """The names of all its dense parameters in the store, statistics included."""
        return [*self._parameters, *self._tallies]

    def constants(self) -> str:
        """A digest of the tensors that aren't trained. Empty if there are none."""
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

    def gradients(self, rows: Floats, part: Slice) -> Gradients:
        pooled = part.lookup.pool(rows)

        def compute(turn: AbstractContextManager[None]) -> tuple[Floats, list[Floats | None], list[Moments]]:
            arrays: list[Array] = [pooled, part.lengths, part.examples.labels.copy(), part.shares]
            inputs, lengths, labels, shares = self._device.send(arrays)
            for tally in self._tallies.values():
                tally.clear()
            with turn:
                outputs = self._forward(inputs.requires_grad_(), lengths)
                loss = self._head.loss(outputs, labels, shares)
            moments = [tally.seen for tally in self._tallies.values()]
            # Not backward(), which would add into .grad in whatever order the threads arrive.
            found = torch.autograd.grad(loss, [inputs, *self._parameters.values()], allow_unused=True)
            figures = torch.stack([loss.detach().float(), outputs.detach().abs().sum()])
            received = iter(self._device.receive([figures, *(each.to_dense() for each in found if each is not None)]))
            return next(received), [None if each is None else next(received) for each in found], moments

        (loss, magnitude), (of_pooled, *of_dense), moments = self._run(compute, part.seed)
        of_rows = part.lookup.sum(np.zeros_like(pooled) if of_pooled is None else of_pooled)
        return Gradients(of_rows, of_dense, float(loss), float(magnitude), moments)

    def outputs(self, rows: Floats, part: Slice) -> Outputs:
        def compute(turn: AbstractContextManager[None]) -> Outputs:
            inputs, lengths = self._device.send([part.lookup.pool(rows), part.lengths])
            with turn, torch.no_grad():
                return Outputs(*self._device.receive(self._head.predict(self._forward(inputs, lengths))))

        return self._run(compute, part.seed)

    def _run(self, compute: Callable[[AbstractContextManager[None]], Result], seed: int) -> Result:
        """A slice, beside others as far as the module allows. `compute` is given what guards its forward pass."""
        with _plain_torch():
            if self._needs == Needs.FORWARD:
                return compute(turns.alone(seed))
            if self._needs == Needs.NOTHING:
                if not self._own:
                    return compute(nullcontext())
                with turns.together():
                    before, result = turns.state(), compute(nullcontext())
                    if turns.state() == before:
                        return result
                self._needs = Needs.EVERYTHING  # It draws after all, which it didn't in its trial.
            with turns.alone(seed), self._device.computing(seed):
                return compute(nullcontext())

    def _forward(self, inputs: torch.Tensor, lengths: torch.Tensor) -> torch.Tensor:
        by_name = {name: lengths[:, n].long() for n, name in enumerate(self._inputs.sequences)}
        features = Columns(inputs, self._inputs.shapes, by_name)
        if not self._own and inputs.is_cpu:  # The built-in models take any length, and padding costs them time.
            features.update({name: features[name][:, : max(int(each.max()), 1)] for name, each in by_name.items()})
        outputs, shape = self.module(features), (len(inputs), self._labels)
        if not isinstance(outputs, torch.Tensor) or tuple(outputs.shape) not in (shape, shape[:1] * (shape[1] == 1)):
            found = list(outputs.shape) if isinstance(outputs, torch.Tensor) else type(outputs).__name__
            raise InputError(f"The model must return one output a label, [rows, {shape[1]}], not {found}.")
        return outputs.reshape(shape).float()


class _SliceTally(Tally):
    """Takes the place of a GlobalNorm's own. A slice sees the store's statistics and itself, never another slice."""

    def __init__(self, norm: GlobalNorm) -> None:
        super().__init__(norm.num_features, 1, norm.max_count, None)
        self.watched, self._local = Watched(norm.num_features, norm.max_count), threading.local()
        norm._tally = self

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


@contextmanager
def one_torch_thread() -> Iterator[None]:
    """Around all use of a network, as `_plain_torch` changes a setting of the whole process."""
    before = torch.get_num_threads()
    try:
        yield
    finally:
        torch.set_num_threads(before)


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

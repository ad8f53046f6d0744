"""A PyTorch module as the step loop sees it: arrays in, arrays out, and safe to call from several threads."""

import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from sparseloom.checkpoint.files import checksum
from sparseloom.data.schema import Schema
from sparseloom.errors import InputError
from sparseloom.kernels.jit import Floats
from sparseloom.models.catalog import BUILT_IN, Builder
from sparseloom.models.features import Columns, Shapes
from sparseloom.repro import seeds
from sparseloom.training.computation import Gradients, Outputs, Slice
from sparseloom.training.job import Job

_GLOBAL_GENERATOR = threading.Lock()


class Network:
    """See `Computation`."""

    def __init__(self, job: Job, schema: Schema, own: Builder | None) -> None:
        self._shapes: Shapes = {name: (column.dim or job.dim,) for name, column in job.columns.items()}
        self._labels = schema.labels
        by_label = [(each.offset, each.scale, job.labels[each.name].weight) for each in schema.labels]
        self._offsets, self._scales, self._label_weights = torch.tensor(by_label, dtype=torch.float32, device="cpu").T
        with _GLOBAL_GENERATOR, torch.random.fork_rng(devices=[]), _plain_torch(), _float32_by_default():
            torch.default_generator.manual_seed(int(seeds.stream(job.seed, "dense")))
            build = own or BUILT_IN[job.model].build
            self.module = build(self._shapes, *(() if job.hidden is None else (job.hidden,)))
            if own:
                self._check_module()
        self._parameters = {name: each for name, each in self.module.named_parameters() if each.requires_grad}

    def _check_module(self) -> None:
        """Refuse a module whose result would depend on which thread computes which slice."""
        if not isinstance(self.module, torch.nn.Module):
            raise InputError(f"The model function must return a torch.nn.Module, not {type(self.module).__name__}.")
        inputs = torch.ones(2, sum(dim for (dim,) in self._shapes.values()))
        self._forward(inputs)  # Lazy modules make their parameters now.
        for name, parameter in self.module.named_parameters():
            if parameter.dtype != torch.float32 or not parameter.is_cpu:
                raise InputError(f'The parameter "{name}" must be float32 and on the CPU.')
        generator, buffers = torch.get_rng_state(), {name: each.clone() for name, each in self.module.named_buffers()}
        self._forward(inputs)
        if not torch.equal(generator, torch.get_rng_state()):
            raise InputError(
                "The model draws random numbers, as dropout does, so runs wouldn't repeat. Use --l2 instead."
            )
        for name, buffer in self.module.named_buffers():
            if not torch.equal(buffer, buffers[name]):
                raise InputError(f'The model changes "{name}" as it runs, as BatchNorm does. Use LayerNorm instead.')

    def parameters(self) -> Mapping[str, Floats]:
        return {name: parameter.detach().numpy() for name, parameter in self._parameters.items()}

    def constants(self) -> str:
        """A digest of the tensors that aren't trained. Empty if there are none."""
        frozen = [pair for pair in self.module.named_parameters() if not pair[1].requires_grad]
        tensors = [each.detach().contiguous().reshape(-1) for _, each in [*frozen, *self.module.named_buffers()]]
        return "".join(checksum(each.view(torch.uint8).numpy())[:8] for each in tensors)

    def load(self, values: Sequence[Floats], training: bool) -> None:
        for mine, value in zip(self.parameters().values(), values, strict=True):
            mine[...] = value
        if self.module.training != training:
            self.module.train(training)

    def gradients(self, rows: Floats, part: Slice) -> Gradients:
        with _plain_torch():
            inputs = torch.from_numpy(part.lookup.pool(rows)).requires_grad_()
            outputs = self._forward(inputs)
            loss = (
                self._losses(outputs, torch.tensor(part.examples.labels)) * torch.tensor(part.shares)[:, None]
            ).sum()
            # Not backward(), which would add into .grad in whatever order the threads arrive.
            pooled, *dense = torch.autograd.grad(loss, [inputs, *self._parameters.values()], allow_unused=True)
            of_rows = part.lookup.sum(np.zeros(inputs.shape, np.float32) if pooled is None else pooled.numpy())
            of_dense = [None if each is None else each.numpy() for each in dense]
            return Gradients(of_rows, of_dense, loss.item(), outputs.detach().abs().sum().item())

    def outputs(self, rows: Floats, part: Slice) -> Outputs:
        with _plain_torch(), torch.no_grad():
            outputs = self._offsets + self._scales * self._forward(torch.from_numpy(part.lookup.pool(rows)))
            binary = torch.tensor([label.task == "binary" for label in self._labels])
            return Outputs(outputs.numpy(), torch.where(binary, outputs.sigmoid(), outputs).numpy())

    def _forward(self, inputs: torch.Tensor) -> torch.Tensor:
        outputs, shape = self.module(Columns(inputs, self._shapes)), (len(inputs), len(self._labels))
        if not isinstance(outputs, torch.Tensor) or tuple(outputs.shape) not in (shape, shape[:1] * (shape[1] == 1)):
            found = list(outputs.shape) if isinstance(outputs, torch.Tensor) else type(outputs).__name__
            raise InputError(f"The model must return one output a label, [rows, {shape[1]}], not {found}.")
        return outputs.reshape(shape)

    def _losses(self, outputs: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        """[rows, labels], with 0 where a label is blank."""
        known, labels = ~labels.isnan(), labels.nan_to_num()
        own: Any = getattr(self.module, "loss", None)
        if own is not None:
            losses: torch.Tensor = own(self._offsets + self._scales * outputs, labels)
            if losses.shape != labels.shape:
                raise InputError(f"The model's loss must return [rows, labels] values, not {list(losses.shape)}.")
        else:
            columns = [
                torch.nn.functional.binary_cross_entropy_with_logits(output + each.offset, label, reduction="none")
                if each.task == "binary"
                else (output - (label - each.offset) / each.scale) ** 2
                for each, output, label in zip(self._labels, outputs.unbind(1), labels.unbind(1), strict=True)
            ]
            losses = torch.stack(columns, dim=1)
        return torch.mul(losses, known * self._label_weights)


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

"""Where the dense model computes, and how arrays get there and back."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch

from sparseloom.arrays import Array, Floats
from sparseloom.errors import InputError
from sparseloom.repro import switches

_FLOATS_A_BLOCK = 64  # cuBLAS picks its kernels by alignment, up to 256 bytes.


class Cpu:
    """Nothing has to cross, and slices run side by side."""

    place = torch.device("cpu")
    one_at_a_time = False

    def send(self, arrays: Sequence[Array]) -> list[torch.Tensor]:
        """As float32."""
        return [torch.from_numpy(np.asarray(each, np.float32)) for each in arrays]

    def receive(self, tensors: Sequence[torch.Tensor]) -> list[Floats]:
        return [each.detach().numpy() for each in tensors]

    @contextmanager
    def computing(self, seed: int) -> Iterator[None]:
        yield


class CudaDevice(Cpu):
    """A device with memory of its own. A call's arrays cross in one copy, through pinned memory."""

    one_at_a_time = True

    def __init__(self, place: torch.device) -> None:
        self.place, self._is_gpu = place, place.type == "cuda"

    def send(self, arrays: Sequence[Array]) -> list[torch.Tensor]:
        sizes = [-(-each.size // _FLOATS_A_BLOCK) * _FLOATS_A_BLOCK for each in arrays]
        # PyTorch reuses pinned buffers, and not before a copy out of one has finished.
        staging = torch.empty(sum(sizes), dtype=torch.float32, device="cpu", pin_memory=self._is_gpu)
        for array, part in zip(arrays, staging.split_with_sizes(sizes), strict=True):
            part.numpy()[: array.size] = array.reshape(-1)
        parts = staging.to(self.place, non_blocking=True, copy=True).split_with_sizes(sizes)
        # Not views: they would share a version counter, and autograd would take a change to one for a change to all.
        return [part[: array.size].view(array.shape).data for array, part in zip(arrays, parts, strict=True)]

    def receive(self, tensors: Sequence[torch.Tensor]) -> list[Floats]:
        flat = torch.cat([each.detach().reshape(-1).float() for each in tensors])
        staging = torch.empty(len(flat), dtype=torch.float32, device="cpu", pin_memory=self._is_gpu)
        parts = staging.copy_(flat).split_with_sizes([each.numel() for each in tensors])  # This copy waits.
        return [part.numpy().reshape(each.shape) for part, each in zip(parts, tensors, strict=True)]

    @contextmanager
    def computing(self, seed: int) -> Iterator[None]:
        """With deterministic algorithms and a seeded generator. The caller's settings come back afterwards."""
        gpus = [self.place.index] if self._is_gpu else []
        with switches.applied(switches.of_torch(torch)), torch.random.fork_rng(gpus), torch.cuda.device([*gpus, -1][0]):
            if self._is_gpu:
                torch.cuda.manual_seed(seed)
            try:
                with torch.autocast("cuda", enabled=False):
                    yield
            except torch.OutOfMemoryError:
                raise InputError("The GPU is out of memory. Lower --slice-size or the model's size.") from None
            except RuntimeError as error:
                if "deterministic implementation" not in str(error):
                    raise
                cause = str(error).split(", but")[0]
                raise InputError(f"On this device, {cause}. Use another operation, or --device cpu.") from None


def require_gpu() -> None:
    if not torch.cuda.is_available():
        why = "PyTorch finds none" if torch.version.cuda else f"this PyTorch ({torch.__version__}) has no CUDA"
        raise InputError(f"--device cuda needs a GPU, and {why}. Use --device cpu.")


def gpu(worker: int = 0) -> CudaDevice:
    """Workers take the visible GPUs in turn."""
    require_gpu()
    if os.environ.get(switches.CUBLAS) not in switches.CUBLAS_CHOICES:
        os.environ[switches.CUBLAS] = switches.CUBLAS_CHOICES[0]
    return CudaDevice(torch.device("cuda", worker % torch.cuda.device_count()))

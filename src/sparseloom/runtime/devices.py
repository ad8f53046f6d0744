"""Where the dense model computes, and how arrays get there and back."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch

from sparseloom.arrays import Array, Floats, ceil_div
from sparseloom.errors import InputError
from sparseloom.repro import switches

_ALIGNMENT_FLOATS = 64  # cuBLAS picks its kernels by alignment, up to 256 bytes.
_NO_GPU = -1  # For this, `torch.cuda.device` does nothing.


class Cpu:
    """The default device. Nothing has to be copied, and slices run side by side."""

    torch_device = torch.device("cpu")
    one_at_a_time = False

    def send(self, arrays: Sequence[Array]) -> list[torch.Tensor]:
        """Return the arrays as float32 tensors on the device."""
        return [torch.from_numpy(np.asarray(array, np.float32)) for array in arrays]

    def receive(self, tensors: Sequence[torch.Tensor]) -> list[Floats]:
        """Return the device's tensors as arrays."""
        return [tensor.detach().numpy() for tensor in tensors]

    @contextmanager
    def computing(self, seed: int) -> Iterator[None]:
        """Set the device up for one slice, which has it to itself."""
        yield


class CudaDevice(Cpu):
    """A device with memory of its own. A call's arrays cross in one copy, through pinned memory."""

    one_at_a_time = True

    def __init__(self, torch_device: torch.device) -> None:
        self.torch_device = torch_device
        self._is_gpu = torch_device.type == "cuda"

    def send(self, arrays: Sequence[Array]) -> list[torch.Tensor]:
        padded_sizes = [ceil_div(array.size, _ALIGNMENT_FLOATS) * _ALIGNMENT_FLOATS for array in arrays]
        staging = self._staging_buffer(sum(padded_sizes))
        for array, part in zip(arrays, staging.split_with_sizes(padded_sizes), strict=True):
            part.numpy()[: array.size] = array.reshape(-1)

        parts = staging.to(self.torch_device, non_blocking=True, copy=True).split_with_sizes(padded_sizes)
        # Not views: they would share a version counter, and autograd would take a change to one for a change to all.
        return [part[: array.size].view(array.shape).data for array, part in zip(arrays, parts, strict=True)]

    def receive(self, tensors: Sequence[torch.Tensor]) -> list[Floats]:
        flat = torch.cat([tensor.detach().reshape(-1).float() for tensor in tensors])
        staging = self._staging_buffer(len(flat))
        staging.copy_(flat)  # This copy waits for the device.
        parts = staging.split_with_sizes([tensor.numel() for tensor in tensors])
        return [part.numpy().reshape(tensor.shape) for part, tensor in zip(parts, tensors, strict=True)]

    @contextmanager
    def computing(self, seed: int) -> Iterator[None]:
        """Use deterministic algorithms and a seeded generator. The caller's settings come back afterwards."""
        index = self.torch_device.index if self._is_gpu else _NO_GPU
        with (
            switches.applied(switches.of_torch(torch)),
            torch.random.fork_rng([index] if self._is_gpu else []),
            torch.cuda.device(index),
            _explaining_failures(),
            torch.autocast("cuda", enabled=False),
        ):
            if self._is_gpu:
                torch.cuda.manual_seed(seed)
            yield

    def _staging_buffer(self, size: int) -> torch.Tensor:
        # PyTorch reuses pinned buffers, and not before a copy out of one has finished.
        return torch.empty(size, dtype=torch.float32, device="cpu", pin_memory=self._is_gpu)


def require_gpu() -> None:
    """Refuse --device cuda on a machine where PyTorch has no GPU."""
    if not torch.cuda.is_available():
        why = "PyTorch finds none" if torch.version.cuda else f"this PyTorch ({torch.__version__}) has no CUDA"
        raise InputError(f"--device cuda needs a GPU, and {why}. Use --device cpu.")


def gpu(worker: int = 0) -> CudaDevice:
    """Return a worker's GPU. Workers take the visible ones in turn."""
    require_gpu()
    if os.environ.get(switches.CUBLAS) not in switches.CUBLAS_CHOICES:
        os.environ[switches.CUBLAS] = switches.CUBLAS_CHOICES[0]
    return CudaDevice(torch.device("cuda", worker % torch.cuda.device_count()))


@contextmanager
def _explaining_failures() -> Iterator[None]:
    """Turn the GPU's failures that a user can mend into errors that say how."""
    try:
        yield
    except torch.OutOfMemoryError:
        raise InputError("The GPU is out of memory. Lower --slice-size or the model's size.") from None
    except RuntimeError as error:
        if "deterministic implementation" not in str(error):
            raise
        cause = str(error).split(", but")[0]
        raise InputError(f"On this device, {cause}. Use another operation, or --device cpu.") from None

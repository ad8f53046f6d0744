"""The dense part of a model as ONNX."""

import io
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout

import numpy as np
import torch

from sparseloom.arrays import Array
from sparseloom.config.resolved import InputConfig
from sparseloom.errors import InputError, missing_extra
from sparseloom.models.features import Columns
from sparseloom.models.shapes import width
from sparseloom.runtime.torch_model import TorchRuntime

try:
    import onnxruntime
    import onnxscript  # noqa: F401
except ImportError:
    raise missing_extra("sparseloom export", "export") from None

OPSET = 18
_TRACED_BATCH_SIZE = 5
_CHECKED_BATCH_SIZES = (1, 2, 131)
_ADVICE = "See the manual's page on serving for what can be exported. `sparseloom serve` takes any model."

_GraphInputs = dict[str, torch.Tensor]
"""`embedded`, [examples, width], and for a model with padded sequences `lengths`, [examples, sequences]."""


class _ExportedModule(torch.nn.Module):
    """The whole graph: from the embedded columns, side by side, to predictions."""

    def __init__(self, runtime: TorchRuntime) -> None:
        super().__init__()
        self.model = runtime.module
        self._objective = runtime.objective
        self._num_labels = len(runtime.config.labels)
        self._inputs = runtime.config.inputs

    def forward(self, embedded: torch.Tensor, lengths: torch.Tensor | None = None) -> torch.Tensor:
        lengths_by_name = {}
        if lengths is not None:
            lengths_by_name = dict(zip(self._inputs.sequences, lengths.unbind(1), strict=True))
        outputs = self.model(Columns(embedded, self._inputs.shapes, lengths_by_name))
        _, predictions = self._objective.predict(outputs.reshape(-1, self._num_labels).float())
        return predictions


def to_onnx(runtime: TorchRuntime, name: str) -> bytes:
    """Return a model's graph, once it has been run and gives what PyTorch does for several batch sizes.

    `name` is what the user calls the model, for errors.
    """
    module = _ExportedModule(runtime).eval()
    traced_sample = _random_inputs(runtime.config.inputs, _TRACED_BATCH_SIZE)
    samples = [_random_inputs(runtime.config.inputs, batch_size) for batch_size in _CHECKED_BATCH_SIZES]
    try:
        graph = _trace(module, traced_sample)
        graph_predictions = _run_graph(graph, samples)
    except Exception as error:
        raise InputError(f"The model {name} can't be written as ONNX: {_cause_of(error)}. {_ADVICE}") from None

    for sample, actual in zip(samples, graph_predictions, strict=True):
        with torch.no_grad():
            expected = module(**sample).numpy()
        if not _agree(actual, expected):
            raise InputError(f"As ONNX, the model {name} gives other predictions than it does in PyTorch. {_ADVICE}")
    return graph


def _trace(module: torch.nn.Module, sample: _GraphInputs) -> bytes:
    with _quietly(), torch.no_grad():
        program = torch.onnx.export(
            module,
            tuple(sample.values()),
            input_names=list(sample),
            output_names=["predictions"],
            dynamic_shapes=[{0: "rows"} for _ in sample],
            opset_version=OPSET,
            dynamo=True,
            verbose=False,
        )
    assert program is not None
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # Stack traces, with this machine's paths.
    graph: bytes = program.model_proto.SerializeToString()
    return graph


def _run_graph(graph: bytes, samples: list[_GraphInputs]) -> list[Array]:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 4  # Only fatal errors.
    session = onnxruntime.InferenceSession(graph, options, providers=["CPUExecutionProvider"])
    results = []
    for sample in samples:
        [predictions] = session.run(None, {name: tensor.numpy() for name, tensor in sample.items()})
        results.append(predictions)
    return results


def _agree(actual: Array, expected: Array) -> bool:
    if actual.shape != expected.shape:
        return False
    return np.allclose(actual, expected, rtol=1e-3, atol=1e-4 * np.abs(expected).max())


def _cause_of(error: Exception) -> str:
    """Return the first paragraph of the exporter's complaint, as one short line."""
    first_paragraph = str(error.__cause__ or error).strip().split("\n\n")[0]
    return " ".join(first_paragraph.split())[:300].rstrip(".")


def _random_inputs(inputs: InputConfig, batch_size: int) -> _GraphInputs:
    """Return made-up inputs, in which a sequence has zeros beyond its length, as a real one has."""
    generator = torch.Generator().manual_seed(batch_size)
    embedded = 0.1 * torch.randn((batch_size, width(inputs.shapes)), generator=generator)
    if not inputs.sequences:
        return {"embedded": embedded}

    columns = Columns(embedded, inputs.shapes)  # Views of `embedded`.
    all_lengths = []
    for name, max_length in inputs.sequences.items():
        lengths = torch.randint(max_length + 1, (batch_size,), generator=generator)
        is_padding = torch.arange(max_length) >= lengths[:, None]
        columns[name][is_padding] = 0
        all_lengths.append(lengths)
    return {"embedded": embedded, "lengths": torch.stack(all_lengths, dim=1)}


@contextmanager
def _quietly() -> Iterator[None]:
    """Silence the exporter, which logs, warns and prints whole graphs, none of which a user can act on."""
    disabled_level = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(disabled_level)

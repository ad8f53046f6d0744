"""The dense part of a model as ONNX."""

import io
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout

import numpy as np
import torch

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
_TRACED_ROWS, _CHECKED_ROWS = 5, (1, 2, 131)


class _Whole(torch.nn.Module):
    """From the embedded columns, side by side, to predictions."""

    def __init__(self, network: TorchRuntime, inputs: InputConfig) -> None:
        super().__init__()
        self.model, self._head, self._labels, self._inputs = (
            network.module,
            network.objective,
            len(network.config.labels),
            inputs,
        )

    def forward(self, embedded: torch.Tensor, lengths: torch.Tensor | None = None) -> torch.Tensor:
        by_name = {} if lengths is None else dict(zip(self._inputs.sequences, lengths.unbind(1), strict=True))
        outputs = self.model(Columns(embedded, self._inputs.shapes, by_name))
        return self._head.predict(outputs.reshape(-1, self._labels).float())[1]


def to_onnx(network: TorchRuntime, inputs: InputConfig, name: str) -> bytes:
    """It has been run, and gives what PyTorch does for several numbers of rows."""
    whole, example = _Whole(network, inputs).eval(), _made_up(inputs, _TRACED_ROWS)
    advice = "See the manual's page on serving for what can be exported. `sparseloom serve` takes any model."
    try:
        with _quietly(), torch.no_grad():
            program = torch.onnx.export(
                whole,
                tuple(example.values()),
                input_names=list(example),
                output_names=["predictions"],
                dynamic_shapes=[{0: "rows"} for _ in example],
                opset_version=OPSET,
                dynamo=True,
                verbose=False,
            )
        assert program is not None
        for node in program.model.graph.all_nodes():
            node.metadata_props.clear()  # Stack traces, with this machine's paths.
        data: bytes = program.model_proto.SerializeToString()
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, 4
        session = onnxruntime.InferenceSession(data, options, providers=["CPUExecutionProvider"])
        samples = [_made_up(inputs, rows) for rows in _CHECKED_ROWS]
        found = [session.run(None, {key: each.numpy() for key, each in sample.items()})[0] for sample in samples]
    except Exception as error:
        cause = " ".join(str(error.__cause__ or error).strip().split("\n\n")[0].split())[:300]
        raise InputError(f"The model {name} can't be written as ONNX: {cause.rstrip('.')}. {advice}") from None
    for sample, actual in zip(samples, found, strict=True):
        with torch.no_grad():
            expected = whole(**sample).numpy()
        if actual.shape != expected.shape or not np.allclose(actual, expected, 1e-3, 1e-4 * np.abs(expected).max()):
            raise InputError(f"As ONNX, the model {name} gives other predictions than it does in PyTorch. {advice}")
    return data


def _made_up(inputs: InputConfig, rows: int) -> dict[str, torch.Tensor]:
    generator = torch.Generator().manual_seed(rows)
    embedded = 0.1 * torch.randn((rows, width(inputs.shapes)), generator=generator)
    columns, lengths = Columns(embedded, inputs.shapes), []
    for name, most in inputs.sequences.items():
        lengths.append(torch.randint(most + 1, (rows,), generator=generator))
        columns[name][torch.arange(most) >= lengths[-1][:, None]] = 0
    return {"embedded": embedded} | ({"lengths": torch.stack(lengths, dim=1)} if lengths else {})


@contextmanager
def _quietly() -> Iterator[None]:
    """The exporter logs, warns and prints whole graphs, none of which a user can act on."""
    before = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(before)

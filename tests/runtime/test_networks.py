"""The fused networks against autograd, in float64, on their PyTorch modules."""

import json
import math
import shutil
import subprocess
import sys
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
import torch
from support import assert_same_bits, train

import sparseloom as sl
from sparseloom.config.resolved import ModelConfig
from sparseloom.data.loader import encode_all
from sparseloom.data.source import Source
from sparseloom.inference.model import scorer_of
from sparseloom.kernels import memory, parallel
from sparseloom.models.features import Columns
from sparseloom.runtime.fused.models import NETWORKS
from sparseloom.runtime.fused.runtime import FusedRuntime
from sparseloom.runtime.inputs import Inputs
from sparseloom.runtime.torch_model import TorchRuntime
from sparseloom.runtime.tree_sum import TreeSum

SIZES = [300, 0, 1, 299, 100]
EXAMPLES = sum(SIZES)
RAGGED = {
    "numeric": "price,age",
    "sequence": "history:c1",
    "columns": {"price": {"transform": "log"}, "c3": {"table": "c2"}},
}


@cache
def data_of(task, ragged):
    """Ids that repeat much, little and hardly at all. Ragged data adds each kind of field that isn't one plain id."""
    rng = np.random.default_rng(0)
    columns = {f"c{n}": rng.integers(size, size=EXAMPLES) for n, size in enumerate([2, 20, 20, 30, 300, 3000, 150])}
    if ragged:
        columns["tags"] = [rng.integers(9, size=rng.integers(4)).tolist() for _ in range(EXAMPLES)]
        columns["price"] = rng.random(EXAMPLES) * 9
        columns["history"] = [rng.integers(20, size=rng.integers(6)).tolist() for _ in range(EXAMPLES)]
        columns["age"] = rng.integers(90, size=EXAMPLES)
        for name, size, share in (("often_blank", 3, 0.4), ("seldom_blank", 3000, 0.05), ("late", 3, 0)):
            columns[name] = pa.array(rng.integers(size, size=EXAMPLES), mask=rng.random(EXAMPLES) < share)
        columns["late"] = pa.array(columns["late"].to_numpy(), mask=np.arange(EXAMPLES) <= SIZES[0])
    else:
        columns |= {f"d{n}": rng.integers(40, size=EXAMPLES) for n in range(12)}
    label = rng.integers(2, size=EXAMPLES) if task == "binary" else rng.normal(50, 9, EXAMPLES)
    return pa.table({"label": label, **columns})


class Case:
    """A model with made-up rows and weights, and a batch for it."""

    def __init__(self, model, task="binary", ragged=True, slice_size=512, **options):
        data = data_of(task, ragged)
        options = (RAGGED if ragged else {}) | options
        options.setdefault("features", data.column_names[1:])
        ids = [name for name in data.column_names[1:] if pa.types.is_integer(data[name].type)]
        options["categorical"] = [
            name for name in ids if name in options["features"] and name not in options.get("numeric", "")
        ]
        options["labels"] = {"label": {"weight": 1.5}}
        trained = scorer_of(train(data, model=model, max_steps=1, epochs=1, publish_anyway=True, **options))
        self.config = replace(ModelConfig.of(trained.job, trained.schema), slice_size=slice_size)
        self.runtime = FusedRuntime(self.config)
        [self.examples] = encode_all(Source(data), trained.schema)
        rng = np.random.default_rng(1)
        self.loss_weights = rng.random(EXAMPLES, np.float32)
        self.weights = {
            name: values + rng.normal(0, 0.02, values.shape).astype(np.float32)
            for name, values in self.runtime.weights().items()
        }

    def batch(self, sizes, first=0):
        """Some slices, and rows that follow from their ids."""
        stop = first + sum(sizes)
        examples = self.examples.part(first, stop)
        slices = Inputs(self.config.inputs).slices(examples, sizes, self.loss_weights[first:stop], int)
        unique_ids = slices.lookup.unique_ids
        rows = unique_ids.new_values()
        for t, dim in enumerate(unique_ids.dims):
            ids = unique_ids.ids[unique_ids.id_offsets[t] : unique_ids.id_offsets[t + 1]]
            phases = (ids % np.uint64(9973))[:, None] + t
            unique_ids.rows(rows, t)[:] = 0.3 * np.sin(phases * np.sqrt(2 + np.arange(dim)))
        return rows, slices._replace(model_plan=self.runtime.plan(slices))

    def gradients(self, rows, slices):
        grad_dense = [np.full_like(values, np.nan) for values in self.weights.values()]
        self.runtime.load(list(self.weights.values()), [], training=True)
        return self.runtime.gradients(rows, slices, grad_dense), grad_dense

    def outputs(self, rows, slices):
        self.runtime.load(list(self.weights.values()), [], training=False)
        return self.runtime.outputs(rows, slices)


@pytest.fixture(autouse=True)
def poisoned_memory(monkeypatch):
    """Fill new floats with NaN, so that a kernel can't get by on what happens to be there."""
    empty = memory.empty

    def poisoned(shape, dtype):
        array = empty(shape, dtype)
        if array.dtype == np.float32:
            array[...] = np.nan
        return array

    monkeypatch.setattr(memory, "empty", poisoned)


def assert_close(actual, expected):
    expected = torch.as_tensor(expected).detach().reshape(-1).numpy()
    np.testing.assert_allclose(np.ravel(actual), expected, rtol=2e-4, atol=1e-5 * np.abs(expected).max())


def check_against_autograd(case):
    rows, slices = case.batch(SIZES)
    found, grad_dense = case.gradients(rows, slices)
    predicted = case.outputs(rows, slices)

    module = TorchRuntime(case.config, None).module.double()
    assert [name for name, _ in module.named_parameters()] == list(case.weights)
    module.load_state_dict({name: torch.tensor(values) for name, values in case.weights.items()})
    lookup = slices.lookup
    matrix = torch.tensor(lookup.pool(rows)).double().requires_grad_()
    outputs = module(Columns(matrix, case.config.inputs.shapes))
    [label] = case.config.labels
    labels = torch.tensor(case.examples.labels[:, 0]).double()
    raw = label.offset + label.scale * outputs
    if label.task == "binary":
        losses = torch.nn.functional.binary_cross_entropy_with_logits(raw, labels, reduction="none")
    else:
        losses = ((raw - labels) / label.scale) ** 2
    losses = 1.5 * torch.tensor(case.loss_weights) * losses

    assert_close(predicted.raw, raw)
    assert_close(predicted.predictions, raw.sigmoid() if label.task == "binary" else raw)
    assert_close(found.losses, torch.stack([part.sum() for part in losses.split(SIZES)]))
    assert_close(found.sum_abs_outputs, torch.stack([part.sum() for part in outputs.abs().split(SIZES)]))
    grad_matrix, *expected_dense = torch.autograd.grad(losses.sum(), [matrix, *module.parameters()])
    for actual, expected in zip(grad_dense, expected_dense, strict=True):
        assert_close(actual, expected)
    by_id = lookup.gradients(found.bags, rows).gradients
    expected_by_id = lookup.backward(grad_matrix.float().numpy()).gradients
    for t in range(len(lookup.unique_ids.tables)):
        assert_close(lookup.unique_ids.rows(by_id, t), lookup.unique_ids.rows(expected_by_id, t))
    assert grad_matrix.abs().max() / 2 <= found.bags.max_abs < math.inf


@pytest.mark.parametrize("model", NETWORKS)
@pytest.mark.parametrize(
    "options",
    [
        {"dim": 16},
        {"dim": 16, "hidden": [96, 32], "task": "regression", "ragged": False},
        {"dim": 3, "hidden": [1], "slice_size": 128},  # A slice is then several blocks.
        {"dim": 8, "hidden": [], "ragged": False},
        {"dim": 70, "hidden": [331, 45, 7], "task": "regression"},
    ],
    ids=["defaults", "one-hot", "tiny", "no-layers", "odd-sizes"],
)
def test_the_loss_its_gradients_and_the_predictions(model, options):
    check_against_autograd(Case(model, **options))


@pytest.mark.parametrize("model", ["wide-deep", "dcnv2"])
def test_columns_of_unequal_dims(model):
    dims = {"c0": 1, "c4": 37, "c5": 5, "tags": 19, "often_blank": 2}
    check_against_autograd(Case(model, dim=8, columns={name: {"dim": dim} for name, dim in dims.items()}))


@pytest.mark.parametrize("model", NETWORKS)
@pytest.mark.parametrize("options", [{"features": "c4"}, {"features": "c1,c4", "numeric": "c1,c4"}], ids=str)
def test_one_column_or_only_numbers(model, options):
    check_against_autograd(Case(model, ragged=False, dim=5, **options))


@pytest.mark.parametrize("model", NETWORKS)
def test_a_slice_has_the_same_bits_alone_and_slices_are_added_in_the_tree(model):
    case = Case(model, slice_size=128)
    sizes = [90, 200, 0, 130, 50, 60, 170]
    with parallel.limit(3):
        together, grad_dense = case.gradients(*case.batch(sizes))
    alone = [case.gradients(*case.batch([size], first=sum(sizes[:s]))) for s, size in enumerate(sizes)]
    assert together.losses == [found.losses[0] for found, _ in alone]
    for index, actual in enumerate(grad_dense):
        assert_same_bits(actual, TreeSum(gradients[index] for _, gradients in alone).total())


@pytest.mark.parametrize("model", NETWORKS)
def test_a_prediction_has_the_same_bits_in_any_company(model):
    case = Case(model)
    together = case.outputs(*case.batch([512, 188])).raw
    for first, count in ((0, 1), (131, 7), (505, 150), (699, 1)):
        assert_same_bits(case.outputs(*case.batch([count], first)).raw, together[first : first + count])


@pytest.mark.parametrize("model", NETWORKS)
def test_a_row_that_is_not_finite_shows_in_the_loss_and_in_the_gradients_bound(model):
    case = Case(model, ragged=False)
    rows, slices = case.batch(SIZES)
    rows[1] = np.nan
    found, _ = case.gradients(rows, slices)
    assert math.isnan(sum(found.losses))
    assert math.isnan(found.bags.max_abs)


def test_they_never_load_pytorch(clicks_csv, tmp_path):
    script = """
import sys
import sparseloom as sl
for model in ("lr", "fm", "deepfm", "wide-deep", "dcnv2", "dlrm"):
    sl.train(sys.argv[1], model=model, epochs=1, out=model, quiet=True)
    auc = sl.load(model).evaluate(sys.argv[1])["auc"]
    assert auc > 0.6, (model, auc)
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script, clicks_csv], cwd=tmp_path, check=True)


@pytest.mark.parametrize("model", ["wide-deep", "dcnv2", "dlrm"])
def test_a_run_that_pytorch_trained_in_format_1_predicts_and_resumes(model, tmp_path, monkeypatch):
    formats = Path(__file__).parents[1] / "formats"
    expected = json.loads((formats / "v1_networks/expected.json").read_text())[model]
    run = shutil.copytree(formats / "v1_networks" / model, tmp_path / "run")
    monkeypatch.chdir(formats / "v1")
    np.testing.assert_allclose(sl.load(run).predict("rows.csv")[:20], expected["predictions"], atol=1e-6)
    resumed = sl.train("rows.csv", config=run / "settings.toml", out=run, epochs=3, quiet=True)
    np.testing.assert_allclose(resumed.predict("rows.csv")[:20], expected["predictions_after_3_epochs"], atol=1e-4)

"""The kernels of `lr` and `fm` against autograd, in float64, on the model's formula written pair by pair."""

import subprocess
import sys

import numpy as np
import pyarrow as pa
import pytest
import torch
from support import train

import sparseloom as sl
from sparseloom.data.feed import encode_all
from sparseloom.data.source import Source
from sparseloom.models.interactions import interactions
from sparseloom.training.fused import Fused
from sparseloom.training.inputs import Inputs

ROWS, SIZES = 700, [300, 0, 299, 101]


def formula(matrix, dim):
    vectors = matrix.unflatten(1, (-1, dim))
    dots = vectors[:, :, 1:] @ vectors[:, :, 1:].mT
    return vectors[:, :, 0].sum(dim=1) + dots.triu(1).sum(dim=(1, 2))


def table(rng, task, ragged):
    columns = {f"c{n}": rng.integers(20, size=ROWS) for n in range(11)}
    if ragged:
        columns["tags"] = [rng.integers(9, size=rng.integers(4)).tolist() for _ in range(ROWS)]
        columns["blanks"] = [None if each < 0.3 else "ab"[int(each > 0.6)] for each in rng.random(ROWS)]
    label = rng.integers(2, size=ROWS) if task == "binary" else rng.normal(50, 9, ROWS)
    return {"label": label, **columns}


@pytest.mark.parametrize(("model", "dim"), [("lr", 1), ("fm", 3), ("fm", 16), ("fm", 21)])
@pytest.mark.parametrize(("task", "ragged"), [("binary", True), ("regression", False)])
def test_the_loss_its_gradients_and_the_predictions(model, dim, task, ragged):
    rng = np.random.default_rng(dim)
    data = pa.table(table(rng, task, ragged))
    trained = train(data, model=model, dim=dim, max_steps=1, epochs=1, labels={"label": {"weight": 1.5}})
    job, schema = trained._job, trained._schema
    [examples], [label], shares = encode_all(Source(data), schema), schema.labels, rng.random(ROWS, np.float32)
    slices, fused = Inputs(job).slices(examples, SIZES, shares, int), Fused(job, schema)
    rows, of_bias = rng.normal(0, 0.2, slices.lookup.keys.size).astype(np.float32), np.empty((4, 1), np.float32)
    fused.load([np.float32([0.3])], [], True)
    found, predicted = fused.gradients(rows, slices, [of_bias]), fused.outputs(rows, slices)

    matrix = torch.tensor(slices.lookup.pool(rows), dtype=torch.float64, requires_grad=True)
    biases = torch.full((ROWS,), 0.3, dtype=torch.float64, requires_grad=True)
    outputs, labels = biases + formula(matrix, dim), torch.tensor(data["label"].to_numpy()).double()
    raw = label.offset + label.scale * outputs
    if task == "binary":
        losses = torch.nn.functional.binary_cross_entropy_with_logits(raw, labels, reduction="none")
    else:
        losses = ((raw - labels) / label.scale) ** 2
    losses = 1.5 * torch.tensor(shares) * losses
    losses.sum().backward()

    def close(actual, expected):
        np.testing.assert_allclose(np.ravel(actual), expected.detach().reshape(-1), rtol=2e-4, atol=2e-5)

    close(np.concatenate(found.pooled), matrix.grad)
    for actual, each in ((found.losses, losses), (found.magnitudes, outputs.abs()), (of_bias, biases.grad)):
        close(actual, torch.stack([part.sum() for part in each.split(SIZES)]))
    close(predicted.raw, raw)
    close(predicted.predictions, raw.sigmoid() if task == "binary" else raw)


@pytest.mark.parametrize("dim", [2, 8, 13])
@pytest.mark.parametrize("kind", [torch.float32, torch.float64])
def test_the_interactions_inside_a_pytorch_model(dim, kind):
    generator = torch.Generator().manual_seed(dim)
    exact = torch.randn(9, 5 * dim, dtype=torch.float64, generator=generator).requires_grad_()
    given, slopes = exact.detach().to(kind).T.contiguous().T.requires_grad_(), torch.randn(9, generator=generator)
    outputs, expected = interactions(given, dim), formula(exact, dim)
    torch.autograd.backward([outputs, expected], [slopes.to(kind), slopes.double()])
    torch.testing.assert_close(outputs.double(), expected, rtol=1e-5, atol=2e-5)
    torch.testing.assert_close(given.grad.double(), exact.grad, rtol=1e-5, atol=2e-5)


def test_they_never_load_pytorch(clicks_csv, tmp_path):
    script = """
import sys
import sparseloom as sl
for model in ("lr", "fm"):
    sl.train(sys.argv[1], model=model, epochs=1, out=model, quiet=True)
    print(round(sl.load(model).evaluate(sys.argv[1])["auc"], 1) > 0.6)
print("torch" in sys.modules)
"""
    printed = subprocess.check_output([sys.executable, "-c", script, clicks_csv], cwd=tmp_path, text=True)
    assert printed.split() == ["True", "True", "False"]


def test_reading_ahead_changes_no_bit(clicks_csv, monkeypatch):
    """Windows are read from the spool by one thread while another validates from it."""
    monkeypatch.setattr("sparseloom.data.order.window_rows", lambda columns: 1024)
    options = {"epochs": 3, "holdout": 0.3, "batch_size": 128, "slice_size": 25}
    assert len({train(clicks_csv, threads=threads, **options).fingerprint for threads in (1, 2, 4)}) == 1


def test_predict_takes_only_the_options_for_reading(clicks):
    with pytest.raises(sl.InputError, match='no option "keep"'):
        train(clicks, max_steps=1).predict(clicks, keep=["user"])

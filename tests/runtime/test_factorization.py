"""The kernel of `lr` and `fm` against autograd, in float64, on the model's formula written pair by pair."""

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
from sparseloom.runtime import factory
from sparseloom.runtime.inputs import Inputs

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
    shared = (
        {"c1": "c0", "c2": "tags"} if ragged else {}
    )  # One-hot fields share a table with each other, and with bags.
    columns = {name: {"role": "categorical", "table": table_name} for name, table_name in shared.items()}
    options = {"columns": columns, "labels": {"label": {"weight": 1.5}}, "max_steps": 1, "epochs": 1}
    trained = train(data, model=model, dim=dim, **options)
    job, schema = scorer_of(trained).job, scorer_of(trained).schema
    [examples], [label], shares = encode_all(Source(data), schema), schema.labels, rng.random(ROWS, np.float32)
    fused = factory.on_cpu(ModelConfig.of(job, schema), None)
    slices = Inputs(fused.config.inputs).slices(examples, SIZES, shares, int)
    slices.lookup.group(SIZES)
    assert slices.lookup.layout.num_fields == data.num_columns - 1 == len(slices.lookup.layout.tables) + len(shared)
    rows = rng.normal(0, 0.2, slices.lookup.unique_ids.size).astype(np.float32)
    weights = [np.float32([0.3])]
    dense = [np.full_like(each, np.nan) for each in weights]
    fused.load(weights, [], True)
    found, predicted = fused.gradients(rows, slices, dense), fused.outputs(rows, slices)

    matrix, *exact = (torch.tensor(each).double().requires_grad_() for each in (slices.lookup.pool(rows), *weights))
    outputs = exact[0] + formula(matrix, dim)
    labels = torch.tensor(data["label"].to_numpy()).double()
    raw = label.offset + label.scale * outputs
    if task == "binary":
        losses = torch.nn.functional.binary_cross_entropy_with_logits(raw, labels, reduction="none")
    else:
        losses = ((raw - labels) / label.scale) ** 2
    losses = 1.5 * torch.tensor(shares) * losses

    def close(actual, expected):
        expected = expected.detach().reshape(-1).numpy()
        np.testing.assert_allclose(np.ravel(actual), expected, rtol=2e-4, atol=1e-5 * np.abs(expected).max())

    grad_matrix, *grad_dense = torch.autograd.grad(losses.sum(), [matrix, *exact])
    lookup = slices.lookup
    by_id = lookup.gradients(found.bags, rows).gradients
    expected_by_id = lookup.backward(grad_matrix.float().numpy()).gradients
    close(lookup.unique_ids.zero_padding(by_id), torch.tensor(lookup.unique_ids.zero_padding(expected_by_id)))
    assert np.abs(found.bags.vectors).max() <= found.bags.max_abs < np.inf
    for actual, expected in zip(dense, grad_dense, strict=True):
        close(actual, expected)
    for actual, each in ((found.losses, losses), (found.sum_abs_outputs, outputs.abs())):
        close(actual, torch.stack([part.sum() for part in each.split(SIZES)]))
    close(predicted.raw, raw)
    close(predicted.predictions, raw.sigmoid() if task == "binary" else raw)


@pytest.mark.parametrize("name", ["lr", "fm"])
def test_a_prediction_has_the_same_bits_in_any_company(clicks, name):
    model = train(clicks, model=name, max_steps=5, epochs=1)
    together = model.predict(clicks[:700])
    for first, count in ((0, 1), (131, 7), (505, 150)):
        assert_same_bits(model.predict(clicks[first : first + count]), together[first : first + count])


def test_reading_ahead_changes_no_bit(clicks_csv, monkeypatch):
    """Windows are read from the spool by one thread while another validates from it."""
    monkeypatch.setattr("sparseloom.data.sampler.window_rows", lambda columns: 1024)
    options = {"epochs": 3, "holdout": 0.3, "batch_size": 128, "slice_size": 25}
    assert len({train(clicks_csv, threads=threads, **options).fingerprint for threads in (1, 2, 4)}) == 1


def test_predict_takes_only_the_options_for_reading(clicks):
    with pytest.raises(sl.InputError, match='no option "keep"'):
        train(clicks, max_steps=1).predict(clicks, keep=["user"])


@pytest.mark.parametrize("model", ["fm", "deepfm"])
def test_a_batch_whose_gradients_outgrow_their_offsets_is_refused(model):
    """Each example has 4,096 values for each of 16 fields, so 2**16 of them have 2**32."""
    rows = 2**16
    tags = pa.ListArray.from_arrays(np.arange(rows + 1, dtype=np.int32), np.arange(rows) % 3)
    data = pa.table({"label": np.arange(rows) % 2, **{f"tags{n}": tags for n in range(16)}})
    options = {"hidden": [1]} if model == "deepfm" else {}
    with pytest.raises(sl.InputError, match=r"at most 2\*\*32 values.*Lower --batch-size"):
        train(data, model=model, dim=4096, batch_size=rows, epochs=1, **options)

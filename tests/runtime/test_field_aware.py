"""The kernel of `ffm` against its NumPy reference and against autograd, and the model as users meet it."""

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
from sparseloom.kernels.dense import field_aware
from sparseloom.models.features import Columns
from sparseloom.models.ffm import FieldAwareFactorizationMachine
from sparseloom.runtime import factory
from sparseloom.runtime.inputs import Inputs

SIZES = [120, 0, 119, 1]
EXAMPLES = sum(SIZES)
ONE_STEP = {"model": "ffm", "max_steps": 1, "epochs": 1, "threads": 1, "publish_anyway": True}


def mixed_table(rng, task="binary"):
    """Ids, blanks, bags, weighted bags and a number, with tables that are shared in every way."""
    sizes = rng.integers(4, size=EXAMPLES)
    columns = {f"c{n}": [f"v{value}" for value in rng.integers(3 + 20 * n, size=EXAMPLES)] for n in range(4)}
    columns["blanks"] = [None if draw < 0.3 else "ab"[int(draw > 0.6)] for draw in rng.random(EXAMPLES)]
    columns["tags"] = [[f"v{value}" for value in rng.integers(9, size=size)] for size in sizes]
    columns["scores"] = ["|".join(f"v{n}:{rng.normal():.2f}" for n in range(size)) for size in sizes[::-1]]
    columns["price"] = rng.normal(size=EXAMPLES)
    label = rng.integers(2, size=EXAMPLES) if task == "binary" else rng.normal(50, 9, EXAMPLES)
    settings = {
        "c1": {"table": "c0"},
        "c2": {"table": "tags"},
        "scores": {"role": "weighted", "table": "tags"},
        "price": {"role": "numeric", "transform": "none"},
    }
    return pa.table({"label": label, **columns}), settings


def close(actual, expected):
    expected = np.ravel(expected.detach() if isinstance(expected, torch.Tensor) else expected)
    np.testing.assert_allclose(np.ravel(actual), expected, rtol=2e-4, atol=1e-5 * np.abs(expected).max())


@pytest.mark.parametrize(("num_fields", "dim"), [(1, 3), (2, 1), (5, 4)])
def test_the_reference_is_the_module_and_its_gradient(num_fields, dim):
    vectors = torch.randn(7, num_fields, 1 + num_fields * dim, generator=torch.Generator().manual_seed(0))
    shapes = {str(field): vectors.shape[2:] for field in range(num_fields)}
    outputs = FieldAwareFactorizationMachine(shapes)(Columns(vectors.requires_grad_().flatten(1), shapes))
    actual_outputs, actual_gradients = field_aware.reference(vectors.detach().numpy())
    close(actual_outputs, outputs)
    close(actual_gradients, *torch.autograd.grad(outputs.sum(), vectors))


@pytest.mark.parametrize(
    ("task", "dim", "features"),
    [
        ("binary", 4, None),
        ("regression", 2, None),
        ("binary", 1, None),
        ("regression", 11, None),
        ("binary", 16, "c0,c3"),
        ("binary", 4, "c3"),
    ],
)
def test_the_loss_its_gradients_and_the_predictions(task, dim, features):
    rng = np.random.default_rng(dim)
    data, columns = mixed_table(rng, task)
    options = {"features": features} if features else {"columns": columns}
    scorer = scorer_of(train(data, dim=dim, labels={"label": {"weight": 1.5}}, **options, **ONE_STEP))
    [examples] = encode_all(Source(data), scorer.schema)
    [label] = scorer.schema.labels
    fused = factory.on_cpu(ModelConfig.of(scorer.job, scorer.schema), None)
    shapes = fused.config.inputs.shapes
    assert set(shapes.values()) == {(1 + len(shapes) * dim,)}

    loss_weights = rng.random(EXAMPLES, np.float32)
    slices = Inputs(fused.config.inputs).slices(examples, SIZES, loss_weights, int)
    lookup = slices.lookup
    lookup.group(SIZES)
    slices = slices._replace(model_plan=fused.plan(slices))
    rows = rng.normal(0, 0.2, lookup.unique_ids.size).astype(np.float32)
    grad_bias = np.float32([np.nan])
    fused.load([np.float32([0.3])], [], True)
    result = fused.gradients(rows, slices, [grad_bias])
    predicted = fused.outputs(rows, slices)

    module = FieldAwareFactorizationMachine(shapes).double()
    torch.nn.init.constant_(module.bias, 0.3)
    matrix = torch.tensor(lookup.pool(rows)).double().requires_grad_()
    outputs = module(Columns(matrix, shapes))
    raw = label.offset + label.scale * outputs
    labels = torch.tensor(data["label"].to_numpy()).double()
    if task == "binary":
        losses = torch.nn.functional.binary_cross_entropy_with_logits(raw, labels, reduction="none")
    else:
        losses = ((raw - labels) / label.scale) ** 2
    losses = 1.5 * torch.tensor(loss_weights) * losses
    grad_matrix, expected_grad_bias = torch.autograd.grad(losses.sum(), [matrix, module.bias])

    by_id = lookup.gradients(result.bags, rows).gradients
    expected_by_id = lookup.backward(grad_matrix.float().numpy()).gradients
    close(lookup.unique_ids.zero_padding(by_id), lookup.unique_ids.zero_padding(expected_by_id))
    close(grad_bias, expected_grad_bias)
    assert np.abs(result.bags.vectors).max() <= result.bags.max_abs < np.inf
    close(result.losses, torch.stack([part.sum() for part in losses.split(SIZES)]))
    close(result.sum_abs_outputs, torch.stack([part.sum() for part in outputs.abs().split(SIZES)]))
    close(predicted.predictions, raw.sigmoid() if task == "binary" else raw)
    expected_outputs, _ = field_aware.reference(lookup.pool(rows).reshape(EXAMPLES, len(shapes), -1))
    close(predicted.raw, label.offset + label.scale * (0.3 + expected_outputs))


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_the_bits_depend_neither_on_threads_nor_on_an_examples_neighbours(dtype):
    data, columns = mixed_table(np.random.default_rng(0))
    data = pa.concat_tables([data] * 10)
    options = {"model": "ffm", "dim": 12, "columns": columns, "dtype": dtype, "batch_size": 1100, "slice_size": 100}
    model = train(data, epochs=2, threads=1, **options)
    assert train(data, epochs=2, threads=3, **options).fingerprint == model.fingerprint

    together = model.predict(data)
    for first, count in ((0, 1), (131, 7), (505, 150)):
        assert_same_bits(model.predict(data[first : first + count]), together[first : first + count])


def test_a_step_that_is_not_finite_changes_no_row(clicks):
    model = train(clicks, features="user,item", **ONE_STEP)
    users = model.store["user"]
    ids = users.ids()
    users.assign(ids, np.full((len(ids), users.dim), 3e38, np.float32))
    before = model.fingerprint
    with pytest.raises(sl.NonFiniteError):
        model.update(clicks)
    assert model.fingerprint == before


def test_it_learns_pairs_that_no_column_shows_alone():
    a, b, c = np.random.default_rng(0).integers(12, size=(3, 6000))
    data = {"label": (a + b) % 2 + 2.0 * ((a // 2 + c) % 2), "a": a, "b": b, "c": c}
    model = train(data, model="ffm", dim=1, l2=0, lr=0.2, epochs=8, categorical="a,b,c", threads=1)
    assert model.evaluate(data)["rmse"] < 0.1


def test_what_cannot_fit_is_refused_before_training(clicks):
    with pytest.raises(sl.InputError, match=r"10 columns at --dim 4096 give an example 409,610 .* Lower --dim to 2621"):
        train({"label": [0, 1], **{f"c{n}": ["a", "b"] for n in range(10)}}, dim=4096, **ONE_STEP)
    with pytest.raises(sl.InputError, match=r"ffm has one dim for all columns, so it can't use \[columns.user\] dim"):
        train(clicks, columns={"user": {"dim": 4}}, **ONE_STEP)


def test_it_starts_from_an_old_model_only_with_the_same_columns_in_the_same_order(clicks, tmp_path):
    data = clicks.select(["click", "user", "item"])
    old = train(data, out=tmp_path, **ONE_STEP)
    assert_same_bits(train(data, init_from=tmp_path, lr=0, dense_lr=0, **ONE_STEP).predict(data), old.predict(data))

    with pytest.raises(sl.InputError, match="these columns in this order: user, item"):
        train(clicks, init_from=tmp_path, **ONE_STEP)
    with pytest.raises(sl.InputError, match="holds ffm, whose rows mean something else to fm"):
        train(data, init_from=tmp_path, model="fm")


def test_every_derived_feature_is_a_field_but_the_position():
    rng = np.random.default_rng(0)
    count = 3000
    word, slot = rng.integers(2, size=(2, count))
    vectors = rng.normal(size=(count, 3)).astype(np.float32)
    logits = 3 * vectors[:, 0] * (2 * word - 1) - 2 * slot
    data = pa.table(
        {
            "label": rng.random(count) < 1 / (1 + np.exp(-logits)),
            "at": np.datetime64("2024-01-01T00:00:00") + np.arange(count) * np.timedelta64(600, "s"),
            "user": [f"u{n}" for n in rng.integers(30, size=count)],
            "item": [f"i{n}" for n in rng.integers(30, size=count)],
            "title": [["red shoes", "blue hat"][n] for n in word],
            "image": vectors.tolist(),
            "slot": slot,
        }
    )
    features = {"time": "at", "cross": "user,at:hour", "text": "title", "vector": "image", "position": "slot"}
    model = train(data, model="ffm", dim=2, history="item:user", refit=True, threads=1, **features)
    fields = scorer_of(model).job.columns.keys() - {"slot"}
    assert fields >= {"at:hour", "title", "image", "item:history"}
    assert model.store["user"].dim == 1 + len(fields) * 2
    assert model.evaluate(data)["auc"] > 0.85  # No column says anything alone.
    assert_same_bits(model.predict(data.drop_columns("slot")), model.predict(data))

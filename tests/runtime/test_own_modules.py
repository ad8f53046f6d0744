"""Users' modules: the same bits on any threads, or a refusal that names the alternative."""

import json
import random
import sys

import numpy as np
import pytest
import torch
from support import SLICED, assert_same_bits, own_models, train

import sparseloom as sl
from sparseloom.inference.model import scorer_of
from sparseloom.models.lr import Linear


@pytest.fixture
def restless_threads():
    before = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(before)


@pytest.mark.parametrize("name", ["Regularised", "Checkpointed", "EveryGenerator", "SeldomRandom", "LeavesNotes"])
def test_any_threads_give_the_same_bits(name, clicks, restless_threads):
    one, four = (train(clicks, model=getattr(own_models, name), threads=n, epochs=1, **SLICED) for n in (1, 4))
    assert one.fingerprint == four.fingerprint
    assert_same_bits(one.predict(clicks), four.predict(clicks))


def test_the_callers_generators_neither_matter_nor_change(clicks):
    found = set()
    for seed in (1, 2):
        torch.manual_seed(seed), random.seed(seed)
        before = torch.get_rng_state().tolist(), random.getstate()
        found.add(train(clicks, model=own_models.EveryGenerator, max_steps=2, **SLICED).fingerprint)
        assert (torch.get_rng_state().tolist(), random.getstate()) == before
    assert len(found) == 1


def test_each_slice_of_each_step_and_seed_draws_anew(clicks):
    draws = []

    class Drawing(Linear):
        def forward(self, features):
            draw = torch.rand(2).tolist()
            if self.training and len(features["user"]) >= 50:
                draws.append(tuple(draw))
            return super().forward(features)

    for seed in (0, 1):
        train(clicks, model=Drawing, max_steps=3, seed=seed, **SLICED)
    assert len(set(draws)) == len(draws) == 2 * 3 * 6


def test_global_norm_counts_the_training_rows_and_predicts_with_them(tmp_path):
    class Scaled(torch.nn.Module):
        def __init__(self, shapes):
            super().__init__()
            self.norm = sl.nn.GlobalNorm(1)

        def forward(self, features):
            return self.norm(1e6 + features.lengths["seen"][:, None].float())

    lengths = np.random.default_rng(0).integers(4, size=2000)
    data = {"label": lengths % 2, "seen": [[7] * each for each in lengths]}
    train(data, model=Scaled, sequence="seen", epochs=2, dense_lr=0, out=tmp_path / "run", **SLICED)
    model = sl.load(tmp_path / "run", model=Scaled)
    model.store.statistics("norm").export(tmp_path / "new/folder/norm.json")
    saved = json.loads((tmp_path / "new/folder/norm.json").read_text())
    assert saved["count"] == 4000
    assert saved["mean"] == pytest.approx([1e6 + lengths.mean()], abs=1e-8)
    assert saved["variance"] == pytest.approx([lengths.var()], rel=1e-9)
    logit = scorer_of(model).schema.labels[0].offset + (3 - lengths.mean()) / np.sqrt(lengths.var() + 1e-5)
    assert model.predict({"seen": [[1, 2, 3]]}) == pytest.approx([1 / (1 + np.exp(-logit))], abs=1e-6)


def test_a_sequence_arrives_padded_with_its_newest_rows_from_the_candidates_table():
    seen = {}

    class Looking(Linear):
        def forward(self, features):
            seen.update(features, lengths=features.lengths["seen"])
            return super().forward(features)

    data = {"label": [0, 1, 1], "seen": [[1, 2, 3, 4], [], [5]], "item": [3, 9, 1], "tags": [[1, 2], [1], []]}
    columns = {"seen": {"length": 3}, "item": {"dim": 2}}
    model = train(data, model=Looking, sequence="seen:item", columns=columns, epochs=1)
    model.predict(data)
    rows, zeros = model.store["item"].pull(range(10)).tolist(), [0, 0]
    assert list(model.store) == ["item", "tags"]
    assert seen["seen"].tolist() == [rows[2:5], [zeros] * 3, [rows[5], zeros, zeros]]
    assert seen["lengths"].tolist() == [3, 0, 1]
    assert seen["item"].tolist() == [rows[3], rows[9], rows[1]]
    np.testing.assert_allclose(seen["tags"][0], model.store["tags"].pull([1, 2]).mean(axis=0), atol=1e-7)


class Wrapped(Linear):
    def __init__(self, inner):
        super().__init__({})
        self.inner = inner

    def forward(self, features):
        return self.inner(features["user"][:, :1])


class Averaging(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("average", torch.zeros(1))

    def forward(self, values):
        self.average = 0.9 * self.average + 0.1 * values.detach().mean()
        return values - self.average


class Counting(torch.nn.Module):
    calls = 0

    def forward(self, values):
        self.calls += 1
        return values * (self.calls > 1000)


def own_generator():
    generator = np.random.default_rng(0)
    return lambda values: values + generator.random()


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (lambda shapes: Wrapped(torch.nn.BatchNorm1d(1)), r'"inner" \(BatchNorm1d\).*GlobalNorm'),
        (lambda shapes: Wrapped(torch.nn.BatchNorm1d(1)).eval(), "GlobalNorm"),
        (lambda shapes: Wrapped(Averaging()), 'changes "inner.average".*GlobalNorm'),
        (lambda shapes: Wrapped(Counting()), 'changes "inner.calls" with each call'),
        (lambda shapes: Wrapped(own_generator()), "torch.rand"),
        (lambda shapes: Wrapped(sl.nn.Embedding(sl.Store().table("t", 1))), "already embedded"),
        (lambda shapes: Wrapped(torch.nn.Linear(1, 3)), "one output a label"),
        (lambda shapes: None, "must return a torch.nn.Module"),
        (torch.nn.Linear(1, 1), "a function"),
        ("deepfn", 'Did you mean "deepfm"'),
        ("no.such.module:build", "Can't import"),
        ("din", "--sequence history:item"),
    ],
)
def test_models_that_cannot_keep_the_promise_are_refused(model, message, clicks):
    with pytest.raises(sl.InputError, match=message):
        train(clicks, model=model)


class Sized(torch.nn.Module):
    def __init__(self, shapes, hidden):
        super().__init__()
        self.layer = torch.nn.Linear(shapes["user"][0], hidden[0])

    def forward(self, features):
        return self.layer(features["user"]).sum(dim=1)


def test_a_function_gets_the_sizes_in_hidden(clicks):
    model = train(clicks, model=Sized, hidden="5", max_steps=2)
    assert model.store.dense("layer.weight").shape == (5, 16)

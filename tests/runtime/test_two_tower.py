"""The two-tower kernels against the same formula in PyTorch, in float64 and with autograd."""

from dataclasses import replace
from functools import cache
from itertools import accumulate, pairwise

import numpy as np
import pyarrow as pa
import pytest
import torch
from support import train
from torch.nn.functional import normalize

from sparseloom.config.resolved import ModelConfig
from sparseloom.data.examples import Examples
from sparseloom.inference.model import scorer_of
from sparseloom.kernels import parallel
from sparseloom.runtime.inputs import Inputs
from sparseloom.runtime.two_tower import planning
from sparseloom.runtime.two_tower.parameters import AGE_SCALE
from sparseloom.runtime.two_tower.runtime import TwoTowerRuntime

SIZES = [300, 0, 1, 45]
EXAMPLES = sum(SIZES)
ITEMS = 90
LENGTH = 6
FIELDS = ["item", "genres", "city", "likes", "item:history"]
IS_BAG = np.array([False, True, False, True, True])


@cache
def trained_config():
    """A run's config, with a feature of each kind in each tower. One of the user's reads the items' table."""
    users = np.arange(200) % 20
    items = np.arange(200) % 23
    log = {"user": users, "item": items, "genres": [[n] for n in items], "city": users, "likes": [[n] for n in users]}
    columns = {"item:history": {"length": LENGTH}, "likes": {"table": "item"}, "city": {"role": "categorical"}}
    options = {"item_features": "genres", "user_features": "city,likes", "columns": columns, "publish_anyway": True}
    scorer = scorer_of(train(pa.table(log), model="two-tower", user="user", item="item", epochs=1, **options))
    assert [feature.name for feature in scorer.schema.features] == FIELDS
    return ModelConfig.of(scorer.job, scorer.schema)


def examples_of(rng):
    """Events with blank features, empty and full histories, repeats, and targets that are in their histories."""
    lengths = np.stack([rng.integers(most + 1, size=EXAMPLES) for most in (3, 2, LENGTH)])
    ids = np.stack([rng.integers(ITEMS, size=EXAMPLES), rng.integers(5, size=EXAMPLES)]).astype(np.uint64)
    present = np.stack([np.ones(EXAMPLES, bool), rng.random(EXAMPLES) < 0.8])
    return Examples(
        is_bag=IS_BAG,
        ids=ids * present,
        present=present,
        bag_offsets=np.append(0, lengths.cumsum()).astype(np.uint32),
        bag_ids=rng.integers(ITEMS, size=lengths.sum()).astype(np.uint64),
        bag_weights=rng.random(lengths.sum(), np.float32),
        labels=((ids[0] + 1) / (ITEMS * ITEMS / 2)).astype(np.float32)[:, None],
        weights=rng.random(EXAMPLES, np.float32),
    )


class Case:
    """A model with made-up rows and weights, and a batch for it."""

    def __init__(self, dim, hidden):
        config = trained_config()
        tables = {name: replace(table, dim=dim) for name, table in config.inputs.tables.items()}
        shapes = {name: (*shape[:-1], dim) for name, shape in config.inputs.shapes.items()}
        self.config = replace(config, hidden=hidden, inputs=replace(config.inputs, tables=tables, shapes=shapes))
        self.dim = dim
        self.runtime = TwoTowerRuntime(self.config)

        rng = np.random.default_rng(0)
        self.examples = examples_of(rng)
        self.tables = {name: rng.normal(0, 0.3, (ITEMS, dim)).astype(np.float32) for name in tables}
        self.weights = {
            name: values + rng.normal(0, 0.05, values.shape).astype(np.float32)
            for name, values in self.runtime.weights().items()
        }
        self.runtime.load(list(self.weights.values()), [], training=True)

    def batch(self, sizes, first=0, first_slice=0, inputs=None):
        examples = self.examples.part(first, first + sum(sizes))
        layout = Inputs(inputs or self.config.inputs)
        slices = layout.slices(examples, sizes, examples.weights, lambda index: first_slice + index)
        unique_ids = slices.lookup.unique_ids
        rows = unique_ids.new_values()
        for t, name in enumerate(unique_ids.tables):
            unique_ids.rows(rows, t)[:] = self.tables[name][ids_of(unique_ids, t)]
        return rows, slices

    def gradients(self, sizes, first=0, first_slice=0):
        """The slices' losses, and the gradient of each whole table and of each parameter."""
        rows, slices = self.batch(sizes, first, first_slice)
        slices.lookup.group(sizes)
        grads = {name: np.full_like(values, np.nan) for name, values in self.weights.items()}
        result = self.runtime.gradients(rows, slices._replace(model_plan=self.runtime.plan(slices)), [*grads.values()])
        assert np.abs(result.bags.vectors).max() <= result.bags.max_abs

        unique_ids = slices.lookup.unique_ids
        sums = slices.lookup.gradients(result.bags).gradients
        for t, name in enumerate(unique_ids.tables):
            grads[name] = np.zeros_like(self.tables[name])
            grads[name][ids_of(unique_ids, t)] = unique_ids.rows(sums, t)
        return result.losses, grads


def ids_of(unique_ids, table):
    return unique_ids.ids[unique_ids.id_offsets[table] : unique_ids.id_offsets[table + 1]]


class Reference:
    """The formula, an example at a time."""

    def __init__(self, case):
        self.case = case
        arrays = case.tables | case.weights
        self.values = {
            name: torch.tensor(array, dtype=torch.float64).requires_grad_() for name, array in arrays.items()
        }

    def cell(self, name, example):
        examples = self.case.examples.part(example, example + 1)
        field = FIELDS.index(name)
        ids = examples.field(field).ids.astype(np.int64)
        start = examples.bag_offsets[IS_BAG[:field].sum()]
        weights = examples.bag_weights[start : start + len(ids)] if IS_BAG[field] else np.ones(len(ids))
        return ids, torch.tensor(weights, dtype=torch.float64)

    def pooled(self, names, example):
        total = torch.zeros(self.case.dim, dtype=torch.float64)
        for name in names:
            ids, weights = self.cell(name, example)
            total = total + weights @ self.values[self.case.config.inputs.table_of[name]][ids]
        return total

    def item(self, example, names=("item", "genres")):
        return normalize(self.pooled(names, example), dim=0)

    def user(self, example, names=("city", "likes"), mask=1.0):
        values = self.values
        newest_first = values["item:history"][self.cell("item:history", example)[0][::-1].copy()]
        inputs = torch.zeros(3, self.case.dim, dtype=torch.float64)
        if len(newest_first):
            shares = torch.softmax(AGE_SCALE * values["ages"][: len(newest_first)], dim=0)
            inputs = torch.stack([shares @ newest_first, newest_first[0], newest_first.mean(dim=0)])
        inputs = torch.cat([inputs[:1] + self.pooled(names, example), inputs[1:]]) * mask

        vector = inputs[0] + values["output.bias"]
        if "hidden.weight" in values:
            hidden = torch.relu(inputs.flatten() @ values["hidden.weight"] + values["hidden.bias"])
            vector = vector + hidden @ values["output.weight"]
        return normalize(vector, dim=0)

    def loss(self, examples, masks, is_kept):
        """One slice's."""
        all_examples = self.case.examples
        targets = all_examples.ids[0].tolist()
        owners = {}
        for example in examples:
            owners.setdefault(targets[example], example)

        def kept(names, example):
            return [name for name in names if is_kept[FIELDS.index(name), example]]

        items = torch.stack([self.item(owner, kept(["item", "genres"], owner)) for owner in owners.values()])
        shares = torch.tensor(all_examples.labels[list(owners.values()), 0], dtype=torch.float64)
        log_chances = torch.log(1 - (1 - shares) ** len(examples))
        total = 0
        for example in examples:
            seen = set(self.cell("item:history", example)[0].tolist()) - {targets[example]}
            logits = items @ self.user(example, kept(["city", "likes"], example), masks[example]) / 0.1 - log_chances
            logits = logits.masked_fill(torch.tensor([item in seen for item in owners]), -torch.inf)
            loss = -torch.log_softmax(logits, dim=0)[list(owners).index(targets[example])]
            total = total + float(all_examples.weights[example]) * loss
        return total


@pytest.mark.parametrize(("dim", "hidden"), [(32, (48,)), (21, (5,)), (2, ())])
def test_the_loss_and_every_gradient_are_pytorchs(dim, hidden):
    case = Case(dim, hidden)
    losses, gradients = case.gradients(SIZES)

    _, slices = case.batch(SIZES)
    fields = planning.TowerFields(case.config.inputs, case.config.retrieval)
    offsets, is_kept = planning.draw_dropout(slices, fields)
    assert 0.6 < is_kept[0].mean() < 0.8 < is_kept[1:4].mean() < 0.95
    width = -(-dim // 16) * 16
    masks = [case.runtime.dropout_masks[offset:][: 3 * width].reshape(3, width)[:, :dim] for offset in offsets]

    reference = Reference(case)
    spans = [range(*span) for span in pairwise([0, *accumulate(SIZES)])]
    expected = [reference.loss(span, torch.tensor(np.array(masks)), is_kept) for span in spans if span]
    sum(expected).backward()

    assert losses.pop(1) == 0
    np.testing.assert_allclose(losses, [loss.item() for loss in expected], rtol=1e-4, atol=1e-6)
    for name, value in reference.values.items():
        assert value.grad.abs().max() > 0
        np.testing.assert_allclose(gradients[name], value.grad, atol=1e-4 * value.grad.abs().max(), err_msg=name)


def test_the_towers_vectors_are_pytorchs_whatever_the_neighbours():
    case = Case(21, (40,))
    pooled = replace(case.config.inputs, sequences={})

    def vectors(first, count):
        rows, slices = case.batch([count], first)
        item_rows, item_slices = case.batch([count], first, inputs=pooled)
        return case.runtime.user_vectors(rows, slices.lookup), case.runtime.item_vectors(item_rows, item_slices.lookup)

    users, items = vectors(0, 150)
    reference = Reference(case)
    with torch.no_grad():
        np.testing.assert_allclose(users, torch.stack([reference.user(n) for n in range(150)]), atol=1e-5)
        np.testing.assert_allclose(items, torch.stack([reference.item(n) for n in range(150)]), atol=1e-5)
    for first, count in [(140, 1), (3, 9)]:
        some_users, some_items = vectors(first, count)
        assert np.array_equal(some_users, users[first : first + count])
        assert np.array_equal(some_items, items[first : first + count])


def test_slices_add_up_to_the_same_bits_alone_and_on_threads():
    case = Case(32, (48,))
    with parallel.limit(2):
        losses, together = case.gradients([200, 100])
    first_losses, first = case.gradients([200])
    second_losses, second = case.gradients([100], first=200, first_slice=1)
    assert losses == first_losses + second_losses
    for name in together:
        assert np.array_equal(together[name], first[name] + second[name]), name


def test_a_vector_that_overflows_makes_the_loss_not_finite():
    case = Case(32, ())
    case.tables["item"][:] = 1e30
    rows, slices = case.batch([50])
    grads = [np.empty_like(values) for values in case.weights.values()]
    result = case.runtime.gradients(rows, slices._replace(model_plan=case.runtime.plan(slices)), grads)
    assert not np.isfinite(result.losses[0])

"""Each of the larger models against its formula, written out for one example at a time."""

from itertools import combinations

import pytest
import torch

from sparseloom.models.catalog import BUILT_IN, ModelContext
from sparseloom.models.features import Columns
from sparseloom.models.shapes import width

ROWS, PLAIN = 5, dict.fromkeys("abcd", (3,))


def build(name, shapes, labels=1, numeric=(), tables=None, lengths=None):
    """The model's outputs for random weights and rows, each example's columns, and the model."""
    torch.manual_seed(0)
    model = BUILT_IN[name].build(ModelContext(shapes, (6, 4), labels, numeric, tables or {})).double()
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.7)
    features = Columns(torch.randn(ROWS, width(shapes)).double(), shapes, lengths)
    for column, sizes in (lengths or {}).items():
        features[column][torch.arange(shapes[column][0]) >= sizes[:, None]] = 0
    examples = [{column: values[n] for column, values in features.items()} for n in range(ROWS)]
    return model(features), examples, model


def relu_layers(x, layers):
    for layer in layers:
        x = (layer.weight @ x + layer.bias).clamp(min=0)
    return x


def network(x, sequential):
    *hidden, last = sequential[::2]
    return last.weight @ relu_layers(x, hidden) + last.bias


def test_wide_and_deep():
    outputs, examples, model = build("wide-deep", PLAIN | {f"{name}:wide": (1,) for name in PLAIN})
    for output, e in zip(outputs, examples, strict=True):
        expected = sum(e[f"{name}:wide"] for name in PLAIN) + network(torch.cat([e[n] for n in PLAIN]), model.deep)
        torch.testing.assert_close(output, expected[0])


def test_dcnv2():
    outputs, examples, model = build("dcnv2", PLAIN | {"e": (70,)})
    for output, e in zip(outputs, examples, strict=True):
        x = x0 = torch.cat(list(e.values()))
        for v, u in model.crosses:
            x = x0 * ((u.weight @ v.weight) @ x + u.bias) + x
        expected = model.top.weight @ torch.cat([x, relu_layers(x0, model.deep[::2])]) + model.top.bias
        torch.testing.assert_close(output, expected[0])


@pytest.mark.parametrize(
    ("numeric", "bottom", "others"), [("bd", "bd", "ac"), ("", "abcd", "abcd"), ("abcd", "abcd", "")]
)
def test_dlrm(numeric, bottom, others):
    outputs, examples, model = build("dlrm", PLAIN, numeric=list(numeric))
    for output, e in zip(outputs, examples, strict=True):
        vectors = [network(torch.cat([e[name] for name in bottom]), model.bottom), *(e[name] for name in others)]
        pairs = sorted(combinations(range(len(vectors)), 2), key=lambda pair: pair[::-1])
        dots = [(vectors[i] @ vectors[j])[None] for i, j in pairs]
        torch.testing.assert_close(output, network(torch.cat([vectors[0], *dots]), model.top)[0])


def test_din():
    lengths, tables = torch.tensor([0, 1, 4, 2, 3]), {"user": "user", "seen": "item", "item": "item"}
    shapes = {"user": (2,), "seen": (4, 3), "item": (3,)}
    outputs, examples, model = build("din", shapes, tables=tables, lengths={"seen": lengths})
    for output, e, n in zip(outputs, examples, lengths.tolist(), strict=True):
        q, interest = e["item"], torch.zeros(3).double()
        for k in e["seen"][:n]:
            interest += (1 + network(torch.cat([k, q, k * q]), model.attention[0])) * k / n**0.5
        expected = network(torch.cat([e["user"], q, interest, interest * q]), model.top)[0]
        torch.testing.assert_close(output, expected, rtol=1e-5, atol=1e-5)


def test_mmoe():
    outputs, examples, model = build("mmoe", PLAIN, labels=3)
    for output, e in zip(outputs, examples, strict=True):
        x = torch.cat(list(e.values()))
        experts = [relu_layers(x, expert[::2]) for expert in model.experts]
        gates = (model.gates.weight @ x + model.gates.bias).exp().split(len(experts))
        for label, (gate, tower) in enumerate(zip(gates, model.towers, strict=True)):
            mixed = sum(share / gate.sum() * expert for share, expert in zip(gate, experts, strict=True))
            torch.testing.assert_close(output[label], network(mixed, tower)[0])

"""Helpers that several test files share."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv
from typer.testing import CliRunner

import sparseloom as sl
from sparseloom.cli.main import app
from sparseloom.store.store import backend_of

TESTS = Path(__file__).parents[1]
STORED_RUNS = TESTS / "formats"
COMMAND = [sys.executable, "-m", "sparseloom"]

SLICED = {"batch_size": 550, "slice_size": 100}
"""Six slices a batch, the last one short."""


def cli(*arguments, **options):
    return subprocess.run([*COMMAND, *map(str, arguments)], capture_output=True, text=True, timeout=600, **options)


def succeed(*arguments, **options):
    result = cli(*arguments, **options)
    assert result.returncode == 0, result.stderr
    return result


def command(*arguments, code=0):
    """The command line in this process, which is much quicker. Returns what it printed, or its error."""
    result = CliRunner().invoke(app, list(map(str, arguments)))
    refused = isinstance(result.exception, sl.SparseloomError)
    if not (refused or isinstance(result.exception, SystemExit | None)):
        raise result.exception
    text = str(result.exception) if refused else result.stdout
    exit_code = 3 if isinstance(result.exception, sl.RejectedModelError) else 2 if refused else result.exit_code
    assert exit_code == code, text + result.stderr
    return text


def flags(options):
    return [f"--{key.replace('_', '-')}={value}" for key, value in options.items()]


def summary(run):
    return json.loads(command("inspect", run, "--json"))


def train(data, **options):
    return sl.train(data, **{"quiet": True, "no_report": True, "model": "fm", **options})


def click_table(rows, seed=0):
    """Generated clicks that a model can learn from a few thousand rows, with every kind of cell."""
    rng = np.random.default_rng(seed)
    effects = np.random.default_rng(0)
    user, item, price = rng.integers(60, size=rows), rng.integers(40, size=rows), rng.lognormal(2, 2, rows).round(2)
    logits = effects.normal(size=60)[user] + effects.normal(size=40)[item] - 0.4 * np.log1p(price)
    return pa.table(
        {
            "click": (rng.random(rows) < 1 / (1 + np.exp(-logits))).astype(np.int64),
            "user": effects.integers(2**64, size=60, dtype=np.uint64)[user],
            "item": pa.array([f"item-{each}" for each in item], mask=rng.random(rows) < 0.05),
            "site": pa.array(rng.integers(-3, 4, rows), mask=rng.random(rows) < 0.1),
            "price": pa.array(price, mask=rng.random(rows) < 0.1),
        }
    )


def write_csv(table, path, delimiter=","):
    pa.csv.write_csv(table, path, pa.csv.WriteOptions(delimiter=delimiter))
    return path


def unit_table(optimizer=None, name="t", store=None):
    """Rows of dim 1 that start at 1, with Adagrad at 0.1 unless told otherwise."""
    store = sl.Store() if store is None else store
    return store.table(name, dim=1, optimizer=optimizer or sl.optim.Adagrad(lr=0.1), init=sl.init.Constant(1))


def stored(table):
    """Everything that a table holds, by id: its show count, weights and optimizer state."""
    rows = backend_of(table.store).export(table.name)
    columns = (rows.ids.tolist(), rows.shows.tolist(), rows.weights.tolist(), rows.state.tolist())
    return {key: rest for key, *rest in zip(*columns, strict=True)}


def assert_same_bits(actual, expected):
    actual, expected = np.asarray(actual), np.asarray(expected)
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    np.testing.assert_array_equal(actual.view(np.uint8), expected.view(np.uint8))

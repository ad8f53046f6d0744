"""A generated click log whose true click probabilities are known, so a model can be set beside the best possible."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv
from numpy.typing import NDArray

from sparseloom.errors import InputError, writing
from sparseloom.fs import files

_DISTINCT_VALUES = {"user": 600, "item": 200, "site": 100, "hour": 24, "device": 4}
_DEVICES = ("phone", "desktop", "tablet", "tv")
_RANK = 4
_BIAS = -1.6


def click_log(rows: int, seed: int = 0) -> tuple[pa.Table, NDArray[np.float64]]:
    """Return a log of so many examples, and each one's probability of a click.

    Popularity follows a power law. The logit adds an effect for each value, the match of a user's tastes with an
    item's traits, and a term in the price, which is heavy-tailed and sometimes missing.
    """
    rng = np.random.default_rng(seed)
    values = {name: rng.choice(size, rows, p=_power_law(size)) for name, size in _DISTINCT_VALUES.items()}

    effects = [rng.normal(0, 0.45, size)[values[name]] for name, size in _DISTINCT_VALUES.items()]
    tastes = rng.normal(0, 0.7, (_DISTINCT_VALUES["user"], _RANK))[values["user"]]
    traits = rng.normal(0, 0.7, (_DISTINCT_VALUES["item"], _RANK))[values["item"]]
    price = np.round(rng.lognormal(3, 1.5, rows), 2)
    has_no_price = rng.random(rows) < 0.1
    price_effect = np.where(has_no_price, -0.5, -0.3 * (np.log1p(price) - 3))

    logits = _BIAS + sum(effects)
    logits += (tastes * traits).sum(axis=1) + price_effect
    probabilities = 1 / (1 + np.exp(-logits))
    clicks = (rng.random(rows) < probabilities).astype(np.int8)

    user_ids = rng.integers(2**64, size=_DISTINCT_VALUES["user"], dtype=np.uint64)
    item_names = np.array([f"sku-{number:05x}" for number in rng.permutation(_DISTINCT_VALUES["item"])])
    has_no_site = rng.random(rows) < 0.02
    log = {
        "click": clicks,
        "user": user_ids[values["user"]],
        "item": item_names[values["item"]],
        "site": pa.array(values["site"], mask=has_no_site),
        "hour": values["hour"],
        "device": np.array(_DEVICES)[values["device"]],
        "price": pa.array(price, mask=has_no_price),
    }
    return pa.table(log), probabilities


def write_click_log(folder: Path, train_rows: int, test_rows: int) -> tuple[NDArray[np.int8], NDArray[np.float64]]:
    """Write train.csv and test.csv in a folder, and return the test examples' clicks and their probabilities."""
    log, probabilities = click_log(train_rows + test_rows)
    with writing(f"the click log to {folder}"):
        folder.mkdir(parents=True, exist_ok=True)
        _write_unless_taken(log.slice(0, train_rows), folder / "train.csv")
        _write_unless_taken(log.slice(train_rows), folder / "test.csv")
    return log["click"].to_numpy()[train_rows:], probabilities[train_rows:]


def _write_unless_taken(table: pa.Table, path: Path) -> None:
    stream = pa.BufferOutputStream()
    pa.csv.write_csv(table, stream)
    content = stream.getvalue().to_pybytes()
    if path.exists() and path.read_bytes() != content:
        raise InputError(f"{path} exists and isn't the demo's. Choose another --out.")
    with files.replace(path) as file:
        file.write(content)


def _power_law(size: int) -> NDArray[np.float64]:
    weights = np.arange(1, size + 1) ** -0.7
    return np.asarray(weights / weights.sum())

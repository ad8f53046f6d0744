"""A generated click log whose true click probabilities are known, so a model can be set beside the best possible."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv
from numpy.typing import NDArray

from sparseloom.errors import InputError, writing
from sparseloom.fs import files

_SIZES = {"user": 600, "item": 200, "site": 100, "hour": 24, "device": 4}
_RANK = 4


def click_log(rows: int, seed: int = 0) -> tuple[pa.Table, NDArray[np.float64]]:
    """The log, and each row's probability of a click.

    Popularity follows a power law. The logit adds an effect for each value, the match of a user's tastes with an
    item's traits, and a term in the price, which is heavy-tailed and sometimes missing.
    """
    rng = np.random.default_rng(seed)
    picks = {name: rng.choice(size, rows, p=_power_law(size)) for name, size in _SIZES.items()}
    logits = -1.6 + sum(rng.normal(0, 0.45, size)[picks[name]] for name, size in _SIZES.items())
    tastes, traits = (rng.normal(0, 0.7, (_SIZES[name], _RANK))[picks[name]] for name in ("user", "item"))
    price, unpriced = np.round(rng.lognormal(3, 1.5, rows), 2), rng.random(rows) < 0.1
    logits += (tastes * traits).sum(axis=1) + np.where(unpriced, -0.5, -0.3 * (np.log1p(price) - 3))
    probabilities = 1 / (1 + np.exp(-logits))
    log = {
        "click": (rng.random(rows) < probabilities).astype(np.int8),
        "user": rng.integers(2**64, size=_SIZES["user"], dtype=np.uint64)[picks["user"]],
        "item": np.array([f"sku-{n:05x}" for n in rng.permutation(_SIZES["item"])])[picks["item"]],
        "site": pa.array(picks["site"], mask=rng.random(rows) < 0.02),
        "hour": picks["hour"],
        "device": np.array(["phone", "desktop", "tablet", "tv"])[picks["device"]],
        "price": pa.array(price, mask=unpriced),
    }
    return pa.table(log), probabilities


def write_click_log(folder: Path, train_rows: int, test_rows: int) -> tuple[NDArray[np.int8], NDArray[np.float64]]:
    """Write train.csv and test.csv. Returns the test rows' clicks and their probabilities."""
    log, probabilities = click_log(train_rows + test_rows)
    with writing(f"the click log to {folder}"):
        folder.mkdir(parents=True, exist_ok=True)
        for name, rows in (("train.csv", log.slice(0, train_rows)), ("test.csv", log.slice(train_rows))):
            text = pa.BufferOutputStream()
            pa.csv.write_csv(rows, text)
            content, path = text.getvalue().to_pybytes(), folder / name
            if path.exists() and path.read_bytes() != content:
                raise InputError(f"{path} exists and isn't the demo's. Choose another --out.")
            with files.replace(path) as file:
                file.write(content)
    return log["click"].to_numpy()[train_rows:], probabilities[train_rows:]


def _power_law(size: int) -> NDArray[np.float64]:
    weights = np.arange(1, size + 1) ** -0.7
    return np.asarray(weights / weights.sum())

"""The loss on other rows after one epoch of large data: with the default batch, and with others.

python benchmarks/batch_size.py [--rows N] [--batches N...] [--models NAME...] [--hidden SIZES]
"""

import argparse

import numpy as np
import pyarrow as pa
from logs import _effects

import sparseloom as sl
from sparseloom.inference.model import scorer_of

CARDINALITIES = (30, 300, 3_000, 30_000, 300_000, 3_000_000)
TEST_ROWS = 500_000


def generate(rows, seed):
    """Ids with a heavy tail. A click's logit adds a term for each, and two products of pairs."""
    rng = np.random.default_rng(seed)
    ids = [(size ** rng.random(rows, np.float32)).astype(np.int32) + (n << 24) for n, size in enumerate(CARDINALITIES)]
    terms = [_effects(column).astype(np.float32) for column in ids]
    logits = -1.5 + 0.6 * sum(terms) + 1.5 * (terms[0] * terms[2] + terms[1] * terms[3])
    clicks = rng.random(rows, np.float32) < 1 / (1 + np.exp(-logits))
    return pa.table({"click": clicks, **{f"f{n}": column for n, column in enumerate(ids)}})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=40_000_000)
    parser.add_argument("--batches", type=int, nargs="+", default=[4096])
    parser.add_argument("--models", nargs="+", default=["lr", "fm", "deepfm"])
    parser.add_argument("--hidden", help="Of deepfm.")
    given = parser.parse_args()
    data, test = generate(given.rows, 0), generate(TEST_ROWS, 1)
    print(f"{given.rows:,} rows\n{'model':8}{'batch':>8}{'slices':>8}{'log loss':>10}")
    for name in given.models:
        for batch_size in (None, *given.batches):
            hidden = given.hidden if name == "deepfm" else None
            options = {"model": name, "hidden": hidden, "batch_size": batch_size, "categorical": data.column_names[1:]}
            model = sl.train(data, epochs=1, quiet=True, **options)
            job = scorer_of(model).job
            slices, loss = job.batch_size // job.slice_size, model.evaluate(test)["logloss"]
            print(f"{name:8}{job.batch_size:8}{slices:8}{loss:10.5f}{'' if batch_size else '  default'}", flush=True)

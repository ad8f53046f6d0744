"""Scores with default settings on public data, over five seeds. The folder's layout is in docs/development.md.

python benchmarks/quality.py "$SPARSELOOM_DATA"
"""

import sys
from pathlib import Path

import sparseloom as sl

CRITEO = ("criteo/train.tsv", "criteo/test.tsv", "auc", {})
MOVIELENS = ("movielens/ratings-train.csv", "movielens/ratings-test.csv", "rmse", {"ignore": "timestamp"})

if __name__ == "__main__":
    folder = Path(sys.argv[1])
    for train, test, metric, options in (CRITEO, MOVIELENS):
        for model in ("lr", "fm", "deepfm"):
            runs = (sl.train(folder / train, model=model, seed=seed, quiet=True, **options) for seed in range(5))
            scores = [run.evaluate(folder / test)[metric] for run in runs]
            print(
                f"{Path(train).parent!s:10}{model:7}{metric} {scores[0]:.4f}  ({min(scores):.4f} to {max(scores):.4f})"
            )
    for options in ({"epochs": 1}, {}):
        train, test, metric, _ = CRITEO
        layouts = [{}, *[{"mode": "async", "workers": 2, "shards": 2}] * 5]
        sync, *others = (
            sl.train(folder / train, quiet=True, **options, **each).evaluate(folder / test)[metric] for each in layouts
        )
        print(f"criteo    deepfm {options}: sync {sync:.4f}, async {min(others):.4f} to {max(others):.4f}")

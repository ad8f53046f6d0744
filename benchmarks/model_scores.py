"""Each built-in model's score with default settings on public data, over five seeds.

The folder's layout is in CONTRIBUTING.md.

python benchmarks/model_scores.py "$SPARSELOOM_DATA" [criteo|movielens|amazon-beauty|async]... [--seeds N]
"""

import argparse
from pathlib import Path

import sparseloom as sl

CRITEO = ("criteo/train.tsv", "criteo/test.tsv", "auc", {})
MOVIELENS = ("movielens/ratings-train.csv", "movielens/ratings-test.csv", "rmse", {"ignore": "timestamp"})
BEAUTY = ("amazon-beauty/train.parquet", "amazon-beauty/test.parquet", "auc", {"sequence": "history:item"})
PARTS = {
    "criteo": (CRITEO, ["lr", "fm", "ffm", "wide-deep", "deepfm", "dcnv2", "dlrm", "mmoe"]),
    "movielens": (MOVIELENS, ["lr", "fm", "ffm", "deepfm"]),
    "amazon-beauty": (BEAUTY, ["din"]),
}


def score(folder, data, **options):
    train, test, metric, own = data
    return sl.train(folder / train, quiet=True, **own, **options).evaluate(folder / test)[metric]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("parts", nargs="*", default=[*PARTS, "async"])
    parser.add_argument("--seeds", type=int, default=5)
    given = parser.parse_args()
    for name in (name for name in given.parts if name != "async"):
        data, models = PARTS[name]
        for model in models:
            scores = [score(given.folder, data, model=model, seed=seed) for seed in range(given.seeds)]
            print(f"{name:15}{model:11}{data[2]} {scores[0]:.4f}  ({min(scores):.4f} to {max(scores):.4f})", flush=True)
    for options in ({"epochs": 1}, {}) if "async" in given.parts else ():
        layouts = [{}, *[{"mode": "async", "workers": 2, "shards": 2}] * given.seeds]
        sync, *others = (score(given.folder, CRITEO, **options, **each) for each in layouts)
        print(f"criteo deepfm {options}: sync {sync:.4f}, async {min(others):.4f} to {max(others):.4f}")

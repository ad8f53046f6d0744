"""The peers' side of quality.py. It runs in their environment, and prints the score on a folder's test.csv.

Each has its defaults, its own handling of categories and a learning rate of at least 0.1. It stops early by a share of
train.csv as large as Sparseloom's. With --refit, it then trains on all rows for the best number of rounds.
"""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.metrics import roc_auc_score, root_mean_squared_error

MOST_ROUNDS = 1000
PATIENCE = 50


def fit_catboost(X, y, *, valid, rounds, is_binary, seed):
    """Return the model, and its best number of rounds."""
    import catboost

    kind = catboost.CatBoostClassifier if is_binary else catboost.CatBoostRegressor
    categories = list(X.select_dtypes("category"))
    model = kind(rounds, learning_rate=0.15, cat_features=categories, random_seed=seed, allow_writing_files=False)
    model.fit(X, y, eval_set=valid, early_stopping_rounds=PATIENCE if valid else None, verbose=False)
    return model, model.tree_count_


def fit_lightgbm(X, y, *, valid, rounds, is_binary, seed):
    """Return the model, and its best number of rounds."""
    import lightgbm

    kind = lightgbm.LGBMClassifier if is_binary else lightgbm.LGBMRegressor
    model = kind(n_estimators=rounds, learning_rate=0.1, random_state=seed, verbose=-1)
    stopping = {"eval_set": [valid], "callbacks": [lightgbm.early_stopping(PATIENCE, verbose=False)]} if valid else {}
    model.fit(X, y, **stopping)
    return model, model.best_iteration_


FITS = {"catboost": fit_catboost, "lightgbm": fit_lightgbm}


def read(folder, numeric):
    """Return the training rows and the test rows, with the same categories in both."""
    train, test = (pd.read_csv(folder / name, dtype=str, keep_default_na=False) for name in ("train.csv", "test.csv"))
    both = pd.concat([train, test], ignore_index=True)
    for name in both:
        is_number = name == "label" or name in numeric
        both[name] = pd.to_numeric(both[name]) if is_number else both[name].astype("category")
    return both[: len(train)], both[len(train) :]


def score(given):
    train, test = read(given.folder, given.numeric)
    X = train.drop(columns="label")
    y = train["label"]
    held_out_share = min(max(4096 / len(X), 0.05), 0.1)
    is_held_out = np.random.default_rng(given.seed).random(len(X)) < held_out_share

    fit = FITS[given.peer]
    settings = {"is_binary": given.metric == "auc", "seed": given.seed}
    valid = (X[is_held_out], y[is_held_out])
    model, best_rounds = fit(X[~is_held_out], y[~is_held_out], valid=valid, rounds=MOST_ROUNDS, **settings)
    if given.refit:
        model, _ = fit(X, y, valid=None, rounds=best_rounds, **settings)

    if given.metric == "auc":
        return roc_auc_score(test["label"], model.predict_proba(test[X.columns])[:, 1])
    return root_mean_squared_error(test["label"], model.predict(test[X.columns]))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peer", choices=FITS)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--metric", choices=["auc", "rmse"], required=True)
    parser.add_argument("--numeric", nargs="*", default=[])
    parser.add_argument("--refit", action="store_true")
    parser.add_argument("--seed", type=int, default=0)
    print(score(parser.parse_args()))

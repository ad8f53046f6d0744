"""--best-by decides which checkpoint is published, and when a run stops."""

import numpy as np
import pyarrow as pa
import pytest
from support import click_table, train
from support.logs import event_log

import sparseloom as sl
from sparseloom.config.job import Job
from sparseloom.training.publishing.best_by import Criterion

JOB = {"batch_size": 50, "lr": 0.5, "l2": 0, "threads": 1, "publish_anyway": True}
TRAIN = click_table(800)
VALID = click_table(600, seed=1)


def validations(model):
    return [event for event in model.history if event["kind"] == "validation"]


def test_the_best_by_each_metric_is_published_and_patience_counts_from_it():
    best_steps = set()
    for metric, best_of in (("loss", min), ("logloss", min), ("AUC", max), ("gauc", max)):
        model = train(TRAIN, valid=VALID, group="site", best_by=metric, patience=6, **JOB)
        history = validations(model)
        best = best_of(history, key=lambda event: event[metric.lower()])
        assert model.step == best["step"]
        assert len(history) - 1 - history.index(best) == 6
        best_steps.add(model.step)
    assert len(best_steps) > 1


def test_a_run_that_is_cut_short_still_goes_by_it(tmp_path):
    whole = train(TRAIN, valid=VALID, best_by="auc", **JOB)
    cut = train(TRAIN, valid=VALID, best_by="auc", out=tmp_path, max_steps=whole.step + 1, **JOB)
    assert cut.step == max(validations(cut), key=lambda event: event["auc"])["step"]
    assert train(TRAIN, valid=VALID, out=tmp_path, publish_anyway=True).fingerprint == whole.fingerprint
    with pytest.raises(sl.InputError, match="--best-by was auc and is now logloss"):
        train(TRAIN, valid=VALID, out=tmp_path, best_by="logloss")


def test_a_retrieval_run_goes_by_lists_of_any_length():
    log = event_log(1500, users=150).drop_columns("click")
    options = {"user": "user", "item": "item", "time": "ts", "refit": False, "threads": 1, "publish_anyway": True}
    model = sl.train(log, best_by="NDCG@25", quiet=True, **options)
    assert model.step == max(validations(model), key=lambda event: event["ndcg@25"])["step"]

    for metric, message in (("auc", "Choose from: loss, recall@10, ndcg@10, mrr"), ("recall@0", "from 1 to 1,000")):
        with pytest.raises(sl.InputError, match=message):
            sl.train(log, best_by=metric, quiet=True, **options)


def test_several_labels_offer_each_ones_metric_and_the_mean():
    labels = {"click": {"task": "binary"}, "buy": {"task": "binary"}, "Price": {"task": "regression"}}
    scores = {"auc_click": 0.75, "auc_buy": 0.5, "logloss_buy": 0.25, "rmse_Price": 3.0}
    for metric, cost in {"auc": -0.625, "auc_buy": -0.5, "logloss_buy": 0.25, "rmse": 3.0, "rmse_Price": 3.0}.items():
        assert Criterion.of(Job.of({"labels": labels, "best_by": metric})).cost(scores) == cost


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"best_by": "rmse"}, "not among this run's metrics. Choose from: loss, auc, logloss.$"),
        ({"best_by": "gauc"}, "--best-by gauc needs --group"),
        ({"best_by": "auc", "epochs": 1}, "this run has none"),
        ({"best_by": "auc", "valid": VALID.set_column(0, "click", pa.array(np.ones(600, int)))}, "leave auc undefined"),
    ],
)
def test_a_metric_that_the_run_cannot_give_is_refused_before_any_step(options, message):
    logged = []
    with pytest.raises(sl.InputError, match=message):
        train(TRAIN, callbacks=[logged.append], **options)
    assert not logged

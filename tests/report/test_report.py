import json
import struct
from html.parser import HTMLParser

import numpy as np
import pyarrow as pa
import pytest
from sklearn import metrics
from support import click_table, train, write_csv
from tensorboardX.proto.event_pb2 import Event

from sparseloom.checkpoint.directory import CheckpointDirectory
from sparseloom.training.state import RunState

NASTY = "</svg></script><img src=x onerror=alert(1)>&{{7*7}}"


class Page(HTMLParser):
    def __init__(self, folder):
        super().__init__()
        self.tags, self.attributes, self.text = [], set(), ""
        self.feed((folder / "report.html").read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes |= {name for name, _ in attributes}

    def handle_data(self, data):
        self.text += data


def reported(data, out, **options):
    model = train(data, out=out, no_report=False, **options)
    return model, RunState.of(CheckpointDirectory(out).manifest("latest"), out), Page(out)


def test_the_curves_and_shares_are_those_of_the_validation_rows(clicks, tmp_path):
    valid = click_table(3000, seed=1)
    valid = valid.set_column(1, "user", pa.array(np.where(np.arange(3000) < 450, np.uint64(5), valid["user"])))
    model, record, page = reported(clicks, tmp_path, valid=valid, epochs=2)
    insight, truth, predicted = record.position.chosen.insight, valid["click"].to_numpy(), model.predict(valid)
    curves = insight.labels["click"]
    assert insight.unseen == {"user": 0.15, "item": 0, "site": 0, "price": 0}
    constant = metrics.log_loss(truth, np.full(3000, clicks["click"].to_numpy().mean()))
    assert curves.baseline["logloss"] == pytest.approx(constant, abs=1e-4)
    (x, y), (exact_x, exact_y, _) = np.transpose(curves.roc), metrics.roc_curve(truth, predicted)
    assert (curves.roc[0], curves.roc[-1]) == ((0, 0), (1, 1))
    np.testing.assert_allclose(y, np.interp(x + y, exact_x + exact_y, exact_y), atol=0.002)
    groups = np.array_split(np.argsort(predicted), 12)
    np.testing.assert_allclose(curves.calibration, [(predicted[g].mean(), truth[g].mean()) for g in groups], atol=0.02)
    for expected in (
        f"{metrics.roc_auc_score(truth, predicted):.4g}",
        "15.0%",
        model.fingerprint,
        "milliseconds a step",
    ):
        assert expected in page.text
    assert page.tags.count("svg") == 5


def test_regression_has_residuals_and_the_spread_as_its_baseline(clicks, tmp_path):
    rows = clicks.append_column("rating", pa.array(50 + 10.0 * clicks["click"].to_numpy() + np.arange(6000) % 7))
    model, record, page = reported(rows, tmp_path, label="rating", valid=rows, epochs=3)
    curves, truth = record.position.chosen.insight.labels["rating"], rows["rating"].to_numpy()
    (gaps, shares), errors = np.transpose(curves.residuals), truth - model.predict(rows)
    assert curves.baseline["rmse"] == pytest.approx(truth.std(), rel=1e-4)
    assert np.sqrt(shares @ gaps**2) == pytest.approx(np.sqrt(np.mean(errors**2)), rel=0.03)
    assert "Residuals of rating" in page.text


def test_names_stay_text_and_nothing_is_fetched_or_run(clicks, tmp_path):
    rows = clicks.rename_columns([NASTY, "user", f"{NASTY}2", "site", "price"]).append_column("b", clicks["click"])
    page = reported(rows, tmp_path / "<b>", label=[NASTY, "b"], model="mmoe", hidden=4, max_steps=30)[2]
    assert f"ROC of {NASTY}" in page.text
    assert f"{NASTY}2" in page.text
    assert not {"script", "img", "link", "iframe"} & set(page.tags)
    assert not {"src", "href", "xlink:href", "onerror"} & page.attributes


def test_a_run_without_validation_says_what_it_was_scored_on(clicks, tmp_path):
    assert "flatters the model" in reported(clicks[:2], tmp_path, epochs=1)[2].text


def test_days_are_listed_and_drawn(tmp_path):
    for day in (1, 2, 4):
        write_csv(click_table(400, day), tmp_path / f"2026-01-0{day}")
    _, record, page = reported(
        f"{tmp_path}/{{day}}", tmp_path / "run", days="2026-01-01..2026-01-04", skip_missing=True
    )
    for expected in ("rows of 2026-01-04, before", "Each day's auc", "skipped", f"{record.days[1].scores['auc']:.4g}"):
        assert expected in page.text


def test_metrics_have_each_step_once_after_a_resume(clicks, tmp_path):
    options = {"batch_size": 500, "epochs": 2, "holdout": 0.1}
    reported(clicks, tmp_path / "whole", **options)
    for steps in (7, None):
        reported(clicks, tmp_path / "run", max_steps=steps, tensorboard=tmp_path / "board" / str(steps), **options)
    text = (tmp_path / "run/metrics.jsonl").read_text()
    assert text == (tmp_path / "whole/metrics.jsonl").read_text()
    logged = {each["step"]: each["loss"] for each in map(json.loads, text.splitlines()) if each["kind"] == "train"}
    assert list(logged) == list(range(1, 23))

    scalars = []
    for path in sorted((tmp_path / "board").glob("*/*")):
        data = path.read_bytes()
        while data:
            [size] = struct.unpack_from("<Q", data)
            event, data = Event.FromString(data[12 : 12 + size]), data[16 + size :]
            scalars += [(value.tag, event.step, value.simple_value) for value in event.summary.value]
    assert [each[1:] for each in scalars if each[0] == "train/loss"] == [(n, np.float32(logged[n])) for n in logged]
    assert sum(tag == "validation/auc" for tag, *_ in scalars) == 9

import json
from html.parser import HTMLParser
from xml.etree import ElementTree

import numpy as np
import pyarrow as pa
import pytest
from scipy import stats
from support import click_table, command, event_logs, train, write_csv

import sparseloom as sl
from sparseloom.report import charts
from sparseloom.report.explanations import format_score

NASTY = "</svg><script>alert(1)</script>{{7*7}}"


def twins(rows, seed, groups=None):
    """The columns a and b tell equally much of the label. With `groups`, a row is repeated under one user."""
    rng = np.random.default_rng(seed)
    a, b = rng.integers(2, size=(2, groups or rows))
    clicks = (rng.random(len(a)) < 1 / (1 + np.exp(1.5 - 1.5 * (a + b)))).astype(np.int64)
    table = pa.table({"click": clicks, "a": a, "b": b, "user": np.arange(len(a))})
    return table.take(np.arange(rows) % len(a))


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    rows = twins(3000, seed=0)
    mirrored = rows.rename_columns(["click", "b", "a", "user"])
    for name, data, features in (("a", rows, "a"), ("b", mirrored, "b"), ("both", rows, "a,b")):
        train(data, out=folder / name, model="lr", features=features, categorical=features, epochs=3)
        train(data, out=folder / f"{name}-grouped", model="lr", features=features, categorical=features, group="user")
    return folder


def verdict(runs, names, data):
    return sl.compare([runs / name for name in names], data)["differences"][0]["verdict"]


def test_equally_good_models_differ_by_noise_and_a_better_one_by_more(runs):
    assert [verdict(runs, "ab", twins(2000, seed)) for seed in range(1, 21)].count("noise") >= 19
    assert {verdict(runs, ["a", "both"], twins(2000, seed)) for seed in range(1, 4)} == {"better"}
    assert verdict(runs, ["both", "a"], twins(2000, 1)) == "worse"
    assert verdict(runs, "aa", twins(2000, 1)) == "noise"
    assert verdict(runs, ["a", "both"], twins(5, 1)) == "unknown"


def test_the_noise_is_that_of_a_paired_t_test(runs):
    rows = twins(20_000, seed=1)
    labels = rows["click"].to_numpy()
    first, second = (-np.log(np.abs(1 - labels - sl.load(runs / name).predict(rows))) for name in ("a", "both"))
    interval = stats.ttest_rel(second, first).confidence_interval(0.99)
    gap = sl.compare([runs / "a", runs / "both"], rows)["differences"][0]["metrics"]["logloss"]
    assert gap["difference"] == pytest.approx((interval.low + interval.high) / 2, rel=1e-4)
    assert gap["margin"] == pytest.approx((interval.high - interval.low) / 2, rel=0.25)


def test_one_user_s_rows_are_one_piece_of_evidence(runs):
    logs = [twins(6000, seed, groups=200) for seed in range(1, 7)]
    assert {verdict(runs, ["a-grouped", "b-grouped"], log) for log in logs} == {"noise"}
    assert {verdict(runs, "ab", log) for log in logs} > {"noise"}


def test_settings_and_curves_need_no_data(clicks, tmp_path):
    for name, rate in (("slow", 0.01), ("fast", 0.2)):
        train(clicks, out=tmp_path / name, lr=rate, epochs=2, holdout=0.1)
    names = [tmp_path / "slow", tmp_path / "fast"]
    result = json.loads(command("compare", *names, "--json"))
    assert result["settings"]["optimizer.lr"] == [0.01, 0.2]
    assert not {"model", "seed", "data"} & set(result["settings"])
    assert [run["history"] for run in result["runs"]] == [sl.load(name).history for name in names]
    last = [event for event in result["runs"][1]["history"] if event["kind"] == "validation"][-1]
    text = command("compare", *names)
    assert all(part in text for part in ("optimizer.lr", "training loss", f"{last['auc']:.4f}", "--data"))

    data = write_csv(click_table(3000, seed=1), tmp_path / "test.csv")
    assert "fast is better than" in command("compare", *names, "--data", data)
    assert "pass it as --data" in command("compare", *names, data, code=2)
    assert "two or more" in command("compare", names[0], code=2)


def test_runs_that_are_scored_differently_are_refused(clicks, tmp_path):
    rows = clicks.append_column("w", [np.arange(6000) % 3 + 0.5]).append_column("buy", [np.arange(6000) % 2])
    kinds = {"plain": {}, "weighted": {"weight": "w"}, "buy": {"label": "buy"}}
    for name, options in kinds.items():
        train(rows, **{"out": tmp_path / name, "label": "click", "features": "user", "max_steps": 2, **options})
    with pytest.raises(sl.InputError, match=r'predicts "click" .* "buy"'):
        sl.compare([tmp_path / "plain", tmp_path / "buy"], rows)
    with pytest.raises(sl.InputError, match="--ignore w"):
        sl.compare([tmp_path / "plain", tmp_path / "weighted"], rows)
    scores = sl.compare([tmp_path / "plain", tmp_path / "weighted"], rows, ignore="w")["runs"][1]["scores"]
    assert scores == sl.load(tmp_path / "weighted").evaluate(rows, ignore="w")


def test_two_tower_runs_are_compared_by_their_lists(tmp_path):
    items = event_logs.walks(300, 120, 8)
    log = event_logs.events(items[:, :-1])
    for name, options in (("begun", {"epochs": 1, "max_steps": 1}), ("done", {"epochs": 10})):
        sl.train(log, user="user", item="item", time="time", holdout=0, out=tmp_path / name, quiet=True, **options)
    later = event_logs.events(items[:, -1:], first_time=7)
    [difference] = sl.compare([tmp_path / "begun", tmp_path / "done"], later, top=5)["differences"]
    assert (difference["verdict"], list(difference["metrics"])) == ("better", ["recall@5", "ndcg@5", "mrr"])
    assert "use recommend" in command("predict", tmp_path / "done", write_csv(later, tmp_path / "later.csv"), code=2)


@pytest.mark.parametrize("num_runs", [2, 3, 5, 9])
def test_a_chart_has_room_for_every_runs_name(num_runs):
    series = {f"run {number}": [(0, number), (1, 0)] for number in range(num_runs)}
    chart = ElementTree.fromstring(charts.lines(series, "", "", x_names=["2026-01-01", "2026-01-02"]))
    [legend] = [group for group in chart.iterfind(".//{*}g[@class='legends']") if len(group)]
    top = float(legend.get("transform").split(",")[1].strip(" )"))
    baselines = [top + float(text.get("y")) for text in legend.iterfind(".//{*}text")]
    assert len(baselines) == num_runs
    assert max(baselines) < float(chart.get("viewBox").split()[-1])


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text = set(), ""
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)

    def handle_data(self, data):
        self.text += data


def test_pages_go_only_where_they_are_asked_to_and_keep_text_as_text(clicks, tmp_path):
    rows = clicks.rename_columns(["click", NASTY, "item", "site", "price"])
    names = [tmp_path / "<script>", tmp_path / "other"]
    train(rows, out=names[0], max_steps=20, no_report=False)
    train(rows, out=names[1], max_steps=20, ignore=[NASTY])
    before = {path: path.read_bytes() for path in names[0].rglob("*") if path.is_file()}

    rows = rows.append_column("shop", [[f"{NASTY}{number % 2}" for number in range(6000)]])
    result = sl.load(names[0]).evaluate(rows, by="shop", importance=True, report=tmp_path / "new" / "eval.html")
    sl.compare(names, rows, report=tmp_path / "compare.html")
    assert {path: path.read_bytes() for path in names[0].rglob("*") if path.is_file()} == before

    evaluated, compared = Page(tmp_path / "new" / "eval.html"), Page(tmp_path / "compare.html")
    assert all(text in evaluated.text for text in (f"{NASTY}1", f"{result['importance'][NASTY]:.5f}", "Settings"))
    assert all(text in compared.text for text in (f"columns.{NASTY}.role", "<script>", "Validation auc"))
    assert "script" not in evaluated.tags | compared.tags

    for path, message in ((tmp_path / "a.csv", r"ends in \.html"), (names[0] / "checkpoints" / "a.html", "--report")):
        with pytest.raises(sl.InputError, match=message):
            sl.load(names[0]).evaluate(rows, report=path)


def test_the_page_of_contributions_sums_up_all_rows_and_draws_the_first(clicks, tmp_path):
    rows = clicks[:300].rename_columns(["click", NASTY, "item\u202e", "site", "price"])
    for number in range(8):
        rows = rows.append_column(f"c{number}", [[f"v{row % (number + 2)}" for row in range(300)]])
    model = train(rows, out=tmp_path / "run", slice_size=8, max_steps=5, publish_anyway=True)
    parts = [write_csv(part, tmp_path / f"{number}.csv") for number, part in enumerate([rows[:4], rows[4:]])]
    explained = model.explain(parts)

    command("predict", tmp_path / "run", *parts, "--explain", "--keep=c0", "--report", tmp_path / "why.html")

    page = Page(tmp_path / "why.html")
    assert "script" not in page.tags
    for column, name in ((NASTY, NASTY), ("item\u202e", r"item\u202e")):
        mean = np.abs(explained[f"contribution_{column}"].to_numpy()).mean(dtype=np.float64)
        assert name + format_score(mean) in page.text
    prediction, _, *terms = explained.to_pylist()[5].values()
    sixth = page.text.partition("Row 6, c0 v1")[2]
    assert f"{prediction:.4f}" in sixth
    assert f"(4 others){sum(sorted(terms, key=abs)[:4]):+.3f}" in sixth
    assert "Row 7" not in page.text
    assert "--explain" in command("predict", tmp_path / "run", *parts, "--report", tmp_path / "why.html", code=2)

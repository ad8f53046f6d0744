"""Each day's drift, and the days whose feed is plainly broken."""

import json
import re
import shutil
from datetime import datetime, timedelta
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest
from support import STORED_RUNS, click_table, command, summary, train, write_csv

import sparseloom as sl
from sparseloom.config.job import Job
from sparseloom.data.features.feature import Feature
from sparseloom.data.label import Label
from sparseloom.data.schema import Schema
from sparseloom.training.daily import archive, drift, feed_checks
from sparseloom.training.daily.calendar import Period
from sparseloom.training.state import Day, Drift, LabelDrift, RunState

MONDAY = datetime(2026, 1, 5)


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(number, table):
    write_csv(table, f"2026-01-0{number}.csv")


def days(first, last, **options):
    return train("{day}.csv", days=f"2026-01-0{first}..2026-01-0{last}", out="run", **options)


def figures(name):
    return json.loads(Path(f"run/drift/{name}.json").read_text())


def replaced(table, name, values):
    return table.set_column(table.column_names.index(name), name, values)


def share_not_in(values, known):
    return np.mean([value not in known for value in values if value is not None])


@pytest.mark.parametrize("columns", [{}, {"site": {"table": "item"}}], ids=["own tables", "a shared table"])
def test_the_figures_are_those_of_the_file(columns):
    first = click_table(800, 1)
    second = click_table(700, 2)
    second = replaced(second, "item", pc.replace_substring(second["item"], "item-1", "new-1"))
    write(1, first)
    write(2, second)
    before = days(1, 1, columns=columns)
    days(2, 2, no_report=False)

    day = figures("2026-01-02")
    assert day == figures("latest")
    assert (day["status"], day["rows"], day["usual_rows"], day["alerts"]) == ("trained", 700, 800, [])
    rate = np.mean(second["click"].to_numpy())
    calibration = before.predict(second).mean() / rate
    assert day["labels"]["click"] == pytest.approx({"mean": rate, "calibration": calibration, "blank": 0}, rel=1e-5)
    for name in ("user", "item", "site", "price"):
        assert day["columns"][name]["blank"] == pytest.approx(second[name].null_count / 700, rel=1e-3)
    for name in ("user", "item", "site"):
        expected = share_not_in(second[name].to_pylist(), set(first[name].to_pylist()))
        assert day["columns"][name]["new_ids"] == pytest.approx(expected, rel=1e-3)
    assert day["columns"]["item"]["new_ids"] > 0.2
    assert day["columns"]["price"]["new_ids"] is None
    assert figures("2026-01-01")["labels"]["click"]["calibration"] is None


@pytest.mark.parametrize(
    ("broken", "message"),
    [
        (click_table(60, 3), "it has 60 rows, where 600 are usual"),
        (click_table(600, 3)[:0], "it has 0 rows"),
        (replaced(click_table(600, 3), "price", pa.nulls(600, pa.float64())), "--drop-columns price"),
        (replaced(click_table(600, 3), "item", pa.array(["item-1"] * 6 + [None] * 594)), '"item" is blank in 99.0%'),
    ],
    ids=["few rows", "no rows", "no numbers", "few ids"],
)
def test_a_broken_feed_stops_before_training_and_is_accepted_once(broken, message):
    write(1, click_table(600, 1))
    write(2, broken)
    write(3, broken)
    before = days(1, 1).fingerprint
    with pytest.raises(sl.InputError, match=message):
        days(2, 3, no_report=False, checkpoint_steps=1)
    assert sl.load("run@latest").fingerprint == before
    refused = figures("2026-01-02")
    assert refused["status"] == "refused"
    assert message in refused["reason"]
    assert "2026-01-02 was refused" in Path("run/report.html").read_text()

    days(2, 3, no_report=False, accept_days="2026-01-02")
    assert summary("run")["day"] == "2026-01-03"
    assert (figures("2026-01-02")["status"], figures("2026-01-02")["alerts"]) == ("trained", refused["alerts"])
    assert "was refused" not in Path("run/report.html").read_text()

    write(1, click_table(600, 4))
    assert train(None, backfill="2026-01-01", out="run").fingerprint != before  # It doesn't ask again.


def test_a_day_that_cannot_be_read_has_its_reason():
    write(1, click_table(300, 1))
    write(2, click_table(300, 2).drop_columns("item"))
    with pytest.raises(sl.InputError, match='"item"') as refusal:
        days(1, 2, no_report=False)
    day = figures("latest")
    assert (day["day"], day["status"], day["reason"], day["rows"]) == (
        "2026-01-02",
        "refused",
        str(refusal.value),
        None,
    )


def test_inverted_labels_draw_a_warning_without_any_requirement(caplog):
    write(1, click_table(1500, 1))
    write(2, replaced(click_table(600, 2), "click", pc.subtract(1, click_table(600, 2)["click"])))
    days(1, 2, no_report=False)
    assert "Check its labels" in caplog.text
    assert 'AUC for "click" is 0.' in figures("latest")["alerts"][0]


def test_a_column_s_name_stays_text():
    name = "<script>a b</script>"
    for number in (1, 2):
        write(
            number, click_table(200, number).append_column(name, pa.array(["x", "y"] * 100, mask=[number == 2] * 200))
        )
    error = command("train", "{day}.csv", "--days=2026-01-01..2026-01-02", "--model=lr", "--out=run", code=2)
    assert f"--drop-columns '{name}'" in error
    page = Path("run/report.html").read_text()
    assert "<script" not in page
    assert "<td>&lt;script&gt;a b&lt;/script&gt;</td><td><b>100.0%</b></td>" in page


def alarms(rows, filled=None, *, hourly=False, start=MONDAY):
    """The places at which a run with these counts stops. Each such day is then accepted."""
    schema = Schema(features=(Feature(name="tag", role="categorical"),), labels=(Label(name="y", task="binary"),))
    state = RunState(job=Job(), encoding=schema, data=[], valid=[])
    places = []
    for place, count in enumerate(rows):
        period = Period(start + place * timedelta(hours=1 if hourly else 24), hourly)
        blank = {"tag": 1 - filled[place] / count if filled else 0.0} if count else {}
        day = Day(day=str(period), first_step=0, rows=count)
        day.drift = Drift(usual_rows=drift.usual_rows(state, period), blank=blank)
        try:
            feed_checks.check(state, day, schema, blank_on=None)
        except sl.InputError:
            places.append(place)
            day.accepted = True
        state.days.append(day)
        archive.put_away_old_days(state, Path())
    assert len(state.archive.hourly_rows if state.archive else {}) <= 168
    return places


WEEK = [10_000] * 5
NIGHT_AND_DAY = [0, 20, 20, 20, 50, 200] + [10_000] * 17 + [200]


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        ([*WEEK, 2500, 2000] * 3, []),
        ([*WEEK, 500, 400] * 4, [5]),
        ([*WEEK, 4000, 4000, 1000, *WEEK], [7]),
        ([*WEEK, 4000, 4000] * 2 + [1000] * 5 + [400, 400] + [1000] * 40, [14]),
        ([*WEEK, 1000, *WEEK, 1000], [5, 11]),
        ([10**6] + [1000] * 20, [1]),
        ([90, 3, 70, 1, 0, 80], []),
        ([int(10_000 * 0.7**day) for day in range(20)], []),
    ],
    ids=["weekends", "empty weekends", "a Monday", "for good", "twice", "a large first day", "small", "a decline"],
)
def test_which_days_have_too_few_rows(rows, expected):
    assert alarms(rows) == expected


def test_which_hours_have_too_few_rows():
    later_morning = NIGHT_AND_DAY[-1:] + NIGHT_AND_DAY[:-1]
    assert alarms(NIGHT_AND_DAY * 2 + later_morning * 2, hourly=True) == []

    broken = NIGHT_AND_DAY * 3
    broken[24 + 12] //= 10
    assert alarms(broken, hourly=True) == [36]

    week = NIGHT_AND_DAY * 5 + [count // 10 for count in NIGHT_AND_DAY] * 2
    assert alarms(week * 3, hourly=True) == []

    fails_at_midnight = week * 2 + [count // 10 for count in week] * 2
    assert alarms(fails_at_midnight, hourly=True) == [14 * 24 + 7]


@pytest.mark.parametrize(
    ("filled", "expected"),
    [
        ([9000, 9000, 0, 0, 0, 9000, 9000, 0], [2, 7]),
        ([*[9000] * 5, 0, 0] * 3, [5]),
        ([9000, 5000, 2500], []),
        ([500, 800, 0, 0, 900, 700, 600, 500, 900, 0], []),
        ([8, 5, 9, 4, 7, 6, 8, 5, 0], []),
        ([500] * 8 + [0], [8]),
    ],
    ids=["twice", "weekends", "fewer", "a campaign", "rare", "sparse and steady"],
)
def test_which_days_have_lost_a_column(filled, expected):
    assert alarms([10_000] * len(filled), filled) == expected


def test_a_handful_of_rows_may_all_lack_a_column():
    assert alarms([60, 60, 8], [50, 55, 0]) == []


STEADY = [0.66, 0.67, 0.66, 0.65, 0.67, 0.66, 0.66]


@pytest.mark.parametrize(
    ("earlier", "auc", "looks_shuffled", "is_refused"),
    [
        (STEADY, 0.6, True, False),
        (STEADY, 0.5, False, False),
        (STEADY, 0.5, True, True),
        (STEADY, 0.35, False, True),
        ([*STEADY, 0.56], 0.5, True, True),
    ],
    ids=["a poor day", "new weather", "shuffled", "inverted", "after a poor day"],
)
def test_which_days_have_labels_that_the_model_cannot_predict(earlier, auc, looks_shuffled, is_refused):
    assert label_alarms([*earlier, auc], looks_shuffled) == ([len(earlier)] if is_refused else [])


def test_a_lasting_loss_of_skill_is_asked_about_once():
    assert label_alarms([*STEADY * 2, *[0.5] * 6], looks_shuffled=True) == [14]


def label_alarms(aucs, looks_shuffled):
    """The places at which a run with these scores stops. Each such day is then accepted."""
    schema = Schema(features=(Feature(name="tag", role="categorical"),), labels=(Label(name="y", task="binary"),))
    state = RunState(job=Job(require=("logloss<1",)), encoding=schema, data=[], valid=[])
    places = []
    for place, auc in enumerate(aucs):
        figures = Drift(blank={"y": 0}, labels={"y": LabelDrift(mean=0.2, skill=2 * auc - 1)})
        day = Day(day="2026-01-01", first_step=0, rows=1000, drift=figures)
        try:
            feed_checks.check_labels(state, day, lambda label: looks_shuffled)
        except sl.RejectedModelError:
            places.append(place)
        state.days.append(day)
    return places


def test_new_weather_passes_and_shuffled_labels_do_not():
    def day_of(seed, stormy):
        rng = np.random.default_rng(seed)
        ports = {name: rng.integers(30, size=600) for name in ("origin", "destination")}
        late = rng.random(600) < np.where(ports[stormy] < 15, 0.8, 0.2)
        tags = [f"a|t{tag}" if tag else None for tag in rng.integers(4, size=600)]
        return pa.table({"click": late.astype(int), **ports, "tags": tags, "same": ["x"] * 600})

    write(1, day_of(1, stormy="origin"))
    write(2, day_of(2, stormy="origin"))
    days(1, 2, model="lr", categorical="origin,destination,same", multi="tags", require="logloss<9")

    new_weather = day_of(3, stormy="destination")
    write(3, replaced(new_weather, "click", pa.array(np.random.default_rng(0).permutation(new_weather["click"]))))
    with pytest.raises(sl.RejectedModelError, match="shuffled or inverted"):
        days(3, 3, model="lr")
    write(3, new_weather)
    days(3, 3, model="lr", no_report=False)
    assert figures("latest")["scores"]["auc"] < 0.57
    assert figures("latest")["alerts"] == []


@pytest.mark.parametrize("has_old_logs", [True, False])
def test_a_column_that_goes_blank_on_the_first_day_after_format_1_stops_the_run(has_old_logs):
    shutil.copytree(STORED_RUNS / "v1_daily", ".", dirs_exist_ok=True)
    command("rollback", "run@2026-01-02")
    if not has_old_logs:
        shutil.rmtree("logs/2026-01-02")
    for part in Path("logs/2026-01-03").glob("part-*"):
        part.write_text(re.sub(r",i\d+,", ",,", part.read_text()))
    error = command("train", "logs/{day}", "--days=2026-01-03", "--out=run", code=2)
    assert '"item" is blank in every row, where up to 0.0% is usual' in error

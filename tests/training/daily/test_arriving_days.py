"""Days as they really arrive: unfinished, late, rewritten, missing, and unlike the first."""

import json
import os
import re
import shlex
import shutil
import tomllib
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import STORED_RUNS, click_table, command, stored, train, write_csv

import sparseloom as sl
from sparseloom.checkpoint.directory import CheckpointDirectory


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def day(number):
    return f"2026-01-{number:02d}"


def write(number, rows=200, *, part="part-0", done=False, seed=None, **columns):
    table = click_table(rows, seed=number if seed is None else seed)
    table = pa.table({**dict(zip(table.column_names, table.columns, strict=True)), **columns})
    path = Path("logs", day(number), part)
    path.parent.mkdir(parents=True, exist_ok=True)
    write_csv(table, path)
    if done:
        Path("logs", day(number), "_SUCCESS").touch()


def days(first, last, out="run", **options):
    return train("logs/{day}", days=f"{day(first)}..{day(last)}", out=out, **options)


def record(out="run"):
    return CheckpointDirectory(out).manifest("latest").run


def follow(advice):
    """Run the command that a refusal gives, and return the model's fingerprint."""
    command(*shlex.split(re.search(r"`sparseloom (train --backfill .*)`", str(advice))[1]))
    return sl.load("run").fingerprint


def test_a_daily_command_keeps_the_flags_that_it_leaves_out():
    for number in range(1, 12):
        write(number, 60, done=True)
    days(1, 10, keep=20, require_success=True, valid=f"logs/{day(1)}", max_idle_days=5, model="lr")
    write(12, 60)
    command("train", "--out=run", "--days", day(11))
    assert len(CheckpointDirectory("run").head().checkpoints) == 11
    assert record()["position"]["validations"][-1]["day"] == day(11)
    assert "--require-success asks for" in command("train", "--out=run", "--days", day(12), code=2)

    command("train", "--out=run", "--days", day(12), "--no-require-success", "--unset=valid,max-idle-days")
    assert (record()["valid"], record()["job"]["max_idle_days"]) == ([], None)


@pytest.mark.parametrize("part", ["part-0", "hour=00/part-0"])
def test_a_day_waits_for_its_marker_where_earlier_days_had_one(part):
    write(1, part=part, done=True)
    write(2, part=part)
    with pytest.raises(sl.InputError, match=f"{day(2)} is unfinished.*no _SUCCESS.*--no-require-success"):
        days(1, 2)
    days(1, 2, skip_missing=True)
    assert [each["day"] for each in record()["days"]] == [day(1)]

    shutil.rmtree(f"logs/{day(1)}")
    write(3, part=part, done=True)
    with pytest.raises(sl.InputError, match=f"{day(2)} is unfinished"):
        days(2, 3)
    write(2, part=part + "1", seed=20, done=True)
    days(2, 3)
    assert [each["rows"] for each in record()["days"]] == [200, 400, 200]


@pytest.mark.parametrize(
    ("part", "asked", "message"), [("part-1", (3, 3), "part-1 has arrived"), ("part-0", (2, 2), "part-0 has changed")]
)
def test_files_that_reach_a_trained_day_are_refused_with_the_way_to_replay(part, asked, message):
    for number in (1, 2, 3):
        write(number)
    trained = days(1, 2)
    os.utime(f"logs/{day(2)}/part-0", (0, 0))
    assert days(2, 2).fingerprint == trained.fingerprint

    write(2, part=part, seed=20)
    with pytest.raises(sl.InputError, match=message) as refusal:
        days(*asked)
    assert sl.load("run").fingerprint == trained.fingerprint
    assert follow(refusal.value) == days(1, 2, "clean").fingerprint


def test_changed_days_can_be_accepted_once():
    for number in (1, 2, 3):
        write(number)
    days(1, 1)
    write(1, part="part-1", seed=10)
    with pytest.raises(sl.InputError, match=r"--backfill.*--ignore-changed-days"):
        days(2, 2)
    days(2, 2, ignore_changed_days=True)
    days(1, 3)
    write(3, part="part-1", seed=30)
    with pytest.raises(sl.InputError, match=f"{day(3)} has been trained on"):
        days(1, 3)


def test_a_file_that_is_taken_away_matters_only_if_its_day_is_asked_for_again():
    write(1)
    write(1, part="part-1", seed=10)
    write(2)
    days(1, 1)
    Path(f"logs/{day(1)}/part-1").unlink()
    with pytest.raises(sl.InputError, match="with 2 files, and now has 1"):
        days(1, 1)
    assert days(1, 2).step > sl.load(f"run@{day(1)}").step


def test_a_missing_day_that_arrives_late_is_refused_with_the_way_to_replay():
    write(1)
    write(3)
    days(1, 3, skip_missing=True)
    write(2)
    with pytest.raises(sl.InputError, match=f"{day(2)} was missing") as refusal:
        days(1, 3)
    assert follow(refusal.value) == days(1, 3, "clean").fingerprint


def test_asking_for_a_day_that_was_skipped_is_refused_with_the_way_to_replay():
    for number in (1, 2, 3):
        write(number)
    skipping = days(1, 3, skip_days=day(2))
    assert days(1, 3).fingerprint == skipping.fingerprint
    with pytest.raises(sl.InputError, match=r"passed over") as refusal:
        days(2, 2)
    assert follow(refusal.value) == days(1, 3, "clean").fingerprint


def test_a_day_before_the_first_is_refused():
    write(1)
    write(2)
    days(2, 2)
    with pytest.raises(sl.InputError, match=f"began with {day(2)}.*--backfill {day(1)}"):
        days(1, 1)


def test_days_without_data_evict_nothing():
    for number in (1, 2):
        write(number)
    write(7, user=pa.array([5] * 200))
    before = days(1, 2, max_idle_days=3, min_show=0.95)
    assert days(3, 6, skip_days=f"{day(3)}..{day(6)}").fingerprint == before.fingerprint
    assert len(days(7, 7).store["user"]) > len(before.store["user"]) / 2


def test_a_joined_file_is_read_again_without_its_flag():
    for number, genres in ((1, 2), (2, 5)):
        write(number)
        Path("items.csv").write_text("item,genre\n" + "".join(f"item-{n},g{n % genres}\n" for n in range(40)))
        join = {"join": "items.csv:item"} if number == 1 else {}
        assert len(days(1, number, **join).store["genre"]) == genres

    write(3)
    Path("items.csv").write_text("item,genre\nother,g1\n")
    with pytest.raises(sl.InputError, match="No row matches"):
        days(3, 3)


@pytest.mark.parametrize("nothing", [pa.array([0.0] * 200), pa.nulls(200, pa.float64())], ids=["zeros", "blanks"])
def test_a_column_that_shows_nothing_is_settled_when_it_does(nothing, caplog):
    write(1, price=nothing)
    write(2)
    write(3)
    whole = days(1, 3, "whole")
    assert f'From {day(2)} on, "price" is read as numbers' in caplog.text
    write_csv(click_table(200, seed=2), "second.csv")
    assert stored(whole.store["price"]).keys() == stored(train("second.csv", epochs=1).store["price"]).keys()

    days(1, 1)
    days(2, 2, config="run/settings.toml", max_steps=sl.load("run").step + 2)
    assert tomllib.loads(Path("run/settings.toml").read_text())["columns"]["price"]["role"] == "numeric"
    assert days(2, 3).fingerprint == whole.fingerprint


def test_a_tiny_first_day_fixes_neither_the_batch_nor_the_buckets():
    write(1, 40)
    write(2, 4000)
    grown, large = days(1, 2), days(2, 2, "large")
    for key in ("batch_size", "optimizer", "l2"):
        assert record()["job"][key] == record("large")["job"][key]
    assert record()["encoding"]["features"] == record("large")["encoding"]["features"]
    assert len(grown.store["price"]) == len(large.store["price"])
    assert days(1, 2, "workers", workers=1).fingerprint == grown.fingerprint
    assert days(1, 2, "given", batch_size=40).step == 101


def test_new_buckets_start_from_the_old_ones_that_held_their_numbers():
    write(1, 300)
    write(2, 4000)
    before = days(1, 1, model="lr")
    after = days(2, 2, model="lr", lr=0, dense_lr=0)
    edges = record()["encoding"]["features"][-1]["edges"]
    assert len(edges) + 2 == len(after.store["price"]) > len(before.store["price"])
    rows = click_table(len(edges) + 1).set_column(4, "price", pa.array([*edges, None]))
    np.testing.assert_array_equal(after.predict(rows), before.predict(rows))


@pytest.mark.parametrize(("way_on", "most_rows"), [("numeric", 10), ("categorical", 200)])
def test_a_day_that_contradicts_a_guess_is_refused_with_ways_on_that_work(way_on, most_rows):
    write(1, price=pa.array(np.arange(200) % 7 << 60))
    write(2)
    write(3)
    with pytest.raises(sl.InputError, match=f'"price" was taken for ids.*{day(2)}.*--{way_on} price'):
        days(1, 2)
    assert CheckpointDirectory("run").manifest("latest").day == day(1)
    assert most_rows / 2 < len(days(1, 2, **{way_on: "price"}).store["price"]) <= most_rows
    days(1, 3)


def test_one_file_of_a_day_is_enough_to_contradict_a_guess():
    whole = click_table(200).set_column(4, "price", pa.array(np.arange(200) % 7 << 60))
    for number, parts in ((1, [whole]), (2, [whole, click_table(200, seed=2)])):
        Path("logs", day(number)).mkdir(parents=True)
        for place, table in enumerate(parts):
            pq.write_table(table, f"logs/{day(number)}/part-{place}")
    with pytest.raises(sl.InputError, match='"price" was taken for ids'):
        days(1, 2)


def test_numbers_that_turn_to_text_are_refused_even_where_bad_rows_are_skipped():
    write(1)
    write(2, price=pa.array(["low", "high", "mid", "1.5"] * 50))
    with pytest.raises(sl.InputError, match=r'"price" was taken for numbers.*"low".*--categorical price'):
        days(1, 2, on_bad_rows="skip")
    assert len(days(1, 2, categorical="price").store["price"]) == 4


def test_a_later_day_with_a_bad_row_or_without_a_column_changes_nothing():
    write(1)
    write(2, click=pa.array(np.arange(200)))
    with pytest.raises(sl.InputError, match='label "click" is "2"'):
        days(1, 2, checkpoint_steps=1)
    write_csv(click_table(200).drop_columns("item"), f"logs/{day(2)}/part-0")
    with pytest.raises(sl.InputError, match='no column "item"'):
        days(1, 2)
    assert CheckpointDirectory("run").manifest("latest").day == day(1)


def test_a_column_that_is_new_is_named(caplog):
    write(1)
    write(2, weather=pa.array(["sun", "rain"] * 100))
    days(1, 1, ignore="site")
    days(2, 2)
    assert f'{day(2)} has the new column(s) "weather", which' in caplog.text


def test_a_day_is_not_trained_at_a_rate_of_zero():
    write(1)
    write(2)
    with pytest.raises(sl.InputError, match="--schedule has been at 0 since step 5"):
        days(1, 2, schedule="cosine,steps=5")
    assert days(1, 2, unset="schedule").fingerprint != sl.load(f"run@{day(1)}").fingerprint


def test_a_daily_run_of_format_1_resumes_from_the_middle_of_a_day(tmp_path):
    """The expected predictions are those of that release, trained to the fourth day without a break."""
    shutil.copytree(STORED_RUNS / "v1_daily", tmp_path, dirs_exist_ok=True)
    model = days(1, 4)
    np.testing.assert_allclose(model.predict("valid.csv"), json.loads(Path("expected.json").read_text()), atol=1e-6)
    assert record()["position"]["validations"][-1]["day"] == day(4)
    write(5)
    with pytest.raises(sl.InputError, match="has no _SUCCESS"):
        days(5, 5)


@pytest.mark.parametrize(("label", "missing"), [(1, "negatives"), (0, "positives")])
def test_a_later_day_with_one_class_is_refused_unless_chance_explains_it(label, missing):
    write(1, 90)
    write(2, 5, click=[label] * 5)
    write(3, 600, click=[label] * 600)
    with pytest.raises(sl.InputError, match=f"no {missing} in the 600 rows of {day(3)}.*--skip-days"):
        days(1, 3)
    assert record()["days"][-1]["day"] == day(2)
    days(1, 3, publish_anyway=True)
    assert record()["days"][-1]["day"] == day(3)


def test_days_on_which_a_column_is_blank_evict_nothing_of_it(caplog):
    write(1, 600)
    before = days(1, 1, max_idle_days=1).store
    for number in (2, 3):
        write(number, item=pa.nulls(200, pa.string()), price=pa.nulls(200, pa.float64()), site=[1] * 200)
    after = days(1, 3, accept_days=day(2)).store
    assert len(after["item"]) == len(before["item"]) > 30
    assert len(after["price"]) == len(before["price"]) > 5
    assert len(after["site"]) == 1
    assert f'"item", "price" is blank in every row of {day(2)}' in caplog.text


def test_a_trained_day_may_be_compacted_but_not_changed():
    write(1, part="part-0", seed=10)
    write(1, part="part-1", seed=11)
    days(1, 1)
    shutil.rmtree(Path("logs", day(1)))
    Path("logs", day(1)).mkdir()
    compacted = pa.concat_tables([click_table(200, 11), click_table(200, 10)])
    pq.write_table(compacted, Path("logs", day(1), "all"))
    write(2)
    days(1, 2)
    assert record()["days"][-1]["day"] == day(2)

    users = compacted["user"].to_pylist()
    pq.write_table(compacted.set_column(1, "user", pa.array(users[::-1], pa.uint64())), Path("logs", day(1), "all"))
    with pytest.raises(sl.InputError, match=f"{day(1)} has been trained on"):
        days(1, 2)


def histories(padded):
    rng = np.random.default_rng(0)
    lists = [rng.integers(1, 99, rng.integers(2, 6)).tolist() for _ in range(200)]
    return ["|".join(map(str, ids + [0] * (60 - len(ids)) * padded)) for ids in lists]


@pytest.mark.parametrize("first", [pa.nulls(200, pa.string()), histories(padded=False)], ids=["blank", "unpadded"])
def test_padding_that_begins_on_a_later_day_is_dropped(first):
    write(1, seen=first)
    fingerprints = []
    for padded in (False, True):
        write(2, seen=histories(padded))
        fingerprints.append(days(1, 2, out=f"run-{padded}", sequence="seen:user").fingerprint)
    assert fingerprints[0] == fingerprints[1]

    write(3, seen=histories(padded=True))
    days(1, 3, out="run-True", pad="none")
    assert record("run-True")["encoding"]["features"][-1]["rules"]["pad"] is None


def test_a_column_that_turns_out_to_hold_timestamps_is_refused():
    write(1, ts=pa.nulls(200, pa.int64()))
    write(2, ts=1_700_000_000 + 7 * np.arange(200))
    with pytest.raises(sl.InputError, match=r'"ts" holds timestamps.*--drop-columns ts.*--categorical ts'):
        days(1, 2)
    assert len(days(1, 2, categorical="ts").store["ts"]) >= 200


def test_a_later_rate_reaches_the_columns_that_had_the_jobs():
    columns = {"user": {"optimizer": {"rowwise": True}}, "item": {"optimizer": {"lr": 0.05}}}
    write(1)
    write(2)
    days(1, 1, lr=0.05, columns=columns)
    store = days(1, 2, lr=0.01).store
    assert [store[name].optimizer.lr for name in ("user", "item", "site")] == [0.01, 0.05, 0.01]

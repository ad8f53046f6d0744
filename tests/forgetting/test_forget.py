"""`forget`: that nothing of a person stays, that nothing else changes, and that the run goes on."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest
from support import STORED_RUNS, command, event_logs, train, write_csv
from support.traces import bytes_of, cross_id, files_in, rows_by_checkpoint, traces_of, without

import sparseloom as sl
from sparseloom.checkpoint.directory import CheckpointDirectory
from sparseloom.forgetting import crosses
from sparseloom.fs import files
from sparseloom.store import row_io
from sparseloom.tools import ranges
from sparseloom.training.daily import archive
from sparseloom.training.state import RunState

USERS = [f"person-{number:03}" for number in range(40)]
ITEMS = [f"sku-{number:03}" for number in range(25)]
SITES = range(4)
DAYS = [f"2026-01-0{day}" for day in range(1, 6)]
GONE = ["person-007", "person-031", "once-only", "first-day-only"]


def log_of(rows, seed=0, users=USERS):
    rng = np.random.default_rng(seed)
    return {
        "click": rng.integers(2, size=rows).tolist(),
        "user": rng.choice(users, rows).tolist(),
        "item": rng.choice(ITEMS, rows).tolist(),
        "site": rng.choice(SITES, rows).tolist(),
        "price": rng.lognormal(2, 2, rows).round(2).tolist(),
    }


def write_users(path, users):
    write_csv(pa.table({"user": users, "country": [f"land-{ord(user[-1]) % 3}" for user in users]}), path)


def fit(data, **options):
    return train(data, **{"publish_anyway": True, "batch_size": 64, "threads": 1, **options})


def ids(names):
    return set(sl.ids(names).tolist())


def state_of(run, selector="latest"):
    folder = CheckpointDirectory(run)
    return RunState.of(folder.manifest(selector), folder.path)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A daily run with a person in every kind of place. One of them only waits, and one has been evicted."""
    folder = tmp_path_factory.mktemp("forget")
    for number, day in enumerate(DAYS):
        log = log_of(250, number, USERS if number == 0 else USERS[:12] if number < 4 else USERS[:7])
        if number == 0:
            log["user"][:4] = ["once-only", *["first-day-only"] * 3]
        write_csv(pa.table(log), folder / f"{day}.csv")
    write_users(folder / "users.csv", [*USERS, *GONE[2:]])
    fit(
        str(folder / "{day}.csv"),
        days=f"{DAYS[0]}..{DAYS[3]}",
        out=folder / "run",
        model="wide-deep",
        hidden="8",
        categorical="user,item,site",
        cross=["user,item", "site,user,item", "item,site"],
        history="item:user",
        join=f"{folder / 'users.csv'}:user",
        admit_after=2,
        max_idle_days=1,
        keep=4,
        no_report=False,
    )
    return folder


@pytest.fixture
def run(trained, tmp_path):
    return Path(shutil.copytree(trained / "run", tmp_path / "run"))


def ids_by_table(names):
    users = ids(names)
    return {
        "user": users,
        "user*item": {cross_id(user, item) for user in users for item in ids(ITEMS)},
        "site*user*item": {cross_id(site, user, item) for site in SITES for user in users for item in ids(ITEMS)},
    }


def histories_of(run):
    """Every user's events, in each history of each checkpoint."""
    users = [*USERS, *GONE[2:]]
    return [
        {user: history.items(sl.ids([user])).ids.tolist() for user in users}
        for name in CheckpointDirectory(run).head().checkpoints
        for history in state_of(run, name).encoding.histories
    ]


def test_nothing_of_a_person_stays_and_all_else_keeps_its_bits(run, tmp_path, monkeypatch):
    monkeypatch.setattr(ranges, "RANGE_BYTES", 30_000)
    monkeypatch.setattr(crosses, "_ROWS_AT_ONCE", 500)
    monkeypatch.setattr(crosses, "_COMBINATIONS_PER_TASK", 100)
    assert any(entry.base for entry in CheckpointDirectory(run).head().checkpoints.values())
    rows, histories = rows_by_checkpoint(run), histories_of(run)
    expected = without(rows, ids_by_table(GONE))
    lost = [(place, old[place]) for old, new in zip(rows, expected, strict=True) for place in old.keys() - new.keys()]
    assert {"user", "waiting:user", "user:wide", "user*item", "waiting:site*user*item"} <= {t for (t, _), _ in lost}
    traces = {key.to_bytes(8, "little") for (_, key), _ in lost}
    traces |= {weights for _, (_, _, weights, _) in lost if len(weights) > 4}
    before = bytes_of(run)
    assert all(trace in before for trace in traces)
    others = pa.table(log_of(50, users=USERS[:7]))
    predictions = sl.load(run).predict(others)

    (tmp_path / "ids.txt").write_text("\n".join([*GONE, "nobody"]))
    printed = command("forget", run, "--column", "user", tmp_path / "ids.txt")

    assert printed.startswith('Erased 4 of 5 id(s) of "user"')
    assert printed.endswith('Not found: "nobody".\n')
    after = bytes_of(run)
    assert not [trace for trace in traces if trace in after]
    assert not traces_of(GONE, run)
    assert rows_by_checkpoint(run) == expected
    assert histories_of(run) == [history | {user: [] for user in GONE} for history in histories]
    np.testing.assert_array_equal(sl.load(run).predict(others), predictions)
    theirs, strangers = (pa.table(log_of(50, users=[name])) for name in (GONE[0], "stranger"))
    np.testing.assert_array_equal(sl.load(run).predict(theirs), sl.load(run).predict(strangers))
    assert CheckpointDirectory(run).head().latest in (run / "report.html").read_text()

    unchanged = files_in(run)
    assert sl.forget(run, "user", GONE).not_found == GONE
    assert files_in(run) == unchanged


def test_every_checkpoint_can_be_rolled_back_to_by_its_old_id_and_goes_on(trained, run, tmp_path):
    old_ids = list(CheckpointDirectory(run).head().checkpoints)
    command("rollback", f"{run}@{DAYS[2]}")  # What has been undone is erased too.
    sl.forget(run, "user", GONE[:1])
    sl.forget(run, "user", GONE[1:])

    for old_id, day in zip(old_ids, DAYS, strict=False):
        assert f"the end of {day}" in command("rollback", f"{run}@{old_id}")
        command("inspect", run, "--verify")
    write_users(tmp_path / "users.csv", USERS[:7])
    fit(str(trained / "{day}.csv"), days=DAYS[4], out=run, model="wide-deep", join=f"{tmp_path / 'users.csv'}:user")

    assert CheckpointDirectory(run).manifest("latest").day == DAYS[4]
    assert not traces_of(GONE, run)


def test_a_joined_file_that_still_has_them_does_not_bring_them_back(tmp_path, caplog):
    def joined_after(day, users, active=USERS[:7]):
        write_users(tmp_path / "users.csv", users)
        write_csv(pa.table(log_of(100, users=active)), tmp_path / f"{day}.csv")
        fit(str(tmp_path / "{day}.csv"), days=day, out=run, model="lr", join=f"{tmp_path / 'users.csv'}:user")
        [join] = state_of(run).encoding.joins
        return set(join.batch["user"].to_pylist()), len(join.forgotten)

    run = tmp_path / "run"
    caplog.set_level("INFO")
    joined_after(DAYS[0], USERS[:9])
    sl.forget(run, "user", [USERS[7]])

    assert joined_after(DAYS[1], USERS) == (ids(USERS) - ids([USERS[7]]), 1)
    assert not traces_of([USERS[7]], run)
    assert "users.csv still has 1 id(s) that were forgotten" in caplog.text
    assert joined_after(DAYS[2], USERS, active=USERS[:9]) == (ids(USERS) - ids([USERS[7]]), 1)
    assert joined_after(DAYS[3], USERS[:7]) == (ids(USERS[:7]), 0)
    assert joined_after(DAYS[4], USERS) == (ids(USERS), 0)  # They have signed up again.


def test_a_kill_at_any_point_leaves_the_old_or_the_new_and_can_be_finished(run, tmp_path, monkeypatch):
    old = rows_by_checkpoint(run)
    new = without(old, ids_by_table(GONE))
    moments = []

    def after_a_copy(function):
        def call(*arguments, **options):
            moments.append(files_in(run))
            return function(*arguments, **options)

        return call

    with monkeypatch.context() as patch:
        for name in ("fsync", "unlink", "replace", "link"):
            patch.setattr(os, name, after_a_copy(getattr(os, name)))
        sl.forget(run, "user", GONE)

    outcomes = set()
    heads = [moment["head.json"] for moment in moments]
    swap = heads.index(heads[-1])
    for number in sorted({*range(0, len(moments), 40), swap - 1, swap, len(moments) - 1}):
        killed = tmp_path / str(number)
        for name, content in moments[number].items():
            (killed / name).parent.mkdir(parents=True, exist_ok=True)
            (killed / name).write_bytes(content)
        outcomes.add([old, new].index(rows_by_checkpoint(killed)))
        with files.not_durable(killed):
            sl.forget(killed, "user", GONE)
        assert rows_by_checkpoint(killed) == new
        assert not traces_of(GONE, killed)
    assert outcomes == {0, 1}


def test_a_failure_leaves_the_folder_as_it_was(run, monkeypatch):
    before = files_in(run)
    with CheckpointDirectory(run).locked(), pytest.raises(sl.CheckpointError, match="in use by another run"):
        sl.forget(run, "user", GONE)

    with monkeypatch.context() as patch:
        patch.setattr(crosses, "MOST_COMBINATIONS", 50)
        with pytest.raises(sl.InputError, match=r'cross "site\*user\*item".*Nothing was erased'):
            sl.forget(run, "user", GONE)

    last = max(run.glob("checkpoints/*/rows-*"))
    content = last.read_bytes()
    last.write_bytes(content[:-1] + b"?")
    with pytest.raises(sl.CheckpointError, match="doesn't match its checksum"):
        sl.forget(run, "country", ["land-1"])
    last.write_bytes(content)
    assert files_in(run) == before


@pytest.mark.parametrize(
    ("column", "message"),
    [
        ("usr", 'has no column "usr". Did you mean "user"?'),
        ("price", 'reads "price" as numbers'),
        ("click", 'doesn\'t read "click" as ids'),
        ("user*item", "from user and item"),
    ],
)
def test_a_column_that_has_no_ids_is_refused(run, column, message):
    with pytest.raises(sl.InputError) as refusal:
        sl.forget(run, column, GONE)
    assert message in str(refusal.value)


def test_a_folder_that_is_no_run_is_refused(run, tmp_path):
    with pytest.raises(sl.CheckpointError, match="doesn't exist"):
        sl.forget(tmp_path / "nowhere", "user", GONE)
    assert not (tmp_path / "nowhere").exists()
    with pytest.raises(sl.InputError, match="without @latest"):
        sl.forget(f"{run}@latest", "user", GONE)


def test_what_killed_commands_have_left_goes_too(run):
    name = GONE[0]
    shutil.copytree(run, run.parent / "trial")
    shutil.move(run.parent / "trial", run / "7")
    (run / ".trials").mkdir()
    (run / "7").rename(run / ".trials" / "7")
    leftovers = [".spool/a", ".scratch/data/a", ".events/a", ".valid-events/a", ".report.html.0a.part"]
    leftovers += ["checkpoints/000005-00000000/rows-00000-of-00001.arrow", f"attachments/{'0' * 32}-{'0' * 8}"]
    for leftover in leftovers:
        (run / leftover).parent.mkdir(parents=True, exist_ok=True)
        (run / leftover).write_text(name)

    assert sl.forget(run, "user", [name]).checkpoints == 8

    assert not traces_of([name], run)
    assert rows_by_checkpoint(run / ".trials" / "7") == rows_by_checkpoint(run)


@pytest.mark.parametrize(("name", "cell"), [("o'neil", "O'neil"), ("neil", "ann|neil"), ("neil" * 20, "neil" * 20)])
def test_a_refusal_that_quotes_someone_leaves_the_report_and_the_drift_files(tmp_path, name, cell):
    write_csv(pa.table(log_of(100)), tmp_path / f"{DAYS[0]}.csv")
    (tmp_path / f"{DAYS[1]}.csv").write_text(f"click,user,item,site,price\n1,a,b,1,2.5\n{cell},a,b,1,2.5\n")
    run = tmp_path / "run"
    with pytest.raises(sl.InputError, match="neil"):
        fit(str(tmp_path / "{day}.csv"), days=f"{DAYS[0]}..{DAYS[1]}", out=run, no_report=False)
    before = files_in(run)
    quoting = {file for file, content in before.items() if b"neil" in content}
    assert quoting == {"report.html", "drift/latest.json", f"drift/{DAYS[1]}.json"}

    sl.forget(run, "user", ["nobody", "12"])
    assert files_in(run) == before
    sl.forget(run, "user", [name])

    assert b"neil" not in bytes_of(run)
    assert json.loads((run / "drift" / "latest.json").read_text())["status"] == "refused"


def test_a_dropped_column_is_erased_from_the_table_that_it_shared(tmp_path):
    for number, day in enumerate(DAYS[:2]):
        write_csv(pa.table(log_of(200, number) | {"friend": USERS * 5}), tmp_path / f"{day}.csv")
    run = tmp_path / "run"
    shared = {name: {"table": "people"} for name in ("user", "friend")}
    fit(str(tmp_path / "{day}.csv"), days=DAYS[0], out=run, columns=shared)
    fit(str(tmp_path / "{day}.csv"), days=DAYS[1], out=run, drop_columns="user")
    before = rows_by_checkpoint(run)

    sl.forget(run, "user", GONE[:1])

    assert rows_by_checkpoint(run) == without(before, {"people": ids(GONE[:1])})


@pytest.mark.parametrize("model", ["lr", "fm"])
def test_an_id_leaves_the_histories_of_others_and_the_run_resumes(tmp_path, model):
    log = pa.table(log_of(400))
    write_users(tmp_path / "users.csv", USERS)
    options = {"out": tmp_path / "run", "model": model, "history": "item:user", "join": f"{tmp_path}/users.csv:user"}
    fit(log, epochs=1, **options)
    before = histories_of(tmp_path / "run")

    sl.forget(tmp_path / "run", "item", ["sku-003"])

    assert not traces_of(["sku-003"], tmp_path / "run")
    kept = [{user: [i for i in seen if i not in ids(["sku-003"])] for user, seen in old.items()} for old in before]
    assert histories_of(tmp_path / "run") == kept != before

    sl.forget(tmp_path / "run", "user", USERS)  # No event is left, and no line of the joined file.
    assert not traces_of(USERS, tmp_path / "run")
    assert np.isfinite(sl.load(tmp_path / "run").predict(log)).all()
    fit(log, epochs=2, **options)
    assert state_of(tmp_path / "run").position.epochs == 2


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_a_person_leaves_the_cells_that_describe_others(tmp_path, suffix):
    fans = [[USERS[number], USERS[number + 1], USERS[0]] for number in range(len(ITEMS))]
    about = {"item": ITEMS, "seller": USERS[: len(ITEMS)], "fans": fans if suffix == "parquet" else map("|".join, fans)}
    about = pa.table({name: list(cells) for name, cells in about.items()})
    path = tmp_path / f"items.{suffix}"
    write_csv(about, path) if suffix == "csv" else pa.parquet.write_table(about, path)
    shared = {"seller": {"table": "user", "role": "categorical"}, "fans": {"table": "user", "role": "multi"}}
    fit(pa.table(log_of(400)), out=tmp_path / "run", epochs=1, join=f"{path}:item", columns=shared, cross="seller,user")
    before = rows_by_checkpoint(tmp_path / "run")

    sl.forget(tmp_path / "run", "user", [USERS[3]])

    assert not traces_of([USERS[3]], tmp_path / "run")
    [gone] = ids([USERS[3]])
    pairs = {cross_id(*pair) for other in ids(USERS) for pair in [(gone, other), (other, gone)]}
    assert rows_by_checkpoint(tmp_path / "run") == without(before, {"user": {gone}, "seller*user": pairs})
    [join] = state_of(tmp_path / "run").encoding.joins
    for cells in join.batch.to_pylist():
        number = sl.ids(ITEMS).tolist().index(cells["item"])
        assert cells["seller"] == (None if number == 3 else USERS[number])
        expected = [fan for fan in fans[number] if fan != USERS[3]]
        assert cells["fans"] == (expected if suffix == "parquet" else "|".join(expected))


def test_a_cross_is_searched_for_counters_that_have_been_evicted(tmp_path):
    log = log_of(600) | {"item": [number % 30 for number in range(600)]}
    options = {"categorical": "item", "cross": "user,item", "columns": {"item": {"max_rows": 5}}}
    fit(pa.table(log), out=tmp_path, epochs=1, **options)
    before = rows_by_checkpoint(tmp_path)
    [gone] = ids(USERS[:1])

    sl.forget(tmp_path, "user", USERS[:1])

    theirs = {"user": {gone}, "user*item": {cross_id(gone, item) for item in range(30)}}
    assert rows_by_checkpoint(tmp_path) == without(before, theirs)


def test_a_two_tower_run_forgets_a_user_and_an_item(tmp_path, monkeypatch):
    monkeypatch.setattr(archive, "RECENT_DAYS", 1)
    monkeypatch.setattr(archive, "_DAYS_PER_PAGE", 1)
    walks = event_logs.walks(40, 120, 9)
    for number, day in enumerate(DAYS[:3]):
        part = walks[:, 3 * number : 3 * number + 3]
        log = event_logs.events(part, USERS.__getitem__, "sku-{:03}".format, first_time=24 * number)
        write_csv(
            log.append_column("city", pa.array([f"city-{int(u[-3:]) % 4}" for u in log["user"].to_pylist()])),
            tmp_path / f"{day}.csv",
        )
    run = tmp_path / "run"
    options = {"user": "user", "item": "item", "time": "time", "model": "two-tower", "no_report": False}
    fit(str(tmp_path / "{day}.csv"), days=f"{DAYS[0]}..{DAYS[2]}", out=run, **options)
    page = min((run / "history").iterdir())
    insight = state_of(run).days[-1].insight.model_dump(mode="json")
    assert insight["ranking"]["examples"]
    assert "Some recommendations" in (run / "report.html").read_text()
    page.write_text(page.read_text().replace('"insight": null', f'"insight": {json.dumps(insight)}'))
    assert USERS[5].encode() in bytes_of(run)
    lists = sl.load(run).recommend(USERS[6:])

    erasure = sl.forget(run, "user", [USERS[5]])

    assert erasure.places == {"events of item:history": 1, "user profiles": 1}
    assert not traces_of([USERS[5]], run)
    assert not any(b"sku-" in content for name, content in files_in(run).items() if name.endswith(("json", "html")))
    assert sl.load(run).recommend(USERS[6:]).equals(lists)
    assert all(sl.load(run).recommend([USERS[5]])["popular"].to_pylist())

    item = lists["item"][0].as_py()
    assert "catalogue" in sl.forget(run, "item", [item]).places
    assert not traces_of([item], run)
    assert item not in sl.load(run).recommend(USERS)["item"].to_pylist()


def test_a_saved_store_in_many_files_with_removed_ids(tmp_path, monkeypatch):
    monkeypatch.setattr(row_io, "PART_BYTES", 4000)
    monkeypatch.setattr(ranges, "RANGE_BYTES", 10_000)
    store = sl.Store()
    keys = sl.ids([f"person-{number}" for number in range(300)])
    users, items = store.table("user", 4, dtype="float16"), store.table("item", 4)
    for table in (users, items):
        table.push(keys[: 300 if table is users else 1], np.ones((300 if table is users else 1, 4)))
    store.save(tmp_path, keep=3)
    users.age(days=1)
    users.push(keys[2:20], np.ones((18, 4)))
    store.save(tmp_path, incremental=True)
    users.evict(max_idle_days=0.5)
    store.save(tmp_path, incremental=True)
    before = rows_by_checkpoint(tmp_path)

    assert sl.forget(tmp_path, "user", keys[:3]).checkpoints == 3

    assert rows_by_checkpoint(tmp_path) == without(before, {"user": set(keys[:3].tolist())})
    assert not traces_of(["person-1", "person-2"], tmp_path)
    assert traces_of(["person-0"], tmp_path)  # An item.
    with pytest.raises(sl.CheckpointError, match="Restore from there first"):  # It would bring them back.
        store.save(tmp_path)
    with pytest.raises(sl.InputError, match=r'has no table "usr"\. Did you mean "user"'):
        sl.forget(tmp_path, "usr", [1])


def test_a_run_of_format_1(tmp_path):
    run = Path(shutil.copytree(STORED_RUNS / "v1_daily", tmp_path / "v1")) / "run"
    before = rows_by_checkpoint(run)
    others = pa.table({"user": [5, 7], "item": ["i1", "i2"], "price": [1.0, 2.0]})
    predictions = sl.load(run).predict(others)

    assert sl.forget(run, "item", ["i0"]).checkpoints == 3

    assert rows_by_checkpoint(run) == without(before, {"item": ids(["i0"])}) != before
    np.testing.assert_array_equal(sl.load(run).predict(others), predictions)
    logs, valid = run.parent / "logs" / "{day}", run.parent / "valid.csv"
    command("train", logs, "--days", "2026-01-03..2026-01-04", "--out", run, "--valid", valid)
    assert CheckpointDirectory(run).manifest("latest").day == "2026-01-04"


def test_ids_are_read_by_the_columns_rules(tmp_path):
    fit(pa.table(log_of(300)), out=tmp_path, epochs=1, fold="user", categorical="site")
    assert sl.forget(tmp_path, "USER", ["Person-007 "]).erased == 1
    assert not traces_of(["person-007"], tmp_path)
    assert sl.forget(tmp_path, "site", [2.0, "3", 9]).erased == 2

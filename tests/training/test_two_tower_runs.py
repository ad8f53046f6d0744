"""Training with --user and --item, on generated logs in which a user's next item follows from the last."""

import signal
import subprocess
import warnings

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import COMMAND, command, flags, stored, write_csv
from support.event_logs import GENRES, events, walks
from support.services import wait_until

import sparseloom as sl
from sparseloom import notices
from sparseloom.checkpoint.directory import CheckpointDirectory
from sparseloom.data.shuffle_buffer import ShuffleBuffer
from sparseloom.training.state import RunState

USERS = 300
ITEMS = 150
WALKS = walks(USERS, ITEMS, 9)
LOG = events(WALKS[:, :-1], user_name=int, item_name=int)
NEXT = events(WALKS[:, -1:], user_name=int, item_name=int, first_time=8)
SMALL = {"user": "user", "item": "item", "time": "time", "dim": 16, "hidden": 16}
SLICED = {"batch_size": 250, "slice_size": 60}


def train(data=LOG, **options):
    given = {**SMALL, "quiet": True, "no_report": True, "threads": 1, **options}
    return sl.train(data, **{name: value for name, value in given.items() if value is not None})


def train_and_hear(data=LOG, **options):
    """The model, and its notes and warnings as one text."""
    with notices.collected(shown=False) as said, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return train(data, **options), "\n".join(said)


def state_of(folder, checkpoint="latest"):
    return RunState.of(CheckpointDirectory(folder).manifest(checkpoint), folder)


def with_columns(table, **columns):
    return pa.table({**dict(zip(table.column_names, table.columns, strict=True)), **columns})


def items_for(model, users, **options):
    return np.asarray(model.recommend(users, **options)["item"]).astype(int).reshape(len(users), -1)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("two-tower") / "run"
    train(out=folder)
    return folder


def test_a_log_without_labels_gives_a_model_of_what_comes_next(run):
    scores = sl.load(run).evaluate(NEXT)
    assert scores["recall@10"] > 0.9
    assert scores["popularity_recall@10"] < 0.2
    assert set(sl.load(run).store) == {"item", "item:history"}


def test_each_users_newest_event_is_held_out_and_the_published_model_knows_it(run):
    state = state_of(run)
    assert {validation.scores["examples"] for validation in state.position.validations} == {USERS}
    assert state.position.stopped_early

    lists = items_for(sl.load(run), list(range(USERS)), top=100)
    assert not (lists == WALKS[:, -2, None]).any()
    refit = state.position.refit
    assert CheckpointDirectory(run).manifest("best").step == refit.last_step


def test_validation_scores_the_held_out_events_as_eval_would(tmp_path):
    """One epoch's counts show what was trained on, and a model of the same rows without those events ranks them."""
    model = train(epochs=1, holdout=0.5, refit=False, out=tmp_path)
    shows = {item: row[0] for item, row in stored(model.store["item"]).items()}
    assert shows == dict(zip(*np.unique(WALKS[:, :-2], return_counts=True), strict=True))

    newest = events(WALKS[:, -2:-1], user_name=int, item_name=int, first_time=7)
    validated = state_of(tmp_path).position.chosen.scores
    for metric in ("recall@10", "ndcg@10", "mrr"):
        assert validated[metric] == pytest.approx(model.evaluate(newest)[metric])


def test_without_a_time_the_rows_order_is_the_time():
    options = {"epochs": 1, "hidden": ""}
    assert train(LOG.drop_columns("time"), time=None, **options).fingerprint == train(**options).fingerprint


def test_the_rows_order_breaks_ties_in_time():
    """As where times are whole days. Validation and `eval` see the ties that training had, and none of their own."""
    options = {"epochs": 1, "holdout": 0.1, "hidden": ""}
    one_day = with_columns(LOG, time=np.zeros(len(LOG), int))
    model = train(one_day, **options)
    assert model.fingerprint == train(**options).fingerprint

    basket = events(walks(USERS, ITEMS, 2, seed=1), user_name=int, item_name=int)
    basket = with_columns(basket, time=np.zeros(len(basket), int))
    is_seen = (WALKS[np.asarray(basket["user"]), :-1] == np.asarray(basket["item"])[:, None]).any(axis=1)
    basket = basket.filter(~is_seen)
    hits = (items_for(model, basket["user"]) == np.asarray(basket["item"])[:, None]).any(axis=1)
    assert model.evaluate(basket)["recall@10"] == hits.mean()

    same_day = with_columns(NEXT, time=np.zeros(len(NEXT), int))
    model = train(one_day, valid=same_day, epochs=2)
    assert model.history[-1]["recall@10"] == model.evaluate(same_day)["recall@10"] > 0.9


def test_a_column_of_times_that_no_flag_names_shows_whether_the_rows_are_in_order(tmp_path):
    log = with_columns(LOG.drop_columns("time"), timestamp=LOG["time"])
    backwards = log.take(np.arange(len(log))[::-1])
    options = {"time": None, "epochs": 1, "hidden": ""}

    model, said = train_and_hear(write_csv(log, tmp_path / "log.csv"), **options)
    assert model.fingerprint == train(LOG.drop_columns("time"), **options).fingerprint
    assert "not in the order" not in said
    _, said = train_and_hear(write_csv(backwards, tmp_path / "backwards.csv"), **options)
    assert 'not in the order of "timestamp"' in said

    pq.write_table(with_columns(backwards, click=np.arange(len(log)) % 2), tmp_path / "clicks.parquet")
    with pytest.raises(sl.InputError, match="Pass --time timestamp"):
        sl.train(tmp_path / "clicks.parquet", history="item:user", quiet=True)


def test_rows_that_are_sorted_by_item_get_a_warning_unless_they_have_a_time():
    by_item = LOG.sort_by("item")
    options = {"max_steps": 1, "epochs": 1, "publish_anyway": True}
    assert 'sorted by "item"' in train_and_hear(by_item.drop_columns("time"), time=None, **options)[1]
    assert "sorted by" not in train_and_hear(by_item, **options)[1]
    assert "sorted by" not in train_and_hear(LOG.drop_columns("time"), time=None, **options)[1]


def test_a_large_log_validates_on_a_bounded_number_of_users(tmp_path, monkeypatch):
    monkeypatch.setattr("sparseloom.config.two_tower._RANKED_EVENTS", range(5, 21))
    train(max_steps=1, out=tmp_path, publish_anyway=True)
    state = state_of(tmp_path)
    assert state.position.chosen.scores["examples"] == 20


def test_more_events_of_the_same_users_make_no_larger_batch(tmp_path, monkeypatch):
    monkeypatch.setattr("sparseloom.config.two_tower._EVENTS_OF_TWO_SLICES", 1)
    more_events = events(walks(USERS, ITEMS, 9).repeat(8, axis=1), user_name=int, item_name=int)
    more_users = events(walks(9 * USERS, ITEMS, 8), user_name=int, item_name=int)
    batch_sizes = []
    for number, log in enumerate([LOG, more_events, more_users]):
        train(log, max_steps=1, epochs=1, out=tmp_path / str(number), publish_anyway=True)
        batch_sizes.append(state_of(tmp_path / str(number)).job.batch_size)
    assert batch_sizes == [128, 128, 256]


# The same bits.


def test_any_threads_workers_and_shards_give_the_same_bits(tmp_path):
    """With features in both towers, ties in time, rows that are no events, float16, validation and a refit."""
    rng = np.random.default_rng(0)
    log = with_columns(
        LOG,
        time=np.asarray(LOG["time"]) // 10_000 * 10_000,
        genre=[GENRES[item % 6] for item in LOG["item"].to_pylist()],
        city=[f"city-{user % 7}" for user in LOG["user"].to_pylist()],
        click=(rng.random(len(LOG)) < 0.8).astype(int),
    )
    pq.write_table(log, tmp_path / "log.parquet")
    options = {**SLICED, "epochs": 2, "holdout": 0.1, "dtype": "float16"}
    one = train(write_csv(log, tmp_path / "log.csv"), out=tmp_path / "one", **options)
    assert train(log, threads=2, **options).fingerprint == one.fingerprint
    spread = train(tmp_path / "log.parquet", workers=2, shards=2, out=tmp_path / "spread", **options)
    assert spread.fingerprint == one.fingerprint
    assert state_of(tmp_path / "spread").position == state_of(tmp_path / "one").position


@pytest.mark.parametrize("time", ["time", None])
def test_histories_that_are_looked_up_batch_by_batch_are_those_of_the_whole_log(time, monkeypatch):
    log = with_every_kind_of_column()
    log = with_columns(log, user=pa.array(np.asarray(log["user"]), mask=np.arange(len(log)) % 37 == 0))
    options = {"time": time, "epochs": 2, "cross": "tags,brand", "columns": {"item:history": {"length": 5}}}
    late = train(log, window_rows=700, **options)
    monkeypatch.setattr("sparseloom.data.loader.EventBuffer", ShuffleBuffer)
    assert train(log, window_rows=700, **options).fingerprint == late.fingerprint


def test_a_killed_run_resumes_to_the_same_bits(tmp_path):
    data = write_csv(LOG, tmp_path / "log.csv")
    options = {"epochs": 3, "holdout": 0.1, **SLICED}
    arguments = [*flags({**SMALL, **options}), "--threads=1", "--checkpoint-steps=1", "--no-report"]
    with subprocess.Popen([*COMMAND, "train", data, *arguments, "--quiet", "--out", tmp_path / "run"]) as process:
        wait_until(lambda: CheckpointDirectory(tmp_path / "run").head().latest, 600)
        process.kill()
    assert process.returncode == -signal.SIGKILL

    first_fit = 3 * 9
    for max_steps in (first_fit + 4, None):  # The first stops within the refit.
        resumed = train(data, out=tmp_path / "run", max_steps=max_steps, **options)
    assert resumed.fingerprint == train(data, **options).fingerprint


def test_a_run_resumes_on_its_events_in_another_format_but_not_at_other_times(tmp_path):
    options = {"epochs": 1, "hidden": "", "publish_anyway": True}
    train(write_csv(LOG, tmp_path / "log.csv"), out=tmp_path / "run", max_steps=2, **options)
    backwards = with_columns(LOG, time=np.asarray(LOG["time"])[::-1])
    with pytest.raises(sl.InputError, match="training data"):
        train(backwards, out=tmp_path / "run", **options)
    assert train(LOG, out=tmp_path / "run", **options).fingerprint == train(**options).fingerprint


def test_a_runs_settings_file_repeats_it(tmp_path):
    data = write_csv(with_columns(LOG, rating=np.arange(len(LOG)) % 5 + 1), tmp_path / "log.csv")
    first = train(data, epochs=1, out=tmp_path / "first")
    command("train", "--config", tmp_path / "first/settings.toml", "--out", tmp_path / "second", "--threads=1")
    assert sl.load(tmp_path / "second").fingerprint == first.fingerprint


# Columns.


def with_every_kind_of_column():
    rng = np.random.default_rng(0)
    users = np.asarray(LOG["user"])
    items = np.asarray(LOG["item"])
    noisy_items = np.where(rng.random(len(LOG)) < 0.75, items, rng.integers(ITEMS, size=len(LOG)))
    return with_columns(
        LOG,
        brand=[f"brand-{item % 25}" for item in items],
        tags=[[f"tag-{item % 11}", f"tag-{item % 13}"] for item in items],
        price=(items % 25 + 1) * rng.uniform(0.95, 1.05, len(LOG)),
        shelf=[f"shelf-{item % 25}" for item in noisy_items],
        city=[f"city-{user % 7}" for user in users],
        age=20.5 + users % 43,
        email=[f"{user}@example.com" for user in users],
        session=[f"{user}-{row * 2 // len(LOG)}" for row, user in enumerate(users)],
        purchases=WALKS[users].tolist(),
        device=rng.choice(["phone", "desktop"], len(LOG)),
        seconds=rng.exponential(30, len(LOG)),
        stars=rng.integers(1, 6, len(LOG)),
        rating=rng.integers(1, 6, len(LOG)),
    )


def test_peek_shows_each_columns_tower(tmp_path):
    pq.write_table(with_every_kind_of_column(), tmp_path / "log.parquet")
    text = command("peek", tmp_path / "log.parquet", "--user=user", "--item=item", "--time=time")
    lines = {line.split()[0]: line for line in text.splitlines() if line.strip()}
    expected = {
        "item tower": ["brand", "tags", "price", "shelf"],
        "user tower": ["city", "age", "device"],
        "ignored (of the event)": ["seconds", "stars", "purchases"],
        "ignored (of one user)": ["email", "session"],
        "ignored (a rating)": ["rating"],
    }
    for role, names in expected.items():
        assert all(role in lines[name] for name in names), text
    assert "No label" not in text


def test_flags_overrule_the_towers_and_a_likely_leak_is_named(tmp_path):
    options = {"user_features": "stars,brand,email", "item_features": "seconds", "epochs": 1, "out": tmp_path}
    _, said = train_and_hear(with_every_kind_of_column(), **options)
    state = state_of(tmp_path)
    assert set(state.encoding.retrieval.item_features) == {"tags", "price", "shelf", "seconds"}
    assert {"stars", "brand", "email"} <= set(state.job.columns)
    assert '"brand" tells much of the item' in said
    assert '"session" is left out, as each of its values belongs to one user' in said
    assert state.user_profiles.size == USERS


def test_an_item_without_events_is_recommended_by_its_joined_features(tmp_path):
    all_items = np.arange(ITEMS + 6)
    catalogue = pa.table({"item": all_items, "genre": [GENRES[item % 6] for item in all_items]})
    people = pa.table({"user": np.arange(USERS), "city": [f"city-{user % 7}" for user in range(USERS)]})
    joins = [
        f"{write_csv(table, tmp_path / f'{key}s.csv')}:{key}" for key, table in [("item", catalogue), ("user", people)]
    ]
    model = train(join=joins, epochs=4, out=tmp_path / "run")

    assert state_of(tmp_path / "run").encoding.retrieval.item_features == ("genre",)
    best_new_items = items_for(model, list(range(USERS)), top=1, allowed=all_items[ITEMS:].tolist())[:, 0]
    assert (best_new_items % 6 == WALKS[:, 0] % 6).mean() > 0.95
    with pytest.raises(sl.InputError, match="joined on the item and would give it away"):
        train(join=joins, user_features="genre")


def test_a_user_without_events_is_served_by_features_that_training_has_met(tmp_path):
    tastes = [GENRES[item % 6] for item in WALKS[:, 0]]
    people = pa.table({"user": np.arange(USERS + 7), "taste": [*tastes, *GENRES, "unheard of"]})
    model = train(join=f"{write_csv(people, tmp_path / 'users.csv')}:user", epochs=4)
    joined = model.recommend(range(USERS, USERS + 6), top=1)
    sent = model.recommend({"user": [None] * 6, "taste": GENRES}, top=1)

    assert (np.asarray(joined["item"]) % 6).tolist() == list(range(6))
    assert joined.drop_columns("user") == sent.drop_columns("user")
    assert not any(joined["popular"].to_pylist())
    assert all(model.recommend([USERS + 6, USERS + 7, None])["popular"].to_pylist())
    assert model.evaluate(joined.select(["user", "item"]), top=1)["recall@1"] == 1


def test_rows_without_a_click_or_without_an_item_are_no_events():
    shown = events(np.full((USERS, 3), ITEMS) + np.arange(3), user_name=int, item_name=int, first_time=2)
    blank = with_columns(shown, item=pa.nulls(len(shown), pa.int64()))
    anonymous = with_columns(NEXT, user=pa.nulls(len(NEXT), pa.int64()))
    parts = [(LOG, True), (shown, False), (blank, True), (anonymous, True)]
    log = pa.concat_tables([with_columns(table, click=[click] * len(table)) for table, click in parts])
    model, said = train_and_hear(log, epochs=4)

    assert 'Only the rows in which "click" is above 0' in said
    for name in model.store:
        assert model.store[name].ids().max() < ITEMS
    assert model.evaluate(NEXT)["recall@10"] > 0.8


def test_a_rating_is_left_out_unless_it_is_the_weight():
    log = with_columns(LOG, rating=np.arange(len(LOG)) % 5 + 1)
    model, said = train_and_hear(log, epochs=1)
    assert "every row counts as an event, whatever its rating" in said
    assert model.fingerprint == train(epochs=1).fingerprint != train(log, weight="rating", epochs=1).fingerprint


def test_a_log_of_repeats_still_has_a_loss_to_stop_by(tmp_path):
    log = events(np.tile(WALKS[:, :2], 4), user_name=int, item_name=int)
    model = train(log, out=tmp_path, refit=False)
    position = state_of(tmp_path).position
    assert position.chosen.scores["recall@10"] == 0
    assert position.chosen.loss < 0.5 * position.chosen.constant_loss
    lists = items_for(model, list(range(USERS)), top=5, include_seen=True)
    assert (lists == WALKS[:, :1]).any(axis=1).mean() > 0.9


def test_swapped_columns_train_with_a_warning():
    model, said = train_and_hear(user="item", item="user", epochs=1, publish_anyway=True)
    assert "look swapped" in said
    assert model.recommend([int(WALKS[0, 0])]).column_names[:3] == ["item", "rank", "user"]


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (NEXT, {}, 'No "user" in .* has a second event'),
        (with_columns(LOG, item=np.arange(len(LOG))), {}, 'No "item" in .* has a second event'),
        (with_columns(LOG, item=[7] * len(LOG)), {}, '"item" has just one value'),
        (with_columns(LOG, click=[0] * len(LOG)), {}, "no event to learn from"),
        (with_columns(LOG, click=[1, -1] * (len(LOG) // 2)), {}, "not by 0 and 1 alone"),
        (LOG, {"user": None, "item": None}, "without a label, give --user and --item"),
        (LOG, {"item": None}, "--user goes with --item"),
        (LOG, {"item": "user"}, "must be two columns"),
        (LOG, {"item": "itme"}, 'no column "itme", which --item names'),
        (LOG, {"label": "time"}, "--label can't go with --user and --item"),
        (LOG, {"model": "dcnv2"}, "leave out --model dcnv2"),
        (LOG, {"model": "two-tower", "user": None, "item": None}, "give --user and --item"),
        (LOG, {"negative_rate": 0.5}, "--negative-rate can't go"),
        (LOG, {"counts": "item"}, "--counts can't go"),
        (LOG, {"hidden": "8,8"}, "one hidden layer"),
        (LOG, {"batch_size": 1}, "must be above 1"),
        (LOG, {"ignore": "item"}, "in both --item and --ignore"),
        (LOG, {"features": "user"}, "knows a user by their history"),
        (LOG, {"user_features": "city"}, '--user-features names "city"'),
        (LOG, {"cross": "item,time:hour"}, "the towers meet only in a dot product"),
        (LOG, {"best_by": "auc"}, "Choose from: loss, recall@10"),
        (LOG, {"columns": {"item": {"dim": 4}}}, "needs one --dim"),
    ],
)
def test_what_makes_no_sense_is_refused(data, options, message):
    with pytest.raises(sl.InputError, match=message):
        train(data, **options)


# The gate, and steps that fail.


def test_a_model_that_is_clearly_worse_than_popularity_is_not_published(tmp_path):
    rng = np.random.default_rng(0)
    log = with_columns(LOG, item=rng.zipf(1.3, len(LOG)) % 1000)
    with pytest.raises(sl.RejectedModelError, match="clearly worse than popularity"):
        train(log, lr=0, dense_lr=0, epochs=1, holdout=0.1, out=tmp_path)
    assert CheckpointDirectory(tmp_path).head().best is None

    _, said = train_and_hear(log, max_steps=1, lr=0, dense_lr=0)
    assert "so far it is clearly worse than popularity" in said


def test_a_log_with_nothing_but_popularity_in_it_is_published_with_a_note():
    _, said = train_and_hear(with_columns(LOG, item=np.random.default_rng(0).zipf(1.2, len(LOG)) % 200))
    assert "no better than popularity" in said


def test_a_step_that_is_not_finite_changes_no_row(run):
    model = sl.load(run)
    model.store["item"].assign([int(WALKS[0, 0])], np.full((1, 16), 1e30))
    before = model.store.fingerprint()
    with pytest.raises(sl.NonFiniteError):
        model.update(LOG)
    assert model.store.fingerprint() == before


# Going on.


def test_days_are_scored_then_trained_on_and_evicted_items_leave_the_catalogue(tmp_path):
    retired = events(np.full((20, 1), 999), user_name=int, item_name=int, first_time=-1)
    for day in range(4):
        table = events(WALKS[:, 2 * day : 2 * day + 2], user_name=int, item_name=int, first_time=2 * day)
        write_csv(pa.concat_tables([retired, table]) if day == 0 else table, tmp_path / f"2026-01-0{day + 1}.csv")
    data = tmp_path / "{day}.csv"
    options = {"max_idle_days": 1, "batch_size": 64}

    first = train(data, days="2026-01-01..2026-01-01", out=tmp_path / "run", **options)
    assert 999 in items_for(first, [100], top=200)
    train(data, days="2026-01-01..2026-01-04", out=tmp_path / "run", max_steps=15, **options)
    model = train(data, days="2026-01-01..2026-01-04", out=tmp_path / "run", **options)
    assert model.fingerprint == train(data, days="2026-01-01..2026-01-04", **options).fingerprint

    days = state_of(tmp_path / "run").days
    assert days[0].scores == {}
    assert days[-1].scores["examples"] == 2 * USERS
    assert days[-1].scores["recall@10"] > 2 * days[-1].scores["popularity_recall@10"]
    listed = items_for(model, [100], top=200)
    assert 999 not in listed
    assert not np.isin(WALKS[100, :8], listed).any()


def test_an_update_and_a_run_from_an_old_one_keep_the_catalogue_and_add_to_it(run):
    later = pa.concat_tables([NEXT, events(np.full((20, 1), 999), user_name=int, item_name=int, first_time=9)])
    continued = sl.train(later, init_from=run, epochs=1, quiet=True, no_report=True, threads=1)
    for model in (sl.load(run).update(later), continued):
        listed = items_for(model, [100], top=200)
        assert set(listed.flat) == {*WALKS.flat, 999} - set(WALKS[100])


def test_a_run_from_an_old_one_keeps_its_towers_and_either_kind_can_start_the_other(tmp_path):
    log = with_every_kind_of_column()
    quiet = {"epochs": 1, "quiet": True, "no_report": True, "threads": 1, "publish_anyway": True}
    old = train(log, item_features="seconds", columns={"item:history": {"length": 4}}, epochs=1, out=tmp_path / "old")
    same = sl.train(
        log.slice(len(log) - 400), init_from=tmp_path / "old", lr=0, dense_lr=0, out=tmp_path / "same", **quiet
    )
    assert state_of(tmp_path / "same").encoding.retrieval == state_of(tmp_path / "old").encoding.retrieval
    assert same.recommend([1, 2]) == old.recommend([1, 2])

    ranker = sl.train(log, init_from=tmp_path / "old", label="rating", model="fm", lr=0, out=tmp_path / "fm", **quiet)
    back = sl.train(log, init_from=tmp_path / "fm", user="user", item="item", lr=0, **quiet)
    brands = old.store["brand"].ids()
    assert "user" in ranker.store
    for model in (ranker, back):
        assert np.array_equal(model.store["brand"].pull(brands), old.store["brand"].pull(brands))

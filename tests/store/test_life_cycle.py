"""Counts, ageing, eviction, admission, bounds, freezing and float16, against a model made of dicts."""

import copy

import numpy as np
import pytest
import torch
from support import assert_same_bits, stored, unit_table

import sparseloom as sl
from sparseloom.checkpoint.directory import CheckpointDirectory
from sparseloom.store import eviction
from sparseloom.store.store import backend_of

pytestmark = pytest.mark.usefixtures("either_store")

SGD, ZERO = sl.optim.SGD(lr=1), sl.init.Constant(0)


def faded_show(row):
    """Four steps of fading halve a show. Between two powers of two, the steps are equal."""
    fraction, exponent = np.frexp(row["counts"][0])
    halvings, quarters = divmod(row["fading"], 4)
    fraction -= quarters / 8
    return np.ldexp(fraction if fraction >= 0.5 else (fraction + 0.5) / 2, exponent - halvings)


def cut_back(rows, most, first_show):
    if len(rows) <= most:
        return rows
    kept = sorted(rows, key=lambda key: (faded_show(rows[key]), key))[-most:]
    lowest = faded_show(rows[kept[0]]) / first_show
    for key in kept:
        rows[key]["fading"] += 4 if lowest >= 2 else 1 if lowest >= 1 else 0
    return {key: rows[key] for key in kept}


class Plain:
    """A table of dim 1 under SGD at 1."""

    def __init__(self, admit_after=1, max_rows=None, average=False):
        self.admit_after, self.max_rows, self.average = admit_after, max_rows, average
        self.rows, self.waiting = {}, {}

    def push(self, ids, gradients, clicks):
        for key in set(ids.tolist()):
            is_key = ids == key
            fresh = {"weight": 0.0, "seen": 0, "counts": np.zeros(2), "past": np.zeros(2)}
            row = self.rows.get(key) or self.waiting.pop(key, fresh)
            row.update(seen=row["seen"] + is_key.sum(), idle=0, fading=0)
            row["counts"] = row["counts"] + [is_key.sum(), clicks[is_key].sum()]
            row["weight"] -= gradients[is_key].sum() * (row["seen"] >= self.admit_after)
            (self.rows if row["seen"] >= self.admit_after else self.waiting)[key] = row
        if self.max_rows:
            self.rows = cut_back(self.rows, self.max_rows, self.admit_after)
            self.waiting = cut_back(self.waiting, 4 * self.max_rows, 1)

    def age(self, days, decay):
        for row in [*self.rows.values(), *self.waiting.values()]:
            old, recent = decay**days, row["counts"] - row["past"]
            row["counts"] = old * row["past"] + (1 - old) / days * recent if self.average else old * row["counts"]
            row.update(past=row["counts"], idle=row["idle"] + days)

    def evict(self, min_show, max_idle_days, both):
        def stays(row):
            rare = min_show is not None and row["counts"][0] < min_show
            idle = max_idle_days is not None and row["idle"] > max_idle_days
            return not (rare and idle if both else rare or idle)

        before = len(self.rows)
        self.rows, self.waiting = (
            {k: row for k, row in rows.items() if stays(row)} for rows in (self.rows, self.waiting)
        )
        return before - len(self.rows)


@pytest.mark.parametrize(
    "settings",
    [{}, {"admit_after": 3}, {"max_rows": 150}, {"admit_after": 2, "max_rows": 30, "average": True}],
    ids=str,
)
def test_any_history_gives_the_rows_of_a_plain_model_and_increments_restore_them(settings, tmp_path, monkeypatch):
    monkeypatch.setattr(eviction, "_LISTED_AT_ONCE", 60)
    rng, store, plain = np.random.default_rng(1), sl.Store(), Plain(**settings)
    table, kinds = store.table("t", 1, SGD, ZERO, **settings), set()
    universe = np.concatenate([rng.integers(2**64, size=600, dtype=np.uint64), np.arange(600, dtype=np.uint64)])
    for action in rng.choice(["push", "age", "evict", "save"], 70, p=[0.5, 0.2, 0.12, 0.18]):
        if action == "push":
            ids = rng.choice(rng.choice(universe, 300), rng.choice([20, 400]))
            gradients, clicks = rng.integers(-4, 5, len(ids)), rng.integers(2, size=len(ids))
            table.push(ids, gradients[:, None], clicks=clicks)
            plain.push(ids, gradients, clicks)
        elif action == "age":
            arguments = (rng.choice([0.5, 1, 3]).item(), rng.choice([0.5, 0.9]).item())
            table.age(*arguments)
            plain.age(*arguments)
        elif action == "evict":
            least, most, both = [(0.3, None, False), (None, 3, False), (0.2, 4, False), (1.1, 1, True)][rng.integers(4)]
            assert table.evict(least, most, both=both) == plain.evict(least, most, both)
        else:
            store.save(tmp_path, incremental=True)
            kinds.add(CheckpointDirectory(tmp_path).manifest("latest").base is None)
            again = type(store)()
            again.restore(tmp_path)
            assert again.fingerprint() == store.fingerprint()
        rows = [plain.rows.get(key, {"weight": 0, "counts": [0, 0], "idle": 0}) for key in universe.tolist()]
        assert len(table) == len(plain.rows)
        assert table.pull(universe)[:, 0].tolist() == [row["weight"] for row in rows]
        assert np.transpose(table.counts(universe)).tolist() == [[*row["counts"], row["idle"]] for row in rows]
    assert kinds == {True, False}


def test_an_id_waits_as_zeros_and_is_updated_by_the_push_that_admits_it():
    table = sl.Store().table("t", 1, SGD, sl.init.Constant(1), admit_after=3)
    table.push([7, 7], [[1], [1]])
    table.age(days=5, decay=0.1)
    assert (len(table), table.pull([7]).item()) == (0, 0)
    table.push([7], [[0.25]])
    assert (len(table), table.pull([7]).item()) == (1, 0.75)
    table.assign([8], [[5]])
    assert table.pull([8], train=False).item() == 5


def test_an_evicted_id_starts_afresh():
    table = unit_table()
    table.push([7], [[1]])
    first = stored(table)
    table.push([7], [[1]])
    table.age(days=31)
    assert (table.evict(max_idle_days=31), table.evict(max_idle_days=30), len(table)) == (0, 1, 0)
    table.push([7], [[1]])
    assert stored(table) == first


def test_twenty_four_hours_are_a_day():
    table = unit_table()
    table.push([7], [[1]])
    for _ in range(24):
        table.age(days=1 / 24, decay=0.5)
    assert table.counts(7).idle_days == 1
    assert table.counts(7).show == pytest.approx(0.5)


def test_counts_go_past_float32():
    table = unit_table()
    table.push([7], [[0]], clicks=[1])
    rows = backend_of(table.store).export("t")
    rows.counts[:] = 2**24
    backend_of(table.store).replace("t", rows)
    table.push([7], [[0]], clicks=[1])
    assert table.counts(7)[:2] == (2**24 + 1, 2**24 + 1)


def test_a_large_bounded_table_keeps_its_hottest_rows_and_makes_room():
    table, ids = sl.Store().table("t", 1, max_rows=100_000), np.arange(150_000)
    table.push(np.append(ids, ids[:1000]), np.ones((151_000, 1)))
    assert 90_000 < len(table) < 100_000
    assert set(stored(table)) == {*range(1000), *range(150_000 - len(table) + 1000, 150_000)}


@pytest.mark.parametrize("admit_after", [1, 3])
def test_new_ids_win_places_in_a_full_table_without_decay_and_rows_in_use_stay(admit_after):
    table = sl.Store().table("t", 1, SGD, ZERO, max_rows=20, admit_after=admit_after)
    old, new = np.arange(1000, 1020), np.arange(10)
    table.push(old.repeat(50), np.ones((1000, 1)))
    for _ in range(20):
        table.push([*new, *old[:5]], np.ones((15, 1)))
    assert len(table) == 20
    assert table.counts(new).show.all()
    assert table.counts(old[:5]).show.tolist() == [70] * 5
    assert not table.counts(old).idle_days.any()


def test_waiting_ids_are_bounded_and_one_that_recurs_is_still_admitted(tmp_path):
    table = sl.Store().table("t", 1, max_rows=25, admit_after=4)
    table.push(np.arange(1000, 1100).repeat(3), np.ones((300, 1)))
    for step in range(12):
        table.push([7, *range(2000 + 20 * step, 2020 + 20 * step)], np.ones((21, 1)))
    table.store.save(tmp_path)
    assert CheckpointDirectory(tmp_path).manifest("latest").tables["waiting:t"].rows == 100
    assert list(stored(table)) == [7]


def test_assigned_rows_are_not_the_first_to_be_evicted():
    table = sl.Store().table("t", 1, SGD, ZERO, max_rows=20)
    table.push(np.arange(100, 120).repeat(5), np.ones((100, 1)))
    table.assign(np.arange(5), np.ones((5, 1)))
    table.push(np.arange(200, 205), np.ones((5, 1)))
    assert table.pull(np.arange(5), train=False).all()

    unbounded = table.store.table("u", 1)
    unbounded.assign([1], [[1]])
    unbounded.push([2], [[1]])
    unbounded.age(days=1, decay=0.5)
    assert (unbounded.evict(min_show=0.5), unbounded.evict(min_show=0.6)) == (0, 2)


def test_a_frozen_table_does_not_change(tmp_path):
    table = unit_table()
    table.push([1], [[1]])
    table.frozen = True
    before = table.store.fingerprint()
    table.push([1, 2], [[1], [1]])
    assert (table.store.fingerprint(), table.pull([2]).item()) == (before, 0)
    table.store.save(tmp_path)
    (again := sl.Store()).restore(tmp_path)
    assert again["t"].frozen
    again["t"].frozen = False
    again["t"].push([2], [[1]])
    assert len(again["t"]) == 2


def test_float16_rounds_as_numpy_does_when_assigned():
    every = np.arange(2**16, dtype=np.uint16).view(np.float16)
    every = np.sort(every[np.isfinite(every)].astype(np.float32))
    between = (every[1:] + every[:-1]) / 2
    values = np.concatenate([every, between, np.nextafter(between, 1e9), np.nextafter(between, -1e9)])
    values = values[: len(values) // 3 * 3].reshape(-1, 3)
    table = sl.Store().table("t", 3, dtype="float16")
    table.assign(np.arange(len(values)), values)
    assert_same_bits(table.pull(np.arange(len(values))), values.astype(np.float16).astype(np.float32))
    with pytest.raises(sl.InputError, match="too large"):
        table.assign([1], [[1e5, 0, 0]])


@pytest.mark.parametrize("start", [1.0, 0.0, -3e-5])
def test_float16_steps_too_small_to_hold_still_add_up(start):
    table, ids = sl.Store().table("t", 5, SGD, sl.init.Constant(start), dtype=np.float16), np.arange(2000)
    first, step = table.pull([0])[0, 0], float(np.spacing(np.float16(abs(start)))) / 16
    for _ in range(32):
        table.push(ids, np.full((2000, 5), -step))
    moved = (table.pull(ids) - first) / (32 * step)
    assert moved.mean() == pytest.approx(1, abs=0.03)
    assert np.abs(np.corrcoef(moved.T) - np.eye(5)).max() < 0.1


def test_float16_follows_float32_and_has_one_fingerprint_on_any_layout(tmp_path):
    def trained(store, dtype, steps=range(6)):
        table = store.table("t", 7, sl.optim.Adam(lr=0.01), dtype=dtype)
        for step in steps:
            rng = np.random.default_rng(step)
            table.push(rng.integers(500, size=400), rng.normal(size=(400, 7)))
        return table

    half, full = trained(sl.Store(), "float16"), trained(sl.Store(), "float32")
    np.testing.assert_allclose(half.pull(np.arange(600)), full.pull(np.arange(600)), atol=3e-4)
    assert_same_bits(half.pull([999]), full.pull([999]).astype(np.float16).astype(np.float32))
    trained(sl.Store(), "float16", range(3)).store.save(tmp_path)
    (alone := type(half.store)()).restore(tmp_path)
    assert trained(alone, "float16", range(3, 6)).store.fingerprint() == half.store.fingerprint()


def test_layers_count_clicks_and_save_waiting_ids():
    def model():
        return sl.nn.EmbeddingBag(sl.Store().table("t", 2, admit_after=2, dtype="float16"))

    bag = model()
    bag(torch.tensor([1, 2, 1, 1]), torch.tensor([0, 3])).sum().backward()
    bag.count_clicks(torch.tensor([[1.0], [0.0]]))
    sl.nn.TableOptimizer(bag).step()
    assert bag.table.counts(1)[:2] == (3, 2)
    (other := model()).load_state_dict(bag.state_dict())
    assert other.table.store.fingerprint() == copy.deepcopy(bag).table.store.fingerprint()
    other.table.push([2], [[1, 1]])
    assert other.table.counts(2)[:2] == (2, 1)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda table: table.age(days=-1), "days must be"),
        (lambda table: table.age(decay=1.5), "from 0 to 1"),
        (lambda table: table.evict(), "Give min_show"),
        (lambda table: table.evict(min_show=float("nan")), "min_show must be"),
        (lambda table: table.evict(min_show=9, both=True), "give both"),
        (lambda table: table.push([1], [[1]], clicks=[2]), "zeros and ones"),
        (lambda table: table.push([1], [[1]], clicks=[1, 0]), "zeros and ones"),
        (lambda table: table.store.table("u", 1, admit_after=0), "admit_after must be"),
        (lambda table: table.store.table("u", 1, max_rows=0), "max_rows must be"),
        (lambda table: table.store.table("u", 1, dtype="int8"), "dtype must be"),
        (lambda table: table.store.table("t", 1, dtype="float16"), "exists with dtype float32"),
        (lambda table: table.store.table("waiting:t", 1), "can't start with"),
    ],
)
def test_bad_arguments_change_nothing(call, message):
    table = unit_table()
    table.push([1], [[1]])
    before = table.store.fingerprint()
    with pytest.raises(sl.InputError, match=message):
        call(table)
    assert table.store.fingerprint() == before

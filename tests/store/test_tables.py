import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import assert_same_bits, oracles, stored, unit_table

import sparseloom as sl
from sparseloom.kernels import parallel

pytestmark = pytest.mark.usefixtures("either_store")


def counter(store=None, dim=1):
    """A table whose rows count minus their gradients."""
    return (store or sl.Store()).table("t", dim, sl.optim.SGD(lr=1), sl.init.Constant(0))


@pytest.mark.parametrize("thread_count", [1, 3])
def test_a_growing_table_agrees_with_numpy(thread_count):
    rng = np.random.default_rng(0)
    universe = np.concatenate(
        [rng.integers(2**64, size=150_000, dtype=np.uint64), np.arange(50_000, dtype=np.uint64) << 40]
    )
    table, totals, shows = counter(dim=2), np.zeros((len(universe), 2), np.float32), np.zeros(len(universe))
    with parallel.limit(thread_count):
        for size in [1, 700, 30, 100_000, 5000, 200_000]:
            picks, grads = rng.integers(len(universe), size=size), rng.integers(-9, 9, (size, 2))
            table.push(universe[picks], grads)
            np.subtract.at(totals, picks, grads)
            np.add.at(shows, picks, 1)
            np.testing.assert_array_equal(table.pull(universe), totals)
            assert len(table) == np.count_nonzero(shows)
    expected = {key: show for key, show in zip(universe.tolist(), shows, strict=True) if show}
    assert {key: row[0] for key, row in stored(table).items()} == expected


@pytest.mark.parametrize("low_bits", [0, 5, 2**32 - 1], ids=["first slot", "mid-group", "last slot"])
def test_ids_whose_hashes_collide_in_the_index_keep_their_own_rows(low_bits):
    ids = np.array([oracles.unmix(n << 32 | low_bits) for n in range(1500)], np.uint64)
    assert {oracles.mix(int(key)) % 2**32 for key in ids} == {low_bits}
    table = counter()
    table.assign(ids[:1000], np.arange(1, 1001)[:, None])
    assert table.pull(ids)[:, 0].tolist() == [*range(1, 1001), *[0] * 500]


def test_ids_of_any_integer_type_and_shape():
    table = sl.Store().table("t", 3)
    expected = table.pull(np.array([2**64 - 1, 5], np.uint64))
    for ids in ([-1, 5], [2**64 - 1, 5], np.array([-1, 5], np.int8), np.array([-1, 0, 5], ">i8")[::2]):
        assert_same_bits(table.pull(ids), expected)
    assert_same_bits(table.pull([-1, 2**64 - 1])[0], expected[0])
    assert table.pull(5).shape == (3,)
    assert table.pull(np.zeros((2, 0, 4), int)).shape == (2, 0, 4, 3)
    assert table.pull([]).shape == (0, 3)


@pytest.mark.parametrize(
    ("ids", "message"),
    [
        (np.array([1.0]), "integers, not float64"),
        ([1.0], "integers"),
        (["1"], "integers"),
        ([True], "integers"),
        ([None], "integers"),
        ([2**64], "doesn't fit in 64 bits"),
        ([-(2**63) - 1], "doesn't fit in 64 bits"),
        ([[1], [2, 3]], "rectangular"),
    ],
)
def test_what_is_not_an_id_is_refused(ids, message):
    with pytest.raises(sl.InputError, match=message):
        counter().pull(ids)


@pytest.mark.parametrize("method", ["push", "assign"])
@pytest.mark.parametrize(
    ("values", "message"),
    [
        (np.ones((2, 3)), r"shape \[2, 2\], not \[2, 3\]"),
        (np.ones(4), "shape"),
        ([["a", "b"]] * 2, "real numbers"),
        ([[1, 1], [1, np.nan]], 'id 9 in table "t" is nan'),
        ([[1, 1], [1e300, 1]], 'id 9 in table "t" is inf'),
    ],
)
def test_bad_values_change_nothing(method, values, message):
    table = counter(dim=2)
    table.push([1], [[1, 2]])
    before = stored(table)
    with pytest.raises(sl.InputError, match=message):
        getattr(table, method)([1, 9], values)
    assert stored(table) == before


def test_a_new_row_depends_on_the_seed_the_table_and_the_id_alone():
    def row(seed=0, name="a", key=1, others=()):
        store = sl.Store(seed)
        for other in others:
            store.table(other, 4).push([key], np.ones((1, 4)))
        return tuple(store.table(name, 4).pull([key])[0])

    assert row() == row(others=["x", "y"])
    assert len({row(), row(seed=1), row(name="b"), row(key=2)}) == 4


def test_the_first_update_starts_from_the_row_that_was_read():
    table = sl.Store().table("t", 5, sl.optim.SGD(lr=1))
    start = table.pull([3])
    assert len(table) == 0
    assert not table.pull([3], train=False).any()
    table.push([3], np.ones((1, 5)))
    assert_same_bits(table.pull([3], train=False), start - 1)


def test_assign_keeps_optimizer_state_and_refuses_conflicts():
    table = unit_table()
    table.push([1], [[2]])
    table.assign([1, 2, 2], [[5], [6], [6]])
    assert stored(table) == {1: [1, [5], [4]], 2: [1, [6], [0]]}
    with pytest.raises(sl.InputError, match="id 3 is given twice"):
        table.assign([3, 3], [[1], [2]])
    assert len(table) == 2


def test_counts_go_past_float32():
    table, ids = counter(), np.zeros(2**22, np.int64)
    for _ in range(4):
        table.push(ids, np.zeros((len(ids), 1), np.float32))
    table.push([0], [[0]])
    assert stored(table)[0][0] == 2**24 + 1


def test_tables_are_found_by_name():
    store = sl.Store()
    users = store.table("user", 4, sl.optim.Adam(0.1))
    assert store["user"] is users is store.table("user", 4, sl.optim.Adam(0.1)) is store.table("user", 4)
    assert list(store) == ["user"]
    with pytest.raises(sl.InputError, match="exists with dim 4, not 8"):
        store.table("user", 8)
    with pytest.raises(sl.InputError, match="exists with optimizer Adam"):
        store.table("user", 4, sl.optim.SGD())
    with pytest.raises(KeyError, match='Did you mean "user"'):
        store["users"]


@pytest.mark.parametrize(
    "make",
    [
        lambda store: store.table("", 1),
        lambda store: store.table("t", 0),
        lambda store: store.table("t", 2.5),
        lambda store: store.table("t", 1, "adam"),
        lambda store: store.table("t", 1, init=0.1),
        lambda store: store.table("t", 1, sl.optim.SGD(lr=-1)),
        lambda store: store.table("t", 1, sl.optim.Adam(betas=(0.9, 1))),
        lambda store: store.table("t", 1, sl.optim.Adagrad(lr=float("nan"))),
        lambda store: store.table("t", 1, init=sl.init.Uniform(1, 0)),
        lambda store: store.dense("w"),
        lambda store: store.dense("w", [np.inf]),
        lambda store: sl.Store(seed=0.5),
    ],
)
def test_bad_settings_make_nothing(make):
    store = sl.Store()
    with pytest.raises(sl.InputError):
        make(store)
    assert store.fingerprint() == sl.Store().fingerprint()


@pytest.mark.parametrize("shape", [(), (3,), (2, 3), (2, 3, 4)])
def test_dense_parameters(shape):
    store, value = sl.Store(), np.random.default_rng(0).normal(size=shape).astype(np.float32)
    parameter = store.dense("w", value, sl.optim.SGD(lr=1))
    parameter.push(np.ones(shape))
    np.testing.assert_array_equal(store.dense("w", np.zeros(shape)).pull(), value - 1)
    with pytest.raises(sl.NonFiniteError, match='dense parameter "w" is nan'):
        parameter.push(np.full(shape, np.nan))
    with pytest.raises(sl.InputError, match="shape"):
        parameter.push(np.ones(7))
    assert store.dense("w").pull().shape == shape
    assert list(store) == []


def test_the_fingerprint_sees_all_state_and_no_order():
    def fingerprint(pushes, name="t"):
        table = unit_table(sl.optim.Adagrad(lr=0), name)
        for key, gradient in pushes:
            table.push([key], [[gradient]])
        return table

    base = [(1, 1), (2, 3)]
    assert fingerprint(base).store.fingerprint() == fingerprint(base[::-1]).store.fingerprint()
    reweighted = fingerprint(base)
    reweighted.assign([1], [[np.nextafter(np.float32(1), 2)]])
    others = [[(1, 3), (2, 1)], [(1, 1), (4, 3)], [*base, (1, 0)]]  # Swapped state, another id, another count.
    tables = [fingerprint(base), reweighted, fingerprint(base, "u"), *map(fingerprint, others)]
    assert len({table.store.fingerprint() for table in tables}) == len(tables)


def test_users_threads_lose_no_update():
    table, ids = counter(), np.arange(30_000)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda n: table.push(ids[: 1500 * n], np.ones((1500 * n, 1))), range(1, 21)))
    np.testing.assert_array_equal(table.pull(ids)[:, 0], ids // 1500 - 20)


def test_a_store_is_copied_whole_and_never_pickled():
    table = unit_table()
    table.push([1], [[1]])
    twin = copy.deepcopy(table)
    assert twin.store.fingerprint() == table.store.fingerprint()
    twin.push([1], [[1]])
    assert stored(twin) != stored(table)
    with pytest.raises(TypeError, match=r"store\.save"):
        pickle.dumps(table)

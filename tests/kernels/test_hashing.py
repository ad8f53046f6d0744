import hashlib
from statistics import NormalDist

import numpy as np
import pytest
from support import oracles

import sparseloom as sl
from sparseloom.kernels.table import hashing
from sparseloom.repro import seeds


def test_draws_are_splitmix64():
    drawn = np.empty(100, np.uint64)
    hashing.draws(np.uint64(1234567), drawn)
    assert drawn[0] == 6457827717110365317  # The generator's published first output for this seed.
    assert drawn.tolist() == [oracles.draw(1234567, n) for n in range(100)]


def test_shuffle_is_fisher_and_yates():
    expected = list(range(200))
    for i in range(1, 200):
        j = oracles.draw(9, i) % (i + 1)
        expected[i], expected[j] = expected[j], expected[i]
    assert seeds.shuffled(np.arange(200), np.uint64(9)).tolist() == expected


def test_streams_differ_by_seed_and_purpose():
    names = [(0, "a"), (1, "a"), (0, "b"), (0, "a", 0), (0, "a", 1), (0, "a", "1"), (1, "a", 0), (0, "a1")]
    assert len({seeds.stream(*name) for name in names}) == len(names)


@pytest.mark.parametrize("key", [0, 5, 2**63, 2**64 - 1])
def test_new_rows_follow_the_documented_formula(key):
    store = sl.Store(seed=7)
    normal, uniform = store.table("n", 9, init=sl.init.Normal(2)), store.table("u", 9, init=sl.init.Uniform(-1, 3))

    def shares(name):
        stream = int.from_bytes(hashlib.sha256(f'[7, "table", "{name}"]'.encode()).digest()[:8], "little")
        return [oracles.draw(oracles.mix(oracles.mix(key) ^ stream), k) / 2**64 for k in range(9)]

    np.testing.assert_allclose(normal.pull([key])[0], [2 * NormalDist().inv_cdf(p) for p in shares("n")], atol=2e-3)
    np.testing.assert_allclose(uniform.pull([key])[0], [4 * p - 1 for p in shares("u")], atol=1e-6)


def test_new_rows_of_patterned_ids_are_independent_normals():
    rows = sl.Store().table("t", 8, init=sl.init.Normal(1)).pull(np.arange(100_000) << 32).astype(np.float64)
    assert abs(rows.mean()) < 0.005
    assert abs(rows.std() - 1) < 0.005
    assert abs((rows**4).mean() - 3) < 0.05
    assert np.abs(np.corrcoef(np.hstack([rows[1:], rows[:-1]]).T) - np.eye(16)).max() < 0.015

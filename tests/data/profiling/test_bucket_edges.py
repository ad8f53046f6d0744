import numpy as np
import pytest

from sparseloom.data.profiling.buckets import bucket_edges


def sizes_of_buckets(values, num_buckets):
    values = np.asarray(values, np.float32)
    edges = bucket_edges(values, num_buckets)
    return np.bincount(np.searchsorted(edges, values[~np.isnan(values)]), minlength=len(edges) + 1)


def test_the_documented_examples():
    assert bucket_edges(np.arange(100, dtype=np.float32), 4) == (15, 50, 84)
    assert bucket_edges(np.append(np.arange(100), np.zeros(900)).astype(np.float32), 4) == (0, 26, 74)


@pytest.mark.parametrize("common", [0, 500, 2000], ids=["lowest", "within", "highest"])
def test_a_common_value_takes_one_bucket_and_leaves_the_others_to_the_rest(common):
    rest = np.random.default_rng(0).uniform(1, 1000, 3000)
    sizes = sizes_of_buckets([*[common] * 97_000, *rest], 32)
    assert sizes.max() == 97_000
    assert 32 <= len(sizes) <= 33
    assert np.sort(sizes)[-2] < 2 * 3000 / 31


@pytest.mark.parametrize("counts", [[999, 1], [1, 999], [5000, 300, 20, 1, 2], [7] * 10])
def test_with_enough_buckets_each_value_has_its_own(counts):
    assert sizes_of_buckets(np.repeat(np.arange(len(counts)), counts), 10).tolist() == counts


@pytest.mark.parametrize("values", [[], [np.nan] * 3, [4, 4, np.nan], [0.0, -0.0]])
def test_a_column_that_does_not_vary_has_no_edge(values):
    assert bucket_edges(np.array(values, np.float32), 8) == ()


@pytest.mark.parametrize("seed", range(20))
def test_no_bucket_is_empty_and_only_one_value_can_crowd_a_bucket(seed):
    rng = np.random.default_rng(seed)
    values = (rng.zipf(rng.uniform(1.1, 3), 5000) * rng.choice([-1, 1], 5000)).clip(-1e6, 1e6).astype(np.float32)
    edges = bucket_edges(values, 16)
    buckets = np.searchsorted(edges, values)
    assert len(np.unique(buckets)) == len(edges) + 1 <= 32
    for bucket in np.flatnonzero(np.bincount(buckets) > 3 * 5000 / 16):
        assert len(np.unique(values[buckets == bucket])) == 1

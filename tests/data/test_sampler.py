import tracemalloc
from contextlib import closing
from itertools import islice

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import STORED_RUNS, click_table, train, write_csv

import sparseloom as sl
from sparseloom.data import indexing
from sparseloom.data.features.feature import Feature
from sparseloom.data.label import Label
from sparseloom.data.loader import SampledLoader, StreamLoader
from sparseloom.data.sampler import BLOCK_ROWS, Sampler, stratified_sample
from sparseloom.data.schema import Schema
from sparseloom.data.source import Source
from sparseloom.data.spill import Spill
from sparseloom.inference.model import scorer_of
from sparseloom.kernels import parallel


def windows(order, epoch=0):
    return [order.window(epoch, n) for n in range(-(-order.steps_per_epoch // order.steps_per_window))]


@pytest.mark.parametrize("seed", range(40))
def test_an_epoch_is_every_row_that_is_not_held_out_once(seed):
    rng = np.random.default_rng(seed)
    rows = int(rng.choice([1, 2, 1023, 1024, 1025, rng.integers(1, 60_000)]))
    held_out, batch, part, window = (
        int(rng.integers(*bounds)) for bounds in [(0, rows), (1, 3000), (1, 600), (900, 20_000)]
    )
    order = Sampler(rows, held_out, batch, part, window, shuffle=seed % 4 > 0, seed=seed)
    parts = windows(order, epoch=seed % 3)
    assert all(len(part) == order.steps_per_window * batch < window + batch for part in parts[:-1])
    trained = np.concatenate(parts)
    assert sorted([*trained, *order.held_out_rows]) == list(range(rows))
    assert order.shuffle or (np.diff(trained) > 0).all()


def test_the_order_changes_with_the_seed_and_the_epoch():
    def first(seed, epoch):
        return tuple(Sampler(5000, 0, 100, 20, 10**6, True, seed).window(epoch, 0)[:20])

    assert first(0, 0) == first(0, 0)
    assert len({first(0, 0), first(0, 1), first(1, 0)}) == 3


def test_every_batch_of_a_file_sorted_by_label_is_a_fair_sample():
    rows, rate = 5_000_000, 0.03
    order = Sampler(rows, 0, 4096, 512, 1 << 19, True, seed=0)
    positive = np.concatenate(windows(order)) >= rows * (1 - rate)
    shares = positive[: rows // 4096 * 4096].reshape(-1, 4096).mean(axis=1)
    assert np.abs(shares - rate).max() < 0.015


def test_a_slice_needs_only_its_own_blocks():
    order = Sampler(3_000_000, 0, 4096, 512, 1 << 19, True, seed=0)
    blocks = order.window(0, 1).reshape(-1, 8, 512) // BLOCK_ROWS
    assert max(len(np.unique(blocks[:, lane])) for lane in range(8)) <= len(np.unique(blocks)) / 8 + 2


@pytest.mark.parametrize("shuffle", [True, False])
def test_some_slices_of_a_window_are_those_of_the_whole_window(shuffle):
    order = Sampler(30_777, 500, 550, 100, 8000, shuffle, seed=2)
    for index, whole in enumerate(windows(order)):
        slice_of_position = np.arange(len(whole)) % 550 // 100
        for slices in (range(1), range(2, 5), range(5, 6), range(3, 3), range(6, 6)):
            np.testing.assert_array_equal(order.window(0, index, slices), whole[np.isin(slice_of_position, slices)])


def test_a_window_takes_no_more_memory_in_a_hundred_times_the_data():
    def peak_bytes(rows):
        order = Sampler(rows, rows // 500, 4096, 512, 1 << 16, True, seed=0)
        order.window(0, 0)  # The first also orders the epoch's blocks.
        tracemalloc.start()
        order.window(0, 1)
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return peak

    assert peak_bytes(400_000_000) < 1.2 * peak_bytes(4_000_000)


def test_held_out_rows_of_large_data_are_single_rows_from_all_over():
    rows = stratified_sample(200_000_000, 130_000, 0, "held out")
    assert (np.diff(rows) > 0).all()
    assert np.histogram(rows, 20, (0, 200_000_000))[0].min() > 6000
    _, per_block = np.unique(rows // BLOCK_ROWS, return_counts=True)
    assert len(per_block) <= 2048
    assert per_block.max() < BLOCK_ROWS / 10


def test_an_unshuffled_run_holds_out_its_last_rows():
    rows = {"label": [0, 1] * 50, "user": np.arange(100)}
    model = train(rows, no_shuffle=True, holdout=0.2, epochs=1, model="lr")
    trained = model.store["user"].pull(rows["user"], train=False).any(axis=1)
    np.testing.assert_array_equal(trained, rows["user"] < 80)


def test_a_run_of_format_1_keeps_the_order_and_the_split_that_it_began_with(tmp_path):
    job = scorer_of(sl.load(STORED_RUNS / "v1" / "run")).job
    kept = {key: getattr(job, key) for key in ("file_order", "holdout_rows", "window_rows")}
    assert kept == {"file_order": "alphabetical", "holdout_rows": "scattered", "window_rows": 1 << 20}

    for number in (2, 10):
        write_csv(click_table(200, seed=number), tmp_path / f"part-{number}.csv")
    data, options = tmp_path / "part-*", {"no_shuffle": True, "holdout": 0.2, "epochs": 1, "model": "lr"}
    train(data, out=tmp_path / "run", max_steps=3, **kept, **options)
    resumed = train(data, out=tmp_path / "run", max_steps=1000, **options)
    assert resumed.fingerprint == train(data, **kept, **options).fingerprint != train(data, **options).fingerprint


ROWS = 30_000
NUMBERED = pa.table({"y": np.arange(ROWS), "id": np.arange(ROWS) + 10**12})
SCHEMA = Schema(features=[Feature(name="id", role="categorical")], labels=[Label(name="y", task="regression")])


def parquet(folder, group, table=NUMBERED):
    pq.write_table(table, folder / "rows.parquet", row_group_size=group)
    return folder / "rows.parquet"


FORMS = {
    "frame": (lambda folder: NUMBERED, False),
    "csv": (lambda folder: write_csv(NUMBERED, folder / "rows.csv"), True),
    "small row groups": (lambda folder: parquet(folder, 1500), False),
    "one large row group": (lambda folder: parquet(folder, ROWS), True),
    "mixed": (lambda folder: [write_csv(NUMBERED[:777], folder / "a.csv"), parquet(folder, 999, NUMBERED[777:])], True),
}


def numbers_in(batches):
    examples = [batch.examples for batch in batches]
    assert all((batch.ids - 10**12 == batch.labels[:, 0]).all() for batch in examples)
    return np.concatenate([batch.labels[:, 0] for batch in examples]).astype(int)


@pytest.mark.parametrize(("make", "spooled"), FORMS.values(), ids=FORMS)
def test_feeds_give_the_planned_rows_from_any_step_in_any_form(make, spooled, tmp_path, monkeypatch):
    monkeypatch.setattr("sparseloom.data.loader.CHUNK_ROWS", 1000)  # So that several threads share a window.
    source, order, copied = Source(make(tmp_path)), Sampler(ROWS, 500, 256, 50, 4096, True, seed=1), []
    planned = np.concatenate(windows(order, 0) + windows(order, 1))
    with closing(Spill(tmp_path, copied.append)) as spill:
        loader = SampledLoader(
            source.locate, indexing.index(source, SCHEMA.columns, spill, order.window_rows), SCHEMA, order
        )
        for first, count in ((0, 1), (0, 3), (37, 3)):
            with parallel.limit(count):
                batches = list(islice(loader.batches(first), 2 * order.steps_per_epoch - first))
            np.testing.assert_array_equal(numbers_in(batches), planned[first * 256 :])
            assert [len(batch.examples) for batch in batches if batch.ends_epoch] == [(ROWS - 500) % 256] * 2
    assert bool(copied) == spooled
    streamed = list(StreamLoader(source, SCHEMA, 256).batches(3))
    np.testing.assert_array_equal(numbers_in(streamed), np.arange(3 * 256, ROWS))
    assert [batch.ends_epoch for batch in streamed] == [False] * (len(streamed) - 1) + [True]


@pytest.mark.parametrize(("window_rows", "passes"), [(ROWS, 1), (ROWS // 2, 1), (ROWS // 3, 3)])
def test_data_of_up_to_two_windows_is_read_once_for_all_epochs(window_rows, passes, tmp_path, monkeypatch):
    source = Source(NUMBERED)
    order = Sampler(ROWS, 500, 256, 50, window_rows, True, seed=1)
    dataset = indexing.index(source, SCHEMA.columns, Spill(tmp_path, print), window_rows)
    rows_read = []
    take = dataset.take
    monkeypatch.setattr(dataset, "take", lambda rows, columns: rows_read.append(len(rows)) or take(rows, columns))

    batches = islice(SampledLoader(source.locate, dataset, SCHEMA, order).batches(0), 3 * order.steps_per_epoch)
    planned = np.concatenate([window for epoch in range(3) for window in windows(order, epoch)])
    np.testing.assert_array_equal(numbers_in(batches), planned)
    assert sum(rows_read) == passes * (ROWS - 500)


def test_parquet_is_read_in_place_when_it_fits_a_few_windows_or_is_not_shuffled(tmp_path):
    for window_rows in (ROWS // 4, None):
        copied = []
        source = Source(parquet(tmp_path, ROWS))
        assert len(indexing.index(source, ["id"], Spill(tmp_path, copied.append), window_rows)) == ROWS
        assert not copied

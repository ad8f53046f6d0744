"""A server's rows on their way from one checkpoint to the next, held to a store that restores each."""

import errno
import io
import re
import shutil
import sys
import tempfile
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
from support import assert_same_bits

import sparseloom as sl
from sparseloom.checkpoint.directory import CheckpointDirectory
from sparseloom.store import served_rows, table_memory
from sparseloom.store.reading import read_counts, read_rows
from sparseloom.store.served_rows import ServedRows
from sparseloom.store.share import Share, owners
from sparseloom.store.spilled_memory import SpilledMemory
from sparseloom.store.store import backend_of

IDS = np.arange(4000, dtype=np.uint64)
FULL = (0, 5)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """Checkpoints between which rows come, change, age, leave and come back. The later ones have another table."""
    path = tmp_path_factory.mktemp("rows") / "store"
    rng = np.random.default_rng(0)
    store = sl.Store()
    tables = [store.table("wide", 16), store.table("half", 3, dtype="float16")]
    for number in range(8):
        if number == 5:
            tables.append(store.table("late", 2))
        for table in tables:
            table.age(days=1, decay=0.6)
            table.evict(min_show=0.5)
            ids = rng.choice(IDS[: 3000 + 100 * number], 30_000 if number in FULL else 200)
            table.push(ids, rng.normal(size=(len(ids), table.dim)))
        store.save(path, keep=8, incremental=number not in FULL)
    kept = CheckpointDirectory(path).head().checkpoints
    assert [entry.base is None for entry in kept.values()] == [number in FULL for number in range(8)]

    restored = [sl.Store() for _ in kept]
    for each, name in zip(restored, kept, strict=True):
        each.restore(f"{path}@{name}")
    return path, list(kept), restored


@pytest.fixture(params=["in memory", "in a file"])
def spills(request, monkeypatch):
    monkeypatch.setattr(table_memory, "_CHUNK_BYTES", 50_000)
    if request.param == "in a file":
        monkeypatch.setattr(served_rows, "MOST_STAGED_BYTES", 0)
        monkeypatch.setattr(served_rows, "MOST_STAGED_SHARE", 0)
    return request.param == "in a file"


def load(path, name, share=None, earlier=None):
    return CheckpointDirectory(path).read(name, lambda manifest, at: ServedRows(manifest, at, share, earlier))


def assert_reads_as(rows, store):
    ids = IDS[owners(IDS, rows.share.of) == rows.share.number]
    assert set(rows.specs) == set(store)
    for name in store:
        assert_same_bits(read_rows(rows, name, ids), store[name].pull(ids, train=False))
        assert np.array_equal(read_counts(rows, name, ids), read_counts(backend_of(store), name, ids))
        has_row = np.isin(ids, store[name].ids())
        assert np.array_equal(rows.has(name, ids), has_row)
        assert rows.sizes[name] == has_row.sum()


@pytest.mark.parametrize("share", [Share(), Share(1, 3)])
def test_both_checkpoints_read_right_before_and_at_every_turn_of_a_reload(saved, spills, share, monkeypatch):
    path, names, restored = saved
    monkeypatch.setattr(served_rows, "_SECONDS_A_TURN", -1)
    now, rows = 0, load(path, names[0], share)
    for number in (1, 4, 2, 5, 7, 3):  # An increment, several, back, a full one with a new table, and back past it.
        new = load(path, names[number], share, earlier=rows)
        rests_on_it = (now, number) in [(0, 1), (1, 4), (5, 7)]
        assert (new.table_memory is rows.table_memory) == rests_on_it
        assert isinstance(new.memories[1], SpilledMemory) == spills
        if rests_on_it:
            new.settle()
            assert not new.is_settled
        assert_reads_as(rows, restored[now])
        assert_reads_as(new, restored[number])

        now, rows = number, new
        with monkeypatch.context() as patch:
            patch.setattr(served_rows.time, "sleep", lambda _, r=rows, n=now: assert_reads_as(r, restored[n]))
            rows.settle()
        assert rows.is_settled
        assert {name: rows.table_memory.size(name) for name in rows.specs} == rows.sizes


def test_a_reader_that_stays_behind_keeps_its_rows_while_others_go_on(saved, spills):
    path, names, restored = saved
    readers = [load(path, names[0])]
    for number in (1, 2, 3):
        readers.append(load(path, names[number], earlier=readers[-1]))
        readers[-1].settle()
    for rows, store in zip(readers, restored, strict=False):
        assert_reads_as(rows, store)


@pytest.mark.parametrize("number", [1, 5])
def test_damage_anywhere_in_a_file_is_refused_and_changes_nothing(saved, spills, number, tmp_path):
    path, names, restored = saved
    copy = shutil.copytree(path, tmp_path / "store")
    rows = load(copy, names[0])
    [file] = (copy / "checkpoints" / names[number]).glob("*.arrow")
    whole = file.read_bytes()
    places = [*range(0, 2600, 41), *np.random.default_rng(0).integers(len(whole), size=10), len(whole) - 1]
    for place in places:
        file.write_bytes(whole[:place] + bytes([whole[place] ^ 0x55]) + whole[place + 1 :])
        with pytest.raises(sl.CheckpointError, match="damaged"):
            load(copy, names[number], earlier=rows)
    assert_reads_as(rows, restored[0])


def test_without_a_temporary_folder_the_rows_wait_in_memory(saved, monkeypatch, tmp_path, caplog):
    path, names, restored = saved
    rows = load(path, names[0])
    monkeypatch.setattr(served_rows, "MOST_STAGED_BYTES", 0)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "missing"))
    rows = load(path, names[5], earlier=rows)
    assert "TMPDIR" in caplog.text
    rows.settle()
    assert_reads_as(rows, restored[5])


def test_a_disk_that_fills_up_half_way_changes_nothing(saved, monkeypatch):
    class SmallDisk(io.BufferedRandom):
        def write(self, data):
            if self.tell() > 100_000:
                raise OSError(errno.ENOSPC, "No space left on device")
            return super().write(data)

    path, names, restored = saved
    rows = load(path, names[0])
    monkeypatch.setattr(served_rows, "MOST_STAGED_BYTES", 0)
    monkeypatch.setattr(
        tempfile, "TemporaryFile", lambda make=tempfile.TemporaryFile, **_: SmallDisk(make(buffering=0))
    )
    with pytest.raises(sl.StorageError, match="TMPDIR"):
        load(path, names[5], earlier=rows)
    assert_reads_as(rows, restored[0])


def test_settling_that_runs_out_of_memory_goes_on_answering_and_can_be_finished(saved, spills, monkeypatch):
    path, names, restored = saved
    rows = load(path, names[4], earlier=load(path, names[0]))
    with monkeypatch.context() as patch:
        patch.setattr(rows.table_memory, "write", Mock(side_effect=MemoryError))
        with pytest.raises(MemoryError):
            rows.settle()
    assert_reads_as(rows, restored[4])
    assert_reads_as(load(path, names[1], earlier=rows), restored[1])
    rows.settle()
    assert rows.is_settled
    assert_reads_as(rows, restored[4])


def megabytes(kind):
    return int(re.search(rf"{kind}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


@pytest.mark.skipif(sys.platform != "linux", reason="It reads /proc.")
def test_a_spilled_table_stays_out_of_memory_while_its_index_grows_and_its_rows_are_read(tmp_path, monkeypatch):
    ids = np.arange(100_000, dtype=np.uint64)
    store = sl.Store()
    table = store.table("large", 120, optimizer=sl.optim.SGD())  # 49 MB.
    store.save(tmp_path, keep=2)
    weights = np.random.default_rng(0).random((len(ids), 120), np.float32)
    table.assign(ids, weights)
    store.save(tmp_path, keep=2, incremental=False)
    first, second = CheckpointDirectory(tmp_path).head().checkpoints

    released = []

    def release_pages(self, release=SpilledMemory.release_pages):
        mapped = megabytes("RssFile") + megabytes("RssShmem")
        release(self)
        released.append(mapped - megabytes("RssFile") - megabytes("RssShmem"))

    monkeypatch.setattr(SpilledMemory, "release_pages", release_pages)
    monkeypatch.setattr(SpilledMemory, "reserve_rows", lambda *_: None)
    rows = load(tmp_path, second, earlier=load(tmp_path, first))
    assert_same_bits(read_rows(rows, "large", ids[::97]), weights[::97])
    assert rows.has("large", ids[::97]).all()
    rows.memories[1].release_pages()
    assert 1 < max(released) < 16

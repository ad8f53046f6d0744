import errno
import json
import os

import numpy as np
import pyarrow as pa
import pytest
import xxhash
from support import oracles, stored, unit_table

import sparseloom as sl
from sparseloom.checkpoint.directory import CheckpointDirectory
from sparseloom.store import row_io

pytestmark = pytest.mark.usefixtures("either_store")


@pytest.fixture
def store(either_store):
    rng, store = np.random.default_rng(0), sl.Store(seed=5)
    for name, optimizer in {"a/../ü": sl.optim.Adam(), "b": sl.optim.SGD()}.items():
        store.table(name, 3, optimizer).push(rng.integers(2**64, size=500, dtype=np.uint64), rng.normal(size=(500, 3)))
    store.table("empty", 2)
    store.dense("w", np.ones((2, 3))).push(np.ones((2, 3)))
    return store


def restored(path):
    store = sl.Store()
    store.restore(path)
    return store


def last(folder, pattern):
    return max(folder.rglob(pattern))


@pytest.mark.parametrize("part_bytes", [row_io.PART_BYTES, 5000], ids=["one file", "many files"])
def test_a_store_comes_back_whole(store, tmp_path, monkeypatch, part_bytes):
    monkeypatch.setattr(row_io, "PART_BYTES", part_bytes)
    store.save(tmp_path)
    again = restored(tmp_path)
    assert (again.seed, list(again), again.fingerprint()) == (5, list(store), store.fingerprint())
    assert all(stored(again[name]) == stored(store[name]) for name in store)
    np.testing.assert_array_equal(again.dense("w").pull(), store.dense("w").pull())
    np.testing.assert_array_equal(again["empty"].pull([9]), store["empty"].pull([9]))


def test_the_files_are_plain_arrow_cut_by_hash_range(store, tmp_path, monkeypatch):
    monkeypatch.setattr(row_io, "PART_BYTES", 5000)
    folder = tmp_path / "checkpoints" / store.save(tmp_path)
    parts, in_files = json.loads((folder / "manifest.json").read_text())["parts"], {}
    assert len(parts) > 4
    for part in parts:
        assert xxhash.xxh3_128_hexdigest((folder / part["name"]).read_bytes()) == part["checksum"]
        reader = pa.ipc.open_file(folder / part["name"])
        for number in range(reader.num_record_batches):
            batch, metadata = reader.get_batch_with_custom_metadata(number)
            [cells] = batch.to_pylist()
            columns = [
                np.reshape(cells[name], (len(cells["ids"]), -1)).tolist() for name in ("counts", "weights", "state")
            ]
            for key, (show, _), weights, state in zip(cells["ids"], *columns, strict=True):
                assert (oracles.mix(key) >> 32) * part["ranges"] >> 32 == part["range"]
                in_files.setdefault(metadata[b"table"].decode(), {})[key] = [show, weights, state]
    assert in_files["a/../ü"] == stored(store["a/../ü"])


def test_restoring_rolls_back_and_tables_in_hand_follow(store, tmp_path):
    table, fingerprint = store["b"], store.fingerprint()
    store.save(tmp_path)
    table.push([1], np.ones((1, 3)))
    later = store.table("later", 1)
    store.restore(tmp_path)
    assert (store.fingerprint(), len(table)) == (fingerprint, 500)
    with pytest.raises(sl.InputError, match='no table "later"'):
        later.pull([1])
    store.table("later", 2)
    with pytest.raises(sl.InputError, match="has dim 2, not 1"):
        later.push([1], [[1]])


def test_declared_tables_must_fit_the_checkpoint(store, tmp_path):
    store.save(tmp_path)
    other = sl.Store()
    other.table("b", 4, sl.optim.SGD())
    with pytest.raises(sl.CheckpointError, match='table "b" has dim 3, not 4'):
        other.restore(tmp_path)


def test_each_checkpoint_names_its_parent_and_replaces_it(store, tmp_path):
    first, second = store.save(tmp_path), store.save(tmp_path, keep=1)
    assert [path.name for path in (tmp_path / "checkpoints").iterdir()] == [second]
    assert CheckpointDirectory(tmp_path).manifest("latest").parent == first


def test_a_stale_writer_cannot_publish(store, tmp_path):
    store.save(tmp_path)
    newer = restored(tmp_path)
    newer["b"].push([1], np.ones((1, 3)))
    newer.save(tmp_path)
    with pytest.raises(sl.CheckpointError, match="Another writer"):
        store.save(tmp_path)
    assert restored(tmp_path).fingerprint() == newer.fingerprint()


def test_a_reader_follows_a_writer_that_retires_its_checkpoint(store, tmp_path):
    store.save(tmp_path)
    newer = []

    def reader(manifest, path):
        if not newer:
            newer.append(store.save(tmp_path, keep=1))
        return type(manifest).read(path / "manifest.json").id

    assert CheckpointDirectory(tmp_path).read("latest", reader) == newer[0]


def flip(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


DAMAGE = {
    "flipped bit": flip,
    "cut short": lambda path: path.write_bytes(path.read_bytes()[:-20]),
    "emptied": lambda path: path.write_bytes(b""),
    "deleted": lambda path: path.unlink(),
}


@pytest.mark.parametrize("damage", DAMAGE.values(), ids=DAMAGE)
@pytest.mark.parametrize("pattern", ["*.arrow", "manifest.json", "head.json"])
def test_damage_is_reported_and_the_store_is_left_alone(store, tmp_path, pattern, damage):
    store.save(tmp_path)
    damage(path := last(tmp_path, pattern))
    table = unit_table()
    table.push([1], [[1]])
    before = table.store.fingerprint()
    with pytest.raises(sl.CheckpointError, match="damaged") as error:
        table.store.restore(tmp_path)
    assert path.name in str(error.value)
    assert table.store.fingerprint() == before


def test_a_lost_head_never_lets_a_save_sweep_the_checkpoints_away(store, tmp_path):
    store.save(tmp_path)
    (tmp_path / "head.json").unlink()
    with pytest.raises(sl.CheckpointError, match=r"head\.json is missing"):
        sl.Store().save(tmp_path)
    assert last(tmp_path, "*.arrow")


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda manifest: manifest.update(format_version=99), "format version 99.*Upgrade"),
        (lambda manifest: manifest["tables"]["b"]["settings"].update(dim=64), "doesn't fit its manifest"),
        (lambda manifest: manifest["tables"]["b"]["settings"].update(init=0.5), "bad settings"),
        (lambda manifest: manifest["tables"]["dense:w"]["settings"].update(shape="23"), "bad settings"),
        (lambda manifest: manifest["tables"]["b"].update(rows=501), "500 of the 501 rows"),
        (lambda manifest: manifest["tables"].pop("b"), "doesn't fit its manifest"),
        (lambda manifest: manifest["parts"][0].update(name="../../head.json"), "doesn't hold what it should"),
    ],
)
def test_a_manifest_is_not_trusted_just_because_its_checksum_is_right(store, tmp_path, edit, message):
    name = store.save(tmp_path)
    path, head = last(tmp_path, "manifest.json"), json.loads((tmp_path / "head.json").read_text())
    edit(manifest := json.loads(path.read_text()))
    path.write_text(json.dumps(manifest))
    head["checkpoints"][name]["checksum"] = xxhash.xxh3_128_hexdigest(path.read_bytes())
    (tmp_path / "head.json").write_text(json.dumps(head))
    with pytest.raises(sl.CheckpointError, match=message):
        restored(tmp_path)


def test_places_that_hold_no_checkpoint(tmp_path):
    (tmp_path / "file").touch()
    for path, message in [
        (tmp_path / "none", "doesn't exist"),
        (tmp_path, "holds no"),
        (tmp_path / "file", "holds no"),
    ]:
        with pytest.raises(sl.CheckpointError, match=message):
            restored(path)
    with pytest.raises(sl.CheckpointError, match="is a file"):
        sl.Store().save(tmp_path / "file")
    with pytest.raises(sl.InputError, match="isn't supported"):
        sl.Store().save("ftp://place")


@pytest.mark.parametrize("failing", range(6))
def test_a_disk_that_fills_at_any_point_of_a_save_leaves_the_last_checkpoint(store, tmp_path, monkeypatch, failing):
    store.save(tmp_path)
    saved, files = store.fingerprint(), sorted(tmp_path.rglob("*"))
    store["b"].push([1], np.ones((1, 3)))
    calls, sync = iter(range(100)), os.fsync

    def fsync(descriptor):
        if next(calls) == failing:
            raise OSError(errno.ENOSPC, "No space left on device")
        sync(descriptor)

    monkeypatch.setattr(os, "fsync", fsync)
    with pytest.raises(sl.StorageError, match="No space left"):
        store.save(tmp_path)
    assert (restored(tmp_path).fingerprint(), sorted(tmp_path.rglob("*"))) == (saved, files)
    store.save(tmp_path)
    assert restored(tmp_path).fingerprint() == store.fingerprint()

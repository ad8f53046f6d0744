"""`Table.delete`, in this process and on shards."""

import numpy as np
import pytest
from support import stored

import sparseloom as sl

GONE = np.array([0x1122334455667788, 0x99AABBCCDDEEFF01], np.uint64)
OTHERS = np.arange(1, 200, dtype=np.uint64)


def test_a_deleted_id_starts_afresh_and_the_others_keep_their_bits(either_store):
    store = sl.Store()
    table = store.table("user", dim=3, admit_after=2)
    ids = np.concatenate([OTHERS, OTHERS, GONE, GONE[:1]])
    table.push(ids, np.random.default_rng(0).normal(size=(len(ids), 3)))
    before = stored(table)

    assert table.delete([*GONE.tolist(), int(GONE[0]), 999]) == 1  # The second was only waiting.

    del before[int(GONE[0])]
    assert stored(table) == before
    assert not table.counts(GONE).show.any()
    table.push(GONE, np.ones((2, 3)))
    assert len(table) == len(OTHERS)  # Both wait from the start again.
    assert table.delete([]) == 0
    with pytest.raises(sl.InputError, match="ids must be integers"):
        table.delete(["ann"])


def test_the_next_checkpoint_has_no_trace_of_a_deleted_id(either_store, tmp_path):
    store = sl.Store()
    table = store.table("user", dim=3)
    table.assign(np.append(OTHERS, GONE), np.ones((len(OTHERS) + 2, 3)))
    run = tmp_path / "saved"

    def folder_has(key):
        return any(key.tobytes() in path.read_bytes() for path in run.rglob("*") if path.is_file())

    store.save(run, keep=1)
    assert all(map(folder_has, GONE))
    table.delete(GONE)
    store.save(run, incremental=True)

    assert not any(map(folder_has, GONE))
    again = sl.Store()
    again.restore(run)
    assert again.fingerprint() == store.fingerprint()

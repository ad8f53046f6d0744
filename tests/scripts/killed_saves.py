"""Kill a saving process at many random moments, and restore after each. Prints how many kills left a draft."""

import os
import signal
import sys
import tempfile
import time

import numpy as np

import sparseloom as sl
from sparseloom.checkpoint.directory import CheckpointDirectory
from sparseloom.store import row_io

place, kills = sys.argv[1], int(sys.argv[2])
row_io.PART_BYTES = 100_000


def advance(store):
    """A step that follows from the store alone, so the parent can tell what any checkpoint should hold."""
    step, table = int(store.dense("steps").pull().item()), store["t"]
    table.push(np.arange(500 * step, 500 * step + 700), np.ones((700, 16)))
    table.age(decay=0.9)
    table.evict(max_idle_days=4)
    store.dense("steps").assign([step + 1])


def fresh():
    store = sl.Store()
    store.table("t", 16)
    store.dense("steps", [0])
    return store


def restored():
    store = sl.Store()
    store.restore(place)
    steps = int(store.dense("steps").pull().item())
    while len(fingerprints) < steps:
        advance(expected)
        fingerprints.append(expected.fingerprint())
    assert store.fingerprint() == fingerprints[steps - 1]
    return store


expected, fingerprints, rng, drafts = fresh(), [], np.random.default_rng(0), 0
with tempfile.TemporaryDirectory() as elsewhere:  # So that the children find the kernels loaded.
    for _ in range(4 * kills):
        advance(expected)
        fingerprints.append(expected.fingerprint())
    expected.save(elsewhere)
    expected.restore(elsewhere)
# Only the children touch the folder, as the clients of file servers don't survive a fork.
for number in range(kills):
    ready, tell = os.pipe()
    if not (child := os.fork()):
        store = restored() if number else fresh()
        left = len(CheckpointDirectory(place)._on_disk()) > len(CheckpointDirectory(place).head().checkpoints)
        while True:
            advance(store)
            started = time.monotonic()
            store.save(place, incremental=True)
            os.write(tell, np.float64([time.monotonic() - started, left]).tobytes())
    os.close(tell)
    seconds, left = np.frombuffer(os.read(ready, 16))
    time.sleep(rng.uniform(0, 1.5) * seconds)
    os.kill(child, signal.SIGKILL)
    assert os.waitpid(child, 0)[1] == signal.SIGKILL
    os.close(ready)
    drafts += int(left)
restored().save(place, keep=1)
assert len(CheckpointDirectory(place)._on_disk()) == 1
print(drafts)

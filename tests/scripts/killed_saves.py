"""Kill a saving process at many random moments, and restore after each. Prints how many kills left a draft."""

import os
import signal
import sys
import time

import numpy as np

import sparseloom as sl
from sparseloom.checkpoint.folder import Folder
from sparseloom.store import transfer

place, kills = sys.argv[1], int(sys.argv[2])
transfer.PART_BYTES = 100_000


def advance(store):
    """A step that follows from the store alone, so the parent can tell what any checkpoint should hold."""
    step, table = int(store.dense("steps").pull().item()), store["t"]
    table.push(np.arange(500 * step, 500 * step + 700), np.ones((700, 16)))
    table.age(decay=0.9)
    table.evict(max_idle_days=4)
    store.dense("steps").assign([step + 1])


expected, rng, drafts = sl.Store(), np.random.default_rng(0), 0
expected.table("t", 16)
expected.dense("steps", [0])
advance(expected)
expected.save(place)
for _ in range(kills):
    found = sl.Store()
    found.restore(place)
    while expected.dense("steps").pull() < found.dense("steps").pull():
        advance(expected)
    assert found.fingerprint() == expected.fingerprint()
    ready, tell = os.pipe()
    if not (child := os.fork()):
        while True:
            advance(found)
            started = time.monotonic()
            found.save(place, incremental=True)
            os.write(tell, np.float64(time.monotonic() - started).tobytes())
    os.close(tell)
    time.sleep(rng.uniform(0, 2) * np.frombuffer(os.read(ready, 8)).item())
    os.kill(child, signal.SIGKILL)
    assert os.waitpid(child, 0)[1] == signal.SIGKILL
    os.close(ready)
    drafts += len(Folder(place)._on_disk()) > len(Folder(place).head().checkpoints)
found.restore(place)
found.save(place, keep=1)
assert len(Folder(place)._on_disk()) == 1
print(drafts)

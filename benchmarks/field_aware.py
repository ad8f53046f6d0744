"""`ffm`'s kernel beside its PyTorch module in the same trainer, and beside `fm` and `deepfm`, on Criteo's rows.

python benchmarks/field_aware.py "$SPARSELOOM_DATA" [--threads N] [--runs N]
"""

import argparse
import time
from functools import partial
from pathlib import Path

from harness import alternate, show
from workloads import BATCH

import sparseloom as sl
from sparseloom.models.ffm import FieldAwareFactorizationMachine

COLUMNS = 39
DIM = 4
MODELS = {
    "ffm": {"model": "ffm", "dim": DIM},
    "ffm as a PyTorch module": {"model": FieldAwareFactorizationMachine, "dim": 1 + COLUMNS * DIM},
    "fm": {"model": "fm"},
    "deepfm": {"model": "deepfm"},
}
EPOCHS = 4


class Stopwatch(sl.Callback):
    """Times a run's steps but for its first, which loads the kernels."""

    started = None
    examples = 0

    def on_step(self, event):
        self.ended = time.perf_counter()
        if self.started is None:
            self.started = self.ended
        else:
            self.examples += event.examples


def examples_a_second(path, **options):
    watch = Stopwatch()
    sl.train(path, batch_size=BATCH, epochs=EPOCHS, callbacks=[watch], quiet=True, publish_anyway=True, **options)
    return watch.examples / (watch.ended - watch.started)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--runs", type=int, default=5)
    given = parser.parse_args()
    measure = partial(examples_a_second, given.folder / "criteo/train.tsv", threads=given.threads)
    rates, ranges = alternate({name: partial(measure, **options) for name, options in MODELS.items()}, given.runs)
    show("Training on Criteo's rows: examples a second", rates, ranges, 0)

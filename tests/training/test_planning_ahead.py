"""Which steps are planned before they are asked for."""

import threading
from itertools import count
from types import SimpleNamespace

import numpy as np
import pytest

from sparseloom.data.loader import Batch
from sparseloom.kernels import parallel
from sparseloom.training.clock import Clock
from sparseloom.training.runner import LocalRunner
from sparseloom.training.step import StepTotals

STEPS_PER_EPOCH = 3


def examples_with(one_hot_ids, bag_ids=0):
    return SimpleNamespace(ids=np.empty((1, one_hot_ids), np.uint64), bag_ids=np.empty(bag_ids, np.uint64))


class RecordingStep:
    """Stands in for a `TrainStep`. Its plans are the steps' numbers."""

    def __init__(self, plans_ahead):
        self.plans_ahead = plans_ahead
        self.clock = Clock()
        self.planned = []
        self.planned_an_epoch = threading.Event()

    def plan(self, examples, step, nominal_batch_size):
        self.planned.append(step)
        if len(self.planned) == STEPS_PER_EPOCH:
            self.planned_an_epoch.set()
        return step

    def run(self, plan, before_push):
        before_push()
        return StepTotals(examples=plan, loss=0.0)


@pytest.mark.parametrize("plans_ahead", [True, False])
def test_planning_runs_ahead_if_it_may_but_never_into_the_next_epoch(plans_ahead):
    read = []

    def batches(first_step):
        for step in count(first_step):
            read.append(step)
            yield Batch(examples_with(100), ends_epoch=(step + 1) % STEPS_PER_EPOCH == 0)

    train_step = RecordingStep(plans_ahead)
    segment = SimpleNamespace(loader=SimpleNamespace(batches=batches), nominal_batch_size=1, item_counts=None)
    with parallel.limit(2):
        runner = LocalRunner(train_step, segment, first_step=10, segment_start_step=10)
        assert runner.take(99).examples == 10
        if plans_ahead:
            assert train_step.planned_an_epoch.wait(60)
        else:
            assert train_step.planned == [10]
        assert [runner.take(99).ends_epoch for _ in range(2)] == [False, True]
        assert read == [0, 1, 2]
        assert runner.take(99).examples == 13
        runner.close()


@pytest.mark.parametrize(
    ("one_hot_ids", "bag_ids", "steps_ahead"), [(0, 0, 4), (4096 * 39, 0, 4), (4096, 4096 * 1000, 1), (1 << 22, 0, 1)]
)
def test_fewer_steps_are_planned_ahead_when_each_has_many_ids(one_hot_ids, bag_ids, steps_ahead):
    def batches(first_step):
        while True:
            yield Batch(examples_with(one_hot_ids, bag_ids), ends_epoch=False)

    train_step = RecordingStep(plans_ahead=True)
    planned = threading.Semaphore(0)
    train_step.plan = lambda *_: planned.release()
    segment = SimpleNamespace(loader=SimpleNamespace(batches=batches), nominal_batch_size=1, item_counts=None)
    with parallel.limit(2):
        runner = LocalRunner(train_step, segment, first_step=0, segment_start_step=0)
        runner.take(99)
        assert all(planned.acquire(timeout=60) for _ in range(1 + steps_ahead))
        assert not planned.acquire(timeout=0.1)
        runner.close()

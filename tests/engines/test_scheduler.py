import random

import numpy as np
import pytest
from support import oracles

from sparseloom.engines.coordinator import Coordinator, ProcessLostError
from sparseloom.engines.layout import slices_of
from sparseloom.engines.scheduler import AsyncSchedule, Schedule
from sparseloom.runtime.tree_sum import TreeSum, subtrees


@pytest.mark.parametrize("slices", range(1, 20))
def test_workers_subtrees_are_subtrees_of_the_one_tree(slices):
    terms = np.random.default_rng(slices).lognormal(0, 5, (slices, 40)).astype(np.float32)
    for workers in range(1, 7):
        shares = [slices_of(worker, workers, slices) for worker in range(workers)]
        parts = [part for own in shares for part in subtrees(own.start, own.stop, own.stop == slices)]
        sums = {part.start: TreeSum(terms[part.start : part.stop].copy()).total() for part in parts}
        assert [leaf for part in parts for leaf in part] == list(range(slices))
        assert oracles.tree_sum(sums).tobytes() == TreeSum(terms.copy()).total().tobytes()


@pytest.mark.parametrize("staleness", [0, 2, 50])
@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize("first", [0, 10_000])
def test_async_steps_are_applied_once_and_fresh_enough_though_a_worker_is_stuck(first, seed, staleness):
    rng, schedule, applied = random.Random(seed), AsyncSchedule(first, staleness), []
    schedule.limit = first + 50
    stuck, in_hand = schedule.claim("stuck"), {worker: [] for worker in "abc"}
    for _ in range(5000):
        own = in_hand[worker := rng.choice("aaaabbc")]
        if len(own) < 2 and rng.random() < 0.6 and (claim := schedule.claim(worker)):
            own.append((claim, len(applied)))
        elif own:
            claim, pulled_at = own.pop(0)
            if schedule.commit(worker, **claim):
                assert len(applied) - pulled_at <= (staleness if first else min(staleness, 1))
                applied.append(claim["step"])
                schedule.report(claim["step"], worker, 0, [])
    assert sorted(applied) == list(range(first, first + 50))
    assert not schedule.commit("stuck", **stuck)


def test_a_step_that_never_ends_counts_as_a_loss():
    coordinator, schedule = Coordinator(["worker 0"], timeout=0.01), Schedule(0, 1)
    coordinator.hand_out({}, schedule)
    schedule.report(0, "worker 0", 0, [])
    coordinator.wait_for_step(0, 2)
    with pytest.raises(ProcessLostError, match="step 2 hasn't ended"):
        coordinator.wait_for_step(1, 2)

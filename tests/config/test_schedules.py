"""Learning rates, for each table and for the dense part."""

import numpy as np
import pytest
import torch
from support import train

import sparseloom as sl
from sparseloom.config.schedules import Schedule
from sparseloom.models.lr import Linear

LR = torch.optim.lr_scheduler


@pytest.mark.parametrize(
    ("settings", "theirs"),
    [
        ({"name": "linear", "final": 0.1}, lambda o: LR.LinearLR(o, 1, 0.1, 20)),
        ({"name": "cosine", "final": 0.2}, lambda o: LR.CosineAnnealingLR(o, 20, 0.2)),
        ({"name": "exponential", "final": 0.9**20}, lambda o: LR.ExponentialLR(o, 0.9)),
        ({"warmup": 5}, lambda o: LR.LinearLR(o, 0.2, 1, 4)),
        (
            {"name": "inverse-sqrt", "warmup": 4},
            lambda o: LR.LambdaLR(o, lambda t: min((t + 1) / 4, 2 / (t + 1) ** 0.5)),
        ),
    ],
)
def test_schedules_agree_with_pytorchs(settings, theirs):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1)
    schedule, scheduler = Schedule.of(settings, "--schedule", 20), theirs(optimizer)
    for step in range(21):
        assert schedule.factor(step) == pytest.approx(scheduler.get_last_lr()[0])
        optimizer.step(), scheduler.step()


def test_each_table_and_the_dense_part_follow_their_own():
    class Slope(Linear):
        def loss(self, outputs, labels):
            return outputs

    model = train(
        {"label": [0, 1] * 4, "a": [7] * 8, "b": [7] * 8, "c": [7] * 8},
        model=Slope,
        dim=1,
        epochs=1,
        batch_size=2,
        optimizer="sgd,lr=1",
        schedule="linear",
        dense_optimizer="sgd,lr=0.5",
        dense_schedule={"warmup": 2},
        columns={"b": {"schedule": "constant"}, "c": {"schedule": "linear,steps=2", "optimizer": {"lr": 2}}},
    )
    moved = [-model.store[name].pull(7).item() for name in "abc"]
    np.testing.assert_allclose(moved, [1 + 0.75 + 0.5 + 0.25, 4, 2 * (1 + 0.5)])
    assert -model.store.dense("bias").pull() == 0.5 * (0.5 + 1 + 1 + 1)


def test_a_schedule_with_a_floor_trains_on_at_that_rate(clicks, tmp_path):
    options = {"schedule": "cosine,final=0.1", "batch_size": 1000, "no_shuffle": True}
    train(clicks, **options, epochs=1, max_steps=2, out=tmp_path)
    longer = train(clicks, **options, epochs=2, out=tmp_path)
    assert (
        longer.fingerprint == train(clicks, **options | {"schedule": "cosine,final=0.1,steps=6"}, epochs=2).fingerprint
    )
    with pytest.raises(sl.InputError, match=r"--schedule\.name was cosine and is now linear"):
        train(clicks, **options | {"schedule": "linear,final=0.1"}, epochs=3, out=tmp_path)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"schedule": "cosin"}, 'Did you mean "cosine"'),
        ({"dense_schedule": "cosine"}, "--dense-schedule: cosine must know when to end"),
        ({"schedule": "linear,steps=5,warmup=5"}, "counting the warmup"),
        ({"columns": {"user": {"schedule": "constant,warmop=5"}}}, r'\[columns.user\] schedule.*Did you mean "warmup"'),
        ({"schedule": "linear,steps=9,final=nan"}, "finite"),
        ({"optimizer": "merge"}, "There are: adagrad, adam, ftrl, sgd."),
    ],
)
def test_mistakes(options, message, clicks):
    with pytest.raises(sl.InputError, match=message):
        train(clicks, **options)

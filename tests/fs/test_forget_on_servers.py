"""`forget` in a folder on S3 or HDFS, where files are copied and not linked."""

import pytest
from support import click_table, command, train
from support.traces import rows_by_checkpoint, traces_of, without

import sparseloom as sl


@pytest.mark.parametrize("server", ["s3", "hdfs"])
def test_a_person_is_erased_from_every_checkpoint(server, request):
    log = click_table(600)
    user = log["user"][0].as_py()
    run = f"{request.getfixturevalue(server).root}/forgetting"
    options = {"epochs": 1, "batch_size": 256, "checkpoint_steps": 2, "publish_anyway": True, "no_report": False}
    train(log, out=run, history="item:user", **options)
    before = rows_by_checkpoint(run)
    assert traces_of([user], run)

    assert sl.forget(run, "user", [user]).checkpoints == len(before) == 2

    assert not traces_of([user], run)
    assert rows_by_checkpoint(run) == without(before, {"user": {user}})
    command("inspect", run, "--verify")

"""`train --follow`: days arrive while it waits, whole or in pieces, in order or not."""

import os
import shutil
import signal
import subprocess
import time
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest
from support import COMMAND, click_table, command, train, write_csv

import sparseloom as sl
from sparseloom.checkpoint.directory import CheckpointDirectory
from sparseloom.training.daily import arrivals, following


class Over(Exception):
    """The follower has come to the end of its script."""


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def day(number):
    return f"2020-01-{number:02d}"


def write(number, *, name=None, part="part-0", done=False, seed=None):
    folder = Path("logs", name or day(number))
    folder.mkdir(parents=True, exist_ok=True)
    write_csv(click_table(200, seed=number if seed is None else seed), folder / part)
    if done:
        (folder / "_SUCCESS").touch()


def done_days(out="run"):
    folder = CheckpointDirectory(out)
    days = folder.manifest("latest").run["days"] if folder.head().latest else []
    return [each["day"] for each in days if not each["skipped"]]


def clean(last, **options):
    return train("logs/{day}", days=f"{day(1)}..{day(last)}", out="clean", **options).fingerprint


@pytest.fixture
def follow(monkeypatch):
    """Runs a follower on a clock of its own. Its script is a generator, which yields the seconds to let pass."""

    class Clock:
        now = 0.0
        monotonic = staticmethod(lambda: Clock.now)
        time = staticmethod(lambda: time.time() + Clock.now)

    def run(script, data="logs/{day}", **options):
        wake_at = Clock.now

        def sleep(seconds):
            nonlocal wake_at
            Clock.now += seconds
            if Clock.now >= wake_at:
                wait = next(script, None)
                if wait is None:
                    raise Over
                wake_at = Clock.now + wait

        monkeypatch.setattr(following, "_sleep", sleep)
        with pytest.raises(Over):
            train(data, **{"days": day(1), "follow": True, "out": "run", **options})

    monkeypatch.setattr(arrivals, "time", Clock)
    return run


def test_a_day_without_a_marker_is_trained_on_once_it_has_stopped_changing(follow):
    def script():
        write(1)
        yield 12
        assert done_days() == [day(1)]
        for part in range(4):
            write(2, part=f"part-{part}", seed=20 + part)
            yield 8
        Path(f"logs/{day(2)}/.part-4.a1b2c3").touch()  # As rsync begins a file.
        yield 8
        Path(f"logs/{day(2)}/_temporary").mkdir()
        yield 60
        assert done_days() == [day(1)]
        Path(f"logs/{day(2)}/_temporary").rmdir()
        yield 12

    follow(script(), days=f"{day(1)}..")
    assert sl.load("run").fingerprint == clean(2)


def test_a_feed_that_pauses_between_files_is_given_twice_its_pause(follow):
    def script():
        write(1)
        write(1, part="part-1", seed=10)
        for part, age in (("part-0", 9100), ("part-1", 9000)):
            os.utime(f"logs/{day(1)}/{part}", (time.time() - age,) * 2)
        yield 12
        assert done_days() == [day(1)]
        write(2)
        yield 150
        assert done_days() == [day(1)]
        yield 60
        assert done_days() == [day(1), day(2)]

    follow(script())


def test_a_marker_is_waited_for_and_not_believed_before_the_files_have_come(follow):
    def script():
        write(1, done=True)
        write(2)
        yield 100
        assert done_days() == [day(1)]
        write(2, done=True)
        yield 1
        write(2, part="part-1", seed=20)
        yield 4

    follow(script())
    assert sl.load("run").fingerprint == clean(2)


def test_the_present_hour_is_not_over_until_the_next_has_files(follow):
    now = datetime.now(UTC) + timedelta(minutes=1)
    this, later = (f"{moment:%Y-%m-%d/%H}" for moment in (now, now + timedelta(hours=1)))

    def script():
        write(1, name=this)
        yield 100
        assert done_days() == []
        write(2, name=later)
        yield 100
        assert done_days() == [this.replace("/", "T")]

    follow(script(), "logs/{day}/{hour}", days=this.replace("/", "T"))


def test_a_day_that_never_arrives_is_named_and_then_passed_over_on_request(follow, caplog):
    for number in (1, 3):
        write(number, done=True)
    follow(iter([100]))
    assert done_days() == [day(1)]
    assert caplog.text.count(f"{day(3)} has arrived, but days go in order") == 1
    assert f"--skip-days {day(2)}" in caplog.text

    follow(iter([5]), skip_missing=True)
    assert sl.load("run").fingerprint == clean(3, skip_missing=True)

    write(2, done=True)
    write(4, done=True)
    with pytest.raises(sl.InputError, match=f"--backfill {day(2)}"):
        follow(iter([5]))


def test_other_commands_can_change_the_run_while_it_waits(follow, caplog):
    def script():
        for number in (1, 2, 3):
            write(number, done=True)
        yield 5
        command("rollback", f"run@{day(2)}")
        yield 20
        assert done_days() == [day(1), day(2)]
        assert f"A rollback has undone {day(3)}" in caplog.text

        with CheckpointDirectory("run").locked():
            write(3, seed=30, done=True)
            yield 20
            assert done_days() == [day(1), day(2)]
        yield 2
        assert done_days() == [day(1), day(2), day(3)]

        write(2, seed=20, done=True)
        command("train", "--backfill", day(2), "--max-steps", sl.load(f"run@{day(2)}").step, "--out=run")
        write(4, done=True)
        yield 5

    follow(script())
    assert sl.load("run").fingerprint == clean(4)


def test_it_waits_for_a_days_own_validation_data(follow):
    def script():
        write(1, done=True)
        yield 30
        assert done_days() == []
        write(9, name=f"valid-{day(1)}")
        yield 12
        assert done_days() == [day(1)]

    follow(script(), valid="logs/valid-{day}")


def test_it_outlasts_an_outage_while_it_waits(follow, monkeypatch, caplog):
    def fail(self):
        raise sl.StorageError("No answer.")

    def script():
        with monkeypatch.context() as patch:
            patch.setattr(arrivals.Arrivals, "look", fail)
            yield 5
        write(1, done=True)
        yield 5

    follow(script())
    assert done_days() == [day(1)]
    assert caplog.text.count("will keep trying. No answer.") == 1


def test_max_steps_ends_it_and_mistakes_are_refused_before_any_wait():
    write(1, done=True)
    assert train("logs/{day}", days=day(1), follow=True, max_steps=2, out="run").step == 2
    assert "--follow goes with --days" in command("train", "logs", "--follow", "--out=other", code=2)
    assert "Say which days" in command("train", "logs/{day}", "--follow", "--out=other", code=2)
    assert "can't go with --follow" in command("train", "--follow", "--backfill", day(1), "--out=run", code=2)
    assert "goes with --follow" in command("train", "--settle-secs=1", "--out=run", code=2)
    assert not Path("other").exists()


def test_sigterm_ends_it_with_status_0_while_it_trains_and_while_it_waits():
    def stopped_after(line, *flags):
        arguments = ["train", "logs/{day}", "--days", day(1), "--follow", "--model=fm", "--no-report", "--out=run"]
        with subprocess.Popen([*COMMAND, *arguments, *flags], stderr=subprocess.PIPE, text=True) as process:
            try:
                assert any(line in printed for printed in process.stderr)
                process.send_signal(signal.SIGTERM)
                rest = process.stderr.read()
                assert process.wait(60) == 0, rest
            finally:
                process.kill()
        return rest

    write(1, done=True)
    shutil.copytree(f"logs/{day(1)}", f"logs/{day(2)}")
    assert "Stopped and saved" in stopped_after("step 10 ", "--batch-size=2", "--checkpoint-steps=1")
    stopped_after(f"Waiting for {day(3)}", "--checkpoint-steps=1000")
    assert sl.load("run").fingerprint == clean(2, batch_size=2)

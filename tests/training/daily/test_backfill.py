"""`train --backfill`, and validation data of each day's own."""

import signal
import subprocess
from pathlib import Path

import pytest
from support import COMMAND, click_table, command, train, write_csv
from support.served import NEVER, serving

import sparseloom as sl
from sparseloom.checkpoint.directory import CheckpointDirectory


@pytest.fixture(autouse=True)
def five_days(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for number in range(1, 6):
        write(number)


def day(number):
    return f"2026-01-{number:02d}"


def write(number, seed=None, folder="logs"):
    Path(folder).mkdir(exist_ok=True)
    write_csv(click_table(200, seed=number if seed is None else seed), f"{folder}/{day(number)}.csv")


def days(first, last, out="run", **options):
    return train("logs/{day}.csv", days=f"{day(first)}..{day(last)}", out=out, **options)


def backfill(number, **options):
    return sl.train(out="run", backfill=day(number), quiet=True, **options)


def head():
    return CheckpointDirectory("run").head()


class Steps(sl.Callback):
    def __init__(self):
        self.seen = []

    def on_step(self, event):
        self.seen.append(event.step)


@pytest.mark.parametrize(("changed", "keep"), [(2, 8), (1, 8), (3, 2)], ids=["kept", "first", "not kept"])
def test_a_server_answers_from_the_old_model_until_the_replay_has_caught_up(changed, keep):
    old = days(1, 4, keep=keep, checkpoint_steps=2).fingerprint
    write(changed, seed=99)
    served = []
    with serving("run", poll_secs=NEVER) as client:

        class Watcher(sl.Callback):
            def on_checkpoint(self, event):
                client.reloader.refresh()
                assert client.reloader.reload_error is None
                served.append(client.reloader.current.manifest.fingerprint)

        backfill(changed, callbacks=[Watcher()])
    assert len(served) > 5
    assert served == [old] * (len(served) - 1) + [days(1, 4, "clean").fingerprint]
    assert days(5, 5).fingerprint == days(5, 5, "clean").fingerprint


def test_a_killed_backfill_leaves_the_published_model_and_the_next_nightly_command_finishes_it():
    old = days(1, 4, batch_size=2).fingerprint
    write(2, seed=99)
    arguments = ["train", "--backfill", day(2), "--checkpoint-steps=2", "--out=run"]
    with subprocess.Popen([*COMMAND, *arguments], stderr=subprocess.PIPE, text=True) as process:
        assert any(f"{day(3)}  before training" in line for line in process.stderr)
        process.kill()
    assert process.returncode == -signal.SIGKILL
    assert sl.load("run").fingerprint == old
    assert days(5, 5, checkpoint_steps=1000).fingerprint == days(1, 5, "clean", batch_size=2).fingerprint


def test_the_same_command_resumes_unless_a_replayed_day_has_changed_again():
    last_step = days(1, 4).step
    steps_a_day = last_step // 4
    for changes_again in (False, True):
        write(2, seed=98)
        backfill(2, max_steps=last_step - 1)
        if changes_again:
            write(2, seed=99)
        steps = Steps()
        replayed = backfill(2, callbacks=[steps])
        assert steps.seen[0] == (steps_a_day + 1 if changes_again else last_step)
        assert replayed.fingerprint == days(1, 4, f"clean-{changes_again}").fingerprint


def test_each_day_is_replayed_under_the_flags_that_it_had():
    def history(out):
        days(1, 2, out, max_idle_days=0.5, evict_both=True, min_show=3)
        days(3, 4, out, skip_days=day(3), lr=0.01)
        return days(5, 5, out, skip_days=day(9), batch_size=64, unset="min-show,max-idle-days,evict-both")

    history("run")
    write(2, seed=99)
    assert backfill(2).fingerprint == history("clean").fingerprint
    jobs = [CheckpointDirectory(out).manifest("latest").run["job"] for out in ("run", "clean")]
    assert [name for name in jobs[0] if jobs[0][name] != jobs[1][name]] == ["skip_days"]
    assert jobs[0]["skip_days"] == [day(3), day(9)]


def test_a_day_stays_accepted_while_its_files_stay_the_same():
    write_csv(click_table(5, seed=2), f"logs/{day(2)}.csv")
    days(1, 3, accept_days=day(2))
    published = backfill(2, lr=0.01).fingerprint
    days(1, 1, "clean")
    assert published == days(2, 3, "clean", accept_days=day(2), lr=0.01).fingerprint

    write_csv(click_table(5, seed=22), f"logs/{day(2)}.csv")
    with pytest.raises(sl.InputError, match=f"{day(2)} looks broken"):
        backfill(2)
    assert sl.load("run").fingerprint == published


@pytest.mark.parametrize("options", [{}, {"skip_days": day(4)}], ids=["to its last day", "to a skipped one"])
def test_a_relative_requirement_goes_by_the_model_that_is_still_served(options):
    valid = write_csv(click_table(2000, seed=50), "valid.csv")
    served = days(1, 4, valid=valid, require="logloss<=served+1%").fingerprint
    days(1, 4, "slow", valid=valid, require="logloss<=served+1%", lr=0.002)  # Each of its days passes.
    with pytest.raises(sl.RejectedModelError, match="and the served model's"):
        backfill(1, lr=0.002, **options)
    assert sl.load("run").fingerprint == served


def test_it_can_skip_a_day_change_a_rate_and_go_on_to_new_days():
    days(1, 4)
    replayed = backfill(2, skip_days=day(3), lr=0.01, days=day(5))
    days(1, 1, "clean")
    assert replayed.fingerprint == days(2, 5, "clean", skip_days=day(3), lr=0.01).fingerprint


def test_it_can_begin_before_the_first_day_or_at_a_half_done_one():
    whole = days(1, 3, "clean")
    days(2, 3)
    assert backfill(1).fingerprint == whole.fingerprint

    days(4, 4, lr=0.01, max_steps=whole.step + 1)
    write(4, seed=99)
    assert backfill(4).fingerprint == days(4, 4, "clean", lr=0.01).fingerprint


def test_hours_are_replayed_from_the_nearest_checkpoint_that_is_kept():
    def hours(out):
        return train("{day}T{hour}.csv", days=f"{day(1)}T22..{day(2)}T03", keep=2, out=out)

    for seed, hour in enumerate([f"{day(1)}T22", f"{day(1)}T23", *(f"{day(2)}T0{n}" for n in range(4))]):
        write_csv(click_table(200, seed=seed), f"{hour}.csv")
    hours("run")
    write_csv(click_table(200, seed=99), f"{day(2)}T01.csv")
    steps = Steps()
    assert sl.train(out="run", backfill=f"{day(2)}T01", callbacks=[steps]).fingerprint == hours("clean").fingerprint
    assert steps.seen[0] == sl.load(f"run@{day(1)}").step + 1


def test_a_rollback_gives_it_up_with_every_old_checkpoint():
    old = days(1, 4, keep=3)
    kept = list(head().lineage(head().best))
    write(1, seed=99)
    backfill(1, max_steps=old.step - 1)
    command("rollback", "run@best")
    assert (head().backfill, list(head().lineage(head().latest))) == (None, kept)
    write(1)
    assert days(5, 5).fingerprint == days(1, 5, "clean").fingerprint


def test_a_refused_backfill_changes_nothing():
    with pytest.raises(sl.InputError, match="holds no run"):
        backfill(1)
    days(1, 4, skip_missing=True)
    before = head()
    for number, options, message in [
        (5, {}, "needs no --backfill"),
        (2, {"dim": 3}, "other settings"),
        (2, {"skip_days": day(1)}, f"--backfill {day(1)}"),
    ]:
        with pytest.raises(sl.InputError, match=message):
            backfill(number, **options)
    Path(f"logs/{day(3)}.csv").unlink()
    with pytest.raises(sl.InputError, match=f"needs {day(3)}, whose files are gone"):
        backfill(2)
    assert head() == before


def test_each_day_is_validated_on_its_own_data():
    for number in (1, 2, 4):
        write(number, seed=50 + number, folder="valid")
    days(1, 2, valid="valid/{day:%Y-%m-%d}.csv")
    with pytest.raises(sl.InputError, match=f"{day(3)} has no validation data"):
        days(3, 3)
    days(3, 3, skip_days=day(3))
    days(4, 4)

    def check():
        validations = CheckpointDirectory("run").manifest("latest").run["position"]["validations"]
        assert [each["day"] for each in validations] == [day(1), day(2), day(4)]
        for each in validations:
            scores = sl.load(f"run@{each['day']}").evaluate(f"valid/{each['day']}.csv")
            assert each["scores"]["logloss"] == scores["logloss"]

    check()
    write(2, seed=99)
    backfill(2)
    check()


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        ("logs/{day}.csv", {"days": day(1), "valid": "logs/{day}.*"}, "in both the data and --valid"),
        ("logs/{day}.csv", {"days": day(1), "valid": "valid/{day}/{hour}"}, "--valid names hours"),
        ("logs", {"valid": "valid/{day}"}, "goes with --days"),
    ],
)
def test_validation_paths_that_cannot_be_meant_are_refused(data, options, message):
    with pytest.raises(sl.InputError, match=message):
        train(data, out="run", **options)
    assert not Path("run").exists()

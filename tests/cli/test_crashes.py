"""Real processes, really killed."""

import resource
import signal
import subprocess
import time

import numpy as np
import pytest
from support import COMMAND, SLICED, assert_same_bits, cli, flags, summary, train

import sparseloom as sl
from sparseloom.checkpoint.directory import CheckpointDirectory

OPTIONS = {"model": "fm", "dim": 32, **SLICED}


def start(data, out, **options):
    arguments = [*COMMAND, "train", data, "--out", out, *flags(OPTIONS | options)]
    return subprocess.Popen(arguments, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def read_until(process, text):
    assert any(text in line for line in process.stderr), f"It ended without printing {text!r}."


@pytest.mark.parametrize(
    "options", [{"model": "deepfm", "hidden": "16", "epochs": 12}, {"patience": 60}], ids=["epochs", "early stopping"]
)
def test_a_run_killed_again_and_again_ends_with_the_same_bits(options, clicks_csv, tmp_path):
    expected = train(clicks_csv, out=tmp_path / "whole", **OPTIONS | options)
    rng, steps = np.random.default_rng(0), set()
    for threads in (1, 2, 3, 2):
        before = CheckpointDirectory(tmp_path / "run").head().latest
        with start(clicks_csv, tmp_path / "run", checkpoint_steps=1, threads=threads, **options) as process:
            read_until(process, "batches of")
            while (
                threads > 1 and CheckpointDirectory(tmp_path / "run").head().latest == before and process.poll() is None
            ):
                time.sleep(0.005)
            time.sleep(rng.uniform(0, 0.08))
            process.kill()
        if CheckpointDirectory(tmp_path / "run").head().latest:
            sl.load(tmp_path / "run")
            steps.add(CheckpointDirectory(tmp_path / "run").manifest("latest").step)
    assert len(steps) > 1
    train(clicks_csv, out=tmp_path / "run", **OPTIONS | options)
    assert summary(tmp_path / "run")["fingerprint"] == expected.fingerprint
    assert_same_bits(sl.load(tmp_path / "run").predict(clicks_csv), expected.predict(clicks_csv))
    ends = [CheckpointDirectory(tmp_path / name).manifest("latest") for name in ("run", "whole")]
    assert (ends[0].step, ends[0].fingerprint) == (ends[1].step, ends[1].fingerprint)
    assert len(list((tmp_path / "run" / "checkpoints").iterdir())) <= 3


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_and_stops(number, clicks_csv, tmp_path):
    with start(clicks_csv, tmp_path, epochs=10**6) as process:
        read_until(process, "rows/s")
        process.send_signal(number)
        rest = process.stderr.read()
    step = summary(tmp_path)["step"]
    assert process.returncode == 128 + number
    assert f"saved at step {step:,}" in rest
    assert "Traceback" not in rest
    options = {**OPTIONS, "epochs": 10**6, "max_steps": step + 5}
    assert train(clicks_csv, out=tmp_path, **options).fingerprint == train(clicks_csv, **options).fingerprint


def test_a_second_run_on_the_same_folder_is_refused_while_readers_are_not(clicks_csv, tmp_path):
    with start(clicks_csv, tmp_path, epochs=10**6, checkpoint_secs=0.01, threads=1) as process:
        try:
            read_until(process, "rows/s")
            second = cli("train", clicks_csv, "--out", tmp_path, *flags(OPTIONS), "--epochs", 10**6)
            assert (second.returncode, second.stderr.count("\n")) == (2, 1)
            assert "in use by another run" in second.stderr
            assert all(sl.load(tmp_path).step > 0 for _ in range(10))
            assert process.poll() is None
        finally:
            process.kill()


@pytest.mark.parametrize(("form", "message"), [("parquet", "a checkpoint"), ("csv", "a temporary copy of the data")])
def test_a_write_that_the_system_refuses_leaves_the_last_checkpoint(form, message, clicks, clicks_csv, tmp_path):
    data, out = clicks_csv, tmp_path / "run"
    if form == "parquet":
        clicks.to_pandas().to_parquet(data := tmp_path / "a.parquet")
    saved = train(data, out=out, epochs=1, **OPTIONS).fingerprint

    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))

    result = cli("train", data, "--out", out, *flags(OPTIONS), "--epochs", 2, "--quiet", preexec_fn=limit)
    assert (result.returncode, result.stderr.count("\n")) == (2, 1)
    assert f"Can't write {message} to {out}: File too large" in result.stderr
    assert sl.load(out).store.fingerprint() == saved
    assert len(list((out / "checkpoints").iterdir())) == 1

"""How long the command takes to answer, and a second run to take its first step."""

import shutil
import subprocess
import sys
import time
from functools import partial

import logs
from harness import COMMAND, Figure, alternate, run, seconds, show

ROWS = 20_000
MODELS = ("dcnv2", "deepfm", "lr")
"""The first runs on PyTorch."""


def until_imported():
    """Without the time that the process takes to end."""
    start = time.time()
    return float(run(sys.executable, "-c", "import time, torch; print(time.time())").stdout) - start


def until_stepped(folder, model):
    """Until the command reports progress, which it first does after its tenth step."""
    shutil.rmtree(folder / "run", ignore_errors=True)
    command = [*COMMAND, "train", folder / "few.tsv", "--model", model, "--max-steps", "10", "--out", folder / "run"]
    start = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as process:
        times = [time.perf_counter() - start for line in process.stderr if line.startswith("epoch")]
    if process.returncode:
        sys.exit(f"Training {model} failed.")
    return times[0]


def compare(folder, runs):
    logs.write_text(folder / "few", ROWS, 0)
    measures = {
        "sparseloom --help": partial(seconds, run, *COMMAND, "--help"),
        "import torch": until_imported,
        **{f"{model}, to its tenth step": partial(until_stepped, folder, model) for model in MODELS},
    }
    alternate(measures, 1)  # Compiles the kernels, if nothing has yet.
    times, ranges = alternate(measures, runs)
    show("Starting: seconds", times, ranges, 2)
    yield Figure("sparseloom --help", times["sparseloom --help"], 0.3, " s", True)
    extra = max(times[f"{model}, to its tenth step"] for model in MODELS) - times["import torch"]
    yield Figure("A second run's start, beyond importing PyTorch", extra, 2, " s", True)

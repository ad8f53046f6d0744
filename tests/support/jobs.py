"""The job that every layout and engine must give the same bits for."""

import os
import threading
from contextlib import contextmanager
from pathlib import Path

import psutil
import pyarrow as pa

from sparseloom.checkpoint.directory import CheckpointDirectory
from sparseloom.data.source import Source
from support import click_table, write_csv
from support.services import wait_until

JOB = {"model": "deepfm", "batch_size": 2300, "epochs": 6}
"""Five slices a batch, the last one short; and each epoch ends in a short batch."""


def job_data(folder):
    """Criteo if it is at hand, else as many generated rows."""
    if real := os.environ.get("SPARSELOOM_DATA"):
        return Path(real).resolve() / "criteo/train.tsv"
    return write_csv(click_table(18_147), folder / "clicks.csv")


def nodes(parent=None):
    """The subprocesses of a job that descend from a process, by name."""
    found = {}
    for child in psutil.Process(parent).children(recursive=True):
        try:
            if "sparseloom.engines.process" in (command := child.cmdline()):
                found[" ".join(command[-2:])] = child
        except psutil.NoSuchProcess:
            pass
    return found


@contextmanager
def after_a_checkpoint(out, action):
    """Do something to a job, once, as soon as it has saved."""
    thread = threading.Thread(
        target=lambda: (wait_until(lambda: CheckpointDirectory(out).head().latest, 600), action()), daemon=True
    )
    thread.start()
    yield
    thread.join()


def as_table(data):
    """The rows with every cell as text, which means the same as the file."""
    source = Source(data)
    return pa.Table.from_batches([chunk.batch for chunk in source.chunks(source.columns)])

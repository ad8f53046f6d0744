"""Compile the kernels that most tests use, which each of pytest's processes would otherwise do at the same time."""

import tempfile
from pathlib import Path

import numpy as np
from support import SLICED, click_table, train, write_csv

import sparseloom as sl

with tempfile.TemporaryDirectory() as folder:
    data = write_csv(click_table(2000), Path(folder, "clicks.csv"))
    for model in ("lr", "deepfm", "dlrm"):
        train(data, model=model, max_steps=2, **SLICED).predict(data)
table = sl.Store().table("t", 16)
table.push([1], np.ones((1, 16)))
table.pull([1])

"""Thirty generated days with new ids every day, with and without eviction: rows, resident memory and AUC."""

import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq

DAYS, ROWS, NEW_USERS, NEW_ADS = 30, 200_000, 100_000, 2_000
POLICIES = {"none": [], "idle over 7 days": ["--max-idle-days=7"], "show below 0.5": ["--decay=0.9", "--min-show=0.5"]}


def generate(folder):
    """Users and ads arrive every day. An id's share of the traffic falls with its age, but never to nothing."""
    rng = np.random.default_rng(0)
    effects = {"user": rng.normal(0, 0.8, (DAYS + 1) * NEW_USERS), "ad": rng.normal(0, 0.8, (DAYS + 1) * NEW_ADS)}
    for day in range(1, DAYS + 1):
        ages, ids = np.arange(day), {}
        for name, new, skew in (("user", NEW_USERS, 3), ("ad", NEW_ADS, 2)):
            cohorts = day - rng.choice(ages, ROWS, p=(ages + 1.0) ** -1.5 / ((ages + 1.0) ** -1.5).sum())
            ids[name] = cohorts * new + (new * rng.random(ROWS) ** skew).astype(np.int64)
        logits = -1.5 + sum(effects[name][each] for name, each in ids.items())
        clicks = rng.random(ROWS) < 1 / (1 + np.exp(-logits))
        pq.write_table(pa.table({"click": clicks, **ids}), folder / f"2026-01-{day:02d}.parquet")


def run(folder, name, flags):
    command, out = [sys.executable, "-m", "sparseloom"], folder / name
    train = ["train", f"{folder}/{{day}}.parquet", f"--days=2026-01-01..2026-01-{DAYS}", "--model=fm", "--out", out]
    with subprocess.Popen(
        [*command, *train, *flags], stderr=subprocess.PIPE, stdout=subprocess.DEVNULL, text=True
    ) as job:
        watched = psutil.Process(job.pid)
        memory = [watched.memory_info().rss for line in job.stderr if re.search("trained on", line)]
    assert job.returncode == 0
    days = json.loads(subprocess.run([*command, "inspect", out, "--json"], capture_output=True, check=True).stdout)[
        "days"
    ]
    cells = [f"{days[n]['table_rows']:>11,}{memory[n] / 1e6:6.0f}" for n in (9, 19, 29)]
    print(f"{name:18}{''.join(cells)}{np.mean([day['scores']['auc'] for day in days[-7:]]):10.4f}", flush=True)


if __name__ == "__main__":
    print("eviction          " + "".join(f"day {n} rows    MB" for n in (10, 20, 30)) + "  AUC, last 7 days")
    with tempfile.TemporaryDirectory() as scratch:
        generate(Path(scratch))
        for policy, options in POLICIES.items():
            run(Path(scratch), policy, options)

"""Test scores on public data beside CatBoost's and LightGBM's, with the time that each took.

Sparseloom gets the files as they were published, and no hint but the flags below. The peers get a clean CSV, with the
ids and the numbers told apart for them. A time runs from the start of the process to the test score. The folder's
layout is in CONTRIBUTING.md.

python benchmarks/quality.py "$SPARSELOOM_DATA" [adult|movielens|flights|criteo]... [--sides SIDE...] [--seeds N]
"""

import argparse
import json
import statistics
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet
from harness import COMMAND, baseline_environment, run

ADULT_COLUMNS = (
    "age,workclass,fnlwgt,education,education_num,marital_status,occupation,relationship,race,sex,capital_gain,"
    "capital_loss,hours_per_week,native_country,income"
)
CRITEO_COUNTS = [f"I{number}" for number in range(1, 14)]
CRITEO_TOKENS = [f"C{number}" for number in range(1, 27)]
PEERS = ("catboost", "lightgbm")
SIDES = ("sparseloom", "release", *PEERS)


def read_adult(path):
    lines = [line.replace(", ", ",").rstrip(".") for line in path.read_text().splitlines() if ", " in line]
    table = pa.csv.read_csv(pa.BufferReader("\n".join([ADULT_COLUMNS, *lines]).encode()))
    return table.drop_columns("income").append_column("label", pc.equal(table["income"], ">50K").cast(pa.int8()))


def read_movielens(path):
    return pa.csv.read_csv(path).drop_columns("timestamp").rename_columns({"rating": "label"})


def read_criteo(path):
    return pa.csv.read_csv(
        path,
        read_options=pa.csv.ReadOptions(column_names=["label", *CRITEO_COUNTS, *CRITEO_TOKENS]),
        parse_options=pa.csv.ParseOptions(delimiter="\t"),
        convert_options=pa.csv.ConvertOptions(column_types=dict.fromkeys(CRITEO_TOKENS, pa.string())),
    )


class Part(NamedTuple):
    train: str
    test: str
    command: list[str]
    """Sparseloom's command and flags."""
    metric: str
    target: float | None
    """None stands for the release's score."""
    read: object
    """From a file to the peers' table, whose label is called `label`."""
    numeric: list[str]
    """The columns that the peers are to read as numbers."""


PARTS = {
    "adult": Part(
        train="adult/adult.data",
        test="adult/adult.test",
        command=["train", "--columns", ADULT_COLUMNS, "--label", "income", "--positive", ">50K"],
        metric="auc",
        target=0.923,
        read=read_adult,
        numeric=["age", "fnlwgt", "education_num", "capital_gain", "capital_loss", "hours_per_week"],
    ),
    "movielens": Part(
        train="movielens/ratings-train.csv",
        test="movielens/ratings-test.csv",
        command=["train", "--ignore", "timestamp", "--refit"],
        metric="rmse",
        target=0.840,
        read=read_movielens,
        numeric=[],
    ),
    "flights": Part(
        train="flights/train.parquet",
        test="flights/test.parquet",
        command=["tune"],
        metric="auc",
        target=0.816,
        read=pa.parquet.read_table,
        numeric=["sched_dep_time", "sched_arr_time", "distance"],
    ),
    "criteo": Part(
        train="criteo/train.tsv",
        test="criteo/test.tsv",
        command=["train"],
        metric="auc",
        target=None,
        read=read_criteo,
        numeric=CRITEO_COUNTS,
    ),
}


def score_sparseloom(part, data, seed, environment=None):
    verb, *flags = part.command
    with tempfile.TemporaryDirectory() as out:
        run(*COMMAND, verb, data / part.train, *flags, "--seed", seed, "--out", out, environment=environment)
        scores = run(*COMMAND, "eval", out, data / part.test, "--json", environment=environment).stdout
    return json.loads(scores)[part.metric]


def score_peer(peer, python, part, folder, seed):
    options = ["--metric", part.metric, "--seed", seed, "--numeric", *part.numeric]
    if "--refit" in part.command:
        options.append("--refit")
    return float(run(python, Path(__file__).with_name("quality_peers.py"), peer, folder, *options).stdout.split()[-1])


def compare(name, given, folder):
    """Print each side's mean score and time, and then whether the target is met."""
    part = PARTS[name]
    pa.csv.write_csv(part.read(given.data / part.train), folder / "train.csv")
    pa.csv.write_csv(part.read(given.data / part.test), folder / "test.csv")
    sides = {"sparseloom": partial(score_sparseloom, part, given.data)}
    if part.target is None and "release" in given.sides:
        sides["release"] = partial(score_sparseloom, part, given.data, environment=baseline_environment())
    sides |= {peer: partial(score_peer, peer, given.peers, part, folder) for peer in PEERS}

    print(f"\n{name}, test {part.metric.upper()}")
    means = {}
    for side in (side for side in sides if side in given.sides):
        start = time.perf_counter()
        scores = [sides[side](seed) for seed in range(given.seeds)]
        seconds = (time.perf_counter() - start) / given.seeds
        means[side] = statistics.mean(scores)
        spread = f"   ({min(scores):.4f} to {max(scores):.4f})" if given.seeds > 1 else ""
        print(f"  {side:12}{means[side]:8.4f}{seconds:8.1f} s{spread}", flush=True)

    target = part.target or means.get("release")
    if target is not None and "sparseloom" in means:
        is_met = means["sparseloom"] <= target if part.metric == "rmse" else means["sparseloom"] >= target
        print(f"  {'target':12}{target:8.4f}   {'met' if is_met else 'missed'}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="The folder of public data.")
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"Of {', '.join(PARTS)}. Default: all.")
    parser.add_argument("--sides", nargs="+", choices=SIDES, default=SIDES)
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--peers", default=".venv-peers/bin/python", help="A Python that has the peers.")
    given = parser.parse_args()
    for unknown in set(given.parts) - set(PARTS):
        parser.error(f"There is no part {unknown}.")
    for name in given.parts or PARTS:
        with tempfile.TemporaryDirectory() as folder:
            compare(name, given, Path(folder))

"""Whatever writes a table writes the format that the file's name says, whole, and never over its input."""

import csv
import json

import numpy as np
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest
from support import assert_same_bits, command, train

import sparseloom as sl

KEYS = ['say "a,b"', "tab\tand\nline \\ \x01 é", "plain", None]
ROWS = pa.table({"label": [0, 1, 0, 1], "user": [1, 2, 3, 4], "key": KEYS, "tags": [["a"], [], None, ["b", '"']]})


def read_delimited(delimiter):
    def read(path):
        with path.open(newline="") as file:
            return [{k: v or None for k, v in row.items()} for row in csv.DictReader(file, delimiter=delimiter)]

    return read


READERS = {
    "csv": read_delimited(","),
    "TSV": read_delimited("\t"),
    "jsonl": lambda path: list(map(json.loads, path.read_text().split("\n")[:-1])),
    "parquet": lambda path: pq.read_table(path).to_pylist(),
    "arrow": lambda path: pa.feather.read_table(path).to_pylist(),
}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("output")
    pq.write_table(ROWS, folder / "rows.parquet")
    return folder / "run", folder / "rows.parquet", train(ROWS, features="user", epochs=2, dim=3, out=folder / "run")


@pytest.mark.parametrize("suffix", READERS)
def test_predictions_and_tables_are_written_in_the_format_of_the_name(suffix, saved, tmp_path):
    run, data, model = saved
    out = tmp_path / f"out.{suffix}"
    command("predict", run, data, "--keep", "key", "--out", out)
    rows = READERS[suffix](out)
    assert [row["key"] for row in rows] == KEYS
    assert_same_bits(np.float32([float(row["prediction"]) for row in rows]), model.predict(ROWS))

    command("table", "export", run, "--table", "user", "--out", out)
    rows = READERS[suffix](out)
    vectors = [row["embedding"].split(",") if suffix in ("csv", "TSV") else row["embedding"] for row in rows]
    expected = model.store["user"].pull([int(row["id"]) for row in rows], train=False)
    assert_same_bits(np.float32([list(map(float, each)) for each in vectors]), expected)


def test_json_lines_keep_lists_structs_and_large_integers(saved, tmp_path):
    more = {
        "large": pa.array([2**64 - 1, 0, None, 5], pa.uint64()),
        "pairs": [[{"id": "a", "weight": 0.5}], [None], [], None],
        "price": [1.5, None, 1e300, -2.0],
        "new": [True, False, None, True],
    }
    table = pa.table(ROWS.to_pydict() | more)
    pq.write_table(table.append_column("nan", [[np.nan] * 4]), tmp_path / "rows.parquet")
    keep = ["tags", *more]
    command(
        "predict",
        saved[0],
        tmp_path / "rows.parquet",
        "--keep",
        ",".join([*keep, "nan"]),
        "--out",
        tmp_path / "p.jsonl",
    )
    rows = READERS["jsonl"](tmp_path / "p.jsonl")
    assert [{name: row[name] for name in keep} for row in rows] == table.select(keep).to_pylist()
    assert [row["nan"] for row in rows] == [None] * 4


@pytest.mark.parametrize("name", ["p.xlsx", "p.json", "p.csv.gz"])
def test_an_unknown_format_is_refused_before_the_model_is_opened(name, tmp_path):
    for arguments in (["predict", "no-run", "no-data"], ["table", "export", "no-run", "--table", "user"]):
        assert ".parquet" in command(*arguments, "--out", tmp_path / name, code=2)
    assert not list(tmp_path.iterdir())


def test_a_format_that_contradicts_the_name_is_refused(saved, tmp_path):
    export = ("table", "export", saved[0], "--table", "user", "--format", "tsv", "--out")
    assert "is named as parquet" in command(*export, tmp_path / "t.parquet", code=2)
    command(*export, tmp_path / "users-1.5")
    assert [path.name for path in (tmp_path / "users-1.5").iterdir()] == ["part-00000.tsv"]


def test_an_output_never_replaces_the_data_or_the_model(saved, tmp_path):
    run, data, model = saved
    (tmp_path / "link.parquet").symlink_to(data)
    assert "is the input" in command("predict", run, data, "--out", tmp_path / "link.parquet", code=2)
    part = next(run.glob("checkpoints/*/*.arrow"))
    for arguments in (["predict", run, data], ["table", "export", run, "--table", "user"]):
        assert "among the checkpoints" in command(*arguments, "--out", part, code=2)
    assert_same_bits(sl.load(run).predict(data), model.predict(ROWS))


def test_a_failure_leaves_the_earlier_output(saved, tmp_path):
    run, data, _ = saved
    (tmp_path / "p.tsv").write_text("yesterday's")
    assert "can't hold" in command("predict", run, data, "--keep", "tags", "--out", tmp_path / "p.tsv", code=2)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["yesterday's"]


@pytest.mark.parametrize("target", ["logs/2026/01/01/a.csv", "valid.csv", "users.csv"])
def test_an_output_never_replaces_the_data_that_the_run_was_trained_with(target, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "logs/2026/01/01").mkdir(parents=True)
    for name in ("logs/2026/01/01/a.csv", "valid.csv", "new.csv", "old.csv"):
        (tmp_path / name).write_text("label,user\n" + "1,7\n0,8\n" * 20)
    (tmp_path / "users.csv").write_text("user,city\n7,Oslo\n8,Rome\n")
    options = {"days": "2026-01-01", "valid": "valid.csv", "join": "users.csv:user"}
    sl.train("logs/{day:%Y/%m/%d}/*.csv", out="run", model="lr", quiet=True, **options)
    for arguments in (["predict", "run", "new.csv"], ["table", "export", "run", "--table", "user"]):
        assert "the run was trained with" in command(*arguments, "--out", target, code=2)
        command(*arguments, "--out", "old.csv")


def test_a_resume_says_that_its_file_has_changed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.csv").write_text("label,user\n" + "1,7\n0,8\n" * 20)
    command("train", "a.csv", "--out", "run", "--model", "lr", "--epochs", 1)
    (tmp_path / "a.csv").write_text("label,user\n" + "1,7\n0,9\n" * 20)
    assert "a.csv has changed" in command("train", "--out", "run", "--epochs", 2, code=2)

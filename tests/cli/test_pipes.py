"""Standard input and named pipes give what the same bytes give in a file."""

import gzip
import json
import os
import subprocess
import threading
from contextlib import contextmanager, suppress

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import COMMAND, cli, click_table, command, succeed, summary, write_csv

from sparseloom.data.formats.chunks import Chunk, in_multiples

FLAGS = ["--model", "fm", "--epochs", 1, "--no-report"]


@pytest.fixture(scope="module")
def long_csv(tmp_path_factory):
    """Several times what is read to tell the format."""
    path = write_csv(click_table(40_000), tmp_path_factory.mktemp("pipes") / "long.csv")
    assert path.stat().st_size > 900_000
    return path


@pytest.fixture(scope="module")
def run(long_csv):
    command("train", long_csv, *FLAGS, "--out", long_csv.with_name("run"))
    return long_csv.with_name("run")


@pytest.fixture
def piped(tmp_path):
    """`with piped(content) as path` gives a named pipe that another thread writes to."""

    @contextmanager
    def pipe_of(content, name="pipe"):
        path = tmp_path / name
        os.mkfifo(path)

        def write():
            with suppress(BrokenPipeError):
                path.write_bytes(content)

        threading.Thread(target=write, daemon=True).start()
        yield path
        path.unlink()

    return pipe_of


def saved_as(form, path, folder):
    if form == "csv":
        return path.read_bytes()
    if form == "gzip":
        return gzip.compress(path.read_bytes(), 1)
    if form == "utf-16":
        return path.read_text().replace("\n", "\r\n").encode("utf-16")
    table = click_table(40_000)
    if form == "jsonl":
        return "".join(json.dumps(row) + "\n" for row in table.to_pylist()).encode()
    pq.write_table(table, folder / "rows.parquet", row_group_size=9000)
    return (folder / "rows.parquet").read_bytes()


@pytest.mark.parametrize("form", ["csv", "gzip", "utf-16", "jsonl", "parquet"])
def test_every_command_reads_a_pipe_as_it_reads_the_file(form, long_csv, run, piped, tmp_path):
    content = saved_as(form, long_csv, tmp_path)
    file = tmp_path / "file"
    file.write_bytes(content)
    for name, *flags in (["predict", "--keep", "user"], ["eval", "--json"]):
        with piped(content) as pipe:
            assert command(name, run, pipe, *flags) == command(name, run, file, *flags)
    with piped(content) as pipe:
        assert command("peek", pipe).splitlines()[1:] == command("peek", file).splitlines()[1:]
    with piped(content) as pipe:
        command("train", pipe, *FLAGS, "--out", tmp_path / "run")
    assert summary(tmp_path / "run")["fingerprint"] == summary(run)["fingerprint"]


def test_a_piped_run_resumes_on_workers_and_leaves_no_copy(long_csv, run, tmp_path):
    out = tmp_path / "run"
    succeed("train", "-", *FLAGS, "--max-steps", 5, "--out", out, input=long_csv.read_text())
    assert "Give the data" in command("train", "--out", out, "--unset", "max-steps", code=2)
    succeed("train", "-", "--unset", "max-steps", "--workers", 2, "--out", out, input=long_csv.read_text())
    assert summary(out)["fingerprint"] == summary(run)["fingerprint"]
    assert not (out / ".scratch").exists()


def test_pipes_mix_with_files_and_validate(long_csv, clicks_csv, piped, tmp_path):
    command("train", clicks_csv, long_csv, "--valid", clicks_csv, *FLAGS, "--out", tmp_path / "files")
    with piped(long_csv.read_bytes()) as pipe, piped(clicks_csv.read_bytes(), "valid") as valid:
        command("train", clicks_csv, pipe, "--valid", valid, *FLAGS, "--out", tmp_path / "pipes")
    assert summary(tmp_path / "pipes")["fingerprint"] == summary(tmp_path / "files")["fingerprint"]


def test_predict_answers_rows_before_its_input_ends(long_csv, run):
    expected = command("predict", run, long_csv).encode().splitlines(keepends=True)
    lines = long_csv.read_bytes().splitlines(keepends=True)
    with subprocess.Popen([*COMMAND, "predict", run, "-"], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        watchdog = threading.Timer(300, process.kill)
        watchdog.start()

        def send(some_lines):
            process.stdin.writelines(some_lines)
            process.stdin.flush()

        sender = threading.Thread(target=send, args=[lines[:-1]])
        sender.start()
        assert [process.stdout.readline() for _ in lines[:-1]] == expected[:-1]
        sender.join()
        send(lines[-1:])
        assert process.stdout.readline() == expected[-1]
        process.stdin.close()
        watchdog.cancel()
    assert process.returncode == 0


def test_a_stream_names_its_bad_rows(long_csv, run, piped):
    header, *rows = long_csv.read_text().splitlines()
    cells = rows[-1].split(",")
    cells[header.replace('"', "").split(",").index("price")] = "cheap"
    for bad_row, place in ((",".join(cells), "row 40001"), ("1,2", "line 40002")):
        with piped("\n".join([header, *rows, bad_row, *rows]).encode()) as pipe:
            assert f"{pipe} {place}" in command("predict", run, pipe, code=2)


def test_a_stream_finds_out_late_how_quotes_are_escaped(long_csv, run, piped, tmp_path):
    header, *rows = long_csv.read_text().splitlines()
    lines = [f"{header},note", *(f"{row},plain" for row in rows), f'{rows[0]},"say \\"a, b\\""', ""]
    with piped("\n".join(lines).encode()) as pipe:
        assert command("predict", run, pipe, "--keep", "note").splitlines()[-1].startswith('"say ""a, b""",')


def test_standard_input_is_refused_twice_empty_or_as_the_output(run, clicks_csv, tmp_path):
    assert "only once" in command("train", "-", "--valid", "-", "--out", tmp_path / "run", code=2)
    assert "no rows in standard input" in cli("predict", run, "-", input="").stderr
    copy = tmp_path / "copy.csv"
    copy.write_bytes(clicks_csv.read_bytes())
    with copy.open() as redirected:
        assert "is the input" in cli("predict", run, "-", "--out", copy, stdin=redirected).stderr
    assert copy.read_bytes() == clicks_csv.read_bytes()


@pytest.mark.parametrize("multiple", [1, 4, 100])
def test_chunks_are_cut_at_multiples_and_none_waits_longer_than_it_must(multiple):
    ends = np.cumsum([3, 1, 1, 9, 2, 7])
    arrived = []

    def chunks():
        for rows in np.split(np.arange(ends[-1]), ends[:-1]):
            arrived.extend(rows)
            yield Chunk(pa.record_batch({"row": rows}), rows)

    done = []
    for ready in in_multiples(chunks(), multiple):
        done += [row for chunk in ready for row in chunk.batch["row"].to_pylist()]
        assert len(done) in (len(arrived) // multiple * multiple, ends[-1])
    assert done == list(range(ends[-1]))

import csv
import io
import json
import os
import pty
import re
import shutil
import subprocess
import sys
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import COMMAND, assert_same_bits, cli, command, succeed, summary, train, write_csv

import sparseloom as sl


@pytest.fixture(scope="module")
def run(clicks_csv, tmp_path_factory):
    folder = tmp_path_factory.mktemp("cli") / "run"
    return folder, succeed("train", clicks_csv, "--out", folder, "--model", "fm", "--dim", 8, "--epochs", 2)


def test_train_prints_roles_and_progress_as_plain_lines(run, clicks):
    folder, result = run
    assert re.search(r"label +click \(binary\)\ncategorical user, item, site\nnumeric +price\n", result.stderr)
    assert re.search(r"epoch 2/2  step 94  loss 0\.\d+  [\d,]+ rows/s  0:00:00 left", result.stderr)
    assert not re.search(r"[\x1b\r]", result.stderr)
    assert (
        result.stdout == f"Trained on 12,000 examples. The model is in {folder}.\nIts report is {folder}/report.html.\n"
    )
    assert summary(folder)["fingerprint"] == train(clicks, dim=8, epochs=2).fingerprint


def test_a_terminal_gets_a_bar_and_column_names_stay_text(clicks, tmp_path):
    path = write_csv(clicks.rename_columns({"site": "[/bold]:smile:"}), tmp_path / "a.csv")
    terminal, child = pty.openpty()
    arguments = [*COMMAND, "train", path, "--out", tmp_path / "run", "--model", "lr", "--epochs", "3"]
    screen = b""
    with subprocess.Popen(arguments, stderr=child, env={**os.environ, "TERM": "xterm", "COLUMNS": "120"}) as process:
        os.close(child)
        with suppress(OSError):  # Reading past a terminal's end.
            while data := os.read(terminal, 65536):
                screen += data
    os.close(terminal)
    assert process.returncode == 0
    assert re.search(r"epoch 3/3.*━.*100%.*loss.*rows/s.*left", screen.decode())
    assert "[/bold]:smile:" in screen.decode()


def test_eval_and_inspect(run, clicks_csv):
    folder, model = run[0], sl.load(run[0])
    assert json.loads(command("eval", folder, clicks_csv, "--json")) == model.evaluate(clicks_csv)
    assert re.fullmatch(
        r"examples 6,000  auc 0\.\d+  logloss 0\.\d+  mean_label .*\n", command("eval", folder, clicks_csv)
    )
    found = summary(folder)
    assert (found["format_version"], found["step"], found["fingerprint"]) == (2, 94, model.store.fingerprint())
    assert list(found["tables"]) == ["user", "item", "site", "price"]
    assert found["tables"]["user"].items() >= {"rows": 60, "dim": 8}.items()
    assert re.search(r"\nuser +60 +8", command("inspect", folder))


def test_predictions_round_trip_and_keys_are_copied_through(run, clicks, tmp_path):
    many = pa.concat_tables([clicks] * 7)
    path, expected = write_csv(many, tmp_path / "a.csv"), sl.load(run[0]).predict(many)
    header, *rows = csv.reader(io.StringIO(command("predict", run[0], path, "--keep", "user")))
    assert header == ["user", "prediction"]
    assert [int(row[0]) for row in rows] == many["user"].to_pylist()
    assert_same_bits(np.float32([row[1] for row in rows]), expected)

    pq.write_table(many, tmp_path / "a.parquet")
    command("predict", run[0], tmp_path / "a.parquet", "--keep", "item,user", "--out", tmp_path / "new" / "p.parquet")
    assert pq.read_table(tmp_path / "new" / "p.parquet") == many.select(["item", "user"]).append_column(
        "prediction", [expected]
    )


def test_kept_text_stays_text_in_a_spreadsheet(run, clicks, tmp_path):
    notes = ["=1+1", "@x", "-Ab3", "-a()", 'a,"b"\nc', ""]
    path = write_csv(clicks[:6].append_column("=note", [notes]), tmp_path / "a.csv")
    rows = csv.reader(io.StringIO(command("predict", run[0], path, "--keep", "=note")))
    assert [row[0] for row in rows] == ["'=note", "'=1+1", "'@x", "-Ab3", "'-a()", 'a,"b"\nc', ""]


def test_a_failed_prediction_leaves_the_old_file(run, clicks, tmp_path):
    path, out = write_csv(pa.concat_tables([clicks] * 20), tmp_path / "a.csv"), tmp_path / "p.csv"
    path.write_text(path.read_text() + "1,2\n")
    out.write_text("old")
    assert "line 120002 has 2 cells" in command("predict", run[0], path, "--out", out, code=2)
    assert (out.read_text(), sorted(tmp_path.iterdir())) == ("old", [path, out])


def test_a_closed_pipe_is_quiet(run, clicks_csv):
    arguments = [*COMMAND, "predict", run[0], *[clicks_csv] * 10]
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        assert process.stdout.readline() == b"prediction\n"
        process.stdout.close()
        assert process.stderr.read() == b""


def test_a_config_and_a_model_of_your_own_in_the_current_folder(clicks_csv, tmp_path):
    (tmp_path / "mine.py").write_text("from sparseloom.models.lr import Linear as build\n")
    (tmp_path / "job.toml").write_text(f'data = "{clicks_csv}"\nout = "run"\nmodel = "mine:build"\nmax-steps = 3\n')
    succeed("train", "--config", "job.toml", cwd=tmp_path)
    assert "Give that function again" in command("eval", tmp_path / "run", clicks_csv, code=2)
    assert "auc" in succeed("eval", "run", clicks_csv, "--model", "mine:build", cwd=tmp_path).stdout


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["train", "missing.csv", "--out", "o"], "missing.csv: no such file"),
        (["train", "DATA"], "--out"),
        (["train", "DATA", "--out", "DATA"], "is a file"),
        (["train", "DATA", "--out", "o", "--label", "item"], 'line 2: label "item"'),
        (["train", "DATA", "--out", "o", "--lr", "1e9", "--quiet"], "diverged"),
        (["train", "DATA", "--out", "RUN", "--model", "deepfm"], "--model was fm"),
        (["eval", "nowhere", "DATA"], "nowhere doesn't exist"),
        (["inspect", "."], "holds no checkpoint"),
        (["predict", "RUN", "DATA", "--keep", "key"], 'no column "key"'),
        (["predict", "RUN", "DATA", "--out", "DATA"], "is the input"),
        (["predict", "RUN", "FOLDER", "--out", "DATA"], "is the input"),
    ],
)
def test_a_mistake_gets_one_message(arguments, message, run, clicks_csv, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    given = [{"DATA": clicks_csv, "FOLDER": clicks_csv.parent, "RUN": run[0]}.get(each, each) for each in arguments]
    [line] = command(*given, code=2).splitlines()
    assert message in line


def test_a_mistake_exits_2_with_no_traceback(clicks_csv, tmp_path):
    result = cli("train", clicks_csv, "--valid", "v1.csv", "v2.csv", "--out", "o", cwd=tmp_path)
    assert (result.returncode, result.stdout, result.stderr.count("\n")) == (2, "", 1)
    assert "v2.csv would be trained on" in result.stderr


def test_help_version_and_inspect_load_no_framework(run):
    script = "import sys, atexit; from sparseloom.cli.main import main\n"
    script += "atexit.register(lambda: print('torch' in sys.modules)); main()"
    for arguments, expected in [
        (["--help"], "predict"),
        (["--version"], sl.__version__),
        (["inspect", run[0]], "step"),
    ]:
        output = subprocess.check_output([sys.executable, "-c", script, *arguments], text=True)
        assert expected in output
        assert output.endswith("False\n")


def test_predictions_go_through_a_link_and_into_a_pipe(run, clicks_csv, tmp_path):
    (tmp_path / "link").symlink_to(tmp_path / "real")
    command("predict", run[0], clicks_csv, "--out", tmp_path / "link")
    os.mkfifo(tmp_path / "pipe")
    with subprocess.Popen([*COMMAND, "predict", run[0], clicks_csv, "--out", tmp_path / "pipe"]):
        assert (tmp_path / "pipe").read_text() == (tmp_path / "real").read_text()


def test_inspect_notices_damage(run, tmp_path):
    path = max(shutil.copytree(run[0], tmp_path / "run").rglob("*.arrow"))
    path.write_bytes(path.read_bytes()[::-1])
    result = cli("inspect", tmp_path / "run")
    assert result.returncode == 2
    assert f"{path} doesn't match its checksum" in result.stderr

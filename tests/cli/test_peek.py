import re
import subprocess
import sys

import pytest
from support import train
from typer.testing import CliRunner

import sparseloom as sl
from sparseloom.cli.main import app


def run(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).stdout


@pytest.fixture
def folder(tmp_path, monkeypatch):
    (tmp_path / "a.csv").write_text("Report\nbought;item;price;note\nJa;7;2,5;\x1b[2J\nNein;8;;x\nJa;7;1.000,25;y\n")
    (tmp_path / "items.csv").write_text("item,tags\n7,a^b\n")
    monkeypatch.chdir(tmp_path)
    return tmp_path


def test_peek_shows_the_format_the_roles_and_cells_as_they_are_understood(folder):
    flags = "--label bought --positive ja --ignore note --join items.csv:item --multi tags --separator ^ --rows 2"
    assert run("peek", "a.csv", *flags.split()).splitlines() == [
        "data    a.csv",
        "format  text separated by semicolons, with a header on line 2",
        "rows    3",
        "",
        "column  role            row 1    row 2  why           override",
        "bought  label (binary)  1        0      as given",
        "item    categorical     7        8      a join's key  --numeric",
        "price   numeric         2.5             fractions     --categorical",
        "note    ignored         \\x1b[2J  x      as given",
        "tags    multi           a b             as given",
    ]
    assert sorted(path.name for path in folder.iterdir()) == ["a.csv", "items.csv"]


def test_peek_needs_no_label_or_header_but_reports_what_training_would_refuse(folder):
    (folder / "b.csv").write_text("1,x\n0,y\n")
    assert "unnamed column 2  categorical  x      y      text        --text, --multi\nNo label was found" in run(
        "peek", "b.csv"
    )
    with pytest.raises(sl.InputError, match=r'line 3: label "bought" is "Ja".*--positive'):
        run("peek", "a.csv", "--label", "bought")


def test_peek_shows_how_times_are_read_and_each_row_s_history(folder):
    (folder / "log.csv").write_text("click,user,item,ts\n1,a,7,25/03/26 9am\n0,a,8,02/04/26 9pm\n1,a,9,01/03/26 1am\n")
    lines = run("peek", "log.csv", "--time", "ts", "--history", "item:user").splitlines()
    cells = {line.split()[0]: re.split(" {2,}", line)[2:] for line in lines if line}
    assert cells["ts"][:2] == ["2026-03-25 09:00:00", "2026-04-02 21:00:00"]
    assert cells["item:history"][:2] == ["9", "9 7"]


def test_peek_loads_no_framework(folder):
    code = "import sys; from sparseloom.cli.main import app; app(['peek', 'a.csv'], standalone_mode=False); "
    subprocess.run([sys.executable, "-c", code + "assert 'torch' not in sys.modules"], check=True, capture_output=True)


def test_eval_and_predict_can_be_told_how_a_file_differs(folder):
    train({"label": [0, 1], "x": [0.5, 1.5]}, out="run", epochs=1)
    (folder / "b.csv").write_text("1;1,500\n0;0.5\n0;none at all\n")
    flags = ("--columns", "label,x", "--decimal", ",", "--on-bad-rows", "skip", "--format", "csv")
    assert run("eval", "run", "b.csv", *flags).startswith("examples 2 ")
    printed = run("predict", "run", "b.csv", *flags).split()[1:]
    assert list(map(float, printed)) == pytest.approx(sl.load("run").predict({"x": [1.5, 0.5]}))

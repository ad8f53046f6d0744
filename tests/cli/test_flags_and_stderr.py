"""What the command line takes from repeated flags, and what it shows."""

import subprocess
from pathlib import Path

import pyarrow as pa
from support import COMMAND, cli, command, summary, write_csv

import sparseloom as sl


def test_repeats_of_a_list_flag_add_up(clicks_csv, tmp_path):
    command("train", clicks_csv, "--model=fm", "--max-steps=2", "--ignore=user", "--ignore=site", "--out", tmp_path)
    assert set(sl.load(tmp_path).store) == {"item", "price"}
    printed = command("predict", tmp_path, clicks_csv, "--keep=user", "--keep=site,item")
    assert printed.splitlines()[0] == "user,site,item,prediction"


def test_a_run_goes_on_when_standard_error_is_a_full_disk(clicks_csv, tmp_path):
    with Path("/dev/full").open("w") as full:
        arguments = ["train", str(clicks_csv), "--model=fm", "--max-steps=20", "--out", str(tmp_path)]
        assert subprocess.run([*COMMAND, *arguments], stderr=full, timeout=600).returncode == 0
    assert summary(tmp_path)["step"] == 20


def test_an_error_passes_no_escape_codes_to_the_terminal(tmp_path):
    data = write_csv(pa.table({"\x1b[2Jname": [1, 2], "other": [3, 4]}), tmp_path / "data.csv")
    result = cli("peek", data, "--label", "nam")
    assert result.returncode == 2
    assert "\\x1b[2Jname" in result.stderr
    assert "\x1b" not in result.stderr


def test_the_report_lists_the_runs_notices(clicks, tmp_path):
    data = write_csv(clicks.set_column(0, "click", pa.array([0, 1] * 3000)), tmp_path / "noise.csv")
    command("train", data, "--model=fm", "--quiet", "--out", tmp_path / "run")
    assert "no better than a constant" in (tmp_path / "run" / "report.html").read_text()

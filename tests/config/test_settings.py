"""Settings are the same as flags, keywords and keys."""

import subprocess
import sys

import pytest
import typer.main
from support import click_table, command, train

from sparseloom.cli.main import app
from sparseloom.config.about import Group
from sparseloom.config.job import Job
from sparseloom.config.reference import list_settings


def test_a_setting_has_one_name_as_a_flag_a_keyword_and_a_key():
    flags = {each.name for each in typer.main.get_command(app).commands["train"].params}
    stored_rules = {"legacy_encoding", "int96_unit", "holdout_rows", "window_rows", "file_order"}
    assert flags - set(Job.model_fields) == {"data", "valid", "out", "config", "quiet"}
    assert set(Job.model_fields) - flags == {"column_names", "labels", *stored_rules}


@pytest.mark.parametrize(("arguments", "expected"), [(["--help"], set()), (["train", "--help"], {"pydantic"})])
def test_help_loads_no_more_than_it_needs(arguments, expected):
    program = [sys.executable, "-X", "importtime", "-m", "sparseloom", *arguments]
    log = subprocess.run(program, capture_output=True, text=True, check=True).stderr
    imported = {line.split()[-1] for line in log.splitlines()}
    assert imported & {"pydantic", "numpy", "pyarrow", "numba"} == expected


def test_the_help_and_the_reference_list_the_same_flags_by_topic():
    sections = {text.partition(":")[0]: text for text in command("train", "--help").split("\n\n")}
    entries = list_settings()
    assert all(entry.help for entry in entries)
    assert {group.value for group in Group} <= sections.keys()
    for entry in entries:
        if entry.flag:
            assert f"\n  {entry.flag.replace('/', ' / ')} ".rstrip() in sections[entry.group]


def test_a_columns_settings_may_have_dashes_too():
    models = [train(click_table(100), epochs=1, columns={"user": {key: 3}}) for key in ("admit-after", "admit_after")]
    assert models[0].fingerprint == models[1].fingerprint != train(click_table(100), epochs=1).fingerprint


def test_tensorboard_without_its_extra_is_refused_before_anything_is_written(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorboardX", None)
    with pytest.raises(ImportError, match=r"sparseloom\[tensorboard\]"):
        train(click_table(100), out=tmp_path / "run", tensorboard=tmp_path / "board")
    assert not list(tmp_path.iterdir())

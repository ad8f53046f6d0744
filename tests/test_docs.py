"""The manual's examples run, and its links lead somewhere."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import sparseloom as sl

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


def examples(language):
    found = [(f"{page.stem}-{n}", code) for page in PAGES for n, code in enumerate(blocks(page, language))]
    found = [
        (name, code) for name, code in found if "tensornet" not in code
    ]  # These can't share a process with PyTorch.
    return [pytest.param(code, id=name) for name, code in found if language != "sh" or code.startswith("sparseloom ")]


@pytest.fixture
def folder(clicks_csv, tmp_path, monkeypatch):
    shutil.copy(clicks_csv, tmp_path / "clicks.csv")
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.mark.parametrize("code", examples("python"))
def test_python_examples_train_the_rows_that_they_touch_and_no_others(code, folder):
    exec(code, names := {"__name__": "example"})
    store = names["store"] if "store" in names else names["model"].store
    assert list(store)
    for name in store:
        table = store[name]
        fresh, rows = sl.Store(store.seed).table(name, table.dim, init=table.init), store._backend.export(name)
        assert (rows.weights != fresh.pull(rows.ids)).any(axis=1).mean() > 0.9
        assert not table.pull([123456789], train=False).any()


@pytest.mark.parametrize("code", examples("sh"))
def test_command_examples(code, folder):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    result = subprocess.run(["sh", "-ec", code], env={**os.environ, "PATH": path}, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "auc" in result.stdout


@pytest.mark.parametrize("code", examples("toml"))
def test_config_examples(code, folder):
    (folder / "job.toml").write_text(code)
    assert sl.train(config="job.toml", quiet=True).evaluate("clicks.csv")["auc"] > 0.7


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for target, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
        text = (page.parent / target if target else page).read_text()
        headings = [line.lstrip("# ").lower().replace(" ", "-") for line in text.splitlines() if line.startswith("#")]
        assert not anchor or anchor in headings

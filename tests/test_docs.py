"""The manual's examples run, and its links lead somewhere."""

import re
import shlex
import shutil
from pathlib import Path

import pytest
from support import command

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
    for day in ("2026-01-01", "2026-01-02", "2026-01-03", "2026-01-04"):
        (tmp_path / "logs" / day).mkdir(parents=True)
        shutil.copy(clicks_csv, tmp_path / "logs" / day / "part-0")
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
    lines = [shlex.split(line, comments=True) for line in code.replace("\\\n", "").splitlines()]
    printed = [command(*arguments) for _, *arguments in lines]
    assert all(each for each, arguments in zip(printed, lines, strict=True) if "predict" not in arguments)


@pytest.mark.parametrize("code", examples("toml"))
def test_config_examples(code, folder):
    (folder / "job.toml").write_text(code)
    assert sl.train(config="job.toml", quiet=True).evaluate("clicks.csv")["auc"] > 0.7


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for target, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
        text = (page.parent / target if target else page).read_text(errors="replace")
        headings = [line.lstrip("# ").lower().replace(" ", "-") for line in text.splitlines() if line.startswith("#")]
        assert not anchor or anchor in headings

"""The manual's examples run, and what it names exists."""

import ast
import re
import shutil
from functools import reduce

import pytest
import typer
from support.event_logs import write_for_the_manual
from support.manual import FOR_MAINTAINERS, PAGES, ROOT, Reader, blocks

import sparseloom as sl
from sparseloom.cli import demo
from sparseloom.cli.main import app
from sparseloom.data.synthetic import write_click_log
from sparseloom.store.store import backend_of

FOR_USERS = [page for page in PAGES if page.stem not in FOR_MAINTAINERS]
ROWS = 4000
OTHER_PROGRAMS_FLAGS = {"--help", "--bind-to", "--map-by", "--nnodes", "--rdzv-backend", "--rdzv-endpoint"}
OTHER_PROGRAMS_FLAGS |= {"--nodes", "--ntasks-per-node", "--exclusive", "--time", "--signal"}


def pages(which):
    return pytest.mark.parametrize("page", which, ids=lambda page: page.stem)


def assert_trained(store):
    """The rows that an example touched have changed, and no other has appeared."""
    assert list(store)
    for name in store:
        table = store[name]
        fresh, rows = sl.Store(store.seed).table(name, table.dim, init=table.init), backend_of(store).export(name)
        assert (rows.weights != fresh.pull(rows.ids)).any(axis=1).mean() > 0.9
        assert not table.pull([123456789], train=False).any()


# TensorFlow can't share a process with PyTorch, so tensornet/on_keras follows that page.
@pages([page for page in FOR_USERS if page.stem != "tensornet" and any(kind != "text" for kind, _ in blocks(page))])
def test_a_reader_can_follow(page, tmp_path, monkeypatch):
    """On a short log of the demo's. scripts/check_wheel.py runs the demo at its full size."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(demo, "_TRAIN_ROWS", ROWS)
    monkeypatch.setattr(demo, "_TEST_ROWS", ROWS)
    if page.stem != "tutorial":
        write_click_log(tmp_path / "demo", ROWS, ROWS)
        shutil.copy("demo/test.csv", "clicks.csv")
        shutil.copy("demo/train.csv", "later.csv")
    if page.stem in ("tutorial", "retrieval"):
        write_for_the_manual()
    with Reader() as reader:
        reader.follow(page)
        for names in reader.programs:
            if "best" in names:  # The tutorial's client. In the generated log, every fourth movie is the best liked.
                assert sum(int(movie) % 4 == 3 for _, movie in names["best"]) >= 5
            else:
                assert_trained(names["store"] if "store" in names else names["model"].store)
    for run in tmp_path.glob("runs/*/settings.toml"):
        if 'model = "two-tower"' in run.read_text():
            assert sl.load(run.parent).evaluate("later-events.csv")["recall@10"] > 0.8
        elif "TwoTowers" not in run.read_text():
            assert sl.load(run.parent).evaluate("clicks.csv")["auc"] > 0.6, run


def flags_of(command):
    own = {flag for each in command.params for flag in (*each.opts, *each.secondary_opts)}
    return own.union(*map(flags_of, getattr(command, "commands", {}).values()))


@pages(FOR_USERS)
def test_flags_and_python_names_exist(page):
    text = page.read_text()
    assert set(re.findall(r"(?<![\w-])--[a-z][\w-]*", text)) - OTHER_PROGRAMS_FLAGS <= flags_of(
        typer.main.get_command(app)
    )
    for name in re.findall(r"\bsl((?:\.\w+)+)", text):
        assert reduce(getattr, name.split(".")[1:], sl) is not None


@pages(PAGES)
def test_links_and_paths_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
        text = (page.parent / target if target else page).read_text(errors="replace")
        headings = [line.lstrip("# ").lower().replace(" ", "-") for line in text.splitlines() if line.startswith("#")]
        assert not anchor or anchor in headings
    for path in re.findall(r"`((?:benchmarks|examples|scripts|src|tests)/[\w./]*)`", page.read_text()):
        assert (ROOT / path).exists()
    if page.stem in FOR_MAINTAINERS:
        for path in re.findall(r"`(\w+/[\w/]*(?:\.py)?)`", page.read_text().partition("## Public data")[0]):
            assert (ROOT / path).exists() or (ROOT / "src/sparseloom" / path).exists()


def test_the_readme_lists_every_page():
    pages = {page.name for page in (ROOT / "docs").glob("*.md")} - {"index.md"}
    assert pages <= set(re.findall(r"\]\(docs/(\w+\.md)\)", PAGES[0].read_text().partition("## Manual")[2]))


def test_the_messages_that_the_manual_explains_are_the_products():
    trees = [ast.parse(path.read_text()) for path in (ROOT / "src").rglob("*.py")]
    texts = [node.value for tree in trees for node in ast.walk(tree) if isinstance(node, ast.Constant)]
    source = "\n".join(text for text in texts if isinstance(text, str))
    messages = re.findall(r'^\| "(.*?)" \|', (ROOT / "docs/troubleshooting.md").read_text(), re.MULTILINE)
    assert messages
    assert [message for message in messages if message not in source] == []

"""What the package declares. scripts/check_wheel.py tries the built one."""

import ast
import json
import re
import subprocess
import sys
import tomllib
from graphlib import TopologicalSorter
from importlib.metadata import packages_distributions
from pathlib import Path

import grimp

ROOT = Path(__file__).parent.parent
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]


def names(requirements):
    return {re.sub(r"[_.]", "-", re.match(r"[\w.-]+", each)[0]).lower() for each in requirements}


def imported(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield node.module.partition(".")[0]


def test_whatever_the_source_imports_is_declared_and_the_core_has_nothing_to_spare():
    modules = {name for path in (ROOT / "src").rglob("*.py") for name in imported(path)}
    homes = packages_distributions()
    used = names(home for name in modules - sys.stdlib_module_names - {"sparseloom"} for home in homes[name])
    extras = [each for extra, group in PROJECT["optional-dependencies"].items() if extra != "dev" for each in group]
    assert names(PROJECT["dependencies"]) <= used <= names([*PROJECT["dependencies"], *extras])


def test_every_declared_package_is_pinned():
    extras = [each for group in PROJECT["optional-dependencies"].values() for each in group]
    pinned = names(re.findall(r"^(\S+)==", (ROOT / "constraints.txt").read_text(), re.MULTILINE))
    assert names([*PROJECT["dependencies"], *extras]) - pinned == {"sparseloom"}


def test_the_command_and_the_manifest_take_the_version_from_one_place(tmp_path):
    script = """
import sparseloom as sl, sparseloom.version
sparseloom.version.__version__ = "98.7.6"
sl.Store().save(".")
from sparseloom.cli.main import main
main()
"""
    printed = subprocess.check_output([sys.executable, "-c", script, "--version"], cwd=tmp_path, text=True)
    [manifest] = tmp_path.glob("checkpoints/*/manifest.json")
    assert printed == "sparseloom 98.7.6\n"
    assert json.loads(manifest.read_text())["environment"]["sparseloom"] == "98.7.6"


def test_no_files_import_each_other_in_a_circle():
    """Imports inside functions and for type checking count too."""
    graph = grimp.build_graph("sparseloom", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert len(list(TopologicalSorter(imports).static_order())) == len(imports)  # It raises, and names the circle.

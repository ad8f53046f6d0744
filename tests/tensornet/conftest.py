"""Keeps the Keras tests out of any run that has other tests, as TensorFlow and PyTorch can't share a process.

`make test` runs them beside the rest. Any run that names only paths in this folder has them:

    pytest tests/tensornet
    pytest tests/tensornet/on_keras/test_layers.py::test_metrics
"""

import os
from pathlib import Path

import pytest

FOLDER = Path(__file__).resolve().parent

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")


def arguments_in_this_folder(config):
    """Return, for each path that the run names, whether it is here."""
    paths = [config.invocation_params.dir / argument.partition("::")[0] for argument in config.args]
    return [path.resolve().is_relative_to(FOLDER) for path in paths]


def pytest_configure(config):
    here = arguments_in_this_folder(config)
    if any(here) and not all(here):
        raise pytest.UsageError("Run tests/tensornet apart from other tests: it loads TensorFlow, and they PyTorch.")


def pytest_ignore_collect(collection_path, config):
    if collection_path.name == "on_keras" and not any(arguments_in_this_folder(config)):
        return True
    return None


def pytest_terminal_summary(terminalreporter, config):
    if not any(arguments_in_this_folder(config)):
        terminalreporter.write_line("The Keras tests need a run of their own: pytest tests/tensornet")

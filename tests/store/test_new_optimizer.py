"""A new optimizer takes one source file and its export. This adds one to a copy of the package."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import sparseloom as sl
from sparseloom.kernels import cache
from sparseloom.store.optimizers import adagrad
from sparseloom.store.optimizers.base import UPDATE_RULES, update_rule

TOY = '''
"""A row moves by the sum of all its gradients so far, which is its state [dim]."""

from dataclasses import dataclass

from sparseloom.kernels.simd import LANES, load
from sparseloom.store.optimizers.base import Optimizer, OptimizerKernelSpec, save_finite, update_rule

CODE = 1000


@dataclass(frozen=True)
class Toy(Optimizer):
    lr: float = 1.0
    gain: float = 1.0

    def _kernel_spec(self, dim):
        return OptimizerKernelSpec(CODE, state_size=dim, settings=(self.gain,))


@update_rule(CODE)
def _update(row, gradient, dim, lr, settings):
    for k in range(0, dim, LANES):
        total = load(row, dim + k, dim - k) + settings[0] * load(gradient, k, dim - k)
        save_finite(row, dim + k, dim - k, total)
        save_finite(row, k, dim - k, load(row, k, dim - k) - lr * total)
'''

TWO_STEPS = """
import json, tempfile
import sparseloom as sl
from sparseloom.store.optimizers import Optimizer
from sparseloom.store.settings import from_dict

optimizer = from_dict(Optimizer, {"name": "toy", "gain": 2})
assert optimizer == sl.optim.Toy(gain=2)
store, restored = sl.Store(), sl.Store()
store.table("t", 2, optimizer, sl.init.Constant(0)).push([7], [[1, 10]])
with tempfile.TemporaryDirectory() as folder:
    store.save(folder)
    restored.restore(folder)
restored["t"].push([7], [[1, 10]])
print(json.dumps(restored["t"].pull(7).tolist()))
"""


def test_one_file_adds_an_optimizer_and_an_edit_to_it_is_compiled(tmp_path):
    package = tmp_path / "sparseloom"
    shutil.copytree(Path(sl.__file__).parent, package, ignore=shutil.ignore_patterns("__pycache__"))
    shutil.copytree(cache.folders()[-1], tmp_path / "kernels", ignore=shutil.ignore_patterns("*.lock", "*.tmp"))
    source = package / "store" / "optimizers" / "toy.py"
    with (package / "optim.py").open("a") as exports:
        exports.write("from sparseloom.store.optimizers.toy import Toy\n")
    environment = {
        **os.environ,
        "PYTHONPATH": str(tmp_path),
        "PYTHONDONTWRITEBYTECODE": "1",  # Python's own cache would miss an edit of the same length within a second.
        "NUMBA_CACHE_DIR": str(tmp_path / "kernels"),
    }

    def row_after_two_steps():
        return json.loads(subprocess.check_output([sys.executable, "-c", TWO_STEPS], env=environment))

    source.write_text(TOY)
    assert row_after_two_steps() == [-6, -60]
    source.write_text(TOY.replace("- lr * total", "+ lr * total"))
    assert row_after_two_steps() == [6, 60]


def test_a_code_that_is_taken_is_refused():
    rule = UPDATE_RULES[adagrad.CODE]
    with pytest.raises(ValueError, match="code 2 is taken"):
        update_rule(adagrad.CODE)(lambda row, gradient, dim, lr, settings: None)
    assert UPDATE_RULES[adagrad.CODE] is rule

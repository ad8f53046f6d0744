import json
import os
import subprocess
import sys
from pathlib import Path


def test_damaged_files_never_take_a_parser_out_of_bounds(tmp_path):
    """In a process of its own, since the kernels must be compiled again, with checks and apart from the usual cache."""
    script = Path(__file__).parent.parent / "scripts" / "fuzz_parsers.py"
    environment = {**os.environ, "NUMBA_BOUNDSCHECK": "1", "NUMBA_CACHE_DIR": str(tmp_path / "cache"), "NUMBA_OPT": "0"}
    result = subprocess.run(
        [sys.executable, script, tmp_path], env=environment, capture_output=True, text=True, timeout=600
    )
    assert result.returncode == 0, (result.stderr, (tmp_path / "case").exists() and (tmp_path / "case").read_bytes())
    found = json.loads(result.stdout)
    assert len(found["rows"]) == 8
    assert min(found["rows"].values()) > 300  # The damage wasn't so heavy that nothing was parsed.
    assert sum(found["refusals"].values()) > 30

"""A process that runs rehearsals.

`engines/precompile.py` starts it with a scratch folder and a JSON list of `Rehearsal`s. It prints an empty line before
each kernel that isn't in the cache. Several processes share the list: whoever makes a rehearsal's folder runs it.
"""

import importlib
import json
import sys
import tempfile
from pathlib import Path
from typing import Any

from sparseloom import notices
from sparseloom.errors import SparseloomError
from sparseloom.kernels import compile_events


def _main(scratch: str, rehearsals: str) -> None:
    try:
        with compile_events.listening(lambda: print(flush=True)), notices.collected(shown=False):
            for number, (part, settings) in enumerate(json.loads(rehearsals)):
                _rehearse_unless_taken(Path(scratch, str(number)), part, settings)
    except SparseloomError as error:
        sys.exit(str(error))


def _rehearse_unless_taken(claim: Path, part: str, settings: dict[str, Any]) -> None:
    try:
        claim.mkdir()
    except FileExistsError:
        return
    module, function = part.split(".")
    rehearsal = getattr(importlib.import_module(f"{__package__}.{module}"), function)
    with tempfile.TemporaryDirectory(dir=claim) as folder:  # Whoever would remove `claim` may have been killed.
        rehearsal(Path(folder), **settings)


if __name__ == "__main__":
    _main(*sys.argv[1:])

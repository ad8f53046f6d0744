"""A process that runs rehearsals.

`engines/precompile.py` starts it with a scratch folder and a JSON list of `Rehearsal`s. It prints an empty line before
each kernel that isn't in the cache. Several processes share the list: whoever makes a rehearsal's folder runs it.
"""

import importlib
import json
import os
import shutil
import sys
from pathlib import Path
from typing import Any

from sparseloom import notices
from sparseloom.errors import SparseloomError
from sparseloom.kernels import compile_events


def _main(scratch: str, rehearsals: str) -> None:
    parent = os.getppid()
    try:
        with compile_events.listening(lambda: print(flush=True)), notices.collected(shown=False):
            for number, (part, settings) in enumerate(json.loads(rehearsals)):
                _rehearse_unless_taken(Path(scratch, str(number)), part, settings)
    except SparseloomError as error:
        sys.exit(str(error))
    finally:
        if os.getppid() != parent:  # It was killed, and so can't clean up.
            shutil.rmtree(scratch, ignore_errors=True)


def _rehearse_unless_taken(folder: Path, part: str, settings: dict[str, Any]) -> None:
    try:
        folder.mkdir()
    except FileExistsError:
        return
    module, function = part.split(".")
    rehearsal = getattr(importlib.import_module(f"{__package__}.{module}"), function)
    rehearsal(folder, **settings)


if __name__ == "__main__":
    _main(*sys.argv[1:])

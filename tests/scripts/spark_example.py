"""A program, up to each of the steps in STOPS in turn. The runs share one Java process, as that is slow to start."""

import os
import runpy
import sys

program, *arguments = sys.argv[1:]
for step in os.environ["STOPS"].split():
    sys.argv = [program, *arguments, "--max-steps", step]
    runpy.run_path(program, run_name="__main__")

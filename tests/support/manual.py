"""The manual's pages, and a reader who types their examples."""

import json
import os
import re
import shlex
import subprocess
import sysconfig
from contextlib import ExitStack
from functools import cache
from pathlib import Path

from support import COMMAND, command
from support.services import free_port, need, running

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md")), ROOT / "CONTRIBUTING.md"]
FOR_MAINTAINERS = ("architecture", "performance", "CONTRIBUTING")


def blocks(page):
    return re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def _side_of(diff, sign):
    return "\n".join(line[1:] for line in diff.splitlines() if line.startswith((" ", sign)))


class Reader(ExitStack):
    """Works in the current folder. A page's ports are replaced by free ones, and its servers end with the reader."""

    def __init__(self):
        super().__init__()
        self._port = cache(lambda named: free_port())
        self.programs = []
        """The global names of each Python example."""

    def follow(self, page):
        for language, code in blocks(page):
            code = re.sub(r"127\.0\.0\.1:(\d+)", lambda found: f"127.0.0.1:{self._port(found[1])}", code)
            if language == "diff":  # A program before and after a change.
                exec(_side_of(code, "-"), {"__name__": "example"})
                language, code = "python", _side_of(code, "+")
            if language == "python":
                exec(code, names := {"__name__": "example"})
                self.programs.append(names)
            elif language == "toml":
                Path("job.toml").write_text(code)
            elif language == "sh":
                for line in re.split(r"\n(?=\S)", code.replace("\\\n", "").strip()):
                    self._type(line)
            else:
                assert language == "text", "A block must be run, or be marked as text."

    def _type(self, line):
        program, *arguments = shlex.split(line, comments=True)
        if program == "make":  # That is how these tests were started.
            assert all(re.search(rf"^{target}:", (ROOT / "Makefile").read_text(), re.MULTILINE) for target in arguments)
        elif program != "sparseloom":
            need("curl" if program == "curl" else "bash")
            path = os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]])  # As an activated venv has it.
            printed = subprocess.check_output(["bash", "-ec", line], env={**os.environ, "no_proxy": "*", "PATH": path})
            assert program != "curl" or "error" not in json.loads(printed), printed
        elif arguments[-1] == "&":
            server = self.enter_context(running(*COMMAND, *arguments[:-1], stdout=subprocess.PIPE))
            assert server.stdout.readline() == f"listening on {arguments[arguments.index('--listen') + 1]}\n"
        else:
            assert command(*arguments) or Path(arguments[arguments.index("--out") + 1]).stat().st_size

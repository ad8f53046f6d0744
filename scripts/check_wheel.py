"""Build the package, install it with no extras in a new venv outside the checkout, and use it there read-only.

It needs only Python and git: run `make wheel`.
"""

import email
import json
import os
import re
import socket
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
PINS = ["--constraint", ROOT / "constraints.txt"]
BOUND_BY_MODES = ["setpriv", "--bounding-set=-dac_override"] if os.geteuid() == 0 else []
"""Root writes to a read-only folder unless it gives up this right."""

NEEDING_AN_EXTRA = [
    ("delta", "peek delta-table"),
    ("etcd", "shard --etcd etcd://{address}/job --shards 1"),
    ("export", "export demo/model --out exported"),
    ("hdfs", "inspect hdfs://{address}/run"),
    ("ray", "train demo/test.csv --model lr --out ray --engine ray"),
    ("serve", "serve demo/model --listen 127.0.0.1:0"),
    ("serve", "shard --metrics 127.0.0.1:0"),
    ("spark", "train demo/test.csv --model lr --out spark --engine spark"),
    ("tensorboard", "train demo/test.csv --model lr --out board --tensorboard events --quiet"),
    ("tune", "tune demo/test.csv --out tuned"),
]
IMPORTS_NEEDING_AN_EXTRA = {
    "ann": "import sparseloom.retrieval.approximate",
    "sklearn": "from sparseloom import Classifier",
    "tensornet": "import sparseloom.tensornet",
}
"""No command needs these extras."""


def check(holds: object, claim: str, evidence: object = "") -> None:
    if not holds:
        sys.exit(f"wheel: it is not so that {claim}.\n{evidence}")
    print(f"wheel: {claim}", flush=True)


def run(*command: object, code: int = 0, **options: object) -> subprocess.CompletedProcess[str]:
    words = list(map(str, command))
    result = subprocess.run(words, capture_output=True, text=True, timeout=1800, **options)
    if result.returncode != code:
        sys.exit(f"wheel: {' '.join(words)} exited {result.returncode}.\n{result.stdout}{result.stderr}")
    return result


def contents(wheel: Path) -> dict[str, bytes]:
    with zipfile.ZipFile(wheel) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def files_in(folder: Path) -> dict[str, bytes]:
    paths = (path for path in folder.rglob("*") if path.is_file() and "__pycache__" not in path.parts)
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}


def build(work: Path) -> Path:
    run(sys.executable, "-m", "venv", work / "tools")
    run(work / "tools/bin/pip", "install", *PINS, "build")
    run(work / "tools/bin/pyproject-build", "--outdir", work / "dist", ROOT)  # By way of the sdist.
    [wheel] = (work / "dist").glob("*.whl")
    packed = {name: data for name, data in contents(wheel).items() if ".dist-info/" not in name}
    differing = {name for name, _ in packed.items() ^ files_in(ROOT / "src").items()}
    check(not differing, f"the sdist's wheel has the {len(packed)} files of src/ and no others", differing)

    if run("git", "status", "--porcelain", cwd=ROOT).stdout:
        print("wheel: the git URL is not tried, as there are changes to commit")
    else:
        run(work / "tools/bin/pip", "wheel", "--no-deps", "--wheel-dir", work / "from-git", f"git+{ROOT.as_uri()}")
        check(contents(work / "from-git" / wheel.name) == contents(wheel), "the git URL gives the same wheel")
    return wheel


class User:
    """Has a home of their own, none of our environment, and a venv that they can't write to."""

    def __init__(self, work: Path, wheel: Path) -> None:
        self._venv, self.folder, self.home = work / "venv", work / "elsewhere", work / "home"
        run(sys.executable, "-m", "venv", "--without-pip", self._venv)
        run(work / "tools/bin/pip", "--python", self._venv / "bin/python", "install", "--no-compile", *PINS, wheel)
        run("chmod", "-R", "a-w", self._venv)
        self.folder.mkdir()
        self.home.mkdir()
        self._environment = {"PATH": os.defpath, "HOME": self.home, "PYTHONPYCACHEPREFIX": work / "bytecode"}

    def _run(self, program: str, *arguments: str, code: int = 0) -> subprocess.CompletedProcess[str]:
        command = [*BOUND_BY_MODES, self._venv / "bin" / program, *arguments]
        return run(*command, code=code, cwd=self.folder, env=self._environment)

    def python(self, code: str) -> str:
        return self._run("python", "-c", code).stdout

    def sparseloom(self, line: str, code: int = 0) -> subprocess.CompletedProcess[str]:
        return self._run("sparseloom", *line.split(), code=code)


def check_description(description: str) -> None:
    targets = re.findall(r"\]\(([^)]*)\)", description)
    check("sparseloom train" in description, "the package's description shows how to train", description)
    check("![" not in description and not targets, "it links to no file that its reader lacks", targets)


def check_demo(user: User, version: str) -> None:
    writable = user.python("import os, sparseloom; print(os.access(*sparseloom.__path__, os.W_OK))")
    check(writable == "False\n", "the package's folder is read-only")
    user.sparseloom("compile --model deepfm")
    kernels = files_in(user.home / ".cache")
    printed = user.sparseloom("demo --out demo").stdout
    ours, best = map(float, re.findall(r"AUC.* (0\.\d{4})", printed))
    check(best - 0.04 < ours < best, f"the demo reaches an AUC of {ours} where {best} is possible")
    check("<svg" in (user.folder / "demo/model/report.html").read_text(), "its report has charts")

    scores = json.loads(user.sparseloom("eval demo/model demo/test.csv --json").stdout)
    check(round(scores["auc"], 4) == ours, "another process loads the model and scores it alike", scores)
    compiled_since = set(files_in(user.home / ".cache")) - set(kernels)
    check(kernels and not compiled_since, "compile left all their kernels in the user's cache folder", compiled_since)

    manifests = [json.loads(path.read_text()) for path in user.folder.glob("demo/model/checkpoints/*/manifest.json")]
    versions = {user.sparseloom("--version").stdout.split()[1], *(it["environment"]["sparseloom"] for it in manifests)}
    check(manifests and versions == {version}, f"the wheel, --version and the manifest say {version}", versions)


def check_extras(user: User, extras: list[str]) -> None:
    tried = {extra for extra, _ in NEEDING_AN_EXTRA} | set(IMPORTS_NEEDING_AN_EXTRA)
    check(tried == set(extras) - {"dev"}, "every extra is tried without its packages", extras)
    delta_log = user.folder / "delta-table/_delta_log"
    delta_log.mkdir(parents=True)
    (delta_log / f"{0:020}.json").write_text("{}")
    (delta_log.parent / "part-0.parquet").write_text("PAR1")
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        for extra, line in NEEDING_AN_EXTRA:
            error = user.sparseloom(line.format(address=f"127.0.0.1:{unused.getsockname()[1]}"), code=2).stderr
            asks = re.fullmatch(rf"error: .* pip install 'sparseloom\[{extra}\]'\n", error)
            check(asks, f"{line.split()[0]} exits 2 with the command that installs [{extra}]", error)
    for extra, line in IMPORTS_NEEDING_AN_EXTRA.items():
        error = user.python(f"try:\n {line}\nexcept ImportError as error:\n print(error)")
        check(f"pip install 'sparseloom[{extra}]'" in error, f"an ImportError has the one for [{extra}]", error)


def check_without_a_cache(user: User) -> None:
    run("rm", "-r", user.home / ".cache")
    user.home.chmod(0o555)
    row = user.python("import sparseloom as sl; print(sl.Store().table('t', 2, init=sl.init.Constant(3)).pull(7))")
    check(row == "[3. 3.]\n" and not any(user.home.iterdir()), "kernels run where no cache can be written", row)


def main() -> None:
    with tempfile.TemporaryDirectory(prefix="sparseloom-wheel-") as folder:
        wheel = build(Path(folder))
        [metadata] = (email.message_from_bytes(it) for name, it in contents(wheel).items() if name.endswith("METADATA"))
        check_description(metadata.get_payload())
        user = User(Path(folder), wheel)
        check_demo(user, metadata["Version"])
        check_extras(user, metadata.get_all("Provides-Extra"))
        check_without_a_cache(user)


if __name__ == "__main__":
    main()

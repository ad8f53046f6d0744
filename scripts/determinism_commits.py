"""List the commits that may bear on determinism between two tags of a local PyTorch or TensorFlow checkout.

Read them before raising a pin in constraints.txt or a range in sparseloom.repro.determinism:

    python scripts/determinism_commits.py ~/src/pytorch v2.12.0 v2.13.0
"""

import argparse
import subprocess
import sys

WORDS = "determinis|reproducib|cublas_workspace|bitwise[ -](equal|identical)|atomic_?add|rng[ _]state|manual_seed"


def commits(checkout: str, old: str, new: str, *filters: str) -> list[str]:
    options = ["--reverse", "--no-merges", "--no-textconv", "--format=%h %as %s", "-i", "-E", *filters]
    command = ["git", "-C", checkout, "log", *options, "--end-of-options", f"{old}..{new}", "--"]
    result = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if result.returncode:
        print(f"error: can't list {old}..{new} in {checkout}. Are its tags fetched? {result.stderr}", file=sys.stderr)
        sys.exit(2)
    return result.stdout.splitlines()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("checkout")
    parser.add_argument("old", help="The tag that is pinned now.")
    parser.add_argument("new")
    parser.add_argument("--diffs", action="store_true", help="Search changed lines as well as messages. Slow.")
    given = parser.parse_args()
    span = given.checkout, given.old, given.new
    found = set(commits(*span, f"--grep={WORDS}")) | set(commits(*span, f"-G{WORDS}") if given.diffs else ())
    everything = commits(*span)
    for line in everything:
        if line in found:
            print(line)
    print(f"{len(found)} of {len(everything)} commits from {given.old} to {given.new}.", file=sys.stderr)


if __name__ == "__main__":
    main()

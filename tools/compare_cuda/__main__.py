"""Says which catalogued calls emit other CUDA than they did at a commit. It needs no GPU and no NVRTC.

Run it from the repository's root: python -m tools.compare_cuda main
"""

from __future__ import annotations

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from tilewright.runtime.files import write_atomically
from tools.compare_cuda import differences

ROOT = Path(__file__).parents[2]


def _output(*command: str | Path, folder: Path = ROOT, input: bytes | None = None) -> bytes:
    path = os.pathsep.join(str(folder / part) for part in ("src", "tests"))
    environment = os.environ | {"PYTHONPATH": path}
    done = subprocess.run(command, cwd=folder, env=environment, input=input, stdout=subprocess.PIPE)
    if done.returncode:
        sys.exit(f"failed: {' '.join(map(str, command))}")
    return done.stdout


def _list(folder: Path, pattern: str) -> bytes:
    return _output(sys.executable, "-m", "tools.compare_cuda.listing", pattern, folder=folder)


def _list_commit(revision: str, pattern: str) -> bytes:
    """A whole listing is kept in the repository's git directory, which its worktrees share."""
    commit = _output("git", "rev-parse", "--verify", "--end-of-options", f"{revision}^{{commit}}").decode()
    git_directory = ROOT / _output("git", "rev-parse", "--git-common-dir").decode().strip()
    cached = git_directory / "compare-cuda" / f"{commit.strip()}.json"
    if cached.exists():
        return cached.read_bytes()
    with tempfile.TemporaryDirectory() as folder:
        _output("tar", "-x", "-C", folder, input=_output("git", "archive", cached.stem))
        text = _list(Path(folder), pattern)
    if not pattern:
        cached.parent.mkdir(exist_ok=True)
        write_atomically(cached, text)
    return text


def listing_of(revision: str | None, pattern: str) -> dict[str, str]:
    text = _list_commit(revision, pattern) if revision else _list(ROOT, pattern)
    return {label: source for label, source in json.loads(text).items() if re.search(pattern, label)}


def main() -> int:
    parser = argparse.ArgumentParser("python -m tools.compare_cuda", description=__doc__.splitlines()[0])
    parser.add_argument("old", help="a commit")
    parser.add_argument("new", nargs="?", help="another commit; by default, the working tree")
    parser.add_argument("-k", default="", metavar="REGEX", help="only the calls whose labels match")
    parser.add_argument("--diff", action="store_true", help="show the lines that differ")
    options = parser.parse_args()
    old, new = (listing_of(revision, options.k) for revision in (options.old, options.new))
    if not old and not new:
        sys.exit(f"no call matches {options.k!r}")
    found = differences.compare(old, new)
    for verdict in ("changed", "removed", "added"):
        for label in getattr(found, verdict):
            print(f"{verdict}: {label}")
            if options.diff and verdict == "changed":
                print(differences.diff(old[label], new[label]))
    print(", ".join(f"{len(labels)} {verdict}" for verdict, labels in found._asdict().items()))
    return 1 if found.changed or found.removed else 0


sys.exit(main())

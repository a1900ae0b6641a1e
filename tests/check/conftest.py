import json
import textwrap
from dataclasses import dataclass
from pathlib import Path

import pytest

from tilewright import cli

HEAD = """import os, sys, threading, time
import torch, torch.nn.functional as F
from torch import nn
import tilewright as tw
"""


def model_source(name, forward, init="", top="", arguments="x"):
    """A forward of one line without `return` is an expression."""
    forward = textwrap.dedent(forward).strip()
    forward = forward if "return" in forward else f"return {forward}"
    init, forward = (textwrap.indent(textwrap.dedent(x).strip(), " " * 8) for x in (init, forward))
    return (
        f"{HEAD}{textwrap.dedent(top)}\nclass {name}(nn.Module):\n"
        f"    def __init__(self):\n        super().__init__()\n{init}\n"
        f"    def forward(self, {arguments}):\n{forward}\n"
    )


class Files:
    def __init__(self, folder):
        self.folder = folder

    def write(self, name, text):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        return path

    def reference(self, forward, inputs="torch.randn(33, 70)", name="reference.py", **parts):
        tail = f"def get_init_inputs():\n    return []\ndef get_inputs():\n    return [{inputs}]\n"
        return self.write(name, model_source("Model", forward, **parts) + tail)

    def candidate(self, forward, name="candidate.py", **parts):
        return self.write(name, model_source("ModelNew", forward, **parts))


@dataclass
class Outcome:
    status: int
    shown: str
    root: Path

    def __post_init__(self):
        is_written = self.root and "Verdict:" in self.shown
        self.report = json.loads((self.root / "report.json").read_text()) if is_written else None

    @property
    def pair(self):
        return self.report["pairs"][0]

    @property
    def parts(self):
        return {part["name"]: part for check in self.pair["checks"] for part in check["parts"]}

    @property
    def verdict_line(self):
        return self.shown.partition("Verdict: ")[2].partition("\n")[0]

    def passes(self):
        assert self.status == 0 and self.report["verdict"] == "pass", self.shown
        return self

    def ends(self, status, *words):
        assert self.status == status, self.shown
        assert all(word in self.pair["cause"] for word in words), self.pair["cause"]
        return self

    def fails(self, *words):
        return self.ends(1, *words)


@pytest.fixture
def files(tmp_path):
    return Files(tmp_path)


@pytest.fixture
def command(tmp_path, capsys):
    """Runs `tilewright check` in this process, so that all tests share one fork server."""

    def command(*words, root=tmp_path / "run"):
        with pytest.raises(SystemExit) as ended:
            cli.main(["check", *map(str, words), *(["--run-root", str(root)] if root else [])])
        return Outcome(ended.value.code, "".join(capsys.readouterr()), root)

    return command


@pytest.fixture
def check(command, files):
    """Runs one check by name: on the CPU, unless `gpu` is true."""

    def check(reference, candidate, name="correctness", *options, gpu=False, **config):
        if config:
            options += ("--check-config", files.write("config.json", json.dumps(config)))
        options += () if gpu else ("--cpu",)
        return command(
            "deterministic-test", name, "--reference", reference, "--candidate", candidate, *options
        )

    return check

"""A block under `<!-- from WHERE -->` is an excerpt of a file, or of a stage of the compiled GEMM."""

import functools
import re
from pathlib import Path

import pytest
import torch

from tilewright.kernels.matmul import matmul

ROOT = Path(__file__).parent.parent
EXCERPT = re.compile(r"^<!-- from (\S+) -->\n```\w+\n(.*?)^```$", re.MULTILINE | re.DOTALL)
EXCERPTS = [x for page in sorted(ROOT.glob("docs/*.md")) for x in EXCERPT.findall(page.read_text())]


@functools.cache
def compiled():
    return matmul.compile(*[torch.empty(4096, 4096, dtype=torch.bfloat16, device="meta")] * 3)


def plain(text):
    """Without indentation, the IR's line numbers, and the numbers that tell generated names apart."""
    text = re.sub(r"(%[a-z]+)\d+\b|\b([a-z]+)\d+(?=_\b)|  # line \d+", r"\1\2", text)
    return [line.strip() for line in text.splitlines()]


def first_missing(excerpt, text):
    """A line of `...` stands for any lines, and `...` within a line for any part of it."""
    lines, runs = plain(text), re.split(r"(?m)^ *\.\.\.\n", excerpt)
    at = 0
    for run in filter(None, map(plain, runs)):
        patterns = [".*".join(re.escape(part.strip()) for part in line.split("...")) for line in run]
        starts = range(at, len(lines) - len(run) + 1)
        at = next((i + len(run) for i in starts if all(map(re.fullmatch, patterns, lines[i:]))), None)
        if at is None:
            return run
    return None


@pytest.mark.parametrize(("where", "excerpt"), EXCERPTS, ids=[where for where, _ in EXCERPTS])
def test_excerpt_is_true(where, excerpt):
    text = (ROOT / where).read_text() if "/" in where else getattr(compiled(), where)
    assert first_missing(excerpt, text) is None


def test_every_stage_is_shown():
    assert {"ir", "scheduled_ir", "source", "ptx"} <= {where for where, _ in EXCERPTS}


@pytest.mark.parametrize("excerpt", ["b\n...\na\n", "a\nc\n", "a ... x\n"])
def test_a_false_excerpt_is_found(excerpt):
    assert first_missing(excerpt, "a\nb\nc\n")

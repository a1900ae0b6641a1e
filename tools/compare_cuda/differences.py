"""Compares two listings of CUDA source, without regard to names and comments."""

from __future__ import annotations

import difflib
import re
from typing import NamedTuple

_COMMENT = re.compile(r"\s*//.*")
_HELPER = re.compile(r"\bDEVICE .*?[ *](\w+)\(")
_HOST_PROGRAM = re.compile(r"^(?=def run\()", re.MULTILINE)  # it follows each module's source
_WORD = re.compile(r'"[^"\n]*"|\b[A-Za-z_]\w*')  # a string is one word: PTX inside it names no helper
# The emitter ends each of the author's names with `_`, and starts each function's with `tw_`.
_GENERATED = re.compile(r"tw_\w+|[A-Za-z]\w*_(parity|parities)?")


def normalised(source: str) -> str:
    """Without comments, and with each module's values, helpers and functions numbered as they appear."""
    return "\n".join(map(_normalised_module, re.split(_HOST_PROGRAM, source)))


def _normalised_module(source: str) -> str:
    source = _COMMENT.sub("", source)
    helpers, numbers = set(_HELPER.findall(source)), dict[str, int]()

    def numbered(match: re.Match[str]) -> str:
        is_name = match[0] in helpers or _GENERATED.fullmatch(match[0])
        return f"${numbers.setdefault(match[0], len(numbers))}" if is_name else match[0]

    return "\n".join(line for line in _WORD.sub(numbered, source).splitlines() if line.strip())


class Comparison(NamedTuple):
    same: list[str]
    changed: list[str]
    removed: list[str]
    added: list[str]


def compare(old: dict[str, str], new: dict[str, str]) -> Comparison:
    """A label that only one side has counts as the same if the other side has its code under a new label."""
    old, new = ({label: normalised(text) for label, text in side.items()} for side in (old, new))
    only_old, only_new = ({k: v for k, v in a.items() if k not in b} for a, b in ((old, new), (new, old)))
    changed = [label for label in old if label in new and old[label] != new[label]]
    removed = [label for label, text in only_old.items() if text not in only_new.values()]
    added = [label for label, text in only_new.items() if text not in only_old.values()]
    return Comparison([label for label in old if label not in changed + removed], changed, removed, added)


def diff(old: str, new: str) -> str:
    """The lines that differ. The numbers of names are hidden if possible: one new name shifts them all."""
    sides = [normalised(old), normalised(new)]
    blank = [re.sub(r"\$\d+", "$", text) for text in sides]
    before, after = (text.splitlines() for text in (sides if blank[0] == blank[1] else blank))
    return "\n".join(list(difflib.unified_diff(before, after, lineterm=""))[2:])

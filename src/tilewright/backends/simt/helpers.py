"""Reads the helpers of a GPU dialect from its header files."""

from __future__ import annotations

import functools
import re
from pathlib import Path

from tilewright.backends.helpers import HelperSet, code_of

FLOAT8 = Path(__file__).with_name("float8.h")
_DEFINES = re.compile(
    r"#define (\w+)|typedef [^;]* (\w+);|struct (?:\S*align\S*\(.*?\)+ )?(\w+) \{|char (\w+)\[|(\w+)\("
)


@functools.cache
def _read(file: Path) -> dict[str, str]:
    """A file's helpers by name. Blank lines separate them, and the first paragraph is about the file."""
    found = {}
    for text in file.read_text().strip().split("\n\n")[1:]:
        head = re.sub(r"__align__\(\d+\)|typename Bits<\S*", "", code_of(text))
        match = _DEFINES.search(re.sub(r"struct +", "struct ", head))
        assert match is not None, text
        found[next(filter(None, match.groups()))] = text
    return found


class Helpers(HelperSet):
    """The helpers of one module: those of `common.h`, and of the dialect's own files."""

    def __init__(self, *files: Path) -> None:
        files = Path(__file__).with_name("common.h"), *files
        super().__init__({name: text for file in files for name, text in _read(file).items()})

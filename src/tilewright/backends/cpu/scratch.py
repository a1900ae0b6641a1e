"""Lays out a function's arrays in its thread's scratch memory. Those never alive together overlap."""

from __future__ import annotations

import re
from collections.abc import Mapping

from tilewright.ir.integers import round_up

_ALIGNMENT = 64  # a cache line, and the widest vector


def placeholder(name: str) -> str:
    return f"@{name}@"


def lay_out(lines: list[str], sizes: Mapping[str, int]) -> int:
    """Replaces the placeholders in `lines` by offsets, and returns the bytes needed.

    An array lives from the first line that names it to the end of the last statement in that scope that does,
    so a use inside a loop keeps it for the whole loop.
    """
    spans: dict[str, tuple[int, int]] = {}
    is_code = [not line.lstrip().startswith("//") for line in lines]
    for number, line in enumerate(lines):
        for name in re.findall(r"\w+", line) if is_code[number] else ():
            if name in sizes:
                spans[name] = spans.get(name, (number,))[0], number
    offsets: dict[str, int] = {}
    alive: list[tuple[int, int, int]] = []  # first byte, last byte plus one, last line
    total = 0
    for name, (first, last) in spans.items():
        while last + 1 < len(lines) and _depth(lines[last + 1]) > _depth(lines[first]):
            last += 1
        alive = sorted(entry for entry in alive if entry[2] >= first)
        size, offset = round_up(sizes[name], _ALIGNMENT), 0
        for low, high, _ in alive:
            if offset + size <= low:
                break
            offset = high
        alive.append((offset, offset + size, last))
        offsets[name], total = offset, max(total, offset + size)
    for number, line in enumerate(lines):
        if is_code[number]:
            lines[number] = re.sub(r"@(\w+)@", lambda match: str(offsets[match[1]]), line)
    return total


def _depth(line: str) -> int:
    """Indentation, by which a closing brace still belongs to what it closes."""
    code = line.lstrip()
    return len(line) - len(code) + code.startswith("}")

"""Shows where an output went wrong: its worst elements, and a map of its tiles."""

from __future__ import annotations

import math

import torch

from tilewright.harness.compare import Comparison, distance, number
from tilewright.ir.integers import ceil_div, power_of_two

_WORST = 5
_MAP_ROWS, _MAP_COLUMNS = 16, 32
_LEGEND = ". right, x partly wrong, X all wrong, ? only NaN is wrong"


def explain(name: str, out: torch.Tensor, golden: torch.Tensor, comparison: Comparison) -> str:
    lines = [f"'{name}': {comparison.failure}"]
    if comparison.wrong is not None and comparison.wrong.any() and out.numel() > 1:
        lines += _worst(name, out, golden, comparison.wrong) + _tile_map(out, comparison.wrong)
    return "\n  ".join(lines)


def _worst(name: str, out: torch.Tensor, golden: torch.Tensor, wrong: torch.Tensor) -> list[str]:
    badness = torch.where(wrong, distance(out, golden).nan_to_num(math.inf), -1).flatten()
    places = badness.topk(min(_WORST, int(wrong.sum()))).indices.tolist()
    lines = ["the worst:"]
    for place in sorted(places, key=lambda place: (-float(badness[place]), place)):
        at = tuple(int(i) for i in torch.unravel_index(torch.tensor(place), out.shape))
        lines.append(f"  {name}{list(at)} is {number(out[at])} and should be {number(golden[at])}")
    return lines


def _tile_map(out: torch.Tensor, wrong: torch.Tensor) -> list[str]:
    """Leading axes fold into the rows. Cells are powers of two, as most tiles are, so their edges meet."""
    wrong = wrong.reshape(-1, wrong.shape[-1])
    is_nan = out.double().isnan().reshape(wrong.shape)
    height, width = _cell(wrong.shape[0], _MAP_ROWS), _cell(wrong.shape[1], _MAP_COLUMNS)
    lines = [f"in tiles of {height} x {width} ({_LEGEND}):"]
    for row, (band, nans) in enumerate(zip(wrong.split(height), is_nan.split(height), strict=True)):
        marks = map(_mark, band.split(width, 1), nans.split(width, 1))
        lines.append(f"  {row * height:>{len(str(len(wrong)))}} {''.join(marks)}")
    return lines


def _cell(size: int, max_cells: int) -> int:
    return power_of_two(ceil_div(size, max_cells))


def _mark(wrong: torch.Tensor, is_nan: torch.Tensor) -> str:
    if not wrong.any():
        return "."
    return "?" if is_nan[wrong].all() else "X" if wrong.all() else "x"

"""Chooses a tiling for each call, with no trial runs, and builds the kernel that has it."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import asdict, replace

import numpy as np

from tilewright import ir
from tilewright.ir.auto import USUAL_SIZE, Site
from tilewright.ir.integers import round_up
from tilewright.passes.auto import cpu, dots, streams
from tilewright.passes.auto.tiling import Array, Model, Table, Tiling, applies_to, split_axes
from tilewright.passes.auto.workload import Workload, workloads
from tilewright.passes.plain.split_loop import split_loops
from tilewright.passes.target import Chip

MAX_BUILDS = 12  # of one loop, as its rows run from 1 to `_MAX_ROWS`
MAX_TUNED = 64  # choices that are worth timing, of the hundreds that a loop without dots has
_MAX_ROWS = 8192
_MAX_REMEMBERED = 4096

Choice = tuple[Tiling, ...]  # one for each loop that has open sizes


def model_for(work: Workload, chip: Chip) -> Model:
    if chip.backend == "cpu":
        return cpu.MODEL
    return dots.model_for(work, chip) or streams.MODEL


def rounded(length: int) -> int:
    """Lengths that no tile tells apart, or that differ by a few hundredths, get one choice."""
    if length <= 16:
        return 1 << max(length - 1, 0).bit_length()
    return round_up(length, max(1 << max(length.bit_length() - 7, 0), 16))


def _rounded_rows(rows: int) -> int:
    return rounded(rows) if rows <= 256 else rounded(round_up(rows, 64 if rows <= 2048 else 128))


_ROWS = sorted({_rounded_rows(rows) for rows in [*range(1, 16), *range(16, _MAX_ROWS + 1, 16)]})
# Each doubling of the rows counts alike, but for the first few. Round numbers are met far more often.
_WEIGHTS = np.diff(np.log(np.array([0, *_ROWS]) + 16)) + [0.6 * ((n & -n) / n) ** 2 for n in _ROWS] * (
    np.minimum(np.array(_ROWS) / 16, 1)
)


class LoopChooser:
    def __init__(self, work: Workload, chip: Chip) -> None:
        self.work, self._model = work, model_for(work, chip)
        tilings = [x for x in self._model.tilings(work, chip) if work.is_alone or x.options == ir.Options()]
        self.table = Table(work, chip, list(dict.fromkeys(tilings)))
        # The rows, whose number changes most often, lie along the first axis that has an open size.
        self._rows = next((axis for axis in work.grid if axis.step.sizes), work.grid[0]).length
        self._menu = functools.lru_cache(_MAX_REMEMBERED)(self._menu_for)
        self._choose = functools.lru_cache(_MAX_REMEMBERED)(self._fastest)

    def choose(self, measures: Sequence[int]) -> Tiling:
        others = [*map(rounded, measures)]
        others[self._rows] = 0
        return self._choose(_rounded_rows(measures[self._rows]), *others)

    def ranked(self, measures: Sequence[int]) -> list[Tiling]:
        """The whole space, with the fastest for a call first."""
        times = self.estimates([*map(rounded, measures)])
        return [self.table.tilings[i] for i in np.argsort(times, kind="stable")]

    def estimates(self, measures: Sequence[Array]) -> Array:
        with np.errstate(over="ignore"):
            return self._model.estimate(self.table, measures)

    def _with_rows(self, rows: Array, others: Sequence[int]) -> list[Array]:
        return [rows if i == self._rows else x for i, x in enumerate(others)]

    def _fastest(self, rows: int, *others: int) -> Tiling:
        if rows <= _MAX_ROWS and len(self.table.tilings) > MAX_BUILDS:
            return self._menu(others)[rows]
        return self.table.tilings[int(np.argmin(self.estimates(self._with_rows(rows, others))))]

    def _menu_for(self, others: tuple[int, ...]) -> dict[int, Tiling]:
        """For each number of rows, the best of the few tilings that lose least over all of them."""
        times = self.estimates(self._with_rows(np.array(_ROWS, float)[:, None], others))
        times = np.broadcast_to(np.minimum(times, 1e30), (len(_ROWS), len(self.table.tilings)))
        losses = np.minimum(times / times.min(1, keepdims=True) - 1, 1e3)
        losses = (
            _WEIGHTS[:, None] * losses * (1 + 20 * losses)
        )  # one large loss is worse than many small ones
        menu: list[int] = []
        # The first picks are compromises, so each is made again once the others are there.
        for _ in range(2 * MAX_BUILDS):
            menu = menu[1 - MAX_BUILDS :]
            least = losses[:, menu].min(1, keepdims=True, initial=np.inf)
            menu.append(int(np.minimum(losses, least).sum(0).argmin()))
        return {n: self.table.tilings[menu[i]] for n, i in zip(_ROWS, times[:, menu].argmin(1), strict=True)}


class Chooser:
    """For a probe, on a chip. `host` computes the `measures` of a call, which are all that a choice needs."""

    def __init__(self, probe: ir.Kernel, chip: Chip) -> None:
        assert probe.auto
        self._probe_sizes = probe.auto.sizes
        found, host = workloads(probe)
        self.loops = [LoopChooser(work, chip) for work in found]
        self.measures = [loop.work.measures for loop in self.loops]
        needed = {x for measures in self.measures for x in measures}
        for op in reversed(host.ops):
            needed.update(op.operands if op.result in needed else ())
        self.host = [op for op in host.ops if op.result in needed]

    def choose(self, measures: Sequence[Sequence[int]]) -> Choice:
        return tuple(map(LoopChooser.choose, self.loops, measures))

    def offers(self, choice: Choice) -> bool:
        """A choice for other arguments may have other sizes, or split what cannot be split here."""
        return len(choice) == len(self.loops) and all(map(applies_to, choice, (x.work for x in self.loops)))

    def space(self, measures: Sequence[Sequence[int]]) -> list[Choice]:
        """For a tuner: each loop's best, then each one's second best, and so on."""
        ranked = list(map(LoopChooser.ranked, self.loops, measures))
        count = max(map(len, ranked), default=0)
        return [tuple(own[i] if i < len(own) else own[0] for own in ranked) for i in range(count)]

    def sizes(self, choice: Choice) -> list[dict[Site, int]]:
        """For the front end's build, and for a second build if a loop is split."""
        sites = list(self._probe_sizes)
        sizes = {site: min(size, USUAL_SIZE) for site, size in self._probe_sizes.items()}
        for loop, tiling in zip(self.loops, choice, strict=True):
            sizes |= {sites[i]: n for i, n in zip(loop.work.sizes, tiling.sizes, strict=True)}
        splits = [x.split for x in choice if x.split]
        return [sizes, sizes | {sites[i]: n for x in splits for i, n in x.sizes}][: 1 + bool(splits)]

    def finish(self, choice: Choice, kernel: ir.Kernel, finishing: ir.Kernel | None = None) -> ir.Kernel:
        """Takes the builds with those sizes, and applies the rest of the choice."""
        pairs = list(zip([x.work for x in self.loops], choice, strict=True))
        if finishing:
            splits = {work.op.location: (x.split, split_axes(work, x.split)) for work, x in pairs if x.split}
            kernel = split_loops(kernel, finishing, splits)
        auto = ir.Auto(
            self.sizes(choice)[0],
            frozenset(work.op.location for work, x in pairs if x.is_transposed),
            max((x.max_stages for x in choice if x.max_stages), default=None),
            tuple(note for work, x in pairs for note in _notes(work, x, list(self._probe_sizes))),
        )
        given = {name: x for name, x in asdict(kernel.options).items() if x}
        return replace(
            kernel, options=replace(choice[0].options if choice else kernel.options, **given), auto=auto
        )


def _notes(work: Workload, tiling: Tiling, sites: Sequence[Site]) -> list[tuple[ir.Location | None, str]]:
    sizes: dict[ir.Location | None, list[int]] = {}
    for i, size in zip(work.sizes, tiling.sizes, strict=True):
        sizes.setdefault(sites[i][0], []).append(size)
    notes = [(at, f"tw.auto chose tiles of {ir.format_shape(tuple(x))}") for at, x in sizes.items()]
    extras = [f"{name}={x}" for name, x in asdict(tiling.options).items() if x]
    extras += ["dots computed as their transposes"] * tiling.is_transposed
    notes[0] = notes[0][0], ", ".join([notes[0][1], *extras])
    if tiling.split and work.accumulation:
        text = f"split to fill up to {tiling.split.blocks} blocks; a second launch folds their parts in order"
        notes.append((work.accumulation.loop.location, text))
    return notes

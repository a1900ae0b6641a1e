"""Finds the loads of a `parallel` loop that can become asynchronous copies, which start iterations early.

Such a load feeds only MMAs, directly or through an operand prologue. It reads a tensor that the loop never
writes, and has an address that follows from scalars which a producer can compute for itself.
"""

from __future__ import annotations

import itertools
from dataclasses import replace

from tilewright import ir
from tilewright.ir.ops import ELEMENTWISE, is_pure
from tilewright.passes.analysis import tma
from tilewright.passes.analysis.aliasing import groups_touched
from tilewright.passes.analysis.operand_prologue import operand_prologue
from tilewright.passes.expand.lower_dot import padded_shape
from tilewright.passes.layout import mma
from tilewright.passes.remarks import Miss, Misses
from tilewright.passes.schedule.async_loads import AsyncLoad, BufferGroup, PrologueLoad, squeezed

NESTED_DOT = Miss(
    "A dot is inside a branch or an inner loop.",
    "Loop over only the steps that are taken, as `for i in range(count)` with `k = steps[i]` does.",
)
_NO_DOT = Miss(
    "Loads are copied ahead only in a loop with a dot. Here, only the SM's other blocks hide their latency.",
    "If the grid has few tiles, make them smaller, or fill a ring with `tw.copy_async` in a `tw.launch`.",
)
_WHILE = Miss(
    "It is in a `while` loop or a loop with `break`, whose iterations are not known ahead.",
    "Work out the number of iterations first, and use `for` without `break`.",
)
_COPIED_TWICE = Miss(
    "This tile is copied a second time, since a stage serves only one side of a dot, transposed or not.",
    "At the explicit level, one stage can serve every MMA.",
)
_FROM_TILE = Miss(
    "a number that is computed from a tile.", "Compute that number in an earlier kernel, and load it here."
)
_OWN_LOAD = "Give each use a load of its own: index the tensor at each, without `.copy()`."


class LoadPlan:
    """The asynchronous loads of a `parallel` loop, and the scalar work that a producer needs for them."""

    def __init__(
        self, loop: ir.Op, warps: int, cores: mma.TensorCores, no_biases: Miss | None = None
    ) -> None:
        """`no_biases` says why tiles that are added to a dot get no ring, if they get none."""
        self.loop, self._no_biases = loop, no_biases
        self.warps, self.cores = warps, cores
        self.users = ir.users_of(loop.body)
        self.parents = {
            op: (owner, block) for owner in loop.walk() for block in owner.blocks for op in block.ops
        }
        self.written = groups_touched([loop], written=True)
        self.computable: set[ir.Op] = set()
        self.misses = Misses()
        # The values that a producer cannot compute. Each reason is the end of "... depends on".
        self._unknown: dict[ir.Value, Miss] = {}
        self.groups: list[BufferGroup] = []
        self._scan(loop.body)
        # Only the rings of the deepest loops are worth more than one stage.
        deepest = max((len(self.ancestors(group.first)) for group in self.groups), default=0)
        for group in self.groups:
            group.is_innermost = len(self.ancestors(group.first)) == deepest

    def ancestors(self, op: ir.Op) -> list[ir.Op]:
        """The operations around `op`, innermost first, inside the loop."""
        owner = self.parents[op][0]
        return [] if owner is self.loop else [owner, *self.ancestors(owner)]

    def loop_around(self, op: ir.Op) -> ir.Op:
        return next((x for x in self.ancestors(op) if x.name != "if"), self.loop)

    def _scan(self, block: ir.Block, around: Miss | None = None) -> None:
        """`around` says why a producer cannot follow the control flow into the block."""
        for op in block.ops:
            if op.blocks:
                for result, flows, arg in ir.carried(op):
                    name = next((f"`{x.name}`" for x in (result, *flows) if x.name), "a variable")
                    self._unknown[result] = self._unknown[arg or result] = Miss(
                        f"{name}, which a loop or a branch assigns.",
                        "Compute it from the loop's own variable, as `for k in tw.tiles(K, 64)` does.",
                    )
                steering = op.operands[: 3 if op.name == "for" else 1]
                miss = _WHILE if op.name == "while" else self._depends("The control flow around it", steering)
                for inner in op.blocks:
                    self._scan(inner, around or miss)
            elif any(x.is_tile for x in op.results):
                self._unknown |= dict.fromkeys(op.results, _FROM_TILE)
                if op.name == "load" and (miss := around or self._make_async(op, block)):
                    self._note_synchronous(op, miss)
            elif source := next(filter(None, map(self._unknown.get, op.operands)), self._side_effect(op)):
                self._unknown |= dict.fromkeys(op.results, source)
            elif not around:
                self.computable.add(op)

    def _depends(self, subject: str, values: list[ir.Value]) -> Miss | None:
        source = next(filter(None, map(self._unknown.get, values)), None)
        return source and replace(source, reason=f"{subject} depends on {source.reason}")

    def _side_effect(self, op: ir.Op) -> Miss | None:
        if is_pure(op.name) or (op.name == "load" and not groups_touched([op]) & self.written):
            return None
        return Miss("memory that the loop also writes.", "Keep what it reads in a tensor of its own.")

    def _note_synchronous(self, load: ir.Op, miss: Miss) -> None:
        loop = self.loop_around(load)
        dots = [op for op in loop.walk() if op.name == "dot"]
        if loop is self.loop:
            flow = self._flow(load) if dots else set()
            dots = [dot for dot in dots if not flow.isdisjoint(dot.operands[:2])]
        elif not dots:
            self.misses.note(loop, "stages", _NO_DOT)
        # Only a matrix that a dot waits for is worth an asynchronous copy.
        if dots and sum(size > 1 for size in load.result.shape) > 1:
            self.misses.note(load, "async", miss)

    def _flow(self, load: ir.Op) -> set[ir.Value]:
        """The tiles that follow from a load without passing through a dot."""
        found = {load.result}
        for op in self.loop.body.walk():
            if op.name != "dot" and not found.isdisjoint(op.operands):
                found.update(op.results)
        return found

    def _make_async(self, load: ir.Op, block: ir.Block) -> Miss | None:
        """Gives the load a place in a buffer group, or says why it has none."""
        if ir.View.of(load.operands[0]).is_gather:
            return tma.GATHER
        if miss := self._depends("Its address", load.operands):
            return miss
        if self._side_effect(load):
            return Miss(
                "The loop also writes this tensor, or one that overlaps it, so it cannot be read early.",
                "Write to another tensor, or keep the running value in a tile.",
            )
        if any(load in group.deferred for group in self.groups):
            return None  # it repeats a load of the same prologue
        operand = self._operand_load(load)
        copy = operand if isinstance(operand, AsyncLoad) else self._prologue_load(load, block)
        if isinstance(copy, AsyncLoad):
            self._join_group(copy, block)
            return None
        return operand if isinstance(operand, Miss) else copy

    def _operand_load(self, load: ir.Op) -> AsyncLoad | Miss | None:
        """None unless the load is itself an operand of a dot."""
        value, view = load.result, ir.View.of(load.operands[0])
        dots = [op for op in self.users[value] if op.name == "dot" and value in op.operands[:2]]
        if not dots:
            return None
        if not all(self.cores.supports(dot, self.warps) for dot in dots):
            return Miss("Its dot does not become an MMA; see the remark on that.")
        if other := next((op for op in self.users[value] if op not in dots), None):
            use = "transposed" if other.name == "transpose" else "used in another way"
            return Miss(
                f"The tile is also {use}, at {other.location}, so it must be in registers.", _OWN_LOAD
            )
        uses = [(dot, dot.operands.index(value)) for dot in dots]
        side, k = uses[0][1], dots[0].operands[2]
        shapes = {padded_shape(dot, side, self.warps, self.cores) for dot in dots}
        if len(shapes) > 1 or any(
            s != side or dot.operands[2] != k or dot.operands.count(value) > 1 for dot, s in uses
        ):
            return Miss("Its dots take it on different sides, or in different shapes.", _OWN_LOAD)
        # A K that is not the view's own must be known by the time that the stage is taken.
        if k != view.extents[1 - side] and any(dot.result.block is not value.block for dot in dots):
            return Miss("The length of K is decided in a loop or a branch after it.", _OWN_LOAD)
        copy = AsyncLoad(load, uses, ir.Type("shared", value.dtype, min(shapes)))
        if isinstance(spec := tma.tensor_map_spec(copy.source(view, ir.Builder())), Miss):
            return spec
        if spec.inner != 1 - side and not self.cores.can_transpose(value.dtype):
            return Miss(
                f"The tensor cores read {value.dtype} only with K as the contiguous axis.",
                "Pass the tensor with K contiguous.",
            )
        return copy

    def _prologue_load(self, load: ir.Op, block: ir.Block) -> PrologueLoad | Miss:
        view = ir.View.of(load.operands[0])
        if block is self.loop.body:
            return Miss("Outside an inner loop, only a tile that a dot takes unchanged is copied ahead.")
        source = squeezed(view)
        if len(source.shape) != 2 or 1 in source.shape:
            return Miss("Only a matrix is copied ahead.")
        if isinstance(spec := tma.tensor_map_spec(source), Miss):
            return spec
        stage = ir.Type("shared", view.base.dtype, source.shape)
        dots = [op for op in block.ops if op.name == "dot" and self.cores.supports(op, self.warps)]
        dots = [] if self.cores.is_exact else dots
        for dot, side in itertools.product(dots, (0, 1)):
            if load in (steps := operand_prologue(dot, side, self.users)):
                reached: list[ir.Op] = []
                for op in steps:
                    if op.operands == load.operands if op.name == "load" else _reads(op, reached):
                        reached.append(op)
                return PrologueLoad(load, [], stage, dot, reached)
        if not any(self._meets(load, dot) for dot in dots):
            if any(not self._flow(load).isdisjoint(dot.operands[3:]) for dot in dots):
                return Miss("It becomes the accumulator that a dot starts from, which is not copied ahead.")
            return Miss(
                "A tile is copied ahead only if it makes one operand of an MMA and nothing else, "
                "or is combined with an MMA's result."
            )
        return self._no_biases or PrologueLoad(load, [], stage, load, [load])

    def _meets(self, load: ir.Op, dot: ir.Op) -> bool:
        """Whether a tile is combined, element by element, with a dot of its shape that was just made."""

        def reach(start: ir.Op) -> set[ir.Op]:
            found = {start}
            for op in self.parents[load][1].ops:
                if op.name in ELEMENTWISE and any(x.op in found for x in op.operands):
                    found.add(op)
            return found

        return load.result.shape == dot.result.shape and bool(reach(load) & reach(dot))

    def _join_group(self, copy: AsyncLoad, block: ir.Block) -> None:
        holders = {op for dot in copy.dots for op in (dot, *self.ancestors(dot))}
        users = [op for op in block.ops if op in holders]
        first, last = users[0], users[-1]
        so_far = block.ops[: block.ops.index(first) + 1]
        twins = [
            (group, x)
            for group in self.groups
            if group.first in so_far
            for x in group.copies
            if copy.repeats(x)
        ]
        if twins:
            group, twin = twins[0]
            twin.uses.extend(copy.uses)
            group.repeats.append(copy.load)
        else:
            if any(copy.covers(x) for group in self.groups for x in group.copies):
                self.misses.note(copy.load, "stages", _COPIED_TWICE)
            if not any(group.first is first for group in self.groups):
                self.groups.append(BufferGroup(block, first, last))
            group = next(group for group in self.groups if group.first is first)
            group.copies.append(copy)
        group.last = max(group.last, last, key=block.ops.index)

    def overlapped_dots(self, loop: ir.Op) -> list[ir.Op] | Miss:
        """The loop's dots, if each can still be running when its next iteration starts."""
        dots = [op for op in loop.walk() if op.name == "dot"]
        if loop.name != "for" or not dots or not all(dot in loop.body.ops for dot in dots):
            return NESTED_DOT
        in_rings = {use for group in self.groups for copy in group.copies for use in copy.uses}
        for dot, side in itertools.product(dots, (0, 1)):
            if (dot, side) not in in_rings:
                return Miss(
                    f"The {('left', 'right')[side]} operand of the dot at {dot.location} is loaded "
                    "synchronously or computed, so it has no stage to wait in."
                )
        accumulating = []
        for arg, following in zip(loop.body.args[1:], loop.body.yields, strict=True):
            chain, value = [], arg
            while (
                len(users := self.users[value]) == 1 and users[0] in dots and users[0].operands[3:] == [value]
            ):
                chain.append(users[0])
                value = users[0].result
            accumulating += chain if value is following and self.users[value] == [loop] else []
        if (needed := next((dot for dot in dots if dot not in accumulating), None)) is None:
            return dots
        if needed.operands[0].dtype.is_float and needed.operands[0].dtype.itemsize == 1:
            return Miss(
                "Each dot of 8-bit floats is added outside the tensor cores, which keep too few bits."
            )
        return Miss(
            f"The dot at {needed.location} does more than accumulate: each iteration needs its result.",
            "If the maths allows, write only `acc += a @ b` in the loop, and do the rest after it.",
        )

    def dependents(self, axis: int) -> set[ir.Value]:
        """The values that may differ between tiles along an axis of the loop."""
        tainted = {self.loop.body.args[axis]}
        for _ in range(2):  # the second round follows values around loops
            for op in self.loop.body.walk():
                if any(x in tainted for inner in op.walk() for x in inner.inputs()):
                    tainted.update(op.results)
                    tainted.update(op.blocks[0].args[op.name == "for" :] if op.blocks else ())
        return tainted

    def shared_along(self, axis: int) -> list[AsyncLoad]:
        """The copies that neighbouring tiles along an axis can share by multicast.

        None unless those neighbours take the same path, and a tile past the grid's edge does nothing.
        """
        start, size, tainted = self.loop.body.args[axis], self.loop.operands[axis], self.dependents(axis)

        def is_empty_past_edge(view: ir.Value) -> bool:
            clips = [extent.made_by("extent") for extent in ir.View.of(view).extents]
            return any(clip and clip.operands == [start, size] for clip in clips)

        for op in self.loop.body.walk():
            steering = op.operands[: 3 if op.name == "for" else 1] if op.blocks else []
            if op.name in ("while", "check", "print", "breakpoint") or tainted.intersection(steering):
                return []
            for view, writes in ir.accesses(op):
                if (writes or view in tainted) and not is_empty_past_edge(view):
                    return []
        return [copy for group in self.groups for copy in group.copies if copy.load.result not in tainted]


def _reads(op: ir.Op, others: list[ir.Op]) -> bool:
    return any(x.op in others for x in op.operands)

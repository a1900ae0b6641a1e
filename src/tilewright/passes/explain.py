"""Reads the remarks off a lowered kernel. It knows the explicit level, and none of the scheduler's patterns.

The operations of the final IR are matched with the author's by their locations.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator

from tilewright import ir
from tilewright.passes.analysis import atomics, tma
from tilewright.passes.layout import tma_boxes, vectors
from tilewright.passes.layout.cluster_tiles import spread_in
from tilewright.passes.layout.fma import FmaCores
from tilewright.passes.layout.mma import EXACT_FLOAT32
from tilewright.passes.layout.plan import roles_of
from tilewright.passes.layout.register_layouts import WARP
from tilewright.passes.pipeline import Lowered
from tilewright.passes.remarks import Kind, Miss, Remark, dot_sizes, remark, tensor_name

_LOOPS = ("for", "while")
_CUT_SHORT = Miss(
    "An MMA reads an operand from registers as it runs, and the next iteration would reuse those.",
    "Put the operand in shared memory.",
)
_RAGGED = Miss(
    "A whole tile meets one that the end of a loop may clip, and the arguments do not tell whether it does.",
    "Cut the whole one too, as in acc[..., :len(k)] += x[m, k], or shape it by the span.",
)
_NO_NEIGHBOURS = Miss(
    "No thread holds two neighbouring elements, since the tile has the layout of a dot or of another access.",
    "Mend first the other loads and stores of this tile that go element by element, if there are any.",
)
# Why a tile changes threads, by the operation that needed it to.
_TRIPS = {
    "load": ("to be read in the tensor's order", ""),
    "store": ("to be written in the tensor's order", ""),
    "atomic": ("for an atomic", ""),
    "slice": ("to be sliced", "Load or compute the parts as tiles of their own."),
    "reshape": ("to be reshaped", "Reshape the tensor, and load the tile in its new shape."),
    "exchange": ("for a sort across warps", ""),
    "shared": ("to be indexed or joined", ""),
    "is_lead_warp": ("from the warpgroup that computes it to the others", ""),
    "mma": ("to reach the layout of an MMA", ""),
}


def explain(lowered: Lowered) -> Iterator[Remark]:
    source = _Source(lowered.plain)
    yield from lowered.remarks
    for launch in (x for x in lowered.plans if x.attrs.get("for_tiles") != "many"):
        yield from _Launch(lowered, launch, source).remarks()


def _key(op: ir.Op) -> tuple[ir.Location | None, str]:
    return op.location, tensor_name(op)


class _Source:
    """The author's loops and dots, by what the operations of the final IR keep of them."""

    def __init__(self, kernel: ir.Kernel) -> None:
        self.dots = {op.location: op for op in kernel.body.walk() if op.name == "dot"}
        self.loop_around: dict[tuple[ir.Location | None, str], ir.Op] = {}
        self.grid_around: dict[tuple[ir.Location | None, str], ir.Op] = {}
        firsts: dict[ir.Location | None, ir.Op] = {}
        for grid in (op for op in kernel.body.walk() if op.name in ("parallel", "launch")):
            self.grid_around |= dict.fromkeys(map(_key, grid.body.walk()), grid)
            # Inner loops come later, and win. One at a dot's location, or at none, is the compiler's own.
            loops = [op for op in grid.walk() if op.name in _LOOPS and op.location]
            for loop in (op for op in loops if op.location not in self.dots):
                first = firsts.setdefault(loop.location, loop)  # unrolling repeats a loop
                self.loop_around |= dict.fromkeys(map(_key, loop.body.walk()), first)


class _Launch:
    def __init__(self, lowered: Lowered, launch: ir.Op, source: _Source) -> None:
        self._launch, self._source, self._plan = launch, source, lowered.plans[launch]
        self._debug, self._why = lowered.debug, lowered.misses.why
        self._cores, self._has_copies = lowered.chip.tensor_cores, lowered.chip.max_stages > 0
        self._roles = {op: role for role in roles_of(launch) for op in role.body.walk()}
        self._copied = {ir.View.of(op.operands[1]).base for op in self._roles if op.name == "copy_in"}
        # The loops in which an MMA stays in flight past a wait, and all that runs beside it there.
        self._overlapping = [
            loop
            for loop in self._roles
            if loop.name in _LOOPS and self._cores.is_asynchronous
            if any(op.name == "mma_wait" and op.attrs["pending"] for op in _own_ops(loop))
        ]
        self._in_turns = {
            loop.location
            for loop in self._roles
            if loop.name in _LOOPS
            if any(op.name == "turn_wait" for op in loop.body.ops)
        }
        # The wait that the compiler adds to a loop's end has the loop's location.
        self._cut_short = {
            loop.location
            for loop in self._overlapping
            if any(op.name == "mma_wait" and op.location == loop.location for op in loop.body.ops)
        }
        self._beside_mmas = {
            op.location for x in self._overlapping for op in _own_ops(x) if op.name == "copy_out"
        }
        for block in (block for op in self._roles for block in op.blocks):
            is_running = False
            for op in block.ops:
                is_running = op in self._overlapping or (is_running and op.name != "mma_wait")
                inside = _own_ops(op) if op.name == "if" else [op]
                self._beside_mmas.update(x.location for x in inside if is_running and x.name == "copy_out")

    def remarks(self) -> Iterator[Remark]:
        grids: dict[ir.Op, None] = {}
        loops: dict[ir.Op, list[ir.Op]] = defaultdict(list)
        found = []
        for op in self._roles:
            if one := self._operation(op):
                found.append(one)
                if grid := self._source.grid_around.get(_key(op)):
                    grids[grid] = None
                if loop := self._source.loop_around.get(_key(op)):
                    loops[loop].append(op)
        yield from map(self._grid, grids)
        yield from (self._loop(loop, ops) for loop, ops in loops.items())
        yield from found

    def _operation(self, op: ir.Op) -> Remark | None:
        if op.name in ("copy_in", "copy_out"):
            return self._copy(op)
        if op.name in ("load", "store", "atomic") and op.operands[0].shape and tensor_name(op):
            return self._access(op)
        if op.name == "mma":
            return self._mma(op)
        if op.name == "check" and "always" in op.attrs:
            return remark(
                op.location, "kernel", "checked", "each call waits for the GPU to check this", _RAGGED
            )
        if op.name == "for" and (dot := self._source.dots.get(op.location)):
            miss = self._cores.refusal(dot, self._roles[op].attrs["warps"])
            text = f"{dot_sizes(dot)}, as a loop of FMAs on operands in shared memory, without tensor cores"
            return remark(op.location, "dot", "fma", text, miss) if miss else None
        if op.name == "shared" and "scratch" in op.attrs:
            return self._trip(op)
        if op.name == "reduce" and op in self._plan.scratch and op.result.dtype.is_float:
            return remark(op.location, "shared", "reduce", "warps combine a reduction through shared memory")
        if op.name in ("scan", "fold") and op in self._plan.scratch:
            what = "a scan" if op.name == "scan" else "a reduction"
            return remark(op.location, "shared", "reduce", f"warps combine {what} through shared memory")
        return None

    def _grid(self, grid: ir.Op) -> Remark:
        roles = sorted(roles_of(self._launch), key=self._launch.body.ops.index)
        if roles[1:]:
            parts = [f"{role.attrs['name']} ({_count(role.attrs['warps'], 'warp')})" for role in roles]
            how, text = "warp-specialised", f"warp-specialised as {', '.join(parts)}"
        else:
            how, text = "one role", f"blocks of {_count(roles[0].attrs['warps'], 'warp')}"
        if (cluster := self._launch.attrs["cluster"] * spread_in(self._launch)) > 1:
            text += f", in clusters of {cluster} blocks"
        if nesting := self._launch.attrs.get("nesting"):
            text += f"; tiles go in the order ({nesting}), so that neighbouring blocks share operands"
        if "for_tiles" in self._launch.attrs:
            text += "; a call with many tiles or few steps runs a version that copies nothing ahead"
        return remark(grid.location, "launch", how, text, self._why(grid, "stages"))

    def _loop(self, loop: ir.Op, ops: list[ir.Op]) -> Remark:
        stages = max((_stages(op) for op in ops if op.name == "copy_in"), default=None)
        names, miss = {op.name for op in ops}, self._why(loop, "stages") if self._has_copies else None
        if stages is not None and stages > 1 and not miss:
            how, parts = "pipelined", [f"pipelined in {stages} stages"]
        elif stages or miss or any(_loads_matrix(op) for op in ops):
            how, parts = "sequential", ["not pipelined"]
        else:
            how, parts = "sequential", []
        overlapped = False
        if "mma" in names and self._cores.is_asynchronous:
            if loop.location in self._cut_short:
                parts, miss = [*parts, "an MMA is waited for as each iteration ends"], _CUT_SHORT
            elif overlapped := any(other.location == loop.location for other in self._overlapping):
                parts.append("an MMA stays in flight while the loop goes on")
            elif overlapped := loop.location in self._in_turns:
                parts.append("one warpgroup's MMAs run beside another's arithmetic")
            else:
                parts, miss = [*parts, "each wait drains the MMAs"], miss or self._why(loop, "overlap")
        text = "; ".join(parts) or "has no load to pipeline"
        return remark(loop.location, "loop", how, text, miss, stages=stages, overlapped=overlapped)

    def _copy(self, op: ir.Op) -> Remark:
        is_in, (tensor, _) = op.name == "copy_in", tma_boxes.sides(op)
        is_hopper, nbytes, miss = self._plan.chip.is_hopper, None, None
        itemsize = tensor.base.dtype.itemsize
        if boxes := self._plan.tma_copies.get(op):
            how, text = "tma", "TMA" + (" with multicast" if op.attrs.get("multicast") else "")
            text += " reduce-add" if "add" in op.attrs else ""
            text += " for whole tiles, and threads for partial ones" if boxes.spec.only_whole_rows else ""
        elif width := self._plan.cp_async.get(op):
            nbytes = width * itemsize
            how, text = "cp.async", f"cp.async, {nbytes} bytes at a time"
            miss = self._narrow(op, tensor, width)
            if is_hopper and not (miss or tensor.is_gather or "acquired" in op.attrs):
                why = tma_boxes.boxes_of(op, self._launch, self._plan.shared)
                miss = why if isinstance(why, Miss) else None
        else:
            how, text, nbytes = "synchronous", "synchronous, element by element", itemsize
            if is_hopper and isinstance(why := tma_boxes.boxes_of(op, self._launch, self._plan.shared), Miss):
                miss = why
            elif not is_hopper:
                miss = self._widest(tensor)[1] if is_in else Miss("This chip has no asynchronous stores.")
        stages, overlapped = _stages(op) if is_in else None, not is_in and op.location in self._beside_mmas
        if stages is not None:
            text, miss = f"{text}, {_count(stages, 'stage')}", miss or self._why(op, "stages")
        elif overlapped:
            text += ", overlapped with the next MMAs"
        elif late := self._why(op, "overlap"):
            text, miss = f"{text}, while the tensor cores wait", miss or late
        kind: Kind = "load" if is_in else "atomic" if "add" in op.attrs else "store"
        fields = {"stages": stages, "vector_bytes": nbytes, "overlapped": overlapped}
        return remark(op.location, kind, how, text, miss, tensor=tensor_name(op), **fields)

    def _access(self, op: ir.Op) -> Remark:
        view, layouts = ir.View.of(op.operands[0]), self._plan.layouts
        layout, itemsize = layouts.get(op) or layouts[op.result], view.base.dtype.itemsize
        axis, width = vectors.vector(view, layout, self._plan.shared, checks_bounds=self._debug)
        if window := self._plan.windows.get(op):
            width = window.width
        # Unlike an MMA's accumulator, the sums of FMAs lie in vectors, so their store has no need of TMA.
        is_fma_store = op.name == "store" and isinstance(self._cores, FmaCores)
        miss = self._why(op, "async") if self._has_copies and not is_fma_store else None
        most = width
        if op.name == "atomic":
            most = atomics.max_width(op, ir.users_of(self._roles[op].body), self._plan.chip)
        if not window and (op.name != "atomic" or most > width):
            miss = miss or self._narrow(op, view, width)
        width = min(width, most)
        text = "element by element" if width == 1 else f"{width * itemsize} bytes at a time"
        if view.extents[axis].facts.multiple % width:
            text += f" if the tile's length is a multiple of {width}"
        kind: Kind = "load" if op.name == "load" else "store" if op.name == "store" else "atomic"
        text, nbytes = f"synchronous, {text}", width * itemsize
        return remark(
            op.location, kind, "synchronous", text, miss, tensor=tensor_name(op), vector_bytes=nbytes
        )

    def _widest(self, view: ir.View) -> tuple[int, Miss | None]:
        inner = tma.unit_axis(view)
        long_axes = [axis for axis, size in enumerate(view.shape) if size > 1]
        return vectors.widest(view, max(long_axes, default=0) if inner is None else inner, self._plan.shared)

    def _narrow(self, op: ir.Op, view: ir.View, width: int) -> Miss | None:
        """Why vectors are short. A layout that gives a thread at least pairs is not worth a reason."""
        most, miss = self._widest(view)
        if most > width:
            miss = _NO_NEIGHBOURS if width == 1 and op.name != "copy_in" and not self._debug else None
        return miss if self._is_large(op, view.shape, view.base.dtype) else None

    def _is_large(self, op: ir.Op, shape: ir.Shape, dtype: ir.DType) -> bool:
        """Whether a tile has a whole vector for each thread. A smaller one is not worth a reason."""
        threads: int = WARP * self._roles[op].attrs["warps"]
        return math.prod(shape) * dtype.itemsize >= vectors.VECTOR_BYTES * threads

    def _mma(self, op: ir.Op) -> Remark:
        miss = None
        if isinstance(self._cores, FmaCores):
            how, parts, miss = "fma", [f"{dot_sizes(op)}, as FMAs, without tensor cores"], EXACT_FLOAT32
        elif self._cores.is_exact:
            how, parts = "simdgroup", [f"{dot_sizes(op)}, on SIMD-group matrices"]
        else:
            how = "wgmma" if self._cores.is_asynchronous else "mma.sync"
            parts = [f"{dot_sizes(op)}, on the tensor cores ({'sparse ' * bool(op.operands[4:])}{how})"]
        split = self._cores.split(op.result.shape, self._roles[op].attrs["warps"])
        if (split.rows, split.columns) != op.result.shape:
            parts[0] += f", padded to {split.rows} x {split.columns}"
        if op.operands[0].is_tile:
            parts.append("the left operand stays in registers")
        # An author's own MMA reads what the author has put in shared memory.
        if dot := self._source.dots.get(op.location):
            sides = [
                side
                for side, x in zip(("left", "right"), op.operands, strict=False)
                if not x.is_tile and ir.View.of(x).base not in self._copied
            ]
            if sides:
                which = "both operands go" if sides[1:] else f"the {sides[0]} operand goes"
                parts.append(f"{which} from registers through shared memory")
            if "left" in sides and not _is_loaded(dot.operands[0]):
                miss = miss or self._why(op, "registers")
        return remark(op.location, "dot", how, "; ".join(parts), miss)

    def _trip(self, op: ir.Op) -> Remark:
        array, cause = op.result, self._plan.transfers.get(op.result, op)
        purpose, advice = _TRIPS.get(cause.name, ("to meet another layout", ""))
        text = f"a {ir.format_shape(array.shape)} {array.dtype} tile goes through shared memory {purpose}"
        is_costly = advice and self._is_large(op, array.shape, array.dtype)
        miss = Miss("The elements have to move to other threads.", advice) if is_costly else None
        return remark(op.location, "shared", "conversion", text, miss)


def _own_ops(loop: ir.Op) -> Iterator[ir.Op]:
    """What is inside a loop or a branch, but not inside an inner loop."""
    for op in (op for block in loop.blocks for op in block.ops):
        yield from _own_ops(op) if op.name == "if" else [op]


def _is_loaded(operand: ir.Value) -> bool:
    """Whether a tile follows from loads alone. Then the remarks on those have the reason for its trip."""
    seen, unseen = set(), [operand]
    while unseen:
        if (x := unseen.pop()) not in seen and x.is_tile and not x.made_by("load"):
            if x.op is None or x.op.blocks or x.op.name == "dot":
                return False
            seen.add(x)
            unseen += x.op.operands
    return True


def _loads_matrix(op: ir.Op) -> bool:
    return op.name == "load" and sum(size > 1 for size in op.result.shape) > 1


def _stages(copy: ir.Op) -> int:
    """A copy that signals one of an array of events, chosen as it runs, has a stage for each."""
    events, index = copy.operands[2:]
    return 1 if isinstance(index, ir.Const) else events.type.size


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"

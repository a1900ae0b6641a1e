"""The TMA epilogue: stores an accumulator, or adds it atomically, in subtiles and by way of shared memory.

The elementwise work between the dot and the store is cut into the same subtiles, so that only one
subtile's worth of it is in registers at a time.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

from tilewright import ir
from tilewright.ir.ops import ELEMENTWISE
from tilewright.ir.ordering import releases
from tilewright.passes.analysis import tma
from tilewright.passes.analysis.aliasing import groups_touched, walked_axis
from tilewright.passes.analysis.atomics import only_adds
from tilewright.passes.analysis.resources import SUBTILE_BYTES
from tilewright.passes.remarks import Miss
from tilewright.passes.schedule.load_plan import LoadPlan

SLOTS = 2  # one subtile is written while the one before it is copied out
Subtile = dict[ir.Value, ir.Value]  # for each whole tile, its part in one subtile


def slots_for(subtile: ir.Type) -> int:
    return SLOTS if subtile.nbytes <= SUBTILE_BYTES else 1


class Staging:
    """The shared slots by which subtiles leave, in turn."""

    def __init__(self, b: ir.Builder, subtile: ir.Type) -> None:
        self._slots = slots_for(subtile)
        self._cursor = b.add("cursor", [], [ir.Type("cursor", ir.dtypes.int64)], count=self._slots).result
        self._cursor.name = "next_slot"
        self._array = b.shared(subtile.dtype, (self._slots, *subtile.shape), "staging")

    def slot(self, number: int) -> ir.View:
        return ir.View.whole(self._array, ir.Const(number))

    def acquire(self, b: ir.Builder) -> ir.View:
        """The next slot, once its last subtile has left."""
        number = b.add("advance", [self._cursor], [ir.INDEX]).result
        number.name, number.facts = "slot", ir.Facts(0, self._slots - 1)
        b.add("copy_wait", pending=self._slots - 1)
        return ir.View.whole(self._array, number)


@dataclass(frozen=True, eq=False)
class Epilogue:
    store: ir.Op
    subtile: ir.Type
    ops: list[ir.Op]  # what is computed subtile by subtile, in program order
    is_released: bool  # an atomic may go on to tell other iterations of it, so it must land first

    @staticmethod
    def of(store: ir.Op, plan: LoadPlan) -> Epilogue | Miss | None:
        """None unless the operation writes an accumulator, whose layout suits no store from registers."""
        view, value = ir.View.of(store.operands[0]), store.operands[1]
        if len(view.shape) != 2 or not plan.cores.in_accumulator_layout(value):
            return None
        adds = only_adds(store, plan.graph.users)
        if store.name == "atomic" and not (adds and value.dtype is not ir.dtypes.float64):
            return Miss("TMA makes only additions whose result is unused, and none of float64.")
        if isinstance(spec := tma.tensor_map_spec(view, is_written=True), Miss):
            return spec
        (rows, columns), itemsize = view.shape, value.dtype.itemsize
        widths = [n // itemsize for n in (128, 64, 32) if columns * itemsize % n == 0 and n >= 8 * itemsize]
        if plan.cores.split(view.shape, plan.warps).column_groups > 1:
            # Warpgroups hold different columns, and all must take part in each subtile.
            widths = [columns] if columns * itemsize % 128 == 0 else []
        # Threads add more slowly than they store, so an addition is worth a subtile that fills both slots.
        limits = [SUBTILE_BYTES, SLOTS * SUBTILE_BYTES][: 1 + adds]
        width = next((n for limit in limits for n in widths if rows * n * itemsize <= limit), None)
        if width is None or rows % 8:
            return Miss(
                f"The tile cannot be cut into subtiles of at most {limits[-1]:,} bytes that suit TMA.",
                "Use a multiple of 64 rows for each 4 warps, and of 16 columns.",
            )
        # The copy lands late, so nothing after it in the iteration may touch the tensor, except to add.
        group, ops = groups_touched([store]), list(plan.loop.body.walk())
        others = [op for op in ops if op is not store and not op.blocks and groups_touched([op]) & group]
        others = [op for op in others if not (adds and only_adds(op, plan.graph.users))]
        repeats = any(op.name != "if" for op in plan.graph.ancestors(store))
        if any(op.name != "load" or repeats or ops.index(op) > ops.index(store) for op in others):
            return Miss(
                "The loop goes on to use this tensor, and a TMA store lands late.",
                "Keep the running value in a tile, and store it once, at the end.",
            )
        if repeats and not adds and not _moves_on(store, plan):
            return Miss(
                "Two iterations may write the same elements, and TMA stores land in any order.",
                "Index the store with the span of each loop around it, or store once, after the loop.",
            )

        cut, fetched = [store], plan.made_from_stages()
        for op in reversed(plan.graph.parents[store][1].ops):
            if len(op.results) != 1 or op.result.shape[1:] != (columns,) or op.result in fetched:
                continue
            is_own = all(user in cut for user in plan.graph.users[op.result])
            if is_own and (op.name in ELEMENTWISE or _can_wait(op, store, plan)):
                cut.append(op)
        outermost = [store, *plan.graph.loops_around(store)][-1]
        is_released = any(map(releases, ops[ops.index(outermost) :]))
        return Epilogue(store, ir.Type("shared", value.dtype, (rows, width)), cut[:0:-1], is_released)

    @property
    def count(self) -> int:
        return self.store.operands[0].shape[1] // self.subtile.shape[1]

    @property
    def loads(self) -> list[ir.Op]:
        return [op for op in self.ops if op.name == "load"]

    def write(self, rewriter: ir.Rewriter, staging: Staging) -> None:
        b = rewriter.b

        def read(i: int) -> Subtile:
            loaded = {}
            for op in self.loads if i < self.count else ():
                b.location = op.location
                loaded[op.result] = b.load(self.window(rewriter, op, i))
            return loaded

        following = read(0)
        for i in range(self.count):
            subtile, following = following, read(i + 1)  # early, to hide their latency
            b.location = self.store.location
            slot = staging.acquire(b)
            for load, value in subtile.items():
                # Read in the accumulator's layout, each instruction would touch eight rows of the tensor.
                if (value.dtype, value.shape) == (self.subtile.dtype, self.subtile.shape):
                    b.store(slot, value)
                    subtile[load] = b.load(slot)
            self.send(rewriter, i, self.compute(rewriter, i, subtile), slot)
        if self.is_released:
            b.add("copy_wait", pending=0)

    def window(self, rewriter: ir.Rewriter, access: ir.Op, i: int) -> ir.View:
        """Subtile `i` of the view that a load or the store has."""
        return self.columns(rewriter.b, ir.View.of(rewriter[access.operands[0]]), i)

    def columns(self, b: ir.Builder, whole: ir.View, i: int) -> ir.View:
        width = self.subtile.shape[1]
        starts, (base, step) = list(whole.starts), whole.axes[1]
        if base is not None:
            starts[base] = b.apply("add", starts[base], i * width * step)
        extents = whole.extents[0], b.extent(i * width, whole.extents[1], width)
        return replace(whole, starts=tuple(starts), shape=(whole.shape[0], width), extents=extents)

    def compute(self, rewriter: ir.Rewriter, i: int, loaded: Subtile) -> ir.Value:
        b, width, parts = rewriter.b, self.subtile.shape[1], dict(loaded)

        def part(value: ir.Value) -> ir.Value:
            if value in parts or value.shape[1:] in ((), (1,)):
                return parts.get(value) or rewriter[value]
            type = ir.tile_type(value.dtype, (value.shape[0], width))
            return b.emit("slice", [rewriter[value]], type, starts=(0, i * width))

        for op in (op for op in self.ops if op.name != "load" and op.result not in loaded):
            b.location, type = op.location, ir.tile_type(op.result.dtype, (op.result.shape[0], width))
            parts[op.result] = b.emit(op.name, [part(x) for x in op.operands], type, **op.attrs)
        return part(self.store.operands[1])

    def send(self, rewriter: ir.Rewriter, i: int, value: ir.Value, slot: ir.View) -> None:
        b = rewriter.b
        b.location = self.store.location
        b.store(slot, value)
        views = [b.view(slot), b.view(self.window(rewriter, self.store, i))]
        b.add("copy_out", views, **({"add": True} if self.store.name == "atomic" else {}))


def _moves_on(store: ir.Op, plan: LoadPlan) -> bool:
    """Whether each iteration of the loops around a store writes other elements."""
    view = ir.View.of(store.operands[0])
    return all(op.name == "if" or walked_axis(view, op) is not None for op in plan.graph.ancestors(store))


def _can_wait(op: ir.Op, store: ir.Op, plan: LoadPlan) -> bool:
    """Whether a load gives the same if it is made in subtiles, between those of the store."""
    if op.name != "load" or (view := ir.View.of(op.operands[0])).is_shared or view.is_gather:
        return False
    return op.operands[0] is store.operands[0] or not groups_touched([op]) & plan.graph.written

"""Chooses the loads of a `parallel` loop that get a buffer, and so start iterations early.

A load can run early if it reads a tensor that the loop never writes, and scalars and index vectors tell when
it runs and what it reads. It is worth a buffer if an MMA waits for its tile, or for something made of it.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import replace

from tilewright import ir
from tilewright.ir.ops import ELEMENTWISE
from tilewright.passes.analysis import tma
from tilewright.passes.analysis.operand_prologue import operand_prologue
from tilewright.passes.expand.lower_dot import Operand, padded_shape
from tilewright.passes.layout import mma
from tilewright.passes.remarks import Miss, Misses
from tilewright.passes.schedule.buffers import Axes, Buffer, BufferGroup, Cuts, Use
from tilewright.passes.schedule.dependences import DependenceGraph, steering

_BOX_BYTES = 128  # each stage of a vector must start on a multiple of this


class LoadPlan:
    """The buffers of a `parallel` loop, in groups that share a ring."""

    def __init__(
        self,
        graph: DependenceGraph,
        warps: int,
        cores: mma.TensorCores,
        no_gathers: Miss | None = None,
        no_extras: Miss | None = None,
        *,
        takes_vectors: bool = False,
    ) -> None:
        """The misses say why tiles that need cp.async, and those that no MMA takes, get no ring."""
        self.graph, self.loop, self._no_gathers, self._no_extras = graph, graph.loop, no_gathers, no_extras
        self.warps, self.cores, self.misses = warps, cores, Misses()
        self._takes_vectors = takes_vectors
        self.groups: list[BufferGroup] = []
        loads = [op for op in self.loop.walk() if op.name == "load" and op.result.is_tile]
        self._buffers: list[Buffer] = []
        # Large tiles and operands come first, since other loads of their elements can then share the buffer.
        for load in sorted(loads, key=lambda load: (-load.result.type.size, not self._operands(load))):
            if miss := graph.why_not_early(load) or self._give_buffer(load):
                self._note_synchronous(load, miss)
        for buffer in sorted(self._buffers, key=lambda x: (len(x.kept) == 1, loads.index(x.load))):
            self._join_group(buffer)
        # Only the rings of the deepest loops are worth more than one stage.
        depths = {group: len(graph.loops_around(group.first)) for group in self.groups}
        for group, depth in depths.items():
            group.is_innermost = depth == max(depths.values())
        if any(group.operands for group in self.groups):
            self._share_rings()

    @property
    def buffers(self) -> list[Buffer]:
        return [buffer for group in self.groups for buffer in group.buffers]

    @property
    def gathers(self) -> bool:
        return any(buffer.is_by_threads for buffer in self.buffers)

    def has_stage(self, dot: ir.Op, side: int) -> bool:
        return any((dot, side) in group.operands for group in self.groups)

    def made_from_stages(self) -> set[ir.Value]:
        """The matrices that are read from stages, and what their blocks make of them element by element."""
        uses = [use for x in self.buffers if len(x.kept) == 2 for use in x.uses if not use.operand]
        found = {use.value for use in uses}
        for op in (op for op in self.loop.body.walk() if op.name in ELEMENTWISE):
            if any(
                x in found and (x.shape, x.block) == (op.result.shape, op.result.block) for x in op.operands
            ):
                found.add(op.result)
        return found

    def replicas(self, dot: ir.Op) -> int:
        return self.cores.split(dot.result.shape, self.warps).replicas

    def is_read_at(self, op: ir.Op) -> bool:
        """Whether a tile goes from a stage into registers there."""
        return any(use.at is op and not use.operand for group in self.groups for use in group.uses)

    def _note_synchronous(self, load: ir.Op, miss: Miss) -> None:
        loop = self.graph.loop_around(load)
        dots = [op for op in loop.walk() if op.name == "dot"]
        if loop is self.loop:
            flow = self._flow(load) if dots else set()
            dots = [dot for dot in dots if not flow.isdisjoint(dot.operands[:2])]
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

    def _transposes(self, value: ir.Value, axes: Axes) -> Iterator[tuple[ir.Value, Axes]]:
        """A tile and its transposes, and how each lies in the buffer."""
        yield value, axes
        for op in self.graph.users[value]:
            if op.name == "transpose":
                yield from self._transposes(op.result, tuple(axes[i] for i in op.attrs["order"]))

    def _taken_by_dots(self, value: ir.Value) -> list[Operand]:
        dots = dict.fromkeys(op for op in self.graph.users[value] if op.name == "dot")
        return [(dot, side) for dot in dots for side in (0, 1) if dot.operands[side] is value]

    def _operands(self, load: ir.Op) -> list[Operand]:
        tiles = self._transposes(load.result, tuple(range(len(load.result.shape))))
        return [operand for value, _ in tiles for operand in self._taken_by_dots(value)]

    def _give_buffer(self, load: ir.Op) -> Miss | None:
        """Serves a load from the buffer that has its elements, or from a new one; or says why from none."""
        view, refused = ir.View.of(load.operands[0]), None
        prologue = None if self._operands(load) else self._prologue(load)
        for i, buffer in enumerate(self._buffers):
            if self.graph.is_inside(load, self.graph.parents[buffer.load][1]) and (
                place := buffer.place_of(view)
            ):
                if isinstance(shared := self._serving(buffer, load, place[0], prologue, place[1]), Buffer):
                    self._buffers[i] = shared
                    return None
                refused = shared
        if self._operands(load):
            own = self._serving(Buffer(load, (0, 1)), load, (0, 1), None)
        else:
            own = self._read_only_buffer(load, prologue)
        if isinstance(own, Miss):
            return refused or own
        if own.is_by_threads and self._no_gathers:
            return self._no_gathers
        if self.graph.has_producer and not view.is_gather and (miss := own.why_no_tma()):
            self.misses.note(load, "stages", miss)
        if refused:
            reason = f"This tile is copied a second time. {refused.reason}"
            self.misses.note(load, "stages", replace(refused, reason=reason))
        self._buffers.append(own)
        return None

    def _serving(
        self,
        buffer: Buffer,
        load: ir.Op,
        axes: Axes,
        prologue: tuple[ir.Op, list[ir.Op]] | None,
        cuts: Cuts | None = None,
    ) -> Buffer | Miss:
        """The buffer with a load's uses added. What no MMA can take in place is read into registers."""
        graph, block = self.graph, self.graph.parents[load][1]
        tiles, cuts = list(self._transposes(load.result, axes)), cuts or {}
        replaced = [value.definition for value, _ in tiles]
        steps = tuple(op for op in (prologue[1] if prologue else ()) if op not in replaced)
        in_place, miss, uses = buffer, None, list(buffer.uses)
        for value, lie in tiles:
            readers = [op for op in graph.users[value] if op.name != "transpose"]
            for operand in self._taken_by_dots(value):
                if isinstance(found := self._with_operand(in_place, value, lie, operand, cuts), Buffer):
                    in_place = found
                    uses.append(found.uses[-1])
                    readers.remove(operand[0])
                else:
                    miss = miss or found
            if readers:
                # An operand's other uses read it as late as they can, so that its MMAs need not wait.
                first = min((graph.holder(op, block) for op in readers), key=block.ops.index)
                at = prologue[0] if prologue else load if in_place is buffer else first
                uses.append(Use(value, lie, at, value.shape, prologue=steps, cuts=cuts))
        if miss and in_place is buffer:
            return miss
        buffer = replace(buffer, uses=tuple(uses), replaced=(*buffer.replaced, *replaced))
        return buffer.refusal(self.cores) or buffer

    def _with_operand(
        self, buffer: Buffer, value: ir.Value, axes: Axes, operand: Operand, cuts: Cuts
    ) -> Buffer | Miss:
        (dot, side), block = operand, self.graph.parents[buffer.load][1]
        if not self.cores.supports(dot, self.warps) or None in axes:
            return Miss("Its dot does not become an MMA; see the remark on that.")
        k_axis, shape = axes[1 - side] or 0, padded_shape(dot, side, self.warps, self.cores)
        extent = ir.Const(value.shape[1 - side]) if k_axis in cuts else buffer.view.extents[k_axis]
        k = None if extent in self._lengths_of_k(dot, dot.operands[2]) else dot.operands[2]
        is_padded = any(axis in cuts and shape[i] > value.shape[i] for i, axis in enumerate(axes))
        if is_padded or (k and k_axis in cuts):
            return Miss("A part of another tile has no room for the padding that its dot needs.")
        if k and dot.result.block is not block:  # it must be known by the time that the stage is taken
            return Miss(
                "The length of K is decided in a loop or a branch after it.",
                "Index the tensor where the dot is, without `.copy()`.",
            )
        use = Use(value, axes, dot, shape, operand, k, cuts=cuts)
        buffer = replace(buffer, uses=(*buffer.uses, use))
        return buffer.refusal(self.cores) or buffer

    def _lengths_of_k(self, dot: ir.Op, k: ir.Value) -> set[ir.Value]:
        """`k`, and the extents that it equals: the front end asserts that two agree, and takes the lesser."""
        users, least = self.graph.users, k.made_by("min")
        sides = least.operands if least else []
        tests = [op for x in sides[:1] for op in users[x] if op.name == "eq" and {*op.operands} == {*sides}]
        checks = [
            op for x in tests for op in users[x.result] if op.name == "check" and op.operands[0].op is x
        ]
        if not any(self.graph.is_inside(dot, self.graph.parents[check][1]) for check in checks):
            return {k}
        return {k}.union(*(self._lengths_of_k(dot, side) for side in sides))

    def _dots_beside(self, load: ir.Op) -> list[ir.Op]:
        """Those of an inner block for which a tile can be read from a stage into registers."""
        block = self.graph.parents[load][1]
        if block is self.loop.body or self.cores.is_exact:
            return []
        return [op for op in block.ops if op.name == "dot" and self.cores.supports(op, self.warps)]

    def _prologue(self, load: ir.Op) -> tuple[ir.Op, list[ir.Op]] | None:
        """The dot of which the load makes one operand and nothing else, and the steps on the way."""
        for dot, side in itertools.product(self._dots_beside(load), (0, 1)):
            # Deferred to this dot, what meets another's result would keep it from starting late.
            is_chained = self.cores.in_accumulator_layout(dot.operands[side]) and not self._no_extras
            if not is_chained and load in (steps := operand_prologue(dot, side, self.graph.users)):
                reached = [load]
                for op in steps:
                    if any(x.op in reached for x in op.operands):
                        reached.append(op)
                return dot, reached
        return None

    def _read_only_buffer(self, load: ir.Op, prologue: tuple[ir.Op, list[ir.Op]] | None) -> Buffer | Miss:
        """For a tile that becomes an operand by way of registers, or that is combined with a dot's result."""
        view = ir.View.of(load.operands[0])
        kept = tuple(axis for axis, size in enumerate(view.shape) if size > 1 or not view.is_full(axis))
        buffer = Buffer(load, kept)
        is_vector = len(kept) == 1 and self._is_worth_a_stage(buffer)
        prologue = None if is_vector else prologue
        if not is_vector and (len(kept) != 2 or any(view.shape[axis] == 1 for axis in kept)):
            return Miss("Only a matrix, or a vector beside one, is copied ahead.")
        if is_vector and not view.is_gather and isinstance(spec := tma.tensor_map_spec(buffer.view), Miss):
            return spec
        if view.is_gather and len(view.shape) > 2:
            return Miss("Only a gather with two axes is copied ahead.", "Index it with vectors of indices.")
        if not prologue and not is_vector and (miss := self._why_no_extra(load)):
            return miss
        axes = tuple(kept.index(axis) if axis in kept else None for axis in range(len(view.shape)))
        return self._serving(buffer, load, axes, prologue)

    def _is_worth_a_stage(self, vector: Buffer) -> bool:
        """Read from a tensor, a vector would keep the MMAs beside it waiting for a trip to memory."""
        view, block = vector.view, vector.load.result.block
        beside = [x for x in self._buffers if x.load.result.block is block]
        # A gather is not worth a producer of four warps by itself.
        is_beside_operand = any(x.is_by_threads if view.is_gather else x.operands for x in beside)
        is_whole_box = view.shape[0] * view.base.dtype.itemsize % _BOX_BYTES == 0
        # The producer may need indices itself, and cannot take them from a stage.
        is_plain = view.base.dtype.is_float and not view.remap
        is_plain &= not view.is_gather or (
            len(vector.load.result.shape) == 1 and view.base.dtype.itemsize >= 4
        )
        is_repeated = self.graph.loop_around(vector.load) is not self.loop
        return self._takes_vectors and is_repeated and is_beside_operand and is_whole_box and is_plain

    def _why_no_extra(self, load: ir.Op) -> Miss | None:
        """For any other matrix beside an MMA, which a synchronous load would keep waiting too."""
        block = self.graph.parents[load][1]
        dots = [op for op in block.ops if op.name == "dot" and self.cores.supports(op, self.warps)]
        if not dots or self.cores.is_exact:
            return Miss("A tile is copied ahead only if an MMA takes it, or stands in the same block.")
        if block is self.loop.body and any(op.name == "dot" and op not in dots for op in self.loop.walk()):
            return Miss("Outside the inner loop, only a tile that a dot takes unchanged is copied ahead.")
        return self._no_extras

    def _join_group(self, buffer: Buffer) -> None:
        """Buffers that one operation is the first to need share a ring."""
        block = self.graph.parents[buffer.load][1]
        users = sorted((self.graph.holder(use.at, block) for use in buffer.uses), key=block.ops.index)
        first, last = users[0], users[-1]
        if len(buffer.kept) == 1:  # a vector is not worth events of its own
            bounds = [x.op for x in buffer.load.operands[0].definition.operands if x.block is block and x.op]
            known = max((block.ops.index(op) + 1 for op in bounds), default=0)
            starts = {group.first for group in self.groups}
            first = next(
                (op for op in reversed(block.ops[known : block.ops.index(first)]) if op in starts), first
            )
        if not any(group.first is first for group in self.groups):
            self.groups.append(BufferGroup(block, first, last))
        group = next(group for group in self.groups if group.first is first)
        group.buffers.append(buffer)
        group.last = max(group.last, last, key=block.ops.index)

    def _share_rings(self) -> None:
        """Loops that follow each other, and the sides of a branch, share a ring, which can then be deeper."""
        users: dict[BufferGroup, list[BufferGroup]] = {}
        for group in sorted(self.groups, key=lambda x: -len(x.buffers)):
            free = (host for host, others in users.items() if all(self._are_apart(group, x) for x in others))
            group.host = next(filter(group.fits_in, free), None)
            users.setdefault(group.host or group, []).append(group)

    def _are_apart(self, one: BufferGroup, other: BufferGroup) -> bool:
        """Whether each has released all its stages by the time that the other takes one."""
        graph = self.graph
        # One role prefetches for each group by itself, so within a loop their stages would interleave.
        loops = {graph.loop_around(group.first) for group in (one, other)}
        if not graph.has_producer and len(loops) == 1 and self.loop not in loops:
            return False
        return not (graph.is_inside(one.first, other.block) or graph.is_inside(other.first, one.block))

    def shared_along(self, axis: int) -> list[Buffer]:
        """The buffers that neighbouring tiles along an axis can share by multicast.

        None unless those neighbours take the same path, and a tile past the grid's edge does nothing.
        """
        start, size, tainted = (
            self.loop.body.args[axis],
            self.loop.operands[axis],
            self.graph.dependents(axis),
        )

        def is_empty_past_edge(view: ir.Value) -> bool:
            clips = [extent.made_by("extent") for extent in ir.View.of(view).extents]
            return any(clip and clip.operands == [start, size] for clip in clips)

        for op in self.loop.body.walk():
            if op.name in ("check", "print", "breakpoint") or (
                op.blocks and tainted.intersection(steering(op))
            ):
                return []
            for view, writes in ir.accesses(op):
                if (writes or view in tainted) and not is_empty_past_edge(view):
                    return []
        return [] if self.gathers else [x for x in self.buffers if x.load.result not in tainted]

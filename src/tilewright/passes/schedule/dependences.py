"""The dependence graph of a `parallel` loop, and the slices of it that can run ahead of the tile work."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from tilewright import ir
from tilewright.ir.ops import ELEMENTWISE, is_pure
from tilewright.passes.analysis.aliasing import groups_touched
from tilewright.passes.analysis.loops import may_go_on
from tilewright.passes.remarks import Miss

Node = ir.Op | ir.Value  # an operation stands for the fact that it runs

_INDEX_OPS = (ELEMENTWISE - {"native"}) | {"iota", "reshape", "load", "reduce"}
_MAX_REDUCED = 512  # integers, which a producer holds in its few registers
_FROM_TILE = Miss(
    "a number that is computed from a tile.", "Compute that number in an earlier kernel, and load it here."
)
_FROM_WRITTEN = Miss("memory that the loop also writes.", "Keep what it reads in a tensor of its own.")


def steering(region: ir.Op) -> list[ir.Value]:
    """The values that decide whether, and how often, the blocks of a loop or a branch run."""
    if region.name == "while":
        return [region.operands[0], region.body.yields[0]]
    return region.operands[: 3 if region.name == "for" else 1]


def carrying(loop: ir.Op, variables: list[ir.Value]) -> ir.Op:
    """The loop, also carrying whatever a rewriter maps the variables to as it goes."""
    body = ir.Block([*loop.body.args, *variables], loop.body.ops, [*loop.body.yields, *variables])
    return replace(
        loop, operands=[*loop.operands, *variables], results=[*loop.results, *variables], blocks=[body]
    )


class DependenceGraph:
    """Data edges lead from a value to those that make it, also around loops and out of branches. Control
    edges lead from a value to its operation, and from there to the region around it and its steering.

    A producer must work out for itself all that its copies depend on. Without one, the role that prefetches
    for a loop also has whatever was computed before that loop.
    """

    def __init__(self, loop: ir.Op, *, has_producer: bool = True) -> None:
        self.loop, self.users, self.has_producer = loop, ir.users_of(loop.body), has_producer
        self.parents = {
            op: (owner, block) for owner in loop.walk() for block in owner.blocks for op in block.ops
        }
        self.written = groups_touched([loop], written=True)
        self._data: dict[Node, list[Node]] = defaultdict(list)
        self._control: dict[Node, list[Node]] = defaultdict(list)
        for op in loop.body.walk():
            self._add_edges(op)
        # What cannot be known ahead of the tile work. Each reason is the end of "... depends on".
        self._unknown: dict[Node, Miss] = {}
        readers = _reversed(self._data, self._control)
        self.obstacles = {op: miss for op in loop.body.walk() if (miss := self._obstacle(op))}
        for op, miss in self.obstacles.items():
            found = _closure(self._still_known(_blocked_by(op)), lambda x: self._still_known(readers[x]))
            self._unknown |= dict.fromkeys(found, miss)

    def _still_known(self, nodes: Iterable[Node]) -> list[Node]:
        return [x for x in nodes if x not in self._unknown]

    def _add_edges(self, op: ir.Op) -> None:
        owner = self.parents[op][0]
        self._control[op] += [] if owner is self.loop else [owner]
        for value in (*op.results, *(arg for block in op.blocks for arg in block.args)):
            self._control[value].append(op)
        if op.name == "store" and (array := _scratch_of(op)):  # as in `picks[j]`, where `picks` is a tile
            self._data[array].append(op)
            self._data[op] += op.operands
        if not op.blocks:
            for result in op.results:
                self._data[result] += op.operands
            return
        self._control[op] += steering(op)
        for result, flows, arg in ir.carried(op):
            self._data[result] += [*flows, *steering(op)]
            if arg is not None:
                self._data[arg] += flows
                self._control[arg].append(result)  # they are one variable

    def _obstacle(self, op: ir.Op) -> Miss | None:
        """Of a loop or a branch, it holds only for the tiles that pass through it."""
        tiles = [x for x in (*op.operands, *op.results) if x.is_tile]
        if op.blocks or (tiles and op.name != "view" and not _makes_indices(op)):
            return _FROM_TILE if tiles else None
        is_known = is_pure(op.name) or self.reads_constant_memory(op) or _scratch_of(op)
        return None if is_known else _FROM_WRITTEN

    def reads_constant_memory(self, op: ir.Op) -> bool:
        is_of_tensor = op.name == "load" and not ir.View.of(op.operands[0]).is_shared
        return is_of_tensor and not groups_touched([op]) & self.written

    def why_not_ahead(self, subject: str, nodes: Sequence[Node], at: ir.Op) -> Miss | None:
        """Why these values, or whether these operations run, cannot be known steps before `at` needs them."""
        source = next(filter(None, map(self._unknown.get, nodes)), None)
        if source and not self.has_producer:
            needed = self.backward_slice(nodes, at)
            source = next(
                (x for op, x in self.obstacles.items() if needed.intersection(_blocked_by(op))), None
            )
        return source and replace(source, reason=f"{subject} depends on {source.reason}")

    def why_not_early(self, load: ir.Op) -> Miss | None:
        if miss := self.why_not_ahead("The control flow around it", [load], load):
            return miss
        if miss := self.why_not_ahead("Its address", load.operands[0].definition.operands, load):
            return miss
        if not self.reads_constant_memory(load):
            return Miss(
                "The loop also writes this tensor, or one that overlaps it, so it cannot be read early.",
                "Write to another tensor, or keep the running value in a tile.",
            )
        return None

    def backward_slice(self, nodes: Iterable[Node], at: ir.Op) -> set[Node]:
        """The nodes and all that they depend on, as far as it must be computed again to run ahead of `at`."""

        def sources(x: Node) -> list[Node]:
            return [*self._data.get(x, ()), *self._control.get(x, ())]

        if self.has_producer:
            return _closure(nodes, sources)
        if (loop := self.loop_around(at)) is self.loop:
            return set()
        inside: set[Node] = {*loop.walk(), *loop.defined(), *loop.results}
        # Only stages that each step takes can be counted, and so be fetched for steps that may not come.
        may_speculate = "speculative" in loop.attrs and self.parents[at][0] is loop

        def nearer(x: Node) -> set[Node]:
            found = set(sources(x))
            if may_speculate and (x is loop or x in loop.results):
                found = found - {loop.body.yields[0]} | {may_go_on(loop)}
            return found & inside

        return _closure(inside.intersection(nodes), nearer)

    def dependents(self, axis: int) -> set[Node]:
        """The values that may differ between tiles along an axis of the loop, at equal steps inside it."""
        return _closure([self.loop.body.args[axis]], _reversed(self._data).__getitem__)

    def reached_from(self, axis: int) -> set[Node]:
        """The `dependents`, and what differs because an inner loop starts elsewhere, as in split-K."""
        readers = _reversed(self._data)
        for loop in (op for op in self.parents if op.name == "for"):
            readers[loop.operands[0]].append(loop.body.args[0])
        return _closure([self.loop.body.args[axis]], readers.__getitem__)

    def ancestors(self, op: ir.Op) -> list[ir.Op]:
        """The operations around `op`, innermost first, inside the loop."""
        owner = self.parents[op][0]
        return [] if owner is self.loop else [owner, *self.ancestors(owner)]

    def loops_around(self, op: ir.Op) -> list[ir.Op]:
        return [x for x in self.ancestors(op) if x.name != "if"]

    def loop_around(self, op: ir.Op) -> ir.Op:
        return next(iter(self.loops_around(op)), self.loop)

    def is_inside(self, op: ir.Op, block: ir.Block) -> bool:
        return any(self.parents[x][1] is block for x in (op, *self.ancestors(op)))

    def holder(self, op: ir.Op, block: ir.Block) -> ir.Op:
        """The operation of the block that is `op` or holds it. A yield counts as the block's last."""
        path = [op, *self.ancestors(op)]
        return next((x for x in path if self.parents[x][1] is block), block.ops[-1])


class Slice(ir.Rewriter):
    """Copies only the operations and carried values among `nodes`, and of those none that is `done`."""

    def __init__(self, outer: ir.Rewriter, nodes: set[Node], done: Iterable[ir.Op] = ()) -> None:
        super().__init__(outer.b, dict(outer.mapping))
        self.nodes, self.done = nodes, set(done)

    def visit(self, op: ir.Op) -> None:
        if op in self.nodes and op not in self.done:
            self.copy(self.pruned(op) if op.blocks else op)

    def pruned(self, region: ir.Op) -> ir.Op:
        """A loop or a branch that hands on only the values of the slice."""
        kept = [result in self.nodes for result in region.results]

        def prune(values: list[ir.Value]) -> list[ir.Value]:
            own = len(values) - len(kept)
            return [x for i, x in enumerate(values) if i < own or kept[i - own]]

        is_loop = region.name != "if"
        blocks = [ir.Block(prune(x.args) if is_loop else [], x.ops, prune(x.yields)) for x in region.blocks]
        operands = prune(region.operands) if is_loop else region.operands
        return replace(region, operands=operands, results=prune(region.results), blocks=blocks)


def _scratch_of(op: ir.Op) -> ir.Value | None:
    """The private array that it makes, loads or stores. Each role that needs one has its own."""
    if op.name not in ("shared", "load", "store"):
        return None
    array = op.result if op.name == "shared" else ir.View.of(op.operands[0]).base
    return array if array.definition.attrs.get("scratch") else None


def _blocked_by(obstacle: ir.Op) -> list[Node]:
    results = [x for x in obstacle.results if x.is_tile or not obstacle.blocks]
    return [*results, *(x for block in obstacle.blocks for x in block.args if x.is_tile)]


def _makes_indices(op: ir.Op) -> bool:
    """Whether it gives integers, a vector of them at most, which any role can compute for itself."""
    if op.name not in _INDEX_OPS or (op.name == "reduce" and op.operands[0].type.size > _MAX_REDUCED):
        return False
    return not op.result.dtype.is_float and sum(size > 1 for size in op.result.shape) <= 1


def _reversed(*tables: dict[Node, list[Node]]) -> dict[Node, list[Node]]:
    readers: dict[Node, list[Node]] = defaultdict(list)
    for node, sources in (item for table in tables for item in table.items()):
        for source in sources:
            readers[source].append(node)
    return readers


def _closure(nodes: Iterable[Node], neighbours: Callable[[Node], Iterable[Node]]) -> set[Node]:
    found, unseen = set(), list(nodes)
    while unseen:
        if (node := unseen.pop()) not in found:
            found.add(node)
            unseen += neighbours(node)
    return found

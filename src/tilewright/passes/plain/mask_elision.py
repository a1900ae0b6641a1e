"""Skips a `where` on a dot's result in the steps of a loop in which it would change nothing.

A causal or windowed mask compares indices. A tile's corners tell whether it hides anything, and most do not.
"""

from __future__ import annotations

from tilewright import ir
from tilewright.passes.target import Chip

_MOVES = ("reshape", "transpose", "broadcast")
_OPPOSITES = {"lt": "ge", "le": "gt", "gt": "le", "ge": "lt", "and": "or", "or": "and"}
_NO = ir.Const(False, ir.dtypes.bool_)
_FARTHEST = 1 << 62  # within this, sums of indices cannot have wrapped
_MAX_VISITS = 200  # to the values behind one mask; past that it is simply applied


def elide_masks(kernel: ir.Kernel, chip: Chip) -> ir.Kernel:
    cores = chip.tensor_cores
    bodies = [op.body for op in kernel.body.walk() if op.name == "for"]
    masks = {
        op: sides[0]
        for body in bodies
        for op in body.ops
        if op.name == "select" and op.operands[0].is_tile and cores.in_accumulator_layout(op.result)
        if len(sides := [side for side in (1, 2) if cores.in_accumulator_layout(op.operands[side])]) == 1
        if op.operands[sides[0]].type == op.result.type
    }
    return _Elider(masks).run(kernel) if masks else kernel


class _Elider(ir.Rewriter):
    def __init__(self, masks: dict[ir.Op, int]) -> None:
        """`masks` tells which operand of each is the dot's result."""
        super().__init__()
        self._masks, self._visits = masks, 0

    def visit(self, op: ir.Op) -> None:
        side, self._visits = self._masks.get(op), 0
        is_idle = self._is_all(self[op.operands[0]], side == 1) if side else _NO
        if not side or isinstance(is_idle, ir.Const):
            self.copy(op)
            return
        with self.b.block() as masked:
            self.copy(op)
            masked.yields = [self[op.result]]
        blocks = [ir.Block(yields=[self[op.operands[side]]]), masked]
        self.bind(op.results, self.b.add("if", [is_idle], [op.result.type], blocks).results)

    def _gives_up(self) -> bool:
        self._visits += 1
        return self._visits > _MAX_VISITS

    def _is_all(self, condition: ir.Value, truth: bool) -> ir.Value:
        """A scalar that holds only if every element of the condition is `truth`."""
        b = self.b
        if condition.is_scalar:
            return condition if truth else b.apply("not", condition)
        op = condition.made_by("not", *_OPPOSITES, *_MOVES)
        if op is None or self._gives_up():
            return _NO
        if op.name not in _OPPOSITES:
            return self._is_all(op.operands[0], truth != (op.name == "not"))
        name = op.name if truth else _OPPOSITES[op.name]
        if name in ("and", "or"):
            parts = [self._is_all(x, truth) for x in op.operands]
            return _NO if name == "and" and _NO in parts else b.apply(name, *parts)
        lower, upper = op.operands if name in ("lt", "le") else op.operands[::-1]
        most, least = self._extreme(lower, True), self._extreme(upper, False)
        return b.apply("l" + name[1], most, least) if most and least else _NO

    def _extreme(self, x: ir.Value, is_greatest: bool) -> ir.Value | None:
        """A scalar bound on a tile of indices, or None if it is anything else."""
        if x.dtype is not ir.dtypes.int64 or max(-x.facts.low, x.facts.high) >= _FARTHEST or self._gives_up():
            return None
        if x.is_scalar:
            return x
        if x.made_by("iota"):
            return ir.Const(x.facts.high if is_greatest else 0)
        if move := x.made_by(*_MOVES):
            return self._extreme(move.operands[0], is_greatest)
        op = x.made_by("add", "sub", "mul", "floordiv")
        if op is None:
            return None
        if op.name in ("mul", "floordiv") and not (op.operands[1].is_scalar and op.operands[1].facts.low > 0):
            return None
        first = self._extreme(op.operands[0], is_greatest)
        second = self._extreme(op.operands[1], is_greatest != (op.name == "sub"))
        return self.b.apply(op.name, first, second) if first and second else None

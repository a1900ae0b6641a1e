"""Computes `(b.T @ a.T).T` for `a @ b` where a loop unpacks `b`, or where `tw.auto` or `orientation` says so.

The tensor cores take only a left operand from registers. On that side unpacked weights never go back to
shared memory, and a few rows of `a` are no longer padded to an instruction's height.
"""

from __future__ import annotations

from tilewright import ir
from tilewright.ir.ops import ELEMENTWISE
from tilewright.passes.analysis.operand_prologue import Users, operand_prologue
from tilewright.passes.layout import mma
from tilewright.passes.plain.orientation import best_transposed, families_of
from tilewright.passes.plain.simplify import simplify
from tilewright.passes.target import Chip


def swap_operands(kernel: ir.Kernel, chip: Chip) -> ir.Kernel:
    users, transposed = ir.users_of(kernel.body), set[ir.Value]()
    for loop in (op for op in kernel.body.walk() if op.name == "parallel"):
        dots = [op for op in loop.walk() if op.name == "dot"]
        # All or none, since dots that meet in a sum or a gate must keep one layout.
        is_chosen = kernel.auto and loop.location in kernel.auto.transposed
        if is_chosen or all(
            dot not in loop.body.ops and _gains(dot, users, chip.tensor_cores) for dot in dots
        ):
            transposed.update(*families_of(dots, loop, users))
        elif chip.tensor_cores.is_asynchronous:
            transposed |= best_transposed(loop, users, chip.tensor_cores, kernel.options.warps)
    return simplify(_Swapper(transposed, users).run(kernel)) if transposed else kernel


def _gains(dot: ir.Op, users: Users, cores: mma.TensorCores) -> bool:
    left, right = dot.operands[:2]
    fits = right.dtype.itemsize == 2 and right.shape[1] % (mma.WARP_ROWS * cores.group) == 0
    return fits and cores.supports(dot) and bool(left.made_by("load") and operand_prologue(dot, 1, users))


class _Swapper(ir.Rewriter):
    """Each chosen value is mapped to its transpose. Whatever else reads one gets it transposed back."""

    def __init__(self, transposed: set[ir.Value], users: Users) -> None:
        super().__init__()
        self._transposed, self._users = transposed, users

    def __getitem__(self, value: ir.Value) -> ir.Value:
        copy = super().__getitem__(value)
        return self._transpose(copy) if value in self._transposed else copy

    def _transpose(self, x: ir.Value) -> ir.Value:
        if inner := x.made_by("transpose"):
            return inner.operands[0]
        return self.b.emit("transpose", [x], _flipped(x.type), order=(1, 0))

    def _transpose_of(self, value: ir.Value) -> ir.Value:
        """The transpose of `value`. It is pushed towards the loads, whose views can take it for nothing."""
        if value in self._transposed or value.is_scalar:
            return super().__getitem__(value)
        op = value.made_by(*ELEMENTWISE)
        is_here = self[value].block is self.b.current
        if op and is_here and len(self._users[value]) == 1:
            return self._transposed_copy(op)
        return self._transpose(self[value])

    def _transposed_copy(self, op: ir.Op) -> ir.Value:
        return self.b.emit(
            op.name, list(map(self._transpose_of, op.operands)), _flipped(op.result.type), **op.attrs
        )

    def _flows(self, values: list[ir.Value], results: list[ir.Value]) -> list[ir.Value]:
        """Operands or yields, of which the last flow into `results`."""
        first = len(values) - len(results)
        return [
            self._transpose_of(x) if i >= first and results[i - first] in self._transposed else self[x]
            for i, x in enumerate(values)
        ]

    def _type(self, value: ir.Value) -> ir.Type:
        return _flipped(value.type) if value in self._transposed else value.type

    def visit(self, op: ir.Op) -> None:
        b = self.b
        is_transposed_store = op.name == "store" and op.operands[1] in self._transposed
        if is_transposed_store and not (view := ir.View.of(self[op.operands[0]])).is_gather:
            b.store(view.transposed(), self._transpose_of(op.operands[1]))
        elif op.name == "transpose" and op.operands[0] in self._transposed and op.attrs["order"] == (1, 0):
            self.bind(op.results, [self._transpose_of(op.operands[0])])
        elif self._transposed.isdisjoint(op.results):
            self.copy(op)
        elif op.blocks:
            operands = self._flows(op.operands, [] if op.name == "if" else op.results)
            blocks = [self.copy_block(op, block) for block in op.blocks]
            b.location = op.location
            types = [self._type(x) for x in op.results]
            self.bind(op.results, b.add(op.name, operands, types, blocks, **op.attrs).results)
        elif op.name == "dot":
            left, right, extent, *acc = op.operands
            operands = [
                self._transpose_of(right),
                self._transpose_of(left),
                self[extent],
                *map(self._transpose_of, acc),
            ]
            self.bind(op.results, [b.emit("dot", operands, self._type(op.result), **op.attrs)])
        else:
            self.bind(op.results, [self._transposed_copy(op)])

    def copy_block(self, owner: ir.Op, block: ir.Block) -> ir.Block:
        args = self.copy_arguments(owner, block)
        for old, new in zip(block.args, args, strict=True):
            new.type = self._type(old)
        with self.b.block(*args) as copy:
            self.visit_all(block.ops)
            copy.yields = self._flows(block.yields, owner.results)
        return copy


def _flipped(type: ir.Type) -> ir.Type:
    return ir.tile_type(type.dtype, type.shape[::-1])

"""Checks that IR is well formed. A failure is a fault of the compiler, not of the kernel."""

from __future__ import annotations

from tilewright.ir import dtypes
from tilewright.ir.errors import CompileError
from tilewright.ir.nodes import Block, Const, Kernel, Op, Value
from tilewright.ir.ops import BINARY, COMPARISONS, ELEMENTWISE, FMAS, OPS, UNARY
from tilewright.ir.rewrite import carried
from tilewright.ir.views import View


def verify(kernel: Kernel) -> None:
    _verify_block(kernel.body, set(), None)


def _verify_block(block: Block, outer: set[Value], owner: Op | None) -> None:
    visible = outer | set(block.args)
    for op in block.ops:
        _expect(op, op.name in OPS, "is unknown")
        _expect(op, all(isinstance(x, Const) or x in visible for x in op.operands), "uses an unseen value")
        _expect(op, _has_right_arity(op), f"takes ({OPS[op.name].signature})")
        _expect(op, _has_right_types(op), f"has wrong types: {op.operands} -> {op.results}")
        for inner in op.blocks:
            _verify_block(inner, visible, op)
        visible.update(op.results)
    if owner is not None:
        _expect(
            owner, all(isinstance(x, Const) or x in visible for x in block.yields), "yields an unseen value"
        )


def _expect(op: Op, holds: bool, complaint: str) -> None:
    if not holds:
        raise CompileError(f"internal error: operation '{op.name}' {complaint}", op.location)


def _has_right_arity(op: Op) -> bool:
    operands, _, attrs = OPS[op.name].signature.partition(";")
    names = operands.replace(",", " ").split()
    least = sum(name[0] not in "*[" for name in names)
    most = len(op.operands) if "*" in operands else len(names)
    return least <= len(op.operands) <= most and set(attrs.replace(",", " ").split()) <= set(op.attrs)


def _broadcasts(x: Value, shape: tuple[int, ...]) -> bool:
    same_rank = len(x.shape) == len(shape)
    return x.is_scalar or (same_rank and all(a in (1, b) for a, b in zip(x.shape, shape, strict=True)))


def _has_right_types(op: Op) -> bool:
    xs = op.operands
    if op.name in ELEMENTWISE:
        alike = (
            xs if op.name in UNARY | BINARY | COMPARISONS | FMAS else xs[1:] if op.name == "select" else []
        )
        result = [] if op.name in COMPARISONS else op.results
        return len({x.dtype for x in [*alike, *result]}) <= 1 and all(
            x.type.kind == "tile" and _broadcasts(x, op.result.shape) for x in xs
        )
    match op.name:
        case "if" | "for" | "while":
            head = dtypes.int64 if op.name == "for" else dtypes.bool_
            return xs[0].dtype is head and all(
                x.type == result.type for result, flows, arg in carried(op) for x in [*flows, arg or result]
            )
        case "view":
            view = View.of(op.result)
            return (
                len(view.extents) == len(view.shape)
                and len(xs) == 1 + len(view.sizes) + len(view.shape) + len(view.remap.operands)
                and len(view.axes) == len(view.shape)
                and all(x.dtype is dtypes.int64 and _broadcasts(x, view.shape) for x in xs[1:])
            )
        case "load":
            return (xs[0].dtype, xs[0].shape) == (op.result.dtype, op.result.shape)
        case "store" | "atomic" | "copy_in" | "copy_out":
            return xs[0].type.kind == "view" and (xs[0].dtype, xs[0].shape) == (xs[1].dtype, xs[1].shape)
        case "dot" | "mma":
            (m, k), (inner, n) = xs[0].shape, xs[1].shape
            k *= 2 if op.name == "mma" and xs[4:] else 1
            return k == inner and op.result.shape == (m, n) and xs[0].dtype.itemsize == xs[1].dtype.itemsize
        case "reshape" | "transpose":
            return xs[0].type.size == op.result.type.size
    return True

"""Atomics, and workspace."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal, get_args

from tilewright import ir
from tilewright.ir import dtypes
from tilewright.language import indexing
from tilewright.language.arithmetic import as_dtype
from tilewright.language.arrays import Array, Operand, Tensor, Tile, as_index, as_tile, describe, view_of
from tilewright.language.context import builder, current, fail
from tilewright.language.extents import trimmed
from tilewright.language.reshaping import contiguous_strides
from tilewright.language.sizes import bounded, learn_alignment

KB = 1 << 10
MB = 1 << 20
GB = 1 << 30
_ALIGNMENT = 16  # of a workspace's address

Order = Literal["relaxed", "acquire", "release", "acq_rel"]


def check_atomic(kind: str, dtype: ir.DType) -> None:
    is_short = dtype.itemsize == 2 and (kind in ("min", "max") or (kind == "add" and dtype.is_float))
    if (dtype.itemsize < 4 and not is_short) or (dtype.is_float and kind in ("and", "or", "xor")):
        fail(f"atomic {kind} is not available for {dtype}")


def _atomic(kind: str, order: Order, target: Array, *operands: Operand) -> Tile:
    if not isinstance(order, str) or order not in get_args(Order):
        given = repr(order) if isinstance(order, str) else describe(order)
        fail(f'the order of an atomic is "relaxed", "acquire", "release" or "acq_rel", not {given}')
    view = view_of(target) if isinstance(target, Tensor) else getattr(target, "origin", None)
    if view is None:
        fail(f"an atomic works on part of a tensor, such as out[m], not on {describe(target)}")
    check_atomic(kind, view.base.dtype)
    values = []
    for operand in operands:
        view, value = indexing.conform(view, as_tile(operand))
        values.append(value)
    values = [trimmed(value, view.shape) for value in values]
    attrs = {} if order == "relaxed" else {"order": order}
    old = builder().emit("atomic", [builder().view(view), *values], values[0].type, kind=kind, **attrs)
    return indexing.loaded(old, view.extents)


def atomic_add(target: Array, value: Operand, *, order: Order = "relaxed") -> Tile:
    """Adds to each element of a view in one step, and returns what it held. Repeated indices all count.

    What an iteration or a role did before a "release" is over, and visible, after each later "acquire" of the
    same element. "acq_rel" is both.
    """
    return _atomic("add", order, target, value)


def atomic_min(target: Array, value: Operand, *, order: Order = "relaxed") -> Tile:
    """Like `atomic_add`, keeping the lesser."""
    return _atomic("min", order, target, value)


def atomic_max(target: Array, value: Operand, *, order: Order = "relaxed") -> Tile:
    """Like `atomic_add`, keeping the greater."""
    return _atomic("max", order, target, value)


def atomic_and(target: Array, value: Operand, *, order: Order = "relaxed") -> Tile:
    """Like `atomic_add`, with bitwise and."""
    return _atomic("and", order, target, value)


def atomic_or(target: Array, value: Operand, *, order: Order = "relaxed") -> Tile:
    """Like `atomic_add`, with bitwise or."""
    return _atomic("or", order, target, value)


def atomic_xor(target: Array, value: Operand, *, order: Order = "relaxed") -> Tile:
    """Like `atomic_add`, with exclusive or."""
    return _atomic("xor", order, target, value)


def atomic_exchange(target: Array, value: Operand, *, order: Order = "relaxed") -> Tile:
    """Writes `value`, and returns what each element held."""
    return _atomic("exchange", order, target, value)


def atomic_cas(target: Array, expected: Operand, value: Operand, *, order: Order = "relaxed") -> Tile:
    """Writes `value` where an element has the bits of `expected`, and returns what each held."""
    return _atomic("cas", order, target, value, expected)


def workspace(shape: int | Sequence[int], dtype: ir.DType = dtypes.float32) -> Tensor:
    """An unwritten tensor that lasts for this call of the kernel, to pass data between its loops."""
    context, b = current(), builder()
    sizes = [as_index(n, "a size") for n in (shape if isinstance(shape, tuple | list) else [shape])]
    if context.in_parallel or context.launch or not all(size.host for size in sizes):
        fail("a workspace is made outside tw.parallel and tw.launch, with sizes that are known before launch")
    for size in sizes:
        context.demand(b.apply("ge", size, 0), "a workspace cannot have the negative size ", size)
    sizes = [b.apply("max", size, 0) for size in sizes]  # the demand does not hold in a branch not taken
    group, type = -1 - sum(op.name == "tensor" for op in b.root.ops), ir.Type("tensor", as_dtype(dtype))
    if len(sizes) > 1:  # TMA needs to know of these sizes what it knows of an argument's
        learn_alignment(sizes[-1], _ALIGNMENT // type.dtype.itemsize)
        sizes = [bounded(size) for size in sizes]
    # No stride of a workspace that can be allocated wraps, but the facts of a long product do not show it.
    operands = [*sizes, *(b.apply("max", stride, 0) for stride in contiguous_strides(sizes))]
    base = b.add("tensor", operands, [type], (), b.root, index=None, alignment=_ALIGNMENT, group=group).result
    return Tensor._of(base)

"""What the passes and the targets need to know of atomics that order memory, and of loops that wait."""

from __future__ import annotations

from collections.abc import Iterable

from tilewright.ir.nodes import Op, Value
from tilewright.ir.ops import OPS
from tilewright.ir.rewrite import needed_by


def acquires(op: Op) -> bool:
    return op.name == "atomic" and op.attrs.get("order") in ("acquire", "acq_rel")


def releases(op: Op) -> bool:
    return op.name == "atomic" and op.attrs.get("order") in ("release", "acq_rel")


def has_order(ops: Iterable[Op]) -> bool:
    return any(acquires(op) or releases(op) for top in ops for op in top.walk())


def is_spin_loop(op: Op) -> bool:
    """Whether it is a `while` whose end depends on what an atomic inside it finds."""
    atomics = [inner for inner in op.walk() if inner.name == "atomic"] if op.name == "while" else []
    return bool(atomics) and not needed_by(op.body.yields[:1], op).isdisjoint(x.result for x in atomics)


def has_spin_loop(scope: Op) -> bool:
    return any(map(is_spin_loop, scope.walk()))


def deciding_state(loop: Op) -> list[Value]:
    """What a `while` carries, less what changes neither its end nor its effects, such as a count of tries."""
    needed = needed_by([loop, *(op for op in loop.walk() if OPS[op.name].effect == "write")], loop)
    return [arg for arg in loop.body.args if arg in needed]

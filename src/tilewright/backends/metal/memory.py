"""Loads, stores and atomics. Metal's atomics are on 32-bit words."""

from __future__ import annotations

from tilewright import ir
from tilewright.backends.metal.role import Role, Rule
from tilewright.backends.simt import memory

_ON_HALVES = ("add", "min", "max")


def _atomic(role: Role, op: ir.Op) -> None:
    access, kind, dtype = memory.Access(role, op), op.attrs["kind"], op.result.dtype
    type = access.type

    def update(at: str, operand: str, expected: str) -> str:
        if kind == "cas":
            words = f"(device u32 *)({at}), bits_of({expected}), bits_of({operand})"
            return f"bit_cast<{type}>(compare_and_swap({words}))"
        if dtype.itemsize == 2:
            return f"atomic_on_half<{_ON_HALVES.index(kind)}>({at}, {operand})"
        if kind in ("min", "max") and dtype.is_float:
            return f"atomic_extreme<{str(kind == 'max').lower()}>({at}, {operand})"
        name = "exchange" if kind == "exchange" else f"fetch_{kind}"
        word = f"(device metal::atomic<{type}> *)({at})"
        return f"metal::atomic_{name}_explicit({word}, {operand}, metal::memory_order_relaxed)"

    memory.atomic(access, update)


RULES: dict[str, Rule] = {
    "load": lambda role, op: memory.load(memory.Access(role, op)),
    "store": lambda role, op: memory.store(memory.Access(role, op)),
    "atomic": _atomic,
}

"""A role in Metal's dialect. It is always the whole threadgroup."""

from __future__ import annotations

from collections.abc import Callable

from tilewright import ir
from tilewright.backends.expressions import c_type
from tilewright.backends.simt import arguments, role
from tilewright.backends.simt.helpers import Helpers
from tilewright.passes.layout.plan import LaunchPlan
from tilewright.passes.target import METAL

Rule = Callable[["Role", ir.Op], None]


class Arguments(arguments.Arguments):
    def pointer_type(self, tensor: ir.Value) -> str:
        return f"device {super().pointer_type(tensor)}"

    @property
    def tensors(self) -> list[ir.Value]:
        return list(self._tensors)

    @property
    def scalars(self) -> list[ir.Value]:
        return list(self._scalars)

    def unpacking(self) -> list[str]:
        lines = []
        for slot, (value, name) in enumerate(self._scalars.items(), 1):
            text = f"from_bits<float>(scalars[{slot}])" if value.dtype.is_float else f"scalars[{slot}]"
            text = f"to_{c_type(value)}({text})" if value.dtype.is_narrow_float else text
            lines.append(f"const {c_type(value)} {name} = {text};")
        return lines


class Role(role.Role):
    arguments: Arguments

    def __init__(self, plan: LaunchPlan, helpers: Helpers, rules: role.Rules, checks: list[ir.Op]) -> None:
        (op,) = plan.roles
        super().__init__(op, plan, Arguments(plan.launch), rules)
        self.helpers, self.checks = helpers, checks
        self.shared_space = "device " if plan.shared_bytes > METAL.shared_bytes else "threadgroup "

    def sync(self) -> None:
        self.line("sync_threadgroup();" if self.warps > 1 else "sync_simdgroup();")

    def store_vector(self, count: int, type: str, pointer: str, element: str) -> str:
        fill = f'_Pragma("unroll") for (int j = 0; j < {count}; j++) v.at[j] = {element};'
        return f"{{ Vector<{count}, {type}> v; {fill} store_vector({pointer}, v); }}"

    def native(self, op: ir.Op) -> str:
        """It is put in the standard library's namespace, so that its body finds those names first."""
        function: ir.Native = op.attrs["function"]
        body = dict(function.bodies).get("metal")
        if body is None:
            raise ir.CompileError(f"the native function '{function.name}' has no metal body", op.location)
        if not body.isascii():
            raise ir.CompileError(f"the metal body of '{function.name}' must be ASCII", op.location)
        return "metal::" + self.helpers.define_native(op, body, "namespace metal { DEVICE", " }")

"""The scalars and tensors that one kernel function takes from the host, gathered as its body is written."""

from __future__ import annotations

from tilewright import ir
from tilewright.backends.expressions import C_TYPES, literal
from tilewright.ir.signals import tensors_changing


class Arguments:
    def __init__(self, launch: ir.Op) -> None:
        # The suffix keeps authors' names apart from C++'s, the helpers' and the emitter's own.
        self.names = ir.Names(suffix="_")
        self._inside = set(launch.defined())
        self._written = {x.definition.attrs["group"] for x in tensors_changing([launch])}
        self._scalars: dict[ir.Value, str] = {}
        self._tensors: dict[ir.Value, str] = {}

    def scalar(self, value: ir.Value) -> str:
        value = ir.as_value(value)
        if isinstance(value, ir.Const):
            return literal(value)
        return (
            self.names[value] if value in self._inside else self._scalars.setdefault(value, self.names[value])
        )

    def tensor(self, tensor: ir.Value) -> str:
        return self._tensors.setdefault(tensor, self.names[tensor])

    def pointer_type(self, tensor: ir.Value) -> str:
        return (
            f"{'const ' * (tensor.definition.attrs['group'] not in self._written)}{C_TYPES[tensor.dtype]} *"
        )

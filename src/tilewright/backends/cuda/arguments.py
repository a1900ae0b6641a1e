"""What one kernel function takes from the host, gathered as its body is written."""

from __future__ import annotations

from tilewright import ir
from tilewright.backends.cuda.helpers import Helpers
from tilewright.backends.cuda.module import Site, TensorMap
from tilewright.backends.expressions import c_type
from tilewright.backends.host import HostWriter
from tilewright.backends.simt import arguments
from tilewright.passes.analysis.tma import TensorMapSpec
from tilewright.passes.target import Chip


def _field(dtype: ir.DType) -> tuple[str, str]:
    """The C type and `struct` code of a scalar argument, which takes 8 bytes."""
    if dtype is ir.dtypes.float32:
        return "alignas(8) float", "f4x"  # ptxas would convert a double at each use, even in a loop
    return ("double", "d") if dtype.is_float else ("i64", "Q" if dtype.kind == "uint" else "q")


class Unit:
    """What the functions of one module share."""

    def __init__(self, pointers: dict[ir.Value, int], chip: Chip) -> None:
        self.helpers = Helpers(chip)
        self.sites: list[Site] = []
        self.pointers = pointers  # each tensor's place among a call's addresses

    def site(
        self, location: ir.Location | None, texts: list[str], items: list[tuple[str, list[int], str]]
    ) -> int:
        self.sites.append(Site(location, texts, items))
        return len(self.sites) - 1


class Arguments(arguments.Arguments):
    def __init__(self, launch: ir.Op, unit: Unit) -> None:
        super().__init__(launch)
        self._unit = unit
        self._maps: dict[str, tuple[TensorMap, ir.Value, TensorMapSpec]] = {}
        self._has_report = False

    def report(self) -> str:
        self._has_report = True
        return "arguments.report"

    def tensor_map(
        self, tensor: ir.Value, spec: TensorMapSpec, box: list[int], swizzle: int, is_last: bool, adds: bool
    ) -> str:
        box = box + [1] * (len(spec.order) - len(box))
        pointer, dtype = self._unit.pointers[tensor], tensor.dtype
        floats = dtype.name if adds and dtype.is_float else ""
        map = TensorMap(pointer, dtype.itemsize, box, swizzle, is_last, spec.sweeps, floats)
        wanted = map, tensor, spec
        name = next((name for name, known in self._maps.items() if known == wanted), None)
        name = name or self.names.fresh(f"{tensor.name}{'_last' * is_last}_map")
        self._maps[name] = wanted
        return f"&arguments.{name}"

    @property
    def map_addresses(self) -> list[str]:
        return [f"&arguments.{name}" for name in self._maps]

    @property
    def maps(self) -> list[TensorMap]:
        return [map for map, _, _ in self._maps.values()]

    @property
    def pointers(self) -> list[int]:
        return [self._unit.pointers[tensor] for tensor in self._tensors] + [-1] * self._has_report

    @property
    def scalar_codes(self) -> str:
        return "".join(_field(x.dtype)[1] for x in self._scalars)

    def fields(self) -> list[str]:
        return [
            *(f"TensorMap {name};" for name in self._maps),
            *(f"{self.pointer_type(tensor)}{name};" for tensor, name in self._tensors.items()),
            *["i64 *report;"] * self._has_report,
            *(f"{_field(x.dtype)[0]} {name};" for x, name in self._scalars.items()),
        ] or ["i64 unused;"]

    def unpacking(self) -> list[str]:
        lines = [
            f"{self.pointer_type(tensor)}const {name} = arguments.{name};"
            for tensor, name in self._tensors.items()
        ]
        for value, name in self._scalars.items():
            field = (
                f"to_{c_type(value)}(arguments.{name})"
                if value.dtype.is_narrow_float
                else f"arguments.{name}"
            )
            lines.append(f"const {c_type(value)} {name} = {field};")
        return lines

    def for_host(self, host: HostWriter) -> str:
        """The Python expressions for a launch's scalars, and for its maps' sizes and strides."""
        maps = []
        for _, tensor, spec in self._maps.values():
            sizes, strides = ir.sizes_of(tensor), ir.strides_of(tensor)
            ends = [
                " + ".join(f"{factor} * {host[term]}" for term, factor in end.items()) or "0"
                for end in spec.ends
            ]
            clamped = [
                f"max(min({end}, {host[sizes[axis]]}), 1)" for end, axis in zip(ends, spec.order, strict=True)
            ]
            steps = [f"{host[strides[axis]]} * {tensor.dtype.itemsize}" for axis in spec.order[1:]]
            maps.append(f"(({', '.join(clamped)},), ({''.join(f'{step}, ' for step in steps)}))")
        return f"{host.listed(list(self._scalars))}, [{', '.join(maps)}]"

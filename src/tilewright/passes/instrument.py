"""Adds the marks of a timeline to a kernel that is ready to run, so that they change none of its plans."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from tilewright import ir
from tilewright.ir.nodes import sources_first

TILES, ROLES, WAITS, TRANSFERS = 1, 2, 3, 4
_NO_NUMBER = ir.Const(-1)
_TRANSFER_KINDS = {
    "copy_in": "copy", "copy_out": "copy", "copy_wait": "copy wait",
    "mma": "mma", "dot": "mma", "mma_wait": "mma wait",
}  # fmt: skip


@dataclass(frozen=True)
class Site:
    """Code between two marks. Those of site n have the codes 2n and 2n + 1."""

    kind: str  # role, tile, wait, or one of _TRANSFER_KINDS' values
    name: str
    role: str
    location: ir.Location | None


def add_marks(kernel: ir.Kernel, level: int, records_at: int | None = None) -> list[Site]:
    """Changes `kernel` in place. Its marks write to the call's tensor number `records_at`, if any."""
    marker = _Marker(level)
    if records_at is not None:
        group = min((op.attrs["group"] for op in kernel.body.walk() if op.name == "tensor"), default=0) - 1
        type = ir.Type("tensor", ir.dtypes.int64)
        op = ir.Builder().add("tensor", [], [type], index=records_at, alignment=16, group=group)
        op.result.name, op.result.block = "records", kernel.body
        kernel.body.ops.insert(0, op)
        marker.records = op.results
    for op in list(kernel.body.walk()):
        if op.name == "launch":
            marker.launch(op)
        elif op.name == "parallel":
            marker.parallel(op)
    return marker.sites


def tensor_count(kernel: ir.Kernel) -> int:
    """How many of a call's tensors reach to the last one that the kernel uses."""
    return 1 + max(
        ir.arguments_behind(op.result for op in kernel.body.walk() if op.name == "tensor"), default=-1
    )


class _Marker:
    def __init__(self, level: int) -> None:
        self.sites: list[Site] = []
        self.records: list[ir.Value] = []
        self._level = level

    def launch(self, launch: ir.Op) -> None:
        loops = {op: list(_tile_loops(op.body, launch)) for op in launch.body.ops if op.name == "role"}
        lead = max(loops, key=lambda role: (bool(loops[role]), role.attrs["warps"]), default=None)
        for role, own in loops.items():
            name = role.attrs["name"]
            self._operations(role.body, name)
            for loop in own if role is lead or self._level >= ROLES else ():
                self._enclose(loop.body, Site("tile", "tile", name, loop.location), loop.body.args[0])
            if role is lead and not own:
                self._enclose(role.body, Site("tile", "tile", name, role.location), _NO_NUMBER)
            self._enclose(role.body, Site("role", name, name, role.location), _NO_NUMBER)

    def parallel(self, loop: ir.Op) -> None:
        b = ir.Builder()
        number: ir.Value = ir.Const(0)
        for start, size, step in zip(loop.body.args, loop.operands, loop.attrs["steps"], strict=True):
            before = b.apply("mul", number, b.ceil_div(size, step))
            number = b.apply("add", before, b.apply("floordiv", start, step))
        self._operations(loop.body, "main")
        self._enclose(loop.body, Site("tile", "tile", "main", loop.location), number)
        loop.body.ops[:0] = b.root.ops

    def _operations(self, block: ir.Block, role: str) -> None:
        ops: list[ir.Op] = []
        for op in block.ops:
            for inner in op.blocks:
                self._operations(inner, role)
            if op.name == "wait":
                site = Site("wait", f"wait for {op.operands[0].name or 'events'}", role, op.location)
                begin, end = self._marks(site, op.operands[1], is_kept=self._level >= WAITS)
            elif op.name in _TRANSFER_KINDS and self._level >= TRANSFERS:
                site = Site(_TRANSFER_KINDS[op.name], _describe(op), role, op.location)
                begin, end = self._marks(site, _NO_NUMBER)
            else:
                ops.append(op)
                continue
            ops += [begin, op, end]
        block.ops = ops

    def _enclose(self, block: ir.Block, site: Site, number: ir.Value) -> None:
        begin, end = self._marks(site, number)
        block.ops = [begin, *block.ops, end]

    def _marks(self, site: Site, number: ir.Value, is_kept: bool = True) -> list[ir.Op]:
        first = 2 * len(self.sites)
        self.sites.append(site)
        return [
            ir.Op("mark", [number, *self.records], attrs={"code": code, "kind": site.kind, "kept": is_kept})
            for code in (first, first + 1)
        ]


def _describe(op: ir.Op) -> str:
    if op.name in ("copy_in", "copy_out"):
        tensor = ir.View.of(op.operands[op.name == "copy_out"]).base
        return f"copy {'from' if op.name == 'copy_in' else 'to'} {tensor.name}"
    if op.name in ("mma", "dot"):
        return "{} {}x{}x{}".format(op.name, *op.result.shape, op.operands[1].shape[0])
    return f"{op.name}({op.attrs['pending']})"


def _tile_loops(block: ir.Block, launch: ir.Op) -> Iterator[ir.Op]:
    """The outermost persistent loops: they start at a place of the block's own, and stride by the grid."""
    blocks, cluster = launch.operands[0], launch.attrs["cluster"]
    for op in block.ops:
        if op.name == "for" and _follows_from_block(op.operands[0]):
            step = op.operands[2]
            if isinstance(step, ir.Const):
                is_grid = isinstance(blocks, ir.Const) and blocks.value in (step.value, step.value * cluster)
            else:
                is_grid = step.host
            if is_grid:
                yield op
                continue
        for inner in op.blocks:
            yield from _tile_loops(inner, launch)


def _follows_from_block(value: ir.Value) -> bool:
    seen: set[ir.Value] = set()
    for x in sources_first(value, seen.__contains__):
        seen.add(x)
    return any(x.made_by("block_index") for x in seen)

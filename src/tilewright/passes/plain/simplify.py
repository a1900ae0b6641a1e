"""Small rewrites that bring a kernel to the forms that the scheduler looks for."""

from __future__ import annotations

from dataclasses import replace

from tilewright import ir
from tilewright.ir.ops import ELEMENTWISE
from tilewright.passes.analysis.bounds import Bounds


def simplify(kernel: ir.Kernel) -> ir.Kernel:
    return _Simplifier(ir.users_of(kernel.body)).run(kernel)


class _Simplifier(ir.Rewriter):
    def __init__(self, users: dict[ir.Value, list[ir.Op]]) -> None:
        super().__init__()
        self._users = users
        self._done: set[ir.Op] = set()
        self._bounds = Bounds()

    def _only_user(self, value: ir.Value, *names: str) -> ir.Op | None:
        users = self._users[value]
        return users[0] if len(users) == 1 and users[0].name in names else None

    def visit(self, op: ir.Op) -> None:
        if op in self._done or (op.name == "require" and ir.is_const(self[op.operands[0]], True)):
            return
        if op.name == "require" and self.b.current is self.b.root:
            self._bounds.assume(self[op.operands[0]])
        if op.name in ("min", "extent") and not op.result.host:
            if same := self._bounds.simpler(op, self.all(op.operands)):
                self.bind(op.results, [same])
            else:
                self.copy(op)
        elif op.name == "load" and op.result.shape:
            self._load(op)
        elif op.name != "add" or not self._accumulate(op):
            self.copy(op)

    def copy_arguments(self, owner: ir.Op, block: ir.Block) -> list[ir.Value]:
        args = super().copy_arguments(owner, block)
        if owner.name == "parallel":
            for variable, size in zip(args, self.all(owner.operands), strict=True):
                self._bounds.enter(variable, size)
        elif owner.name == "for" and owner.operands[2].facts.low > 0:
            self._bounds.enter(args[0], self[owner.operands[1]], is_serial=True)
        return args

    def _load(self, op: ir.Op) -> None:
        """A load that is only transposed, or given axes of length 1, reads a view that is so already."""
        view, value = ir.View.of(self[op.operands[0]]), op.result
        while not view.is_gather and (move := self._only_user(value, "transpose", "reshape")):
            order = move.attrs.get("order") or _unit_reshape(view, move.result.shape)
            if order is None:
                break
            axes = tuple(ir.Axis(None) if i is None else view.axes[i] for i in order)
            extents = tuple(ir.Const(1) if i is None else view.extents[i] for i in order)
            view, value = replace(view, axes=axes, extents=extents, shape=move.result.shape), move.result
            self._done.add(move)
        self.bind([value], [self.b.load(view)])

    def _accumulate(self, op: ir.Op) -> bool:
        """`acc + a @ b` accumulates in place."""
        for term, acc in (op.operands[::-1], op.operands):
            dot = term.made_by("dot")
            if not dot or len(dot.operands) > 3 or not self._only_user(term, "add"):
                continue
            # The tensor cores keep fewer bits when they sum 8-bit floats, so long sums stay outside them.
            is_float8 = dot.operands[0].dtype.is_float and dot.operands[0].dtype.itemsize == 1
            # A bias is best added afterwards: it is then read while the MMA runs, and not before it starts.
            is_beside = acc.type == term.type and term.block is op.result.block
            if is_beside and not is_float8 and not _is_loaded_in(acc, op.result.block):
                operands = self.all([*dot.operands, acc])
                self.bind(op.results, [self.b.emit("dot", operands, term.type, **dot.attrs)])
                return True
        return False


def _is_loaded_in(tile: ir.Value, block: ir.Block | None) -> bool:
    """Whether a tile follows, element by element, from what the block loads and from no other tile."""
    seen, unseen, sources = set(), [tile], []
    while unseen:
        if (x := unseen.pop()) in seen or x.shape != tile.shape:
            continue
        seen.add(x)
        if op := x.made_by(*ELEMENTWISE):
            unseen += op.operands
        else:
            sources.append(x)
    return bool(sources) and all(x.made_by("load") and x.block is block for x in sources)


def _unit_reshape(view: ir.View, shape: ir.Shape) -> list[int | None] | None:
    """The old axis behind each new one, if the reshape only adds or drops whole axes of length 1."""
    kept = [axis for axis, size in enumerate(view.shape) if size > 1]
    if [view.shape[axis] for axis in kept] != [size for size in shape if size > 1] or not shape:
        return None
    if not all(view.is_full(axis) for axis in range(len(view.shape)) if axis not in kept):
        return None
    return [kept.pop(0) if size > 1 else None for size in shape]


def strip_checks(kernel: ir.Kernel) -> ir.Kernel:
    """Drops what only the simulator and debug mode act on."""
    checks = {
        op for op in kernel.body.walk() if op.name in ("check", "breakpoint") and "always" not in op.attrs
    }
    return ir.replace_ops(kernel, checks, lambda rewriter, op: [])

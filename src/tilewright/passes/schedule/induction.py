"""Finds the induction variables of loops with dots, so that `k += 64` is as good as `tw.tiles(K, 64)`.

A variable that a loop carries has no facts, and an asynchronous copy needs to know that it is aligned. One
that grows by a constant becomes a function of a `for`'s own variable, and a `while` that only counts becomes
that `for`. Any other integer at least learns which power of two divides it. In `offsets += 64`, where
`offsets` is a tile, the variable is how far it has moved.
"""

from __future__ import annotations

import math

from tilewright import ir
from tilewright.ir import facts
from tilewright.ir.builder import collect_terms
from tilewright.ir.ops import ELEMENTWISE
from tilewright.passes.plain.simplify import simplify

_MAX_MULTIPLE = 1 << 10  # no copy gains from knowing of a larger one
_MAX_BOUND = 1 << 40  # of a counted loop's range, so that nothing which is computed from it can wrap
_MIRRORED = {"lt": "gt", "le": "ge", "gt": "lt", "ge": "le"}


def find_induction_variables(kernel: ir.Kernel) -> ir.Kernel:
    kernel = ir.replace_ops(kernel, {loop for loop in _loops(kernel) if _shifts(loop)}, _carry_offsets)
    loops = {
        loop for loop in _loops(kernel) if any(x.is_scalar and not x.dtype.is_float for x in loop.results)
    }
    if not loops:
        return kernel
    multiples = {x: n for grid in _grids(kernel) for x, n in _multiples(grid).items()}
    return simplify(_Inductor(loops, multiples).run(kernel))


def _grids(kernel: ir.Kernel) -> list[ir.Op]:
    grids = [op for op in kernel.body.walk() if op.name == "parallel"]
    return [grid for grid in grids if any(op.name == "dot" for op in grid.walk())]


def _loops(kernel: ir.Kernel) -> list[ir.Op]:
    return [op for grid in _grids(kernel) for op in grid.walk() if op.name in ("for", "while")]


def _shifts(loop: ir.Op) -> dict[ir.Value, tuple[ir.Value, ir.Op]]:
    """For each carried tile of indices that a step moves by a scalar: its first value, and that move."""
    return {
        arg: (first, move)
        for _, (first, following), arg in ir.carried(loop)
        if arg and arg.is_tile and not arg.dtype.is_float and (move := following.made_by("add", "sub"))
        if move.operands[0] is arg and move.operands[1].is_scalar
    }


def _carry_offsets(rewriter: ir.Rewriter, loop: ir.Op) -> list[ir.Value]:
    """Such a tile is its first value plus a scalar, which the loop carries in its place."""
    b, shifts, count = rewriter.b, _shifts(loop), len(loop.results)
    zeros = [ir.constant(0, arg.dtype) for arg in shifts]

    def shifted(offsets: list[ir.Value]) -> dict[ir.Value, ir.Value]:
        pairs = zip(shifts.items(), offsets, strict=True)
        return {arg: b.apply("add", rewriter[first], offset) for (arg, (first, _)), offset in pairs}

    args, offsets = rewriter.copy_arguments(loop, loop.body), [ir.Value(x.type) for x in zeros]
    with b.block(*args, *offsets) as body:
        rewriter.mapping |= shifted(offsets)
        rewriter.visit_all(loop.body.ops)
        moves = zip(offsets, shifts.values(), strict=True)
        body.yields = rewriter.all(loop.body.yields)
        body.yields += [b.apply(move.name, offset, rewriter[move.operands[1]]) for offset, (_, move) in moves]
    b.location, types = loop.location, [x.type for x in (*loop.results, *zeros)]
    results = b.add(loop.name, [*rewriter.all(loop.operands), *zeros], types, [body], **loop.attrs).results
    lasts = shifted(results[count:])
    return [lasts.get(arg, result) for arg, result in zip(loop.body.args[-count:], results, strict=False)]


def _multiples(grid: ir.Op) -> dict[ir.Value, int]:
    """For each integer, a power of two that divides it. It starts from the largest, and lowers it to fit."""
    found: dict[ir.Value, int] = {}
    slots = [slot for op in grid.walk() if op.blocks for slot in ir.carried(op) if _is_integer(slot[0])]
    found |= {x: _MAX_MULTIPLE for result, _, arg in slots for x in (result, arg) if x}

    def known(x: ir.Value) -> ir.Facts:
        return x.facts._replace(multiple=found[x]) if x in found else x.facts

    before = None
    while found != before:
        before = dict(found)
        for op in grid.walk():
            if op.name in ELEMENTWISE and all(map(_is_integer, (op.result, *op.operands[-1:]))):
                inferred = facts.infer(op.name, [known(x) for x in op.operands], op.result.dtype)
                found[op.result] = math.gcd(inferred.multiple, _MAX_MULTIPLE)
        for result, flows, arg in slots:
            found[result] = found[arg or result] = math.gcd(
                found[result], *(known(x).multiple for x in flows)
            )
    return found


def _is_integer(x: ir.Value) -> bool:
    return x.is_scalar and not x.dtype.is_float and x.dtype is not ir.dtypes.bool_


def _offset(value: ir.Value, base: ir.Value) -> int | None:
    """The constant by which `value` exceeds `base`, if there is one."""
    terms: dict[ir.Value, int] = {}
    collect_terms(value, 1, terms)
    collect_terms(base, -1, terms)
    offset = terms.pop(ir.Const(1), 0)
    return None if any(terms.values()) else offset


def _strides(loop: ir.Op) -> dict[ir.Value, tuple[ir.Value, int]]:
    """For each carried index that grows by a constant: its first value, and that constant."""
    slots = [(arg, *flows) for _, flows, arg in ir.carried(loop) if arg and arg.type == ir.INDEX]
    return {arg: (first, stride) for arg, first, following in slots if (stride := _offset(following, arg))}


def _is_small(*values: ir.Value) -> bool:
    return all(x.facts.low > -_MAX_BOUND and x.facts.high < _MAX_BOUND for x in values)


class _Inductor(ir.Rewriter):
    def __init__(self, loops: set[ir.Op], multiples: dict[ir.Value, int]) -> None:
        super().__init__()
        self._loops, self._multiples = loops, multiples

    def visit(self, op: ir.Op) -> None:
        if op in self._loops and (bounds := self._range(op)):
            self._counted(op, bounds)
        else:
            self.copy(op)
        for old in op.results if op.blocks else ():
            self._tell_multiple(old)

    def copy_arguments(self, owner: ir.Op, block: ir.Block) -> list[ir.Value]:
        args = super().copy_arguments(owner, block)
        for old in block.args:
            self._tell_multiple(old)
        return args

    def _tell_multiple(self, old: ir.Value) -> None:
        new = self[old]
        if old in self._multiples and not isinstance(new, ir.Const):
            new.facts = new.facts._replace(multiple=math.lcm(new.facts.multiple, self._multiples[old]))

    def _range(self, loop: ir.Op) -> list[ir.Value] | None:
        """That of a `for` with a constant step, or of a `while` that counts to a fixed bound."""
        if loop.name == "for":
            bounds = self.all(loop.operands[:3])
            return (
                bounds if isinstance(bounds[2], ir.Const) and bounds[2].value and _is_small(*bounds) else None
            )
        b, test = self.b, loop.body.yields[0].made_by(*_MIRRORED)
        if test is None:
            return None
        inside = set(loop.defined())
        for name, (tested, bound) in (
            (test.name, test.operands),
            (_MIRRORED[test.name], test.operands[::-1]),
        ):
            for arg, (first, stride) in _strides(loop).items():
                offset, rises = _offset(tested, arg), name[0] == "l"
                if offset is None or bound in inside or rises != (stride > 0):
                    continue
                # The test is of the next value plus something, which moves over to the bound's side.
                start, limit, shift = self[first], self[bound], offset - stride
                if not _is_small(start, limit, ir.Const(shift), ir.Const(stride)):
                    continue
                stop = b.apply("add", limit, (name[1] == "e") * (1 if rises else -1) - shift)
                # A `while` may differ from that range in whether it starts at all.
                entry, tested_first = self[loop.operands[0]], b.apply("add", start, shift)
                spellings = b.apply(name, tested_first, limit), b.apply(_MIRRORED[name], limit, tested_first)
                if entry in spellings:
                    return [start, stop, ir.Const(stride)]
        return None

    def _counted(self, loop: ir.Op, bounds: list[ir.Value]) -> None:
        """Copies the loop as a `for`. It still carries each variable, for whatever reads that after it."""
        b, (start, _, step), count = self.b, bounds, len(loop.results)
        inits, olds = self.all(loop.operands[-count:]), loop.body.args[-count:]
        position, strides = b.loop_variable(*bounds), _strides(loop)  # type: ignore[arg-type]
        with b.block(position, *(ir.Value(x.type, x.facts) for x in olds)) as body:
            self.bind(loop.body.args, body.args[-len(loop.body.args) :])
            for old in olds:
                self._tell_multiple(old)
            for old, (first, stride) in strides.items():
                if stride == step.facts.low:
                    value = b.apply("add", position, b.difference(self[first], start))
                else:
                    steps = b.apply("floordiv", *self._distance(position, start, step))
                    value = b.apply("add", self[first], b.apply("mul", steps, stride))
                self.bind([old], [value])
            self.visit_all(loop.body.ops)
            body.yields = self.all(loop.body.yields[-count:])
        b.location = loop.location
        self.bind(loop.results, b.add("for", [*bounds, *inits], [x.type for x in inits], [body]).results)

    def _distance(self, position: ir.Value, start: ir.Value, step: ir.Value) -> tuple[ir.Value, int]:
        """How far a `for` has gone, and how far a step takes it. The clamp only shows the facts a sign."""
        ends = (position, start) if step.facts.low > 0 else (start, position)
        return self.b.apply("max", self.b.apply("sub", *ends), 0), abs(step.facts.low)

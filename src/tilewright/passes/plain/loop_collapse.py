"""Makes one loop of a nest that only accumulates dots, so that one pipeline runs through all of it."""

from __future__ import annotations

from tilewright import ir
from tilewright.ir.ops import is_pure

_MAX_TRIP_COUNT = 256  # of an outer loop; counting through a longer one would take 64-bit divisions


def collapse_loops(kernel: ir.Kernel) -> ir.Kernel:
    return _Collapser().run(kernel) if any(_nest(op)[1:] for op in kernel.body.walk()) else kernel


def _nest(loop: ir.Op) -> list[ir.Op]:
    """The loop and those inside it, as far as each does nothing but run the next, whose range is fixed."""
    if loop.name != "for" or not has_fixed_range(loop) or not any(op.name == "dot" for op in loop.walk()):
        return []
    *before, last = loop.body.ops
    inner = _nest(last)
    is_idle = all(is_pure(op.name) and not any(x.is_tile for x in op.results) for op in before)
    carried = loop.body.args[1:]
    is_handed_on = carried and last.operands[3:] == carried and last.results == loop.body.yields
    if not (inner and is_idle and is_handed_on and _is_short(loop)):
        return [loop]
    # Collapsed, a value from the start of an outer iteration could not be told from the running one.
    readers = [*before, *last.body.walk()]
    read = {*last.body.yields, *(x for op in readers for x in op.inputs())}
    does_more = any(op.name in ("for", "while", "store") for op in inner[-1].body.walk())
    return [loop] if read.intersection(carried) or does_more else [loop, *inner]


def has_fixed_range(loop: ir.Op) -> bool:
    """Whether a `for` counts up by a constant, between bounds that are known before launch."""
    start, stop, step = loop.operands[:3]
    return start.host and stop.host and isinstance(step, ir.Const) and step.value > 0


def _is_short(loop: ir.Op) -> bool:
    start, stop, step = (x.facts for x in loop.operands[:3])
    return stop.high - start.low <= _MAX_TRIP_COUNT * step.low


class _Collapser(ir.Rewriter):
    def visit(self, op: ir.Op) -> None:
        if len(nest := _nest(op)) < 2:
            self.copy(op)
            return
        b, counts, total = self.b, [], ir.as_value(1)
        for loop in nest:
            start, stop, step = self.all(loop.operands[:3])
            counts.append(b.apply("max", b.ceil_div(b.apply("sub", stop, start), step), 0))
            total = b.apply("mul", total, counts[-1])
        inits, innermost = self.all(op.operands[3:]), nest[-1].body
        iteration = b.loop_variable(0, total, 1, "step")
        with b.block(iteration, *(ir.Value(x.type) for x in inits)) as body:
            places, rest = list[ir.Value](), iteration
            for count in (b.apply("max", n, 1) for n in counts[:0:-1]):
                places.insert(0, b.apply("mod", rest, count))
                rest = b.apply("floordiv", rest, count)
            # The clamp never changes the outermost place; it lets the facts show how small that is.
            places.insert(0, b.apply("min", rest, b.apply("sub", b.apply("max", counts[0], 1), 1)))
            self.bind(innermost.args[1:], body.args[1:])
            for loop, place in zip(nest, places, strict=True):
                start, _, step = self.all(loop.operands[:3])
                self.bind(loop.body.args[:1], [b.apply("add", start, b.apply("mul", place, step))])
                self.visit_all(loop.body.ops if loop is nest[-1] else loop.body.ops[:-1])
            body.yields = self.all(innermost.yields)
        b.location = op.location
        self.bind(op.results, b.add("for", [0, total, 1, *inits], [x.type for x in inits], [body]).results)

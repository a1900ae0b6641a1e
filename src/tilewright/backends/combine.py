"""A scan's function as statements of C or C++."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from tilewright import ir
from tilewright.backends.expressions import bare, c_type


def combination(
    combine: ir.Combine,
    targets: Sequence[str],
    arguments: Sequence[str],
    names: ir.Names,
    literal: Callable[[ir.Const], str],
    expression: Callable[[ir.Op, Sequence[str]], str],
) -> str:
    """A block that assigns the function's results to `targets`, which may be among its arguments."""

    def text(x: ir.Value) -> str:
        return literal(x) if isinstance(x, ir.Const) else names[x]

    body = combine.body
    definitions = [
        *zip(body.args, arguments, strict=True),
        *((op.result, expression(op, [text(x) for x in op.operands])) for op in body.ops),
    ]
    statements = [f"const {c_type(x)} {names[x]} = {bare(definition)};" for x, definition in definitions]
    statements += [f"{target} = {text(x)};" for target, x in zip(targets, body.yields, strict=True)]
    return f"{{ {' '.join(statements)} }}"

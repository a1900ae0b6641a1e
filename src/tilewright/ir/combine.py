"""The associative function of a scan or a fold."""

from __future__ import annotations

import functools
from dataclasses import dataclass

from tilewright.ir.dtypes import DType
from tilewright.ir.nodes import Block, Op, Value, tile_type
from tilewright.ir.printer import format_function


@dataclass(frozen=True, eq=False, slots=True)
class Combine:
    """Elementwise operations on scalars, which see nothing of the kernel but their block's arguments.

    Those are the earlier element's parts, the later one's, and then the operation's `captures`. The block
    yields the parts of the combined element.
    """

    body: Block

    def __repr__(self) -> str:
        return format_function(self.body)

    @staticmethod
    @functools.cache
    def of(kind: str, dtype: DType) -> Combine:
        """One binary operation."""
        earlier, later, result = (Value(tile_type(dtype), name=name) for name in ("earlier", "later", kind))
        result.op = Op(kind, [earlier, later], [result])
        return Combine(Block([earlier, later], [result.op], [result]))

    @property
    def kind(self) -> str | None:
        """The name of the operation, if the function is one addition, multiplication, minimum or maximum."""
        ops, args = self.body.ops, self.body.args
        is_binary = len(ops) == 1 and len(args) == 2 and set(ops[0].operands) == set(args)
        is_fold = (
            is_binary and ops[0].results == self.body.yields and ops[0].name in ("add", "mul", "min", "max")
        )
        return ops[0].name if is_fold else None

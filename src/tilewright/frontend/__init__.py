"""Turns a Python function into IR, by walking its syntax tree and evaluating what is constant."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import count
from typing import Any

from tilewright import ir
from tilewright.frontend.captures import Captures, Reads
from tilewright.frontend.closures import Session, closure_of
from tilewright.frontend.evaluation import recording
from tilewright.frontend.source import Helper, inlining
from tilewright.frontend.statements import Statements
from tilewright.frontend.values import for_kernel
from tilewright.ir.auto import USUAL_SIZE, Site
from tilewright.language import nesting
from tilewright.language.arrays import Tensor, scalar
from tilewright.language.auto import OpenSizes
from tilewright.language.context import Context

__all__ = ["Captures", "Helper", "Kind", "ScalarKind", "TensorKind", "build"]


@dataclass(frozen=True, slots=True)
class TensorKind:
    """What a kernel may assume of a tensor argument. It takes a slot for each size, then each stride."""

    dtype: ir.DType
    sizes: tuple[ir.Facts, ...]
    strides: tuple[ir.Facts, ...]
    alignment: int
    group: int


@dataclass(frozen=True, slots=True)
class ScalarKind:
    """What a kernel may assume of a scalar argument. It takes one slot."""

    dtype: ir.DType
    facts: ir.Facts | None = None


Kind = TensorKind | ScalarKind | tuple[Any, ...] | None  # a tuple holds more of these


def build(
    function: Helper,
    kinds: Mapping[str, Kind],
    constants: Mapping[str, Any],
    parameters: Sequence[ir.Number],
    options: ir.Options,
    sizes: Mapping[Site, int] | None = None,
) -> tuple[ir.Kernel, Captures]:
    """The kernel for arguments of these kinds. `parameters` holds the slots of one such call.

    Without `sizes`, a kernel that has `tw.auto` comes out as a probe, which cannot run.
    """
    open_sizes = OpenSizes(sizes, parameters)
    while True:
        singles = open_sizes.singles
        try:
            return _build(function, kinds, constants, Context(parameters, open_sizes), options)
        except ir.Error:
            if open_sizes.singles > singles:
                continue
            if open_sizes.is_probing:  # the same error, with sizes that the author could have written
                usual = {site: min(size, USUAL_SIZE) for site, size in open_sizes.sizes.items()}
                build(function, kinds, constants, parameters, options, usual)
            raise


def _build(
    function: Helper,
    kinds: Mapping[str, Kind],
    constants: Mapping[str, Any],
    context: Context,
    options: ir.Options,
) -> tuple[ir.Kernel, Captures]:
    session = Session(Reads(constants.values()))
    closure = closure_of(function, session.reads, is_kernel=True)
    location = closure.source.location(closure.tree, None)
    slots, tensors = count(1), count()
    arguments = {name: for_kernel(value) for name, value in constants.items()}

    def indices(facts: Sequence[ir.Facts], name: str) -> list[ir.Value]:
        return [context.parameter(next(slots), ir.dtypes.int64, f, f"{name}{i}") for i, f in enumerate(facts)]

    def argument(name: str, kind: TensorKind | ScalarKind | None) -> Any:
        if not isinstance(kind, TensorKind):
            return kind and scalar(context.parameter(next(slots), kind.dtype, kind.facts, name))
        operands = indices(kind.sizes, f"{name}_size") + indices(kind.strides, f"{name}_stride")
        attrs = {"index": next(tensors), "alignment": kind.alignment, "group": kind.group}
        base = context.b.add("tensor", operands, [ir.Type("tensor", kind.dtype)], **attrs).result
        base.name = name
        return Tensor._of(base)

    with context.active():
        arguments |= {name: nesting.mapped(argument, name, kind) for name, kind in kinds.items()}
        context.b.location = location
        body = Statements(closure, session, None)
        with recording(session.reads), inlining(body.call):
            body.run(arguments)
    auto = ir.Auto(context.open_sizes.sizes) if context.open_sizes.sizes else None
    kernel = ir.Kernel(function.function.__name__, context.b.root, options, location, context.early, auto)
    ir.remove_dead_code(kernel)
    ir.verify(kernel, mma_waits=False)
    return kernel, session.reads.finish()

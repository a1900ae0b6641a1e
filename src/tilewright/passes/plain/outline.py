"""Moves tile work that stands outside every `parallel` and `launch` to where a device can run it.

Work that only reads unchanging tensors is repeated by each loop that needs it. Anything else runs as a
`parallel` of one iteration, and hands its results on through workspace.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager

from tilewright import ir
from tilewright.ir.ops import OPS, is_pure
from tilewright.passes.analysis.aliasing import groups_touched

DEVICE_OPS = ("parallel", "launch")


def outline(kernel: ir.Kernel) -> ir.Kernel:
    return _Outliner(kernel).run(kernel)


def _contains_device_op(op: ir.Op) -> bool:
    return any(inner.name in DEVICE_OPS for inner in op.walk())


class _Outliner(ir.Rewriter):
    def __init__(self, kernel: ir.Kernel) -> None:
        super().__init__()
        self._kernel = kernel
        self._written = groups_touched(kernel.body.ops, written=True)
        self._on_device: set[ir.Value] = set()  # defined outside the device operations, but not by the host
        self._stored: dict[ir.Value, ir.View] = {}
        self._is_inside = False
        self._gates: list[tuple[ir.Value, bool]] = []  # conditions from the device, and what each must be

    def _is_host_work(self, op: ir.Op) -> bool:
        if op.name in ("param", "tensor", "require") or _contains_device_op(op):
            return True
        is_scalar = all(x.is_scalar and x not in self._on_device for x in [*op.operands, *op.results])
        return is_scalar and is_pure(op.name) and op.name != "native"

    def visit_all(self, ops: Iterable[ir.Op]) -> None:
        if self._is_inside:
            return super().visit_all(ops)
        waiting: list[ir.Op] = []
        for op in ops:
            if not self._is_host_work(op):
                self._on_device.update(op.results)
                waiting.append(op)
                continue
            if _contains_device_op(op):
                self._flush(waiting)
                if op.name == "if" and op.operands[0] in self._on_device and not op.results:
                    self._gate(op)
                    continue
                self._check_host_control(op)
            super().visit_all([op])
        self._flush(waiting)

    def _gate(self, branch: ir.Op) -> None:
        """The host cannot see the condition, so it launches both sides, and each block tests it."""
        for wanted, block in zip((True, False), branch.blocks, strict=True):
            self._gates.append((branch.operands[0], wanted))
            self.visit_all(block.ops)
            self._gates.pop()

    @contextmanager
    def _past_gates(self) -> Iterator[None]:
        with ExitStack() as stack:
            for condition, wanted in self._gates:
                self._bring([ir.Op("if", [condition])])
                stack.enter_context(
                    self.b.when(self[condition] if wanted else self.b.apply("not", self[condition]))
                )
            yield

    def _check_host_control(self, op: ir.Op) -> None:
        inner = [x for block in op.blocks for x in block.yields] if op.name not in DEVICE_OPS else []
        computed = {x for y in op.walk() if y.name in ("load", "atomic", "reduce") for x in y.results}
        if any(x in self._on_device or x in computed or not x.is_scalar for x in [*op.operands, *inner]):
            self._refuse(op)

    def _refuse(self, op: ir.Op) -> None:
        raise ir.CompileError(
            "this statement launches work, so it can depend on and carry only numbers that follow from "
            "the kernel's sizes and scalar arguments",
            op.location,
            hint="Move it inside tw.parallel, or keep its state in a tensor.",
        )

    def copy_block(self, owner: ir.Op, block: ir.Block) -> ir.Block:
        if self._is_inside and owner.name != "role":
            return super().copy_block(owner, block)
        outer, was_inside = dict(self.mapping), self._is_inside
        with self.b.block(*self.copy_arguments(owner, block)) as new:
            self._is_inside = owner.name in (*DEVICE_OPS, "role")
            ops = block.ops
            if owner.name == "launch":
                for op in ops:
                    self._on_device.update(op.results if self._on_device.intersection(op.operands) else ())
                ops = [op for op in ops if self._on_device.isdisjoint(op.results)]
                self.visit_all(ops)
            elif self._is_inside:
                with self._past_gates():
                    self._bring(ops)
                    self.visit_all(ops)
            else:
                self.visit_all(ops)
            if self._on_device.intersection(block.yields):
                self._refuse(owner)
            new.yields = self.all(block.yields)
        self.mapping, self._is_inside = outer, was_inside
        return new

    def _bring(self, ops: Sequence[ir.Op]) -> None:
        """Makes the outside values that `ops` use, at the start of a device region."""
        own = {x for op in ops for x in op.results}
        for value in [x for top in ops for op in top.walk() for x in op.inputs()]:
            if value in self._on_device and value not in self.mapping and value not in own:
                if value in self._stored:
                    self.bind([value], [self.b.load(self._stored[value])])
                else:
                    self._bring([value.definition])
                    self.visit_all([value.definition])

    def _flush(self, ops: list[ir.Op]) -> None:
        has_effect = any(OPS[inner.name].effect == "write" for op in ops for inner in op.walk())
        if has_effect or groups_touched(ops) & self._written:
            inside = {inner for op in ops for inner in op.walk()}
            others = [op for op in self._kernel.body.walk() if op not in inside]
            needed = {x for op in others for x in op.inputs()}
            needed |= {x for op in ops if op.name == "view" and op.result in needed for x in op.operands}
            kept = [x for op in ops for x in op.results if x in needed and x.type.kind == "tile"]
            self.b.location, outer, self._is_inside = ops[0].location, dict(self.mapping), True
            places = {value: self._workspace(value) for value in kept}
            with self.b.block(self.b.loop_variable(0, 1, 1)) as body, self._past_gates():
                self._bring(ops)
                self.visit_all(ops)
                for value, place in places.items():
                    self.b.store(place, self[value])
            self.b.add("parallel", [1], [], [body], steps=(1,))
            self.mapping, self._is_inside = outer, False
            self._stored |= places
        ops.clear()

    def _workspace(self, value: ir.Value) -> ir.View:
        shape = value.shape
        strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
        taken = {
            op.attrs["group"] for op in [*self._kernel.body.ops, *self.b.root.ops] if op.name == "tensor"
        }
        attrs = {
            "index": None,
            "alignment": 16,
            "group": next(g for g in itertools.count(-1, -1) if g not in taken),
        }
        base = self.b.add(
            "tensor", [*shape, *strides], [ir.Type("tensor", value.dtype)], (), self.b.root, **attrs
        )
        axes = tuple(map(ir.Axis, range(len(shape))))
        return ir.View(base.result, (ir.Const(0),) * len(shape), axes, shape, tuple(map(ir.Const, shape)))

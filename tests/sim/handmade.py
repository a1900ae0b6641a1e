"""Builds IR directly, for what the front end would fold away or never write."""

from contextlib import contextmanager

import numpy as np

from tilewright import ir
from tilewright.ir import dtypes
from tilewright.sim import interpreter


class Handmade(ir.Builder):
    def __init__(self):
        super().__init__()
        self.arrays = []

    def tensor(self, array, name="x"):
        layout = [*array.shape, *(stride // array.itemsize for stride in array.strides)]
        type = ir.Type("tensor", dtypes.DTYPES[array.dtype.name])
        value = self.add("tensor", layout, [type], index=len(self.arrays), alignment=1, group=0).result
        value.name = name
        self.arrays.append(array)
        return value

    def whole(self, array, name="x"):
        axes = tuple(map(ir.Axis, range(array.ndim)))
        zeros, extents = (ir.Const(0),) * array.ndim, tuple(map(ir.Const, array.shape))
        return ir.View(self.tensor(array, name), zeros, axes, array.shape, extents)

    def given(self, array):
        return self.load(self.whole(np.asarray(array)))

    def keep(self, value):
        """An array that holds `value` once the kernel has run."""
        array = np.full(value.shape, 77).astype(value.dtype.numpy)
        self.store(self.whole(array), value)
        return array

    @contextmanager
    def region(self, op_name, *operands, args=(), **attrs):
        with self.block(*args) as body:
            yield
        self.add(op_name, operands, [], [body], **attrs)

    def run(self, verified=True):
        kernel = ir.Kernel("handmade", self.root)
        if verified:
            ir.verify(kernel)
        interpreter.run(kernel, [interpreter.SM_COUNT], self.arrays)

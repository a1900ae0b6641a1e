"""Kernels that several tests of the compiler lower, and the means to look into the result."""

import torch

import tilewright as tw
from tilewright import ir, passes
from tilewright.passes.layout.tma_boxes import sides
from tilewright.runtime import jit


@tw.jit
def gemm(a, b, out):
    for m, n in tw.parallel(out.shape, (128, 128)):
        acc = tw.zeros((m, n), tw.float32)
        for k in tw.tiles(a.shape[1], 64):
            acc += a[m, k] @ b[k, n]
        out[m, n] = acc


def gemm_ir():
    """A copy, which a test may spoil."""
    x = torch.empty(1024, 1024, dtype=torch.bfloat16, device="meta")
    return ir.Rewriter().run(jit.specialise(gemm, [x, x, x], {}))


def lowered(kernel, *arguments, chip="sm_90a", **constants):
    return passes.lower(jit.specialise(kernel, arguments, constants, chip), passes.architecture(chip))


def find(scope, *names):
    """The operations with those names, in a lowered kernel, a kernel or an operation."""
    return [op for op in getattr(scope, "kernel", scope).body.walk() if op.name in names]


def tensors_by_tma(result):
    """The names of the tensors that TMA copies from or to."""
    return {sides(copy)[0].base.name for plan in result.plans.values() for copy in plan.tma_copies}

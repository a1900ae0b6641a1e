"""float32 `@` on the multiply-add units: exact, and as well fed as a dot on the tensor cores."""

import pytest
import torch

import tilewright as tw
from data import Output, laid_out, random
from tilewright.kernels.matmul import matmul


def operands(m, n, k, layouts):
    a, b = random(m, k, dtype=torch.float32), random(k, n, dtype=torch.float32, seed=1)
    return laid_out(a, layouts[0]), laid_out(b, layouts[1])


@pytest.mark.parametrize(
    ("tile", "layouts"),
    [
        ((128, 128, 16), ("padded", "columns")),
        ((64, 48, 32), ("columns", "padded")),
        ((20, 100, 6), ("shifted", "stepped")),
    ],
)
def test_no_bit_of_an_operand_is_lost(target, tile, layouts):
    (a, b), out = operands(132, 140, 44, layouts), Output(132, 140, torch.float32)
    target.run(matmul, a, b, out.tensor, **dict(zip(("bm", "bn", "bk"), tile, strict=True)))
    out.check(a.double() @ b.double(), sums=10)


@tw.jit
def chained(a, b, c, out):
    for m in tw.parallel(a.shape[0], 32):
        product = a[m, :] @ b[:, :]
        out[m, :] = (product - product.max(1, keepdims=True)) @ c[:, :]


def test_a_dot_may_be_reduced_and_multiplied_again(target):
    a, b = operands(45, 40, 12, ("rows", "columns"))
    c, out = random(40, 24, dtype=torch.float32), Output(45, 24, torch.float32)
    target.run(chained, a, b, c, out.tensor)
    product = a.double() @ b.double()
    out.check((product - product.amax(1, keepdim=True)) @ c.double(), sums=40)


def test_operands_come_by_tma_and_are_read_four_at_a_time():
    a, b, out = (torch.empty(512, 512, device="meta") for _ in range(3))
    built = matmul.compile(a, b.T, out, bm=128, bn=128, bk=32)
    assert built.spills == 0 and "cp.async.bulk.tensor" in built.ptx and "wgmma" not in built.ptx
    assert built.ptx.count("fma.rn.f32") >= 16 * built.ptx.count("ld.shared")

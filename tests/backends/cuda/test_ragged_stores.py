"""Stores of GEMM results whose rows end where the data says, so that no tensor map can clip them."""

import pytest
import torch

import tilewright as tw
from data import Output, laid_out, random
from passes.lowering import lowered, tensors_by_tma


@tw.jit
def some_rows(a, b, bounds, out):
    for i, n in tw.parallel((bounds.shape[0], b.shape[1]), (None, 64)):
        for m in tw.tiles(max(bounds[i, 1], 0), 64, start=max(bounds[i, 0], 0)):
            acc = tw.zeros((m, n), tw.float32)
            for k in tw.tiles(a.shape[1], 32):
                acc += a[m, k] @ b[k, n]
            out[m, n] = acc


@tw.jit
def first_rows(x, count, out):
    with tw.launch(1):
        buffer, landed = tw.shared((16, 32), x.dtype), tw.events()
        tw.copy_async(x[:16, :32], buffer, done=landed[0])
        landed[0].wait()
        tw.copy_async(buffer, out[:16, :32][: max(count[0], 0)])
        tw.copy_wait()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("transposed", [False, True])
def test_rows_that_the_data_chooses(target, dtype, transposed):
    a, b, out = random(200, 40), laid_out(random(40, 72), "padded"), Output(200, 72, dtype, transposed)
    bounds = torch.tensor([[3, 3], [5, 70], [71, 72], [72, 200]], dtype=torch.int32)
    target.run(some_rows, a, b, bounds, out.tensor)
    skipped = [0, 1, 2, 3, 4, 70]
    assert out.tensor[skipped].isnan().all()
    expected = a.double() @ b.double()
    out.tensor[skipped] = expected[skipped].to(dtype)
    out.check(expected, sums=40)


def test_whole_tiles_leave_by_tma():
    a, b, bounds = random(200, 40), random(40, 72), torch.zeros(4, 2, dtype=torch.int32)
    assert "out" in tensors_by_tma(lowered(some_rows, a, b, bounds, random(200, 72)))


@pytest.mark.parametrize("count", [0, 5, 16])
def test_a_role_that_only_copies(target, count):
    x, out = random(16, 32), torch.full((16, 32), torch.nan, dtype=torch.bfloat16)
    target.run(first_rows, x, torch.tensor([count]), out)
    assert torch.equal(out[:count], x[:count]) and out[count:].isnan().all()

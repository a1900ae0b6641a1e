import pytest
import torch

import metal_shim
import tilewright as tw
from data import Output, laid_out, random
from tilewright.kernels.matmul import matmul

FLOATS = [torch.float32, torch.float16, torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2]


def compiled(kernel, *args, **constants):
    return kernel.compile(*args, target="metal", **constants)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_every_float_type_is_multiplied_by_simdgroup_matrices(dtype):
    a, b = random(45, 70, dtype=dtype), laid_out(random(70, 51, dtype=dtype), "columns")
    out, tiles = Output(45, 51, torch.float32), {"bm": 24, "bn": 40, "bk": 20}
    assert "simdgroup_multiply_accumulate" in compiled(matmul, a, b, out.tensor, **tiles).source
    metal_shim.call(matmul, a, b, out.tensor, **tiles)
    out.check(a.double() @ b.double(), sums=70)


@pytest.mark.parametrize("dtype", FLOATS[:3], ids=str)
def test_the_default_tiles_are_cut_to_fit_threadgroup_memory(dtype):
    a, b, out = random(130, 104, dtype=dtype), random(104, 72, dtype=dtype), Output(130, 72, dtype)
    built = compiled(matmul, a, b, out.tensor)
    assert built.shared_bytes == 24 * 1024 and not built.warnings
    metal_shim.call(matmul, a, b, out.tensor)
    out.check(a.double() @ b.double(), sums=104)


@tw.jit
def gathered(a, order, b, scale, out):
    for m, n in tw.parallel(out.shape, (32, 64)):
        left = a[m, order[:]] * scale[None, :]
        out[m, n] = left @ b[n, ::2].copy().T


def test_gathers_steps_and_arithmetic_are_cut_with_their_dot():
    a, b, scale = (random(*shape, dtype=torch.float32) for shape in [(40, 90), (70, 500), (250,)])
    order, out = torch.randint(90, (250,), generator=torch.manual_seed(0)), Output(40, 70, torch.float32)
    assert not compiled(gathered, a, order, b, scale, out.tensor).warnings
    metal_shim.call(gathered, a, order, b, scale, out.tensor)
    out.check((a[:, order] * scale).double() @ b[:, ::2].double().T, sums=250)


@tw.jit
def overwrites_its_operand(a, b, out):
    for m in tw.parallel(a.shape[0], 32):
        before = a[m, :].copy()
        a[m, :] = 0
        out[m, :] = before @ b


def test_an_operand_is_not_read_again_after_a_store():
    a, b = random(40, 200, dtype=torch.float32), random(200, 48, dtype=torch.float32)
    expected, out = a.double() @ b.double(), Output(40, 48, torch.float32)
    metal_shim.call(overwrites_its_operand, a, b, out.tensor)
    out.check(expected, sums=200)
    assert not a.any()


@tw.jit
def attention(q, k, v, out):
    for m in tw.parallel(q.shape[0], 32):
        top = tw.full((m, 1), -float("inf"), tw.float32)
        total, acc = tw.zeros((m, 1), tw.float32), tw.zeros((m, v.shape[1]), tw.float32)
        for n in tw.tiles(k.shape[0], 32):
            scores = q[m, :] @ k[n, :].T / 8
            new_top = tw.maximum(top, scores.max(1, keepdims=True))
            weights, decay = tw.exp(scores - new_top), tw.exp(top - new_top)
            total = total * decay + weights.sum(1, keepdims=True)
            acc, top = acc * decay + weights @ v[n, :], new_top
        out[m, :] = acc / total


def test_one_dot_feeds_the_next_from_registers():
    q, k, v = (random(n, 64, dtype=torch.float32, seed=i) for i, n in enumerate((45, 77, 77)))
    out = Output(45, 64, torch.float32)
    assert compiled(attention, q, k, v, out.tensor).shared_bytes == 2 * 32 * 64 * 4
    metal_shim.call(attention, q, k, v, out.tensor)
    out.check((q.double() @ k.double().T / 8).softmax(1) @ v.double(), sums=2)


@tw.jit
def whole_product(a, b, out):
    for m in tw.parallel(a.shape[0], 64):
        out[m, :] = a[m, :] @ b


def test_integer_dots_are_exact():
    a, b = ((random(*shape, dtype=torch.float32) * 40).to(torch.int8) for shape in [(70, 400), (400, 33)])
    out = torch.full((70, 33), -1, dtype=torch.int32)
    metal_shim.call(whole_product, a, b, out)
    assert torch.equal(out, a.int() @ b.int())

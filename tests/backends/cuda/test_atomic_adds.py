"""Additions whose result is unused go by vectors or by TMA, and lose nothing, subnormal numbers included.

The addends are small integers times a power of two, so that each sum is exact in any order.
"""

import pytest
import torch

import tilewright as tw
from remarks import about, compiled_remarks, hows, like, remarks_of
from targets import Target

BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32


def integers(*shape, most=3, seed=0):
    return torch.randint(-most, most + 1, shape, generator=torch.Generator().manual_seed(seed)).double()


def scales(count, dtype):
    """Factors that make ordinary numbers, subnormal ones, and normal ones whose sums may be subnormal."""
    least = torch.finfo(dtype).smallest_normal
    return torch.tensor([1, 1, 1, 1, least / 64, least / 2, 1], dtype=torch.float64).repeat(count)[:count]


def inside_margin(values, dtype):
    whole = torch.full((values.shape[0] + 2, values.shape[1] // 8 * 8 + 24), 7, dtype=dtype)
    return whole, whole[1:-1, 8 : 8 + values.shape[1]].copy_(values)


def assert_sums(whole, out, expected):
    assert torch.equal(out.double(), expected)
    assert (whole == 7).sum() - (out == 7).sum() == whole.numel() - out.numel(), "wrote outside the output"


@tw.jit
def add_rows(x, ids, out):
    for m, n in tw.parallel(x.shape, (8, 128)):
        tw.atomic_add(out[ids[m], n], x[m, n])


@pytest.mark.parametrize(("dtype", "columns"), [(F32, 72), (F32, 70), (BF16, 72), (F16, 67)], ids=str)
def test_scattered_rows(target, dtype, columns):
    scale, ids = scales(columns, dtype), integers(21, most=2).long() + 2
    x, before = integers(21, columns) * scale, integers(5, columns, seed=1) * scale
    whole, out = inside_margin(before, dtype)
    target.run(add_rows, inside_margin(x, dtype)[1], ids, out)
    assert_sums(whole, out, before.index_add(0, ids, x))


def test_adding_zeros(target):
    before = torch.tensor([-0.0, 0.0, 1e-40, -1e-40]).repeat(2, 18)
    x, out = torch.tensor([[0.0], [-0.0]]).repeat(1, 72), before.clone()
    target.run(add_rows, x, torch.arange(2), out)
    assert torch.equal(out.view(torch.int32), (before + x).view(torch.int32))


@tw.jit
def fetch_and_add(x, out, held):
    for m in tw.parallel(x.shape[0], 32):
        held[m] = tw.atomic_add(out[m], x[m])


def test_a_result_that_is_used_keeps_subnormals_too(target):
    x, before = (integers(50, seed=seed) * scales(50, F32) for seed in (0, 1))
    out, held = before.float(), torch.full((50,), torch.nan)
    target.run(fetch_and_add, x.float(), out, held)
    assert torch.equal(out.double(), before + x) and torch.equal(held.double(), before)


@tw.jit
def split_k(a, b, scale, out, *, bm=64, bn=64):
    for m, n, part in tw.parallel((*out.shape, a.shape[1]), (bm, bn, 512)):
        acc = tw.zeros((m, n))
        for k in tw.tiles(part, 64):
            acc += a[m, k] @ b[k, n]
        tw.atomic_add(out[m, n], acc * scale[n])


@tw.jit(warps=8)
def add_in_each_step(a, b, scale, out, *, bm=64, bn=128):
    """As attention's backward pass adds to dQ. Two warpgroups hold different columns."""
    for n, k in tw.parallel((out.shape[1], a.shape[1]), (bn, 64)):
        for m in tw.tiles(out.shape[0], bm):
            tw.atomic_add(out[m, n], (a[m, k] @ b[k, n]) * scale[n])


@pytest.mark.parametrize(
    ("kernel", "dtype"),
    [(split_k, F32), (split_k, BF16), (add_in_each_step, F32)],
    ids=["f32", "bf16", "loop"],
)
def test_accumulators(target, kernel, dtype):
    a, b = (integers(*shape, most=1) * (integers(*shape, seed=2) > 1) for shape in ((70, 600), (600, 72)))
    scale, before = scales(72, dtype), integers(70, 72) * scales(72, dtype)
    whole, out = inside_margin(before, dtype)
    target.run(kernel, a.to(BF16), b.to(BF16), scale.float(), out)
    assert_sums(whole, out, before + a @ b * scale)


@tw.jit
def add_by_copies(x, count, out):
    with tw.launch(3):
        buffer = tw.shared((16, 32), x.dtype)
        buffer[:, :] = x[:16, :32]
        for _ in range(2):
            tw.copy_async(buffer, out[:16, :32][: max(count[0], 0)], add=True)
        tw.copy_wait()


@pytest.mark.parametrize(("dtype", "count"), [(F32, 16), (F16, 5), (torch.int32, 16), (torch.float64, 16)])
def test_explicit_copies_add(target, dtype, count):
    scale = scales(32, dtype) if dtype.is_floating_point else 1
    x, expected = integers(16, 32) * scale, integers(16, 32, seed=1) * scale
    whole, out = inside_margin(expected, dtype)
    target.run(add_by_copies, x.to(dtype), torch.tensor([count]), out)
    expected[:count] += 6 * x[:count]
    assert_sums(whole, out, expected)


def test_an_adding_copy_races_with_a_load():
    @tw.jit
    def peek(x, out):
        with tw.launch(1):
            buffer = tw.shared((16, 32), x.dtype)
            buffer[:, :] = x[:16, :32]
            tw.copy_async(buffer, out[:16, :32], add=True)
            x[:16, :32] = out[:16, :32]

    with pytest.raises(tw.ExecutionError, match=r"(?s)race on out.*atomically updates it.*copy_wait"):
        Target("sim").run(peek, torch.ones(16, 32), torch.ones(16, 32))


def test_only_a_copy_out_can_add():
    @tw.jit
    def inward(x):
        with tw.launch(1):
            tw.copy_async(x[:16, :32], tw.shared((16, 32), x.dtype), done=tw.events()[0], add=True)

    with pytest.raises(tw.CompileError, match="only a copy out of shared memory can add"):
        Target("sim").run(inward, torch.ones(16, 32))


@pytest.mark.parametrize(
    ("dtype", "chip", "nbytes"),
    [(F32, "sm_90a", 16), (BF16, "sm_90a", 16), (F16, "sm_80", 4), (F32, "sm_80", 4), (BF16, "sm_80", 2)],
)
def test_rows_go_by_vectors(dtype, chip, nbytes):
    tensors = like(4096, 512), like(4096, dtype=torch.int64), like(1000, 512, dtype=dtype)
    (one,) = about(add_rows.compile(*tensors, target=chip).remarks, "atomic")
    assert one.vector_bytes == nbytes


def test_accumulators_go_by_tma():
    x, scale, out = like(4096, 4096), like(4096, dtype=F32), like(4096, 4096, dtype=F32)
    assert hows(compiled_remarks(split_k, x, x, scale, out, bm=128, bn=128), "atomic") == {"out": "tma"}
    assert hows(remarks_of(add_in_each_step, x, x, scale, out), "atomic") == {"out": "tma"}

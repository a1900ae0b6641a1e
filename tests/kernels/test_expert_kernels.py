"""The block-scaled, grouped and mixture kernels on every target, at ragged sizes."""

import itertools

import pytest
import torch

import tilewright as tw
from data import Output, laid_out, random
from tilewright import harness, ops
from tilewright.bench.blockscale import NOISE
from tilewright.kernels.gemm.blockscale.hopper import blockscale_matmul_hopper
from tilewright.kernels.gemm.blockscale.matmul import blockscale_matmul
from tilewright.kernels.gemm.blockscale.quantize import quantize_blocks, quantize_rows
from tilewright.kernels.moe import dispatch as mixture
from tilewright.kernels.moe.direct import direct_product
from tilewright.kernels.moe.grouped import grouped_blockscale_matmul, grouped_matmul
from tilewright.kernels.moe.grouped_sm90 import grouped_blockscale_matmul_hopper
from tilewright.kernels.moe.tile_table import max_tiles, tiles_from_offsets
from tilewright.ops.gemm.samples import dequantized

E4M3 = torch.float8_e4m3fn
on_hopper = pytest.mark.parametrize(
    "target", ["sim:sm_90a", "shim", pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True
)
OFFSETS = [0, 0, 131, 131, 134, 150, 150]


def scaled(*shape, rows=1):
    """Scales that differ by up to 8 times, so that a wrong one shows."""
    blocks = (*shape[:-2], -(-shape[-2] // rows), -(-shape[-1] // 128))
    return random(*shape, dtype=E4M3), 2 ** random(*blocks, dtype=torch.float32).clamp(-1.5, 1.5)


def operands_for(target):
    return tw.bfloat16 if target.name.endswith("sm_80") or target.name == "metal-shim" else tw.float8_e4m3fn


def check(target, out, expected, depth):
    if target.name != "cuda":
        return out.check(expected, sums=depth)
    assert harness.compare(out.tensor, expected, noise=NOISE).failure is None
    out.tensor.copy_(expected)
    out.check(expected)


def table_of(offsets, height):
    tiles = [
        (e, start, min(start + height, stop))
        for e, (first, stop) in enumerate(itertools.pairwise(offsets))
        for start in range(first, stop, height)
    ]
    spare = max_tiles(offsets[-1], len(offsets) - 1, height) - len(tiles)
    return torch.tensor(tiles + [(0, 0, 0)] * spare, dtype=torch.int32)


def by_groups(a, w, offsets):
    return torch.cat([a[i:j] @ w[e].T for e, (i, j) in enumerate(itertools.pairwise(offsets))])


def unwritten(*shape, dtype):
    return torch.full(shape, -7 if dtype == torch.int32 else torch.nan).to(dtype)


def assert_rounded(values, scales, x, rows=1):
    """Each scale is its block's peak over 448, and each value within half a step of e4m3."""
    peaks = torch.nn.functional.max_pool2d(x.abs().double()[None], (rows, 128), ceil_mode=True)[0]
    torch.testing.assert_close(scales.double(), peaks / 448, rtol=1e-5, atol=1e-32)
    least_step = dequantized(torch.ones(x.shape), scales, rows) * 2**-9
    error = (dequantized(values, scales, rows) - x.double()).abs()
    assert (error <= 1.001 * torch.maximum(x.abs().double() / 16, least_step / 2)).all()


def test_quantizing(target):
    x = random(2, 130, 200) * 10 ** random(2, 130, 1).clamp(-2, 2)
    x[0, 3], x[1, 128:] = 0, 0
    values, scales = unwritten(130, 200, dtype=E4M3), unwritten(130, 2, dtype=torch.float32)
    target.run(quantize_rows, x[0], values, scales)
    assert_rounded(values, scales, x[0])
    values, scales = unwritten(2, 130, 200, dtype=E4M3), unwritten(2, 2, 2, dtype=torch.float32)
    target.run(quantize_blocks, x, values, scales)
    assert_rounded(values, scales, x, 128)


@pytest.mark.parametrize("tile", [{"bm": 64}, {"bm": 16, "bn": 64, "swap": True}], ids=["square", "swapped"])
def test_blockscale(target, tile):
    (a, a_scale), (b, b_scale), out = scaled(70, 272), scaled(136, 272, rows=128), Output(70, 136)
    target.run(blockscale_matmul, a, b, a_scale, b_scale, out.tensor, **tile, operands=operands_for(target))
    check(target, out, dequantized(a, a_scale) @ dequantized(b, b_scale, 128).T, 272)


@on_hopper
@pytest.mark.parametrize(
    ("columns", "depth", "dtype"), [(264, 656, torch.bfloat16), (391, 16, torch.float32)]
)
def test_blockscale_on_hopper(target, columns, depth, dtype):
    (a, a_scale), (b, b_scale) = scaled(260, depth), scaled(columns, depth, rows=128)
    out = Output(260, columns, dtype)
    target.run(blockscale_matmul_hopper, a, b, laid_out(a_scale, "columns"), b_scale, out.tensor)
    check(target, out, dequantized(a, a_scale) @ dequantized(b, b_scale, 128).T, depth)


@pytest.mark.parametrize("tile", [{"bm": 64}, {"bm": 16, "swap": True}], ids=["square", "swapped"])
def test_grouped(target, tile):
    a, w, out = random(150, 72), random(6, 72, 72), Output(150, 72)
    target.run(grouped_matmul, a, w, table_of(OFFSETS, tile["bm"]), out.tensor, **tile, bn=64, bk=32)
    out.check(by_groups(a.double(), w.double(), OFFSETS), sums=72)


def run_scaled_groups(target, kernel, height, columns, **constants):
    (a, a_scale), (w, w_scale) = scaled(150, 144), scaled(6, columns, 144, rows=128)
    out = Output(150, columns)
    target.run(kernel, a, w, a_scale, w_scale, table_of(OFFSETS, height), out.tensor, **constants)
    check(target, out, by_groups(dequantized(a, a_scale), dequantized(w, w_scale, 128), OFFSETS), 144)


def test_grouped_blockscale(target):
    tile = {"bm": 32, "swap": True, "operands": operands_for(target)}
    run_scaled_groups(target, grouped_blockscale_matmul, 32, 136, **tile)


@on_hopper
def test_grouped_blockscale_on_hopper(target):
    run_scaled_groups(target, grouped_blockscale_matmul_hopper, 128, 520)


def test_listing_tiles(target):
    def run(offsets):
        table, out = unwritten(max_tiles(150, 6, 16), 3, dtype=torch.int32), torch.full((150, 300), 5.0)
        target.run(tiles_from_offsets, torch.tensor(offsets, dtype=torch.int32), table, out, bm=16)
        return table, out

    for offsets in (OFFSETS, [0, 17, 34, 51, 68, 85, 150], [70, 70, 70, 71, 71, 75, 75]):
        table, out = run(offsets)
        listed = table_of(offsets, 16)
        assert torch.equal(table[: len(listed)], listed) and not table[len(listed) :].any()
        is_covered = (torch.arange(150) >= offsets[0]) & (torch.arange(150) < offsets[-1])
        assert torch.equal(out, 5.0 * is_covered[:, None].expand(-1, 300))
    for offsets in (
        [0, 9, 8, 9, 9, 9, 150],
        [-1, *OFFSETS[1:]],
        [*OFFSETS[:-1], 151],
        [0, 2**31 - 1, *[-(2**31)] * 5],
    ):
        table, out = run(offsets)
        assert not table.any() and out.isnan().all()


def test_one_tile_of_tokens_clears_the_counts_itself(target):
    logits, counts = random(3, 300, dtype=torch.float32), unwritten(300, dtype=torch.int32)
    chosen, turns = (unwritten(3, 2, dtype=torch.int32) for _ in range(2))
    target.run(mixture.assign, logits, None, torch.empty(3, 2), chosen, turns, counts, k=2, rows=4)
    assert counts.tolist() == logits.topk(2).indices.flatten().bincount(minlength=300).tolist()


def test_around_the_products(target):
    tokens, experts, k = 19, 7, 3
    x, logits = random(tokens, 200), random(tokens, experts, dtype=torch.float32)
    weights, counts = unwritten(tokens, k, dtype=torch.float32), torch.zeros(experts, dtype=torch.int32)
    chosen, turns, places = (unwritten(tokens, k, dtype=torch.int32) for _ in range(3))
    target.run(mixture.assign, logits, None, weights, chosen, turns, counts, k=k, rows=8)
    best = logits.double().softmax(1).topk(k)
    assert torch.equal(chosen.long(), best.indices)
    torch.testing.assert_close(weights, best.values.float())

    table = unwritten(max_tiles(tokens * k, experts, 4), 3, dtype=torch.int32)
    values, scales = unwritten(tokens * k, 200, dtype=E4M3), unwritten(tokens * k, 2, dtype=torch.float32)
    target.run(mixture.dispatch, x, chosen, turns, counts, places, table, values, scales, bm=4)
    order = places.flatten().argsort()
    assert places.flatten()[order].tolist() == list(range(tokens * k))
    assert (chosen.flatten()[order].diff() >= 0).all()
    assert torch.equal(table, table_of([0, *chosen.flatten().bincount().cumsum(0).tolist()], 4))
    assert_rounded(values, scales, x[order // k])

    y, out = random(tokens * k, 400), Output(tokens, 400)
    target.run(mixture.gate, y, values, scales)
    assert_rounded(values, scales, torch.nn.functional.silu(y[:, :200].double()) * y[:, 200:])
    target.run(mixture.combine, y, weights, places, out.tensor)
    out.check((weights.double()[..., None] * y[places]).sum(1))


@on_hopper
@pytest.mark.parametrize(("is_float8", "is_down"), [(True, False), (False, True)])
def test_direct_product(target, is_float8, is_down):
    tokens, experts, k, columns, depth = 2, 7, 3, 131 if is_float8 else 5, 384
    logits, x = random(tokens, experts, dtype=torch.float32), random(tokens, depth)
    shares, chosen = logits.double().softmax(1).topk(k)
    if is_float8:
        w, scales = scaled(experts, columns, depth, rows=128)
        weights, values = dequantized(w, scales, 128), dequantized(*ops.blockscale_quantize(x))[:, None]
    else:
        w, scales, x = (
            random(experts, columns, depth, dtype=torch.float32),
            None,
            random(tokens, k, 2 * depth),
        )
        weights, values = w.double(), torch.nn.functional.silu(x[..., :depth].double()) * x[..., depth:]
    expected = (weights[chosen] @ values[..., None])[..., 0]
    expected = (shares[..., None] * expected).sum(1) if is_down else expected
    out = unwritten(*expected.shape, dtype=torch.float32)
    target.run(direct_product, x, logits, None, w, scales, out, k=k, bk=depth, rows=8 if is_float8 else 2)
    assert harness.compare(out, expected, noise=2e-5).failure is None

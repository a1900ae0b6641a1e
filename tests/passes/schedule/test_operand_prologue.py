"""Operands that a loop computes from what it loads: they are pipelined, and reach the MMAs in registers."""

import re

import pytest
import torch

import tilewright as tw
from data import Output, random
from remarks import about, compiled_remarks, hows, scheduled_ops


def codes(*shape, dtype=torch.uint8):
    info, generator = torch.iinfo(dtype), torch.Generator().manual_seed(sum(shape))
    return torch.randint(info.min, info.max + 1, shape, generator=generator).to(dtype)


def fields(packed, bits):
    shifts = torch.arange(0, 8 * packed.itemsize, bits)
    return (packed.long()[..., None] >> shifts & (1 << bits) - 1).flatten(1)


def scaled(numbers, scales):
    return (
        numbers.to(scales.dtype) * scales.repeat_interleave(numbers.shape[1] // scales.shape[1], 1)
    ).double()


@tw.inline
def nibbles(w, scales, n, k):
    packed = w[n, k.start // 2 : k.stop // 2]
    both = tw.stack([packed & 15, packed >> 4], -1).reshape(n, -1, 32)
    return ((both.astype(scales.dtype) - 8) * scales[n, k.start // 32 : k.stop // 32, None]).reshape(n, k)


@tw.jit
def gated(x, up, gate, scales, bias, residual, out, *, height=16):
    assert x.shape[1] % 64 == 0
    for m, n in tw.parallel(out.shape, (height, 128)):
        u, g = tw.zeros((m, n)), tw.zeros((m, n))
        for k in tw.tiles(x.shape[1], 64):
            rows = x[m, k].copy()
            u += rows @ nibbles(up, scales, n, k).T
            g += rows @ nibbles(gate, scales, n, k).T
        out[m, n] = tw.where(g > 0, u, 0) + bias[n] + residual[m, n]


def gated_arguments():
    return (
        random(21, 512),
        codes(136, 256),
        codes(137, 256)[1:],
        random(136, 16),
        random(136),
        random(21, 136),
    )


def test_two_packed_matrices_and_an_epilogue(target):
    x, up, gate, scales, bias, residual = arguments = gated_arguments()
    target.run(gated, *arguments, (out := Output(21, 136)).tensor)
    u, g = (x.double() @ scaled(fields(w, 4) - 8, scales).T for w in (up, gate))
    out.check(u * (g > 0) + bias + residual, sums=512)


def test_packed_operands_take_the_fast_path():
    built = gated.compile(*gated_arguments(), Output(21, 136).tensor)
    assert (built.spills, built.warnings) == (0, ())
    older = compiled_remarks(gated, *gated_arguments(), Output(21, 136).tensor, target="sm_80")
    for remarks, how in ((built.remarks, "tma"), (older, "cp.async")):
        assert {name for name, way in hows(remarks, "load").items() if way == how} == {"x", "up", "gate"}
        assert not any("shared memory" in one.text for one in about(remarks, "dot"))
    taller = compiled_remarks(gated, *gated_arguments(), Output(21, 136).tensor, height=32)
    assert [hows(x, "store") for x in (built.remarks, taller)] == [{"out": "synchronous"}, {"out": "tma"}]
    # The weights are the left operand, in registers, and no integer is converted by way of float32.
    assert (
        re.search(r"wgmma.mma_async\S*m64n16k16\S* {[^}]*}, {", built.ptx) and "cvt.rn.f32" not in built.ptx
    )
    assert "two_fields" in built.source


@tw.jit
def with_zero_points(x, w, zeros, scales, out, sums, *, bits):
    groups = w.reshape(w.shape[0], -1, 4 * bits)
    for m, n in tw.parallel(out.shape, (32, 64)):
        acc = tw.zeros((m, n))
        for g, k in enumerate(tw.tiles(x.shape[1], 128)):
            numbers = groups[n, g, :, None] >> bits * tw.arange(32 // bits) & (1 << bits) - 1
            weights = (numbers.reshape(n, 128).astype(x.dtype) - zeros[n, g, None]) * scales[n, g, None]
            if g != 1:
                acc = acc / 2
            acc += x[m, k] @ weights.T
        out[m, n] = acc
        sums[m, n.start // 64] = acc.sum(1)


def test_words_whose_sums_are_used_in_other_ways(target):
    x, w, scales = (
        random(37, 384, dtype=torch.float16),
        codes(72, 24, dtype=torch.int32),
        random(72, 3).half(),
    )
    zeros, out, sums = (codes(72, 3) % 4).half(), Output(37, 72, torch.float32), Output(37, 2, torch.float32)
    target.run(with_zero_points, x, w, zeros, scales, out.tensor, sums.tensor, bits=2)
    weights = scaled(fields(w, 2) - zeros.repeat_interleave(128, 1), scales)
    expected = x.double() @ (weights * torch.tensor([0.5, 0.5, 1]).repeat_interleave(128)).T
    out.check(expected, sums=384)
    sums.check(torch.stack([part.sum(1) for part in expected.split(64, 1)], 1), sums=4 * 384)


@tw.jit
def roundabout(x, w, out):
    for m, n in tw.parallel(out.shape, (16, 64)):
        acc, other, at = out[m, n].copy(), tw.zeros((m, n)), 0
        while at < x.shape[1]:
            acc, other = other + x[m, at : at + 64] @ (w[at : at + 64, n] & 15).astype(x.dtype), acc
            at += 64
        out[m.indices()[:, None], n.indices()] = acc + other


def test_transposed_sums_are_carried_exchanged_and_scattered():
    x, w, out = random(21, 200), codes(200, 80), Output(21, 80, torch.float32)
    expected = out.tensor.copy_(random(21, 80)).double() + x.double() @ (w & 15).double()
    roundabout.on("sim:sm_90a")(x, w, out.tensor)
    out.check(expected, sums=200 * 8)
    assert [op.result.shape for op in scheduled_ops(roundabout, x, w, out.tensor, name="mma")] == [(64, 16)]
    assert hows(roundabout.compile(x, w, out.tensor).remarks, "dot") == ["wgmma"]


@tw.jit
def both_computed(a, b, out):
    for m, n in tw.parallel(out.shape, (64, 32)):
        acc = tw.zeros((m, n))
        for k in tw.tiles(a.shape[1], 64):
            acc += (a[m, k] + 1) @ (b[k, n].astype(a.dtype) - 3)
        out[m, n] = acc


def test_what_is_computed_past_the_end_of_k_does_not_count(target):
    a, b, out = random(70, 200), codes(200, 48, dtype=torch.int8), Output(70, 48)
    target.run(both_computed, a, b, out.tensor)
    out.check((a + 1).double() @ (b.double() - 3), sums=200 * 64)
    if target.name == "sim":
        assert hows(both_computed.compile(a, b, out.tensor).remarks, "load") == {"a": "tma", "b": "tma"}


@tw.jit
def shifted(a, b, out):
    padded = tw.pad(a, ((8, 0), (0, 0)))
    for m, n in tw.parallel(out.shape, (64, 32)):
        acc = tw.zeros((m, n))
        for k in tw.tiles(a.shape[1], 64):
            acc += (padded[m, k] + 1) @ b[k, n]
        out[m, n] = acc


def test_an_operand_that_is_computed_from_a_padded_view(target):
    a, b, out = random(70, 128), random(128, 32), Output(78, 32)
    target.run(shifted, a, b, out.tensor)
    out.check((torch.nn.functional.pad(a, (0, 0, 8, 0)) + 1).double() @ b.double(), sums=128)


@tw.jit
def converted(q, identity, out, *, dtype):
    with tw.launch(1):
        right = tw.shared((32, 32), dtype)
        right[...] = identity[:32, :32]
        for i, left in tw.unroll(enumerate(lefts(q[:64, :32].copy(), q[:64, :16].copy(), dtype))):
            product = tw.mma_async(left, right)
            tw.mma_wait()
            out[i, :64, :32] = product


@tw.inline
def lefts(q, pairs, dtype):
    swapped = tw.stack([pairs >> 4 & 15, pairs & 15], -1).reshape(64, 32)
    return [
        q.astype(dtype),
        (q >> 4).astype(dtype) + 3,
        ((q & 127) - 64).astype(dtype),
        (q & 15).astype(dtype) - 7.5,
        (q & 63).astype(dtype) + 250,
        swapped.astype(dtype),
        (swapped.astype(tw.uint8) - 8).astype(dtype),
        (swapped + 120).astype(dtype),
    ]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_small_integers_convert_exactly(target, dtype):
    q, out = codes(64, 32, dtype=torch.int8), torch.full((8, 64, 32), torch.nan)
    target.run(converted, q, torch.eye(32, dtype=dtype), out, dtype=getattr(tw, str(dtype)[6:]))
    swapped = fields(q[:, :16], 4).reshape(64, 16, 2).flip(2).flatten(1)
    expected = [q, (q >> 4) + 3, (q & 127) - 64, (q & 15) - 7.5, (q & 63).int() + 250, swapped]
    expected += [swapped.byte() - 8, swapped.char() + 120]  # both wrap around
    assert torch.equal(out, torch.stack([x.to(dtype).float() for x in expected]))

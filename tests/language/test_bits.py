"""Products of packed bits, on the binary tensor cores and off them."""

import numpy as np
import pytest
import torch

import tilewright as tw
from packed_data import packed_case, packed_product


@tw.jit
def counted(a, b, out, *, depth):
    for m in tw.parallel(a.shape[-2], 32):
        total = tw.zeros(out[..., m, :].shape, tw.int32)
        for k in tw.tiles(a.shape[-1], depth):
            total += tw.bit_matmul(a[..., m, k], b[..., k, :])
        out[..., m, :] = total


@tw.jit
def planes(x, out, *, bits):
    for m in tw.parallel(x.shape[0], 8):
        out[m] = tw.bit_planes(x[m], bits)


@tw.jit
def packed_at_once(a, b, out, *, bits):
    out[:, :] = tw.packed_matmul(a[:, :], b[:, :], bits)


def words(*shape):
    return torch.randint(-(2**31), 2**31, shape, generator=torch.Generator().manual_seed(sum(shape))).int()


@pytest.mark.parametrize(
    ("left", "right", "depth"),
    [((2, 3, 40, 13), (2, 1, 13, 16), 8), ((40, 5), (5, 3), 2)],
    ids=["mma", "odd"],
)
def test_bit_matmul(target, left, right, depth):
    a, b = words(*left), words(*right)
    expected = np.bitwise_count((a[..., None] & b[..., None, :, :]).numpy().view(np.uint32)).sum(-2)
    out = torch.full(expected.shape, -1, dtype=torch.int32)
    target.run(counted, a, b, out, depth=depth)
    assert np.array_equal(out, expected)


@pytest.mark.parametrize(
    ("shape", "dtype", "count"),
    [((11, 8), torch.int8, 8), ((11, 4), torch.int32, 32), ((11, 3), torch.int16, 16)],
    ids=["shuffled", "words", "odd"],
)
def test_bit_planes(target, shape, dtype, count):
    x, out = words(*shape, 32).to(dtype), words(*shape, count)
    target.run(planes, x, out, bits=count)
    bits = x[..., None, :].long() >> torch.arange(count)[:, None] & 1
    assert torch.equal(out, (bits << torch.arange(32)).sum(-1).int())


@pytest.mark.parametrize(("bits", "tile"), [(1, (3, 19, 5)), (4, (16, 32, 8))])
def test_packed_matmul(target, bits, tile):
    a, b, expected = packed_case(21, 37, 11, bits)
    out = torch.full(expected.shape, -1, dtype=torch.int32)
    target.run(packed_product, a, b, out, bits=bits, tile=tile)
    assert torch.equal(out, expected)


def test_wrong_packed_operands_are_named():
    a, b, out = packed_case(4, 4, 2, 2)
    for message, (x, y, bits) in {
        "1, 2 or 4 bits, not .*3": (a, b, 3),
        "matrix of int8, not .* uint8": (a.byte(), b, 2),
        "int32 or uint32, not .* float32": (a, b.float(), 2),
        "2 words hold 64 numbers of 1 bits, and a has 32 columns": (a, b, 1),
    }.items():
        with pytest.raises(tw.CompileError, match=message):
            packed_at_once.on("sim")(x, y, out, bits=bits)
    with pytest.raises(tw.Error, match="31"):
        packed_product.on("sim")(a[:, 1:], b, out, bits=2, tile=(4, 4, 2))


def test_whole_instructions_go_to_the_tensor_cores():
    built = counted.compile(words(32, 4), words(4, 8), words(32, 8), depth=4, target="sm_80")
    assert "b1.b1.s32.and.popc" in built.ptx and "popc.b" not in built.ptx


def test_wrong_operands_are_named():
    with pytest.raises(tw.CompileError, match="matrices of int32 or uint32, not a 32 x 4 float32"):
        counted.on("sim")(torch.zeros(32, 4), words(4, 8), words(32, 8), depth=4)
    with pytest.raises(tw.CompileError, match="last axis of just 32"):
        planes.on("sim")(words(8, 16).to(torch.int8), words(8, 8), bits=8)
    with pytest.raises(tw.CompileError, match=r"8, 16, 24 or 32 planes, not .*12"):
        planes.on("sim")(words(8, 32), words(8, 12), bits=12)

"""The host model of CUDA also fails any vector that is misaligned, or reaches outside its tensor."""

import pytest
import torch
import torch.nn.functional as F

import tilewright as tw
from passes.lowering import lowered
from targets import Target

TARGETS = [Target("shim"), pytest.param(Target("cuda"), marks=pytest.mark.gpu)]
DTYPES = [torch.int8, torch.bfloat16, torch.float32]
PAD = 24


@tw.jit(warps=2)
def taps(x, out, shift: int, *, offsets: tuple, step: int = 1, pad: int = 0):
    """`out[j]` is `x` from `offsets[j]` on, in steps. An offset of None stands for `shift`."""
    padded = tw.pad(x, ((0, 0), (pad, pad))) if pad else x
    for m, n in tw.parallel(out.shape[1:], (4, 256)):
        tiles = []
        for offset in tw.unroll(offsets):
            first = shift if offset is None else offset
            tiles.append(padded[m, first + step * n.start : first + step * n.stop : step].copy())
        for j in tw.unroll(range(len(offsets))):
            out[j, m, n] = tiles[j]


def rows(count, length, dtype):
    """They start on 16 bytes, and the last ends with the tensor."""
    stride = -(-length // 16) * 16
    data = torch.randint(-99, 99, (count * stride,), generator=torch.Generator().manual_seed(length))
    return data.to(dtype).as_strided((count, length), (stride, 1))


def widths(built, kind):
    return {remark.vector_bytes for remark in built.remarks if remark.kind == kind}


def check(target, x, length, shift=0, *, offsets, step=1, pad=0):
    out = rows(len(offsets) * len(x), length, x.dtype).unflatten(0, (len(offsets), -1)).fill_(111)
    target.run(taps, x, out, shift, offsets=offsets, step=step, pad=pad)
    for offset, found in zip(offsets, out, strict=True):
        columns = (shift if offset is None else offset) + step * torch.arange(length)
        assert torch.equal(found, F.pad(x, (pad, pad))[:, columns])
    return taps.compile(x, out, shift, offsets=offsets, step=step, pad=pad, target="sm_90a")


@pytest.mark.parametrize("target", TARGETS, ids=str)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_taps_at_known_and_unknown_offsets(target, dtype):
    offsets = (0, 21, 22, 24, 27, 47, None if dtype.itemsize < 4 else 48)
    for shift in (0, 7, 25, 48):
        built = check(target, rows(6, 528, dtype), 528, shift, offsets=offsets, pad=PAD)
    assert widths(built, "load") == {16}


@pytest.mark.parametrize("target", TARGETS, ids=str)
def test_rows_that_end_inside_a_vector(target):
    for size, length in ((515, 512), (523, 519), (521, 512), (5, 2)):
        for shift in (1, 3):
            check(target, rows(5, size, torch.float16), length, shift, offsets=(1, 3, None))


@pytest.mark.parametrize("target", TARGETS, ids=str)
@pytest.mark.parametrize(("step", "offsets"), [(2, (0, 1, 3)), (3, (2,))])
def test_strided_loads(target, step, offsets):
    for length in (520, 517):
        x = rows(5, step * (length - 1) + offsets[-1] + 1, torch.bfloat16)
        assert widths(check(target, x, length, offsets=offsets, step=step), "load") == {16}


def test_neighbouring_taps_share_their_vectors():
    x, out = rows(8, 512, torch.bfloat16), torch.empty(4, 8, 512, dtype=torch.bfloat16)
    (plan,) = lowered(taps, x, out, 0, offsets=(0, 1, 2, 3), pad=3).plans.values()
    assert len(plan.windows) == 4 and len(set(map(id, plan.windows.values()))) == 1


@tw.jit(warps=1)
def between_writes(x, out):
    for m in tw.parallel(x.shape[0], None):
        before = x[m, 1:257].copy()
        x[m, :256] = before + 1
        out[m, :] = x[m, 2:258] - before


@pytest.mark.parametrize("target", TARGETS, ids=str)
def test_a_write_between_two_taps_is_seen(target):
    x, out = rows(2, 272, torch.float32), torch.full((2, 256), torch.nan)
    after = torch.cat([x[:, 1:257] + 1, x[:, 256:]], 1)
    expected = after[:, 2:258] - x[:, 1:257]
    target.run(between_writes, x, out)
    assert torch.equal(out, expected)


@tw.jit
def permuted(x, out, *, tile: tuple):
    for i, j, k in tw.parallel(x.shape, tile):
        out[k, i, j] = tw.transpose(x[i, j, k], (2, 0, 1))


@pytest.mark.parametrize("target", TARGETS, ids=str)
@pytest.mark.parametrize("tile", [(2, 64, 32), (4, 16, 16)], ids=str)
def test_a_permutation_of_three_axes_stays_wide(target, tile):
    x = torch.randn(5, 72, 40, generator=torch.Generator().manual_seed(0)).half()
    out = torch.full((40, 5, 72), torch.nan).half()
    target.run(permuted, x, out, tile=tile)
    assert torch.equal(out, x.permute(2, 0, 1))
    built = permuted.compile(x, out, tile=tile, target="sm_90a")
    assert widths(built, "load") == widths(built, "store") == {16}

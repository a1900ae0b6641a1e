"""Dots of padded and merged views, which TMA takes with zero fill and in im2col mode."""

import runpy
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import tilewright as tw
from passes.lowering import find, lowered
from targets import Target

conv2d = runpy.run_path(str(Path(__file__).parents[3] / "examples/applied/conv2d.py"))["conv2d"]
gpu = pytest.mark.gpu
ENGINES = ["shim", pytest.param("cuda", marks=gpu)]


def normal(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).bfloat16()


def check(target, kernel, a, b, expected, instruction, **constants):
    out = torch.full(expected.shape, torch.nan)
    target.run(kernel, a, b, out, **constants)
    torch.testing.assert_close(out.double(), expected, rtol=1e-4, atol=1e-3)
    if target.name == "shim":
        assert instruction in kernel.compile(a, b, out, target="sm_90a", **constants).source


def convolved(x, filters, stride=1):
    x, filters = (t.double().movedim(-1, 1) for t in (x, filters))
    convolve = {3: F.conv1d, 4: F.conv2d, 5: F.conv3d}[x.ndim]
    return convolve(x, filters, None, stride, [n // 2 for n in filters.shape[2:]]).movedim(1, -1)


def test_a_strided_convolution(target):
    x, filters = normal(3, 10, 7, 40), normal(24, 5, 3, 40)
    check(target, conv2d, x, filters, convolved(x, filters, 2), "4d_im2col", stride=2, bp=64, bk=32, bc=32)


@pytest.mark.parametrize(("shape", "stride"), [((0, 5, 5, 32), 1), ((2, 9, 9, 3), 2), ((2, 20, 20, 32), 9)])
def test_what_tma_cannot_take(shape, stride):
    x, filters = normal(*shape), normal(16, 3, 3, shape[-1])
    check(Target("sim:sm_90a"), conv2d, x, filters, convolved(x, filters, stride), "", stride=stride, bp=64)


@gpu
@pytest.mark.parametrize("name", ["cuda", "cuda:sm_80"])
@pytest.mark.parametrize(
    ("taps", "stride"), [((1, 1), 1), ((3, 3), 1), ((7, 7), 2), ((3, 5), 3), ((3, 3), 9)]
)
def test_sizes(name, taps, stride):
    for shape in [(1, 1, 1, 8), (2, 1, 300, 64), (70, 3, 2, 72), (5, 33, 17, 128), (40, 28, 28, 16)]:
        x, filters = normal(*shape), normal(136, *taps, shape[-1])
        check(Target(name), conv2d, x, filters, convolved(x, filters, stride), "", stride=stride)


@tw.jit(cluster=2)
def conv3d(x, filters, out):
    _, D, H, W, K = out.shape
    padded, flat = tw.pad(x, ((0, 0), (1, 1), (0, 0), (1, 1), (0, 0))), out.reshape(-1, K)
    for p, k in tw.parallel(flat.shape, (128, 16)):
        acc = tw.zeros((p, k), tw.float32)
        for d in range(3):
            for w in range(3):
                acc += padded[:, d : d + D, :H, w : w + W].reshape(-1, 32)[p, :] @ filters[k, d, 0, w, :].T
        flat[p, k] = acc


@pytest.mark.parametrize("name", ENGINES)
def test_three_axes_in_a_cluster(name):
    x, filters = normal(2, 5, 3, 7, 32), normal(48, 3, 1, 3, 32)
    check(Target(name), conv3d, x, filters, convolved(x, filters), "5d_im2col_multicast")


@tw.jit
def filter_gradient(x, upstream, out):
    """The merged axis is K, and stops short of the batch's end."""
    B, L, _ = upstream.shape
    padded, rows = tw.pad(x, ((0, 0), (1, 1), (0, 0))), upstream.reshape(B * L, -1)
    for r in tw.parallel(3):
        acc = tw.zeros(out.shape[1:], tw.float32)
        for p in tw.tiles(B * L, 32):
            acc += rows[p, :].T @ padded[1:-1, r : r + L].reshape(-1, 32)[p, :]
        out[r] = acc


@pytest.mark.parametrize("name", ENGINES)
def test_a_merged_axis_as_the_inner_one(name):
    x, upstream = normal(6, 13, 32), normal(3, 13, 64)
    x[0] = x[4:] = torch.nan
    taps = F.pad(x[1:4].double(), (0, 0, 1, 1)).unfold(1, 13, 1)
    expected = torch.einsum("blk,brcl->rkc", upstream.double(), taps)
    check(Target(name), filter_gradient, x, upstream, expected, "3d_im2col")


@tw.jit
def delayed(x, weights, out, *, is_computed):
    padded = tw.pad(x, ((70, 5), (8, 0)))
    for m in tw.parallel(out.shape[0], 64):
        acc = tw.zeros((m, out.shape[1]), tw.float32)
        for k in tw.tiles(weights.shape[0], 32):
            acc += (-padded[m, k] if is_computed else padded[m, k]) @ weights[k, :]
        out[m, :] = acc


@pytest.mark.parametrize("name", ["sim:sm_90a", "shim:sm_80", *ENGINES])
@pytest.mark.parametrize("is_computed", [False, True])
def test_a_padded_matrix(name, is_computed):
    x, weights = normal(75, 48), normal(56, 16)
    for rows, depth in [(150, 56), (100, 8)]:  # the second takes only padding
        expected = F.pad(x.double(), (8, 0, 70, 5))[:rows, :depth] @ weights[:depth].double()
        given = -x if is_computed else x
        check(Target(name), delayed, given, weights[:depth], expected, "load_2d", is_computed=is_computed)


def test_one_pipeline_runs_through_all_the_taps():
    x, filters = normal(2, 8, 8, 128), normal(128, 3, 3, 128)
    (consumer,) = (role for role in find(lowered(conv2d, x, filters, x.clone()), "role") if find(role, "mma"))
    assert len(find(consumer, "for")) == 2  # over tiles, and over all of K


def test_three_consumers_take_256_columns():
    x, filters = normal(2, 8, 8, 64), normal(64, 3, 3, 64)
    assert conv2d.compile(x, filters, x.clone(), target="sm_90a", bp=192, bk=256).spills == 0


@tw.jit
def nested(a, b, out, first: int, stop: int, *, looks_back: bool):
    for m in tw.parallel(out.shape[0], 64):
        acc = tw.zeros((m, 16), tw.float32)
        for r in range(max(first, 0), min(stop, 6), 2):
            before = acc
            for k in tw.tiles(b.shape[1], 16, start=16):
                acc = a[r, m, k] @ b[r, k, :] + (acc + before if looks_back else acc)
        out[m, :] = acc


@pytest.mark.parametrize("looks_back", [False, True])
@pytest.mark.parametrize(("first", "stop", "depth"), [(1, 6, 56), (4, 1, 56), (0, 3, 8), (4, 1, 8)])
def test_nests_keep_their_meaning(first, stop, depth, looks_back):
    a, b = normal(6, 70, depth), normal(6, depth, 16)
    plain, scheduled = torch.full((2, 70, 16), torch.nan)
    nested.on("sim")(a, b, plain, first, stop, looks_back=looks_back)
    nested.on("sim:sm_90a")(a, b, scheduled, first, stop, looks_back=looks_back)
    torch.testing.assert_close(scheduled, plain, rtol=1e-4, atol=1e-3)


@tw.jit
def staged(x, out):
    with tw.launch(blocks=1):
        tile, landed = tw.shared((64, 32), x.dtype), tw.events()
        tw.copy_async(tw.pad(x, ((0, 0), (1, 1), (0, 0))).reshape(-1, 32)[3:][:64, :], tile, done=landed[0])
        landed[0].wait()
        out[:, :] = tile


@pytest.mark.parametrize("name", ["sim", *ENGINES])
def test_an_explicit_copy(name):
    x, out = normal(10, 5, 32), torch.full((64, 32), torch.nan)
    Target(name).run(staged, x, out)
    assert torch.equal(out, F.pad(x, (0, 0, 1, 1)).reshape(-1, 32)[3:67].float())

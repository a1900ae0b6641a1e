"""The order of tiles whose work is uneven, or whose operands are shared."""

import itertools

import pytest
import torch

import tilewright as tw
from data import Output, random
from remarks import about, like, remarks_of
from tilewright import ir
from tilewright.passes.schedule.tile_scheduler import CausalOrder


def walk(sizes, steps, **options):
    b, order = ir.Builder(), CausalOrder([ir.Const(n) for n in sizes], steps, **options)
    turns = range(order.count(b).value)
    return [tuple(x.value for x in order.starts(b, ir.Const(turn), ir.Const(0))) for turn in turns]


@pytest.mark.parametrize(
    ("sizes", "steps", "axis"), [((3, 7, 250), (1, 1, 4), 2), ((200, 19), (3, 1), 0), ((5,), (2,), 0)]
)
@pytest.mark.parametrize("grows", [False, True])
def test_each_tile_comes_once_and_the_lightest_last(sizes, steps, axis, grows):
    tiles = walk(sizes, steps, axis=axis, grows=grows)
    assert sorted(tiles) == list(itertools.product(*map(range, [0] * 3, sizes, steps)))
    along = [tile[axis] for tile in tiles]
    assert along[-1] == (min if grows else max)(along)
    assert all(abs(a - b) <= steps[axis] for a, b in itertools.pairwise(along))


def parts_of_k(a, b, out, *, spelling):
    sizes = {"m": out.shape[0], "n": out.shape[1], "p": a.shape[1]}
    for i, j, last in tw.parallel([sizes[x] for x in spelling], [128 if x == "p" else 64 for x in spelling]):
        m, n, part = ((i, j, last)[spelling.index(x)] for x in "mnp")
        acc = tw.zeros((m, n))
        for k in tw.tiles(part, 64):
            acc += a[m, k] @ b[k, n]
        tw.atomic_add(out[m, n], acc)


@pytest.mark.parametrize(("spelling", "order"), [("mnp", "last, i, j"), ("npm", "j, i, last"), ("pmn", None)])
def test_the_parts_of_k_go_outermost(spelling, order):
    x, out = like(4096, 4096), like(4096, 4096, dtype=torch.float32)
    (launch,) = about(remarks_of(tw.jit(parts_of_k), x, x, out, spelling=spelling), "launch")
    assert f"in the order ({order})" in str(launch) if order else "in the order" not in str(launch)


@pytest.mark.parametrize(("chip", "cluster"), [("sm_80", 1), ("sm_90a", 1), ("sm_90a", 2)])
def test_interchanged_axes_visit_each_tile_once(chip, cluster):
    a, b, out = random(130, 264), random(264, 72), Output(130, 72, torch.float32)
    out.tensor.zero_()
    tw.jit(cluster=cluster)(parts_of_k).on(f"sim:{chip}")(a, b, out.tensor, spelling="mnp")
    out.check(a.double() @ b.double(), sums=264)

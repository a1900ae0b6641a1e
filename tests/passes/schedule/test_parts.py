"""A dot that takes a fixed part of a tile reads it in that tile's stage."""

import pytest
import torch

import tilewright as tw
from data import random
from passes.lowering import find, lowered


@tw.jit
def latent(q, cache, rows, out, *, form, first):
    for m in tw.parallel(q.shape[0], 64):
        acc = tw.zeros((m, 128))
        for n in tw.tiles(rows.shape[0], 32):
            keys = cache[rows[n], :] if form == "gather" else cache[n, :]
            keys = keys.copy() if form == "copy" else keys
            weights = tw.clip(q[m, :] @ keys.T + q[m, :64] @ keys[:, 128:].T, -4, 4)
            acc += weights.astype(q.dtype) @ keys[:, first : first + 128]
        out[m, :] = acc


def arguments():
    rows, out = torch.arange(150, dtype=torch.int32), torch.full((70, 128), torch.nan)
    return random(70, 192).round(), random(150, 192, seed=1).round(), rows, out


@pytest.mark.parametrize("chip", ["sm_90a", "sm_80"])
@pytest.mark.parametrize(
    ("form", "first", "copies"), [("view", 0, 1), ("copy", 64, 1), ("gather", 64, 1), ("copy", 8, 2)]
)
def test_aligned_parts_share_one_fetch(chip, form, first, copies):
    (schedule,) = lowered(latent, *arguments(), chip=chip, form=form, first=first).schedules
    buffers = [x for x in schedule.plan.buffers if x.view.base.name == "cache"]
    assert len(buffers) == copies and sum(len(x.operands) for x in buffers) == 3, str(schedule)


@pytest.mark.parametrize(("form", "first"), [("copy", 0), ("gather", 64)])
def test_each_part_has_its_own_columns(target, form, first):
    q, cache, rows, out = arguments()
    target.run(latent, q, cache, rows, out, form=form, first=first)
    q, cache = q.double(), cache.double()
    weights = (q @ cache.T + q[:, :64] @ cache[:, 128:].T).clip(-4, 4)
    assert torch.equal(out.double(), weights @ cache[:, first : first + 128])


@tw.jit
def distances(x, y, out):
    for m, n in tw.parallel(out.shape, (128, 128)):
        acc, xx, yy = tw.zeros((m, n)), tw.zeros(m), tw.zeros(n)
        for k in tw.tiles(x.shape[1], 64):
            acc += x[m, k] @ y[n, k].T
            xx += (x[m, k].astype(tw.float32) ** 2).sum(1)
            yy += (y[n, k].astype(tw.float32) ** 2).sum(1)
        out[m, n] = xx[:, None] + yy - 2 * acc


def test_the_norms_of_both_operands_need_no_barrier_in_the_loop(target):
    x, y, out = random(150, 200).round(), random(136, 200, seed=1).round(), torch.full((150, 136), torch.nan)
    loops = [loop for loop in find(lowered(distances, x, y, out, chip="sm_80"), "for") if find(loop, "mma")]
    assert not find(loops[-1], "barrier", "store")
    target.run(distances, x, y, out)
    assert torch.equal(out.double(), (x.double()[:, None] - y.double()).square().sum(2))

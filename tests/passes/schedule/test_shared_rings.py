"""Loops over K that follow each other, the sides of a branch, and jammed loops all use one deep ring."""

import pytest
import torch

import tilewright as tw
from data import Output, random
from passes.lowering import find, lowered
from passes.schedule.test_epilogue_overlap import on_hopper
from remarks import about, like, remarks_of
from targets import Target


@tw.jit
def two_sources(a, b, c, takes_b, out, *, form, bm=64, bn=64):
    """Each step of K multiplies by `b` or by `c`."""
    K = a.shape[1]
    for m, n in tw.parallel(out.shape, (bm, bn)):
        acc = tw.zeros((m, n))
        if form == "branch":
            for k in tw.tiles(K, 64):
                if takes_b[k.start] == 1:
                    acc += a[m, k] @ b[k, n]
                elif takes_b[k.start] == 0:
                    acc += a[m, k] @ c[k, n]
                else:
                    acc += a[m, k] @ a[k, n]
        elif form == "choice":
            for k in tw.tiles(K, 64):
                if takes_b[k.start] == 1:
                    right = b[k, n].copy()
                elif takes_b[k.start] == 0:
                    right = c[k, n].copy()
                else:
                    right = a[k, n].copy()
                acc += a[m, k] @ right
        elif form == "gathers":
            for k in tw.tiles(min(K, 128), 64):
                acc += a[m, k] @ b[tw.minimum(k.indices(), K), n]
            for k in tw.tiles(K, 64, start=128):
                acc += a[m, k] @ c[k, n]
        else:
            for k in tw.tiles(min(K, 128), 64):
                acc += a[m, k] @ b[k, n]
            for k in tw.tiles(K, 64, start=128):
                acc += a[m, k] @ c[k, n]
        out[m, n] = acc


@pytest.mark.parametrize("form", ["branch", "choice", "loops", "gathers"])
def test_each_source_gets_all_the_stages_and_the_mmas_never_drain(form):
    x, table = like(4096, 4096), like(4096, dtype=torch.int32)
    loops = about(remarks_of(two_sources, x, x, x, table, x, form=form, bm=128, bn=256), "loop")
    assert {(loop.stages, loop.overlapped) for loop in loops} == {(4, True)}


def test_loops_share_a_ring_without_a_producer_too():
    x, table = like(4096, 4096), like(4096, dtype=torch.int32)
    remarks = remarks_of(two_sources, x, x, x, table, x, form="loops", bm=128, bn=256, target="sm_80")
    assert [loop.stages for loop in about(remarks, "loop")] == [3, 3]


@pytest.mark.parametrize("name", ["sim:sm_80", "shim:sm_80"])
@pytest.mark.parametrize("form", ["choice", "gathers"])
def test_each_step_reads_its_own_source_without_a_producer(name, form):
    test_each_step_reads_its_own_source(Target(name), form)


@on_hopper
@pytest.mark.parametrize("form", ["branch", "choice", "loops", "gathers"])
def test_each_step_reads_its_own_source(target, form):
    a, b, c, out = random(600, 584), random(584, 136, seed=1), random(584, 136, seed=2), Output(600, 136)
    steps = torch.arange(584) // 64
    takes_b = steps % 3 == 1 if form in ("branch", "choice") else steps < 2
    target.run(two_sources, a, b, c, takes_b.int(), out.tensor, form=form)
    out.check(a.double() @ torch.where(takes_b[:, None], b, c).double(), sums=584)


@tw.jit
def cross_entropy(x, w, labels, loss, *, bn=128, is_chained=False):
    for m in tw.parallel(x.shape[0], 128):
        row_max, row_sum, picked = tw.full(m, -tw.inf), tw.zeros(m), tw.zeros(m)
        for n in tw.tiles(w.shape[0], bn):
            logits = tw.zeros((m, n)) + picked[:, None] if is_chained else tw.zeros((m, n))
            for k in tw.tiles(x.shape[1], 64):
                logits += x[m, k] @ w[n, k].T
            new_max = tw.maximum(row_max, logits.max(1))
            row_sum = row_sum * tw.exp(row_max - new_max) + tw.exp(logits - new_max[:, None]).sum(1)
            row_max = new_max
            picked += tw.where(labels[m][:, None] == n.indices(), logits, 0).sum(1)
        loss[m] = row_max + tw.log(row_sum) - picked


@pytest.mark.parametrize(("constants", "mmas"), [({}, 4), ({"bn": 256}, 1), ({"is_chained": True}, 1)])
def test_tiles_share_a_pass_over_k_if_both_fit_and_neither_needs_the_other(constants, mmas):
    x, labels, loss = like(4096, 4096), like(4096, dtype=torch.int64), like(4096, dtype=torch.float32)
    result = lowered(cross_entropy, x, x, labels, loss, **constants)
    assert len(find(result, "mma")) == mmas and result.schedules[0].stages >= 4
    for launch in find(result, "launch"):
        around = [loop for loop in find(launch, "for") if any(op.name == "mma" for op in loop.walk())]
        assert not any(find(loop, "load") for loop in around[1:]), "the labels are read once"


@on_hopper
@pytest.mark.parametrize(("classes", "depth"), [(100, 1288), (256, 1288), (300, 1288), (300, 136)])
def test_each_tile_is_taken_once_in_a_pair_or_alone(target, classes, depth):
    x, w, loss = random(140, depth), random(classes, depth) / 32, torch.full((140,), torch.nan)
    labels = torch.arange(140) * 37 % classes
    labels[:2] = torch.tensor([classes - 1, (1 << 32) + 3])  # the second is no class, in any 32 bits
    target.run(cross_entropy, x, w, labels, loss)
    logits = x.double() @ w.double().T
    picked = (logits * (labels[:, None] == torch.arange(classes))).sum(1)
    torch.testing.assert_close(loss.double(), logits.logsumexp(1) - picked, rtol=0, atol=2e-5)

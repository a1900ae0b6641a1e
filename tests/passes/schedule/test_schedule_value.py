"""What the scheduler decides for loops in which a tile has several uses, or the steps are not a range."""

from textwrap import dedent

import pytest
import torch

import tilewright as tw
from data import Output, random
from passes.lowering import find, lowered
from remarks import about, compiled_remarks, like, reasons
from targets import Target

X, HEADS, INDICES = like(4096, 4096), like(8, 4096, 128), like(4096, dtype=torch.int32)


def schedule_of(kernel, *arguments, **constants):
    (schedule,) = lowered(kernel, *arguments, **constants).schedules
    return str(schedule)


def text(lines):
    return dedent(lines).strip()


@tw.jit
def gram(a, out, *, is_copied):
    for i in tw.parallel(a.shape[0]):
        acc = tw.zeros(out.shape[1:])
        for k in tw.tiles(a.shape[2], 64):
            x = a[i, :, k].copy() if is_copied else a[i, :, k]
            acc += x @ x.T
        out[i] = acc


@pytest.mark.parametrize("is_copied", [False, True])
def test_a_tile_times_its_transpose_is_fetched_once(is_copied):
    assert schedule_of(gram, like(8, 128, 4096), like(8, 128, 128), is_copied=is_copied) == text("""
        8 warps and a producer
        ring of 6
          a 128 x 64: left of dot 0, right of dot 0 transposed
        dot 0: runs into the next iteration
    """)


def test_a_buffer_is_padded_for_each_of_its_uses(target):
    a, out = random(1, 40, 200), Output(40, 40)
    target.run(gram, a, out.tensor[None], is_copied=True)
    out.check(a[0].double() @ a[0].double().T, sums=200)


@tw.jit
def backward(q, k, v, do, dk, dv):
    heads, length, width = q.shape
    for h, n in tw.parallel((heads, length), (None, 128)):
        dk_acc, dv_acc = tw.zeros((n, width)), tw.zeros((n, width))
        for m in tw.tiles(length, 32):
            p = tw.exp(k[h, n, :] @ q[h, m, :].T)
            dv_acc += p.astype(q.dtype) @ do[h, m, :]
            dk_acc += (p * (v[h, n, :] @ do[h, m, :].T)).astype(q.dtype) @ q[h, m, :]
        dk[h, n, :], dv[h, n, :] = dk_acc, dv_acc


def test_attention_backward_has_one_buffer_for_each_tensor():
    assert schedule_of(backward, *[HEADS] * 6) == text("""
        8 warps and a producer
        ring of 1
          k 128 x 128: left of dot 0
          v 128 x 128: left of dot 2
        ring of 6
          q 128 x 32: right of dot 0, right of dot 3 transposed
        ring of 6
          do 32 x 128: right of dot 1, right of dot 2 transposed
        issue dot 0, dot 2, dot 1 of the previous iteration, dot 3 of the previous iteration, in turns
        wait for dot 3
          exp2
    """)


@tw.jit
def two_parts(q, keys, out):
    """As in multi-head latent attention, the scores are a sum of two dots."""
    for m in tw.parallel(q.shape[0], 64):
        best = tw.full((m, 1), -tw.inf)
        for n in tw.tiles(keys.shape[0], 64):
            scores = q[m, :64] @ keys[n, :64].T + q[m, 64:96] @ keys[n, 64:96].T
            best = tw.maximum(best, scores.max(1, keepdims=True))
        out[m, :] = best


def test_no_wait_stands_between_dots_that_add_up():
    arguments = like(4096, 96), like(4096, 96), like(4096, 1)
    assert schedule_of(two_parts, *arguments).endswith("issue dot 0, dot 1\nwait for dot 1\n  reduce")
    steps = [op.name for op in find(lowered(two_parts, *arguments).scheduled, "mma", "mma_wait")]
    assert steps == ["mma", "mma", "mma_wait"] * 2  # a general step, and a steady one
    compiled_remarks(two_parts, *arguments)


def test_dots_with_no_wait_between_them(target):
    q, keys, out = random(100, 96), random(460, 96, seed=1), Output(100, 1)
    target.run(two_parts, q, keys, out.tensor)
    out.check((q.double() @ keys.double().T).amax(1, keepdim=True), sums=96)


@tw.jit
def walked(a, b, keep, out, *, way):
    K = a.shape[1]
    for m, n in tw.parallel(out.shape, (128, 128)):
        acc, at = tw.zeros((m, n)), 0
        if way == "carried":
            for _ in range(K // 64):
                acc += a[m, at : at + 64] @ b[at : at + 64, n]
                at += 64
        elif way == "while":
            while at < K:
                acc += a[m, at : at + 64] @ b[at : at + 64, n]
                at += 64
        else:
            for k in tw.tiles(K, 64):
                if keep[k.start // 64]:
                    acc += a[m, k] @ b[k, n]
        out[m, n] = acc


@pytest.mark.parametrize("way", ["carried", "while"])
def test_a_loop_that_counts_by_hand_misses_nothing(way):
    remarks = compiled_remarks(walked, X, X, INDICES, X, way=way)
    assert not reasons(remarks) and about(remarks, "store")[0].overlapped


def test_conditional_steps_overlap_and_are_not_serialised():
    (loop,) = about(compiled_remarks(walked, X, X, INDICES, X, way="conditional"), "loop")
    assert (loop.stages, loop.overlapped) == (6, True)


@pytest.mark.parametrize("chip", ["sm_90a", "sm_80"])
@pytest.mark.parametrize("taken", [[], [0], [8], [1, 2, 3, 4, 5, 6, 7, 8]])
def test_steps_that_are_not_taken_are_not_read(chip, taken):
    a, b, keep, out = random(130, 560), random(560, 136), torch.zeros(9, dtype=torch.int32), Output(130, 136)
    keep[taken] = 1
    is_taken = keep.bool().repeat_interleave(64)[:560]
    a[:, ~is_taken] = torch.nan
    walked.on(f"sim:{chip}")(a, b, keep, out.tensor, way="conditional")
    out.check(a[:, is_taken].double() @ b[is_taken].double(), sums=560)


COUNTERS = {
    "up to and with": (lambda i, n: i <= n, 0, 2),
    "bound first": (lambda i, n: n > i + 1, 1, 3),
    "down": (lambda i, n: i >= n - 5, 7, -2),
    "never": (lambda i, n: i + 20 < n, 0, 1),
}


@tw.jit
def counting(a, b, bounds, out, *, test, start, stride):
    for n in tw.parallel(bounds.shape[0]):
        acc, i, j, bound = tw.zeros((64, 64)), start, 11, bounds[n].astype(tw.int64)
        while test(i, bound):
            acc += a[i] @ b[j]
            i, j = i + stride, j - 2
        out[n] = acc + i * 100 + j


@pytest.mark.parametrize("name", COUNTERS)
def test_a_while_that_counts_becomes_a_for_with_the_same_steps(name):
    (test, start, stride), bounds = COUNTERS[name], range(5, 10)
    a, b, out = random(12, 64, 16).round(), random(12, 16, 64).round(), torch.full((5, 64, 64), torch.nan)
    arguments = a, b, torch.tensor(bounds, dtype=torch.int32), out
    constants = {"test": test, "start": start, "stride": stride}
    assert not find(lowered(counting, *arguments, **constants).plain, "while")
    counting.on("sim:sm_90a")(*arguments, **constants)
    for bound, found in zip(bounds, out, strict=True):
        acc, i, j = torch.zeros(64, 64, dtype=torch.float64), start, 11
        while test(i, bound):
            acc, i, j = acc + a[i].double() @ b[j].double(), i + stride, j - 2
        assert torch.equal(found.double(), acc + i * 100 + j)


@tw.jit
def sums_the_late_operand(q, k, v, out):
    for m in tw.parallel(q.shape[0], 64):
        acc, total = tw.zeros((m, 64)), tw.zeros((64,))
        for n in tw.tiles(k.shape[0], 64):
            values = v[n, :].copy()
            acc += tw.clip(q[m, :] @ k[n, :].T, -2, 2).astype(q.dtype) @ values
            total += values.astype(tw.float32).sum(0)
        out[m, :] = acc + total[None, :]


@pytest.mark.parametrize("name", ["sim:sm_90a", "shim"])
def test_the_operand_of_a_late_dot_is_read_after_that_dot(name):
    q, k, v = (random(rows, 64, seed=seed).round() for seed, rows in enumerate((100, 500, 500)))
    out = torch.full((100, 64), torch.nan)
    assert "dot 1 of the previous iteration" in schedule_of(sums_the_late_operand, q, k, v, out)
    Target(name).run(sums_the_late_operand, q, k, v, out)
    q, k, v = q.double(), k.double(), v.double()
    assert torch.equal(out.double(), (q @ k.T).clip(-2, 2) @ v + v.sum(0))


@tw.jit
def stops_early(x, stops, w, out, *, bn):
    for m, n in tw.parallel(out.shape, (256, bn)):
        acc = tw.zeros((m, n))
        for k in tw.tiles(x.shape[1], 64):
            if stops[k.start] != 0:
                break
            acc += x[m, k] @ w[n, k].T
        out[m, n] = acc


def test_an_accumulator_that_leaves_no_registers_for_a_producer_gets_none():
    assert "producer" in schedule_of(stops_early, X, INDICES, X, X, bn=208)
    assert "producer" not in schedule_of(stops_early, X, INDICES, X, X, bn=224)

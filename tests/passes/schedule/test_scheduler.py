"""The scheduler works from data flow: what it pipelines, and what it must leave alone."""

import pytest
import torch

import tilewright as tw
from data import Output, random
from remarks import about, compiled_remarks, hows, like, reasons, remarks_of, scheduled_ops
from tilewright.kernels.matmul import matmul, matmul_bias_relu_residual
from tilewright.kernels.moe.grouped import grouped_matmul


def loads(kernel, *args):
    return hows(compiled_remarks(kernel, *args), "load")


def test_a_fused_epilogue_keeps_the_fast_path():
    x = like(1024, 1024)
    fused = compiled_remarks(matmul_bias_relu_residual, x, x, like(1024), x, x)
    assert hows(fused, "load") == {"a": "tma", "b": "tma", "bias": "synchronous", "residual": "tma"}
    for remarks in (fused, *(compiled_remarks(matmul, a, b, x) for a, b in ((x, x), (x, x.T), (x.T, x)))):
        assert (hows(remarks, "launch"), hows(remarks, "loop")) == (["warp-specialised"], ["overlapped"])
        assert [(one.how, one.overlapped) for one in about(remarks, "store")] == [("tma", True)]
        assert not reasons(remarks)


@pytest.mark.parametrize(("cluster", "expected"), [(1, [False, False]), (2, [False, True])])
def test_a_cluster_shares_the_operand_that_its_blocks_have_in_common(cluster, expected):
    kernel, x = tw.jit(cluster=cluster)(matmul), like(1024, 1024)
    assert [op.attrs["multicast"] for op in scheduled_ops(kernel, x, x, x, name="copy_in")] == expected
    assert not reasons(compiled_remarks(kernel, x, x, x))


@tw.jit
def add_product(a, b, c):
    for m, n in tw.parallel(c.shape, (128, 256)):
        acc = c[m, n].astype(tw.float32)
        for k in tw.tiles(a.shape[1], 64):
            acc += a[m, k] @ b[k, n]
        c[m, n] = acc


def test_an_accumulator_that_starts_from_memory(target):
    a, b, c = random(200, 136), random(136, 264, seed=1), Output(200, 264)
    expected = c.tensor.copy_(random(200, 264)).double() + a.double() @ b.double()
    target.run(add_product, a, b, c.tensor)
    c.check(expected, sums=136)


def test_an_accumulator_that_starts_from_memory_is_not_serialised():
    assert loads(add_product, *[like(1024, 1024)] * 3) == {"a": "tma", "b": "tma", "c": "synchronous"}


@tw.jit
def gated(x, gate, up, out):
    for rows, columns in tw.parallel(out.shape, (128, 128)):
        g, u = tw.zeros((rows, columns)), tw.zeros((rows, columns))
        for depth in tw.tiles(x.shape[1], 64):
            piece = x[rows, depth].copy()
            g = piece @ gate[columns, depth].T + g
            u += piece @ up[columns, depth].T
        out[rows, columns] = g * tw.sigmoid(g) * u


def test_two_dots_share_one_loop(target):
    x, gate, up, out = (
        random(150, 200) / 8,
        random(136, 200, seed=1),
        random(136, 200, seed=2),
        Output(150, 136),
    )
    target.run(gated, x, gate, up, out.tensor)
    out.check(torch.nn.functional.silu(x.double() @ gate.double().T) * (x.double() @ up.double().T), sums=200)


def test_two_dots_are_both_pipelined():
    remarks = compiled_remarks(gated, *[like(1024, 1024)] * 4)
    assert hows(remarks, "load") == dict.fromkeys(["x", "gate", "up"], "tma")
    assert hows(remarks, "loop") == ["overlapped"] and not reasons(about(remarks, "load"))


@tw.jit
def attention(q, k, v, out, *, bn: int = 128):
    heads, length, width = q.shape
    for h, m in tw.parallel((heads, length), (None, 128)):
        query = q[h, m, :].copy()
        row_max, row_sum, acc = tw.full((m, 1), -tw.inf), tw.zeros((m, 1)), tw.zeros((m, width))
        for n in tw.tiles(m.stop, bn):
            scores = tw.where(
                m.indices()[:, None] >= n.indices(), query @ k[h, n, :].T * width**-0.5, -tw.inf
            )
            new_max = tw.maximum(row_max, scores.max(1, keepdims=True))
            weights, alpha = tw.exp(scores - new_max), tw.exp(row_max - new_max)
            acc = acc * alpha + weights.astype(v.dtype) @ v[h, n, :]
            row_max, row_sum = new_max, row_sum * alpha + weights.sum(1, keepdims=True)
        out[h, m, :] = acc / row_sum


@pytest.mark.parametrize("bn", [128, 80])
def test_a_dot_feeds_the_next(target, bn):
    q, k, v = (random(2, 200, 64, dtype=torch.float16, seed=seed) for seed in range(3))
    out = torch.full_like(q, torch.nan)
    target.run(attention, q, k, v, out, bn=bn)
    exact = torch.nn.functional.scaled_dot_product_attention(
        q.double(), k.double(), v.double(), is_causal=True
    )
    torch.testing.assert_close(
        out.double(), exact, rtol=1e-3, atol=1e-3
    )  # the weights are rounded to float16


def test_an_attention_loop_that_ends_at_the_diagonal_streams_its_values_and_is_skewed():
    remarks = compiled_remarks(attention, *[like(16, 4096, 128)] * 4)
    assert hows(remarks, "load") == dict.fromkeys("qkv", "tma")
    assert hows(remarks, "loop") == ["overlapped"] and not reasons(remarks)


@tw.jit
def chained(x, w, u, out, *, reads_sum: bool):
    """Two dots with a step between them, over a range of `w` that shrinks from one tile to the next."""
    for m in tw.parallel(x.shape[0], 64):
        rows, acc = x[m, :].copy(), tw.zeros((m, u.shape[1]))
        for n in tw.tiles(w.shape[1], 64, start=m.start):
            hidden = rows @ w[:, n]
            if reads_sum:
                hidden += acc.max(1, keepdims=True) % 2
            acc = -acc + tw.clip(hidden, -3, 3).astype(u.dtype) @ u[n, :]
        out[m, :] = acc


@pytest.mark.parametrize("reads_sum", [False, True])
def test_a_dot_runs_late_only_if_the_next_iteration_can_wait_for_it(target, reads_sum):
    """The depth of 24 is padded for the tensor cores, and the last tile of rows has no iteration."""
    x, w, u = (random(*shape).round() for shape in [(330, 24), (24, 264), (264, 32)])
    out, expected = torch.full((330, 32), torch.nan), torch.zeros(330, 32, dtype=torch.float64)
    target.run(chained, x, w, u, out, reads_sum=reads_sum)
    for m in range(0, 330, 64):
        acc = expected[m : m + 64]
        for n in range(m, 264, 64):
            hidden = x[m : m + 64].double() @ w[:, n : n + 64].double() + reads_sum * (acc.amax(1, True) % 2)
            acc.copy_(-acc + hidden.clip(-3, 3) @ u[n : n + 64].double())
    assert torch.equal(out.double(), expected)
    if target.name == "sim:sm_90a":
        remarks = compiled_remarks(chained, x, w, u, out, reads_sum=reads_sum)
        assert hows(remarks, "load") == dict.fromkeys("xwu", "tma")
        assert hows(remarks, "loop") == ["pipelined" if reads_sum else "overlapped"]


@tw.jit
def recurrence(state, w):
    """Each step reads the rows that the step before it wrote."""
    for n in tw.parallel(state.shape[2], 64):
        for t in range(1, state.shape[0]):
            state[t, :, n] = w[t] @ state[t - 1, :, n]


def test_a_load_of_what_the_loop_writes_is_not_made_early(target):
    w, state = torch.eye(64)[torch.rand(6, 64).argsort()].bfloat16(), random(6, 64, 136)
    expected = state.clone()
    for t in range(1, 6):
        expected[t] = w[t] @ expected[t - 1]
    target.run(recurrence, state, w)
    assert torch.equal(state, expected)


def test_only_the_independent_operand_is_pipelined():
    remarks = compiled_remarks(recurrence, like(6, 64, 136), like(6, 64, 64))
    assert hows(remarks, "load") == {"w": "tma", "state": "synchronous"}
    assert hows(remarks, "store") == {"state": "synchronous"}


@tw.inline
def project(x, w, out):
    for m, n in tw.parallel(out.shape, (128, 128)):
        acc = tw.zeros((m, n))
        for k in tw.tiles(x.shape[1], 64):
            acc += x[m, k] @ w[k, n]
        out[m, n] = acc


@tw.jit
def side_by_side(x, w1, w2, y1, y2):
    project(x, w1, y1)
    project(x, w2, y2)


@tw.jit
def one_after_another(x, w1, w2, y1, y2):
    project(x, w1, y1)
    project(y1, w2, y2)


def test_independent_loops_share_a_launch():
    x = [like(256, 256)] * 5
    assert len(scheduled_ops(side_by_side, *x, name="launch")) == 1
    assert len(scheduled_ops(one_after_another, *x, name="launch")) == 2
    shared, apart = (compiled_remarks(kernel, *x) for kernel in (side_by_side, one_after_another))
    assert ["shares its launch" in reason for reason in reasons(shared)] == [True, True] and not reasons(
        apart
    )


def test_loops_that_share_a_launch_both_run(target):
    x, w1, w2, y1, y2 = random(300, 72), random(72, 136), random(72, 264), Output(300, 136), Output(300, 264)
    target.run(side_by_side, x, w1, w2, y1.tensor, y2.tensor)
    y1.check(x.double() @ w1.double(), sums=72)
    y2.check(x.double() @ w2.double(), sums=72)


@tw.jit
def grouped(a, w, offsets, out):
    for e, n in tw.parallel((w.shape[0], w.shape[1]), (None, 128)):
        for m in tw.tiles(offsets[e + 1], 64, start=offsets[e]):
            acc = tw.zeros((m, n))
            for k in tw.tiles(a.shape[1], 64):
                acc += a[m, k] @ w[e, n, k].T
            out[m, n] = acc


def test_row_ranges_that_are_read_from_memory(target):
    a, w, out, bounds = random(200, 72), random(4, 136, 72), Output(200, 136), [0, 3, 3, 133, 200]
    target.run(grouped, a, w, torch.tensor(bounds, dtype=torch.int32), out.tensor)
    out.check(torch.cat([a[bounds[e] : bounds[e + 1]].double() @ w[e].double().T for e in range(4)]), sums=72)


def test_row_ranges_from_memory_are_still_pipelined():
    args = like(200, 72), like(4, 136, 72), like(5, dtype=torch.int32), like(200, 136)
    assert loads(grouped, *args) == {"a": "tma", "w": "tma"}


@tw.jit
def segment_products(a, b, offsets, out):
    """K ends where only the kernel knows, as in the weight gradient of a mixture of experts."""
    for e, n in tw.parallel((out.shape[0], out.shape[2]), (None, 128)):
        acc = tw.zeros((a.shape[0], n))
        for k in tw.tiles(offsets[e + 1], 64, start=offsets[e]):
            acc += a[:, k] @ b[k, n]
        out[e, :, n] = acc


def test_what_lies_past_the_end_of_k_is_never_multiplied(target):
    a, b, bounds = random(300, 64).T, random(300, 136), [0, 70, 70, 201, 250]
    a[:, 201] = b[201] = a[:, 250:] = b[250:] = torch.nan
    out = torch.full((4, 64, 136), torch.nan)
    target.run(segment_products, a, b, torch.tensor(bounds, dtype=torch.int32), out)
    parts = [slice(*bounds[e : e + 2]) for e in range(4)]
    expected = torch.stack([a[:, k].double() @ b[k].double() for k in parts])
    torch.testing.assert_close(out.double(), expected, rtol=1e-5, atol=1e-4, equal_nan=True)
    assert out[:3].isfinite().all()


def test_a_range_of_k_from_memory_is_still_pipelined():
    args = like(300, 64).T, like(300, 136), like(5, dtype=torch.int32), like(4, 64, 136)
    assert loads(segment_products, *args) == {"a": "tma", "b": "tma"}


def test_a_cluster_with_nothing_to_share_is_left_out():
    x, table = like(1024, 1024), like(8, 3, dtype=torch.int32)
    remarks = remarks_of(tw.jit(cluster=2)(grouped_matmul), x, like(2, 1024, 1024), table, x)
    (launch,) = about(remarks, "launch")
    assert "nothing to share" in launch.reason and "clusters" not in launch.text

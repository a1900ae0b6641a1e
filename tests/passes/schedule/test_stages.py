"""Rings get the shared memory that the estimate of their loop's scratch arrays leaves."""

import pytest
import torch

import tilewright as tw
from data import random
from passes.lowering import lowered
from remarks import about, hows, like, remarks_of
from tilewright import passes
from tilewright.bench.drafts.decoding import paged_decode_kernel
from tilewright.runtime import jit

X = like(4096, 4096)


@tw.jit
def two_gemms(a, b, plain, turned):
    for m, n in tw.parallel(plain.shape, (128, 128)):
        acc = tw.zeros((m, n))
        for k in tw.tiles(a.shape[1], 64):
            acc += a[m, k] @ b[k, n]
        plain[m, n] = acc
    for m, n in tw.parallel(turned.shape, (128, 128)):
        acc = tw.zeros((m, n))
        for k in tw.tiles(a.shape[1], 64):
            acc += a[m, k] @ b[k, n]
        turned[m, n] = acc + acc.T


@pytest.mark.parametrize(("chip", "stages"), [("sm_90a", [6, 4]), ("sm_80", [4, 3]), ("sm_86", [3, 1])])
def test_only_the_loop_with_a_conversion_gives_up_stages(chip, stages):
    result = lowered(two_gemms, X, X, like(4096, 4096), like(4096, 4096), chip=chip)
    assert [x.stages for x in result.schedules] == stages
    assert [x.usage.scratch_bytes for x in result.schedules] == [0, 128 * 128 * 4]
    assert [x.usage.shared_bytes for x in result.schedules] == [x.shared_bytes for x in result.plans.values()]


def test_the_estimate_counts_the_tiles_that_are_live_at_once():
    kernel = jit.specialise(two_gemms, [X, X, like(4096, 4096), like(4096, 4096)], {})
    plain, turned = (x.usage.registers for x in passes.estimate(kernel, passes.architecture("sm_80")))
    assert 64 < plain < 128 < turned < 192


@tw.jit
def normed_gemm(x, gain, w, out):
    for m, n in tw.parallel(out.shape, (64, 64)):
        acc, squares = tw.zeros((m, n)), tw.zeros((m, 1))
        for k in tw.tiles(x.shape[1], 64):
            wide = x[m, k].astype(tw.float32)
            squares += (wide * wide).sum(1, keepdims=True)
            acc += (wide * gain[k]).astype(x.dtype) @ w[n, k].T
        out[m, n] = acc + squares


@tw.jit
def one_dot(a, b, c, out):
    for m in tw.parallel(a.shape[0], 64):
        out[m, :] = a[m, :] @ b + c[m, :].astype(tw.float32)


def test_each_matrix_beside_an_mma_gets_a_ring_and_none_a_conversion():
    narrow = like(4096, 64)
    for kernel, *arguments in (normed_gemm, X, X[0], X, X), (one_dot, narrow, narrow[:64], narrow, narrow):
        remarks = remarks_of(kernel, *arguments)
        assert set(hows(remarks, "load").values()) == {"tma"} and not about(remarks, "shared")
        assert "through shared memory" not in about(remarks, "dot")[0].text


def test_the_values_of_matrices_that_are_read_from_stages(target):
    x, gain, w = (random(*shape, seed=i).round() for i, shape in enumerate([(70, 200), (200,), (64, 200)]))
    target.run(normed_gemm, x, gain, w, out := torch.full((70, 64), torch.nan))
    x64, w64 = x.double(), w.double()
    assert torch.equal(out.double(), x64 * gain.double() @ w64.T + x64.square().sum(1, keepdim=True))
    target.run(one_dot, x[:, :64], w[:, :64], x[:, 64:128], out.fill_(torch.nan))
    assert torch.equal(out.double(), x64[:, :64] @ w64[:, :64] + x64[:, 64:128])


def decoding_arguments(width):
    q, cache, table = like(64, 32, width), like(9000, 16, 8, width), like(64, 256, dtype=torch.int32)
    return q, cache, cache, table, table[0], q


def test_two_blocks_of_few_rows_share_an_sm_if_they_fit():
    schedules = [lowered(paged_decode_kernel, *decoding_arguments(n)).schedules[0] for n in (128, 256)]
    assert [schedule.blocks_per_sm for schedule in schedules] == [2, 1]
    built = paged_decode_kernel.compile(*decoding_arguments(128), target="sm_90a")
    assert not built.spills and "__launch_bounds__(256, 2)" in built.source
    assert 2 * (built.shared_bytes + 1024) <= passes.architecture("sm_90a").sm_shared_bytes


@tw.jit
def many_conversions(a, b, c, scales, out, peaks):
    for m in tw.parallel(a.shape[0], 128):
        first, second, peak = tw.zeros((m, 64)), tw.zeros((m, 64)), tw.zeros(m)
        for k in tw.tiles(a.shape[1], 64):
            p = (b[m, :].T @ a[m, k] + c[k, :].T).astype(a.dtype)
            first = first * scales + a[m, k] @ p.T
            q = (a[m, k].T @ b[m, :] + p.T).astype(a.dtype)
            second += (q @ b[m, :].T).astype(a.dtype).T @ c[k, :]
            peak = tw.maximum(peak, b[m, :].T.max(0))
        out[m, :], peaks[m] = first + second, peak


def test_the_estimate_counts_the_scratch_arrays_of_a_steady_state():
    x = like(4096, 64)
    result = lowered(many_conversions, X, x, x, x[0], x, X[0], chip="sm_80")
    assert [plan.shared_bytes for plan in result.plans.values()] == [result.schedules[0].usage.shared_bytes]

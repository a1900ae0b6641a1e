"""What `tw.auto` chooses on the CPU."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch

import tilewright as tw
from passes.auto import auto_kernels
from tilewright.passes.target import CPU
from tilewright.runtime import jit, targets


@pytest.fixture
def tiles(monkeypatch):
    def chosen(m, n, k, threads, layout="kn"):
        monkeypatch.setattr(targets.cpu, "chip_for", lambda _: replace(CPU, num_sms=threads))
        b = np.empty((k, n), np.float32, order="C" if layout == "kn" else "F")
        args = np.empty((m, k), np.float32), b, np.empty((m, n), np.float32)
        return tuple(jit.specialise(tw.jit(auto_kernels.matmul), args, {}, "cpu").auto.sizes.values())

    return chosen


@pytest.mark.parametrize("threads", [1, 2, 16])
def test_the_largest_tiles_that_keep_every_thread_busy(tiles, threads):
    rows, columns, _ = tiles(1024, 1024, 1024, threads)
    assert math.ceil(1024 / rows) * math.ceil(1024 / columns) == max(threads, 4)


def test_one_row_walks_along_the_matrix_as_it_is_stored(tiles):
    assert tiles(1, 4096, 4096, 2, "kn")[1] >= 2048
    assert tiles(1, 4096, 4096, 2, "nk")[2] >= 2048


@pytest.mark.parametrize("shape", [(1, 2100, 4200), (530, 1, 4200), (600, 530, 300)])
def test_a_float32_gemm_is_right(shape):
    (m, n, k), generator = shape, torch.Generator().manual_seed(0)
    a, b = torch.randn(m, k, generator=generator), torch.randn(n, k, generator=generator).T
    tw.jit(auto_kernels.matmul)(a, b, out := torch.full((m, n), torch.nan))
    torch.testing.assert_close(out.double(), a.double() @ b.double(), rtol=0, atol=2e-5 * k**0.5)


def test_a_transpose_and_a_row_sum_take_few_long_rows():
    @tw.jit
    def transpose(x, out):
        for m, n in tw.parallel(x.shape, tw.auto):
            out[n, m] = x[m, n].T

    @tw.jit
    def row_sums(x, out):
        for m in tw.parallel(x.shape[0], tw.auto):
            acc = tw.zeros(m)
            for n in tw.tiles(x.shape[1], tw.auto):
                acc += x[m, n].sum(1)
            out[m] = acc

    x = np.empty((2048, 2048), np.float32)
    for kernel, out in ((transpose, np.empty_like(x)), (row_sums, np.empty(2048, np.float32))):
        rows, columns = jit.specialise(kernel, (x, out), {}, "cpu").auto.sizes.values()
        assert rows <= 16 and columns >= 256

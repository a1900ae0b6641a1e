"""Views, rearranged tiles and memory. Each kernel's body also runs on NumPy, which is the specification."""

import itertools
import math
import types

import numpy as np
import pytest
import torch

import tilewright as tw


def spans(stop, size, *, start=0, step=None):
    if isinstance(stop, slice):
        start, stop = stop.start, stop.stop
    return [slice(at, min(at + size, stop)) for at in range(start, stop, step or size)]


def grid(sizes, tiles=None, *, step=None):
    if isinstance(sizes, int):
        return spans(sizes, tiles, step=step) if tiles else range(sizes)
    return itertools.product(*map(grid, sizes, tiles))


class NumPy:
    """Stands in for `tw`."""

    parallel, tiles = staticmethod(grid), staticmethod(spans)

    def __getattr__(self, name):
        return getattr(np, name)


def compare(target, kernel, *arguments):
    """Shapes among the arguments become arrays of random numbers."""
    generator = np.random.default_rng(0)
    arrays = [generator.integers(-99, 99, x).astype(np.float32) if type(x) is tuple else x for x in arguments]
    tensors = [torch.tensor(x) if isinstance(x, np.ndarray) else x for x in arrays]
    types.FunctionType(kernel.__wrapped__.__code__, globals() | {"tw": NumPy()})(*arrays)
    target.run(kernel, *tensors)
    for i, (got, expected) in enumerate(zip(tensors, arrays, strict=True)):
        np.testing.assert_array_equal(got, expected, err_msg=f"argument {i}")


def test_shifted_spans_and_overlapping_windows(target):
    @tw.jit
    def kernel(x, differences, windows, short):
        for m in tw.parallel(x.shape[0] - 2, 48):
            differences[m] = x[m.start + 2 : m.stop + 2] - 2 * x[m.start + 1 : m.stop + 1] + x[m]
        for w in tw.parallel(x.shape[0], 12, step=5):
            windows[w.start // 5] = (x[w] + 1).sum() + (short[w] + 1).sum()

    compare(target, kernel, (103,), (101,), (21,), (40,))


def test_transposes_new_axes_and_rank_four(target):
    @tw.jit
    def kernel(x, out, turned, bias):
        for a, b, c in tw.parallel(x.shape[:3], (2, 3, 5)):
            tile = x[a, b, c, :] + bias[b, None, None]
            out[c, a, :, b] = tile.transpose(2, 0, 3, 1)
            turned.T[a, b, c] = (tile * 2)[..., ::-1]
        for i, c in tw.parallel((3, 7), (None, 4)):
            out[c, i, 0, :] += x[i, :, c, -1].T

    compare(target, kernel, (3, 4, 7, 6), (7, 3, 6, 4), (6, 7, 4, 3), (4,))


def test_reshapes(target):
    @tw.jit
    def kernel(x, pairs, flat, whole, swapped):
        for m in tw.parallel(x.shape[0], 4):
            pairs[m, :] = x[m, :].reshape(-1, 6, 2).sum(2) + (x[m, :] * 2).reshape(-1, 2, 6)[:, 1]
            flat[m.start * 12 : m.stop * 12] = (x[m, :] + 1).T.reshape(-1)
            swapped[m].reshape(-1, 3, 4)[...] = x[m].reshape(-1, 4, 3).transpose(0, 2, 1)
        for m in tw.parallel(x.size, 50):
            whole.reshape(-1)[m] = x.reshape(-1)[m]

    compare(target, kernel, (11, 12), (11, 6), (132,), (2, 66), (11, 12))


def test_gathers_and_scatters(target):
    @tw.jit
    def kernel(table, ids, order, rows, scattered, picked):
        for m in tw.parallel(ids.shape[0], 16):
            rows[m, :] = table[ids[m], :]
            scattered[:, order[m]] = table[ids[m]].T
            tile = table[ids[m], 1:] * 2
            picked[m] = table[ids[m], order[m] % 5] + tile[tw.arange(m.stop - m.start), order[m] % 4]

    generator = np.random.default_rng(1)
    ids, order = generator.integers(-9, 9, 37).astype(np.int32), generator.permutation(37)
    compare(target, kernel, (9, 5), ids, order, (37, 5), (5, 37), (37,))


def test_concatenate_and_stack(target):
    @tw.jit
    def kernel(x, y, wide, tall, woven, scalars):
        for m in tw.parallel(x.shape[0], 8):
            wide[m] = tw.concatenate([x[m, 3:], -y[m], x[m, :3]], 1)
            tall[2 * m.start : 2 * m.stop] = tw.concatenate((x[m], x[m] + 1))
            woven[m] = tw.stack([x[m], y[m], x[m] * y[m]], -1)
        scalars[:] = tw.stack([x[0, 0].astype(tw.float16), x[1, 1] * 4097, y[2].max()])

    compare(target, kernel, (19, 7), (19, 7), (19, 14), (38, 7), (19, 7, 3), (3,))


def test_views_are_read_late_and_copies_now(target):
    @tw.jit
    def kernel(x, out):
        for m in tw.parallel(x.shape[0], 32):
            view, copy, first = x[m], x[m].copy(), x[m.start]
            x[m] = x[m] * 2
            view += 1
            out[0, m], out[1, m], out[2, m] = view, copy, first
            x[m] = x[m][::-1]

    compare(target, kernel, (75,), (3, 75))


def test_parts_of_tiles_are_read_and_replaced(target):
    @tw.jit
    def kernel(x, out, at):
        for m in tw.parallel(x.shape[0], 5):
            tile = x[m, :] * 1
            tile[:, at] = -1
            tile[0, 1::2] += tile[-1, ::2]
            for j in range(1, 4):
                tile[:, j] += tile[:, j - 1]
            out[m, :] = tile

    compare(target, kernel, (13, 8), (13, 8), -2)


def test_axes_of_one_length_meet_whatever_their_capacities(target):
    @tw.jit
    def kernel(x, y, out, dots, n):
        whole = x[:].sum()
        out[:n] = x[:n] + y[:n] + whole
        for k in tw.tiles(x.shape[0], 64):
            dots[0] = x[k] @ (tw.ones(x.shape[0]) + x[:])
            dots[1:3] = tw.stack([x[k], x[:]]).sum(1)

    compare(target, kernel, (50,), (30,), (40,), (3,), 20)


def test_work_outside_parallel_and_loops_around_it(target):
    @tw.jit
    def kernel(x, y, total, steps):
        total[0] = x[:8].sum()
        for step in range(steps):
            for m in tw.parallel(x.shape[0] - 1, 48):
                y[m] = x[m.start + 1 : m.stop + 1] - step
            if step % 2 == 0:
                for m in tw.parallel(x.shape[0] - 1, 20):
                    x[m] = y[m] + total[0]
        total[1] = x[3]

    compare(target, kernel, (101,), (100,), (2,), 3)


def test_nested_tilings_and_reversed_ones(target):
    @tw.jit
    def kernel(x, out):
        for m in tw.parallel(x.shape[0], 48):
            running = 0.0
            for i, k in enumerate(reversed(tw.tiles(m, 16))):
                out[k] = x[k] + running * i
                running += x[k].sum()
            for k in tw.tiles(m.stop, 7, start=m.start + 3, step=9):
                out[k] = -out[k]

    compare(target, kernel, (117,), (117,))


@pytest.mark.parametrize("size", [0, 1])
def test_tiny_sizes(target, size):
    @tw.jit
    def kernel(x, out, total):
        for m in tw.parallel(x.shape[0], 16):
            out[m, :] = x[m, :] * 2
        total[0] = (x + 1).sum()

    compare(target, kernel, (size, 3), (size, 3), (1,))


@tw.jit
def atomics(x, ids, bins, cells, tickets):
    for m in tw.parallel(x.shape[0], 24):
        tw.atomic_add(bins[0, ids[m]], x[m])
        tw.atomic_min(bins[1, ids[m]], x[m])
        tw.atomic_max(bins[2, ids[m]], x[m])
        if x.dtype == tw.int32 or x.dtype == tw.int64:
            tw.atomic_and(bins[3, ids[m]], x[m] | 85)
            tw.atomic_or(bins[4, ids[m]], x[m] & 85)
            tw.atomic_xor(bins[5, ids[m]], x[m])
        cells[1, m] = tw.atomic_exchange(cells[0, m], x[m])
        cells[3, m] = tw.atomic_cas(cells[2, m], x[m], 1000)
        tickets[1 + tw.atomic_add(tickets[0], 1)] = m.start


@pytest.mark.parametrize("dtype", [np.int32, np.int64, np.float32, np.float64])
def test_atomics(target, dtype):
    generator = np.random.default_rng(0)
    x, bins, cells = (generator.integers(-60, 60, shape).astype(dtype) for shape in (100, (6, 7), (4, 100)))
    ids, cells[2, ::3] = generator.integers(0, 7, 100), x[::3]
    given = [torch.tensor(array) for array in (x, ids, bins, cells, np.zeros(6, np.int32))]
    target.run(atomics, *given)
    for row, function in zip(bins, (np.add, np.minimum, np.maximum), strict=False):
        function.at(row, ids, x)
    if x.dtype.kind == "i":
        np.bitwise_and.at(bins[3], ids, x | 85)
        np.bitwise_or.at(bins[4], ids, x & 85)
        np.bitwise_xor.at(bins[5], ids, x)
    np.testing.assert_array_equal(given[2], bins)
    np.testing.assert_array_equal(given[3], [x, cells[0], np.where(cells[2] == x, 1000, cells[2]), cells[2]])
    assert given[4][0] == 5 and sorted(given[4][1:].tolist()) == [0, 24, 48, 72, 96]


def test_workspace_passes_data_between_loops(target):
    @tw.jit
    def centre(x, out):
        count = (x.shape[0] + 63) // 64
        if count > 0:
            sums = tw.workspace(count, tw.float64)
            for m in tw.parallel(x.shape[0], 64):
                sums[m.start // 64] = x[m].sum()
            for m in tw.parallel(x.shape[0], 48):
                out[m] = x[m] - sums[:].sum() / x.shape[0]

    x, out = torch.arange(301.0) - 17, torch.full((301,), math.nan)
    target.run(centre, x, out)
    assert torch.equal(out, x - 133)
    assert (tw.KB, tw.MB, tw.GB) == (2**10, 2**20, 2**30)


def test_making_tiles(target):
    @tw.jit
    def kernel(out, fill):
        for m in tw.parallel(out.shape[1], 6):
            out[0, m] = m.indices() + len(m)
            out[1, m] = tw.full(m, fill) + tw.ones((m,)).sum() + tw.zeros_like(out[1, m])
            out[2, m] = tw.broadcast_to(tw.arange(9, -2, -5), (m, 3)).sum(1)

    out = torch.full((3, 8), math.nan)
    target.run(kernel, out, 0.5)
    assert out.tolist() == [[6, 7, 8, 9, 10, 11, 8, 9], [6.5] * 6 + [2.5] * 2, [12] * 8]


@pytest.mark.parametrize("size", [1, 4])
def test_axes_may_differ_past_the_last_tile(size):
    @tw.jit
    def copy(x, out, count):
        for m in tw.parallel(count, size):
            out[m.start : m.start + size] = x[m.start : m.start + size]

    x, out = torch.arange(8.0), torch.full((9,), -1.0)
    copy.on("sim")(x, out, 8)
    assert out.tolist() == [*range(8), -1]
    with pytest.raises(tw.ArgumentError, match="one axis ends at"):
        copy.on("sim")(x[:7], out, 8)


@tw.jit
def extremes(x, places, least, greatest, held):
    for m in tw.parallel(x.shape[0], 32):
        tw.atomic_min(least[places[m]], x[m])
        tw.atomic_max(greatest[places[m]], x[m])
        held[1, m] = tw.atomic_max(held[0, m], x[m])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.int16, torch.uint16], ids=str)
def test_atomic_extremes_of_16_bits(target, dtype):
    generator = torch.Generator().manual_seed(0)
    x = (torch.randn(75, generator=generator) * 9000).int().to(dtype)
    places, before = torch.randint(1, 8, (75,), generator=generator), x.double().flip(0).to(dtype)
    if dtype.is_floating_point:
        x[3], x[4], before[2] = torch.nan, -torch.inf, torch.nan
    least, greatest, held = before[:10].clone(), before[:10].clone(), torch.stack([before, x])
    target.run(extremes, x, places, least, greatest, held)
    x, before = x.double(), before.double()
    for found, expected in [
        (least, before[:10].scatter_reduce(0, places, x, "amin")),
        (greatest, before[:10].scatter_reduce(0, places, x, "amax")),
        (held, torch.stack([before.maximum(x), before])),
    ]:
        torch.testing.assert_close(found.double(), expected, rtol=0, atol=0, equal_nan=True)

"""Tiles, views and spans through branches, loops and helpers. Scalars are covered by random programs."""

import functools
import math
import operator
from dataclasses import dataclass
from typing import NamedTuple

import pytest
import torch

import tilewright as tw


def randn(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def test_carried_values_change_type_and_shape(target):
    @tw.jit
    def logsumexp(x, out):
        for m in tw.parallel(x.shape[0], 6):
            top, total, seen = -tw.inf, 0, 0
            for k in tw.tiles(x.shape[1], 40):
                tile = x[m, k].astype(tw.float32)
                old, top = top, tw.maximum(top, tile.max(1))
                total = total * tw.exp(old - top) + tw.exp(tile - top[:, None]).sum(1)
                seen += len(k) / 2
            out[m] = top + tw.log(total) + seen

    x, out = randn(15, 101).half(), torch.full((15,), math.nan)
    target.run(logsumexp, x, out)
    torch.testing.assert_close(out, (x.double().logsumexp(1) + 50.5).float())


def test_tiles_views_and_spans_through_branches(target):
    @tw.inline
    def scaled(tile, mode):
        if mode == 0:
            return tile
        for power in range(1, 9):
            if power == mode:
                return tile * 2**power
        return -1.0

    @tw.jit
    def kernel(x, modes, out):
        for i, m in tw.parallel((modes.shape[0], x.shape[1]), (None, 24)):
            if modes[i] < 0:
                return
            row = x[0, m] if i % 2 else x[1, m]
            match modes[i]:
                case 5:
                    continue
                case 1 | 2 if i > 1:
                    result = scaled(row, modes[i]) + 1
                case other:
                    result = scaled(row, other)
            out[i, m] = result

    x, out = randn(2, 50), torch.full((7, 50), 7.0)
    target.run(kernel, x, torch.tensor([0, 2, 2, 5, -1, 3, 99]), out)
    rows = [x[1], x[0] * 4, x[1] * 4 + 1, 7, 7, x[0] * 8, -1]
    assert torch.equal(out, torch.stack([torch.zeros(50) + row for row in rows]))


def test_views_of_different_tensors_are_read_where_paths_meet(target):
    @tw.jit
    def kernel(x, y, out):
        for m in tw.parallel(x.shape[0], 4):
            rows = x[m, :] if m.start > 0 else y[m, :]
            if m.start == 8:
                rows = rows * 2
            out[m, :] = rows + 1

    x, y, out = randn(10, 5), -randn(10, 5), torch.full((10, 5), math.nan)
    target.run(kernel, x, y, out)
    assert torch.equal(out, torch.cat([y[:4], x[4:8], x[8:] * 2]) + 1)


def test_arguments_may_choose_between_sides_that_cannot_share_a_kernel(target):
    @tw.jit
    def kernel(x, y, scale, out, n):
        source = x if n > 0 else y
        for m in tw.parallel(x.shape[0], 4):
            rows = source[m, :]
            if scale.shape[0] == x.shape[1]:
                rows = rows * scale[:]
            out[m, :] = rows

    x, y, out = randn(10, 5), -randn(10, 5), torch.full((10, 5), math.nan)
    for n, width, expected in ((1, 3, x), (0, 5, y * 2), (0, 3, y)):
        target.run(kernel, x, y, torch.full((width,), 2.0), out, n)
        assert torch.equal(out, expected)


def test_names_outlive_a_loop_that_is_sure_to_run(target):
    @tw.jit
    def kernel(x, out):
        for i in tw.parallel(x.shape[0]):
            at = 0
            while True:
                window = x[i, at : at + 8] + 0
                if (window > 1.5).any() or at + 8 >= x.shape[1]:
                    break
                at += 8
            for k in tw.tiles(30, 8):
                last = x[i, k]
            out[i, 0], out[i, 1], out[i, 2] = window.sum(), last.sum(), k.start

    x, out = torch.zeros(3, 30) - 1, torch.full((3, 3), math.nan)
    x[0, 3] = x[1, 17] = 9
    target.run(kernel, x, out)
    assert out.tolist() == [[2, -6, 24], [2, -6, 24], [-6, -6, 24]]


def test_a_failing_path_need_not_set_names(target):
    @tw.inline
    def sign(x):
        if x > 0:
            return 1
        if x < 0:
            return -1
        raise ValueError("zero")

    @tw.jit
    def kernel(x):
        for i in tw.parallel(x.shape[0]):
            if x[i] < 10:
                result = sign(x[i])
            else:
                raise ValueError(f"{x[i]} is too large")
            x[i] = result

    x = torch.tensor([3, -4])
    target.run(kernel, x)
    assert x.tolist() == [1, -1]
    with pytest.raises(tw.ExecutionError, match="12 is too large"):
        kernel.on("sim")(torch.tensor([3, 12]))


def test_an_early_return_guards_what_follows(target):
    @tw.jit
    def kernel(x, flag, n):
        if n == 0:
            x[0] = 5
            return
        assert n > 0
        if flag:
            return
        for m in tw.parallel(x.shape[0], 4):
            x[m] += 12 // n

    for flag, n, expected in ((0, 0, [5, 0]), (1, 3, [0, 0]), (0, 3, [4, 4])):
        x = torch.zeros(2)
        target.run(kernel, x, flag, n)
        assert x.tolist() == expected
    with pytest.raises(tw.ArgumentError, match="n is -1"):
        target.run(kernel, x, 0, -1)


class Moments(NamedTuple):
    total: object
    count: object

    @property
    def mean(self):
        return self.total / self.count

    @tw.inline
    def adding(self, tile):
        return Moments(self.total + tile.sum(), self.count + tile.size)


@dataclass(frozen=True)
class Affine:
    scale: object
    shift: float = 1.0

    @tw.inline
    def __call__(self, x):
        return x * self.scale + self.shift


def test_records_closures_and_compile_time_python(target):
    @tw.jit
    def kernel(x, out, *, mode="double", least=5):
        width = 1
        while width < least:
            width *= 2
        moments = Moments(0.0, 0)
        for k in tw.tiles(x.shape[0], width):
            moments = moments.adding(x[k])

        def twice(function, value, *more, times=2):
            for _ in tw.unroll(range(times)):
                value = function(value)
            return value + sum(more)

        i = 100
        parts = [(lambda: i)() for i in range(3)]
        parts += [offset() for offset in [lambda: i]]
        first, *rest = map(lambda part: part + x[0], parts)
        match mode, x.dtype:
            case "double", tw.float32:
                affine = Affine(x[1])
            case _:
                affine = None
        out[0], out[1], out[2] = moments.mean, width, twice(affine, first, *rest)
        out[3] = functools.reduce(operator.mul, rest) + functools.partial(twice, abs, times=1)(-x[2])

    x, out = torch.arange(1.0, 20.0), torch.full((4,), math.nan)
    target.run(kernel, x, out)
    assert out.tolist() == [10, 8, 7 + 106, 2 * 3 * 101 + 3]


def test_a_number_keeps_its_value_when_it_meets_a_narrow_tile(target):
    @tw.jit
    def kernel(x, out):
        for i in tw.parallel(2):
            out[i] = x[:] if i else 1000

    out = torch.zeros(2, 3)
    target.run(kernel, torch.tensor([1, -2, 3], dtype=torch.int8), out)
    assert out.tolist() == [[1000] * 3, [1, -2, 3]]


def test_print(capsys):
    @tw.jit
    def kernel(x, n):
        for m in tw.tiles(x.shape[0], 2):
            print(f"{m} {{%d}} {x[m]:.1f} {n:3d}", (n, "a"), x.dtype, sep="|")

    kernel.on("sim")(torch.arange(3.0), 7)
    assert capsys.readouterr().out.splitlines() == [
        "0:2 {%d} [0.0 1.0]   7|(7, a)|float32",
        "2:3 {%d} [2.0]   7|(7, a)|float32",
    ]


def test_whole_tensors_that_were_indexed_merge_as_tiles(target):
    @tw.jit
    def choose(x, y, out):
        for i in tw.parallel(out.shape[0]):
            picked = x[:, :]
            if i > 0:
                picked = y[:, :]
            out[i] = picked

    x, y, out = torch.randn(3, 5), torch.randn(3, 5), torch.full((2, 3, 5), torch.nan)
    target.run(choose, x, y, out)
    assert torch.equal(out, torch.stack([x, y]))


@tw.jit
def sum_of_windows(x, step, out):
    for i in tw.parallel(1):
        total = 0.0
        for k in tw.tiles(x.shape[0], 8, step=step):
            total += x[k].sum()
        out[i] = total


def test_the_step_of_tiles_is_a_run_time_value(target):
    x, out = torch.randn(45), torch.empty(1)
    for step in (3, 8, 19, 100):
        target.run(sum_of_windows, x, step, out)
        expected = sum(x[k : k + 8].double().sum() for k in range(0, 45, step))
        assert out.item() == pytest.approx(expected.item(), abs=1e-5)
    with pytest.raises(tw.ArgumentError, match="must be positive"):
        target.run(sum_of_windows, x, 0, out)

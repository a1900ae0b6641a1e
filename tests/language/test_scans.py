"""`tw.scan` and `tw.reduce` with the author's function, and the scans that have names."""

from typing import NamedTuple

import pytest
import torch

import tilewright as tw

POISON = -12345


def integers(*shape, seed=0):
    return torch.randint(-99, 100, shape, generator=torch.Generator().manual_seed(seed), dtype=torch.int32)


@tw.inline
def compose(earlier, later):
    """Of the maps `h -> a * h + b`. It does not commute, and in integers it is exact."""
    return earlier[0] * later[0], earlier[1] * later[0] + later[1]


def recurrence(a, b, axis):
    a, states = a.movedim(axis, 0), b.movedim(axis, 0).clone()
    for i in range(1, len(a)):
        states[i] += a[i] * states[i - 1]
    return states.movedim(0, axis)


def recurrences(a, b, out, *, tile, axis):
    for m, n in tw.parallel(a.shape, tile):
        steps = a[m, n] | 1, b[m, n] + 1  # so that what lies past the edge is not neutral
        out[0, m, n] = tw.scan(compose, steps, axis)[1]
        out[1, m, n] = tw.scan(compose, steps, axis, reverse=True)[1]
        out[2, m, n] = tw.reduce(compose, steps, axis, keepdims=True)[1]


@pytest.mark.parametrize(
    ("shape", "tile", "axis", "options"),
    [
        ((2, 1700), (1, 1024), 1, {"warps": 4}),
        ((70, 21), (48, 12), 0, {"warps": 3}),
        ((1, 700), (1, 512), 1, {"warps": 2, "cluster": 2}),
    ],
)
def test_a_function_that_does_not_commute_on_clipped_tiles(target, shape, tile, axis, options):
    a, b, out = integers(*shape), integers(*shape, seed=1), torch.full((3, *shape), POISON, dtype=torch.int32)
    target.run(tw.jit(**options)(recurrences), a, b, out, tile=tile, axis=axis)
    for x, y, got in zip(*(x.split(tile[axis], axis - 2) for x in (a | 1, b + 1, out)), strict=True):
        forward = recurrence(x, y, axis)
        assert torch.equal(got[0], forward)
        assert torch.equal(got[1], recurrence(x.flip(axis), y.flip(axis), axis).flip(axis))
        assert torch.equal(got[2], forward.narrow(axis, -1, 1).expand_as(forward))


@tw.jit
def over_both_axes(a, b, out):
    for m in tw.parallel(a.shape[0], 8):
        out[m.start // 8] = tw.reduce(compose, (a[m, :] | 1, b[m, :] + 1), None)[1]


def test_several_axes_go_in_row_major_order(target):
    a, b, out = integers(11, 13), integers(11, 13, seed=1), torch.full((2,), POISON, dtype=torch.int32)
    target.run(over_both_axes, a, b, out)
    tiles = zip((a | 1).split(8), (b + 1).split(8), strict=True)
    assert out.tolist() == [recurrence(x.flatten(), y.flatten(), 0)[-1] for x, y in tiles]


@tw.jit
def of_a_dot(a, b, out):
    for m in tw.parallel(a.shape[0], 64):
        product = a[m, :] @ b[:, :]
        out[0, m, :] = product.cumsum(0, reverse=True)
        out[1, m, :] = product.cummax(1)
        out[2, m, :] = tw.flip(tw.cummin(tw.flip(product), 0))


def test_in_the_layout_of_an_accumulator(target):
    a, b, out = integers(50, 32).half(), integers(32, 48, seed=1).half(), torch.full((3, 50, 48), torch.nan)
    target.run(of_a_dot, a, b, out)
    product = a.double() @ b.double()
    expected = product.flip(0).cumsum(0).flip(0), product.cummax(1)[0], product.flip(0).cummin(0)[0].flip(0)
    assert torch.equal(out.double(), torch.stack(expected))


class Best(NamedTuple):
    value: tw.Tile
    index: tw.Tile


@tw.jit
def last_greatest(x, cap, values, indices):
    def better(earlier, later):
        if tw.minimum(later.value, cap) >= tw.minimum(earlier.value, cap):
            return later
        return earlier

    for row in tw.parallel(x.shape[0]):
        best = tw.reduce(combine=better, xs=Best(x[row, :], tw.arange(x.shape[1])), axis=0)
        values[row], indices[row] = best.value, best.index


def test_the_function_may_branch_and_read_scalars(target):
    x, values, indices = integers(3, 150).bfloat16(), torch.full((3,), torch.nan), torch.full((3,), POISON)
    target.run(last_greatest, x, 90.0, values, indices)
    expected = 149 - x.clamp(max=90).flip(1).argmax(1)
    assert torch.equal(indices, expected) and torch.equal(values, x.float()[range(3), expected])


@tw.jit
def applied(x, out, *, function):
    for m in tw.parallel(x.shape[0], 8):
        out[m] = function(x[m])


@pytest.mark.parametrize("name", ["sim", "cpu"])
def test_running_extremes_pass_nan_on(name):
    x, out = torch.tensor([1, -2, 3, torch.nan, 5], dtype=torch.float16), torch.zeros(5)
    applied.on(name)(x, out, function=lambda x: x.cummax())
    assert out[:3].tolist() == [1, 1, 3] and out[3:].isnan().all()


@tw.inline
def euclid(a, b):
    while b != 0:
        a, b = b, a % b
    return a


@tw.inline
def checked(a, b):
    assert a < b
    return b


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: tw.scan(x, 0, tw.maximum), "must be the function that combines"),
        (lambda x: tw.scan(tw.maximum, (), 0), "expected a tile or a tuple of tiles"),
        (lambda x: tw.scan(tw.maximum, x, 1), "axis 1 is out of bounds"),
        (lambda x: tw.scan(lambda a, b: a[0], (x, x), 0), "must return a tuple of 2 numbers"),
        (lambda x: tw.scan(lambda a, b: (a, b), x, 0), "must return a number"),
        (lambda x: tw.scan(lambda a, b: None, x, 0), "must return a number"),
        (lambda x: tw.scan(lambda a, b: a / b, x, 0), "is given int32, but returns float32"),
        (lambda x: tw.scan(lambda a, b: a + b * x, x, 0), "must return single numbers"),
        (lambda x: tw.scan(lambda a, b: a + b * x.max().astype(x.dtype), x, 0), "only compute with single"),
        (lambda x: tw.scan(euclid, x, 0), "cannot have a loop"),
        (lambda x: tw.scan(checked, x, 0), "cannot print, stop or fail"),
        (lambda x: tw.flip([x, x]), "expected a tile or a number"),
        (lambda x: tw.reduce(tw.maximum, x[5:], 0), "no result for an empty axis"),
    ],
)
def test_mistakes(function, message):
    with pytest.raises(tw.Error) as caught:
        applied.on("sim")(integers(3), integers(3), function=function)
    assert message in caught.value.message  # the whole text quotes the case's own line

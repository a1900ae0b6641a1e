"""The order of tiles whose work is uneven."""

import itertools

import pytest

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

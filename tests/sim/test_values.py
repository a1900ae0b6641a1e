"""Each operation computes what `ir.ops` says, at the edges of each type too."""

import itertools
import math

import numpy as np
import pytest

from sim.handmade import Handmade
from tilewright import ir, sim
from tilewright.ir import dtypes, ops, scalars
from tilewright.sim.interpreter import RULES

ALL = list(dtypes.DTYPES.values())


def edges(dtype):
    if dtype.is_float:
        numbers = [0.0, 1.0, -1.0, 1.5, 2.5, -3.5, 0.3, 300.0, -7e4, 3e9, 1e19, -1e30, math.inf, math.nan]
        with np.errstate(all="ignore"):
            return np.array(numbers).astype(dtype.numpy)
    low, high = dtype.bounds
    numbers = {0, 1, -1, 2, -2, 7, -7, 8, 31, 32, 63, 64, 65, low, high}
    return np.array(sorted(n for n in numbers if low <= n <= high), dtype.numpy)


def assert_same(actual, expected, dtype, exact):
    if dtype.is_float:
        # Scalars are computed in float64 and rounded once, so a function may differ in its last place.
        last_place = 0 if exact else {1: 2**-2, 2: 2**-7, 4: 2**-21, 8: 2**-50}[dtype.itemsize]
        np.testing.assert_allclose(actual.astype(np.float64), expected, rtol=last_place)
    else:
        assert actual.tolist() == expected


def operations(dtype):
    if dtype.is_float:
        return (ops.UNARY | ops.BINARY | ops.COMPARISONS) - ops.BITWISE - {"not", "popcount"}
    if dtype is dtypes.bool_:
        return ops.COMPARISONS | {"not", "and", "or", "xor", "min", "max", "add", "mul"}
    return (ops.UNARY | ops.BINARY | ops.COMPARISONS) - ops.FLOAT_UNARY - {"div"}


def test_every_operation_has_a_rule():
    assert set(RULES) == {name for name, info in ops.OPS.items() if info.since < ops.Level.LOWERED}


@pytest.mark.parametrize("dtype", ALL, ids=str)
def test_tiles_agree_with_folding(dtype):
    for name in sorted(operations(dtype)):
        rows = list(itertools.product(edges(dtype), repeat=1 if name in ops.UNARY else 2))
        b = Handmade()
        result = b.apply(
            name, *(b.given(np.array(column, dtype.numpy)) for column in zip(*rows, strict=True))
        )
        actual = b.keep(result)
        b.run()
        expected = [scalars.compute(name, [x.item() for x in row], dtype, result.dtype) for row in rows]
        assert_same(
            actual, expected, result.dtype, exact=name in ("add", "sub", "mul", "min", "max", "round")
        )


@pytest.mark.parametrize("dtype", [dtypes.int8, dtypes.uint32, dtypes.int64, dtypes.bool_], ids=str)
def test_scalars_agree_with_tiles(dtype):
    b, line = Handmade(), edges(dtype)
    singles, pairs = [b.given(x) for x in line], []
    for name in sorted(operations(dtype) - ops.UNARY):
        tile = b.keep(b.apply(name, b.given(line[:, None]), b.given(line[None, :])))
        pairs.append((name, tile, [[b.keep(b.apply(name, x, y)) for y in singles] for x in singles]))
    b.run()
    for name, tile, one_by_one in pairs:
        assert tile.tolist() == np.array(one_by_one).tolist(), name


@pytest.mark.parametrize("source", ALL, ids=str)
def test_casts_agree_with_folding(source):
    b = Handmade()
    x = b.given(edges(source))
    results = {target: b.keep(b.cast(x, target)) for target in ALL if target is not source}
    b.run()
    for target, actual in results.items():
        assert_same(actual, [scalars.convert(n.item(), target) for n in edges(source)], target, exact=True)


@pytest.mark.parametrize("descending", [False, True])
def test_sort_is_stable_and_puts_nan_greatest(descending):
    b = Handmade()
    x = b.given(np.array([[2, np.nan, -1, 2, np.inf, -1, 99]], np.float32))
    types = [x.type, ir.tile_type(dtypes.int64, x.shape)]
    values, order = map(b.keep, b.add("sort", [x, 6], types, axis=1, descending=descending).results)
    b.run()
    expected = [1, 4, 0, 3, 2, 5] if descending else [2, 5, 0, 3, 4, 1]
    assert order[0, :6].tolist() == expected
    np.testing.assert_array_equal(values[0, :6], b.arrays[0][0, expected])


@pytest.mark.parametrize(
    ("kind", "extent", "expected"),
    [("add", 3, 2), ("mul", 3, -24), ("min", 2, -4), ("max", 3, 4), ("max", 0, -np.inf), ("mul", 0, 1)],
)
def test_reduce_stops_at_the_extent(kind, extent, expected):
    b = Handmade()
    x = b.given(np.array([2 if kind == "add" else 1.5, -4, 4, np.nan], np.float32))
    out = b.keep(b.emit("reduce", [x, extent], ir.tile_type(dtypes.float32, (1,)), kind=kind, axis=0))
    b.run()
    assert out.tolist() == [expected]


@pytest.mark.parametrize("dtype", [dtypes.int8, dtypes.int32, dtypes.float8_e5m2, dtypes.float64], ids=str)
def test_dot_stops_at_the_extent(dtype):
    rng, b = np.random.default_rng(0), Handmade()
    x, y = (rng.integers(-100, 100, shape).astype(dtype.numpy) for shape in [(5, 9), (9, 3)])
    type = ir.tile_type(dtypes.accumulator(dtype), (5, 3))
    out = b.keep(b.emit("dot", [b.given(x), b.given(y), 7], type, tf32=False))
    b.run()
    np.testing.assert_array_equal(out, x.astype(np.float64)[:, :7] @ y.astype(np.float64)[:7])


def test_tf32_drops_low_bits_only_on_request():
    b = Handmade()
    x, one = b.given(np.float32([[1 + 2**-10 + 2**-12]])), b.given(np.float32([[1]]))
    exact, rough = (b.keep(b.emit("dot", [x, one, 1], x.type, tf32=tf32)) for tf32 in (False, True))
    b.run()
    assert (exact.item(), rough.item()) == (1 + 2**-10 + 2**-12, 1 + 2**-10)


def test_a_power_of_one_half_is_not_a_square_root():
    b = Handmade()
    out = b.keep(b.apply("pow", b.given(np.float32([-np.inf, 9])), ir.Const(0.5, dtypes.float32)))
    b.run()
    assert out.tolist() == [np.inf, 3]


def test_undefined_tiles_hold_poison():
    b = Handmade()
    out = b.keep(b.emit("undefined", [], ir.tile_type(dtypes.bfloat16, (3,))))
    b.run()
    assert np.isnan(out.astype(np.float32)).all()


def random_view(rng, b, base):
    """A view of `base`, and the index in it of each element within the extents."""
    shape = tuple(rng.integers(1, 4, rng.integers(0, 4)).tolist())
    choices = [None, *range(base.ndim)]
    axes = tuple(ir.Axis(choices[rng.integers(len(choices))], int(rng.choice([1, 1, 2, -1]))) for _ in shape)
    extents = [int(rng.integers(size // 2, size + 1)) for size in shape]
    starts = [
        rng.integers(0, size, [rng.choice([1, n]) for n in shape] if rng.random() < 0.15 else ())
        for size in base.shape
    ]
    elements = {}
    for i in np.ndindex(*extents):
        index = [int(np.broadcast_to(start, shape)[i]) for start in starts]
        for position, axis in zip(i, axes, strict=True):
            if axis.base is not None:
                index[axis.base] += position * axis.step
        elements[i] = tuple(index)
    view = ir.View(b.tensor(base), tuple(map(b.given, starts)), axes, shape, tuple(map(ir.Const, extents)))
    return view, elements


@pytest.mark.parametrize("action", ["load", "store", "atomic"])
def test_views_follow_their_definition(action):
    rng, outside = np.random.default_rng(1), 0
    for _ in range(500):
        b, shape = Handmade(), rng.integers(3, 8, rng.integers(0, 4))
        base = np.arange(1, shape.prod() + 1).reshape(shape[::-1]).T
        before = base.copy()
        view, elements = random_view(rng, b, base)
        x = np.asarray(rng.integers(1000, 2000, view.shape))
        if action == "load":
            found = b.keep(b.load(view))
        elif action == "store":
            b.store(view, b.given(x))
        else:
            type = ir.tile_type(dtypes.int64, view.shape)
            found = b.keep(b.emit("atomic", [b.view(view), b.given(x)], type, kind="add"))
        if not all(0 <= i < n for at in elements.values() for i, n in zip(at, shape, strict=True)):
            outside += 1
            with pytest.raises(sim.OutOfBounds, match="out of bounds"):
                b.run()
            continue
        b.run()
        expected, seen = before.copy(), np.zeros(view.shape, np.int64)
        for i, at in elements.items():
            seen[i] = expected[at]
            if action == "atomic":
                expected[at] += x[i]
            elif action == "store" and base[at] == x[i]:  # of several values for one element, any may land
                expected[at] = x[i]
        np.testing.assert_array_equal(base, expected)
        if action == "store":
            assert all(base[at] >= 1000 for at in elements.values())
        else:
            np.testing.assert_array_equal(found, seen)
    assert 20 < outside < 400

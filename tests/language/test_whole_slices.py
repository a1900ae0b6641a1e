"""Slices that follow a loop's spans have the capacity that they need, and are unclipped where they can be."""

import numpy as np
import pytest

import tilewright as tw
from tilewright.runtime import jit


@tw.jit
def halves(x, out, *, checked=False):
    if checked:
        assert out.shape[0] % 8 == 0
    for _ in tw.parallel(1):
        for k in tw.tiles(out.shape[0], 8):
            part = x[k.start // 2 : k.stop // 2]
            out[k] = part.sum() + 100 * part.shape[0]


@tw.jit
def groups(x, out):
    for _ in tw.parallel(1):
        for g in range(out.shape[0]):
            part = x[g * 4 : (g + 1) * 4]
            out[g] = part.sum() + 100 * part.shape[0]


def summary(part):
    return part.sum() + 100 * len(part)


@pytest.mark.parametrize("checked", [False, True])
def test_one_kernel_serves_whole_and_clipped_slices(checked):
    for length, size in [
        (32, 16),
        (32, 14),
        (32, 3),
        (40, 64),
        (32, 15),
        *[(29, 16), (27, 5)] * (not checked),
    ]:
        x, out = np.arange(size) - 5, np.full(length, -1)
        halves.on("sim")(x, out, checked=checked)
        assert out.tolist() == [
            summary(x[i // 8 * 4 : min(i // 8 * 8 + 8, length) // 2]) for i in range(length)
        ]
        groups.on("sim")(x, out[:4])
        assert out[:4].tolist() == [summary(x[g * 4 : g * 4 + 4]) for g in range(4)]


@tw.jit
def in_parts(x, out, *, interleaved):
    assert x.shape[0] % 8 == 0
    for p in tw.parallel(x.shape[0], 16):
        part = p.start // 16
        spans = tw.tiles(x.shape[0], 8, start=8 * part, step=24) if interleaved else tw.tiles(p, 8)
        for k in spans:
            out[part, k.start // 2 : k.stop // 2] = x[k].sum()


@pytest.mark.parametrize("interleaved", [False, True])
def test_spans_of_a_split_axis_are_whole(interleaved):
    x, sums = np.arange(40) - 9, (np.arange(40) - 9).reshape(5, 8).sum(1).repeat(4)
    for width in (20, 18):
        out = np.zeros((3, width), int)
        in_parts.on("sim")(x, out, interleaved=interleaved)
        assert out.sum(0).tolist() == sums[:width].tolist()
    built = in_parts.compile(x, np.zeros((3, 20), int), interleaved=interleaved)
    assert "extents(4)" in built.ir and "extents(8)" in built.ir


def test_an_assert_that_gave_facts_is_still_checked():
    halves.on("sim")(np.arange(16), np.empty(32, int), checked=True)
    with pytest.raises(tw.ArgumentError, match="% 8 == 0"):
        halves.on("sim")(np.arange(16), np.empty(28, int), checked=True)


def test_whole_slices_are_not_clipped():
    x, out = np.arange(4096), np.empty(8192, int)
    for built in (halves.compile(x, out, checked=True), groups.compile(x, out[:1024])):
        assert "extents(4)" in built.ir and "= extent" not in built.ir
    assert "int64[4] = load" in halves.compile(x, out[:-1]).ir


@tw.jit
def heads(x, out, size, first):
    for h in tw.parallel(out.shape[0]):
        part = x[first + h * size : size * (1 + h) + first].copy()
        out[h] = part.sum() + 100 * part.shape[0]


@pytest.mark.parametrize(("size", "first"), [(4, 0), (3, 20), (1, 0), (4, -9), (0, 2), (-3, 0), (40, 0)])
def test_a_slice_whose_length_the_host_knows(size, first):
    x, out = np.arange(30, dtype=np.float32), np.full(6, np.nan, np.float32)
    heads.on("sim")(x, out, size, first)
    assert out.tolist() == [summary(x[first + h * size : first + (h + 1) * size]) for h in range(6)]


def test_such_a_slice_has_that_capacity_and_not_the_whole_axis():
    kernel = jit.specialise(heads, [np.empty(5000, np.float32), np.empty(6, np.float32), 12, 0], {})
    assert [op.result.shape for op in kernel.body.walk() if op.name == "load"] == [(12,)]

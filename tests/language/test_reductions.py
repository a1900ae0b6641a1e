"""Reductions, scans, sorts and products, at ragged edges where the padding is no longer zero."""

import math

import pytest
import torch

import tilewright as tw


def randn(*shape, dtype=torch.float32, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float64).to(dtype)


@tw.jit
def per_tile(x, out, *, functions, rows=12, columns=48):
    """Applies each function to each tile. What it gives is broadcast over the tile."""
    for m, n in tw.parallel(x.shape, (rows, columns)):
        for i, function in enumerate(functions):
            out[i, m, n] = function(x[m, n])


def compare(target, x, functions, tolerance=0.0, rows=12, columns=48):
    out = torch.full((len(functions), *x.shape), 12345.0, dtype=torch.float64)
    target.run(per_tile, x, out, functions=tuple(functions), rows=rows, columns=columns)
    exact = x.double() if x.is_floating_point() else x
    for i, (got, reference) in enumerate(zip(out, functions.values(), strict=True)):
        bands = [band.split(columns, 1) for band in exact.split(rows)]
        expected = torch.cat([torch.cat([reference(t).expand(t.shape) for t in band], 1) for band in bands])
        note = f"function {i}: {{}}".format
        torch.testing.assert_close(
            got, expected.double(), rtol=tolerance, atol=tolerance, equal_nan=True, msg=note
        )


FOLDS = {
    (lambda t: tw.exp(t).sum(1, keepdims=True)): lambda t: t.exp().sum(1, keepdim=True),
    (lambda t: (t + 1).sum(0)): lambda t: (t + 1).sum(0),
    (lambda t: tw.sum(1 / (t * t + 1))): lambda t: (1 / (t * t + 1)).sum(),
    (lambda t: (-tw.exp(t)).max(-1)[:, None]): lambda t: (-t.exp()).amax(-1, keepdim=True),
    (lambda t: tw.abs(t).min((0, 1))): lambda t: t.abs().min(),
    (lambda t: (t / 8 + 2).prod(0)): lambda t: (t / 8 + 2).prod(0),
    (lambda t: tw.exp(t).mean(1, keepdims=True)): lambda t: t.exp().mean(1, keepdim=True),
    (lambda t: (t + 5).var(0)): lambda t: t.var(0, correction=0),
    (lambda t: (abs(t) < 0.05).any(0)): lambda t: (t.abs() < 0.05).any(0),
    (lambda t: (abs(t) > 0.05).all(1, keepdims=True)): lambda t: (t.abs() > 0.05).all(1, keepdim=True),
    (lambda t: tw.log(t + 2).max(0)): lambda t: (t + 2).log().amax(0),
}


def test_folds(target):
    compare(target, randn(29, 101), FOLDS, 1e-5)


def test_sums_of_narrow_types_are_wide(target):
    sums = {(lambda t: t.sum()): torch.sum, (lambda t: (t > 0).sum(0)): lambda t: (t > 0).sum(0)}
    compare(target, (randn(29, 101) * 60).clip(-5, 127).to(torch.int8), sums)
    compare(target, (randn(29, 101) * 900).round().half() + 1000, sums)


@pytest.mark.parametrize("dtype", [tw.int32, tw.uint32], ids=str)
def test_words_fold_across_a_whole_warp(target, dtype):
    def wrapped(t):
        return t.long().to(getattr(torch, dtype.name)).long()

    functions = {
        (lambda t: t.astype(dtype).max(1)[:, None]): lambda t: wrapped(t).amax(1, keepdim=True),
        (lambda t: t.astype(dtype).min(1)[:, None]): lambda t: wrapped(t).amin(1, keepdim=True),
        (lambda t: tw.reduce(lambda a, b: a + b, t.astype(dtype), 1)[:, None]): lambda t: wrapped(
            t.sum(1, keepdim=True)
        ),
    }
    compare(target, (randn(7, 300) * 5e8).int(), functions, rows=4, columns=256)


def test_positions_of_extremes(target):
    x = (randn(29, 101) * 2).round() - 9
    x[3, 50] = x[3, 60] = math.nan
    functions = {
        (lambda t: t.argmax(1, keepdims=True)): lambda t: t.argmax(1, keepdim=True),
        (lambda t: (-t).argmin(0)): lambda t: (-t).argmin(0),
        (lambda t: tw.argmax(t)): torch.argmax,
    }
    compare(target, x, functions)


def test_scans(target):
    functions = {
        (lambda t: tw.exp(t).cumsum(1)): lambda t: t.exp().cumsum(1),
        (lambda t: tw.cumprod(t + 1, 0)): lambda t: (t + 1).cumprod(0),
        (lambda t: (t > 0).cumsum(-1)): lambda t: (t > 0).cumsum(-1),
        (lambda t: t.cumsum().reshape(t.shape)): lambda t: t.flatten().cumsum(0).view(t.shape),
    }
    compare(target, randn(29, 101), functions, 1e-4)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.int32])
def test_sorts_are_stable(target, dtype):
    x = (randn(29, 101) * 4).round().to(dtype)
    x[5, 7] = x[20, 99] = math.nan if dtype.is_floating_point else torch.iinfo(dtype).max
    functions = {
        (lambda t: tw.sort(t)): lambda t: t.sort().values,
        (lambda t: tw.argsort(t, descending=True)): lambda t: t.argsort(stable=True, descending=True),
        (lambda t: tw.argsort(t, 0)): lambda t: t.argsort(dim=0, stable=True),
        (lambda t: tw.take_along_axis(t, tw.argsort(t), 1)): lambda t: t.sort().values,
    }
    compare(target, x, functions)


@tw.jit
def top(x, values, places, *, k, largest):
    for m in tw.parallel(x.shape[0], 4):
        values[m, :], places[m, :] = tw.topk(x[m, :], k, largest=largest)


@pytest.mark.parametrize("largest", [True, False])
def test_topk(target, largest):
    x = (randn(7, 176) * 9).round() - 50
    values, places = torch.full((7, 5), math.nan), torch.full((7, 5), -1)
    target.run(top, x, values, places, k=5, largest=largest)
    expected = x.sort(stable=True, descending=largest)
    assert torch.equal(values, expected.values[:, :5]) and torch.equal(places, expected.indices[:, :5])


@tw.jit
def product(a, b, out, *, function=lambda a, b: a @ b):
    for m, n in tw.parallel(out.shape, (64, 48)):
        acc = 0
        for k in tw.tiles(a.shape[1], 32):
            acc += function(a[m, k], b[k, n])
        out[m, n] = acc


@pytest.mark.parametrize(
    "name",
    [
        "float64",
        "float32",
        "float16",
        "bfloat16",
        "float8_e4m3fn",
        "float8_e5m2",
        "int8",
        "uint8",
        "int32",
        "int64",
    ],
)
def test_products_in_every_type(target, name):
    # Small whole numbers make every order of summation exact.
    a, b = ((randn(*shape, seed=shape[0]) * 2).round().clip(-4, 4) for shape in ((70, 75), (75, 53)))
    a, b = ((x.abs() * 60 if name == "uint8" else x).to(getattr(torch, name)) for x in (a, b))
    out = torch.full((70, 53), math.nan, dtype=torch.float64)
    target.run(product, a, b, out)
    assert torch.equal(out, a.double() @ b.double())


def test_float32_products_are_exact_unless_tf32_is_asked_for(target):
    a, b, out = randn(70, 75), randn(75, 53, seed=1), torch.full((70, 53), math.nan)
    target.run(product, a, b, out, function=lambda a, b: tw.exp(a) @ (b + 1))
    torch.testing.assert_close(out.double(), a.double().exp() @ (b.double() + 1), rtol=1e-5, atol=1e-4)
    target.run(product, a, b, out, function=lambda a, b: tw.matmul(a, b, tf32=True))
    bound = (a.double().abs() @ b.double().abs()) * 2**-9
    assert ((out - a.double() @ b.double()).abs() <= bound).all()


@tw.jit
def other_ranks(a, b, v, batched, left, right, dot):
    for h in tw.parallel(a.shape[0], 2):
        batched[h] = a[h] @ b[h]
        left[h], right[h] = v @ b[h], a[h] @ v
    dot[0] = v @ v


def test_products_of_vectors_and_batches(target):
    a, b, v = randn(3, 5, 7), randn(3, 7, 6, seed=1), randn(7, seed=2)
    expected = [x.double() @ y.double() for x, y in ((a, b), (v, b), (a, v), (v[None], v))]
    outs = [torch.full(x.shape, math.nan) for x in expected]
    target.run(other_ranks, a, b, v, *outs)
    torch.testing.assert_close([out.double() for out in outs], expected, rtol=1e-5, atol=1e-5)


@tw.jit
def ragged_rows(x, lengths, out):
    for i in tw.parallel(x.shape[0]):
        row = x[i, : lengths[i]]
        out[i, 0], out[i, 1] = tw.exp(row).sum(), row.max()


def test_a_length_from_memory_may_be_zero(target):
    x, lengths, out = randn(4, 37), torch.tensor([0, 5, 99, -3]), torch.full((4, 2), math.nan)
    target.run(ragged_rows, x, lengths, out)
    rows = [row[:n].double() for row, n in zip(x, lengths, strict=True)]
    expected = [[row.exp().sum(), max(row, default=-math.inf)] for row in rows]
    torch.testing.assert_close(out, torch.tensor(expected).float())

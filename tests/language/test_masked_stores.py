"""`tw.store` writes what its mask picks, and touches nothing else."""

import pytest
import torch

import tilewright as tw
from data import Output, random
from remarks import about, like, remarks_of
from tilewright import sim

WILD = torch.tensor([-(1 << 63), -1000, 1000, (1 << 63) - 1])


def coins(*shape, heads=0.6):
    return torch.rand(shape, generator=torch.Generator().manual_seed(1)) < heads


def assert_wrote(out, picked, expected):
    assert torch.equal(out.tensor.isnan(), ~picked)
    out.tensor[~picked] = 0
    out.check(expected.double() * picked)


@tw.jit
def dense(x, keep, out):
    for m, n in tw.parallel(out.shape, (16, 128)):
        if keep.ndim == 2:
            tw.store(out, (m, n), x[m, n], where=keep[m, n])
        else:
            tw.store(out[m, n], ..., x[m, n], where=keep[m][:, None])


@pytest.mark.parametrize(
    ("dtype", "mask"),
    [(torch.bfloat16, (37, 141)), (torch.float32, (37, 141)), (torch.float16, (37,))],
    ids=str,
)
def test_a_tile(target, dtype, mask):
    x, keep, out = random(37, 141, dtype=dtype), coins(*mask, heads=0.85), Output(37, 141, dtype)
    target.run(dense, x, keep, out.tensor)
    assert_wrote(out, keep.reshape(37, -1).expand(37, 141), x)


def test_stores_stay_wide():
    x = like(4096, 4096)
    for keep in (like(4096, dtype=torch.bool), like(4096, 4096, dtype=torch.bool)):
        assert [one.vector_bytes for one in about(remarks_of(dense, x, keep, x), "store")] == [16]


@tw.jit
def scatter_rows(x, rows, keep, out, *, skip=0):
    for m, n in tw.parallel(x.shape, (16, 64)):
        tw.store(out[skip:], (rows[m], n), x[m, n], where=keep[m][:, None])


@pytest.mark.parametrize("skip", [0, 3])
def test_indices_that_are_not_picked_may_be_anything(target, skip):
    x, keep, out = random(30, 72), coins(30), Output(30 + skip, 72)
    rows = torch.where(keep, -1 - torch.arange(30), WILD.repeat(8)[:30])
    target.run(scatter_rows, x, rows, keep, out.tensor, skip=skip)
    picked, expected = (torch.cat([torch.zeros_like(y[:skip]), y.flip(0)]) for y in (keep, x))
    assert_wrote(out, picked[:, None].expand(-1, 72), expected)


@pytest.mark.parametrize("where", ["sim", "cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(("skip", "row"), [(0, 33), (3, 30), (3, -31)])
def test_an_index_that_is_picked_is_checked(where, skip, row, monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_DEBUG", "1")
    rows, keep = WILD.repeat(2), torch.arange(8) == 5
    rows[5] = row
    tensors = [
        x.to("cuda" if where == "cuda" else "cpu") for x in (random(8, 72), rows, keep, random(33, 72))
    ]
    with pytest.raises(tw.ExecutionError, match=rf"{row} is out of bounds|reaches out\[{row}, 0\]"):
        scatter_rows.on(where)(*tensors, skip=skip)


@tw.jit
def one_row_each(x, rows, out):
    for i in tw.parallel(x.shape[0]):
        row, values = rows[i], x[i, :40].copy()
        is_real = row >= 0 and row < out.shape[0]
        tw.store(out, (row, slice(0, 40)), values, where=(values > 0) & is_real)
        tw.store(out, (row, 40), i, where=is_real)


def test_a_scalar_index_that_is_not_picked_may_be_anything(target):
    x, out = random(6, 40, dtype=torch.float32), Output(2, 41, torch.float32)
    target.run(one_row_each, x, torch.cat([WILD, torch.tensor([0, 1])]), out.tensor)
    expected = torch.cat([x[4:], torch.tensor([[4], [5]])], 1)
    assert_wrote(out, expected > 0, expected)


@tw.jit
def lower_triangle(a, out):
    for m, n in tw.parallel(out.shape, (64, 64)):
        acc = tw.zeros((m, n))
        for k in tw.tiles(a.shape[1], 32):
            acc += a[m, k] @ a[n, k].T
        tw.store(out, (m, n), acc, where=m.indices()[:, None] >= n.indices())


def test_an_accumulator(target):
    a, out = random(72, 40).sign(), Output(72, 72)
    target.run(lower_triangle, a, out.tensor)
    assert_wrote(out, torch.ones(72, 72, dtype=torch.bool).tril(), a.double() @ a.double().T)


@tw.jit
def through_shared(x, out):
    with tw.launch(1):
        tile = tw.shared((16, 64), x.dtype)
        tile[:, :] = 0
        tw.store(tile, ..., x[:16, :64], where=x[:16, :64] > 0)
        out[:16, :64] = tile


def test_a_shared_array(target):
    x, out = random(16, 64), Output(16, 64)
    target.run(through_shared, x, out.tensor)
    out.check(x.double().relu())


def test_only_what_is_picked_can_race():
    @tw.jit
    def kernel(out, modulus):
        for i in tw.parallel(4):
            tw.store(out, slice(0, 16), i, where=tw.arange(16) % modulus == i % modulus)

    kernel.on("sim")(out := torch.zeros(16), 4)
    assert out.tolist() == [0, 1, 2, 3] * 4
    with pytest.raises(sim.Race, match=r"race on out\[0\]: iteration \(i=3\)"):
        kernel.on("sim")(out, 3)


@pytest.mark.parametrize(
    ("case", "message"),
    [
        (0, "takes booleans"),
        (1, "does not fit 8 elements"),
        (2, "To change part of a tile, use tw.where"),
        (3, "can only be read"),
    ],
)
def test_mistakes(case, message):
    @tw.jit
    def kernel(x, *, case):
        target = x[:8].copy() if case == 2 else tw.pad(x, 1) if case == 3 else x
        tw.store(target, slice(0, 8), 1, where=x[:8] if case == 0 else tw.arange(8 + (case == 1)) > 2)

    with pytest.raises(tw.CompileError, match=message):
        kernel.on("sim")(torch.zeros(16), case=case)

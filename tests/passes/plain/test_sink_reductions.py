import pytest
import torch

import tilewright as tw
from random_kernels import cases
from remarks import like
from targets import Target
from tilewright import passes
from tilewright.passes.plain import sink_reductions
from tilewright.runtime import jit


@tw.jit
def columns(x, first, out, steps: int, *, kind: str, form: str = "for", bm: int = 128, bn: int = 32):
    """Folds the first `steps` tiles of each column into `first`."""

    def folded(acc, m):
        if kind == "max":
            return tw.maximum(acc, x[m, n].max(0))
        if kind == "min":
            return tw.minimum(x[m, n].min(0), acc)
        total = x[m, n].sum(0).astype(acc.dtype)
        return acc + total if kind == "add" else acc - total

    M = min(steps * bm, x.shape[0])
    for n in tw.parallel(x.shape[1], bn):
        acc = first[n].copy()
        if form == "nested":
            for band in tw.tiles(M, 2 * bm):
                for m in tw.tiles(band, bm):
                    acc = folded(acc, m)
        else:
            for m in tw.tiles(x.shape[0] if form in ("break", "if") else M, bm):
                if form == "break" and m.start >= M:
                    break
                if form != "if" or m.start < M:
                    acc = folded(acc, m)
                if form == "watched":
                    out[n] = acc
        out[n] = acc


def _asks_for_infinity(x):
    op = x.made_by("gt", "reshape", "reduce", "cast", "eq", "abs")
    return op and (op.name == "abs" or _asks_for_infinity(op.operands[0]))


def exchanges_in_loops(kernel, *arguments, **constants):
    """The barriers and reductions between threads that some loop repeats."""
    lowered = passes.lower(jit.specialise(kernel, arguments, constants), passes.architecture("sm_90a"))
    plan = next(iter(lowered.plans.values()))  # with rings, if there are two versions
    inside = {op for loop in plan.launch.walk() if loop.name in ("for", "while") for op in loop.walk()}
    for branch in [op for op in inside if op.name == "if" and _asks_for_infinity(op.operands[0])]:
        inside -= {*branch.blocks[0].walk()}
    return [
        op
        for op in inside
        if not op.attrs.get("vote")
        if op.name == "reduce"
        if any(mode.axis == op.attrs["axis"] for mode in plan.layouts[op.operands[0]].threads)
    ] + [array for array in plan.transfers if array.op in inside]


def is_sunk(dtype=torch.bfloat16, held=torch.float32, **constants):
    vector = like(4096, dtype=held)
    return not exchanges_in_loops(columns, like(4096, 4096, dtype=dtype), vector, vector, 32, **constants)


def check(run, dtype, held, kind, steps=3, **constants):
    generator = torch.Generator().manual_seed(steps)
    if dtype.is_floating_point:
        x = torch.randn(300, 72, generator=generator).to(dtype)
        x[299, 0], x[5, 1], x[200, 2], x[:, 3], x[:, 4] = torch.nan, torch.inf, -torch.inf, -7, 7
    else:
        x = torch.randint(torch.iinfo(dtype).min, torch.iinfo(dtype).max, (300, 72), generator=generator)
        x = x.to(dtype)
    first, out = torch.randint(-300, 300, (72,), generator=generator).to(held), torch.full((72,), 99).to(held)
    first[3:5] = torch.tensor([-1000, 1000])
    run(columns, x, first, out, steps, kind=kind, **constants)
    wide = torch.float64 if held.is_floating_point else torch.int64
    rows = x[: steps * constants.get("bm", 128)].to(wide)
    rows = torch.cat([first[None].to(wide), -rows if kind == "sub" else rows])
    expected = {"max": rows.amax, "min": rows.amin}.get(kind, rows.sum)(0).to(held)
    tolerance = 1e-6 * (held.is_floating_point and kind in ("add", "sub"))
    torch.testing.assert_close(out, expected, rtol=tolerance, atol=20 * tolerance, equal_nan=True)


def simulated(kernel, *arguments, **constants):
    kernel.on("sim:sm_90a")(*arguments, **constants)


@pytest.mark.parametrize(("kind", "bm", "bn"), [("add", 128, 32), ("max", 128, 32), ("min", 36, 24)])
def test_on_every_target(target, kind, bm, bn):
    assert is_sunk(kind=kind, bm=bm, bn=bn)
    check(target.run, torch.bfloat16, torch.float32, kind, steps=9, bm=bm, bn=bn)


@pytest.mark.parametrize("form", ["for", "nested", "break", "if"])
@pytest.mark.parametrize("kind", ["add", "sub", "max", "min"])
def test_each_spelling_of_the_loop(kind, form):
    assert is_sunk(kind=kind, form=form)
    for steps in (0, 1, 3):
        check(simulated, torch.bfloat16, torch.float32, kind, steps, form=form)


@pytest.mark.parametrize(
    ("dtype", "held", "kind"),
    [
        (torch.int32, torch.int64, "add"),
        (torch.int32, torch.int16, "add"),
        (torch.int8, torch.int32, "max"),
        (torch.uint8, torch.int32, "min"),
        (torch.float16, torch.float64, "max"),
    ],
)
def test_types_keep_their_range_and_wrap_alike(dtype, held, kind):
    assert is_sunk(dtype, held, kind=kind)
    for steps in (0, 3):  # with none, the least int8 must not stand in for the least int32
        check(simulated, dtype, held, kind, steps)


def test_a_running_value_that_is_read_stays_as_it_is():
    assert not is_sunk(kind="add", form="watched")


@pytest.mark.parametrize("held", [torch.bfloat16, torch.float64])
def test_a_sum_that_each_step_casts_stays_as_it_is(held):
    assert not is_sunk(held=held, kind="add")


def test_a_large_tile_that_threads_cannot_fold_alone_stays_as_it_is():
    assert not is_sunk(kind="add", bm=125)


@pytest.mark.parametrize("seed", range(24))
def test_random_reductions_are_right_even_where_they_gain_nothing(seed, monkeypatch):
    monkeypatch.setattr(sink_reductions, "_is_costly", lambda term, layout: True)
    cases.generate(100 + seed, "reductions").check("sim:sm_90a")


@tw.jit
def weighted(x, w, out, *, form: str):
    for n in tw.parallel(x.shape[1], 32):
        acc = w[n].copy()
        for m in tw.tiles(x.shape[0], 128):
            if form == "scaled":
                acc += w[m.start // 128] * x[m, n].sum(0)
            elif form == "means":
                acc -= x[m, n].mean(0) * w[n]
            elif form == "divided":
                acc += x[m, n].sum(0) / w[n]
            elif form == "decaying":
                acc = acc * w[n] + x[m, n].sum(0)
            elif form == "rows":
                acc = 0.5 * acc + (x[m, n].T.astype(tw.float32) * w[0]).sum(1)
            elif form == "squared":
                acc = acc * acc / 64 + x[m, n].sum(0)
        out[n] = acc


@pytest.mark.parametrize("form", ["scaled", "means", "decaying", "rows", "squared"])
@pytest.mark.parametrize("place", ["sim:sm_90a", "shim", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_factors_of_the_terms_and_of_the_running_sum(place, form):
    generator = torch.Generator().manual_seed(0)
    x, w = torch.randn(300, 72, generator=generator).bfloat16(), torch.randn(72, generator=generator)
    out, expected = torch.full((72,), torch.nan), w.double()
    assert bool(exchanges_in_loops(weighted, x, w, out, form=form)) == (form == "squared")
    Target(place).run(weighted, x, w, out, form=form)
    for i, rows in enumerate(x.double().split(128)):
        expected = {
            "scaled": expected + w[i] * rows.sum(0),
            "means": expected - rows.mean(0) * w,
            "decaying": expected * w + rows.sum(0),
            "rows": 0.5 * expected + rows.sum(0) * w[0],
            "squared": expected * expected / 64 + rows.sum(0),
        }[form]
    torch.testing.assert_close(out.double(), expected, rtol=1e-5, atol=2e-5)


@pytest.mark.parametrize("form", ["scaled", "divided", "decaying"])
@pytest.mark.parametrize("place", ["sim:sm_90a", "shim", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_an_infinite_factor_takes_the_sign_of_the_whole_sum(place, form):
    x = torch.randn(128, 72, generator=torch.Generator().manual_seed(0)).bfloat16()
    w, out, sums = torch.ones(72), torch.full((72,), torch.nan), x.double().sum(0)
    w[0], w[40] = torch.inf, 0
    Target(place).run(weighted, x, w, out, form=form)
    expected = {"scaled": w + w[0] * sums, "divided": w + sums / w, "decaying": w * w + sums}[form]
    torch.testing.assert_close(out.double(), expected, rtol=1e-5, atol=2e-5, equal_nan=True)


@pytest.mark.parametrize("kind", ["add", "sub"])
@pytest.mark.parametrize("steps", [0, 2])
def test_a_sum_keeps_the_sign_of_its_zero(target, kind, steps):
    first, out = torch.tensor([-0.0, 0.0]).repeat(36), torch.full((72,), torch.nan)
    target.run(columns, torch.zeros(300, 72), first, out, steps, kind=kind)
    expected = first + 0.0 if steps and kind == "add" else first
    assert torch.equal(out.view(torch.int32), expected.view(torch.int32))


def test_a_decaying_accumulator_to_which_the_sum_is_broadcast():
    @tw.jit
    def kernel(x, acc):
        for n in tw.parallel(x.shape[1], 64):
            rows = acc[:4, n].copy()
            for m in tw.tiles(x.shape[0], 32):
                rows = rows * 0.5 + x[m, n].sum(0)
            acc[:4, n] = rows

    x, acc = torch.randint(-9, 9, (68, 72), generator=torch.Generator().manual_seed(0)).float().split(64)
    expected = acc / 4 + x[:32].sum(0) / 2 + x[32:].sum(0)
    simulated(kernel, x, acc := acc.clone())
    assert torch.equal(acc, expected)

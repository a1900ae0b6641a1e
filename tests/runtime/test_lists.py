"""Tuples and lists as arguments, through each way of calling a kernel."""

import re
from collections import namedtuple
from contextlib import contextmanager

import numpy as np
import pytest
import torch

import tilewright as tw
from tilewright import cli, harness, ops, timeline
from tilewright.backends.cuda import arguments
from tilewright.runtime import aliasing
from tilewright.runtime.call_cache import MISS

SIZES = [300, 7, 0, 1024, 1, 129]


@tw.jit
def axpy(xs: list[tw.Tensor], ys: list[tw.Tensor], factors: list[float], *, width: int = 128):
    for x, y, factor in zip(xs, ys, factors, strict=True):
        assert x.shape == y.shape
        for i in tw.parallel(x.shape[0], width):
            y[i] += factor * x[i]


def operands(sizes=SIZES, device="cpu", dtypes=(torch.float32,)):
    torch.manual_seed(len(sizes))
    xs, ys = (
        [torch.randint(-9, 9, (n,), device=device).to(dtypes[i % len(dtypes)]) for i, n in enumerate(sizes)]
        for _ in range(2)
    )
    return xs, ys, [i - 1.5 for i in range(len(sizes))]


@contextmanager
def checked(xs, ys, factors):
    expected = [y + factor * x for x, y, factor in zip(xs, ys, factors, strict=True)]
    yield xs, ys, factors
    torch.testing.assert_close(ys, expected, rtol=0, atol=0)


def launches(kernel, *args, **constants):
    built = kernel.compile(*args, **constants)
    return built.source.count("__global__"), [x.how for x in built.remarks if x.how in ("batched", "in turn")]


@pytest.mark.parametrize("dtypes", [[torch.float32], [torch.float32, torch.bfloat16]])
def test_each_item_is_a_tensor_of_its_own(target, dtypes):
    with checked(*operands(SIZES * len(dtypes), dtypes=dtypes)) as args:
        target.run(axpy, *args)
    assert launches(axpy, *args) == (len(dtypes), ["batched"])


def test_a_long_list_takes_several_launches(target, monkeypatch):
    monkeypatch.setattr(arguments, "_MAX_ARGUMENT_BYTES", 150)
    monkeypatch.setenv("TILEWRIGHT_CACHE", "0")
    with checked(*operands([*SIZES, 40])) as args:
        target.run(axpy, *args, width=64)
    assert re.search(r"i64 ends\[[23]\]", axpy.compile(*args, width=64).source)


def test_steps_that_depend_on_each_other_keep_their_order(target):
    chain = [torch.ones(300) for _ in range(6)]
    target.run(axpy, chain[:-1], chain[1:], [2.0] * 5)
    assert [x.unique().item() for x in chain] == [1, 3, 7, 15, 31, 63]
    assert launches(axpy, chain[:-1], chain[1:], [2.0] * 5) == (1, ["in turn"])


@tw.jit
def clip_together(xs, squares, limit, *, is_atomic=True):
    for t, x in enumerate(xs):
        for i in tw.parallel(x.shape[0], 64):
            if is_atomic:
                tw.atomic_add(squares[0], (x[i] * x[i]).sum())
            elif i.start == 0:
                squares[t if is_atomic is False else 0] = (x[:64] * x[:64]).sum()
    for x in xs:
        for i in tw.parallel(x.shape[0], 64):
            x[i] *= tw.minimum(limit * tw.rsqrt(squares[:8].sum()), 1)


@pytest.mark.parametrize(("is_atomic", "how"), [(True, "batched"), (False, "batched"), (None, "in turn")])
def test_steps_may_share_a_tensor(target, is_atomic, how):
    xs, squares = operands([300, 70, 64, 100, 129])[0], torch.zeros(8)
    parts = [(x if is_atomic else x[:64]).double().square().sum() for x in xs]
    expected = [(x * 3 / sum(parts[-1:] if is_atomic is None else parts).sqrt()).float() for x in xs]
    target.run(clip_together, xs, squares, 3.0, is_atomic=is_atomic)
    torch.testing.assert_close(xs, expected)
    assert launches(clip_together, xs, squares, 3.0, is_atomic=is_atomic)[1] == [how, "batched"]


@tw.jit
def look_up(tables, ids, out):
    for t, table in enumerate(tables):
        for i in tw.parallel(ids.shape[0]):
            out[t, i] = table[ids[i]]


def test_a_failed_check_quotes_its_own_step():
    tables = operands([20, 30, 20, 30, 20, 9, 20])[0]
    with pytest.raises(tw.ExecutionError, match=r"index 10 is out of bounds .*tables\[5\].* 9"):
        look_up(tables, torch.tensor([3, 10]), torch.empty(7, 2))


@tw.jit
def gemms(problems, *, tile=64):
    for a, b, out in problems:
        for m, n in tw.parallel(out.shape, tile):
            acc = tw.zeros((m, n))
            for k in tw.tiles(a.shape[1], tile):
                acc += a[m, k] @ b[k, n]
            out[m, n] = acc


@pytest.mark.parametrize("tile", [64, tw.auto])
def test_a_list_of_gemms(target, tile):
    shapes = [(8, 8, 1024), (70, 72, 136), (130, 8, 64), (64, 136, 8), (3, 64, 200)]
    problems = [
        (*(torch.randint(-3, 4, s).half() for s in [(m, k), (k, n)]), torch.full((m, n), torch.nan))
        for m, n, k in shapes
    ]
    target.run(gemms, problems, tile=tile)
    assert all(torch.equal(out, a.float() @ b.float()) for a, b, out in problems)


def test_tw_auto_chooses_for_the_largest():
    def chosen(sizes):
        return [
            x.text for x in axpy.compile(*operands(sizes, "meta"), width=tw.auto).remarks if x.how == "auto"
        ]

    assert chosen([8, 8, 1 << 26, 8]) == chosen([1 << 26] * 4) != chosen([8] * 4)


def test_named_tuples_numbers_none_and_empty_lists():
    State = namedtuple("State", "mean bias")

    @tw.jit
    def kernel(state, shape, rest, out):
        for i in tw.parallel(shape[0], 4):
            out[i] = state.mean[i] + len(rest) + (shape[1] if state.bias is None else state.bias[0])

    out = np.zeros(3)
    kernel(State(np.arange(3.0), None), torch.Size([3, 10]), [], out)
    assert out.tolist() == [10, 11, 12]
    kernel(state=State(np.arange(3.0), [0.5]), shape=[2, 10], rest=[None], out=out)
    assert out.tolist() == [1.5, 2.5, 12]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("count", [3, 20])
def test_the_call_cache_tells_lists_apart(device, count):
    kernel = tw.jit(axpy)
    xs, ys, factors = operands([64] * count, device)
    for _ in range(5):
        with checked(xs, ys, factors) as args:
            kernel(*args)
    version = ys[-1]._version
    assert kernel._cache.latest((xs, ys, factors, 128)) is not MISS and ys[-1]._version == version + 1
    xs[1], ys[1], factors[2] = torch.ones(32, device=device), torch.ones(32, device=device), 4.0
    with checked(xs, ys, factors) as args:
        assert kernel._cache.latest((*args, 128)) is not MISS
    overlapping, regrouped = ([*xs[:-1], ys[0][:]], ys, factors), (xs[:-1], [xs[-1], *ys], factors)
    for args in (overlapping, regrouped, (xs[1:], ys[1:], factors[1:]), ([[xs[0]], *xs[1:]], ys, factors)):
        assert kernel._cache.latest((*args, 128)) is MISS


@pytest.mark.gpu
def test_a_race_times_the_device_that_holds_the_lists():
    xs, ys, factors = operands([1 << 26] * 4, "cuda")
    (timing,) = harness.race({"axpy": axpy}, [(xs, ys, factors)], rounds=1).values()
    assert 3 * sum(x.nbytes for x in xs) / timing.microseconds < 10e6  # no GPU moves 10 TB/s


def test_the_overlaps_are_those_of_each_pair():
    generator = np.random.default_rng(0)
    for _ in range(200):
        pointers, lengths = generator.integers(0, 60, 8).tolist(), generator.integers(0, 14, 8).tolist()
        cells = [set(range(p, p + n)) for p, n in zip(pointers, lengths, strict=True)]
        expected = [
            (i, j) for i in range(8) for j in range(i + 1, 8) if cells[i] & cells[j] and {i, j} & {1, 4, 5}
        ]
        assert list(aliasing.aliased_pairs(pointers, [(0, n) for n in lengths], [1, 4, 5])) == expected


@ops.custom_op("lists::axpy_", mutates_args=["ys"], pure=True)
def axpy_(xs: list[torch.Tensor], ys: list[torch.Tensor], factors: list[float]) -> None:
    axpy(xs, ys, factors)


@ops.custom_op("lists::rows", pure=True)
def scaled_rows(x: torch.Tensor) -> torch.Tensor:
    out = torch.zeros_like(x)
    axpy(x.unbind(), out.unbind(), [1.0, 2.0, 3.0, 4.0])
    return out


def test_operators_and_torch_compile():
    for function in (axpy_, torch.compile(axpy_, backend="aot_eager", fullgraph=True)):
        with checked(*operands()) as args:
            function(*args)
    with checked(*operands()) as args:
        torch.compile(lambda *args: axpy(*args), backend="eager")(*args)
    for _ in range(6):  # the later ones are replayed
        x = torch.randn(4, 64)
        assert torch.equal(scaled_rows(x), x * torch.arange(1.0, 5)[:, None])


def test_tuning(tmp_path, monkeypatch):
    def reference(xs, ys, factors):
        for x, y, factor in zip(xs, ys, factors, strict=True):
            y += factor * x

    monkeypatch.setenv("TILEWRIGHT_TUNING_DIR", str(tmp_path))
    kernel = tw.autotune({"width": [128, 256]}, reference=reference, tolerance={"ys": 0})(axpy)
    with checked(*operands()) as args:
        assert len(kernel.tune(*args).with_verdict("timed")) == 2
        kernel(*args)


@pytest.mark.parametrize("where", ["cpu", "sim:sm_90a"])
def test_a_timeline(where, tmp_path):
    with checked(*operands()) as args, timeline.record(1, tmp_path) as recording:
        axpy.on(where)(*args)
    assert recording.calls[0].tracks


@pytest.mark.parametrize("given", [[], ["--arg", "xs=[f32[10], f32[8]:2]", "--arg", "factors=[1.0,2.0]"]])
def test_the_command_line(given, capsys):
    given = given or ["--arg", "factors=[1.0,2.0,3.0,4.0]"]
    with pytest.raises(SystemExit) as ended:
        cli.main(["compile", f"{__file__}:first_elements", "--emit", "ir", *given])
    assert ended.value.code == 0 and "xs_1" in capsys.readouterr().out


@tw.jit
def first_elements(xs: list[tw.Tensor], factors):
    for x, factor in zip(xs, factors, strict=True):
        x[0] *= factor


@tw.jit
def by_index(xs, out: tw.Tensor):
    for t in tw.parallel(len(xs)):
        out[t] = xs[t][0]


X = torch.zeros(8)
(CYCLE := []).append(CYCLE)


@pytest.mark.parametrize(
    ("kernel", "args", "message"),
    [
        (axpy, ([X, "x"], [X, X], [1, 1]), "'xs[1]' must be an array, a number, None, or a tuple or list"),
        (axpy, (iter([X]), [X], [1]), "not a list_iterator; pass list(xs)"),
        (axpy, ({"w": X}, [X], [1]), "pass list(xs.values())"),
        (axpy, (CYCLE, [X], [1]), "is nested more than 8 deep"),
        (axpy, ([X], [X, X], [1]), "argument 2 is longer than argument 1"),
        (axpy, ([X, X], [X.clone(), X[:7]], [1, 1]), "x.shape is (8,), y.shape is (7,)"),
        (axpy, ([X], [X.to("meta")], [1]), "'xs[0]' is on cpu, 'ys[0]' is on meta"),
        (axpy, ([X], [X.clone().requires_grad_()], [1]), "writes 'ys[0]', which requires grad"),
        (axpy, ([X], [X[:1].expand(8)], [1]), "writes 'ys[0]', which repeats elements"),
        (by_index, ([X], [X]), "'out' is declared as Tensor, but got a list"),
        (by_index, ([X, X], X), "for x, y in zip(xs, ys)"),
    ],
)
def test_what_is_not_supported_is_refused(kernel, args, message):
    with pytest.raises(tw.Error, match=re.escape(message)):
        kernel.on("sim")(*args)

import re

import pytest
import torch

import tilewright as tw
from remarks import about, like, remarks_of
from tilewright import passes
from tilewright.backends import cuda
from tilewright.ir.host import HostValues
from tilewright.runtime import jit


@tw.jit
def flat_gemm(a, b, out):
    for m, n in tw.parallel(out.shape, (128, 128)):
        acc = tw.zeros((m, n))
        for k in tw.tiles(a.shape[1], 64):
            acc += a[m, k] @ b[k, n]
        out[m, n] = acc


@tw.jit
def nested_gemm(a, b, out):
    for m in tw.parallel(out.shape[0], 128):
        for n in tw.parallel(out.shape[1], 128):
            acc = tw.zeros((m, n))
            for k in tw.tiles(a.shape[1], 64):
                acc += a[m, k] @ b[k, n]
            out[m, n] = acc


@tw.jit
def rows(x, lengths, out, firsts, *, form: str):
    """Scales each row by its first element. Each form spells that, or a part of it, in its own way."""
    M, N = x.shape
    for b in tw.parallel(M):
        scale, size = x[b, 0], N
        if form == "loaded size":
            size = lengths[b]
        elif form == "triangle":
            size = min(100 * b, N)
        elif form == "skipped" and lengths[b] < 50:
            continue
        elif form == "costly":
            for k in tw.tiles(N, 64):
                scale = tw.maximum(scale, x[b, k].max())
        elif form == "writes":
            firsts[b] = scale
        elif form == "in place":
            scale = out[b, 0]
        for _ in range(M) if form == "in a loop" else (0,):
            for n in tw.parallel(size, 32):
                if form == "bounded" and n.start >= lengths[b]:
                    continue
                out[b, n] += x[b, n] * scale
        if form == "beside":
            for n in tw.parallel(N, 64):
                tw.atomic_add(firsts[b], x[b, n].sum())
        elif form == "dependent":
            for n in tw.parallel(N, 64):
                out[b, n] *= 2


FORMS = {
    "plain": (["merged"], ""),
    "bounded": (["merged"], ""),
    "loaded size": (["strided"], "known only while the kernel runs"),
    "triangle": (["strided"], "known only while the kernel runs"),
    "skipped": (["strided"], "may skip it"),
    "costly": (["strided"], "repeat the work"),
    "beside": (["strided"] * 2, "more than one"),
    "writes": (["serial"], r"Line \d+ writes firsts"),
    "in place": (["serial"], r"Line \d+ reads out"),
    "in a loop": (["serial"], "steps run in order"),
    "dependent": (["serial"] * 2, "another one uses"),
}


def arguments(M, N):
    generator = torch.Generator().manual_seed(M)
    x, out = torch.randint(-9, 10, (2, M, N), generator=generator).float()
    lengths = torch.tensor([N, -3, 77, 0, N - 1] * M, dtype=torch.int32)[:M]
    return x, lengths, out, torch.zeros(M)


def expected(x, lengths, out, firsts, form):
    (M, N), x, out = x.shape, x.double(), out.double()
    sizes = {
        "loaded size": lengths,
        "triangle": 100 * torch.arange(M),
        "skipped": N * (lengths >= 50),
        "bounded": (lengths + 31) // 32 * 32,
    }.get(form, torch.full((M,), N))
    scale = {"costly": x.amax(1), "in place": out[:, 0], "in a loop": M * x[:, 0]}.get(form, x[:, 0])
    out = out + x * scale[:, None] * (torch.arange(N) < sizes[:, None])
    return out * (2 if form == "dependent" else 1), {"writes": x[:, 0], "beside": x.sum(1)}.get(form, firsts)


def check(run, form, M):
    x, lengths, out, firsts = given = arguments(M, 333)
    want = expected(x, lengths, out, firsts.clone(), form)
    run(*given, form=form)
    assert torch.equal(out.double(), want[0]) and torch.equal(firsts.double(), want[1].double())


@pytest.mark.parametrize("form", ["plain", "loaded size", "costly", "beside"])
def test_shared_grids_on_every_target(target, form):
    check(lambda *given, form: target.run(rows, *given, form=form), form, 3)


@pytest.mark.parametrize("where", ["sim", "sim:sm_90a", "cpu"])
@pytest.mark.parametrize("form", FORMS)
def test_results_with_few_rows_and_with_many(form, where):
    for M in (2, 5, 37):
        check(rows.on(where), form, M)


@pytest.mark.parametrize("where", ["sm_90a", "cpu", "metal"])
@pytest.mark.parametrize("form", FORMS)
def test_a_remark_says_what_happened_and_why(form, where):
    given, (hows, reason) = arguments(5, 333), FORMS[form]
    if where == "sm_90a":
        remarks = remarks_of(rows, *given, form=form)
    else:
        remarks = rows.compile(*given, form=form, target=where).remarks
    _, *inner = about(remarks, "launch")
    assert [one.how for one in inner] == hows
    assert all(re.search(reason, one.reason) and bool(one.advice) == bool(reason) for one in inner)


@pytest.mark.parametrize(
    ("form", "M", "blocks"),
    [
        ("plain", 4, 4 * 1024),
        ("loaded size", 4, 800),
        ("loaded size", 5000, 5000),
        ("costly", 4, 100),
        ("skipped", 5000, 5000),
        ("writes", 4, 4),
    ],
)
def test_how_many_blocks_run_on_100_multiprocessors(form, M, blocks):
    call = jit.resolve(
        rows.on("sim"), [torch.empty_like(x) for x in arguments(M, 1 << 15 if M < 9 else 99)], {"form": form}
    )
    versions = passes.lower(
        call.specialization.kernel, passes.architecture("sm_80")
    ).plans  # with rings, or not
    assert {HostValues([100, *call.parameters[1:]])[x.operands[0]] for x in versions} == {blocks}


@pytest.mark.parametrize("chip", ["sm_90a", "sm_80"])
def test_a_perfect_nest_gives_the_code_of_one_loop(chip):
    def instructions(kernel):
        lowered = passes.lower(jit.specialise(kernel, [like(1000, 1000)] * 3, {}), passes.architecture(chip))
        lines = cuda.emit(lowered).source.replace(kernel.__name__, "gemm").splitlines()
        return sorted(re.sub(r"\d+|//.*", "", line) for line in lines)

    assert instructions(nested_gemm) == instructions(flat_gemm)


@tw.jit
def racy(x, out, *, form: str):
    for b in tw.parallel(2):
        x[b, 0] = 1  # what stands around the inner loop is ordered with all of it
        for i in tw.parallel(3):
            for j in tw.parallel(2):
                out[b, i, j] = x[b, 0]
                if form == "writes":
                    x[b, 1] = j
                elif form == "reads, then one writes" and i == 2 and j == 1:
                    x[b, 0] = 2
                elif form == "atomics":
                    tw.atomic_add(x[b, 1], 1)
                elif form == "atomics, then one reads":
                    tw.atomic_add(x[b, 1], 1)
                    if i == 2 and j == 1:
                        out[b, i, j] = x[b, 1]
            if form == "after the innermost loop" and i == 2:
                x[b, 0] = out[b, i, :].sum()
        x[b, 0] = out[b, :, :].sum()


def run_racy(form):
    x = torch.zeros(2, 2, dtype=torch.int32)
    racy.on("sim")(x, torch.zeros(2, 3, 2, dtype=torch.int32), form=form)
    return x.tolist()


def test_the_simulator_orders_an_inner_loop_with_what_is_around_it():
    assert run_racy("clean") == [[6, 0]] * 2 and run_racy("atomics") == [[6, 6]] * 2


@pytest.mark.parametrize(
    ("form", "this", "other"),
    [
        ("writes", "i=0, j=1", "i=0"),
        ("reads, then one writes", "i=2, j=1", "i="),
        ("atomics, then one reads", "i=2, j=1", "i="),
        ("after the innermost loop", "i=2", "i=1"),
    ],
)
def test_the_simulator_finds_races_between_inner_iterations(form, this, other):
    pattern = rf"race on x.*inner iteration \({this}\) of iteration \(b=0\).*inner iteration \({other}"
    with pytest.raises(tw.ExecutionError, match=re.compile(pattern, re.DOTALL)):
        run_racy(form)


@pytest.mark.parametrize("may_skip", [False, True], ids=["merged", "strided"])
def test_clusters_run_each_inner_iteration_once(may_skip):
    @tw.jit(cluster=2)
    def gemm(a, b, out, skips: bool):
        for m in tw.parallel(out.shape[0], 64):
            if may_skip and skips:
                continue
            for n in tw.parallel(out.shape[1], 64):
                acc = tw.zeros((m, n))
                for k in tw.tiles(a.shape[1], 64):
                    acc += a[m, k] @ b[k, n]
                tw.atomic_add(out[m, n], acc)

    a, b = torch.randint(-4, 5, (130, 128)).half(), torch.randint(-4, 5, (128, 136)).half()
    out = torch.zeros(130, 136)
    gemm.on("sim:sm_90a")(a, b, out, False)
    assert torch.equal(out.double(), a.double() @ b.double())

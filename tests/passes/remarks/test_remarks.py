"""Remarks are few, stand at the author's lines, and say what the emitted code does."""

import inspect
import re

import pytest
import torch

import tilewright as tw
from random_kernels import cases
from remarks import about, how_of, hows, like, reasons, remarks_of
from tilewright.runtime import jit

X = like(4096, 4096)


def line_of(function, text):
    lines, first = inspect.getsourcelines(inspect.unwrap(function))
    return first + next(i for i, line in enumerate(lines) if text in line)


@tw.jit
def gemm(a, b, out, *, bm=128, bn=128):
    for m, n in tw.parallel(out.shape, (bm, bn)):
        acc = tw.zeros((m, n))
        for k in tw.tiles(a.shape[1], 64):
            acc += a[m, k] @ b[k, n]
        out[m, n] = acc


def test_each_part_of_a_gemm_has_one_remark_at_its_line():
    remarks = gemm.compile(X, X, X).remarks
    assert [(one.line, one.kind, how_of(one), one.tensors, one.stages) for one in remarks] == [
        (line_of(gemm, "def gemm"), "kernel", "in registers", (), None),
        (line_of(gemm, "tw.parallel"), "launch", "warp-specialised", (), None),
        (line_of(gemm, "tw.tiles"), "loop", "overlapped", (), 6),
        (line_of(gemm, "acc +="), "load", "tma", ("a", "b"), 6),
        (line_of(gemm, "acc +="), "dot", "wgmma", (), None),
        (line_of(gemm, "= acc"), "store", "tma", ("out",), None),
    ]
    assert all(str(one).startswith(f"test_remarks.py:{one.line}: ") for one in remarks)
    assert {one.file for one in remarks} == {__file__} and len({*remarks}) == len(remarks)


def test_a_miss_prints_its_reason_and_advice():
    (store,) = about(remarks_of(gemm, X, X, X[:, :4095]), "store")
    assert str(store).splitlines()[1:] == [f"    why: {store.reason}", f"    try: {store.advice}"]


INSTRUCTIONS = {
    ("load", "tma"): r"cp\.async\.bulk\.tensor\.\dd\.shared",
    ("store", "tma"): r"cp\.async\.bulk\.tensor\.\dd\.global",
    ("load", "cp.async"): r"cp\.async\.c[ag]",
    ("load", "synchronous"): r"ld\.global",
    ("store", "synchronous"): r"st\.global",
    ("dot", "wgmma"): r"wgmma\.mma_async",
    ("dot", "mma.sync"): r"mma\.sync\.aligned\.m16",
    ("loop", "overlapped"): r"wgmma\.wait_group\S* [1-9]",
}


@pytest.mark.parametrize("target", ["sm_90a", "sm_80"])
@pytest.mark.parametrize(
    "arguments",
    [(X, X, X), (like(4096, 4095), X[:4095], like(4096, 4097)[:, :4096]), (X.float(),) * 3],
    ids=["aligned", "unaligned", "float32"],
)
def test_remarks_name_the_instructions_in_the_ptx(arguments, target):
    built = gemm.compile(*arguments, target=target, bm=64, bn=64)
    said = {(one.kind, how_of(one)) for one in built.remarks} & INSTRUCTIONS.keys()
    assert said == {key for key, pattern in INSTRUCTIONS.items() if re.search(pattern, built.ptx)}


@tw.jit
def copy(x, out, *, width):
    assert x.shape[0] % width == 0
    for i in tw.parallel(x.shape[0], width):
        out[i] = x[i]


@pytest.mark.parametrize(("width", "start", "nbytes"), [(4096, 0, 16), (64, 0, 8), (4096, 1, 4)])
def test_the_vector_width_is_that_of_the_ptx(width, start, nbytes):
    x = torch.empty(4096 + start)[start:]
    built = copy.compile(x, torch.empty(4096), width=width)
    widest = max(4 * int(n or 1) for n in re.findall(r"ld\.global(?:\.nc)?(?:\.v(\d))?\.[bfu]32", built.ptx))
    assert about(built.remarks, "load")[0].vector_bytes == widest == nbytes


def test_debug_mode_accesses_single_elements(monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_DEBUG", "1")
    (load,) = about(copy.compile(X[0], X[0], width=4096).remarks, "load")
    assert (load.vector_bytes, load.reason) == (2, "")


@tw.inline
def doubled(x, i):
    return x[i] * 2


@tw.jit
def unrolled(x, y, out):
    for i in tw.parallel(x.shape[0], 1024):
        total = doubled(x, i)
        for _ in tw.unroll(range(8)):
            total += doubled(y, i)
        out[i] = total


def test_a_helper_is_told_of_once_for_each_line_that_calls_it():
    first, second = about(remarks_of(unrolled, X[0], X[0], X[0]), "load")
    for one, name in ((first, "x"), (second, "y")):
        caller = line_of(unrolled, f"doubled({name}")
        assert (one.line, one.tensors) == (line_of(doubled, "return"), (name,))
        assert one.callers == ((__file__, caller),) and f"from test_remarks.py:{caller}" in str(one)


def test_a_warm_disk_cache_changes_nothing(tmp_path, monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_CACHE_DIR", str(tmp_path))
    for target in ("sm_90a", "cpu"):
        cold, warm = (tw.jit(copy).compile(X[0], X[0], width=64, target=target).remarks for _ in range(2))
        assert cold and cold == warm


def test_on_the_cpu():
    remarks = gemm.compile(X, X, X, target="cpu:portable").remarks
    assert [(one.kind, one.how) for one in remarks] == [("launch", "threads"), ("dot", "simd")]


def test_metal_is_not_told_of_what_it_lacks():
    remarks = gemm.compile(X, X, X, target="metal").remarks
    assert hows(remarks, "dot") == ["simdgroup"] and hows(remarks, "loop") == ["sequential"]
    assert set(hows(remarks, "load").values()) == {"synchronous"} and not reasons(remarks)


@tw.jit
def symmetrised(x, out, *, side):
    for m, n in tw.parallel(x.shape, (side, side)):
        tile = x[m, n].copy()
        out[m, n] = tile + tile.T


def test_scratch_that_overflows_on_metal():
    large, small = (
        symmetrised.compile(X.float(), X.float(), side=n, target="metal").remarks for n in (128, 32)
    )
    assert (hows(large, "kernel"), hows(small, "kernel")) == (["spilled"], [])
    assert hows(small, "shared") == ["conversion"]


@pytest.mark.parametrize("seed", range(12))
def test_random_kernels_have_remarks_at_their_own_lines(seed):
    case, found = cases.generate(seed), []

    def explain(*args, **constants):
        lines = {
            op.location.line for op in jit.specialise(kernel, args, constants).body.walk() if op.location
        }
        found.extend(one.line in lines for one in remarks_of(kernel, *args, **constants))

    with case.kernel() as kernel:
        case.call_with_torch(explain, "cpu")
    assert found and all(found)

"""Chips other than Hopper: cp.async, ldmatrix and mma.sync, and what is refused there."""

import re

import pytest
import torch

import tilewright as tw
from data import Output, laid_out, random
from passes.lowering import lowered
from shim.chips import most_shared_bytes
from targets import Target
from tilewright.kernels import matmul
from tilewright.kernels.rowwise import norms, softmax

CHIPS = ("sm_80", "sm_86", "sm_89", "sm_120")
FLOAT8 = (torch.float8_e4m3fn, torch.float8_e5m2)


def on(*names):
    """Gives a test `run`, for each target in turn. A refusal fails it."""
    runs = [
        pytest.param(Target(name).run_without_skipping, id=name, marks=[pytest.mark.gpu] * ("cuda" in name))
        for name in names
    ]
    return pytest.mark.parametrize("run", runs)


def empty(*shape, dtype=torch.float16):
    return torch.empty(shape, dtype=dtype, device="meta")


def check_fits(built):
    assert re.search(rf"^\.target {built.target}\b", built.ptx, re.MULTILINE)
    assert (built.spills, built.warnings) == (0, ())
    assert built.shared_bytes <= most_shared_bytes(built.target)


def check_uses_tensor_cores(built):
    check_fits(built)
    for instruction in ("cp.async.cg.shared.global", "ldmatrix.sync", "mma.sync.aligned.m16n8k16"):
        assert instruction in built.ptx


@pytest.mark.parametrize("chip", CHIPS)
@pytest.mark.parametrize("is_fused", [False, True], ids=["plain", "fused"])
def test_the_librarys_dots_compile(chip, is_fused):
    x = empty(4096, 4096)
    if is_fused:
        built = matmul.matmul_bias_relu_residual.compile(x, x, empty(4096), x, x, target=chip)
    else:
        built = matmul.matmul.compile(x, x, x, target=chip)
    check_uses_tensor_cores(built)


@pytest.mark.parametrize("chip", CHIPS)
def test_the_librarys_row_kernels_compile(chip):
    x = empty(4096, 4096, dtype=torch.bfloat16)
    check_fits(softmax.softmax.compile(x, x, target=chip))
    check_fits(
        norms.norm.compile(x, x[0], None, x, 1e-5, centred=False, rows=1, width=4096, held=True, target=chip)
    )


@on("sim:sm_86", "shim:sm_80", "shim:sm_86", "cuda:sm_80", "cuda:sm_86")
def test_the_default_dot_runs_with_as_many_stages_as_fit(run):
    a, b, out = random(200, 456), random(456, 264), Output(200, 264)
    run(matmul.matmul, a, b, out.tensor)
    out.check(a.double() @ b.double(), sums=456)


@on("shim:sm_80", "shim:sm_89", "cuda:sm_80", "cuda:sm_89")
@pytest.mark.parametrize("dtype", [*FLOAT8, torch.int8], ids=str)
def test_a_dot_of_bytes(run, dtype):
    # Small integers are exact in each of these types.
    a, b = ((2 * random(n, 208)).round().clamp(-4, 4).to(dtype) for n in (70, 90))
    out = Output(70, 90, torch.float32)
    run(bytes_product, a, b.T, out.tensor)
    out.check(a.double() @ b.double().T, sums=0)


@tw.jit
def bytes_product(a, b, out):
    for m, n in tw.parallel(out.shape, (64, 64)):
        acc = tw.zeros((m, n), tw.float32)
        for k in tw.tiles(a.shape[1], 64):
            acc += a[m, k] @ b[k, n]
        out[m, n] = acc


@tw.jit
def pipelined(a, b, out, *, swizzle=None, padding=0, stages=3, cluster=1, registers=(None, None)):
    M, K = a.shape
    N = b.shape[1]
    with tw.launch(4, cluster=cluster):
        sa = tw.shared((stages, 64, 64), a.dtype, swizzle=swizzle, padding=padding)
        sb = tw.shared((stages, 64, 128), b.dtype, swizzle=swizzle, padding=padding)
        ring = tw.ring(stages)
        with tw.role("producer", warps=4, registers=registers[0]):
            for m, n in tw.persistent((M, N), (64, 128)):
                for k in tw.tiles(K, 64):
                    s = ring.acquire()
                    tw.copy_async(a[m, k], sa[s], done=ring.full[s])
                    tw.copy_async(b[k, n], sb[s], done=ring.full[s])
        with tw.role("consumer", warps=8, registers=registers[1]):
            for m, n in tw.persistent((M, N), (64, 128)):
                acc = tw.zeros((m, n), tw.float32)
                for _ in tw.tiles(K, 64):
                    s = ring.wait()
                    acc = tw.mma_async(sa[s], sb[s], acc)
                    tw.mma_wait()
                    ring.release(s)
                out[m, n] = acc


SHARED_LAYOUTS = [{}, {"swizzle": 0}, {"swizzle": 32}, {"swizzle": 64}, {"swizzle": 128}, {"padding": 8}]


@on("sim:sm_80", "shim:sm_80", "cuda:sm_80")
@pytest.mark.parametrize("layout", SHARED_LAYOUTS, ids=str)
@pytest.mark.parametrize("strides", ["padded", "columns"])
def test_an_explicit_dot_runs(run, layout, strides):
    a, b = laid_out(random(136, 264), strides), laid_out(random(264, 203), "padded")
    out = Output(136, 203)
    run(pipelined, a, b, out.tensor, **layout)
    out.check(a.double() @ b.double(), sums=264)


@pytest.mark.parametrize("chip", CHIPS)
@pytest.mark.parametrize("constants", [{"swizzle": 128, "registers": (40, 168)}, {"padding": 8}], ids=str)
def test_an_explicit_dot_compiles(chip, constants):
    x = empty(1024, 1024)
    check_uses_tensor_cores(pipelined.compile(x, x, x, target=chip, **constants))


@pytest.mark.parametrize("chip", CHIPS)
@pytest.mark.parametrize(
    ("constants", "feature", "line"),
    [
        ({"cluster": 2}, "a cluster", "tw.launch"),
        ({"registers": (40, 232)}, "a register budget above", '"consumer"'),
    ],
    ids=["cluster", "registers"],
)
def test_hoppers_features_are_refused(chip, constants, feature, line):
    x = empty(1024, 1024)
    message = rf"test_ampere.py:\d+: {feature}.* needs sm_90a.*{chip}\n.*{line}"
    with pytest.raises(tw.CompileError, match=message):
        pipelined.compile(x, x, x, target=chip, **constants)


def test_the_librarys_explicit_dot_is_refused():
    x = empty(1024, 1024)
    with pytest.raises(tw.CompileError, match=r"matmul.py:\d+: a cluster needs sm_90a"):
        matmul.matmul_explicit.compile(x, x, x, target="sm_80")


@pytest.mark.parametrize("dtype", FLOAT8, ids=str)
def test_an_mma_of_8_bit_floats_needs_sm_89(dtype):
    x, out = empty(1024, 1024, dtype=dtype), empty(1024, 1024)
    for chip in ("sm_80", "sm_86"):
        with pytest.raises(tw.CompileError, match=rf"{chip} do not take float8_e\w+; they need sm_89"):
            pipelined.compile(x, x.T, out, target=chip)
    assert "mma.sync.aligned.m16n8k32" in pipelined.compile(x, x.T, out, target="sm_89").ptx


def test_shared_memory_is_limited_by_the_chip():
    x = empty(1024, 1024)
    assert pipelined.compile(x, x, x, target="sm_80", stages=5).shared_bytes > 120 * tw.KB
    with pytest.raises(tw.CompileError, match=r"122,\d+ bytes of shared memory; .* sm_86 has 101,376"):
        pipelined.compile(x, x, x, target="sm_86", stages=5)


def test_padding_that_misaligns_an_operand_is_refused():
    x = empty(1024, 1024)
    with pytest.raises(tw.CompileError, match="with their padding, are a multiple of 16 bytes"):
        pipelined.compile(x, x, x, target="sm_80", padding=4)


@tw.jit
def convert(x, out):
    for m in tw.parallel(x.shape[0], 1024):
        out[m] = x[m].astype(out.dtype)


@tw.jit
def add_up(x, out):
    for m in tw.parallel(x.shape[0], 128):
        tw.atomic_add(out[m.indices() % 4], x[m])


@pytest.mark.parametrize("chip", CHIPS)
def test_what_a_chip_has_no_instruction_for_still_compiles(chip):
    narrow = empty(1024, dtype=torch.bfloat16)
    check_fits(add_up.compile(narrow, narrow, target=chip))
    for source, result in (FLOAT8, FLOAT8[::-1]):
        check_fits(convert.compile(empty(1024, dtype=source), empty(1024, dtype=result), target=chip))


def every_pattern(dtype):
    return torch.arange(256, dtype=torch.uint8).view(dtype)


def check_converts_as_simulated(run, x, dtype):
    """Bit for bit, so that the sign of a zero counts; any NaN stands for any other."""
    got, expected = (torch.full(x.shape, 3.0).to(dtype) for _ in range(2))
    run(convert, x, got)
    convert.on("sim")(x, expected)
    got, expected = got.float(), expected.float()
    wrong = (got.view(torch.int32) != expected.view(torch.int32)) & ~(got.isnan() & expected.isnan())
    assert not wrong.any(), f"{x.float()[wrong][:4]} became {got[wrong][:4]}, not {expected[wrong][:4]}"


@on("shim:sm_80", "shim:sm_89", "cuda:sm_80", "cuda:sm_89")
@pytest.mark.parametrize("dtype", FLOAT8, ids=str)
def test_narrowing_near_every_rounding_boundary(run, dtype):
    values = every_pattern(dtype).float()[:128]
    values = values[values.isfinite()]
    values = torch.cat([values, 2 * values[-1:] - values[-2:-1]])  # where the next one would be
    extremes = torch.tensor([torch.finfo(torch.float32).tiny, 1e30, torch.inf, torch.nan])
    centres = torch.cat([values, (values[:-1] + values[1:]) / 2, extremes])
    # The nearest 64 on each side, and one for each bit that could be left out of the comparison with a half.
    steps = torch.cat([torch.arange(65), 2 ** torch.arange(7, 20)]).int()
    x = (centres.view(torch.int32)[:, None] + torch.cat([steps, -steps])).flatten().view(torch.float32)
    check_converts_as_simulated(run, torch.cat([x, -x]), dtype)


@on("shim:sm_80", "shim:sm_89", "cuda:sm_80", "cuda:sm_89")
@pytest.mark.parametrize("dtype", FLOAT8, ids=str)
def test_widening_every_pattern(run, dtype):
    check_converts_as_simulated(run, every_pattern(dtype), torch.float32)


@tw.jit
def through_shared(x, out):
    with tw.launch(1):
        held, landed = tw.shared((512,), x.dtype), tw.events(1)
        for k in tw.tiles(x.shape[0], 512):
            tw.copy_async(x[k], held, done=landed[0])
            landed[0].wait()
            out[k] = held[: len(k)]


@pytest.mark.parametrize(("length", "width"), [(300, 4), (299, 1)])
def test_no_piece_of_a_copy_reaches_past_a_vector(length, width):
    x, out = torch.randn(length), torch.full((length,), torch.nan)
    (plan,) = lowered(through_shared, x, out, chip="sm_80").plans.values()
    assert list(plan.cp_async.values()) == [width]
    Target("shim:sm_80").run(through_shared, x, out)
    assert torch.equal(out, x)

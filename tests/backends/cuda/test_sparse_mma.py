"""`tw.mma_async` with positions, in each form that its operands can take."""

import pytest
import torch

import tilewright as tw
from data import Output, laid_out, random
from sparse_data import packed_by_hand
from targets import Target

E4M3 = torch.float8_e4m3fn


@tw.jit
def product(values, positions, b, out, *, bm, bn, bk, warps=4, in_registers=False, swizzle=None):
    with tw.launch(blocks=1, warps=warps):
        sa, sb = tw.shared((bm, bk // 2), values.dtype), tw.shared((bk, bn), b.dtype, swizzle=swizzle)
        landed = tw.events(1)
        tw.copy_async(values[:bm, : bk // 2], sa, done=landed[0])
        tw.copy_async(b[:bk, :bn], sb, done=landed[0])
        landed[0].wait()
        left = sa.copy() if in_registers else sa
        acc = tw.mma_async(left, sb, positions=positions[: bm // 16, : bk // 2])
        tw.mma_wait()
        out[...] = acc[: out.shape[0], :]


@pytest.fixture
def explicit(target):
    if target.name in ("cpu", "metal-shim"):
        pytest.skip("explicit kernels do not run here")
    return target


def small_integers(x):
    """Their sums are exact even where the tensor cores keep few bits."""
    return x.float().clamp(-3, 3).round().to(x.dtype)


@pytest.mark.parametrize(
    ("dtype", "a_layout", "b_layout", "options"),
    [
        (torch.float16, "rows", "columns", {"bm": 64, "bn": 48, "bk": 64}),
        (torch.bfloat16, "rows", "rows", {"bm": 256, "bn": 64, "bk": 128, "warps": 8}),
        (torch.float16, "columns", "rows", {"bm": 64, "bn": 64, "bk": 64, "warps": 8}),
        (torch.float16, "rows", "columns", {"bm": 128, "bn": 32, "bk": 128, "in_registers": True}),
        (E4M3, "rows", "columns", {"bm": 128, "bn": 32, "bk": 256}),
        (torch.int8, "rows", "columns", {"bm": 64, "bn": 32, "bk": 64, "in_registers": True}),
    ],
)
def test_each_form(explicit, dtype, a_layout, b_layout, options):
    rows, columns, depth = options["bm"], options["bn"], options["bk"]
    dense, values, positions = packed_by_hand(rows, depth, dtype)
    b = (random(depth, columns, dtype=torch.float32) * 2).to(dtype)
    if dtype is E4M3:
        dense, values, b = map(small_integers, (dense, values, b))
    values, b = (x if how == "rows" else x.T.contiguous().T for x, how in ((values, a_layout), (b, b_layout)))
    out = Output(rows, columns, torch.float32)
    explicit.run(product, values, positions, b, out.tensor, **options)
    out.check(dense.double() @ b.double(), sums=depth / 8)


def test_words_past_the_edge_are_zeros_and_harmless(explicit):
    dense, values, positions = packed_by_hand(32, 64, torch.float16)
    b, out = random(64, 32, dtype=torch.float16), Output(32, 32, torch.float32)
    explicit.run(product, values, positions, b, out.tensor, bm=64, bn=32, bk=128)
    out.check(dense.double() @ b.double(), sums=8)


def test_zero_words_keep_the_first_two_and_skip_the_rest(explicit):
    values, b = random(64, 32, dtype=torch.float16), random(64, 32, dtype=torch.float16)
    expected = values.double() @ b.view(16, 4, 32)[:, :2].flatten(0, 1).double()
    b[2::4], b[3::4], out = torch.inf, torch.nan, Output(64, 32, torch.float32)
    explicit.run(product, values, torch.zeros(4, 32, dtype=torch.uint32), b, out.tensor, bm=64, bn=32, bk=64)
    out.check(expected, sums=8)


def arguments(dtype=torch.float16):
    _, values, positions = packed_by_hand(64, 64, torch.float16)
    return [
        values.to(dtype),
        positions,
        laid_out(random(64, 32, dtype=dtype), "columns"),
        torch.empty(64, 32),
    ]


def test_the_simulator_names_an_invalid_code():
    values, positions, b, out = arguments()
    positions.view(torch.int32)[1, 9] = 0x44344444
    with pytest.raises(tw.ExecutionError, match="row 26, group 5 of this MMA are 3 and 0"):
        Target("sim").run(product, values, positions, b, out, bm=64, bn=32, bk=64)


@pytest.mark.parametrize(
    ("dtype", "options", "message"),
    [
        (torch.float32, {}, "takes elements of 8 or 16 bits, not float32"),
        (torch.float16, {"bk": 32}, "multiple of 64, and twice a's columns; they are 32 and 16"),
        (torch.float16, {"swizzle": 32}, "must have a swizzle of 64 or 128 bytes"),
    ],
)
def test_refusals(dtype, options, message):
    with pytest.raises(tw.CompileError, match=message):
        product.compile(*arguments(dtype), **{"bm": 64, "bn": 32, "bk": 64, **options}, target="sm_90a")


def test_positions_of_another_type_are_refused():
    values, positions, b, out = arguments()
    with pytest.raises(tw.CompileError, match="the positions of 64 x 32 kept values are"):
        product.compile(values, positions.view(torch.int32), b, out, bm=64, bn=32, bk=64, target="sm_90a")


@pytest.mark.parametrize(
    ("chip", "dtype", "instruction"),
    [("sm_80", torch.float16, "m16n8k32"), ("sm_89", E4M3, "m16n8k64"), ("sm_90a", E4M3, "m64n32k64")],
)
def test_the_assembler_takes_it(chip, dtype, instruction):
    built = product.compile(*arguments(dtype), bm=64, bn=32, bk=64, target=chip)
    assert any(".sp" in line and instruction in line for line in built.ptx.splitlines())

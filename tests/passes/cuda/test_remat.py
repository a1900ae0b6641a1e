"""Tiles that are held while warps reduce stay packed, and the loads before their store take turns with it."""

import pytest
import torch

import tilewright as tw
from data import Output, random
from passes.lowering import find, lowered


def shifted(x, scale, shift, out, *, rows, width):
    for m in tw.parallel(x.shape[0], rows):
        row = x[m, :width].astype(tw.float32)
        centred = row - row.mean(1, keepdims=True)
        low = centred.min(1, keepdims=True)
        out[m, :width] = (centred - low) * scale[:width] + shift[m, :width]


def expected(x, scale, shift):
    return (x.double() - x.double().amin(1, keepdim=True)) * scale.double() + shift.double()


@pytest.mark.parametrize(
    ("columns", "rows", "dtype", "of_scale"),
    [(4000, 1, torch.bfloat16, torch.float32), (2500, 2, torch.float16, torch.float16)],
)
def test_values(target, columns, rows, dtype, of_scale):
    x, shift = random(3, columns, dtype=dtype), random(3, columns, dtype=dtype, seed=1)
    scale, out = random(columns, dtype=of_scale), Output(3, columns, dtype)
    target.run(tw.jit(warps=2 * rows)(shifted), x, scale, shift, out.tensor, rows=rows, width=4096)
    out.check(expected(x, scale, shift), sums=4)


def test_a_load_of_what_the_store_overwrites_is_not_put_off(target):
    x, scale, whole = random(1, 4096), random(4096), random(1, 4096 + 2048, seed=1)
    wanted = expected(x, scale, whole[:, :4096])
    target.run(tw.jit(warps=2)(shifted), x, scale, whole[:, :4096], whole[:, 2048:], rows=1, width=4096)
    torch.testing.assert_close(whole[:, 2048:].double(), wanted, rtol=2**-8, atol=1e-5)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_thread_holds_64_narrow_elements_in_64_registers(dtype):
    x, shift, out = (torch.empty(64, 16384, dtype=dtype, device="meta") for _ in range(3))
    built = tw.jit(warps=8)(shifted).compile(x, torch.empty_like(x[0]), shift, out, rows=1, width=16384)
    assert built.registers <= 64 and not built.spills


def test_the_row_stays_packed_and_the_late_loads_join_the_store():
    x, shift, out = (torch.empty(64, 16384, dtype=torch.bfloat16, device="meta") for _ in range(3))
    result = lowered(tw.jit(warps=8)(shifted), x, torch.empty_like(x[0]), shift, out, rows=1, width=16384)
    row, *late = find(result, "load")
    assert [op.operands for op in find(result, "opaque")] == [row.results] * 2
    assert "interleaved" not in row.attrs and late[-1].attrs["interleaved"]

"""`tw.auto` in loops without dots."""

import pytest
import torch

import tilewright as tw
from remarks import compiled_remarks, like, remarks_of
from targets import Target
from tilewright import passes
from tilewright.bench.reductions import KERNELS, column_sum, online_softmax, softmax
from tilewright.passes.auto.menu import MAX_BUILDS
from tilewright.runtime import jit

PLACES = ["sim:sm_90a", "shim", "metal-shim", pytest.param("cuda", marks=pytest.mark.gpu)]


def choices(kernel, *args):
    return " | ".join(one.text for one in remarks_of(kernel, *args) if one.how == "auto")


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize(
    ("name", "shape"), [("column_sum", (20001, 40)), ("softmax", (3, 9001)), ("online_softmax", (3, 20008))]
)
def test_results(place, name, shape):
    kernel, function = KERNELS[name]
    x = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    expected = function(x.double())
    out = torch.full(expected.shape, torch.nan)
    Target(place).run(kernel, x, out)
    torch.testing.assert_close(out.double(), expected, rtol=2e-5, atol=5e-4 * (name == "column_sum"))


def test_only_a_sum_of_few_long_columns_is_split():
    def chosen(rows, columns):
        return choices(column_sum, like(rows, columns), like(columns, dtype=torch.float32))

    assert "split" in chosen(65536, 128)
    assert "split" not in chosen(64, 128) + chosen(2048, 151936)


@pytest.mark.parametrize("kernel", [softmax, online_softmax], ids=["held", "online"])
def test_only_long_rows_are_spread_over_a_cluster(kernel):
    assert "cluster=8" in choices(kernel, *[like(8, 151936)] * 2)
    assert "cluster" not in choices(kernel, *[like(65536, 1024)] * 2)


def test_the_longest_row_of_logits_stays_in_registers():
    (remark,) = (x for x in compiled_remarks(softmax, *[like(2048, 151936)] * 2) if x.kind == "kernel")
    assert remark.how == "in registers"


def test_few_builds_serve_any_number_of_rows():
    rows = [*range(1, 256, 13), *range(256, 8193, 256)]
    built = {id(jit.specialise(online_softmax, [like(m, 4096)] * 2, {})) for m in rows}
    assert 1 < len(built) <= MAX_BUILDS


@tw.jit
def sum_of_the_first(x, first, out, rows: int):
    for n in tw.parallel(x.shape[1], tw.auto):
        total = first[n].copy()
        for m in tw.tiles(x.shape[0], tw.auto):
            if m.start < rows:
                total += x[m, n].sum(0)
        out[n] = total


@pytest.mark.parametrize(("rows", "is_negative"), [(0, True), (1, False)])
def test_a_split_sum_keeps_the_sign_of_its_zero(rows, is_negative):
    x, first, out = torch.zeros(20001, 8), torch.full((8,), -0.0), torch.full((8,), torch.nan)
    assert "split" in choices(sum_of_the_first, x, first, out, rows)
    Target("sim:sm_90a").run(sum_of_the_first, x, first, out, rows)
    assert not out.any() and (out.signbit() == is_negative).all()


def test_both_passes_down_columns_get_one_step():
    x = like(32768, 4096).T
    _, first, second = choices(online_softmax, x, x).split(" | ")
    assert first == second


@pytest.mark.parametrize("kernel", [softmax, online_softmax], ids=["held", "online"])
def test_a_transposed_result_fits_in_shared_memory(kernel):
    x, out = like(4096, 32768, dtype=torch.float32), like(32768, 4096, dtype=torch.float32).T
    assert choices(kernel, x, out)


def test_the_warps_share_out_the_last_step_of_a_wide_column_sum():
    @tw.jit(warps=16, stages=1)
    def wide(x, out):
        for n in tw.parallel(x.shape[1], 512):
            total = tw.zeros(n)
            for m in tw.tiles(x.shape[0], 32):
                total += x[m, n].sum(0)
            out[n] = total

    assert wide.compile(like(4096, 4096), like(4096, dtype=torch.float32)).registers <= 64


def test_two_passes_over_a_short_row_read_it_once():
    def loads(columns):
        remarks = remarks_of(online_softmax, *[like(16384, columns)] * 2)
        return sum(one.kind == "load" for one in remarks)

    assert (loads(512), loads(1 << 20)) == (1, 2)


@tw.jit
def doubled_then_summed(x, out):
    for m in tw.parallel(x.shape[0], tw.auto):
        for n in tw.tiles(x.shape[1], tw.auto):
            x[m, n] *= 2
        total = tw.full(m, 1.0)
        for n in reversed(tw.tiles(x.shape[1], tw.auto)):
            total += x[m, n].sum(1) + 1000 * (n.start == 0)
        out[m] = total


def test_one_tiling_serves_rows_that_it_covers_and_rows_that_it_does_not():
    x, out = like(5, 64, dtype=torch.float32), like(5, dtype=torch.float32)
    probe = doubled_then_summed._specializations.as_written(
        call := doubled_then_summed._read((x, out), {}), [132, *call.slots]
    )
    tiling = next(
        x for x in probe.on(passes.architecture("sm_90a")).loops[0].table.tilings if x.sizes[-1] == 64
    )
    kernel = jit.forcing(doubled_then_summed, (tiling,)).on("sim:sm_90a")
    for columns in (48, 64, 80, 0, 16):
        x = torch.randint(-9, 9, (5, columns), generator=torch.Generator().manual_seed(0)).float()
        out, expected = torch.full((5,), torch.nan), 1 + 2 * x.sum(1) + 1000 * (columns > 0)
        kernel(x, out)
        assert torch.equal(out, expected)


def test_a_result_for_each_row_does_not_make_the_tiles_square():
    @tw.jit
    def row_maxima(x, out):
        for m in tw.parallel(x.shape[0], tw.auto):
            out[m] = x[m, :].max(1)

    assert "tiles of 1," in choices(row_maxima, like(64, 32000), like(64))


@pytest.mark.parametrize("place", ["sim:sm_90a", "shim", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_split_with_one_column_in_a_tile_keeps_to_its_workspaces(place):
    @tw.jit
    def channel_moments(x, out):
        for c in tw.parallel(x.shape[1], tw.auto):
            total, squares = tw.zeros(c), tw.zeros(c)
            for b in tw.tiles(x.shape[0], tw.auto):
                for i in tw.tiles(x.shape[2], tw.auto):
                    total += x[b, c, i].sum((0, 2))
                    squares += (x[b, c, i] * x[b, c, i]).sum((0, 2))
            out[0, c], out[1, c] = total, squares

    x = torch.randint(-9, 9, (70, 2, 700), generator=torch.Generator().manual_seed(0)).bfloat16()
    out, chosen = torch.full((2, 2), torch.nan), choices(channel_moments, x, like(2, 2, dtype=torch.float32))
    assert chosen.startswith("tw.auto chose tiles of 1,") and "split" in chosen
    Target(place).run(channel_moments, x, out)
    assert torch.equal(out, torch.stack([x, x * x]).float().sum((1, 3)))


@tw.jit
def running_sums(x, out):
    for m in tw.parallel(x.shape[0], tw.auto):
        out[m, :] = x[m, :].cumsum(1)


@tw.jit
def reversed_gaps(x, out):
    for m in tw.parallel(x.shape[0], tw.auto):
        out[m, :] = (x[m, :] - x[m, :].max(1, keepdims=True)).flip(1)


@pytest.mark.parametrize(
    ("kernel", "columns", "function"),
    [
        (running_sums, 100001, lambda x: x.cumsum(1)),
        (reversed_gaps, 16000, lambda x: (x - x.amax(1, keepdim=True)).flip(1)),
    ],
    ids=["registers", "shared memory"],
)
def test_long_rows_get_tiles_that_fit(kernel, columns, function):
    x = torch.randint(-9, 9, (2, columns), generator=torch.Generator().manual_seed(0)).float()
    out = torch.full_like(x, torch.nan)
    Target("sim:sm_90a").run(kernel, x, out)
    assert torch.equal(out, function(x))


def test_a_sum_down_a_cluster_s_rows_fits_in_shared_memory():
    @tw.jit
    def normalise(x, out, totals):
        for m in tw.parallel(x.shape[0], tw.auto):
            rows = x[m, :] / x[m, :].sum(1, keepdims=True)
            out[m, :] = rows
            tw.atomic_add(totals[:], rows.sum(0))

    for shape in [(48, 14944), (928, 31744)]:
        x, totals = like(*shape, dtype=torch.float32), like(shape[1], dtype=torch.float32)
        assert "tiles of" in choices(normalise, x, x, totals)


def test_a_transposition_gets_a_small_square():
    @tw.jit
    def transposed(x, out):
        for m, n in tw.parallel(out.shape, tw.auto):
            out[m, n] = x[n, m].T

    assert "tiles of 64 x 64" in choices(transposed, like(4096, 8192), like(8192, 4096))

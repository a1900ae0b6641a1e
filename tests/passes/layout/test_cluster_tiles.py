"""`cluster=` on a loop without dots: a cluster's blocks hold each tile between them."""

import re

import pytest
import torch

import tilewright as tw
from data import Output, laid_out, random


def spread(kernel, cluster, warps=2):
    return tw.jit(cluster=cluster, warps=warps)(kernel)


@tw.jit
def standardise(x, out, *, rows, width):
    for m in tw.parallel(x.shape[0], rows):
        row = x[m, :width].astype(tw.float32)
        low, high = row.min(1, keepdims=True), row.max(1, keepdims=True)
        scaled = (row - low) / (high - low)
        out[m, :width] = scaled - scaled.mean(1, keepdims=True)


@pytest.mark.parametrize(
    ("cluster", "warps", "rows", "columns", "layout"),
    [(2, 1, 1, 1000, "rows"), (8, 2, 1, 777, "shifted"), (3, 2, 2, 1024, "rows"), (4, 2, 16, 200, "columns")],
)
def test_reductions(target, cluster, warps, rows, columns, layout):
    x, out = laid_out(random(5, columns, dtype=torch.float32), layout), Output(5, columns, torch.float32)
    target.run(spread(standardise, cluster, warps), x, out.tensor, rows=rows, width=1024)
    low, high = x.double().aminmax(dim=1, keepdim=True)
    out.check((x.double() - x.double().mean(1, keepdim=True)) / (high - low))


@tw.jit
def running_extremes(x, sums, tops):
    for m in tw.parallel(x.shape[0]):
        total, top = 0, -128
        for n in tw.tiles(x.shape[1], 512):
            total += x[m, n].sum()
            if n.start != 512:
                top = max(top, x[m, n].max())
        sums[m], tops[m] = total, top


def test_wide_and_narrow_integers_in_loops_and_branches(target):
    x = (20 * random(3, 2500, dtype=torch.float32)).to(torch.int8)
    sums, tops = torch.full((3,), -999), torch.full((3,), -999)
    target.run(spread(running_extremes, 2), x, sums, tops)
    assert sums.tolist() == x.sum(1).tolist()
    assert tops.tolist() == torch.cat([x[:, :512], x[:, 1024:]], 1).amax(1).tolist()


@tw.jit
def rearrange(x, out, count):
    for m in tw.parallel(x.shape[0]):
        out[m, :] = tw.cumsum(tw.sort(x[m, :]), 0)
        out[m, :] = out[m, ::-1] + out[m, :].min()
        tw.atomic_add(count[0:1], 1)


def test_blocks_see_each_others_registers_and_stores(target):
    x = (50 * random(3, 256, dtype=torch.float32)).int()
    out, count = torch.full_like(x, -1), torch.zeros(1, dtype=torch.int32)
    target.run(spread(rearrange, 2), x, out, count)
    sums = x.sort(1).values.cumsum(1)
    assert out.tolist() == (sums.flip(1) + sums.amin(1, keepdim=True)).tolist() and count.item() == 3


@tw.jit
def show(x):
    for m in tw.parallel(x.shape[0], 256):
        print("sum", x[m].sum())


def test_a_cluster_prints_once(target, capfd):
    if target.name == "metal-shim":
        pytest.skip("Metal does not print")
    target.run(spread(show, 2), torch.arange(256))
    assert capfd.readouterr().out.count("sum 32640") == 1


def test_a_cluster_holds_what_a_block_cannot():
    x = torch.empty(4, 131072, device="meta")
    with pytest.raises(tw.CompileError, match="a cluster of 2 on sm_90a has 464,000 free"):
        spread(standardise, 2).compile(x, x, rows=1, width=131072)
    with pytest.raises(tw.CompileError, match="a block on sm_80 has 232,000 free"):
        spread(standardise, 8).compile(x, x, rows=1, width=131072, target="sm_80")
    built = spread(standardise, 8, None).compile(x, torch.empty_like(x), rows=1, width=131072)
    assert built.spills == 0 and "st.async" in built.ptx and "sync_cluster" not in built.source
    # The least and the greatest travel together.
    assert re.findall(r"(send_word|mbarrier_wait)\(shared", built.source)[:3] == ["send_word"] * 2 + [
        "mbarrier_wait"
    ]

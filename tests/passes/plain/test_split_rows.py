import pytest
import torch

import tilewright as tw
from remarks import like
from tilewright.passes.plain import split_rows


@tw.jit
def softmax(x, out):
    for m in tw.parallel(x.shape[0], 4):
        rows = x[m, :].astype(tw.float32)
        weights = tw.exp(rows - rows.max(1, keepdims=True))
        out[m, :] = weights / weights.sum(1, keepdims=True)


def test_a_softmax_over_four_long_rows(target):
    x, out = torch.randn(6, 16384, generator=torch.Generator().manual_seed(0)), torch.full((6, 16384), 9.0)
    target.run(softmax, x, out)
    torch.testing.assert_close(out.double(), x.double().softmax(1), rtol=1e-5, atol=0)


def test_a_remark_says_so():
    remarks = softmax.compile(like(64, 16384), like(64, 16384), target="sm_90a").remarks
    assert any("each block takes 1 of its 4 rows" in remark.text for remark in remarks)


@tw.jit
def rowwise(x, order, out, *, form: str):
    for m in tw.parallel(x.shape[0], 6):
        tile = x[m, :].copy()
        if form == "indices":
            out[m, :] = tile + m.indices()[:, None] * 100 + m.start
        elif form == "gathered":
            out[order[m], :] = tile + x[order[m], :]
        elif form == "carried":
            for _ in range(order[0] + 2):
                tile = tw.cumsum(tile, 1) % 7 - tile.min(1, keepdims=True)
            out[m, :] = tile
        elif form == "halves":
            out[m, :32], out[m, 32:] = tile[:, 32:], out[m, :32] + tile.T[:32].T
        elif form == "columns summed":
            out[m, :] = tile - tile.sum(0, keepdims=True) - tile.sum(1, keepdims=True)
        elif form == "counted":
            out[m, :] = tile - tile.sum(1, keepdims=True)
            tw.atomic_add(order[0], 1)
        elif form == "overlapping":
            for i in range(2):
                out[3 * m.start + i : 3 * m.start + i + len(m), :] = tile + tile.sum(1, keepdims=True) + i


@pytest.mark.parametrize(
    ("form", "is_split"),
    [(form, True) for form in ("indices", "gathered", "carried", "halves")]
    + [(form, False) for form in ("columns summed", "counted", "overlapping")],
)
def test_only_independent_rows_are_split(form, is_split, monkeypatch):
    monkeypatch.setattr(split_rows, "_MAX_BYTES", 1024)
    monkeypatch.setattr(split_rows, "_COMFORTABLE_BYTES", 1024)
    cuts, grid = [], split_rows._Cutter.grid
    monkeypatch.setattr(split_rows._Cutter, "grid", lambda self, op: cuts.append(op) or grid(self, op))
    generator = torch.Generator().manual_seed(1)
    x, order = torch.randint(-9, 9, (13, 64), generator=generator), torch.randperm(13, generator=generator)
    found = []
    for place in ("sim", "sim:sm_90a"):
        found.append((order.clone(), torch.full((48, 64), -77)))
        rowwise.on(place)(x, *found[-1], form=form)
    assert bool(cuts) == is_split
    assert all(map(torch.equal, *found))

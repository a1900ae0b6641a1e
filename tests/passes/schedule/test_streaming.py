"""Loops without dots: their loads run ahead where the blocks are few."""

import pytest
import torch

import tilewright as tw
from passes.lowering import lowered
from remarks import about, hows, like, remarks_of
from targets import Target
from tilewright.passes.schedule import streaming

FORMS = ["for", "while", "break", "reversed", "transposed", "gathered", "three axes", "two passes"]


@tw.jit
def weighted_columns(x, w, rows, out, *, form: str = "for"):
    M = x.shape[0]
    for n in tw.parallel(x.shape[1], 32):
        acc = tw.zeros(n)
        if form == "while":
            first = 0
            while first < M:
                acc += (x[first : first + 64, n] * w[first : first + 64][:, None]).sum(0)
                first += 64
        elif form == "three axes":
            for m in tw.tiles(M // 8, 8):
                acc += (x.reshape(-1, 8, x.shape[1])[m, :, n] * w.reshape(-1, 8)[m, :][:, :, None]).sum(
                    (0, 1)
                )
        else:
            steps = tw.tiles(M, 64)
            for m in reversed(steps) if form == "reversed" else steps:
                if form == "break" and rows[m.start] < 0:
                    break
                if form == "transposed":
                    acc += (x[m, n].T * w[m]).sum(1)
                else:
                    acc += (x[rows[m] if form == "gathered" else m, n] * w[m][:, None]).sum(0)
        if form == "two passes":
            for m in tw.tiles(M, 64):
                acc += (x[m, n] - x[m, n]).sum(0)
        out[n] = acc


def check(target, form, rows, columns=72):
    generator = torch.Generator().manual_seed(rows)
    x, w = (torch.randn(shape, generator=generator) for shape in ((rows, columns), (rows,)))
    order, out = torch.randperm(rows, generator=generator), torch.full((columns,), torch.nan)
    target.run(weighted_columns, x, w, order, out, form=form)
    expected = w.double() @ (x[order] if form == "gathered" else x).double()
    torch.testing.assert_close(out.double(), expected, rtol=0, atol=1e-4)
    return x, w, order, out


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("chip", ["sm_90a", "sm_80"])
def test_each_spelling_is_pipelined_and_free_of_races(form, chip):
    for rows in (8, 264, 840):  # too few steps for a ring, fewer than its stages, and more
        arguments = check(Target(f"sim:{chip}"), form, rows)
    remarks = remarks_of(weighted_columns, *arguments, form=form, target=chip)
    assert {one.how for one in about(remarks, "loop")} == {"pipelined"}
    assert hows(remarks, "load")["x"] == "cp.async"


@pytest.mark.parametrize("form", ["transposed", "gathered"])
def test_on_every_target(target, form):
    check(target, form, 840)


def test_the_host_takes_the_rings_only_for_few_tiles_and_enough_steps():
    result = lowered(weighted_columns, like(4096, 4096), like(4096), like(4096), like(4096))
    (branch,) = (op for op in result.kernel.body.ops if op.name == "if")
    copies = [sum(op.name == "copy_in" for op in block.walk()) for block in branch.blocks]
    assert copies[0] > 0 and copies[1] == 0
    (schedule,) = result.schedules
    in_flight = (schedule.stages - 2) * sum(group.nbytes for group in schedule.depths)
    assert streaming.IN_FLIGHT <= in_flight < 2 * streaming.IN_FLIGHT


@pytest.mark.parametrize("stages", [1, 3])
def test_stages_leave_one_version(stages):
    result = lowered(tw.jit(stages=stages)(weighted_columns), like(64, 64), like(64), like(64), like(64))
    assert len(result.plans) == 1 and result.schedules[0].stages == (stages if stages > 1 else 0)


def test_what_the_loop_writes_is_not_read_early():
    @tw.jit
    def running_rows(x):
        for n in tw.parallel(x.shape[1], 128):
            for i in range(1, x.shape[0]):
                x[i, n] += x[i - 1, n]

    x = torch.randint(-9, 9, (20, 136), generator=torch.Generator().manual_seed(0)).float()
    expected = x.cumsum(0)
    running_rows.on("sim:sm_90a")(x)
    assert torch.equal(x, expected)
    (loop,) = about(remarks_of(running_rows, x), "loop")
    assert loop.how == "sequential" and "also writes" in loop.reason

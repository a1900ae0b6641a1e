"""`tw.start_early`: what a kernel does before it waits for the one ahead of it."""

import re

import pytest
import torch

import tilewright as tw
from passes.lowering import find, lowered
from tilewright import ir
from tilewright.kernels.matmul import matmul


@tw.jit
def scaled(x, weight, out, *, settled=True):
    tw.start_early(weight if settled else None)
    for m in tw.parallel(x.shape[0], 1024):
        held = weight[m].copy()
        out[m] = x[m] * held + 1


def steps(scope):
    """The names of the operations that order launches or touch tensors, and of the loops around them."""
    ops = find(scope, "for", "pdl_wait", "pdl_launch", "load", "store", "copy_in", "copy_out")
    return [" ".join([op.name, *(x.name for x in ir.tensors_touched([op]) if not op.blocks)]) for op in ops]


@pytest.mark.parametrize("settled", [True, False])
def test_only_settled_tensors_are_read_before_the_wait(settled):
    found = steps(lowered(scaled, *torch.zeros(3, 4096).clone().unbind(), settled=settled))
    first = ["load weight", "pdl_wait"] if settled else ["pdl_wait", "load weight"]
    assert found == ["pdl_launch", *first, "load x", "store out"]


def test_a_loop_waits_before_its_first_iteration():
    @tw.jit
    def summed(weight, out):
        tw.start_early(weight)
        for m in tw.parallel(out.shape[0], 128):
            for k in range(weight.shape[0]):
                out[m] = weight[k, m]

    assert steps(lowered(summed, torch.zeros(5, 256), torch.zeros(256)))[:3] == [
        "pdl_launch",
        "pdl_wait",
        "for",
    ]


def test_a_producer_finds_its_tile_before_it_waits_and_fetches_after():
    result = lowered(matmul, *(torch.zeros(512, 512, dtype=torch.bfloat16) for _ in range(3)))
    producer, consumer = map(steps, find(result, "role"))
    assert producer == ["for", "pdl_wait", "for", "copy_in a", "copy_in b"]
    assert consumer[:2] == ["pdl_wait", "pdl_launch"] and len(find(result, "pdl_wait", "pdl_launch")) == 3


def test_results_are_the_same_everywhere(target):
    x, weight, out = torch.randn(1500), torch.randn(1500), torch.full((1500,), torch.nan)
    target.run(scaled, x, weight, out)
    torch.testing.assert_close(out, x * weight + 1)


@pytest.mark.parametrize(("chip", "instructions"), [("sm_90a", ["launch_dependents", "wait"]), ("sm_80", [])])
def test_only_hopper_starts_early(chip, instructions):
    ptx = scaled.compile(*torch.zeros(3, 4096).unbind(), target=chip).ptx
    assert re.findall(r"griddepcontrol\.(\w+)", ptx) == instructions


def test_a_write_waits_even_if_its_tensor_is_settled():
    @tw.jit
    def doubled(x):
        tw.start_early(x)
        for m in tw.parallel(x.shape[0], 1024):
            held = x[m].copy()
            x[m] = 2 * held

    assert steps(lowered(doubled, torch.zeros(4096))) == ["pdl_launch", "load x", "pdl_wait", "store x"]


@tw.jit(warps=8)
def reserving(x, out, *, options):
    tw.start_early(**dict(options))
    for m in tw.parallel(x.shape[0], 1024):
        out[m] = x[m] + 1


def test_reserves_are_taken(target):
    x, out = torch.randn(1500), torch.full((1500,), torch.nan)
    options = ("registers", 136), ("shared_bytes", 120_000)
    target.run(reserving, x, out, options=options)
    assert torch.equal(out, x + 1)
    built = reserving.compile(x, out, options=options, target="sm_90a")
    assert (built.registers, built.shared_bytes) == (136, 120_000)


@pytest.mark.parametrize(
    ("warps", "option", "message"),
    [
        (8, ("registers", 100), "multiple of 8 from 24"),
        (16, ("registers", 136), "a thread of this block has 128"),
        (6, ("registers", 136), "multiple of 4 warps"),
        (8, ("shared_bytes", 1 << 20), "a block on sm_90a has 232,448"),
    ],
)
def test_impossible_reserves_are_refused(warps, option, message):
    with pytest.raises(tw.CompileError, match=message):
        tw.jit(warps=warps)(reserving).compile(
            torch.zeros(8), torch.zeros(8), options=(option,), target="sm_90a"
        )


def test_misuse_is_named():
    @tw.jit
    def inside(x):
        for m in tw.parallel(8, 8):
            tw.start_early()
            x[m] = 0

    @tw.jit
    def of_workspace(x):
        tw.start_early(tw.workspace(8))

    with pytest.raises(tw.CompileError, match="outside every loop"):
        inside.on("sim")(torch.zeros(8))
    with pytest.raises(tw.CompileError, match="tensor arguments"):
        of_workspace.on("sim")(torch.zeros(8))


@pytest.mark.gpu
def test_a_long_chain_keeps_its_order():
    """Each kernel reads what the last wrote, and overwrites what the last read."""
    a, b, ones = (torch.full((1 << 17,), value, device="cuda") for value in (0.0, 0.0, 1.0))
    scaled(a, ones, b)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        for _ in range(100):
            scaled(a, ones, b)
            scaled(b.flip(0) if _ % 10 == 0 else b, ones, a)
    for _ in range(5):
        graph.replay()
    assert (a == 1000).all()

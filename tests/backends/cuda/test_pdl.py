"""`tw.start_early`: what a kernel does before it waits for the one ahead of it."""

import pytest
import torch

import tilewright as tw
from tilewright.kernels.matmul import matmul


@tw.jit
def scaled(x, weight, out, *, settled=True):
    tw.start_early(weight if settled else None)
    for m in tw.parallel(x.shape[0], 1024):
        held = weight[m].copy()
        out[m] = x[m] * held + 1


def body_of(kernel, *args, **constants):
    return kernel.compile(*args, **constants, target="sm_90a").source.partition("__global__")[2]


@pytest.mark.parametrize("settled", [True, False])
def test_only_settled_tensors_are_read_before_the_wait(settled):
    body = body_of(scaled, *torch.zeros(3, 4096).clone().unbind(), settled=settled)
    before, after = body.split("wait_for_previous_kernel();")
    assert "let_next_kernel_start" in before and "x_at" not in before and "out_at" not in before
    assert ("weight_at" in before, "weight_at" in after) == (settled, not settled)


def test_a_loop_waits_before_its_first_turn():
    @tw.jit
    def summed(weight, out):
        tw.start_early(weight)
        for m in tw.parallel(out.shape[0], 128):
            for k in range(weight.shape[0]):
                out[m] = weight[k, m]

    before, _ = body_of(summed, torch.zeros(5, 256), torch.zeros(256)).split("wait_for_previous_kernel();")
    assert "for (" not in before


def test_a_producer_finds_its_tile_before_it_waits_and_fetches_after():
    body = body_of(matmul, *(torch.zeros(512, 512, dtype=torch.bfloat16) for _ in range(3)))
    start, *roles = body.split("// Role ")
    assert len(roles) == 2 and "let_next_kernel_start" not in start
    for role in roles:
        before, after = role.split("wait_for_previous_kernel();")
        is_producer = "bulk_load" in after
        assert "bulk_" not in before and "let_next_kernel_start" not in before
        assert ("for (" in before, "let_next_kernel_start" in after) == (is_producer, not is_producer)


def test_results_are_the_same_everywhere(target):
    x, weight, out = torch.randn(1500), torch.randn(1500), torch.full((1500,), torch.nan)
    target.run(scaled, x, weight, out)
    torch.testing.assert_close(out, x * weight + 1)


def test_older_chips_start_as_usual():
    assert "griddepcontrol" not in scaled.compile(*torch.zeros(3, 4096).unbind(), target="sm_80").ptx


def test_a_write_waits_even_if_its_tensor_is_settled():
    @tw.jit
    def doubled(x):
        tw.start_early(x)
        for m in tw.parallel(x.shape[0], 1024):
            held = x[m].copy()
            x[m] = 2 * held

    before, after = body_of(doubled, torch.zeros(4096)).split("wait_for_previous_kernel();")
    assert "load_vector" in before and "store_vector" not in before and "store_vector" in after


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

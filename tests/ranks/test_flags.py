"""`tw.notify` and `tw.wait` within one process: what each target makes of them."""

import re
import threading
import time

import pytest
import torch

import tilewright as tw
from targets import Target
from tilewright.kernels import collectives

NATIVE = [
    "cpu",
    "shim",
    "shim:sm_80",
    *(pytest.param(n, marks=pytest.mark.gpu) for n in ("cuda", "cuda:sm_80")),
]


@tw.jit
def relay(x, box, out, flags, awaited):
    for m in tw.parallel(x.shape[0], 512):
        box[m] = x[m]
        tw.notify(flags[0, m.start // 512], 7)
    for m in tw.parallel(x.shape[0], 512):
        tw.wait(flags[0, m.start // 512], awaited, timeout=0.05)
        out[m] = box[m]
        tw.notify(flags[1, m.start // 512], 1)


@pytest.mark.parametrize("name", NATIVE)
def test_a_wait_returns_or_times_out(name):
    x, box, out = torch.randn(700), torch.full((700,), torch.nan), torch.full((700,), torch.nan)
    Target(name).run(relay, x, box, out, flags := torch.zeros(2, 2, dtype=torch.int64), 5)
    assert torch.equal(out, x) and flags.tolist() == [[7, 7], [1, 1]]
    with pytest.raises(
        tw.ExecutionError, match=r"timed out after 0.05 s waiting for flags\[0, \d\] to reach 8"
    ):
        Target(name).run(relay, x, box, out, flags.zero_(), 8)
    assert flags.tolist() == [[7, 7], [0, 0]]  # it never says that garbage is ready


@tw.jit
def signal(flags, value):
    tw.notify(flags[1], value)


@pytest.mark.parametrize("name", ["sim", *NATIVE])
def test_a_kernel_that_only_notifies(name):
    Target(name).run(signal, flags := torch.zeros(3, dtype=torch.int64), 1 << 40)
    assert flags.tolist() == [0, 1 << 40, 0]


def test_loads_stay_on_their_side_of_a_flag():
    @tw.jit
    def twice(box, out, flags):
        for m in tw.parallel(box.shape[0], 64):
            before = box[m].copy()
            tw.notify(flags[0], 1)
            tw.wait(flags[1], 1, timeout=30)
            out[m] = box[m] - before

    box, out, flags = torch.ones(64), torch.zeros(64), torch.zeros(2, dtype=torch.int64)

    def peer():
        deadline = time.monotonic() + 30
        while not flags[0] and time.monotonic() < deadline:
            time.sleep(0.001)
        box.fill_(5)
        flags[1] = 1

    (thread := threading.Thread(target=peer)).start()
    twice.on("cpu")(box, out, flags)
    thread.join()
    assert out.tolist() == [4] * 64


@tw.jit
def product(a, b, out, flags, *, waits: bool):
    for m in tw.parallel(a.shape[0], 128):
        acc = tw.zeros((m, 128), tw.float32)
        for k in tw.tiles(a.shape[1], 64):
            if waits:
                tw.wait(flags[k.start // 64], 1)
            acc += a[m, k] @ b[k, :128]
        out[m, :128] = acc


@pytest.mark.parametrize("chip", ["sm_90a", "sm_80"])
def test_the_scheduler_fetches_nothing_ahead_of_a_wait(chip):
    a, out, flags = torch.empty(256, 256).half(), torch.empty(256, 128), torch.zeros(4, dtype=torch.int64)
    free, waiting = (product.compile(a, a, out, flags, waits=w, target=chip) for w in (False, True))
    assert "copy_in" in free.scheduled_ir and "copy_in" not in waiting.scheduled_ir
    assert "fence.acq_rel.sys" in waiting.ptx and "ld.global.nc" not in waiting.ptx
    assert "fence_system" not in free.source


def test_loops_with_flags_share_no_launch_and_a_role_moves_as_one():
    @tw.jit
    def independent(x, y, mine, theirs):
        for m in tw.parallel(x.shape[0], 1024):
            x[m] = 1
            tw.notify(theirs[m.start], 1)
        for m in tw.parallel(y.shape[0], 1024):
            tw.wait(mine[m.start], 1)
            y[m] += 1

    source = independent.compile(*torch.zeros(2, 4096), *torch.zeros(2, 4096, dtype=torch.int64)).source
    _, first, second = source.split("__global__")
    assert re.search(r"(?s)store_vector.*sync_block.*raise_flag", first)
    assert re.search(r"(?s)await_flag.*sync_block.*load_vector", second)


def test_all_reduce_as_emitted_for_cuda():
    """The shim runs one rank at a time, so the peer's half is put in place beforehand."""
    mine, theirs = torch.randn(2, 300).bfloat16()
    staged, flags = torch.stack([torch.full_like(mine, torch.nan), theirs]), torch.tensor([[0, 2], [0, 0]])
    expected = (mine.double() + theirs.double()).bfloat16()
    Target("shim").run(collectives.all_reduce, mine, staged, flags, 0, tile=128)
    for owned in (slice(0, 128), slice(256, 300)):
        assert torch.equal(mine[owned], expected[owned]) and torch.equal(staged[1, owned], expected[owned])
    assert torch.equal(staged[1, 128:256], theirs[128:256]) and flags.tolist() == [[2, 2], [2, 0]]


@tw.jit
def through_shared(x, box, out, flags):
    with tw.launch(blocks=1):
        stage, landed = tw.shared((64, 64), x.dtype), tw.events()
        with tw.role("main", warps=4):
            stage[:, :] = x[:64, :64]
            tw.copy_async(stage[:, :], box[:64, :64])
            tw.copy_wait()
            tw.notify(flags[0], 1)
            tw.wait(flags[0], 1)
            tw.copy_async(box[:64, :64], stage[:, :], done=landed[0])
            landed[0].wait()
            out[:64, :64] = stage[:, :]


@pytest.mark.parametrize("debug", ["0", "1"])
@pytest.mark.parametrize("name", ["sim", *NATIVE[1:]])
def test_flags_order_asynchronous_copies(name, debug, monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_DEBUG", debug)
    x, box, out = (
        torch.randn(64, 64).half(),
        torch.zeros(64, 64).half(),
        torch.full((64, 64), torch.nan).half(),
    )
    Target(name).run(through_shared, x, box, out, flags := torch.zeros(1, dtype=torch.int64))
    assert torch.equal(out, x)
    if name == "shim":
        body = through_shared.compile(x, box, out, flags).source.split("__global__")[1]
        assert re.search(
            r"(?s)tma_store_wait<0>.*fence_proxy_async\(.*raise_flag.*await_flag.*fence_proxy_async\(.*tma_load",
            body,
        )


def test_refusals():
    @tw.jit
    def wait(flags, *, whole=False, timeout=1.0):
        tw.wait(flags[:] if whole else flags[0], 1, timeout=timeout)

    flags = torch.ones(2, dtype=torch.int64)
    for call, message in [
        (lambda: wait(flags, whole=True), "tw.wait takes one element of a tensor"),
        (lambda: wait(flags.int()), "a flag is an int64, not int32"),
        (lambda: wait(flags, timeout=float("inf")), "a time-out is a positive, finite"),
        (lambda: wait.compile(flags, target="metal"), "the metal target has no tw.wait"),
        (lambda: signal.compile(flags, 1, target="metal"), "the metal target has no tw.notify"),
        (lambda: signal.on("sim")(flags, 0), r"lowers flags\[1\] from 1 to 0"),
    ]:
        with pytest.raises(tw.Error, match=message):
            call()

"""TMA must not overwrite shared memory while threads' loads of it may still be in flight."""

import pytest
import torch

import shim
import tilewright as tw
from data import random
from passes.lowering import find, lowered
from targets import Target
from tilewright.kernels.matmul import matmul, matmul_bias_relu_residual
from tilewright.passes.cuda import proxy_fences


def through_a_ring(x, out):
    with tw.launch(1):
        stages, ring = tw.shared((2, 16, 64), x.dtype), tw.ring(2)
        with tw.role("producer", warps=1):
            for m in tw.tiles(x.shape[0], 16):
                s = ring.acquire()
                tw.copy_async(x[m, :64], stages[s], done=ring.full[s])
        with tw.role("consumer", warps=2):
            total = tw.zeros((16, 64))
            for _ in tw.tiles(x.shape[0], 16):
                s = ring.wait()
                tile = stages[s].copy()
                ring.release(s)
                total += tile
            out[:16, :64] = total


def in_one_role(x, out):
    with tw.launch(1):
        stage, landed, total = tw.shared((16, 64), x.dtype), tw.events(), tw.zeros((16, 64))
        for m in tw.tiles(x.shape[0], 16):
            tw.copy_async(x[m, :64], stage, done=landed[0])
            landed[0].wait()
            total += stage
        out[:16, :64] = total


@pytest.mark.parametrize("function", [through_a_ring, in_one_role])
def test_a_stage_that_threads_read_is_filled_again(target, function):
    x, out = random(80, 64), torch.full((16, 64), torch.nan)
    target.run(tw.jit(function), x, out)
    torch.testing.assert_close(out.double(), x.double().view(5, 16, 64).sum(0), rtol=0, atol=2e-6)


@pytest.mark.parametrize("function", [through_a_ring, in_one_role])
def test_the_host_model_fails_without_the_fence(function, monkeypatch):
    monkeypatch.setattr(proxy_fences._Fences, "_at_risk", lambda self, op: set())
    with pytest.raises(shim.Fault, match="no proxy fence"):
        Target("shim").run(tw.jit(function), random(80, 64), torch.empty(16, 64))


@pytest.mark.parametrize("is_fused", [False, True])
def test_a_gemms_main_loop_has_no_fence_but_those_of_its_stores(is_fused):
    x = torch.empty(4096, 4096, dtype=torch.bfloat16, device="meta")
    kernel, arguments = (matmul_bias_relu_residual, (x, x, x[0], x, x)) if is_fused else (matmul, (x, x, x))
    loops = [op for op in find(lowered(kernel, *arguments), "for") if "mma" in (x.name for x in op.body.ops)]
    for names in ([op.name for op in loop.walk()] for loop in loops):
        assert names.count("proxy_fence") == names.count("copy_out")
    assert loops

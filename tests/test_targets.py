"""What the tests' targets turn into a skip."""

import pytest
import torch

import tilewright as tw
from targets import Target


@tw.jit
def through_shared_memory(x, out):
    with tw.launch(1):
        staged = tw.shared((96, 256), x.dtype)
        with tw.role("main", warps=4):
            staged[:1, :] = x[:1, :256]
            out[:1, :256] = staged[:1, :]


def test_too_little_shared_memory_is_no_skip():
    x = torch.ones(1, 256, dtype=torch.float64)
    Target("sim:sm_90a").run(through_shared_memory, x, torch.empty_like(x))
    # A skip is an exception too, and must not escape to skip this test.
    with pytest.raises(BaseException, match="bytes of shared memory; a block on sm_80") as refusal:
        Target("sim:sm_80").run(through_shared_memory, x, torch.empty_like(x))
    assert isinstance(refusal.value, tw.CompileError)

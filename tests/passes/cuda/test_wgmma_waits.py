"""An MMA that stays in flight into a loop's next iteration must not see its register operands."""

import pytest
import torch

import tilewright as tw
from data import Output, random
from passes.lowering import find, lowered
from sparse_data import packed_by_hand

STEPS = 4


@tw.jit
def summed(a, positions, b, out, turns, *, pending=1):
    """`turns` times `a @ b`, with all of both in shared memory, so that nothing slows the loop."""
    width = 64 if positions is None else 32
    with tw.launch(blocks=1):
        sa, sb = tw.shared((STEPS, 64, width), a.dtype), tw.shared((STEPS, 64, 256), b.dtype)
        words = tw.shared((STEPS, 4, 32), tw.uint32)
        for s in tw.unroll(range(STEPS)):
            sa[s], sb[s] = a[:64, s * width : (s + 1) * width], b[s * 64 : (s + 1) * 64, :256]
            if positions is not None:
                words[s] = positions[:4, s * 32 : (s + 1) * 32]
        acc = tw.zeros((64, 256))
        for turn in range(turns * STEPS):
            s = turn % STEPS
            if positions is None:
                acc = tw.mma_async(sa[s].copy(), sb[s], acc)
            else:
                acc = tw.mma_async(sa[s], sb[s], acc, positions=words[s])
            tw.mma_wait(pending)
        tw.mma_wait()
        out[:64, :256] = acc


def operands(kind):
    dense, values, positions = packed_by_hand(64, 64 * STEPS, torch.float16)
    left = (values, positions) if kind == "positions" else (dense, None)
    return dense, *left, random(64 * STEPS, 256, dtype=torch.float16)


@pytest.mark.parametrize("kind", ["left", "positions"])
def test_the_result_is_right(target, kind):
    if target.name in ("cpu", "metal-shim"):
        pytest.skip("explicit kernels do not run here")
    (dense, *inputs), out = operands(kind), Output(64, 256, torch.float32)
    target.run(summed, *inputs, out.tensor, 2)
    out.check(2 * dense.double() @ inputs[-1].double(), sums=128)


@pytest.mark.parametrize("kind", ["left", "positions"])
def test_a_wait_is_added_only_where_the_author_has_none(kind):
    arguments = *operands(kind)[1:], torch.empty(64, 256), 2
    for pending, waits in ((0, [0]), (1, [1, 0])):
        (loop,) = (op for op in find(lowered(summed, *arguments, pending=pending), "for") if find(op, "mma"))
        assert [wait.attrs["pending"] for wait in find(loop, "mma_wait")] == waits

import pytest
import torch

import tilewright as tw
from tilewright.kernels.matmul import matmul, matmul_explicit

X = torch.empty(8192, 8192, dtype=torch.bfloat16, device="meta")


def test_a_tile_too_large_for_registers():
    @tw.jit
    def widen(inp, out):
        for rows in tw.parallel(inp.shape[0], 8):
            x = inp[rows, :].astype(tw.float32)
            out[rows, :] = x - x.max()

    with pytest.raises(tw.CompileError) as caught:
        widen.compile(X, X)
    assert "this tile needs 262,144 bytes of registers; a block on sm_90a has 232,000 free" in str(
        caught.value
    )
    assert "x = inp[rows, :].astype(tw.float32)" in str(caught.value)
    assert "8 x 8,192 float32" in str(caught.value)


def test_an_accumulator_too_large_for_its_warps():
    with pytest.raises(tw.CompileError, match=r"(?s)needs 256 registers in each thread of 4 warps.*acc \+="):
        tw.jit(warps=4)(matmul).compile(X, X, X)


def test_more_stages_than_fit():
    with pytest.raises(
        tw.CompileError, match=r"(?s)needs 278,\d+ bytes of shared memory.*232,448.*tw.shared"
    ):
        matmul_explicit.compile(X, X, X, stages=5)
    with pytest.raises(tw.CompileError, match=r"(?s)bytes of shared memory.*tw.parallel"):
        tw.jit(stages=5)(matmul).compile(X, X, X)


def test_operands_too_large_for_even_one_stage():
    with pytest.raises(tw.CompileError, match=r"(?s)bytes of shared memory.*acc \+="):
        matmul.compile(X, X, X, bk=384)


@pytest.mark.parametrize(
    ("budgets", "complaint"),
    [
        ((40, 256), "the roles ask for 70,656 registers"),
        ((42, 200), "multiple of 8"),
        ((None, 200), "too needs one"),
    ],
)
def test_register_budgets(budgets, complaint):
    @tw.jit
    def kernel(out, *, budgets):
        with tw.launch(1):
            with tw.role("one", warps=4, registers=budgets[0]):
                out[0, 0] = 1
            with tw.role("other", warps=8, registers=budgets[1]):
                out[0, 1] = 2

    with pytest.raises(tw.CompileError, match=complaint):
        kernel.compile(X, budgets=budgets)

"""16-bit sums and products that feed an MMA are made two at a time, and round as they would one by one."""

import pytest
import torch

import tilewright as tw
from random_kernels.dtypes import convert


@tw.jit
def adjusted(a, shift, gain, b, out):
    with tw.launch(1):
        right = tw.shared((32, 32), b.dtype)
        right[...] = b[:32, :32]
        left = tw.fma((3 - a[:64, :32] + shift[:32]) * gain[:64, None], shift[:32], a[:64, :32])
        product = tw.mma_async(left, right)
        tw.mma_wait()
        out[:64, :32] = product


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_each_step_is_rounded(target, dtype):
    torch.manual_seed(0)
    a, shift, gain = (torch.randn(shape).to(dtype) for shape in ((64, 32), 32, 64))
    gain[:8] *= 1e-6  # subnormal in float16
    operands = a, shift, gain, torch.eye(32, dtype=dtype), torch.full((64, 32), torch.nan)
    target.run(adjusted, *operands)
    exact = ((3 - a + shift) * gain[:, None]).double() * shift + a
    assert torch.equal(
        operands[-1], torch.from_numpy(convert(exact.numpy(), str(dtype)[6:]).astype("float32"))
    )
    if target.name == "sim":
        assert (
            adjusted.compile(*operands).ptx.count(f"fma.rn.{'bf16' if dtype == torch.bfloat16 else 'f16'}x2")
            == 4 * 8
        )

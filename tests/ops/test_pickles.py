"""Packed matrices that were pickled whole by the first release still load."""

from pathlib import Path

import pytest
import torch

from tilewright import ops


@pytest.mark.parametrize("weights_only", [False, True])
def test_matrices_from_version_1(weights_only):
    expected = torch.zeros(2, 128)
    expected[0, ::2], expected[1, 1::2] = 1, -2
    with torch.serialization.safe_globals([ops.LowBit, ops.Packed2to4]):
        saved = torch.load(Path(__file__).with_name("matrices_v1.pt"), weights_only=weights_only)
    assert torch.equal(saved["packed"].to_dense(), expected.half())
    assert torch.equal(saved["lowbit"].dequantize(), expected)

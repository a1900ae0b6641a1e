"""The sparse products' kernels, in the simulator and the shim as well as on a GPU."""

from dataclasses import replace

import pytest
import torch

from data import Output, laid_out, random
from sparse_data import pruned
from tilewright import ops
from tilewright.kernels.sparse.matmul import sparse_matmul_ampere, sparse_matmul_hopper
from tilewright.ops.sparse.heuristics import for_ampere, for_hopper
from tilewright.passes import architecture

H100, A100 = architecture("sm_90a"), architecture("sm_80")

E4M3 = torch.float8_e4m3fn


def check(target, kernel, shape, dtype, layout, **constants):
    if target.name in ("cpu", "metal-shim"):
        pytest.skip("explicit kernels do not run here")
    M, N, K = shape
    a, b = pruned(M, K, dtype), random(K, N, dtype=dtype)
    if dtype is E4M3:  # small integers, whose sums are exact even in the tensor cores
        a, b = ((x.float() * 2).round().to(dtype) for x in (a, b))
    packed, out = ops.pack_2to4(a), Output(M, N, torch.float32)
    target.run(kernel, packed.values, packed.positions, laid_out(b, layout), out.tensor, **constants)
    out.check(a.double() @ b.double(), sums=K / 4)


@pytest.mark.parametrize(
    ("chosen_for", "shape", "dtype", "layout"),
    [
        ((4096, 4096, 4096), (264, 264, 136), torch.float16, "rows"),
        ((4096, 4096, 4096), (130, 216, 656), E4M3, "columns"),
        ((4096, 8, 4096), (70, 9, 600), torch.bfloat16, "columns"),
    ],
)
def test_hopper(target, chosen_for, shape, dtype, layout):
    if target.name.endswith("sm_80"):
        pytest.skip("the kernel is for Hopper")
    check(
        target, sparse_matmul_hopper, shape, dtype, layout, **for_hopper(*chosen_for, dtype.itemsize, 4, H100)
    )


@pytest.mark.parametrize(("shape", "layout"), [((260, 72, 264), "rows"), ((70, 24, 56), "columns")])
def test_ampere(target, shape, layout):
    check(
        target,
        sparse_matmul_ampere,
        shape,
        torch.float16,
        layout,
        **for_ampere(*shape[:2], replace(A100, num_sms=2)),
    )


@pytest.mark.parametrize(("dtype", "size"), [(torch.float16, 8192), (E4M3, 4096)])
def test_the_largest_tiles_keep_their_fast_paths(dtype, size):
    packed = ops.pack_2to4(torch.empty(4096, 4096, dtype=dtype, device="meta"))
    b, out = (torch.empty(4096, 4096, dtype=x, device="meta") for x in (dtype, torch.bfloat16))
    constants = for_hopper(size, size, size, dtype.itemsize, 2, H100)
    built = sparse_matmul_hopper.compile(packed.values, packed.positions, b.T, out, **constants)
    assert (built.spills, built.warnings) == (0, ())
    assert "multicast" in built.ptx and "st.global" not in built.ptx

"""PyTorch's shader compiler, and a check that the GPU is the kind that the emitted code assumes."""

from __future__ import annotations

from typing import Any

from tilewright import ir
from tilewright.passes.layout.register_layouts import weighted
from tilewright.passes.layout.simdgroup import LANES, SIDE
from tilewright.passes.target import WARP

# Loads a matrix whose elements are their own places, and tells which two each lane was given.
_PROBE = """#include <metal_stdlib>
kernel void probe(
    device const float *places [[buffer(0)]],
    device float *held [[buffer(1)]],
    uint simd_lane [[thread_index_in_simdgroup]]) {
  metal::simdgroup_float8x8 matrix;
  metal::simdgroup_load(matrix, places);
  held[2 * simd_lane] = matrix.thread_elements()[0];
  held[2 * simd_lane + 1] = matrix.thread_elements()[1];
}
"""


def compile_functions(source: str, names: list[str]) -> list[Any]:
    import torch

    try:
        library = torch.mps.compile_shader(source)
        functions = [getattr(library, name) for name in names]
    except (RuntimeError, SyntaxError) as error:
        hint = 'kernel.compile(..., target="metal").source is the text.'
        raise ir.DeviceError(f"Metal refused the kernel: {error}", hint=hint) from None
    for function in functions:
        if (width := function.thread_execution_width) != WARP:
            raise ir.DeviceError(
                f"the metal target needs SIMD-groups of {WARP} threads; this GPU's have {width}"
            )
    return functions


def check_device(like: Any) -> None:
    """Raises unless the GPU of the tensor `like` lays a matrix out as `LANES` says."""
    import torch

    (probe,) = compile_functions(_PROBE, ["probe"])
    places = like.new_tensor(range(SIDE * SIDE), dtype=torch.float32)
    held = torch.full_like(places, -1)
    probe(places, held, threads=WARP, group_size=WARP)
    firsts = [
        sum(lane // weight % m.size * m.stride * (1 if m.axis else SIDE) for weight, m in weighted(LANES))
        for lane in range(WARP)
    ]
    if held.tolist() != [first + i for first in firsts for i in (0, 1)]:
        raise ir.DeviceError(
            "this GPU spreads a SIMD-group matrix over its threads in a way that is not supported"
        )

"""`tilewright bench sparse`: `ops.sparse_matmul` beside cuSPARSELt, and beside the dense GEMM."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

import tilewright as tw
from tilewright import harness, ops
from tilewright.bench.comparison import METHOD, time_verified
from tilewright.harness import machine
from tilewright.harness.report import Report, Result
from tilewright.harness.timing import Timing
from tilewright.kernels.sparse.matmul import sparse_matmul_ampere
from tilewright.ops.sparse.heuristics import for_ampere
from tilewright.runtime import targets

GPU_SHAPES = [(4096, 4096, 4096), (8192, 8192, 8192)]
CPU_SHAPES = [(512, 512, 512)]
DTYPES = {"f16": torch.float16, "bf16": torch.bfloat16, "e4m3": torch.float8_e4m3fn}
LAYOUTS = ("nk", "kn")  # how B is stored
KERNELS = ("op", "sm_80")

# In 16 bits, as for the dense GEMM. 8-bit sums that stayed in the tensor cores for all of K would fail.
_NOISE = {2: 3e-4, 1: 2e-3}
_NOTE = (
    "TFLOP/s count the zeros too. cuSPARSELt is the faster of its default algorithm and the one that its "
    "search finds; dense is torch's product of the unpacked matrix."
)

Implementation = Callable[
    ..., Tensor
]  # of the dense a, b, our packed a and, where there is one, cuSPARSELt's


def _pruned(m: int, k: int, generator: torch.Generator) -> Tensor:
    """Normal values, of which the two largest in each four are kept."""
    groups = torch.randn(m, -(-k // 4), 4, device=generator.device, generator=generator)
    is_kept = (groups.abs()[..., None] < groups.abs()[..., None, :]).sum(-1, dtype=torch.int8) < 2
    # Of equal values only as many as there is room for.
    return (groups * (is_kept & (is_kept.cumsum(-1, dtype=torch.int8) <= 2))).flatten(1)[:, :k]


def _without_hopper(a: Tensor, b: Tensor, packed: ops.Packed2to4, *_: Tensor) -> Tensor:
    out = b.new_empty(a.shape[0], b.shape[1])
    constants = for_ampere(a.shape[0], b.shape[1], targets.chip_of(b.device))
    kernel = sparse_matmul_ampere.on("cuda:sm_80")
    kernel(packed.values, packed.positions, b, out, **constants)
    return out


def _dense(a: Tensor, b: Tensor) -> Implementation:
    if a.itemsize == 2:
        return lambda a, b, *_: torch.mm(a, b)
    one = torch.ones((), device=a.device)
    return lambda a, b, *_: torch._scaled_mm(a, b, one, one, out_dtype=torch.bfloat16)


def _cusparselt(compressed: Tensor, b: Tensor) -> dict[str, Implementation]:
    library: Any = torch._C._cusparselt
    dtype = torch.bfloat16 if b.itemsize == 1 else None
    *found, _ = library.mm_search(compressed, b, None, None, dtype, False)
    return {
        "default": lambda a, b, _, theirs: torch._cslt_sparse_mm(theirs, b, out_dtype=dtype),
        "searched": lambda a, b, _, theirs: torch._cslt_sparse_mm(
            theirs, b, None, None, dtype, False, *found
        ),
    }


def prepare(
    shape: Sequence[int], dtype: str, layout: str, names: Sequence[str], device: str
) -> tuple[Callable[[int | None], list[Result]], list[str]]:
    """Verifies one case. Gives what times it in some rounds, and notes on the peers."""
    (m, n, k), generator = shape, torch.Generator(device).manual_seed(0)
    case = {"MxNxK": f"{m}x{n}x{k}", "dtype": dtype, "B": layout}

    def make_inputs() -> list[Any]:
        a = _pruned(m, k, generator).to(DTYPES[dtype]).contiguous()
        b = torch.randn((k, n) if layout == "kn" else (n, k), device=device, generator=generator).to(a.dtype)
        return [a, b if layout == "kn" else b.T, ops.pack_2to4(a)]

    input_sets, notes = [list(inputs) for inputs in harness.rotating(make_inputs)], []
    a, b, _ = first = input_sets[0]
    expected, label = a.double() @ b.double(), " ".join(case.values())
    peers: dict[str, Implementation] = {}
    try:
        _dense(a, b)(*first)
        peers["dense"] = _dense(a, b)
        if device == "cuda":
            for inputs in input_sets:
                inputs.append(torch._cslt_compress(inputs[0]))
            peers |= _cusparselt(first[-1], b)
    except (RuntimeError, ValueError, AttributeError) as error:
        notes.append(f"A peer does not take {label}: {str(error).splitlines()[0]}")

    ours: dict[str, Implementation] = {"op": lambda a, b, packed, *_: ops.sparse_matmul(packed, b)}
    ours |= {"sm_80": _without_hopper} if device == "cuda" and a.itemsize == 2 else {}
    verdicts = {name: _verify(ours[name], first, expected) for name in names if name in ours}

    def race(rounds: int | None) -> list[Result]:
        results = time_verified(case, ours, verdicts, peers, input_sets, 2e-12 * m * n * k, rounds)
        return [replace(result, peers=_shown(result.peers)) for result in results]

    return race, notes


def _shown(timings: Mapping[str, Timing]) -> dict[str, Timing]:
    theirs = [timings[name] for name in ("default", "searched") if name in timings]
    shown = {"cuSPARSELt": min(theirs, key=lambda t: t.microseconds)} if theirs else {}
    return shown | ({"dense": timings["dense"]} if "dense" in timings else {})


def _verify(call: Implementation, inputs: Sequence[Any], expected: Tensor) -> harness.Comparison:
    try:
        with ops.strict():
            harness.poison(call(*inputs))  # the allocator hands the same memory to the next call
            return harness.compare(call(*inputs), expected, noise=_NOISE[inputs[0].itemsize])
    except tw.Error as error:
        return harness.Comparison(tw.nan, str(error))


def run(
    shapes: Sequence[Sequence[int]] = (),
    dtypes: Sequence[str] = (),
    layouts: Sequence[str] = (),
    names: Sequence[str] = (),
    rounds: int | None = None,
    device: str | None = None,
) -> Report:
    results: list[Result] = []
    where, notes = device or machine.best_device(), [machine.summary(device), METHOD, _NOTE]
    shapes = shapes or (GPU_SHAPES if where == "cuda" else CPU_SHAPES)
    dtypes = dtypes or (("f16", "e4m3") if where == "cuda" else ("bf16",))
    for shape, dtype, layout in itertools.product(shapes, dtypes, layouts or LAYOUTS[:1]):
        race, remarks = prepare(shape, dtype, layout, names or KERNELS[:1], where)
        results, notes = results + race(rounds), notes + remarks
    if not results:
        raise tw.ArgumentError("the sm_80 kernel needs a GPU, and f16 or bf16")
    return Report("sparse", results, "TFLOP/s", notes, device=device)

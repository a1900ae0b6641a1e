"""Adds a residual to a dropout, and stores no mask.

`tw.rand` is a function of a seed and a counter. Each element's counter is its place in the matrix, so the
backward kernel draws the same mask again, although its tiles have another shape.
"""

import torch
import torch.nn.functional as F

import tilewright as tw
from tilewright.harness import Case, Input, Output, main


@tw.inline
def dropped(x: tw.Tensor, m: tw.Span, n: tw.Span, p: float, seed: int) -> tw.Tile:
    N = x.shape[1]
    keep = tw.rand(seed, m.indices()[:, None] * N + n.indices()) >= p
    return tw.where(keep, x[m, n].astype(tw.float32) * (1 / (1 - p)), 0)


@tw.jit
def forward(x: tw.Tensor, residual: tw.Tensor, p: float, seed: int, out: tw.Tensor) -> None:
    assert x.shape == residual.shape == out.shape and 0 <= p < 1
    for m, n in tw.parallel(x.shape, (2, 1024)):
        out[m, n] = dropped(x, m, n, p, seed) + residual[m, n]


@tw.jit
def backward(upstream: tw.Tensor, p: float, seed: int, grad: tw.Tensor) -> None:
    assert upstream.shape == grad.shape and 0 <= p < 1
    for m, n in tw.parallel(grad.shape, (8, 256)):
        grad[m, n] = dropped(upstream, m, n, p, seed)


@tw.jit
def uniform(out: tw.Tensor, seed: int) -> None:
    for i in tw.parallel(out.shape[0], 65536):
        out[i] = tw.rand(seed, i.indices())


def golden(x: torch.Tensor, p: float, seed: int) -> torch.Tensor:
    """torch draws other numbers, so these come from the simulator, in one flat run."""
    uniform.on("sim")(numbers := torch.empty(x.numel()), seed)
    return x * (numbers.view(x.shape) >= p) / (1 - p)


def cases(large: bool) -> list[Case]:
    shape = (8192, 4096) if large else (11, 1500)
    given, result = Input(shape, torch.bfloat16), Output(shape, torch.bfloat16)
    numbers = {"p": 0.1, "seed": 2**40 + 7}
    return [
        Case(
            forward,
            {"x": given, "residual": given, **numbers, "out": result},
            lambda x, residual, p, seed: golden(x, p, seed) + residual,
            peer=lambda x, residual, p, seed, out: torch.add(F.dropout(x, p), residual, out=out),
        ),
        Case(
            backward,
            {"upstream": given, **numbers, "grad": result},
            golden,
            peer=lambda upstream, p, seed, grad: F.dropout(upstream, p),
        ),
    ]


if __name__ == "__main__":
    main(cases)

"""Leaves the tile sizes to the compiler, so that one kernel suits 4 rows as well as 4,096.

With `tw.auto` each call gets the tiles that a cost model finds fastest for its shapes. Where those are too
few to fill the GPU, several blocks share the loop over K, and the activation is still applied only once.
`built.remarks`, or `tilewright compile --emit remarks`, says what was chosen.
"""

import torch
import torch.nn.functional as F

import tilewright as tw
from tilewright.harness import Case, Input, Output, main


@tw.jit
def linear_relu(x: tw.Tensor, w: tw.Tensor, bias: tw.Tensor, out: tw.Tensor) -> None:
    M, K = x.shape
    N = w.shape[0]
    assert w.shape[1] == K and bias.shape == (N,) and out.shape == (M, N)
    for m, n in tw.parallel((M, N), tw.auto):
        acc = tw.zeros((m, n), tw.float32)
        for k in tw.tiles(K, tw.auto):
            acc += x[m, k] @ w[n, k].T
        out[m, n] = tw.maximum(acc + bias[n], 0)


def golden(x: torch.Tensor, w: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
    return F.linear(x, w, bias).relu()


def layer(M: int, N: int, K: int) -> Case:
    half = torch.bfloat16
    shapes = {"x": (M, K), "w": (N, K), "bias": (N,)}
    return Case(
        linear_relu,
        {name: Input(shape, half) for name, shape in shapes.items()} | {"out": Output((M, N), half)},
        golden=golden,
        flops=2 * M * N * K,
        peer=lambda x, w, bias, out: golden(x, w, bias),
        name=f"{M}x{N}x{K}",
    )


def cases(large: bool) -> list[Case]:
    if large:
        return [layer(4, 4096, 4096), layer(4096, 4096, 4096), layer(256, 256, 32768)]
    return [layer(150, 200, 136), layer(4, 72, 4104)]


if __name__ == "__main__":
    main(cases)

"""Updates all the parameters of a model by AdamW, in one launch.

An argument may be a list of tensors, and a kernel loops over it as Python would. The `tw.parallel` loops of
the steps are independent, so they are compiled once and share a launch, whatever their sizes are.
"""

from collections.abc import Sequence

import torch
from torch.optim.adamw import adamw as fused_adamw

import tilewright as tw
from tilewright.harness import Case, InOut, Input, main

Tensors = Sequence[tw.Tensor]


@tw.jit
def adamw(
    params: Tensors,
    grads: Tensors,
    means: Tensors,
    squares: Tensors,
    step: int,
    lr: float = 1e-2,
    beta1: float = 0.9,
    beta2: float = 0.999,
    eps: float = 1e-8,
    decay: float = 1e-2,
) -> None:
    step_size, correction = lr / (1 - beta1**step), tw.rsqrt(1 - beta2**step)
    for tensors in zip(params, grads, means, squares, strict=True):
        assert all(x.shape == tensors[0].shape for x in tensors)
        p, g, m, v = (x.reshape(-1) for x in tensors)
        for i in tw.parallel(p.shape[0], 2048):
            mean, square = beta1 * m[i] + (1 - beta1) * g[i], beta2 * v[i] + (1 - beta2) * g[i] * g[i]
            p[i] = p[i] * (1 - lr * decay) - step_size * mean / (tw.sqrt(square) * correction + eps)
            m[i], v[i] = mean, square


def torch_step(
    params: list[torch.Tensor],
    grads: list[torch.Tensor],
    means: list[torch.Tensor],
    squares: list[torch.Tensor],
    step: int,
) -> tuple[list[torch.Tensor], ...]:
    earlier = torch.full((len(params),), step - 1.0, device=params[0].device).unbind()
    options = {"lr": 1e-2, "beta1": 0.9, "beta2": 0.999, "eps": 1e-8, "weight_decay": 1e-2}
    fused_adamw(
        params, grads, means, squares, [], list(earlier), fused=True, amsgrad=False, maximize=False, **options
    )
    return params, means, squares


def case(large: bool) -> Case:
    D, layers = (768, 12) if large else (24, 1)
    layer = [(D,), (3 * D, D), (3 * D,), (D, D), (D,), (4 * D, D), (4 * D,), (D, 4 * D)]
    shapes = [(50257 if large else 101, D), *layer * layers, (7,)]
    arguments = {
        "params": [InOut(shape) for shape in shapes],
        "grads": [Input(shape) for shape in shapes],
        "means": [InOut(shape) for shape in shapes],
        "squares": [InOut(shape, init=torch.rand) for shape in shapes],
        "step": 10,
    }
    return Case(adamw, arguments, torch_step)


if __name__ == "__main__":
    main(case)

"""A 2-D convolution of channels-last images with "same" padding, as a product that is never written out.

Each tap of the filter sees the padded images shifted by its place. That view, with batch, rows and columns
merged, is a matrix of pixels by channels, so the rest is a GEMM. Neither `tw.pad` nor `reshape` copies
anything: on Hopper TMA walks the pixels and makes the zeros.
"""

import torch
import torch.nn.functional as F

import tilewright as tw
from tilewright.harness import Case, Input, Output, main


@tw.jit
def conv2d(
    x: tw.Tensor,
    filters: tw.Tensor,
    out: tw.Tensor,
    *,
    stride: int = 1,
    bp: int = 192,
    bk: int = 128,
    bc: int = 64,
) -> None:
    B, H, W, K = out.shape
    _, R, S, C = filters.shape
    assert filters.shape[0] == K and R % 2 == S % 2 == 1
    assert x.shape[0] == B and x.shape[3] == C
    assert ((x.shape[1] - 1) // stride + 1, (x.shape[2] - 1) // stride + 1) == (H, W)
    padded = tw.pad(x, ((0, 0), (R // 2, R // 2), (S // 2, S // 2), (0, 0)))
    for p, k in tw.parallel((B * H * W, K), (bp, bk)):
        acc = tw.zeros((p, k), tw.float32)
        for r in range(R):
            for s in range(S):
                pixels = padded[:, r::stride, s::stride][:, :H, :W].reshape(-1, C)
                for c in tw.tiles(C, bc):
                    acc += pixels[p, c] @ filters[k, r, s, c].T
        out.reshape(-1, K)[p, k] = acc


def torch_conv2d(x: torch.Tensor, filters: torch.Tensor) -> torch.Tensor:
    """To torch, these permuted views are tensors in the channels-last format."""
    padding = filters.shape[1] // 2, filters.shape[2] // 2
    out = F.conv2d(x.permute(0, 3, 1, 2), filters.permute(0, 3, 1, 2), padding=padding)
    return out.permute(0, 2, 3, 1)


def layer(B: int, side: int, C: int, K: int, *, large: bool, **tiles: int) -> Case:
    half = torch.bfloat16
    baselines = (
        {"eager": torch_conv2d, "compiled": torch.compile(torch_conv2d, dynamic=False)} if large else {}
    )
    return Case(
        conv2d,
        {
            "x": Input((B, side, side, C), half),
            "filters": Input((K, 3, 3, C), half),
            "out": Output((B, side, side, K), half),
        },
        torch_conv2d,
        constants=tiles,
        name=f"conv2d_{B}x{side}x{side}x{C}_to_{K}",
        flops=2 * B * side**2 * K * 9 * C,
        peer={name: lambda x, filters, out, call=call: call(x, filters) for name, call in baselines.items()},
    )


def cases(large: bool) -> list[Case]:
    if not large:
        return [layer(3, 11, 72, 40, large=False)]
    torch.backends.cudnn.benchmark = True
    return [  # with tiles that fill an H100 evenly; `tilewright tune` finds them for other sizes
        layer(32, 56, 128, 128, large=True),
        layer(32, 28, 256, 256, large=True, bk=256),
        layer(8, 64, 320, 320, large=True, bp=256, bk=160),
        layer(8, 64, 512, 512, large=True, bp=128, bk=256),
    ]


if __name__ == "__main__":
    main(cases)

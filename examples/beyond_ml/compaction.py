"""Moves the positive numbers to the front, in their order, and fills the rest with zeros.

`tw.store` writes only the elements that `where` picks. The others' indices may be anything, and their
memory is left for other iterations to write.
"""

import torch

import tilewright as tw
from tilewright.harness import Case, Input, Output, main


@tw.jit
def compact(x: tw.Tensor, out: tw.Tensor, *, block: int = 1024) -> None:
    assert out.shape == x.shape
    blocks = tw.cdiv(x.shape[0], block)
    starts = tw.workspace(blocks + 1, tw.int64)
    for m in tw.parallel(x.shape[0], block):
        starts[m.start // block] = (x[m] > 0).sum()
    total = 0
    for i in tw.tiles(blocks, block):
        counts = starts[i].copy()
        starts[i] = total + counts.cumsum(0) - counts
        total += counts.sum()
    starts[blocks] = total
    for m in tw.parallel(x.shape[0], block):
        keep = x[m] > 0
        places = starts[m.start // block] + keep.cumsum(0) - 1
        tw.store(out, places, x[m], where=keep)  # a masked scatter
        tw.store(out, m, 0, where=m.indices() >= starts[blocks])  # a masked store


def golden(x: torch.Tensor) -> torch.Tensor:
    return x[(x <= 0).argsort(stable=True)].clamp(min=0)


def case(large: bool) -> Case:
    N = 1 << 24 if large else 5000
    return Case(compact, {"x": Input((N,)), "out": Output((N,))}, golden=golden)


if __name__ == "__main__":
    main(case)

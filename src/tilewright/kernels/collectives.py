"""Collectives among the ranks of one host.

`staged[r]` and `flags[r]` are rank r's parts of two windows. Flags count barriers for ever, so nothing is
zeroed between calls. Only the barriers wait, each alone between two loops, so no iteration can starve.
"""

import tilewright as tw


@tw.inline
def barrier(flags: tw.Tensor, rank: int, timeout: float) -> None:
    """Returns once every rank has come here. `flags[r, s]` is how many barriers r knows s to have reached."""
    epoch = flags[rank, rank] + 1
    for peer in range(flags.shape[0]):
        tw.notify(flags[peer, rank], epoch)
    for peer in range(flags.shape[0]):
        tw.wait(flags[rank, peer], epoch, timeout=timeout)


@tw.jit
def all_reduce(
    x: tw.Tensor, staged: tw.Tensor, flags: tw.Tensor, rank: int, *, tile: int = 4096, timeout: float = 60.0
) -> None:
    """Replaces the vector `x` by its sum over the ranks. Each rank sums a share of the tiles for all."""
    ranks, size = staged.shape[0], x.shape[0]
    assert 0 <= rank < ranks and size <= staged.shape[1] and flags.shape == (ranks, ranks)
    assert staged.dtype == x.dtype
    wide = tw.float32 if x.dtype in (tw.float16, tw.bfloat16) else x.dtype
    for m in tw.parallel(size, tile):
        staged[rank, m] = x[m]
    barrier(flags, rank, timeout)
    for m in tw.parallel(size, tile):
        if m.start // tile % ranks == rank:
            total = staged[0, m].astype(wide)
            for peer in range(1, ranks):
                total += staged[peer, m].astype(wide)
            for peer in range(ranks):
                staged[peer, m] = total
    barrier(flags, rank, timeout)
    for m in tw.parallel(size, tile):
        x[m] = staged[rank, m]


@tw.jit
def broadcast(
    x: tw.Tensor, staged: tw.Tensor, flags: tw.Tensor, rank: int, *, tile: int = 4096, timeout: float = 60.0
) -> None:
    """Replaces the vector `x` by rank 0's."""
    ranks, size = staged.shape[0], x.shape[0]
    assert 0 <= rank < ranks and size <= staged.shape[1] and flags.shape == (ranks, ranks)
    for m in tw.parallel(size if rank == 0 else 0, tile):
        staged[0, m] = x[m]
    barrier(flags, rank, timeout)
    for m in tw.parallel(0 if rank == 0 else size, tile):
        x[m] = staged[0, m]
    barrier(flags, rank, timeout)


@tw.jit
def exchange(
    seen: tw.Tensor, posted: tw.Tensor, flags: tw.Tensor, rank: int, number: int, *, timeout: float = 60.0
) -> None:
    """Fills `seen[r]` with rank r's `number`. The caller passes a barrier before it uses `posted` again."""
    posted[rank] = number
    barrier(flags, rank, timeout)
    for peer in range(posted.shape[0]):
        seen[peer] = posted[peer]

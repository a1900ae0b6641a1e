"""`attend_to_cache` on the tensor cores, with the cache fetched while the kernel before it still runs."""

import tilewright as tw
from tilewright.kernels.attention.kv_cache.parts import check, softmax_step, turn_at
from tilewright.kernels.attention.plain import LOG2_E, LOWEST

MOST_SHARERS = 8  # query heads to a key head: the narrowest MMA


@tw.jit
def hopper_attend_to_cache(
    qkv: tw.Tensor,
    q_gains: tw.Tensor | None,
    k_gains: tw.Tensor | None,
    turns: tw.Tensor,
    position: tw.Tensor,
    keys: tw.Tensor,
    values: tw.Tensor,
    out: tw.Tensor,
    eps: float,
    scale: float,
    *,
    width: int,
    bn: int = 256,
    warps: int = 8,
    parts: int = 1,
) -> None:
    """A cluster takes one key head, of `width`, and its `parts` blocks take the tiles of the cache in turn.

    It reads whole tiles, so all of `values` must be finite.
    """
    check(qkv, keys, values, turns, out)
    (T, H, D), (G, S, _) = out.shape, keys.shape
    sharers = H // G
    assert T == 1 and width == D and width % parts == 0 and sharers <= MOST_SHARERS and scale > 0 and S > 0
    tw.start_early(q_gains, k_gains, turns, position, keys, values)
    # For each query: the weighted sum of values, and then the greatest score and the sum of weights.
    partial = tw.workspace((G, parts, width + 2, MOST_SHARERS), tw.float32)
    with tw.launch(blocks=G * parts, cluster=parts, exit_sync=False):
        sk, sv = (tw.shared((bn, width), keys.dtype) for _ in range(2))
        sq, sw = tw.shared((MOST_SHARERS, width), keys.dtype), tw.shared((MOST_SHARERS, bn), keys.dtype)
        ring, landed, published = tw.ring(1, fills=2), tw.events(2, arrivals=1), tw.events(1, arrivals=parts)
        g, part = tw.block_index() // parts, tw.block_index() % parts
        with tw.role("consumer", warps=warps):
            place, length = _place(position, S)
            turn, mine = turn_at(turns, place, q_gains, eps), slice(g * sharers, (g + 1) * sharers)
            # A cache of one tile needs no merging, so the other blocks make room for the next kernels.
            if length > (bn if part else 0):
                sq[:, :] = turn.of(qkv[0, mine][:MOST_SHARERS])
                # An MMA takes 64 rows or more, but as few as 8 columns. So keys go down, and queries across.
                top, total = tw.full((1, MOST_SHARERS), LOWEST), tw.zeros((1, MOST_SHARERS))
                acc = tw.zeros((width, MOST_SHARERS))
                for start in range(part * bn, length, parts * bn):
                    ring.wait()
                    scores = tw.mma_async(sk, sq.T)
                    tw.mma_wait()
                    is_seen = start + tw.arange(bn)[:, None] < length
                    scores = tw.where(is_seen, scores * (scale * LOG2_E), -tw.inf)
                    top, weights, fade = softmax_step(top, scores, 0)
                    sw.T[:, :] = weights
                    acc = tw.mma_async(sv.T, sw.T, acc * fade)
                    total = total * fade + weights.sum(0, keepdims=True)
                    tw.mma_wait()
                    ring.release()
                result = out[0, mine][:MOST_SHARERS].T
                if parts == 1 or length <= bn:
                    result[:, :] = (acc * tw.reciprocal(total, flush=True))[:, :sharers]
                else:
                    own = partial[g, part]
                    own[:width], own[width, None], own[width + 1, None] = acc, top, total
                    published[0].arrive(cluster=True)
                    published[0].wait()
                    columns = part * (width // parts) + tw.arange(width // parts)
                    result[columns] = _merged(partial[g], columns)[:, :sharers]

        def feed(cache: tw.Tensor, tile: tw.Tensor, head: int, is_key: bool) -> None:
            place, length = _place(position, S)
            turn, last = turn_at(turns, place, k_gains, eps), place // bn * bn
            for start in range(part * bn, min(last, length), parts * bn):
                tw.copy_async(cache[g, start : start + bn], tile, done=ring.full[ring.acquire()])
            # The last tile lacks the token's own row, which goes in once the tile has landed.
            has_last = length > 0 and place // bn % parts == part
            if has_last:
                ring.acquire()
                tw.copy_async(cache[g, last : last + bn], tile, done=landed[int(is_key)])
                landed[int(is_key)].wait()
            if has_last:  # a statement of its own, since it waits for the previous kernel
                row = turn.of(qkv[0, head]) if is_key else qkv[0, head, :].copy()
                tile[place % bn] = row
                ring.full[0].arrive()
                cache[g, place, :] = row

        with tw.role("keys", warps=1):
            feed(keys, sk, H + g, is_key=True)
        with tw.role("values", warps=1):
            feed(values, sv, H + G + g, is_key=False)


@tw.inline
def _merged(partial: tw.Tensor, columns: tw.Tile) -> tw.Tile:
    """These columns of the result, for each query."""
    sums, tops, totals = partial[:, columns], partial[:, -2, None].copy(), partial[:, -1, None].copy()
    fade = tw.exp2(tops - tops.max(0, keepdims=True), flush=True)
    merged: tw.Tile = (sums * fade).sum(0) * tw.reciprocal((totals * fade).sum(0), flush=True)
    return merged


@tw.inline
def _place(position: tw.Tensor, room: int) -> tuple[int, int]:
    """The token's place, and how many keys it sees: none, if it is outside the cache."""
    place = position[0]
    return max(min(place, room - 1), 0), place + 1 if 0 <= place < room else 0

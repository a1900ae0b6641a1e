"""`attend_to_cache` on the tensor cores, with the cache fetched while the kernel before it still runs."""

import tilewright as tw
from tilewright.kernels.attention.kv_cache.parts import check, norm_rope_at
from tilewright.kernels.common.online_softmax import LOG2_E, LOWEST, online_softmax_step

MAX_GROUP_SIZE = 8  # query heads to a key head: the narrowest MMA


@tw.jit
def hopper_attend_to_cache(
    qkv: tw.Tensor,
    q_norm: tw.Tensor | None,
    k_norm: tw.Tensor | None,
    cos_sin: tw.Tensor,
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
    """A cluster takes one key head, of `width`, and its `parts` blocks share out the tiles of the cache.

    It reads whole tiles, so all of `values` must be finite.
    """
    check(qkv, keys, values, cos_sin, out)
    (T, H, D), (G, S, _) = out.shape, keys.shape
    group_size = H // G
    assert T == 1 and width == D and width % parts == 0
    assert group_size <= MAX_GROUP_SIZE and scale > 0 and S > 0
    tw.start_early(q_norm, k_norm, cos_sin, position, keys, values)
    # For each query: the unnormalised output, and then the row's maximum and its sum.
    partial = tw.workspace((G, parts, width + 2, MAX_GROUP_SIZE), tw.float32)
    with tw.launch(blocks=G * parts, cluster=parts, exit_sync=False):
        sk, sv = (tw.shared((bn, width), keys.dtype) for _ in range(2))
        sq, sp = tw.shared((MAX_GROUP_SIZE, width), keys.dtype), tw.shared((MAX_GROUP_SIZE, bn), keys.dtype)
        ring, landed, published = tw.ring(1, fills=2), tw.events(2, arrivals=1), tw.events(1, arrivals=parts)
        g, part = tw.block_index() // parts, tw.block_index() % parts
        with tw.role("consumer", warps=warps):
            pos, length = _position_and_length(position, S)
            norm_rope = norm_rope_at(cos_sin, pos, q_norm, eps)
            heads = slice(g * group_size, (g + 1) * group_size)
            # A cache of one tile needs no merging, so the other blocks exit and free their SMs.
            if length > (bn if part else 0):
                sq[:, :] = norm_rope.apply(qkv[0, heads][:MAX_GROUP_SIZE])
                # An MMA takes 64 rows or more, but as few as 8 columns. So keys go down, and queries across.
                row_max, row_sum = tw.full((1, MAX_GROUP_SIZE), LOWEST), tw.zeros((1, MAX_GROUP_SIZE))
                acc = tw.zeros((width, MAX_GROUP_SIZE))
                for start in range(part * bn, length, parts * bn):
                    ring.wait()
                    scores = tw.mma_async(sk, sq.T)
                    tw.mma_wait()
                    is_seen = start + tw.arange(bn)[:, None] < length
                    scores = tw.where(is_seen, scores * (scale * LOG2_E), -tw.inf)
                    row_max, p, alpha = online_softmax_step(row_max, scores, 0)
                    sp.T[:, :] = p
                    acc = tw.mma_async(sv.T, sp.T, acc * alpha)
                    row_sum = row_sum * alpha + p.sum(0, keepdims=True)
                    tw.mma_wait()
                    ring.release()
                result = out[0, heads][:MAX_GROUP_SIZE].T
                if parts == 1 or length <= bn:
                    result[:, :] = (acc * tw.reciprocal(row_sum, flush=True))[:, :group_size]
                else:
                    own = partial[g, part]
                    own[:width], own[width, None], own[width + 1, None] = acc, row_max, row_sum
                    published[0].arrive(cluster=True)
                    published[0].wait()
                    columns = part * (width // parts) + tw.arange(width // parts)
                    result[columns] = _merged(partial[g], columns)[:, :group_size]

        def produce(cache: tw.Tensor, tile: tw.Tensor, head: int, is_key: bool) -> None:
            """A producer. Old rows of the cache load at once, and only the new row waits for `qkv`."""
            pos, length = _position_and_length(position, S)
            norm_rope, last = norm_rope_at(cos_sin, pos, k_norm, eps), pos // bn * bn
            for start in range(part * bn, min(last, length), parts * bn):
                tw.copy_async(cache[g, start : start + bn], tile, done=ring.full[ring.acquire()])
            # The last tile lacks the token's own row, which goes in once the tile has landed.
            has_last = length > 0 and pos // bn % parts == part
            if has_last:
                ring.acquire()
                tw.copy_async(cache[g, last : last + bn], tile, done=landed[int(is_key)])
                landed[int(is_key)].wait()
            # The wait for the previous kernel goes before the first whole statement that reads `qkv`. As one
            # branch with the load above, this would hold that load up.
            if has_last:
                row = norm_rope.apply(qkv[0, head]) if is_key else qkv[0, head, :].copy()
                tile[pos % bn] = row
                ring.full[0].arrive()
                cache[g, pos, :] = row

        with tw.role("keys", warps=1):
            produce(keys, sk, H + g, is_key=True)
        with tw.role("values", warps=1):
            produce(values, sv, H + G + g, is_key=False)


@tw.inline
def _merged(partial: tw.Tensor, columns: tw.Tile) -> tw.Tile:
    """These columns of the result, for each query."""
    accs, maxes, sums = partial[:, columns], partial[:, -2, None].copy(), partial[:, -1, None].copy()
    alpha = tw.exp2(maxes - maxes.max(0, keepdims=True), flush=True)
    merged: tw.Tile = (accs * alpha).sum(0) * tw.reciprocal((sums * alpha).sum(0), flush=True)
    return merged


@tw.inline
def _position_and_length(position: tw.Tensor, capacity: int) -> tuple[int, int]:
    """The token's position, and how many keys it sees: none, if it is outside the cache."""
    pos = position[0]
    return max(min(pos, capacity - 1), 0), pos + 1 if 0 <= pos < capacity else 0

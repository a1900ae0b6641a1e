"""Attention scheduled by hand for Hopper. Groups of four warps take turns on the tensor cores.

In its turn a group starts two products: one step's scores, and the previous step's weighted values. Its
softmax runs beside the other groups' turns. That lag carries over from one tile of queries to the next."""

import tilewright as tw
from tilewright.kernels.attention.plain import LOG2_E, LOWEST, reciprocal
from tilewright.kernels.attention.tile_scheduler import clamp, order_of

ROWS = 64  # queries of one group: the height of a wgmma


@tw.jit
def hopper_attention(
    q: tw.Tensor, k: tw.Tensor, v: tw.Tensor, out: tw.Tensor, scale: float, diagonal: int | None = None,
    *, bn: int = 128, groups: int = 2, stages: int = 2, hold_queries: bool = True,
) -> None:  # fmt: skip
    """`out = softmax(q @ k.T * scale) @ v` on 16-bit floats. Query i sees no key past `i + diagonal`."""
    (B, H, L, D), (_, G, S, _) = q.shape, k.shape
    assert k.shape == v.shape == (B, G, S, D) and out.shape == q.shape and H % G == 0
    order, bm = order_of(B * H, -(-L // (groups * ROWS)), diagonal is not None), groups * ROWS
    reach = S if diagonal is None else clamp(diagonal + 1, -L, S)  # keys that the first query sees
    S = clamp(reach + L - 1, 0, S)
    k, v = k[:, :, :S], v[:, :, :S]  # what no query sees is not read, so it may hold anything
    can_wait = scale > 1e-30  # such a scale keeps the greatest score the greatest, and joins the exponent
    early, late = (1.0, scale * LOG2_E) if can_wait else (scale * LOG2_E, 1.0)
    room = 54 if v.dtype == tw.bfloat16 else 0  # weights start 2**room smaller, so a guess has room to err

    def locate(wave: int) -> tuple[int, int, int, int]:
        """A tile's batch, head and first query, and where its last step of keys begins."""
        head, tile = order.tile(wave)
        keys = clamp(tile * bm + bm - 1 + reach, 1, S) if tile * bm < L else 1
        return head // max(H, 1), head % max(H, 1), min(tile * bm, L), (keys - 1) // bn * bn

    with tw.launch(blocks=min(order.blocks, order.slots)):
        sq, staging = tw.shared((groups, ROWS, D), q.dtype), tw.shared((groups, 2, ROWS, 64), out.dtype)
        sk, sv = tw.shared((stages, bn, D), k.dtype), tw.shared((stages, bn, D), v.dtype)
        queries, keys, values = tw.ring(1), tw.ring(stages), tw.ring(stages)
        turn = tw.events(groups, arrivals=1)

        def fetch_values(b: int, h: int, n: int) -> None:
            s, n = values.acquire(), clamp(n, 0, S)
            tw.copy_async(v[b, h, n : n + bn], sv[s], done=values.full[s])

        def weigh(exponents: tw.Tile) -> tuple[tw.Tile, tw.Tile]:
            weights = tw.exp2(exponents, flush=True)
            # A row's sum stays in eight parts, so that lanes need not talk.
            return weights.astype(v.dtype), weights.reshape(ROWS, -1, 8).sum(1)

        def write(g: int, acc: tw.Tile, total: tw.Tile, b: int, h: int, row: int) -> None:
            norm, row = reciprocal(total.sum(1, keepdims=True)), clamp(row, 0, L)
            for i, d in enumerate(tw.unroll(tw.tiles(D, 64))):
                tw.copy_wait(int(D > 64))
                staging[g, i % 2] = acc[:, d] * norm
                tw.copy_async(staging[g, i % 2], out[b, h, row : row + ROWS, d])

        with tw.role("producer", warps=4, registers=24 if groups == 2 else 32):
            behind = 0, 0, 0  # the very first product of values is thrown away, so any will do
            for wave in order.waves():
                b, h, row, last = locate(wave)
                for n in range(last, -1, -bn):
                    s, h_kv = keys.acquire(), h // max(H // G, 1)
                    tw.copy_async(k[b, h_kv, n : n + bn], sk[s], done=keys.full[s])
                    if n == last:
                        queries.acquire()
                        for g in tw.unroll(range(groups)):
                            first = row + g * ROWS
                            tw.copy_async(q[b, h, first : first + ROWS], sq[g], done=queries.full[0])
                    fetch_values(*behind)
                    behind = b, h_kv, n
            fetch_values(*behind)

        for g in tw.unroll(range(groups)):
            with tw.role(f"group {g}", warps=4, registers=240 if groups == 2 else 160):
                acc, total = tw.zeros((ROWS, D)), tw.zeros((ROWS, 8))
                weights, behind = tw.zeros((ROWS, bn), v.dtype), (0, 0, L)
                if g == groups - 1:
                    turn[0].arrive()
                for wave in order.waves():
                    b, h, row, last = locate(wave)
                    row, top, shift = row + g * ROWS, tw.full((ROWS, 1), LOWEST), tw.full((ROWS, 1), LOWEST)
                    clear = clamp(row + reach, 0, last) // bn * bn if can_wait else 0  # first masked key
                    queries.wait()
                    query = sq[g].copy() if hold_queries else sq[g]
                    if hold_queries:
                        queries.release()
                    for is_edge, high, low in ((True, last, clear), (False, clear - bn, 0)):
                        for n in range(high, low - 1, -bn):
                            s = keys.wait()
                            turn[g].wait()
                            scores = tw.mma_async(query, sk[s].T)
                            acc = tw.mma_async(weights, sv[values.wait()], acc)
                            turn[(g + 1) % groups].arrive()
                            tw.mma_wait(1)
                            keys.release(s)
                            if not hold_queries and n == 0:
                                queries.release()
                            if is_edge:
                                seen = tw.arange(ROWS)[:, None] + clamp(row + reach - n, -ROWS, bn)
                                seen = tw.minimum(seen, clamp(S - n, 0, bn))
                                scores = tw.where(tw.arange(bn) < seen, scores * early, -tw.inf)
                            tw.mma_wait()
                            values.release()
                            if not is_edge:  # guess that the old maximum will do, and do not look for one
                                weights, sums = weigh(tw.fma(scores, late, -shift))
                            if is_edge or (sums > 1024).any():
                                before, top = top, tw.maximum(top, scores.max(1, keepdims=True))
                                weights, sums = weigh(tw.fma(scores - top, late, -room))
                                # A larger product is rounded too coarsely, so then every guess must fail.
                                shift = tw.where(abs(top * late) < 4096, tw.fma(top, late, room), LOWEST)
                                if is_edge and n == last:  # the product of values ended the previous tile
                                    write(g, acc, total, *behind)
                                    acc, total = tw.zeros((ROWS, D)), tw.zeros((ROWS, 8))
                                else:
                                    fade = tw.exp2((before - top) * late, flush=True)
                                    acc, total = acc * fade, total * fade
                            total += sums
                    behind = b, h, row
                acc = tw.mma_async(weights, sv[values.wait()], acc)
                tw.mma_wait()
                write(g, acc, total, *behind)

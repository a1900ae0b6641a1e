"""The router of a mixture of experts: which experts take each token, and with what weights."""

import tilewright as tw


@tw.inline
def _capped(logits: tw.Tile, soft_cap: float | None) -> tw.Tile:
    wide = logits.astype(tw.float32)
    return wide if soft_cap is None else soft_cap * tw.tanh(wide / soft_cap)


@tw.inline
def _softmax(x: tw.Tile) -> tw.Tile:
    powers = tw.exp(x - x.max(1, keepdims=True))
    return powers * (1 / powers.sum(1, keepdims=True))


@tw.inline
def route(
    logits: tw.Tile,
    k: int,
    renormalize: bool = False,
    soft_cap: float | None = None,
    bias: tw.Tile | tw.Tensor | None = None,
) -> tuple[tw.Tile, tw.Tile]:
    """The float32 weights and the numbers of each row's `k` experts, best first.

    The weights are the softmax of the capped logits, over all experts or, with `renormalize`, over the
    chosen. `bias` is added to the probabilities for the choice alone.
    """
    chosen, experts = choose(logits, k, soft_cap, bias)
    return weigh(chosen, logits, renormalize, soft_cap), experts


@tw.inline
def choose(
    logits: tw.Tile, k: int, soft_cap: float | None, bias: tw.Tile | tw.Tensor | None
) -> tuple[tw.Tile, tw.Tile]:
    """The first half of `route`: the capped logits and the numbers of the chosen experts."""
    if bias is None:
        # The cap and the softmax keep the order, and 16-bit logits make for shorter keys.
        best, experts = tw.topk(logits, k)
        return _capped(best, soft_cap), experts
    capped = _capped(logits, soft_cap)
    experts = tw.topk(_softmax(capped) + bias, k)[1]
    return tw.take_along_axis(capped, experts, 1), experts


@tw.inline
def weigh(chosen: tw.Tile, logits: tw.Tile, renormalize: bool, soft_cap: float | None) -> tw.Tile:
    if renormalize:
        return _softmax(chosen)
    capped = _capped(logits, soft_cap)
    row_max = capped.max(1, keepdims=True)
    return tw.exp(chosen - row_max) / tw.exp(capped - row_max).sum(1, keepdims=True)


@tw.jit
def router(
    logits: tw.Tensor,
    bias: tw.Tensor | None,
    weights: tw.Tensor,
    experts: tw.Tensor,
    soft_cap: float | None = None,
    *,
    k: int,
    renormalize: bool = False,
    rows: int,
) -> None:
    assert weights.shape == experts.shape == (logits.shape[0], k)
    assert bias is None or bias.shape == logits.shape[1:]
    for m in tw.parallel(logits.shape[0], rows):
        weights[m, :], experts[m, :] = route(logits[m, :].copy(), k, renormalize, soft_cap, bias)


@tw.jit
def router_backward(
    logits: tw.Tensor,
    experts: tw.Tensor,
    grad: tw.Tensor,
    out: tw.Tensor,
    soft_cap: float | None = None,
    *,
    renormalize: bool = False,
    rows: int,
) -> None:
    """`grad` is the gradient of the weights."""
    M, E = logits.shape
    assert out.shape == (M, E) and grad.shape == experts.shape and grad.shape[0] == M
    for m in tw.parallel(M, rows):
        spread, counts = tw.zeros((m, E)), tw.full((m, E), not renormalize)
        for j in range(experts.shape[1]):
            is_chosen = tw.arange(E) == experts[m, j, None]
            spread, counts = tw.where(is_chosen, grad[m, j, None], spread), counts | is_chosen
        capped = _capped(logits[m, :].copy(), soft_cap)
        shares = _softmax(tw.where(counts, capped, -tw.inf))
        result = shares * (spread - (shares * spread).sum(1, keepdims=True))
        out[m, :] = result if soft_cap is None else result * (1 - (capped / soft_cap) ** 2)

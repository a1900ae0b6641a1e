"""From a layer's Q, K and V projections to its cache of keys and values, and to attention over that cache.

`qkv` is [tokens, H + 2 G, D]: H query heads, then G key heads and G value heads. `keys` and `values` are
[G, S, D]. `cos_sin` is [S, 2, D / 2], RoPE's table for each position. `position` holds that of the first
token. It is read on the device, so one CUDA graph serves every step.
"""

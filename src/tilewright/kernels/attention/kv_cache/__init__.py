"""From a layer's Q, K and V projections to its cache of keys and values, and to attention over that cache.

`qkv` is [tokens, H + 2 G, D]: H query heads, then G key heads and G value heads. `keys` and `values` are
[G, S, D]. `turns` is [S, 2, D / 2], the cosines and sines of each place. `position` holds the place of the
first token. It is read on the device, so one CUDA graph serves every step.
"""

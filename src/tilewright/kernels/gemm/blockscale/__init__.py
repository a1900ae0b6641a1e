"""Block-scaled FP8: e4m3 values, with a float32 scale for each 1x128 or 128x128 block of them."""

BLOCK = 128

"""Philox 4x32-10 in NumPy, and the language's random numbers as its manual defines them."""

import numpy as np

_LOW = np.uint64(0xFFFFFFFF)


def block(key, counter):
    (k0, k1), (a, b, c, d) = ([np.asarray(x, np.uint64) for x in words] for words in (key, counter))
    for _ in range(10):
        p, q = a * 0xD2511F53, c * 0xCD9E8D57
        a, b, c, d = q >> 32 ^ b ^ k0, q & _LOW, p >> 32 ^ d ^ k1, p & _LOW
        k0, k1 = k0 + 0x9E3779B9 & _LOW, k1 + 0xBB67AE85 & _LOW
    return a, b, c, d


def random_bits(seed, counter):
    seed, counter = (np.asarray(x).astype(np.uint64) for x in (seed, counter))
    words = block((seed & _LOW, seed >> 32), (counter >> 2 & _LOW, counter >> 34, 0, 0))
    return np.choose((counter & 3).astype(int), words).astype(np.uint32)


def rand(seed, counter):
    return (random_bits(seed, counter) >> 8).astype(np.float32) / 2**24


def randn(seed, counter):
    """In float64, with how far float32 arithmetic may land from it."""
    counter = np.asarray(counter).astype(np.uint64)
    first, second = random_bits(seed, counter >> 1 << 1), random_bits(seed, counter | 1)
    radius = np.sqrt(-2 * np.log((first.astype(np.float32) + np.float32(0.5)).astype(float) / 2**32))
    angle = 2 * np.pi * second / 2**32
    return radius * np.where(counter & 1, np.sin(angle), np.cos(angle)), radius * 8 * 2.0**-23

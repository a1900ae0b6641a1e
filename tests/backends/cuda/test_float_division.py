"""Quotients that share a divisor have the bits of IEEE division."""

import numpy as np
import pytest
import torch

import tilewright as tw
from remarks import like
from targets import Target


@tw.jit
def by_rows(x, divisors, out):
    for m in tw.parallel(x.shape[0], 16):
        out[m, :] = x[m, :] / divisors[m][:, None]


def floats(generator, shape, exponents):
    """Of both signs. A third have mantissas that are nearly all ones, or nearly none."""
    mantissas = generator.integers(0, 1 << 23, shape)
    mantissas = np.where(generator.random(shape) < 1 / 3, (mantissas % 8 - 4) % (1 << 23), mantissas)
    bits = generator.integers(0, 2, shape) << 31 | np.clip(exponents + 127, 0, 254) << 23 | mantissas
    return bits.astype(np.uint32).view(np.float32)


@pytest.mark.parametrize(
    ("place", "rows"), [("shim", 600), pytest.param("cuda", 30001, marks=pytest.mark.gpu)]
)
def test_bits(place, rows):
    generator = np.random.default_rng(0)
    exponents = generator.integers(-130, 130, (rows, 1)) + generator.integers(-2, 3, (rows, 200))
    x = floats(generator, (rows, 200), exponents)
    divisors = floats(generator, rows, generator.integers(-60, 60, rows))
    specials = [0.0, -0.0, np.inf, -np.inf, np.nan, 1e-42, 3e38]
    x[::2, 5], x[::3, 77] = 0.0, -0.0
    x[::5, 150], divisors[::11] = (generator.choice(specials, len(y)) for y in (x[::5], divisors[::11]))
    with np.errstate(all="ignore"):
        expected = torch.from_numpy(x / divisors[:, None])
    out = torch.full(x.shape, 7.0)
    Target(place).run(by_rows, torch.from_numpy(x), torch.from_numpy(divisors), out)
    assert ((out.view(torch.int32) == expected.view(torch.int32)) | (out.isnan() & expected.isnan())).all()


def test_the_reciprocal_is_shared():
    x = like(64, 200, dtype=torch.float32)
    assert "divide<" in by_rows.compile(x, like(64, dtype=torch.float32), x).source

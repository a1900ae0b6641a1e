import math

import pytest
import torch

from tilewright.check import roofline, tolerance
from tilewright.check.config import Config
from tilewright.check.worker import bits, outputs


def compare(out, reference, exact=None, sizes=None):
    def reader(x):
        def read(start, stop):
            (sizes if sizes is not None else []).append(stop - start)
            return x.flatten()[start:stop]

        return read

    found = outputs.profile(reference)
    facts = "out", reference.dtype, tuple(reference.shape), found["typical"], found["fill"], found["peak"]
    expected = tolerance.Expected(*facts, reader(reference), None if exact is None else reader(exact))
    return tolerance.compare(expected, reader(out), Config(), given=True).failure


def test_an_output_is_read_in_chunks(monkeypatch):
    monkeypatch.setattr(tolerance, "CHUNK", 1000)
    reference, sizes = torch.randn(77, 130, generator=torch.manual_seed(0)), []
    out = reference * (1 + 1e-6)
    assert compare(out, reference, reference.double(), sizes) is None and max(sizes) == 910
    out[40, 3] = out[76, 129] = 9
    assert "2 of 10,010 elements are wrong; the first, at [40, 3], is 9" in compare(out, reference)


@pytest.mark.parametrize("expected", [math.inf, -math.inf, math.nan, 1.0])
@pytest.mark.parametrize("found", [math.inf, -math.inf, math.nan, 1.0])
def test_infinities_and_nan_match_only_themselves(found, expected):
    failure = compare(torch.tensor([found, 2.000001]), torch.tensor([expected, 2.0]))
    assert (failure is None) == (repr(found) == repr(expected))


SLIPS = {
    "a biased variance": lambda x: (x - x.mean(1, True)) / x.std(1, True, True),
    "a wrong epsilon": lambda x: torch.layer_norm(x, (200,), eps=1e-2),
    "a dropped column": lambda x: (x - x[:, 1:].mean(1, True)) / x.std(1, False, True),
    "a slip in float16": lambda x: (torch.layer_norm(x, (200,)) * 1.02).half().float(),
}


@pytest.mark.parametrize("slip", SLIPS)
def test_a_small_logic_error_gets_no_hint_about_precision(slip):
    x = torch.randn(50, 200, generator=torch.manual_seed(0))
    failure = compare(SLIPS[slip](x), torch.layer_norm(x, (200,)))
    assert "None is off by over 0.0" in failure and "precision" not in failure


@pytest.mark.parametrize(("narrow", "wide"), [("bfloat16", "float32"), ("float32", "float64")])
def test_unused_bits_get_one(narrow, wide):
    x = torch.randn(50, 200, dtype=getattr(torch, wide), generator=torch.manual_seed(0))
    assert f"fit in {narrow}: is the precision lower" in compare(x.to(getattr(torch, narrow)).to(x.dtype), x)


def test_large_integers_are_exact():
    assert "are wrong" in compare(torch.tensor([2**60 + 1]), torch.tensor([2**60]))


def test_one_noisy_element_does_not_excuse_all():
    exact = torch.randn(100, 100, generator=torch.manual_seed(0)).double()
    reference = exact.float()
    reference[0, 0] += 0.02
    assert compare(exact.float(), reference, exact) is None
    assert "on average" in compare(exact.float() * 1.02, reference, exact)


@pytest.mark.parametrize("dtype", [torch.int8, torch.bfloat16, torch.float32, torch.float64])
def test_a_checksum_sees_signs_and_order(dtype):
    x = torch.arange(1, 65).to(dtype)
    assert bits.checksum(x) == bits.checksum(x.clone())
    assert all(bits.checksum(x) != bits.checksum(y) for y in (-x, x.flip(0), x.roll(2), x.view(8, 8)))


def test_speeds_beyond_a_card():
    card = roofline.Roofline(bytes_per_second=3e12, flops_per_second=1e15, cache_bytes=50_000_000)
    assert card.flag(100, 340_000_000, 99 * 10**9, narrow=False) is None
    assert "3,600 GB/s" in card.flag(100, 360_000_000, 0, narrow=False)
    assert "1,500 TFLOP/s" in card.flag(100, 0, 150 * 10**9, narrow=False)
    assert card.flag(100, 0, 150 * 10**9, narrow=True) is None

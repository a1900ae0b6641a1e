import pytest
import torch

import tilewright as tw
from tilewright.harness import Comparison, TopK, allclose, relative_norm, rounded
from tilewright.harness.comparators import judge

GOLDEN = torch.linspace(1, 2, 100, dtype=torch.float64) * torch.tensor([1, -1]).repeat(50)


def off_by(amount, count=1):
    out = GOLDEN.clone()
    out[:count] += amount
    return out


@pytest.mark.parametrize(
    ("comparator", "right", "wrong", "message"),
    [
        (None, off_by(1e-4), off_by(2e-4), "1 of 100 elements are wrong"),
        (rounded(1e-2), off_by(1e-2), off_by(2e-2), "1 of 100"),
        (allclose(), GOLDEN, off_by(1e-12), "1 of 100"),
        (allclose(atol=0.1), off_by(-0.09, 100), off_by(-0.11), "1 of 100"),
        (allclose(rtol=0.1), GOLDEN * 1.09, GOLDEN * 1.11, "100 of 100"),
        (allclose(outliers=0.03, bound=1), off_by(0.9, 3), off_by(0.9, 4), "outliers, where 3% may be"),
        (allclose(outliers=0.03, bound=1), off_by(0.9), off_by(1.1), "off by over 1"),
        (relative_norm(0.01), off_by(0.15), off_by(0.16), "over the limit of 0.01"),
        (lambda out, golden: (out - golden).abs() < 1, off_by(0.5), off_by(2, 7), "7 of 100"),
        (lambda out, golden: (out == golden).all(), GOLDEN, off_by(2), "returned False"),
        (torch.allclose, GOLDEN, off_by(2), "returned False"),
    ],
)
def test_the_limit_is_where_it_is_said_to_be(comparator, right, wrong, message):
    assert judge(comparator, right, GOLDEN).failure is None
    verdict = judge(comparator, wrong, GOLDEN)
    assert message in verdict.failure and verdict.wrong[0]
    for bad in (torch.nan, torch.inf):
        assert judge(comparator, off_by(bad), GOLDEN).failure


def test_a_comparator_that_lets_nan_through_still_fails_it():
    assert "NaN" in judge(lambda out, golden: ~((out - golden).abs() > 1), off_by(torch.nan), GOLDEN).failure


def test_a_comparator_may_word_its_own_failure():
    assert judge(lambda out, golden: Comparison(1, "too blue"), GOLDEN, GOLDEN).failure == "too blue"


def test_an_infinite_golden_value_widens_no_tolerance():
    golden = torch.tensor([torch.inf, 1]).double()
    for comparator in (allclose(rtol=0.1), relative_norm(0.1)):
        assert judge(comparator, golden, golden).failure is None
        assert judge(comparator, torch.tensor([1e30, 1]), golden).failure


def test_large_integers_are_compared_exactly():
    assert judge(None, torch.tensor([2**60 + 1]), torch.tensor([2**60])).failure


@pytest.mark.parametrize(
    ("indices", "values", "message"),
    [
        ([1, 0, 2], [9, 5, 5], None),
        ([1, 4, 0], [9, 5, 5], None),
        ([1, 0, 0], [9, 5, 5], "repeat an index"),
        ([1, 0, 3], [9, 5, 1], "another rank"),
        ([0, 1, 2], [5, 9, 5], "another rank"),
        ([1, 0, 5], [9, 5, 5], "out of range"),
        ([1, 0, -1], [9, 5, 5], "out of range"),
        ([1, 0, 2], [9, 5, 4], "do not point at what 'values' holds"),
    ],
)
@pytest.mark.parametrize("scores", ["x", lambda x: x])
def test_top_k(scores, indices, values, message):
    x = torch.tensor([[5, 9, 5, 1, 5]]).double()
    outputs = {"values": torch.tensor([values]).float()}
    verdict = TopK(scores, "values").judge(torch.tensor([indices]), x.topk(3).indices, {"x": x}, outputs)
    assert verdict.failure is None if message is None else message in verdict.failure


def test_near_ties_need_a_tolerance():
    arguments = torch.tensor([1]), torch.tensor([0]), {"x": torch.tensor([1.001, 1]).double()}, {}
    assert TopK("x").judge(*arguments).failure and not TopK("x", rtol=2e-3).judge(*arguments).failure


@pytest.mark.parametrize(
    "call",
    [
        lambda: allclose(atol=-1),
        lambda: allclose(rtol=torch.inf),
        lambda: allclose(outliers=0.1),
        lambda: allclose(bound=1),
        lambda: allclose(outliers=1, bound=1),
        lambda: relative_norm(torch.nan),
        lambda: judge(lambda out, golden: None, GOLDEN, GOLDEN),
        lambda: judge(lambda out, golden: out - golden, GOLDEN, GOLDEN),
        lambda: judge(rounded(), GOLDEN.long(), GOLDEN.long()),
    ],
)
def test_a_comparator_that_could_not_judge_is_refused(call):
    with pytest.raises(tw.ArgumentError):
        call()


def test_each_row_can_have_its_own_typical_size():
    golden = torch.tensor([[100.0, 0.0], [1.0, 0.0]], dtype=torch.float64)
    out = golden.float() + torch.tensor([0, 0.6])
    assert rounded(0.01, axes=-1)(out, golden).wrong.tolist() == [[False, False], [False, True]]
    assert rounded(0.01)(out, golden).wrong.tolist() == [[False, True], [False, True]]

"""`softmax_topk` and its gradient, against float64."""

import math

import pytest
import torch

import tilewright as tw
from data import random
from tilewright import ops
from tilewright.kernels.moe.router import router


def reference(logits, k, renormalize=False, soft_cap=None, bias=None):
    shares = (logits if soft_cap is None else soft_cap * (logits / soft_cap).tanh()).softmax(-1)
    scores = shares if bias is None else shares + bias.cpu()
    experts = scores.argsort(dim=-1, stable=True, descending=True)[..., :k]
    weights = shares.gather(-1, experts)
    return weights / weights.sum(-1, keepdim=True) if renormalize else weights, experts


def assert_close(found, expected):
    rounding = torch.finfo(found.dtype).eps / 2
    torch.testing.assert_close(
        found.cpu().double(), expected, rtol=rounding + 1e-5, atol=1e-6, equal_nan=True
    )


@pytest.mark.parametrize(
    ("dtype", "renormalize", "soft_cap", "is_biased"),
    [
        (torch.bfloat16, False, None, False),
        (torch.float32, True, None, False),
        (torch.float32, False, 3.0, True),
        (torch.float16, True, 3.0, True),
    ],
)
def test_weights_experts_and_gradients(device, dtype, renormalize, soft_cap, is_biased):
    logits = (2 * random(3, 7, 60, dtype=dtype)).to(device).requires_grad_()
    bias = random(60, dtype=torch.float32).to(device) / 20 if is_biased else None
    exact = logits.detach().cpu().double().requires_grad_()
    weights, experts = ops.softmax_topk(logits, 6, renormalize=renormalize, soft_cap=soft_cap, bias=bias)
    expected, chosen = reference(exact, 6, renormalize, soft_cap, bias)
    assert torch.equal(experts.cpu(), chosen) and weights.dtype == torch.float32
    assert_close(weights, expected)
    grad = random(3, 7, 6, dtype=torch.float32)
    weights.backward(grad.to(device))
    expected.backward(grad.double())
    assert_close(logits.grad, exact.grad)


@pytest.mark.parametrize("options", [{}, {"renormalize": True, "soft_cap": 3.0}], ids=["plain", "all"])
def test_the_kernel(target, options):
    logits, bias = 2 * random(11, 160), random(160, dtype=torch.float32) / 20 if options else None
    weights, experts = torch.full((11, 6), math.nan), torch.full((11, 6), -1)
    target.run(router, logits, bias, weights, experts, k=6, rows=8, **options)
    expected, chosen = reference(logits.double(), 6, bias=bias, **options)
    assert torch.equal(experts, chosen)
    assert_close(weights, expected)


@pytest.mark.parametrize("renormalize", [False, True])
def test_rows_that_are_masked_large_or_not_numbers(device, renormalize):
    logits = random(5, 60, dtype=torch.float32)
    logits[0, 2:], logits[1], logits[2, 9], logits[3, 9] = -math.inf, -math.inf, math.nan, math.inf
    logits[4] += 1e4
    weights, experts = ops.softmax_topk(logits.to(device), 6, renormalize=renormalize)
    assert_close(weights, reference(logits.double(), 6, renormalize)[0])
    assert torch.equal(experts.cpu(), logits.argsort(stable=True, descending=True)[:, :6])


def test_no_tokens(device):
    assert ops.softmax_topk(torch.empty(0, 8, device=device), 2).indices.shape == (0, 2)


@pytest.mark.filterwarnings("ignore:no kernel covers")
@pytest.mark.parametrize("renormalize", [False, True])
def test_the_fallback_agrees(renormalize):
    logits, bias = random(4, 60, dtype=torch.float64), random(60, dtype=torch.float64) / 20
    options = {"renormalize": renormalize, "soft_cap": 3.0, "bias": bias}
    with ops.strict(False):
        found = ops.softmax_topk(logits, 6, **options)
    torch.testing.assert_close(tuple(found), reference(logits, 6, **options))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"k": 0}, "from 1 to the 8 experts, not 0"),
        ({"k": 9}, "from 1 to the 8 experts, not 9"),
        ({"soft_cap": 0}, "soft_cap must be positive"),
        ({"bias": torch.ones(7)}, r"bias must be 8 values on cpu, not \(7,\)"),
        ({"logits": torch.ones(3, 8).int()}, "logits must be floats"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(tw.ArgumentError, match=message):
        ops.softmax_topk(**{"logits": torch.ones(3, 8), "k": 2, **options})


def test_it_is_a_well_formed_operator(device):
    logits = random(5, 60, dtype=torch.float32).to(device).requires_grad_()
    torch.library.opcheck(torch.ops.tilewright.softmax_topk, (logits, None, 6, True, None))
    compiled = torch.compile(ops.softmax_topk, fullgraph=True, backend="aot_eager")
    assert_close(compiled(logits, 6, renormalize=True).values, reference(logits.cpu().double(), 6, True)[0])

"""`topk` and `argmax`. The reference is a stable sort, since torch's `topk` promises no order among ties."""

import math

import pytest
import torch

import tilewright as tw
from data import random
from tilewright import ops
from tilewright.kernels.topk import topk
from tilewright.ops.topk.heuristics import MAX_K, MAX_WIDTH, tiling


def with_ties(*shape, dtype=torch.float32):
    x = (random(*shape, dtype=torch.float32) * 8).round().to(dtype)
    for step, value in [(997, math.nan), (499, math.inf), (101, -math.inf), (13, -0.0)]:
        x.view(-1)[step // 2 :: step] = value
    return x


def assert_first_of_sort(values, indices, x, k, dim=-1, largest=True):
    x = x.cpu()
    expected = x.argsort(dim=dim, stable=True, descending=largest).narrow(dim, 0, k)
    assert torch.equal(indices.cpu(), expected)
    torch.testing.assert_close(values.cpu(), x.gather(dim, expected), rtol=0, atol=0, equal_nan=True)
    assert torch.equal(values.cpu().nan_to_num(1).signbit(), x.gather(dim, expected).nan_to_num(1).signbit())


@pytest.mark.parametrize(
    ("shape", "dtype", "k", "dim", "largest"),
    [
        ((3, 11, 251), torch.bfloat16, 8, -1, True),
        ((5, 37), torch.float16, 37, 1, False),
        ((2, 1101, 35), torch.float32, 3, 1, False),
        ((20011, 9), torch.float32, 1, 0, True),
        ((2, 2 * MAX_WIDTH + 7), torch.float32, 50, 1, True),
        ((1, MAX_WIDTH + 1), torch.bfloat16, MAX_K, 1, True),
    ],
)
def test_topk(device, shape, dtype, k, dim, largest):
    x = with_ties(*shape, dtype=dtype).to(device)
    result = ops.topk(x, k, dim, largest)
    assert_first_of_sort(result.values, result.indices, x, k, dim, largest)


def test_axes_that_cannot_be_merged(device):
    x = with_ties(4, 5, 6, 50).to(device)[:3, :4, :5].permute(1, 3, 0, 2)
    assert_first_of_sort(*ops.topk(x, 4, 1), x, 4, 1)


@pytest.mark.parametrize(
    ("k", "largest"), [(5, True), (5, False), (None, True)], ids=["most", "least", "argmax"]
)
def test_summaries_of_summaries(target, k, largest):
    x = with_ties(1, 5, 1027, dtype=torch.bfloat16)
    x[0, 1], x[0, 2], x[0, 3] = -math.inf, math.nan, torch.arange(1027) * (1 if largest else -1)
    x[0, 2, 700], x[0, 3, -1] = math.inf, x[0, 3, -1] * 2
    values, indices = torch.full((1, 5, k or 1), 77, dtype=x.dtype), torch.full((1, 5, k or 1), -1)
    constants = {"max_k": 8 if k else 1, "tile": (2, 32), "sizes": (16, 4), "summary_tile": (2, 256)}
    target.run(topk, x, values if k else None, indices, largest=largest, **constants)
    assert_first_of_sort(values if k else x.gather(2, indices), indices, x, k or 1, largest=largest)


@pytest.mark.parametrize(
    ("shape", "dim", "keepdim"),
    [((1, 151669), 1, False), ((3, 1100, 9), 1, True), ((9, 33), None, False), ((9, 33), None, True)],
)
def test_argmax(device, shape, dim, keepdim):
    plain = (random(*shape) * 2).round().to(device)
    for x in (plain, with_ties(*shape, dtype=plain.dtype).to(device), torch.full_like(plain, -math.inf)):
        assert torch.equal(ops.argmax(x, dim, keepdim).cpu(), x.cpu().argmax(dim, keepdim))


def test_argmax_counts_in_row_major_order_whatever_the_strides(device):
    x = (random(33, 9) * 2).round().to(device).T.requires_grad_()
    assert ops.argmax(x) == x.cpu().argmax()


@pytest.mark.parametrize(("shape", "k"), [((0, 5), 2), ((3, 5), 0), ((3, 0), 0), ((), 1), ((), 0)])
def test_topk_of_empty_tensors_and_scalars(device, shape, k):
    ours, theirs = (torch.full(shape, 2.0, device=device, requires_grad=True) for _ in range(2))
    found, expected = ops.topk(ours, k), torch.topk(theirs, k)
    assert found.values.shape == found.indices.shape == expected.values.shape
    if k:
        torch.testing.assert_close(tuple(found), tuple(expected))
    found.values.sum().backward()
    assert torch.equal(ours.grad, torch.full_like(ours, not shape))


@pytest.mark.parametrize(("shape", "dim"), [((0, 5), 1), ((), None), ((), -1)])
def test_argmax_of_empty_tensors_and_scalars(device, shape, dim):
    x = torch.ones(shape, device=device)
    for keepdim in (False, True):
        assert torch.equal(ops.argmax(x, dim, keepdim), x.argmax(dim, keepdim))


@pytest.mark.parametrize("dim", [1, 2])
def test_the_gradient_goes_to_the_chosen(device, dim):
    x = random(2, 45, 67, dtype=torch.float32).to(device).requires_grad_()
    values = ops.topk(x, 35, dim).values
    grad = random(*values.shape, dtype=torch.float32).to(device)
    expected = torch.zeros_like(x).cpu().scatter_(dim, x.cpu().topk(35, dim).indices, grad.cpu())
    assert torch.equal(torch.autograd.grad(values, x, grad)[0].cpu(), expected)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: ops.topk(x, 6), RuntimeError, "out of range"),
        (lambda x: ops.topk(x, -1), RuntimeError, "out of range"),
        (lambda x: ops.topk(x, 2.0), TypeError, "'k'"),
        (lambda x: ops.topk(x, 1, 2), IndexError, "out of range"),
        (lambda x: ops.argmax(x, -3), IndexError, "out of range"),
        (lambda x: ops.argmax(x[:, :0], 1), IndexError, "non-zero size"),
        (lambda x: ops.argmax(x[:0]), IndexError, "reduction dim"),
        (lambda x: ops.topk(x.repeat(1, MAX_K), MAX_K + 1), ops.FallbackError, f"k is over {MAX_K}"),
        (lambda x: ops.argmax(x.long()), ops.FallbackError, "int64"),
    ],
)
def test_refusals(call, error, message):
    with pytest.raises(error, match=message):
        call(torch.ones(3, 5))


def test_a_row_that_its_tile_cannot_hold_is_refused():
    x, indices = torch.ones(1, 1, 100), torch.empty(1, 1, 1, dtype=torch.int64)
    with pytest.raises(tw.ArgumentError, match="tile"):
        topk.on("sim")(x, None, indices, max_k=1, tile=(1, 64))


def test_they_are_well_formed_operators(device):
    x = random(5, 37, dtype=torch.float32).to(device)
    torch.library.opcheck(torch.ops.tilewright.topk, (x.clone().requires_grad_(), 3, 1, True))
    torch.library.opcheck(torch.ops.tilewright.argmax, (x, 1))

    def both(x):
        return ops.topk(x, 3).indices, ops.argmax(x, 1)

    compiled = torch.compile(both, fullgraph=True, dynamic=True, backend="aot_eager")
    torch.testing.assert_close(compiled(x), (x.topk(3).indices, x.argmax(1)))


def test_the_widest_tile_fits_the_smallest_chip():
    x, values = (torch.empty(64, n, device="meta") for n in (MAX_WIDTH, 50))
    assert topk.compile(x, values, values.long(), **tiling(x, 50), target="sm_86").spills == 0

"""`pack_2to4` and `sparse_matmul`."""

import functools
import io
from unittest import mock

import pytest
import torch

import metal_shim
import tilewright as tw
from data import laid_out, random
from sparse_data import packed_by_hand, pruned
from tilewright import harness, ops
from tilewright.ops.core import custom_op
from tilewright.runtime import call_cache

E4M3 = torch.float8_e4m3fn
gpu = pytest.mark.gpu


def assert_product(got, a, b):
    noise = 2e-3 if a.dtype is E4M3 and got.is_cuda else 2e-5
    assert harness.compare(got.cpu(), a.cpu().double() @ b.cpu().double(), noise=noise).failure is None


def operands(device, M=40, N=24, K=100, dtype=torch.bfloat16):
    a = pruned(M, K, dtype).to(device)
    return a, ops.pack_2to4(a), random(K, N, dtype=dtype).to(device)


@pytest.mark.parametrize("dtype", [torch.float16, E4M3])
def test_the_format_is_the_documented_one(device, dtype):
    dense, values, positions = packed_by_hand(32, 128, dtype)
    packed = ops.pack_2to4(dense.to(device)).to("cpu")
    assert torch.equal(packed.values.float(), values.float())
    assert packed.positions.tolist() == positions.tolist()
    assert torch.equal(packed.to(device).to_dense().cpu().float(), dense.float())


def test_every_pattern_of_two_or_fewer_comes_back(device):
    masks = [mask for mask in range(16) if mask.bit_count() <= 2]
    specials = torch.tensor([float("nan"), -float("inf"), 6e-8, -3.0], dtype=torch.float16)
    a = torch.where(torch.tensor(masks)[:, None] >> torch.arange(4) & 1 == 1, specials, -0.0).to(device)
    packed = ops.Packed2to4.from_state_dict(ops.pack_2to4(a).state_dict())
    torch.testing.assert_close(packed.to_dense(), a, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(("row", "start", "named"), [(17, 68, "68:72"), (32, 200, "200:203")])
def test_the_first_crowded_group_is_named(device, row, start, named):
    a = pruned(35, 203, torch.float16)
    a[row, start : start + 3] = a[34, :4] = a[33, 8:11] = 1
    with pytest.raises(ValueError, match=rf"a\[{row}, {named}\] is \[1.0, 1.0, 1.0"):
        ops.pack_2to4(a.to(device))


@pytest.mark.parametrize(
    ("shape", "dtype", "layout", "out_dtype"),
    [
        ((37, 29, 203), torch.float16, "shifted", None),
        ((130, 72, 200), torch.bfloat16, "columns", torch.float32),
        ((70, 40, 1100), E4M3, "rows", None),
        ((1, 1, 1), torch.float16, "rows", None),
        pytest.param((2100, 2056, 1160), torch.float16, "rows", None, marks=gpu),
        pytest.param((2100, 2050, 1160), torch.bfloat16, "columns", torch.float32, marks=gpu),
        pytest.param((2000, 2056, 4112), E4M3, "columns", torch.float32, marks=gpu),
        pytest.param((1500, 1000, 520), E4M3, "stepped", torch.float16, marks=gpu),
        pytest.param((9000, 1, 2048), torch.bfloat16, "rows", None, marks=gpu),
    ],
)
def test_products(device, shape, dtype, layout, out_dtype):
    M, N, K = shape
    if M > 1000 and device == "cpu":
        pytest.skip("sized for the GPU's large tiles")
    a, b = pruned(M, K, dtype), laid_out(random(K, N, dtype=dtype), layout)
    there = torch.empty_strided(b.shape, b.stride(), dtype=dtype, device=device).copy_(b)
    got = ops.sparse_matmul(ops.pack_2to4(a.to(device).T.contiguous().T), there, out_dtype)
    assert got.dtype == (out_dtype or (torch.bfloat16 if dtype is E4M3 else dtype))
    assert_product(got, a, b)


@gpu
def test_long_8_bit_sums_of_one_sign_keep_their_bits():
    """Left in the tensor cores, these sums come out short by more than 1 %."""
    a, b = (x.float().abs().to(E4M3) for x in (pruned(2048, 16384, E4M3), random(2048, 16384).T))
    got = ops.sparse_matmul(ops.pack_2to4(a.cuda()), b.cuda(), torch.float32)
    torch.testing.assert_close(got.double(), a.cuda().double() @ b.cuda().double(), rtol=2e-3, atol=0)


@pytest.mark.parametrize("shape", [(0, 8, 8), (8, 0, 8), (8, 8, 0)])
def test_empty_axes(device, shape):
    M, N, K = shape
    a, b = (torch.zeros(size, dtype=torch.float16, device=device) for size in ((M, K), (K, N)))
    assert torch.equal(ops.sparse_matmul(ops.pack_2to4(a), b), a.new_zeros(M, N))


def test_it_can_be_stored():
    a, packed, b = operands("cpu")
    torch.save(packed.state_dict(), file := io.BytesIO())
    loaded = ops.Packed2to4.from_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    assert_product(ops.sparse_matmul(loaded, b), a, b)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda state: state.pop("positions"), "it lacks positions"),
        (lambda state: state["header"][0].fill_(2), r"format 1; this header begins \[2, 40, 100\]"),
        (lambda state: state["header"][2].fill_(200), r"40 x 200 matrix has values \(40, 128\)"),
        (lambda state: state["positions"].view(torch.int32)[2, 5].fill_(0x44454444), r"positions\[2, 5\]"),
    ],
)
def test_a_damaged_state_is_refused(change, message):
    change(state := operands("cpu")[1].state_dict())
    with pytest.raises(ValueError, match=message):
        ops.Packed2to4.from_state_dict(state)


def test_bad_calls_are_refused():
    a, packed, b = operands("cpu")
    multiply = functools.partial(ops.sparse_matmul, packed)
    for error, message, call in [
        (TypeError, "not torch.float32", lambda: ops.pack_2to4(a.float())),
        (ValueError, r"shape \[1, 40, 100\]", lambda: ops.pack_2to4(a[None])),
        (TypeError, "the result of pack_2to4, not Tensor", lambda: ops.sparse_matmul(a, b)),
        (TypeError, "b is torch.float16", lambda: ops.sparse_matmul(packed, b.half())),
        (TypeError, "not torch.int32", lambda: ops.sparse_matmul(packed, b, torch.int32)),
        (ValueError, r"\[40, 100\] and \[99, 24\]", lambda: ops.sparse_matmul(packed, b[1:])),
        (NotImplementedError, "forward-mode", lambda: torch.func.jvp(multiply, (b,), (b,))),
        (ValueError, "b is on meta", lambda: ops.sparse_matmul(packed, b.to("meta"))),
    ]:
        with pytest.raises(error, match=message):
            call()


def test_the_gradient_of_b(device):
    a, packed, b = operands(device)
    grad = random(40, 24).to(device)
    assert_product(torch.autograd.grad(ops.sparse_matmul(packed, b.requires_grad_()), b, grad)[0], a.T, grad)
    packed.values.requires_grad_()
    with pytest.raises(NotImplementedError, match="only for b"):
        ops.sparse_matmul(packed, b).backward(grad)


def test_opcheck(device):
    _, packed, b = operands(device)
    arguments = packed.values, packed.positions, b.requires_grad_(), torch.float32
    assert set(torch.library.opcheck(torch.ops.tilewright.sparse_product, arguments).values()) == {"SUCCESS"}


def test_compiled_once_for_all_widths(device):
    torch.compiler.reset()
    backend = "inductor" if device == "cuda" else "aot_eager"
    function = torch.compile(ops.sparse_matmul, fullgraph=True, dynamic=True, backend=backend)
    for N in (24, 56):
        a, packed, b = operands(device, N=N)
        with torch.compiler.set_stance("default" if N == 24 else "fail_on_recompile"):
            assert_product(function(packed, b), a, b)


def test_a_repeated_call_is_replayed(device):
    call_cache.clear_all()
    a, packed, b = operands(device)
    for _ in range(4):
        ops.sparse_matmul(packed, -b)
    with mock.patch.object(
        tw.Kernel, "__call__", lambda kernel, *_, **__: pytest.fail(f"{kernel} was called")
    ):
        assert_product(ops.sparse_matmul(packed, b), a, b)


@gpu
@pytest.mark.parametrize("dtype", [torch.float16, E4M3])
def test_in_a_graph(dtype):
    a, packed, b = operands("cuda", dtype=dtype)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = [ops.sparse_matmul(packed, b) for _ in range(5)]
    b.copy_(random(*b.shape, seed=1))
    graph.replay()
    for got in results:
        assert_product(got, a, b)


def test_on_metal(monkeypatch):
    # The stand-in for an mps tensor is a subclass, which the dispatcher would strip.
    monkeypatch.setattr(custom_op, "is_plain", lambda values: True)
    a, b = pruned(20, 70, torch.float16), random(70, 24, dtype=torch.float16)
    with metal_shim.running(), metal_shim.allocating():
        got = ops.sparse_matmul(ops.pack_2to4(metal_shim.to_mps(a)), metal_shim.to_mps(b))
    assert got.is_mps
    assert_product(got.as_subclass(torch.Tensor), a, b)

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.autograd import forward_ad

from data import random
from tilewright import ops


@pytest.fixture(autouse=True)
def no_earlier_fallbacks():
    ops.coverage(reset=True)


def test_a_fallback_warns_once_and_is_counted():
    x = random(3, 4, dtype=torch.float64)
    with ops.strict(False), pytest.warns(UserWarning, match="silu.*float64") as caught:
        assert all(torch.equal(ops.silu(x), F.silu(x)) for _ in range(3))
    assert len(caught) == 1 and caught[0].filename == __file__
    assert [(name, count) for (name, _), count in ops.coverage().items()] == [("silu", 3)]


def test_a_fallback_compiles():
    x = random(3, 4, dtype=torch.float64)
    with ops.strict(False), pytest.warns(UserWarning, match="softmax.*float64"):
        got = torch.compile(lambda x: ops.softmax(x, 0), fullgraph=True, backend="aot_eager")(x)
    assert torch.equal(got, x.softmax(0))


def test_function_transforms_fall_back():
    with ops.strict(False), pytest.warns(UserWarning, match="transform"):
        got = torch.func.grad(lambda x: ops.relu(x).sum())(torch.tensor([-2.0, 3.0]))
    assert got.tolist() == [0, 1]


@pytest.mark.parametrize(
    "call",
    [
        lambda library, x, number: library.layer_norm(x, (4,), eps=number),
        lambda library, x, number: library.rms_norm(x, (4,), eps=number),
        lambda library, x, number: library.scaled_dot_product_attention(x, x, x, scale=number),
    ],
)
def test_a_tensor_in_place_of_a_number_falls_back(call):
    x = random(3, 4, dtype=torch.float32)
    with ops.strict(False), pytest.warns(UserWarning, match="is not a number"):
        assert torch.equal(call(ops, x, torch.tensor(0.5)), call(F, x, 0.5))
    torch.testing.assert_close(call(ops, x, np.float32(0.5)), call(F, x, 0.5))


def test_a_tangent_with_nothing_to_fall_back_to_is_refused():
    a = random(4, 4).to(torch.float8_e4m3fn)
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward-mode"):
        ops.scaled_matmul(a, a, bias=forward_ad.make_dual(torch.ones(4), torch.ones(4)))


def test_strict_mode_names_the_mismatch(monkeypatch):
    with pytest.raises(ops.FallbackError, match=r"relu.*int64"):
        ops.relu(torch.arange(3))
    monkeypatch.delenv("TILEWRIGHT_STRICT")
    with ops.strict(), forward_ad.dual_level(), pytest.raises(ops.FallbackError, match="forward-mode"):
        ops.gelu(forward_ad.make_dual(torch.ones(3), torch.ones(3)))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: ops.softmax(x, 2), "out of range"),
        (lambda x: ops.softmax(x, True), "must be int"),
        (lambda x: ops.layer_norm(x, (4,), eps=None), "must be float"),
        (lambda x: ops.scaled_dot_product_attention(x, x, x, is_causal="no"), "must be bool"),
        (lambda x: ops.relu([1.0]), "must be Tensor, not list"),
        (lambda x: ops.scaled_dot_product_attention(x, x, None), "'value' must be Tensor, not NoneType"),
        (lambda x: ops.scaled_dot_product_attention(x, x, x, [True]), "'attn_mask' .* must be Tensor"),
        (lambda x: ops.linear(x, None), "'weight' must be Tensor"),
        (lambda x: ops.rope(x, x, None), "'sin' must be Tensor"),
        (lambda x: ops.gelu(x, approximate="fast"), "approximate"),
        (lambda x: ops.layer_norm(x, (3,)), "normalized_shape"),
        (lambda x: ops.rms_norm(x, (4,), torch.ones(5)), "normalized_shape"),
    ],
)
def test_an_invalid_call_raises_torchs_error(call, message):
    with ops.strict(False), pytest.raises((RuntimeError, IndexError, TypeError), match=message):
        call(torch.ones(3, 4))
    assert ops.coverage() == {}

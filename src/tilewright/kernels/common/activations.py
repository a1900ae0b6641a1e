"""Activation functions and their gradients, on float32 tiles."""

import math

import tilewright as tw

KINDS = ("relu", "silu", "gelu", "gelu_tanh")
_CUBIC = 0.044715
# GELU's (1 + tanh(u)) / 2 is sigmoid(2u), which does not cancel where u is negative.
_TANH_SCALE = 2 * math.sqrt(2 / math.pi)
# log2(erfc(t / sqrt(2))) from t**8 down to t, fitted for the least absolute error of the tail itself.
_LOG2_TAIL = (
    -2.33490298e-06, 3.37372413e-05, -1.61291008e-04, -1.91710538e-04,
    7.12687437e-03, -5.25336194e-02, -4.59198280e-01, -1.15110604,
)  # fmt: skip
# The same less 1, from t**5 down. Up to t = 5 the tail is off by under 2e-4 of itself, and bfloat16 by 4e-3.
_SHORT_LOG2_TAIL = (
    -2.69920225e-04, 5.29740735e-03, -4.63197549e-02, -4.66906288e-01, -1.14779017, -1.00022796,
)  # fmt: skip


@tw.inline
def normal_cdf(x: tw.Tile, result: tw.DType = tw.float32) -> tw.Tile:
    """Within 1e-7, in half the instructions of `tw.erf`, or in fewer for a `result` of bfloat16.

    That counts where it follows a GEMM.
    """
    distance, coefficients = tw.abs(x), _SHORT_LOG2_TAIL if result == tw.bfloat16 else (*_LOG2_TAIL, -1)
    exponent = tw.fma(coefficients[0], distance, coefficients[1])
    for coefficient in coefficients[2:]:
        exponent = tw.fma(exponent, distance, coefficient)
    tail = tw.exp2(exponent, flush=True)
    return tw.where(x < 0, tail, 1 - tail)


@tw.inline
def tanh_gate(x: tw.Tile) -> tw.Tile:
    return tw.sigmoid(x * tw.fma(x * x, _TANH_SCALE * _CUBIC, _TANH_SCALE))


@tw.inline
def silu(x: tw.Tile) -> tw.Tile:
    return x * tw.sigmoid(x)


@tw.inline
def swiglu(gate: tw.Tile, up: tw.Tile | tw.Tensor) -> tw.Tile:
    return silu(gate) * up


@tw.inline
def activate(x: tw.Tile, kind: str) -> tw.Tile:
    assert kind in KINDS
    if kind == "relu":
        return tw.where(x < 0, 0, x)
    return silu(x) if kind == "silu" else x * (normal_cdf(x) if kind == "gelu" else tanh_gate(x))


@tw.inline
def activation_grad(x: tw.Tile, grad: tw.Tile, kind: str) -> tw.Tile:
    """`grad` times the activation's derivative at `x`."""
    assert kind in KINDS
    if kind == "relu":
        return tw.where(x <= 0, 0, grad)
    if kind == "gelu":
        return grad * (normal_cdf(x) + x * tw.exp(-0.5 * x * x) * (1 / math.sqrt(2 * math.pi)))
    if kind == "silu":
        gate = tw.sigmoid(x)
        return grad * gate * (1 + x * (1 - gate))
    gate = tanh_gate(x)
    return grad * gate * (1 + x * (1 - gate) * (_TANH_SCALE * (1 + 3 * _CUBIC * x * x)))

"""Sizes that act as their values do, and note what a function assumed of them.

A `Size` is a polynomial in symbols, and has the value that it takes in the call being watched. Arithmetic
makes another. Whatever else looks at it gets the true answer, and leaves a guard in its `ShapeEnv`. So any
call that passes the guards would have gone the same way.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import torch

if TYPE_CHECKING:
    from tilewright.ops.core.symbolic.shape_env import ShapeEnv

Terms = dict[tuple[int, ...], int]  # a coefficient for each product of symbols, which are sorted


class Unhashable(Exception):
    """A cache that took a size for a key might hand out what was made of it, long after the recording."""

    def __init__(self, size: Size) -> None:
        self.size = size


def terms_of(x: Any) -> Terms:
    return x.terms if isinstance(x, Size) else {(): int(x)}


def _add(env: ShapeEnv, x: Any, y: Any, sign: int = 1) -> Any:
    terms = dict(terms_of(x))
    for product, coefficient in terms_of(y).items():
        terms[product] = terms.get(product, 0) + sign * coefficient
    return env.size(terms)


def _subtract(env: ShapeEnv, x: Any, y: Any) -> Any:
    return _add(env, x, y, -1)


def _multiply(env: ShapeEnv, x: Any, y: Any) -> Any:
    terms: Terms = {}
    for left, a in terms_of(x).items():
        for right, b in terms_of(y).items():
            product = tuple(sorted(left + right))
            terms[product] = terms.get(product, 0) + a * b
    return env.size(terms)


def _exact_quotient(env: ShapeEnv, x: Any, y: Any) -> Any:
    """None unless `y` is one term, which divides each term of `x`."""
    (divisor, factor), *others = terms_of(y).items()
    terms: Terms = {}
    for product, coefficient in terms_of(x).items():
        rest = list(product)
        if others or coefficient % factor or any(product.count(i) < divisor.count(i) for i in divisor):
            return None
        for i in divisor:
            rest.remove(i)
        terms[tuple(rest)] = coefficient // factor
    return env.size(terms)


def _divide(env: ShapeEnv, x: Any, y: Any) -> Any:
    if y <= 0:
        return int(x) // int(y)
    if (quotient := _exact_quotient(env, x, y)) is not None:
        return quotient
    low, high = env.range_of(x)
    if isinstance(y, Size):
        low, high = min(low, 0), max(high, 0)
    else:
        low, high = (end if math.isinf(end) else end // y for end in (low, high))
    return env.derived("{} // {}", (x, y), value_of(x) // value_of(y), (low, high))


def _remainder(env: ShapeEnv, x: Any, y: Any) -> Any:
    if y <= 0:
        return int(x) % int(y)
    if _exact_quotient(env, x, y) is not None:
        return 0
    return env.derived("{} % {}", (x, y), value_of(x) % value_of(y), (0, env.range_of(y)[1] - 1))


def _shift_left(env: ShapeEnv, x: Any, y: Any) -> Any:
    if not isinstance(y, Size) or y < 0:
        return x * (1 << int(y))
    return x * env.derived("1 << {}", (y,), 1 << y.value, (1, math.inf))


def _method(exact: Callable[..., Any], rule: Callable[..., Any] | None = None, swap: bool = False) -> Any:
    """With no rule, or beside anything but an integer, a size counts as its one value."""

    def method(self: Size, other: Any) -> Any:
        if not isinstance(other, (int, float, Size)):
            if isinstance(other, torch.Tensor) or other is None or isinstance(other, str):
                return NotImplemented
        elif rule and not isinstance(other, float):
            return rule(self.env, other, self) if swap else rule(self.env, self, other)
        return exact(pinned(other), int(self)) if swap else exact(int(self), pinned(other))

    return method


def _both(exact: Callable[..., Any], rule: Callable[..., Any] | None = None) -> tuple[Any, Any]:
    return _method(exact, rule), _method(exact, rule, swap=True)


class Size(torch.SymInt):
    """It is no `int`, so nothing can read its value unnoticed. Torch's parsers let a `SymInt` through."""

    def __init__(self, env: ShapeEnv, terms: Terms, value: int) -> None:
        self.env, self.terms, self.value = env, terms, value

    __add__, __radd__ = _both(operator.add, _add)
    __sub__, __rsub__ = _both(operator.sub, _subtract)
    __mul__, __rmul__ = _both(operator.mul, _multiply)
    __floordiv__, __rfloordiv__ = _both(operator.floordiv, _divide)
    __mod__, __rmod__ = _both(operator.mod, _remainder)
    __divmod__, __rdivmod__ = _both(divmod, lambda _, x, y: (x // y, x % y))
    __lshift__, __rlshift__ = _both(operator.lshift, _shift_left)
    __rshift__, __rrshift__ = _both(operator.rshift, lambda _, x, y: x // (1 << y))
    __truediv__, __rtruediv__ = _both(operator.truediv)
    __pow__, __rpow__ = _both(operator.pow)
    __and__, __rand__ = _both(operator.and_)
    __or__, __ror__ = _both(operator.or_)
    __xor__, __rxor__ = _both(operator.xor)
    __lt__, __gt__ = _both(operator.lt, lambda env, x, y: env.is_negative(x - y))
    __ge__, __le__ = _both(operator.ge, lambda env, x, y: not env.is_negative(x - y))
    __eq__ = _method(operator.eq, lambda env, x, y: env.is_zero(x - y))
    __ne__ = _method(operator.ne, lambda env, x, y: not env.is_zero(x - y))

    def __neg__(self) -> Any:
        return 0 - self

    def __abs__(self) -> Any:
        return -self if self < 0 else self

    def __bool__(self) -> bool:
        return bool(self != 0)

    def __index__(self) -> int:
        self.env.is_zero(self - self.value)
        return self.value

    __int__ = __index__

    def __float__(self) -> float:
        return float(int(self))

    def __repr__(self) -> str:
        return repr(int(self))

    def __format__(self, specification: str) -> str:
        return format(int(self), specification)

    def __hash__(self) -> int:
        raise Unhashable(self)

    def bit_length(self) -> Any:
        return self.env.derived("({}).bit_length()", (self,), self.value.bit_length(), (0, math.inf))


def spelled(x: Any) -> str:
    """A size or an integer, as an operand in Python."""
    x = x.env.size(x.terms) if isinstance(x, Size) else x
    terms = [
        " * ".join([*(f"n{i}" for i in product), *[str(coefficient)] * (coefficient != 1 or not product)])
        for product, coefficient in terms_of(x).items()
    ]
    return text if (text := " + ".join(terms)).isalnum() else f"({text})"


def sizes_in(x: Any) -> Iterator[Size]:
    if isinstance(x, Size):
        yield x
    elif isinstance(x, (tuple, list)):
        for item in x:
            yield from sizes_in(item)
    elif isinstance(x, dict):
        yield from sizes_in(list(x.values()))
    elif isinstance(x, slice):
        yield from sizes_in((x.start, x.stop, x.step))


def has_sizes(x: Any) -> bool:
    return next(sizes_in(x), None) is not None


def replaced(x: Any, function: Callable[[Size], Any]) -> Any:
    if isinstance(x, Size):
        return function(x)
    if not has_sizes(x):
        return x
    if isinstance(x, dict):
        return {key: replaced(item, function) for key, item in x.items()}
    if isinstance(x, slice):
        return slice(*replaced((x.start, x.stop, x.step), function))
    return getattr(x, "_make", type(x))([replaced(item, function) for item in x])


def value_of(x: Any) -> Any:
    """With each size replaced by its value, and no guard: for a caller who accounts for the sizes itself."""
    return replaced(x, lambda size: size.value)


def pinned(x: Any) -> Any:
    """With each size replaced by its value, which it must then have in every call of the replay."""
    return replaced(x, int)


def simplified(x: Any) -> Any:
    """With each size that has been left only one value replaced by it."""
    return replaced(x, lambda size: size.env.size(size.terms))

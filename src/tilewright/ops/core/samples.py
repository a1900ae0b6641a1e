"""What a family's `samples.py` is written with. Tests and benchmarks import those; `ops` itself does not."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

import tilewright as tw

F32, I32, E4M3 = torch.float32, torch.int32, torch.float8_e4m3fn
Choice = TypeVar("Choice")
Arguments = tuple[tuple[Any, ...], dict[str, Any]]


class Inputs:
    """Gives a sample its sizes and its tensors. This one makes the usual call; the fuzzer's varies it.

    `m` and `s` are lengths, which change from call to call in a real program. `b` and `h` count batch entries
    and heads, and `n` and `k` are widths.
    """

    b, h, m, s, n, k = 1, 4, 1, 1, 256, 256

    def __init__(self, normal: Callable[..., Tensor], **sizes: int) -> None:
        self.normal = normal  # from sizes to a contiguous tensor of normal values
        self.dtype = normal().dtype
        vars(self).update(sizes)

    def __call__(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        x = self.normal(*shape)
        dtype = dtype or x.dtype
        return x.to(dtype) if dtype.is_floating_point else (100 * x).to(dtype) % 128

    def choose(self, *choices: Choice) -> Choice:
        """The first is the usual one."""
        return choices[0]

    def leading(self, *usual_batch: int) -> tuple[int, ...]:
        b, h, m = self.b, self.h, self.m
        return self.choose((*usual_batch, m), (m,), (b, m), (1, m), (b, h, m))

    def rows(self, *usual_batch: int) -> Tensor:
        return self(*self.leading(*usual_batch), self.n)

    def maybe(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor | None:
        x = self(*shape, dtype=dtype)
        return self.choose(x, x, None)


class Blank:
    """A contiguous output that a kernel must write in full."""

    def __init__(self, *shape: int, dtype: torch.dtype = torch.bfloat16) -> None:
        self.shape, self.dtype = shape, dtype


class Launch:
    """A call of one kernel, at sizes that fill no tile. On four SMs, its rings and persistent loops wrap."""

    def __init__(self, kernel: tw.Kernel, /, *arguments: Any, **constants: Any) -> None:
        self.kernel, self.arguments, self.constants = kernel, arguments, constants


class HopperLaunch(Launch):
    """One that sm_80 must refuse."""


class Sample(NamedTuple):
    operator: Callable[..., Any]
    baseline: Callable[..., Any]  # torch code that takes the usual call, with packed matrices made dense
    arguments: Callable[[Inputs], Arguments]
    launches: Sequence[Launch] = ()  # of the operator's kernels, with tiles that only large calls would get
    sizes: Mapping[str, int] = {}  # of the usual call, where they are not those of `Inputs`
    differentiable: int | None = None  # how many of the first tensors can have a gradient, if not all
    exact: Callable[..., Any] | None = None  # for float64 inputs, if `baseline` does not take them
    label: str | None = None

    @property
    def name(self) -> str:
        return self.label or self.operator.__name__

    def usual(self, normal: Callable[..., Tensor], length: int) -> Arguments:
        return self.arguments(Inputs(normal, m=length, s=length, **self.sizes))


def call(*args: Any, **kwargs: Any) -> Arguments:
    return args, kwargs


def random(*shape: int, dtype: torch.dtype = torch.bfloat16, seed: int | None = None) -> Tensor:
    generator = torch.Generator().manual_seed(sum(shape) if seed is None else seed)
    return torch.randn(shape, generator=generator).to(dtype)

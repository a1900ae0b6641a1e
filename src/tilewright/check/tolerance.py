"""Compares one output with the reference's, a chunk at a time."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import torch

from tilewright.check.config import Config
from tilewright.check.processes import CHUNK
from tilewright.harness.comparators import DEFAULT_NOISE
from tilewright.harness.compare import Comparison, distance, number
from tilewright.harness.explain import explain

Reader = Callable[[int, int], torch.Tensor]  # gives a range of the flattened elements

_MARGIN = 4  # a candidate may have this many times the reference's own error
_UNSTABLE = 0.1  # an element that float64 moves by more than this share of its scale is not merely rounded
_ATOL_SHARE = 0.1  # of the typical size: the most that a stated atol counts for
_OUTLIER_SHARE = 0.5  # of its scale: the most that an element in the allowed percentage may be off


@dataclass(frozen=True)
class Expected:
    """One of the reference's outputs. The sizes are those of `worker.outputs.profile`."""

    name: str
    dtype: torch.dtype
    shape: tuple[int, ...]
    typical: float
    fill: float
    peak: float
    read: Reader
    exact: Reader | None = None
    nearby: tuple[Reader, ...] = ()
    """Its values for inputs a little apart, which put an element at a threshold on either side of it."""

    @property
    def count(self) -> int:
        return math.prod(self.shape)

    @property
    def row(self) -> int:
        return self.shape[-1] if self.shape and 8 <= self.shape[-1] <= CHUNK else 1

    def ranges(self) -> Iterator[tuple[int, int]]:
        step = CHUNK // self.row * self.row
        return ((start, min(start + step, self.count)) for start in range(0, self.count, step))


@dataclass(frozen=True)
class Finding:
    failure: str | None
    error: float
    """The largest difference, as a share of the element's scale."""
    wrong: int = 0
    is_mostly_noise: bool = False
    """The reference's own error is so large that passing proves nothing."""


@dataclass
class _Noise:
    """How far the reference is from its own float64 run, in shares of each element's scale."""

    largest: float = 0
    typical: float = 0
    unstable: int = 0
    largest_jump: float = 0


@dataclass
class _Mismatches:
    count: int = 0
    first: str = ""

    def add(self, wrong: torch.Tensor, start: int, out: torch.Tensor, chunk: _Chunk) -> None:
        if (count := int(wrong.sum())) and not self.count:
            i = int(wrong.byte().argmax())
            at = [int(x) for x in torch.unravel_index(torch.tensor(start + i), chunk.shape or (1,))]
            self.first = f"the first, at {at}, is {number(out[i])} and should be {number(chunk.values[i])}"
        self.count += count


@dataclass
class _Chunk:
    shape: tuple[int, ...]
    values: torch.Tensor
    exact: torch.Tensor | None
    size: torch.Tensor
    scale: torch.Tensor = field(init=False)
    step: torch.Tensor = field(init=False)


def floor(dtype: torch.dtype) -> float:
    """The share of an element's scale that is always allowed, for sums in another order."""
    if not dtype.is_floating_point:
        return 0
    return {8: 1e-10, 4: DEFAULT_NOISE, 2: 2 * torch.finfo(dtype).eps, 1: 2**-6}[dtype.itemsize]


def compare(expected: Expected, read: Reader, config: Config, *, given: bool) -> Finding:
    """`given` says that the inputs are in the problem's own range, for which its tolerances were chosen."""
    noise = _measure_noise(expected)
    apart, nonfinite, huge = _Mismatches(), _Mismatches(), _Mismatches()
    largest = squares = 0.0
    is_stated = config.atol is not None or config.rtol is not None
    wrong = None
    for start, stop in expected.ranges():
        out, values = read(start, stop), expected.read(start, stop)
        if torch.equal(out.view(torch.uint8), values.view(torch.uint8)):
            continue
        chunk = _chunk(expected, values, start, stop)
        gap = _gap(out, values)
        if chunk.exact is not None and not (is_stated and given):
            for other in (chunk.exact, *(nearby(start, stop) for nearby in expected.nearby)):
                gap = torch.minimum(gap, _gap(out, other))
        if not given:
            gap = torch.where(_is_in_range(chunk, out), gap, 0)
        allowed = chunk.step + chunk.scale * (floor(expected.dtype) + _MARGIN * noise.largest)
        if is_stated and expected.dtype.is_floating_point:
            allowed = _stated(expected, chunk, config, allowed, given)
        wrong, lost = gap > allowed, gap.isinf()
        bound = torch.maximum(_OUTLIER_SHARE * chunk.scale, _MARGIN * allowed).clamp(
            min=2 * noise.largest_jump
        )
        if not expected.dtype.is_floating_point:
            bound = bound.clamp(min=max(2 * expected.peak, 1))
        for mismatches, blamed in ((apart, wrong), (nonfinite, lost), (huge, gap > bound)):
            mismatches.add(blamed, start, out, chunk)
        share = torch.where(lost, 0, gap) / chunk.scale
        largest = math.inf if nonfinite.count else max(largest, float(share.max()))
        squares += float(torch.where(wrong, 0, _excess(gap, chunk)).square().sum())

    total = expected.count
    spare = int(total * (100 - config.min_percent_within_tolerance) / 100 + 1e-9)
    spare += 0 if is_stated and given else _MARGIN * noise.unstable
    average, limit = math.sqrt(squares / max(total, 1)), floor(expected.dtype) + _MARGIN * noise.typical
    if nonfinite.count:
        blame = "differ in being NaN or infinite (memory that is never written reads as NaN)"
        failure = f"{nonfinite.count:,} of {total:,} elements {blame}; {nonfinite.first}"
    elif apart.count > spare:
        failure = (
            f"{apart.count:,} of {total:,} elements are wrong{f', where {spare:,} may be' * (spare > 0)}"
        )
        failure += f"; {apart.first}. None is off by over {largest:.2g} of its scale"
        failure += _precision_hint(out, values, largest)
    elif huge.count:
        failure = f"{huge.count:,} of {total:,} elements are too far off to pass as outliers; {huge.first}"
    elif average > limit and not is_stated:
        failure = (
            f"the elements are off by {average:.2g} of their scale on average, and may be by {limit:.2g}"
        )
    else:
        is_mostly_noise = noise.unstable > total * _UNSTABLE or _MARGIN * noise.typical > 2 * _UNSTABLE
        return Finding(None, largest, 0, is_mostly_noise and not (is_stated and given))
    if wrong is not None and stop - start == total > 1:
        out, values, wrong = (_plain(x).cpu().view(expected.shape) for x in (out, values, wrong))
        failure = explain(expected.name, out, values, Comparison(largest, failure, wrong))
        return Finding(failure, largest, apart.count)
    return Finding(f"'{expected.name}': {failure}", largest, apart.count)


def _chunk(expected: Expected, values: torch.Tensor, start: int, stop: int) -> _Chunk:
    exact = expected.exact(start, stop) if expected.exact else None
    chunk = _Chunk(expected.shape, values, exact, values.double().nan_to_num(0, 0, 0).abs())
    # A sum's rounding errors do not shrink when its terms cancel, so small elements count as typical ones.
    rows = torch.where(chunk.size < expected.fill, chunk.size, 0).view(-1, expected.row)
    local = torch.linalg.vector_norm(rows, dim=1, keepdim=True) / math.sqrt(expected.row)
    local = local.nan_to_num(posinf=0).clamp(min=max(expected.typical, 1e-300))
    chunk.scale = torch.maximum(chunk.size.view_as(rows), local).view(-1)
    if values.is_floating_point():
        limits = torch.finfo(values.dtype)
        flushed = limits.tiny if limits.tiny < 1e-30 else 0  # GPUs may flush float32's subnormals
        chunk.step = (chunk.size.clamp(min=limits.tiny) * limits.eps).clamp(min=flushed)
    else:
        chunk.step = torch.zeros_like(chunk.size)
    return chunk


def _gap(out: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    """Nothing between two NaNs or equal infinities, and infinite between one of these and anything else."""
    gap = distance(out, values)
    if not out.is_floating_point():  # float64 cannot tell large integers apart
        return torch.where(out.long() == values.long(), 0, gap.clamp(min=1))
    return torch.where(out.double().isnan() & values.double().isnan(), 0, gap.nan_to_num(math.inf, math.inf))


def _excess(gap: torch.Tensor, chunk: _Chunk) -> torch.Tensor:
    return (gap - chunk.step).clamp(min=0) / chunk.scale


def _is_in_range(chunk: _Chunk, out: torch.Tensor) -> torch.Tensor:
    """Inputs of our own making can leave the problem's domain, or overflow its dtype."""
    limit = torch.finfo(chunk.values.dtype).max / 2 if chunk.values.is_floating_point() else math.inf
    size = chunk.values.double().abs()
    # Once a running product has overflowed, only a wider accumulator comes back.
    return (size < limit) & ~(out.double().isinf() & size.isinf().any())


def _measure_noise(expected: Expected) -> _Noise:
    noise, squares = _Noise(), 0.0
    for start, stop in expected.ranges() if expected.exact else ():
        chunk = _chunk(expected, expected.read(start, stop), start, stop)
        assert chunk.exact is not None
        gap = _gap(chunk.values, chunk.exact).nan_to_num(posinf=0)
        share = _excess(gap, chunk)
        unstable = share > (_UNSTABLE if expected.dtype.is_floating_point else 0)
        share = torch.where(unstable, 0, share)
        noise.largest = max(noise.largest, float(share.max()))
        noise.unstable += int(unstable.sum())
        noise.largest_jump = max(noise.largest_jump, float(torch.where(unstable, gap, 0).max()))
        squares += float(share.square().sum())
    noise.typical = math.sqrt(squares / max(expected.count, 1))
    return noise


def _stated(
    expected: Expected, chunk: _Chunk, config: Config, default: torch.Tensor, given: bool
) -> torch.Tensor:
    relative, atol = (config.rtol or 0) * chunk.size, config.atol or 0
    # Uncapped, atol would pass zeros for outputs that are all smaller than it.
    allowed = torch.maximum(relative + min(atol, _ATOL_SHARE * expected.typical), default)
    if given:
        return torch.minimum(allowed, relative + atol)
    # An atol was chosen for outputs of another size, so here the larger figure counts as a share too.
    return torch.maximum(allowed, min(max(atol, config.rtol or 0), _ATOL_SHARE) * chunk.scale)


def _precision_hint(out: torch.Tensor, values: torch.Tensor, largest: float) -> str:
    """The size of an error does not tell rounding from a slip in a formula. Unused low bits do."""

    def fits(x: torch.Tensor, dtype: torch.dtype) -> bool:
        return torch.equal(x.to(dtype).to(x.dtype).view(torch.uint8), x.view(torch.uint8))

    for dtype in (torch.bfloat16, torch.float16, torch.float32) if out.is_floating_point() else ():
        is_rounding = dtype.itemsize < out.itemsize and largest < _MARGIN * torch.finfo(dtype).eps
        if is_rounding and fits(out, dtype) and not fits(values, dtype):
            narrow, wide = (str(x).removeprefix("torch.") for x in (dtype, out.dtype))
            return f", and the values fit in {narrow}: is the precision lower than {wide}'s?"
    return ""


def _plain(x: torch.Tensor) -> torch.Tensor:
    return x.float() if x.is_floating_point() and x.itemsize == 1 else x

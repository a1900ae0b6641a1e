"""One case of a benchmark: verify our kernels, then time those that were right beside the baselines."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

import torch

import tilewright as tw
from tilewright import harness
from tilewright.harness.report import Result
from tilewright.harness.timing import Implementations, Inputs, Timing

Timer = Callable[..., dict[str, Timing]]  # like `harness.race`

DTYPES = {"bf16": torch.bfloat16, "f16": torch.float16, "f32": torch.float32}
METHOD = (
    "Each kernel was checked against float64 first. A ratio is the peer's time over ours: above 1 we win."
)


def verify_and_time(
    case: dict[str, str],
    kernels: Implementations,
    peers: Implementations,
    make_inputs: Callable[[], Sequence[torch.Tensor]],
    reference: Callable[..., torch.Tensor],
    *,
    noise: float,
    work: float,
    rounds: int | None,
    timer: Timer = harness.race,
) -> list[Result]:
    """A result for each kernel. The last input is the output; `reference` takes the rest in float64."""
    input_sets = harness.rotating(make_inputs)
    *operands, _ = input_sets[0]
    expected = reference(*(x.double() for x in operands))
    verdicts = {name: verify(call, input_sets[0], expected, noise) for name, call in kernels.items()}
    del expected
    return time_verified(case, kernels, verdicts, peers, input_sets, work, rounds, timer)


def time_verified(
    case: dict[str, str],
    kernels: Implementations,
    verdicts: Mapping[str, harness.Comparison],
    peers: Implementations,
    input_sets: Sequence[Inputs],
    work: float,
    rounds: int | None,
    timer: Timer = harness.race,
) -> list[Result]:
    """A result for each verdict. Only the kernels that passed are timed."""
    passed = {name: kernels[name] for name, verdict in verdicts.items() if not verdict.failure}
    rounds = rounds or (21 if input_sets[0][0].is_cuda else 5)
    timings = timer({**peers, **passed}, input_sets, rounds=rounds) if passed else {}
    return [
        Result(case, name, timings[name], {peer: timings[peer] for peer in peers}, work, verdict.error)
        if name in passed
        else Result(case, name, failure=verdict.failure)
        for name, verdict in verdicts.items()
    ]


def verify(
    call: Callable[..., object], inputs: Inputs, expected: torch.Tensor, noise: float
) -> harness.Comparison:
    """Runs a kernel on a poisoned output. One that is refused fails, and the others still run."""
    harness.poison(inputs[-1])
    try:
        call(*inputs)
    except tw.Error as error:
        return harness.Comparison(tw.nan, str(error))
    return harness.compare(inputs[-1], expected, noise=noise)


def random_tensors(dtype: str, device: str) -> Callable[..., torch.Tensor]:
    """A function from sizes to a new tensor of normal values. Every run sees the same ones."""
    generator = torch.Generator(device).manual_seed(0)
    return lambda *sizes: torch.randn(sizes, dtype=DTYPES[dtype], device=device, generator=generator)

"""One case of a benchmark: verify the kernels, then race those that were right."""

from __future__ import annotations

from collections.abc import Callable, Sequence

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


def contest(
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
    *operands, out = input_sets[0]
    expected = reference(*(x.double() for x in operands))
    verdicts = {name: verify(call, input_sets[0], expected, noise) for name, call in kernels.items()}
    del expected
    passed = {name: call for name, call in kernels.items() if not verdicts[name].failure}
    rounds = rounds or (21 if out.is_cuda else 5)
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
    """Runs a kernel on a poisoned output. One that is refused fails, and the others still get their turn."""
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

"""`tilewright bench launch`: what a call costs the host, beside Triton and torch."""

from __future__ import annotations

import importlib.util
from collections.abc import Callable

import torch

import tilewright as tw
from tilewright.bench import first_call
from tilewright.bench.comparison import METHOD, random_tensors, verify
from tilewright.harness import machine
from tilewright.harness.report import Report, Result
from tilewright.harness.timing import Implementations, Inputs, time_on_host

_WIDTH = 1024
_STEP = 16  # Triton specialises on sizes being multiples of this


@tw.jit
def add(x: tw.Tensor, y: tw.Tensor, out: tw.Tensor) -> None:
    assert x.shape == y.shape == out.shape
    for i in tw.parallel(x.shape[0], 1024):
        out[i] = x[i] + y[i]


@tw.jit
def add_scaled(x: tw.Tensor, y: tw.Tensor, alpha: float, out: tw.Tensor) -> None:
    assert x.shape == y.shape == out.shape
    for i in tw.parallel(x.shape[0], 1024):
        out[i] = x[i] + alpha * y[i]


def run(first_calls: bool = True) -> Report:
    if reason := machine.why_no_gpu():
        return Report("launch", [], notes=[f"This benchmark needs a GPU: {reason}."], inconclusive=True)
    with_triton = importlib.util.find_spec("triton") is not None
    results = host_costs("cuda", with_triton)
    problems = [] if with_triton else ["it is not installed"]
    notes = [
        machine.summary(),
        METHOD,
        "The add's rows are host time for one call; the GPU is not waited for.",
    ]
    if first_calls:
        more, failures = first_call.measure(with_triton)
        results, problems = results + more, problems + failures
        notes.append("The GEMM's rows are single calls in a fresh process, until the result is there.")
    notes += [f"No comparison with Triton: {problem}" for problem in problems]
    return Report("launch", results, notes=notes, inconclusive=bool(problems))


def host_costs(device: str, with_triton: bool, calls: int = 200, rounds: int = 21) -> list[Result]:
    """A result for each thing that may differ from one call to the next. Nothing new comes twice."""
    random = random_tensors("f32", device)
    xs, ys, outs = (random(_WIDTH + _STEP * calls * (rounds + 2)) for _ in range(3))
    x, y, out = xs[:_WIDTH], ys[:_WIDTH], outs[:_WIDTH]
    longer = [t[: 2 * _WIDTH] for t in (xs, ys, outs)]
    plain, scaled = _implementations(with_triton)

    def measure(call: str, functions: Implementations, nth: Callable[[int], Inputs]) -> Result:
        inputs = first, second, *alpha, _ = nth(1)
        expected = first.double() + second.double() * (alpha[0] if alpha else 1)
        verdicts = {name: verify(call, inputs, expected, noise=1e-6) for name, call in functions.items()}
        if failures := [f"{name}: {v.failure}" for name, v in verdicts.items() if v.failure]:
            return Result({"call": call}, "add", failure="\n".join(failures))
        batches = ([nth(2 + turn * calls + i) for i in range(calls)] for turn in range(rounds + 1))
        timings = time_on_host(functions, batches, after_round=torch.get_device_module(device).synchronize)
        return Result({"call": call}, "add", timings.pop("ours"), timings, error=verdicts["ours"].error)

    return [
        measure("same tensors", plain, lambda i: (x, y, out)),
        measure("two sizes in turn", plain, lambda i: longer if i % 2 else (x, y, out)),
        measure("new addresses", plain, lambda i: [t[_STEP * i :][:_WIDTH] for t in (xs, ys, outs)]),
        measure("new scalar", scaled, lambda i: (x, y, 1 + i / 4096, out)),
        measure("new size", plain, lambda i: [t[: _WIDTH + _STEP * i] for t in (xs, ys, outs)]),
    ]


def _implementations(with_triton: bool) -> tuple[Implementations, Implementations]:
    """Each contender is behind one lambda, so that all pay alike for that."""
    plain: dict[str, Callable[..., object]] = {"ours": lambda x, y, out: add(x, y, out)}
    scaled: dict[str, Callable[..., object]] = {"ours": lambda x, y, a, out: add_scaled(x, y, a, out)}
    if with_triton:
        from tilewright.bench import triton_peers as peers

        plain["Triton"] = lambda x, y, out: peers.add[(-(-(n := x.numel()) // _WIDTH),)](x, y, out, n, _WIDTH)
        scaled["Triton"] = lambda x, y, a, out: peers.add_scaled[(1,)](x, y, a, out, _WIDTH, _WIDTH)
    plain["torch.add"] = lambda x, y, out: torch.add(x, y, out=out)
    scaled["torch.add"] = lambda x, y, a, out: torch.add(x, y, alpha=a, out=out)
    return plain, scaled

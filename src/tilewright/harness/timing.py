"""Times functions in interleaved rounds, so that drifting clocks and power limits fall on all alike."""

from __future__ import annotations

import math
import statistics
import time
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from tilewright.language.nesting import flattened
from tilewright.torch_internals import gpu_sleep

Inputs = Sequence[Any]
Implementations = Mapping[str, Callable[..., object]]

_REST_SECONDS = 0.01  # without rests a card at its power limit slows down within seconds
# Lets the host queue a replay before the device reaches the first event. A rested host can take 200 us.
_HEAD_START_CYCLES = 2_000_000
_CPU_ROUND_SECONDS = 0.05
_CPU_REST_SECONDS = 0.15  # OpenBLAS's and OpenMP's threads spin for up to this long after their work
MIN_SETS, _MAX_SETS = 4, 256


@dataclass(frozen=True)
class Timing:
    microseconds: float
    """The median over the rounds, for one call."""
    spread: float
    """The interquartile range over the median. Smaller differences are noise."""

    @classmethod
    def of(cls, times: Sequence[float]) -> Timing:
        low, _, high = statistics.quantiles(times, method="inclusive") if len(times) > 1 else (0, 0, 0)
        return cls(statistics.median(times), (high - low) / statistics.median(times))


def _on_gpu(inputs: Inputs) -> list[torch.Tensor]:
    return [x for x in flattened([("", inputs)]).values() if isinstance(x, torch.Tensor) and x.is_cuda]


def rotating(make: Callable[[], Inputs]) -> list[Inputs]:
    """Enough sets of inputs that a GPU's L2 cache has lost each before its turn comes again.

    Sets under a sixty-fourth of the cache fall short of that, because their number is capped.
    """
    first = make()
    if not (tensors := _on_gpu(first)):
        return [first]
    cache = torch.cuda.get_device_properties(tensors[0].device).L2_cache_size
    count = math.ceil(4 * cache / max(sum(x.nbytes for x in tensors), 1))
    return [first, *(make() for _ in range(min(max(count, MIN_SETS), _MAX_SETS) - 1))]


def reset_persisting_l2(device: torch.device) -> None:
    """Lines that a kernel has marked as persisting outlast any flush, and take room from the next kernel."""
    if device.type == "cuda" and torch.version.cuda and torch.cuda.get_device_capability(device) >= (8, 0):
        from cuda.bindings import driver

        with torch.cuda.device(device):
            torch.cuda.synchronize()
            (status,) = driver.cuCtxResetPersistingL2Cache()
        if status.name not in ("CUDA_SUCCESS", "CUDA_ERROR_NOT_SUPPORTED"):
            warnings.warn(f"persisting L2 lines were not reset between timings: {status.name}", stacklevel=2)


def race(
    rivals: Implementations,
    input_sets: Sequence[Inputs],
    *,
    rounds: int = 21,
    reset: Callable[[], object] | None = None,
) -> dict[str, Timing]:
    """Times each function on the device that holds the inputs. A round calls it once on each set.

    For functions that change their inputs, `reset` puts them back. It runs off the clock, before each round.
    """
    if not _on_gpu(input_sets[0]):
        if reset is None:
            return _time_on_cpu(rivals, input_sets, rounds)
        reset()
        return time_on_host(rivals, [input_sets] * (rounds + 1), after_round=reset)
    reset = reset or (lambda: None)
    graphs = {}
    for name, call in rivals.items():
        reset()
        graphs[name] = _captured(call, input_sets)
    samples: dict[str, list[float]] = {name: [] for name in rivals}
    for turn in range(rounds + 1):
        for name in interleaved(rivals, turn):
            reset()
            reset_persisting_l2(torch.device("cuda"))
            samples[name].append(time_replay(graphs[name]) / len(input_sets))
            time.sleep(_REST_SECONDS)
    return _summarised(samples)


def time_replay(graph: torch.cuda.CUDAGraph, head_start_cycles: int = _HEAD_START_CYCLES) -> float:
    """One replay's microseconds, by CUDA events."""
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    gpu_sleep(head_start_cycles)
    start.record()
    graph.replay()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end)) * 1e3


def time_sustained(
    functions: Implementations, input_sets: Sequence[Inputs], *, rounds: int, seconds: float
) -> dict[str, Timing]:
    """Times functions on a GPU that never rests, in rounds of about `seconds`.

    Only the second half of a round counts, since the clock takes a while to settle to a function's power.
    """
    graphs = {name: _captured(call, input_sets) for name, call in functions.items()}
    slowest = max(timing.microseconds for timing in race(functions, input_sets, rounds=1).values())
    replays = math.ceil(seconds / 2 / (slowest * 1e-6 * len(input_sets)))
    turns = [name for turn in range(rounds + 1) for name in interleaved(functions, turn)]
    events = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in turns]
    for name, halves in zip(turns, events, strict=True):
        for end_of_half in halves:
            for _ in range(replays):
                graphs[name].replay()
            end_of_half.record()
    torch.cuda.synchronize()
    samples: dict[str, list[float]] = {name: [] for name in functions}
    for name, (middle, end) in zip(turns, events, strict=True):
        samples[name].append(middle.elapsed_time(end) * 1e3 / (replays * len(input_sets)))
    return _summarised(samples)


def _time_on_cpu(functions: Implementations, input_sets: Sequence[Inputs], rounds: int) -> dict[str, Timing]:
    """Rounds are long enough to hide the waking of threads, and rests let the threads fall asleep."""
    trial = time_on_host(functions, [input_sets] * 2)
    seconds = [timing.microseconds * 1e-6 * len(input_sets) for timing in trial.values()]
    repeats = min(math.ceil(_CPU_ROUND_SECONDS / max(seconds)), _MAX_SETS)
    rest = _CPU_REST_SECONDS if max(seconds) > _CPU_REST_SECONDS / _MAX_SETS else 0
    batches = [[*input_sets] * repeats] * (rounds + 1)
    return time_on_host(functions, batches, after_round=lambda: time.sleep(rest))


def time_on_host(
    functions: Implementations,
    batches: Iterable[Sequence[Inputs]],
    *,
    after_round: Callable[[], object] = lambda: None,
) -> dict[str, Timing]:
    """Times each function by the host's clock. A batch is a round, and the first only warms up.

    `after_round` runs off the clock after each function's round; it is where to wait for a device.
    """
    samples: dict[str, list[float]] = {name: [] for name in functions}
    for turn, batch in enumerate(batches):
        for name in interleaved(functions, turn):
            call, start = functions[name], time.perf_counter()
            for inputs in batch:
                call(*inputs)
            samples[name].append((time.perf_counter() - start) * 1e6 / len(batch))
            after_round()
    return _summarised(samples)


def _captured(call: Callable[..., object], input_sets: Sequence[Inputs]) -> torch.cuda.CUDAGraph:
    for inputs in input_sets:  # compilation, handles and what is cached for each set stay off the clock
        call(*inputs)
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for inputs in input_sets:
            call(*inputs)
    return graph


def interleaved(functions: Iterable[str], turn: int) -> list[str]:
    return list(functions)[:: -1 if turn % 2 else 1]


def _summarised(samples: Mapping[str, list[float]]) -> dict[str, Timing]:
    return {name: Timing.of(times) for name, (_warm_up, *times) in samples.items()}

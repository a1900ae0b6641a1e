"""Calls a model, directly or as a CUDA graph, on a clock that covers all of its work."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from threading import active_count, current_thread
from threading import enumerate as threads
from time import perf_counter
from typing import Any

import torch

from tilewright.check.worker.outputs import Outputs, snapshot
from tilewright.harness.timing import time_replay
from tilewright.torch_internals import set_deterministic

Call = tuple[Outputs, dict[str, torch.Tensor], float]  # the outputs, a snapshot of them, and microseconds


class Direct:
    """Timed by the host, from an idle device to an idle device, which takes in every stream."""

    def __init__(self, function: Callable[..., Any], device: torch.device) -> None:
        self._function = function
        self._wait: Callable[[], None] = torch.cuda.synchronize if device.type == "cuda" else lambda: None

    def __call__(self, arguments: list[Any], on_host: bool = False) -> Call:
        self._wait()
        start = perf_counter()
        outputs = Outputs(self._function(*arguments))
        # While a thread of the model's lives, only a copy proves that the work is done.
        copies = None
        if active_count() > 1 and _has_own_threads():
            self._wait()
            copies = snapshot(outputs.tensors, on_host)
        self._wait()
        seconds = perf_counter() - start
        return outputs, copies or snapshot(outputs.tensors, on_host), seconds * 1e6


class Graphed:
    """Timed by the device. A capture fails unless every stream that it forks is joined."""

    def __init__(self, function: Callable[..., Any], arguments: list[Any]) -> None:
        torch.cuda.synchronize()
        self._graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self._graph):
            self._outputs = Outputs(function(*arguments))

    def __call__(self, arguments: list[Any], on_host: bool = False) -> Call:
        """The arguments must be those of the capture, refilled."""
        torch.cuda.synchronize()
        microseconds = time_replay(self._graph)
        return self._outputs, snapshot(self._outputs.tensors, on_host), microseconds


@contextmanager
def poisoned_allocations() -> Iterator[None]:
    """Torch's deterministic mode fills `empty` tensors with NaN or the largest integer, from C++ too."""
    before = torch.are_deterministic_algorithms_enabled()
    only_warns = torch.is_deterministic_algorithms_warn_only_enabled()
    torch.utils.deterministic.fill_uninitialized_memory = True  # type: ignore[attr-defined]
    set_deterministic(True, warn_only=True)
    try:
        yield
    finally:
        set_deterministic(before, warn_only=only_warns)


def _has_own_threads() -> bool:
    """Those that torch.compile and its progress bars leave behind do none of a model's work."""
    others = (x for x in threads() if x is not current_thread())
    makers = (getattr(getattr(x, "_target", None) or x, "__module__", None) or "" for x in others)
    return not all(name.startswith(("tqdm.", "torch._inductor.")) for name in makers)

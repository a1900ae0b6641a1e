"""The loop that makes one token after another."""

from __future__ import annotations

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from tilewright.llm import attention
from tilewright.llm.sampling import Sampler, Sampling
from tilewright.llm.transformer import Transformer


class Decoder:
    """Reads a prompt. From then on `token` is the newest token, and each step replaces it with the next."""

    def __init__(self, transformer: Transformer, prompt: Tensor, sampling: Sampling) -> None:
        self._transformer, self._sampler = transformer, Sampler(sampling, transformer.device)
        self.cache = transformer.new_cache()
        self._graph: torch.cuda.CUDAGraph | None = None
        logits = transformer.read(prompt.to(transformer.device), self.cache)
        self._sampler.reserve(self.cache.capacity + 1)
        self.token = self._sampler.choose(logits, self.cache.position)

    def step(self) -> None:
        self._make_room(1)
        if self.token.is_cuda and self._transformer.fused_attention:
            with torch.cuda.device(self.token.device):
                self._graph = self._graph or _captured(self._launch)
                self._graph.replay()
        else:
            self._launch()
        self.cache.length += 1

    def tokens(self, count: int) -> Iterator[int]:
        """On a GPU the next step is queued before a token is awaited, so the device is never idle."""
        # Growing costs a new graph, so a short reply has its room from the start.
        self._make_room(min(count - 1, attention.SHORT - self.cache.length))
        for left in reversed(range(count)):
            if not self.token.is_cuda:
                yield int(self.token)
                if left:
                    self.step()
                continue
            token = self.token.to("cpu", non_blocking=True)
            arrival = torch.cuda.current_stream(self.token.device).record_event()
            if left:
                self.step()
            arrival.synchronize()
            yield int(token)

    def _make_room(self, tokens: int) -> None:
        if self.cache.length + tokens > self.cache.capacity:
            self._graph = None
            self.cache.reserve(tokens)
            self._sampler.reserve(self.cache.capacity + 1)

    def _launch(self) -> None:
        logits = self._transformer.logits(self._transformer.states(self.token, self.cache))
        self.token.copy_(self._sampler.choose(logits, self.cache.position))


def _captured(launch: Callable[[], None]) -> torch.cuda.CUDAGraph:
    # Torch's own stream for captures stays on the device that first used it.
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()  # type: ignore[no-untyped-call]
    # torch.cuda.graph would first wait for the device and collect garbage, in the middle of a reply.
    with torch.cuda.stream(stream):
        graph.capture_begin(capture_error_mode="thread_local")
        try:
            launch()
        finally:
            graph.capture_end()
    return graph

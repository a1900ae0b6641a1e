"""All the ranks of one host, in the simulator."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TypeVar

import torch

from tilewright import ir
from tilewright.ranks.peers import Peers
from tilewright.runtime import targets
from tilewright.sim.ranks import World

Result = TypeVar("Result")
_STRIDE_BYTES = 256


class _SimulatedPeers(Peers):
    def __init__(self, world: World, rank: int, target: str, made: list[tuple[str, torch.Tensor]]) -> None:
        self.rank, self.size, self.device, self.target = rank, len(world.ranks), torch.device("cpu"), target
        self.hosts = [list(range(self.size))]
        self._world, self._made, self._taken = world, made, 0

    def _share(self, request: str, nbytes: int) -> tuple[torch.UntypedStorage, int]:
        stride = nbytes + -nbytes % _STRIDE_BYTES
        if self._taken == len(self._made):
            memory = torch.zeros(self.size * stride, dtype=torch.uint8)
            self._made.append((request, memory))
            self._world.window_log.windows.append(range(memory.data_ptr(), memory.data_ptr() + len(memory)))
        first, memory = self._made[self._taken]
        if request != first:
            raise ir.ArgumentError(
                f"the ranks ask for different windows ({first}; rank {self.rank}: {request})"
            )
        self._taken += 1
        return memory.untyped_storage(), stride


def simulate(main: Callable[[Peers], Result], size: int, target: str = "sim") -> list[Result]:
    """Calls `main(peers)` for each of `size` ranks, in this process, and returns the results.

    Kernels that run on `peers.target` are judged together: a race or deadlock between ranks is raised here.
    """
    targets.check_name(target)
    if target.partition(":")[0] != "sim" or size < 1:
        raise ir.ArgumentError(f"cannot simulate {size} ranks on '{target}'", hint="Use sim or sim:sm_90a.")
    world, made = World(size), list[tuple[str, torch.Tensor]]()
    return world.run([functools.partial(main, _SimulatedPeers(world, n, target, made)) for n in range(size)])

"""Sums a vector over several ranks, from inside a kernel.

A window is a tensor whose first axis is the rank, so a peer's memory is reached by indexing. Flags say when
it is ready. `-d 0,1` starts a rank on each of those GPUs, and `-d 0,0` two on one; on the CPU and in the
simulator only their number counts. It runs under torchrun too.
"""

import functools
import os
import time

import torch
import torch.distributed as dist

import tilewright as tw
from tilewright import ranks
from tilewright.harness import command, platforms


@tw.jit
def all_reduce(x: tw.Tensor, inbox: tw.Tensor, flags: tw.Tensor, rank: int) -> None:
    size = flags.shape[0]
    assert inbox.shape == (size, 2, size, x.shape[0])
    # Flags count the calls, so they are never zeroed. Calls use the inbox's two halves in turn,
    # because a quick rank may start the next call while a slow one still reads this one.
    call = flags[rank, rank] + 1
    for m in tw.parallel(x.shape[0], 1024):
        for peer in range(size):
            inbox[peer, call % 2, rank, m] = x[m]
    for peer in range(size):
        tw.notify(flags[peer, rank], call)
    for peer in range(size):
        tw.wait(flags[rank, peer], call)
    for m in tw.parallel(x.shape[0], 1024):
        x[m] = inbox[rank, call % 2, :, m].sum(0)


def each_rank(platform: str, bench: bool, peers: ranks.Peers) -> None:
    peers.target, length = platform, 1 << 20 if bench else 5003
    inbox, flags = peers.window((2, peers.size, length)), peers.window(peers.size, torch.int64)
    # The library's moves less data, takes any size, and goes across hosts.
    versions = {"library": ranks.AllReduce(peers)}
    if len(peers.hosts) == 1:
        versions["example"] = lambda x: all_reduce.on(platform)(x, inbox, flags, peers.rank)
    me, everyone = peers.rank, peers.size
    if dist.is_initialized():
        versions["torch"], me, everyone = dist.all_reduce, dist.get_rank(), dist.get_world_size()
    for seed in range(3):
        inputs = torch.randn(everyone, length, generator=torch.Generator().manual_seed(seed))
        for reduce in versions.values():
            reduce(x := inputs[me].to(peers.device, copy=True))
            torch.testing.assert_close(x.cpu(), inputs.double().sum(0).float())
    if me == 0:
        print(f"all-reduce over {everyone} ranks on {platform}: passed ({', '.join(versions)})")
    for name, reduce in versions.items() if bench else ():
        reduce(x.zero_())
        start = time.perf_counter()
        for _ in range(20):
            reduce(x)
        x[0].item()  # waits for the device
        if me == 0:
            print(f"  {name:<10} {(time.perf_counter() - start) / 20 * 1e6:>12,.1f} us for {length:,} floats")


def numbers(text: str) -> list[int]:
    return [int(number) for number in text.split(",")]


def main() -> None:
    parser = command.parser(__doc__, device=numbers)
    parser.set_defaults(device=list(range(int(os.environ.get("LOCAL_WORLD_SIZE", "2")))))
    options = parser.parse_args()
    with command.exit_statuses():
        (kind, architecture), size = platforms.split(options.platform), len(options.device)
        if options.timeline or options.golden or options.save_golden or options.json:
            parser.error("this example has no timeline, golden files or JSON")
        if options.bench and kind == "sim":
            parser.error("there is no benchmark in the simulator")
        rank = functools.partial(each_rank, options.platform, options.bench)
        if options.compile_only or kind == "metal":  # which refuses the kernel, and says why
            target = options.platform if kind in ("cpu", "metal") else architecture or "sm_90a"
            windows = torch.empty(size, 2, size, 1024), torch.empty(size, size, dtype=torch.int64)
            built = all_reduce.compile(torch.empty(1024), *windows, 0, target=target)
            print(f"all_reduce: compiled for {built.target}")
        elif kind == "sim":
            ranks.simulate(rank, size, options.platform)
        else:
            ranks.start(rank, [f"cuda:{n}" if kind == "cuda" else "cpu" for n in options.device])


if __name__ == "__main__":
    main()

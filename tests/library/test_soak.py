"""Many launches from two threads on two streams give the same bits, and take no more memory."""

import gc
import itertools
import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from torch.nn.functional import pad

import tilewright as tw
from library.call import Call
from library.catalogue import CALLS
from library.chip import small_chip
from targets import has_hopper
from tilewright.ops.core.samples import Blank
from tilewright.runtime import executors

pytestmark = [pytest.mark.gpu, pytest.mark.alone]  # the driver counts free memory for the whole card

LAUNCHES, BATCH = 10_000, 100
# The host's allocators take a step now and then, while a leak shows in each half of a soak.
HOST_SLACK = {"Python's blocks": 250, "resident bytes": 128 << 10}


def memory():
    torch.cuda.synchronize()
    gc.collect()
    free, total = torch.cuda.mem_get_info()
    return {
        "torch's allocated bytes": torch.cuda.memory_allocated(),
        "torch's reserved bytes": torch.cuda.memory_reserved(),
        "the driver's used bytes": total - free,
        "Python's blocks": sys.getallocatedblocks(),
        "resident bytes": int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE"),
    }


def bytes_of(x):
    return torch.empty(0, dtype=torch.uint8, device=x.device).set_(x.untyped_storage())


def variant(call, number):
    """Arguments whose first tensor is rotated, and a copy of them that has been through one launch."""
    before, after = call.arguments("cuda"), call.arguments("cuda")
    for data in (bytes_of(before[0]), bytes_of(after[0])):
        data.copy_(data.roll(16 * number))
    call.kernel(*after, **call.constants)
    assert not call.unwritten(after)
    return before, after


class Lane:
    """One thread's stream. Each launch of a batch has outputs of its own, and all are compared at once.

    Inputs differ between lanes and between neighbours, or a workspace that they shared would not show.
    """

    def __init__(self, call, number):
        self.constants, self.stream = call.constants, torch.cuda.Stream()
        self.launches, self.wrong = 0, torch.zeros((), dtype=torch.int64, device="cuda")
        variants = [variant(call, 2 * number + i) for i in range(2)]
        self.batch, self.outputs = [list(variants[i % 2][0]) for i in range(BATCH)], []
        places = [i for i, x in enumerate(self.batch[0]) if isinstance(x, torch.Tensor)]
        for i in (places[j] for j in executors.written_arguments(call.ir())):
            x = self.batch[0][i]
            before, after = (
                pad(torch.stack([bytes_of(each[i]) for each in side]), (0, -x.nbytes % 256)).repeat(
                    BATCH // 2, 1
                )
                for side in zip(*variants, strict=True)
            )
            self.outputs.append((copies := before.clone(), before, after))
            for launch, copy in zip(self.batch, copies.view(x.dtype), strict=True):
                launch[i] = copy.as_strided(x.shape, x.stride())
        torch.cuda.synchronize()

    def run(self, kernels, batches, together):
        with torch.cuda.stream(self.stream):
            together.wait()
            for turn in range(batches):
                for copies, before, _ in self.outputs:
                    copies.copy_(before)
                for arguments in self.batch:
                    kernels[turn % len(kernels)](*arguments, **self.constants)
                self.launches += len(self.batch)
                self.wrong += sum(
                    (copies != after).any(1) for copies, _, after in self.outputs
                ).count_nonzero()


def soak(call, kernels=None, launches=LAUNCHES):
    """How many launches differed, and what grew. Batches take all the chip and a part in turn."""
    kernels = kernels or [call.kernel, call.kernel.on(small_chip("sm_90a"))]
    lanes, together = [Lane(call, i) for i in range(2)], threading.Barrier(2)
    with ThreadPoolExecutor(2) as pool:

        def run(batches):
            list(pool.map(lambda lane: lane.run(kernels, batches, together), lanes))
            return memory()

        warm, middle, end = [run(batches) for batches in (4, *[launches // (4 * BATCH)] * 2)]
    assert sum(lane.launches for lane in lanes) >= launches
    grown = {name: end[name] - warm[name] for name in end if end[name] > warm[name]}
    for name, slack in HOST_SLACK.items():
        if min(middle[name] - warm[name], end[name] - middle[name]) <= slack:
            grown.pop(name, None)
    return sum(int(lane.wrong) for lane in lanes), grown


def pipelined():
    """Scheduling every call takes seconds, so it is left out where these tests are skipped."""
    can_run = has_hopper() and "PYTEST_XDIST_WORKER" not in os.environ
    return [name for name, call in CALLS.items() if can_run and call.is_pipelined()]


@pytest.mark.parametrize("name", pipelined())
def test_a_pipelined_kernel_repeats_its_bits_and_keeps_its_memory(name):
    assert soak(CALLS[name]) == (0, {})


@tw.jit
def copy(x, out):
    for i in tw.parallel(1, 1):
        out[i] = x[i]


def test_one_wrong_launch_and_a_leak_are_noticed():
    kept, turns, other = [], itertools.count(), torch.zeros(1, device="cuda")

    def faulty(x, out):
        if (turn := next(turns)) == 1500:
            kept.append(torch.empty(64 << 20, dtype=torch.uint8, device="cuda"))
        kept.append(bytearray(b"x") * 16384)
        copy(other if turn == 1000 else x, out)

    torch.cuda.empty_cache()
    wrong, grown = soak(Call(copy, torch.ones(1), Blank(1, dtype=torch.float32)), [faulty], 4000)
    assert wrong == 1 and grown.keys() == memory().keys()

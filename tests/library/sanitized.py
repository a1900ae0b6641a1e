"""What runs under compute-sanitizer: `python -m library.sanitized TOOL CALL:ARCHITECTURE...`.

It makes the named calls, and then one with a fault that only a working tool reports.
"""

import sys

import torch

import tilewright as tw
from library.catalogue import CALLS
from library.chip import small_chip

PLANTED = {
    "memcheck": "Invalid __global__ write",
    "initcheck": "Uninitialized __global__ memory read",
    "racecheck": "Race reported",
    "synccheck": "Divergent thread",
}


@tw.native((tw.float32,), tw.float32, cuda="if (threadIdx.x % 32 < 16) __syncthreads(); return x;")
def after_half_a_barrier(x):
    return x


@tw.jit
def planted(x, out, places, *, tool):
    with tw.launch(1):
        passed = tw.shared(128, x.dtype)
        if tool == "racecheck":
            with tw.role("writer", warps=4):
                passed[:] = x[:128]
        with tw.role("main", warps=4):
            values = (passed if tool == "racecheck" else x[:128]).copy()
            out[places[:128]] = after_half_a_barrier(values) if tool == "synccheck" else values


def plant(tool):
    x = torch.empty(128, device="cuda") if tool == "initcheck" else torch.ones(128).cuda()
    places = torch.arange(128) + (tool == "memcheck")
    planted(x, torch.empty(128, device="cuda"), places.cuda(), tool=tool)


def launch(name, architecture):
    # Poison would hide a read of an output that is yet to be written.
    CALLS[name].run(small_chip(architecture), "cuda", poisoned=False)
    torch.cuda.synchronize()


if __name__ == "__main__":
    tool, *cases = sys.argv[1:]
    for case in cases:
        launch(*case.split(":"))
        print("ran", case, flush=True)
    plant(tool)
    torch.cuda.synchronize()

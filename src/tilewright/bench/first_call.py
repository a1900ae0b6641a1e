"""Times the first call of the README's GEMM, each time in a process of its own.

The clock starts with torch and the contender imported, CUDA initialised and the tensors made. It stops
when the result is there.
"""

from __future__ import annotations

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import torch

from tilewright.bench import matmul
from tilewright.bench.comparison import random_tensors
from tilewright.harness import Timing, compare, poison
from tilewright.harness.report import Result

SHAPES = (4096, 4096, 4096), (2000, 3008, 1096)  # the second is new, and aligned alike
CPU_SHAPES = (1024, 1024, 1024), (500, 752, 280)
_PATIENCE_SECONDS = 180


def measure(with_triton: bool, device: str = "cuda") -> tuple[list[Result], list[str]]:
    """Results for empty caches, for the disk cache and for new sizes; and why Triton has none, if so."""
    cold, cached = _twice("tilewright", device)
    triton_cold, triton_cached = _twice("triton", device) if with_triton else ([], [])

    def result(call: str, ours: list[dict[str, Any]], theirs: list[dict[str, Any]], i: int) -> Result:
        case, sample = {"call": call}, ours[min(i, len(ours) - 1)]
        if failure := sample["failure"]:
            return Result(case, "matmul", failure=failure)
        if i and sample["compiled"]:
            return Result(case, "matmul", failure="sizes of the same alignment were compiled again")
        has_peer = i < len(theirs) and not theirs[i]["failure"]
        peers = {"Triton": Timing(theirs[i]["microseconds"], 0)} if has_peer else {}
        return Result(case, "matmul", Timing(sample["microseconds"], 0), peers, error=sample["error"])

    results = [
        result("first, all caches empty", cold, triton_cold, 0),
        result("first, from the disk cache", cached, triton_cached, 0),
        result("new M, N and K; nothing compiled", cold, triton_cold, 1),
    ]
    return results, list(dict.fromkeys(t["failure"] for t in triton_cold + triton_cached if t["failure"]))


def _twice(contender: str, device: str) -> list[list[dict[str, Any]]]:
    """What two processes measure. The first finds empty caches, and the second what the first left."""
    with tempfile.TemporaryDirectory() as folder:
        caches = {"TILEWRIGHT_CACHE_DIR": folder, "TRITON_CACHE_DIR": folder, "TILEWRIGHT_CACHE": "1"}
        environment = os.environ | caches | {"CUDA_CACHE_DISABLE": "1"}
        return [_spawn(contender, device, environment) for _ in range(2)]


def _spawn(contender: str, device: str, environment: dict[str, str]) -> list[dict[str, Any]]:
    command = [
        sys.executable,
        "-m",
        __name__,
        contender,
        device,
        json.dumps(CPU_SHAPES if device == "cpu" else SHAPES),
    ]
    try:
        done = subprocess.run(
            command, env=environment, capture_output=True, text=True, timeout=_PATIENCE_SECONDS
        )
    except subprocess.TimeoutExpired:
        return [{"failure": f"no result within {_PATIENCE_SECONDS} s"}]
    if done.returncode:
        return [{"failure": f"its process ended with status {done.returncode}:\n{done.stderr[-1500:]}"}]
    return list(json.loads(done.stdout.splitlines()[-1]))


def _time_calls(contender: str, device: str, shapes: list[list[int]]) -> list[dict[str, Any]]:
    # New sizes may get other tiles from `tw.auto`, and so a build. The kernel with fixed tiles never does.
    calls = [matmul.KERNELS["auto"], matmul.KERNELS["plain"]]
    if contender == "triton":
        from tilewright.bench.triton_peers import matmul as peer

        calls = [peer, peer]
    synchronize = torch.get_device_module(device).synchronize
    random, folder, samples = random_tensors("bf16", device), Path(os.environ["TILEWRIGHT_CACHE_DIR"]), []
    for call, (m, n, k) in zip(calls, shapes, strict=True):
        a, b, out = random(m, k), random(k, n), poison(random(m, n))
        entries = set(folder.iterdir())
        synchronize()
        start = time.perf_counter()
        call(a, b, out)
        synchronize()
        microseconds = (time.perf_counter() - start) * 1e6
        verdict = compare(out, a.double() @ b.double(), noise=matmul.NOISE)
        compiled = set(folder.iterdir()) != entries
        samples.append({"microseconds": microseconds, "compiled": compiled, **vars(verdict)})
        calls[-1](a, b, out)
    return samples


if __name__ == "__main__":
    print(json.dumps(_time_calls(sys.argv[1], sys.argv[2], json.loads(sys.argv[3]))))

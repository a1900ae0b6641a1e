"""The machine that a benchmark runs on."""

from __future__ import annotations

import importlib.metadata
import os
import platform

import torch

import tilewright as tw
from tilewright.backends import cpu
from tilewright.runtime import targets


def why_no_gpu() -> str | None:
    """What keeps kernels from running on a GPU here, if anything does."""
    if not torch.cuda.is_available():
        return "torch finds no CUDA device"
    try:
        targets.executor(None, f"cuda:{torch.cuda.current_device()}")
    except tw.Error as error:
        return error.message
    return None


def best_device() -> str:
    return "cpu" if why_no_gpu() else "cuda"


def processor() -> str:
    return f"{cpu.processor_name()}, {cpu.instruction_set(None)}, {cpu.thread_count()} threads"


def numpy_notes() -> list[str]:
    """A warning if the environment may hold NumPy back."""
    names = ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE", "OPENBLAS_NUM_THREADS")
    settings = [f"{name}={os.environ[name]}" for name in names if name in os.environ]
    return [f"NumPy may not be at its best, because of {' '.join(settings)}."] if settings else []


def summary(device: str | None = None) -> str:
    """Where the kernels run, in a sentence."""
    if (device or best_device()) == "cpu":
        how = "in the simulator, for want of a C compiler" if targets.default_target("cpu") == "sim" else ""
        why = "" if device else f" There is no GPU: {why_no_gpu()}."
        return f"On the CPU ({how or processor()}), with torch {torch.__version__}.{why}"
    return f"On {torch.cuda.get_device_name()}, with torch {torch.__version__} and CUDA {torch.version.cuda}."


def version_of(distribution: str) -> str | None:
    try:
        return importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        return None


def description(device: str | None = None) -> dict[str, str | None]:
    device = device or best_device()
    on_gpu, target = device == "cuda", targets.default_target(device)
    c_compiler = cpu.find_compiler().version if target == "cpu" else None
    return {
        "card": torch.cuda.get_device_name() if on_gpu else None,
        "processor": processor(),
        "target": target,
        "driver": targets.driver_version() if on_gpu else None,
        "compiler": targets.compiler_version() if on_gpu else c_compiler,
        "platform": platform.platform(),
        "python": platform.python_version(),
        "tilewright": tw.__version__,
        "torch": str(torch.__version__),
        "numpy": version_of("numpy"),
        "cuda": torch.version.cuda,
        "triton": version_of("triton"),
    }

"""`tilewright info`."""

from __future__ import annotations

import importlib
import importlib.metadata
import os
import platform
from collections.abc import Callable

from rich.console import Console
from rich.text import Text

import tilewright as tw
from tilewright.backends import cpu
from tilewright.runtime import disk_cache, targets


def command() -> None:
    """Say what was found on this machine, and what is missing."""
    probes: dict[str, Callable[[], str]] = {
        "tilewright": lambda: tw.__version__,
        "python": lambda: f"{platform.python_version()} on {platform.system()} {platform.machine()}",
        "torch": lambda: str(importlib.import_module("torch").__version__),
        "cuda-bindings": lambda: importlib.metadata.version("cuda-bindings"),
        "compiler": targets.compiler_version,
        "driver": targets.driver_version,
        "GPU": _gpus,
        "triton": _triton,
        "cache": _cache,
        "CPU": lambda: f"{cpu.processor_name()}, {cpu.instruction_set(None)}, {cpu.thread_count()} threads",
        "C compiler": lambda: cpu.find_compiler().version,
        "CPU tensors": lambda: f"run on {targets.default_target('cpu')}",
    }
    console = Console(soft_wrap=True)
    for name, probe in probes.items():
        try:
            finding = Text(probe())
        except (tw.Error, ImportError, OSError) as error:
            finding = Text.assemble(("missing: ", "yellow"), str(error).splitlines()[0])
        console.print(Text.assemble((f"{name:<15}", "bold"), finding))


def _gpus() -> str:
    import torch

    if not torch.cuda.is_available():
        raise tw.DeviceError("torch finds no CUDA device" if torch.version.cuda else "torch has no CUDA")
    lines = []
    for index in range(torch.cuda.device_count()):
        card = torch.cuda.get_device_properties(index)
        try:
            status = f"{targets.executor(None, f'cuda:{index}').sm_count} SMs"
        except tw.Error as error:
            status = f"not usable: {error.message}"
        lines.append(f"{card.name}, {card.total_memory / 2**30:.0f} GiB, {status}")
    return "; ".join(lines)


def _triton() -> str:
    try:
        return importlib.metadata.version("triton")
    except ImportError:
        raise ImportError("not installed; only `bench launch` wants it, as a peer") from None


def _cache() -> str:
    if (folder := disk_cache.directory()) is None:
        return "switched off"
    nearest = next(path for path in (folder.absolute(), *folder.absolute().parents) if path.exists())
    if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
        return f"{folder} cannot be written, so every process compiles anew"
    sizes = [path.stat().st_size for path in folder.glob("[!.]*")]
    return f"{folder}: {len(sizes)} entries, {sum(sizes) / 2**20:.1f} MiB"

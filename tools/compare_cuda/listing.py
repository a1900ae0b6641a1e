"""Lists the emitted CUDA of a tree's catalogued calls, as JSON.

Each commit is listed by its own copy of this file, so it may follow the catalogue and the compiler freely.
"""

from __future__ import annotations

import contextlib
import importlib
import json
import re
import sys
from collections.abc import Callable, Iterator
from dataclasses import astuple
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch.utils._pytree import tree_leaves

import tilewright as tw
from tilewright import ir, ops, passes
from tilewright.backends import cuda
from tilewright.ops.samples import SAMPLES
from tilewright.runtime import jit, targets

OPERATOR_SEEDS = range(6)

Kernels = Callable[[], list[ir.Kernel]]


def emitted(kernel: ir.Kernel, architecture: str) -> str:
    """The source, with how it is launched; or the reason why the chip refuses the kernel."""
    try:
        module = cuda.emit(passes.lower(kernel, passes.architecture(architecture)))
    except tw.CompileError as error:
        return f"refused: {error.message}"
    return "\n".join([module.source, *(repr(astuple(f)) for f in module.functions), module.host])


def _label(name: str, arguments: Any) -> str:
    """It leaves out the module, so that a kernel keeps its label when its file moves."""
    tensors = (x for x in tree_leaves(arguments) if isinstance(x, torch.Tensor))
    return f"{name}({', '.join(str(x.dtype).removeprefix('torch.') + str(list(x.shape)) for x in tensors)})"


def _kernel_calls() -> Iterator[tuple[str, str, Kernels]]:
    for call in importlib.import_module("library.catalogue").CALLS.values():
        label = _label(call.kernel.__name__, call.arguments("meta", poisoned=False))
        for architecture in ("sm_90a", "sm_80"):
            yield label, architecture, partial(lambda call: [call.ir()], call)


def _launched_on_hopper(name: str, args: Any, kwargs: dict[str, Any]) -> list[ir.Kernel]:
    """What an operator launches when it is told that its CPU tensors are on an H100."""
    found: list[ir.Kernel] = []

    def record(kernel: tw.Kernel, /, *args: Any, **kwargs: Any) -> None:
        found.append(jit.specialise(kernel, args, kwargs))

    with (
        mock.patch.object(targets, "chip_of", lambda _: passes.architecture("sm_90a")),
        mock.patch.object(tw.Kernel, "__call__", record),
        ops.strict(),
        contextlib.suppress(tw.Error, RuntimeError, ValueError, IndexError),  # some calls are invalid
    ):
        SAMPLES[name].operator(*args, **kwargs)
    return found


def _operator_calls() -> Iterator[tuple[str, str, Kernels]]:
    random_calls = importlib.import_module("ops.random_calls")
    for name in SAMPLES:
        for seed in OPERATOR_SEEDS:
            for args, kwargs in random_calls.run_of(name, seed, 1, "cpu"):
                label = _label(f"ops.{name}", (args, kwargs))
                yield label, "sm_90a", partial(_launched_on_hopper, name, args, kwargs)


def listing(pattern: str) -> dict[str, str]:
    found: dict[str, str] = {}
    for call, architecture, kernels in (*_kernel_calls(), *_operator_calls()):
        label = f"{call} on {architecture}"
        if re.search(pattern, label):
            while label in found:
                label += "'"
            found[label] = "\n".join(emitted(kernel, architecture) for kernel in kernels())
    return found


if __name__ == "__main__":
    json.dump(listing(sys.argv[1]), sys.stdout)

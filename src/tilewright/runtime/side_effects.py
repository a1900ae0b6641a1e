"""A kernel reads and writes behind its caller's back. This tells autograd, and refuses tracers."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from typing import Any

from tilewright import ir
from tilewright.runtime.arguments import torch_types

USE_CUSTOM_OP = "Call it inside an operator made with tilewright.ops.custom_op."

# Set while an operator's body runs. It takes the arrays that a kernel is about to write, and may raise.
write_check: ContextVar[Callable[[Sequence[Any]], None] | None] = ContextVar("write_check", default=None)


def before_writing(arrays: Mapping[str, Any], location: ir.Location | None) -> None:
    """Raises if a kernel may not write these arguments, and else raises the tensors' version counters."""
    if check := write_check.get():
        check(list(arrays.values()))
    if not (tensors := {name: x for name, x in arrays.items() if type(x) in torch_types}):
        return
    from tilewright.torch_internals import has_tangent  # it imports torch

    torch = sys.modules["torch"]
    for name, x in tensors.items():
        if has_tangent(x):
            message = f"the kernel writes '{name}', which has a forward-mode tangent that it cannot update"
            raise ir.ArgumentError(message, location, hint="If no derivative is wanted, pass its detach().")
        if x.requires_grad and torch.is_grad_enabled():
            message = f"the kernel writes '{name}', which requires grad, and autograd cannot see a kernel"
            hint = f"{USE_CUSTOM_OP} If no gradient is wanted, call it under torch.no_grad()."
            raise ir.ArgumentError(message, location, hint=hint)
    torch.autograd.graph.increment_version(list(tensors.values()))


def is_dynamo_compiling() -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and torch.compiler.is_dynamo_compiling()


def torch_tracer() -> str | None:
    """What is making a graph of this thread's torch calls, from which a launch would be missing."""
    if (jit := sys.modules.get("torch.jit")) and jit.is_tracing():
        return "torch.jit.trace"
    proxies = sys.modules.get("torch.fx.experimental.proxy_tensor")
    return "make_fx or torch.export" if proxies and proxies.get_proxy_mode() else None


def refuse_tracers(values: Sequence[Any], location: Callable[[], ir.Location]) -> None:
    items = [x for value in values for x in (value if isinstance(value, tuple | list) else [value])]

    def has(module: str, name: str) -> bool:
        kind = getattr(sys.modules.get(module), name, ())
        return any(isinstance(x, kind) for x in items)

    if tracer := torch_tracer() or (has("torch.fx", "Proxy") and "torch.fx"):
        raise ir.ArgumentError(f"{tracer} cannot record a kernel", location(), hint=USE_CUSTOM_OP)
    if has("jax.core", "Tracer"):
        hint = "Call it in a function that allocates and returns its results, by way of jax.pure_callback."
        raise ir.ArgumentError("jax.jit and its kin cannot trace a kernel", location(), hint=hint)

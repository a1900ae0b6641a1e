"""Flags, through which ranks tell each other that memory is ready."""

from __future__ import annotations

from tilewright import ir
from tilewright.language.arrays import Array, Tensor, as_index, describe, view_of
from tilewright.language.context import builder, current, fail

_LONGEST_TIMEOUT = 1e9


def _flag(flag: Array, name: str) -> ir.Value:
    view = view_of(flag) if isinstance(flag, Tensor) else getattr(flag, "origin", None)
    if view is None or view.shape or view.is_shared or view.remap:
        fail(f"{name} takes one element of a tensor, such as flags[peer, rank], not {describe(flag)}")
    if view.base.dtype is not ir.dtypes.int64:
        fail(f"a flag is an int64, not {view.base.dtype}")
    if (scope := current().launch) and builder().current is scope.block:
        fail(f"inside tw.launch, {name} belongs in a role")
    return builder().view(view)


def notify(flag: Array, value: int) -> None:
    """Raises a flag to `value`, once this iteration or role, and all earlier loops, are done with memory.

    A flag is one element of an int64 tensor, usually a window. It only grows, and has one notifier at a time.
    """
    builder().add("notify", [_flag(flag, "tw.notify"), as_index(value, "the value of a flag")])


def wait(flag: Array, value: int, *, timeout: float = 60.0) -> None:
    """Returns once a flag is at least `value`. What follows sees all that came before that `notify`.

    After `timeout` seconds the kernel's call raises `ExecutionError`.
    """
    if type(timeout) not in (int, float) or not 0 < timeout <= _LONGEST_TIMEOUT:
        fail(f"a time-out is a positive, finite, constant number of seconds, not {describe(timeout)}")
    operands = [_flag(flag, "tw.wait"), as_index(value, "the value of a flag")]
    builder().add("wait_until", operands, timeout=float(timeout))

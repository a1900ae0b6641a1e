"""Locks that a forked child never inherits from a thread that it does not have."""

from __future__ import annotations

import logging  # noqa: F401  # its hook must be older than ours, or a fork would wait with its lock held
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from tilewright import ir


def fork_safe_lock() -> threading.RLock:
    """A lock that `fork` waits for. Make it at import: newer locks are taken first, and live for ever."""
    lock = threading.RLock()
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)
    return lock


# A new lock in the child would not do. A compiling thread also holds NVRTC's locks, those of the modules
# that it imports, and the C compiler's pipes, whose copies in the child would keep the parent waiting.
build_lock = fork_safe_lock()


@contextmanager
def compiling(location: ir.Location | None) -> Iterator[None]:
    """Surrounds each step of building the kernel that is defined at `location`."""
    with build_lock:
        try:
            yield
        except RecursionError as error:
            raise ir.CompileError(
                f"compiling this kernel passed Python's recursion limit of {sys.getrecursionlimit():,}: "
                "its code is nested too deeply, or a chain of its operations is too long",
                location,
                hint="Unroll or inline less, or raise the limit with sys.setrecursionlimit.",
            ) from error

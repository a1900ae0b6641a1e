"""Locks that a forked child never inherits from a thread that it does not have."""

from __future__ import annotations

import logging  # noqa: F401  # its hook must be older than ours, or a fork would wait with its lock held
import os
import threading


def fork_safe_lock() -> threading.RLock:
    """A lock that `fork` waits for. Make it at import: newer locks are taken first, and live for ever."""
    lock = threading.RLock()
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)
    return lock


# A new lock in the child would not do. A compiling thread also holds NVRTC's locks, those of the modules
# that it imports, and the C compiler's pipes, whose copies in the child would keep the parent waiting.
compiling = fork_safe_lock()

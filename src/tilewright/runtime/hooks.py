"""The launch hook: a function that takes over kernel calls, to record, replace or drop them."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

# It takes the kernel, args and kwargs. To launch, it calls `jit.resolve(kernel, args, kwargs).run()`.
Hook = Callable[[Any, tuple[Any, ...], dict[str, Any]], object]

# Each with its thread, or with None for all threads. The list is nearly always empty, which is quick to see.
installed: list[tuple[threading.Thread | None, Hook]] = []


@contextmanager
def intercept(hook: Hook, *, all_threads: bool = False) -> Iterator[None]:
    """Sends kernel calls to `hook`. Operators run their Python meanwhile, so it sees every launch."""
    installed.append(entry := (None if all_threads else threading.current_thread(), hook))
    try:
        yield
    finally:
        installed.remove(entry)


def current() -> Hook | None:
    """This thread's innermost hook, or else the innermost of those for all threads."""
    hooks = dict(installed)
    return hooks.get(threading.current_thread()) or hooks.get(None)

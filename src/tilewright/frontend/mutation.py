"""Notices, and undoes, a call's change to a collection or an array, whichever function made it."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from tilewright.frontend import values

_MUTABLE = (list, dict, set, deque, bytearray, np.ndarray)


def mutable_among(arguments: Iterable[Any]) -> list[Any]:
    """It looks into tuples, as in `out=(a, b)`."""
    items = [item for x in arguments for item in (x if type(x) is tuple else [x])]
    return [x for x in items if isinstance(x, _MUTABLE)]


@contextmanager
def guarded(objects: Iterable[Any], refuse: Callable[[Any], None]) -> Iterator[None]:
    """Calls `refuse` for an object that has changed meanwhile, once all are as they were."""
    saved = [(x, _contents(x)) for x in objects]
    try:
        yield
    finally:
        changed = [(x, before) for x, before in saved if not _same(_contents(x), before)]
        for x, before in changed:
            _restore(x, before)
    if changed:
        refuse(changed[0][0])


def _contents(x: Any) -> Any:
    if isinstance(x, np.ndarray):
        return x.copy()
    return tuple(x.items() if isinstance(x, dict) else x)


def _same(now: Any, before: Any) -> bool:
    return now.tobytes() == before.tobytes() if isinstance(now, np.ndarray) else values.same(now, before)


def _restore(x: Any, before: Any) -> None:
    if isinstance(x, np.ndarray):
        x[...] = before
    else:
        x.clear()
        (x.update if isinstance(x, dict | set) else x.extend)(dict(before) if isinstance(x, dict) else before)

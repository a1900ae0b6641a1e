"""Reads what a running kernel reported: prints, and in debug mode the first failed check.

The report buffer is int64 words in host memory. Word 0 is a failed site's number plus 1, word 1 its block,
and its values follow. Word 62 is the buffer's size and word 63 how much the prints asked for. From word 64
on, each print has its site's number and then, for each item, its extents and its elements.
"""

from __future__ import annotations

import functools
import itertools
import math
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from tilewright import ir
from tilewright.backends.cuda.driver import Device
from tilewright.backends.cuda.module import Site
from tilewright.ir.dtypes import DTYPES
from tilewright.ir.host import format_item, interleave

_SIZE, _ASKED, _HEADER = 62, 63, 64
_PRINT_WORDS = 1 << 22
_lock = threading.Lock()


@functools.cache
def _buffer(device: Device) -> np.ndarray:
    words = device.host_words(_HEADER + _PRINT_WORDS)
    words[:] = -1  # no site's number: a print that found no room leaves this in its place
    return words


@contextmanager
def collected(device: Device, sites: Sequence[Site]) -> Iterator[int]:
    """Yields the buffer's address for some launches, then waits for them and passes on their reports."""
    if device.is_capturing():
        if all(site.always for site in sites):
            yield 0  # nobody would read a report, so a check that fails faults, and the next wait raises
            return
        raise ir.DeviceError("a kernel that prints, or runs in debug mode, cannot be captured in a graph")
    with _lock:
        words = _buffer(device)
        words[:_HEADER], words[_SIZE] = 0, len(words)
        yield words.ctypes.data
        try:
            device.synchronize()
        except ir.DeviceError:
            if not words[0]:  # a recorded failure explains the fault that followed it
                raise
        _show_prints(words, sites)
        if words[0]:
            site = sites[words[0] - 1]
            raise ir.ExecutionError(
                _message(site, iter(words[2:])), site.location, hint=f"In block {words[1]}."
            )


def _show_prints(words: np.ndarray, sites: Sequence[Site]) -> None:
    at, end = _HEADER, _HEADER + min(int(words[_ASKED]), _PRINT_WORDS)
    while at < end and 0 <= words[at] < len(sites):
        site = sites[words[at]]
        length = 1 + sum(len(shape) + math.prod(shape) for _, shape, _ in site.items)
        if at + length > end:
            break
        print(_message(site, iter(words[at + 1 : at + length])))
        at += length
    if words[_ASKED] > _PRINT_WORDS:
        print("... and more, for which the print buffer had no room")
    words[_HEADER:end] = -1


def _message(site: Site, words: Iterator[Any]) -> str:
    def item(name: str, shape: list[int]) -> Any:
        dtype, extents = DTYPES[name], list(itertools.islice(words, len(shape)))
        bits = np.fromiter(words, np.int64, math.prod(shape)).astype(f"u{dtype.itemsize}")
        box: Any = (*map(slice, extents), ...)
        values = bits.view(dtype.numpy).reshape(shape)[box]
        return values.astype(np.float32 if dtype.is_narrow_float else dtype.numpy)[()]

    return interleave(site.texts, [format_item(item(name, shape), spec) for name, shape, spec in site.items])

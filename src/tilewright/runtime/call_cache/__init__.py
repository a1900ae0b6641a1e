"""The call cache, which lets a kernel or an operator skip its Python on a call like an earlier one.

An entry is a generated function, as in `torch.compile`. It takes a call's arguments as a tuple and tests its
guards. If they pass it does the call's work, and else it returns MISS and has done nothing. So an entry is
always safe to try, and the cache only decides which to try first.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

Values = tuple[Any, ...]
Entry = Callable[[Values], Any]

MISS = object()
MAX_BUCKETS = 256
MAX_ENTRIES_IN_BUCKET = 8  # they differ in strides, dtypes, devices, alignment or torch's settings
MAX_DYNAMIC_ENTRIES = 128

_caches: weakref.WeakSet[CallCache] = weakref.WeakSet()


def _miss(values: Values) -> Any:
    return MISS


class Bucket:
    """The entries that have served calls with the same shapes and scalars."""

    __slots__ = ("entries", "lookups", "misses")

    def __init__(self) -> None:
        self.entries: tuple[Entry, ...] = ()
        self.lookups = self.misses = 0


class CallCache:
    """A caller tries `latest` itself, and `lookup` if that misses. Tuples are replaced, so need no lock."""

    def __init__(self) -> None:
        self.clear()
        _caches.add(self)

    def clear(self) -> None:
        self.latest: Entry = _miss
        self.previous: Entry = _miss  # growing sizes often take two entries in turn, such as odd and even
        self.dynamic: tuple[Entry, ...] = ()  # the entries that serve more than one shape
        self._buckets: dict[int, Bucket] = {}
        self._last_found: Entry = _miss

    def bucket(self, values: Values) -> Bucket:
        try:
            key = hash(tuple([None if type(x) is list else getattr(x, "shape", x) for x in values]))
        except Exception:  # a symbolic or nested shape, an unhashable argument, or a user's __getattr__
            key = 0
        if (bucket := self._buckets.get(key)) is None:
            if len(self._buckets) >= MAX_BUCKETS:
                self._buckets = {}
            bucket = self._buckets[key] = Bucket()
        bucket.lookups += 1
        return bucket

    def lookup(self, bucket: Bucket, values: Values) -> Any:
        """The result from the first entry that takes the call, or MISS."""
        tried = self.latest
        for entry in bucket.entries:
            if entry is not tried and (result := entry(values)) is not MISS:
                self.latest, self.previous = entry, _miss
                return result
        for entry in self.dynamic:
            if entry is not tried and (result := entry(values)) is not MISS:
                self.add(bucket, entry, is_dynamic=False)
                self.previous = tried
                return result
        bucket.misses += 1
        return MISS

    def prefer_only_repeats(self) -> None:
        """Follows a lookup, for entries that are slow to miss: one is `latest` once found twice running."""
        if self.latest is not self._last_found:
            self._last_found, self.latest = self.latest, _miss

    def add(self, bucket: Bucket, entry: Entry, *, is_dynamic: bool) -> None:
        self.latest, bucket.entries = entry, (entry, *bucket.entries[: MAX_ENTRIES_IN_BUCKET - 1])
        if is_dynamic:
            self.dynamic = entry, *self.dynamic[: MAX_DYNAMIC_ENTRIES - 1]


def clear_all() -> None:
    """Drops every entry, as is needed after a change to something that no guard tests."""
    for cache in list(_caches):
        cache.clear()

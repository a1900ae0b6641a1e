"""Finds the plan for a call, and decides when to record one and which sizes to leave free."""

import weakref
from collections.abc import Callable
from typing import Any

import torch

from tilewright.ops.fallbacks import FallbackError
from tilewright.ops.plans import replays, symbols
from tilewright.ops.plans.eager import PLAIN_TYPES, is_plain
from tilewright.ops.plans.forms import Slot
from tilewright.ops.plans.recorder import Recorder, current_recorder
from tilewright.ops.plans.replays import MISS, Replay

_MOST_KEYS = 256
_MOST_REPLAYS = 4  # for one key: they differ in strides, dtypes, devices or torch's settings
_MOST_GENERAL = 64  # for one family: they also differ in their kernels and tiles
_PATIENCE = 3  # calls before a recording, which costs about as much as ten
_MOST_PATIENCE = 256
_FREQUENT = 256  # calls after which sizes get a plan of their own, which is a little quicker

Key = tuple[Any, ...]  # a call's shapes and scalars


class _Calls:
    """The calls that have the same key."""

    __slots__ = ("count", "family", "misses", "patience", "replays")

    def __init__(self, family: "_Family") -> None:
        self.family, self.count, self.misses, self.patience = family, 0, 0, _PATIENCE
        self.replays: tuple[Replay, ...] = ()


class _Family:
    """The calls that have the same ranks and scalars. `replays` are those with free sizes."""

    def __init__(self) -> None:
        self.misses, self.patience = 0, _PATIENCE
        self.replays: tuple[Replay, ...] = ()
        self.fixed: set[Slot] = set()  # that the function could not do with symbols for
        self._varied: set[Slot] = set()
        self._first: dict[int, tuple[int, ...]] = {}

    def observe(self, values: tuple[Any, ...]) -> set[Slot]:
        """Gives the numbers that are worth leaving free."""
        for i, x in enumerate(values):
            if type(x) in PLAIN_TYPES and x.layout == torch.strided:
                numbers = (*x.shape, *x.stride())
                if numbers != (first := self._first.setdefault(i, numbers)):
                    self._varied |= {(i, j) for j, n in enumerate(numbers) if n != first[j]}
        return self._varied - self.fixed


class Plans:
    """Those of one function."""

    def __init__(self, invoke: Callable[..., Any], is_ours: bool) -> None:
        self._invoke, self._is_ours = invoke, is_ours
        self.forget()
        _all.add(self)

    def forget(self) -> None:
        self.latest: Replay = replays.never
        self.former: Replay = replays.never  # new sizes often take two plans in turn, such as odd and even
        self._known: dict[Key, _Calls] = {}
        self._families: dict[Key, _Family] = {}

    def look_up(self, key: Key, values: tuple[Any, ...]) -> Any:
        """The call's result, or MISS if the function has yet to be run."""
        try:
            calls = self._known.get(key) or self._new_calls(key)
        except (TypeError, symbols.Unhashable):  # symbolic sizes have no hash
            return MISS
        family = calls.family
        calls.count += 1
        if calls.count == _FREQUENT and family.replays:
            return self._record(values, calls, set())
        tried = self.latest
        for replay in calls.replays:
            if replay is not tried and (result := replay(*values)) is not MISS:
                self.latest, self.former = replay, replays.never
                return result
        for replay in family.replays:
            if replay is not tried and (result := replay(*values)) is not MISS:
                self.latest, self.former = replay, tried
                calls.replays = replay, *calls.replays[: _MOST_REPLAYS - 1]
                return result
        if current_recorder():
            return MISS
        free = family.observe(values) if self._is_ours else set()
        calls.misses += 1
        family.misses += bool(free)
        # Calls that cannot be repeated, or that never fit what was recorded, are tried ever more rarely.
        if calls.misses >= calls.patience:
            calls.misses, calls.patience = 0, 2 * calls.patience
        elif family.misses >= family.patience:
            family.misses, family.patience = 0, min(family.patience + 1, _MOST_PATIENCE)
        else:
            return MISS
        return self._record(values, calls, free)

    def _new_calls(self, key: Key) -> _Calls:
        if len(self._known) >= _MOST_KEYS:
            self._known = {}
        ranks = tuple([(len(x),) if type(x) is torch.Size else x for x in key])
        if (family := self._families.get(ranks)) is None:
            if len(self._families) >= _MOST_KEYS:
                self._families = {}
            family = self._families[ranks] = _Family()
        calls = self._known[key] = _Calls(family)
        return calls

    def _record(self, values: tuple[Any, ...], calls: _Calls, free: set[Slot]) -> Any:
        tensors = [x for x in values if isinstance(x, torch.Tensor)]
        others = [x for x in values if not isinstance(x, torch.Tensor)]
        if not tensors or not is_plain(tensors) or not all(map(replays.can_compare, others)):
            return MISS
        if torch._C._is_torch_function_all_disabled():  # the recorder would see nothing
            return MISS
        family, recorder = calls.family, Recorder(values, free, self._is_ours)
        try:
            result = recorder.run(lambda: self._invoke(*values))
            replay = recorder.script and replays.replay_of(recorder.script, values, result)
        except Exception as error:
            # A fallback complains only after torch has done the work, perhaps in place.
            if not free or recorder.has_mutated or isinstance(error, (FallbackError, Warning)):
                raise
            # The symbols may be to blame. If the call is, it raises again.
            family.patience = min(2 * family.patience, _MOST_PATIENCE)
            if isinstance(error, symbols.Unhashable):
                family.fixed |= recorder.slots_behind(error.size)
        else:
            if replay:
                self.latest, calls.replays = replay, (replay, *calls.replays[: _MOST_REPLAYS - 1])
            if replay and symbols.has_sizes(symbols.settled(recorder.geometries)):
                family.replays = replay, *family.replays[: _MOST_GENERAL - 1]
            elif free:
                family.patience = min(2 * family.patience, _MOST_PATIENCE)
            return result
        return self._record(values, calls, set())


_all: weakref.WeakSet[Plans] = weakref.WeakSet()


def forget() -> None:
    """Drops every plan, as is needed after changing something that a planned function reads."""
    for plans in list(_all):
        plans.forget()

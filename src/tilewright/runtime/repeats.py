"""The shortest ways to a launch: a call like the one before it, but for its addresses or its sizes."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any

from tilewright import ir
from tilewright.backends.launching import Launcher, Replayer
from tilewright.runtime.arguments import frozen, torch_types
from tilewright.runtime.executors import debug_setting
from tilewright.runtime.overlaps import Clash
from tilewright.runtime.readers import numbers_of

Repeat = Callable[..., bool]  # takes a call's values; launches and says True, or does nothing
_IMMUTABLE = (int, float, bool, str, type(None), ir.DType)
_MOST_SEEN = 256


def never(*values: Any) -> bool:
    return False


def matcher(tensors: Sequence[Any], sizes: Any = None, strides: Any = None) -> Callable[..., bool]:
    """Takes as many objects, and says yes only if they are distinct tensors of these types and forms.

    `sizes` and `strides` may hold a list for each tensor, in which None stands for any number.

    It is torch.compile's guard, which reads in C++ in a tenth of the time. It also compares `requires_grad`,
    and the dispatch keys that would be used. It is not a public name, so everything works without it.
    """
    try:
        guards = sys.modules["torch"]._C._dynamo.guards.TensorGuards
        check: Callable[..., bool] = guards(
            *tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides
        ).check
    except (KeyError, AttributeError, TypeError):
        return never
    return check


def repeat_of(
    values: Sequence[Any],
    clashes: Sequence[Clash],
    is_stale: Callable[[], bool],
    launcher: Launcher,
) -> Repeat:
    """For a call with these values, all of whose tensors are apart."""
    places = tuple(type(x) in torch_types for x in values)
    others = [x for x, is_tensor in zip(values, places, strict=True) if not is_tensor]
    tensors = [x for x, is_tensor in zip(values, places, strict=True) if is_tensor]
    addresses = [x.data_ptr() for x in tensors]
    if not all(type(x) in _IMMUTABLE for x in others) or not addresses or not all(addresses):
        return never
    make = _maker(places, tuple(clash[:2] for clash in clashes))
    bounds = [bound for clash in clashes for bound in clash[2:]]
    offsets = [address & 15 for address in addresses]
    stream, recent = (launcher.stream, launcher.recent) if isinstance(launcher, Replayer) else (int, {})
    tests = matcher(tensors), is_stale, debug_setting, debug_setting()
    return make(*tests, launcher, stream, recent.get, *others, *offsets, *bounds)


def loose_repeat_of(values: Sequence[Any], count: int, launch: Callable[[Any, list[int]], Any]) -> Repeat:
    """For calls of this one's kind, with sizes or scalars that it has not met: others deserve a plan.

    The first `count` values are the run-time arguments. `launch` takes their numbers and addresses.
    """
    tensors = [x for x in values if type(x) in torch_types]
    addresses = [x.data_ptr() for x in tensors]
    if not addresses or not all(addresses) or not all(map(_is_immutable, values[count:])):
        return never
    free = [[None] * x.ndim for x in tensors]
    types: Any = tuple(None if type(x) in torch_types else type(x) for x in values[:count])
    make = _loose_maker(types, len(values))
    tests = matcher(tensors, free, free), debug_setting, debug_setting()
    return make(*tests, launch, set(), *values[count:], *(address & 15 for address in addresses))


def _is_immutable(x: Any) -> bool:
    return type(x) in _IMMUTABLE or (isinstance(x, tuple) and all(map(_is_immutable, x)))


def _is_same(x: Any, old: Any) -> bool:
    return _is_immutable(x) and bool(frozen(x) == frozen(old))


@functools.cache
def _loose_maker(types: tuple[type | None, ...], length: int) -> Callable[..., Repeat]:
    """A type of None stands for a tensor."""
    tensors = [i for i, kind in enumerate(types) if kind is None]
    constants = range(len(types), length)
    alike = [f"type(x{i}) is types[{i}]" for i, kind in enumerate(types) if kind]
    alike += [f"(x{i} is old{i} or is_same(x{i}, old{i}))" for i in constants]
    fixed = [f"old{i}" for i in constants] + [f"offset{i}" for i in tensors]
    scope: dict[str, Any] = {"types": types, "is_same": _is_same}
    source = f"""
def make(matches, setting, debug, launch, seen, {", ".join(fixed)}):
    def repeat({", ".join(f"x{i}" for i in range(length))}):
        if {" and ".join([*alike, f"matches({', '.join(f'x{i}' for i in tensors)})"])} and setting() is debug:
            numbers = {"".join(f"{n}, " for i, kind in enumerate(types) for n in numbers_of(f"x{i}", kind))}
            {"; ".join(f"p{i} = x{i}.data_ptr()" for i in tensors)}
            key = hash(numbers)
            if key not in seen and {" and ".join(f"p{i} and p{i} & 15 == offset{i}" for i in tensors)}:
                if len(seen) >= {_MOST_SEEN}:
                    seen.clear()
                seen.add(key)
                return launch(numbers, [{", ".join(f"p{i}" for i in tensors)}])
        return False
    return repeat
"""
    exec(source, scope)
    make: Callable[..., Repeat] = scope["make"]
    return make


@functools.cache
def _maker(places: tuple[bool, ...], pairs: tuple[tuple[int, ...], ...]) -> Callable[..., Repeat]:
    """Straight-line code takes a third of the time of a loop over the arguments."""
    tensors = [f"x{i}" for i, is_tensor in enumerate(places) if is_tensor]
    others = [f"x{i}" for i, is_tensor in enumerate(places) if not is_tensor]
    fixed = [f"old_{x}" for x in others] + [f"offset{i}" for i in range(len(tensors))]
    fixed += [f"{bound}{i}_{j}" for i, j in pairs for bound in ("low", "high")]
    # Zeros that are equal may differ in sign.
    alike = [f"({x} is old_{x} or type({x}) is type(old_{x}) and {x} == old_{x} != 0)" for x in others]
    fit = [f"p{i} and p{i} & 15 == offset{i}" for i in range(len(tensors))]
    fit += [f"not low{i}_{j} < p{j} - p{i} < high{i}_{j}" for i, j in pairs]
    pointers = ", ".join(f"p{i}" for i in range(len(tensors)))
    scope: dict[str, Any] = {}
    source = f"""
def make(matches, is_stale, setting, debug, launch, stream, recent, {", ".join(fixed)}):
    def repeat({", ".join(f"x{i}" for i in range(len(places)))}):
        if {" and ".join([*alike, f"matches({', '.join(tensors)})"])}:
            if setting() is debug and not is_stale():
                key = stream(), {", ".join(f"{x}.data_ptr()" for x in tensors)}
                start = recent(key)
                if start is not None and not start():
                    return True
                _, {pointers} = key
                if {" and ".join(fit)}:
                    launch([{pointers}])
                    return True
        return False
    return repeat
"""
    exec(source, scope)
    make: Callable[..., Repeat] = scope["make"]
    return make

"""Turns a call with torch tensors into the keys under which its plan is kept."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from tilewright.runtime.arguments import frozen, torch_types
from tilewright.runtime.executors import debug_setting

Kind = tuple[Any, ...]  # the arguments' types, dtypes, devices and alignments, and the constants
Numbers = tuple[Any, ...]  # in order, each tensor's shape and its strides, and each scalar
Reader = Callable[..., tuple[Kind, Numbers, list[int]]]  # takes the arguments and then the constants


def numbers_of(x: str, kind: type | None) -> list[str]:
    """Expressions for the `Numbers` of an argument of this type, or of a tensor."""
    if kind is None:
        return [f"{x}.shape", f"{x}.stride()"]
    if kind is float:
        return [f"{x} or repr({x})"]  # the two zeros are equal, and their texts are not
    if kind not in (int, bool, type(None)):
        raise TypeError(kind)
    return [] if kind is type(None) else [x]


@functools.lru_cache(maxsize=1024)
def reader_for(count: int, *types: type) -> Reader:
    """For `count` arguments and then constants of these types. Raises TypeError if it cannot read them.

    Straight-line code takes a third of the time of a loop over the arguments.
    """
    kind, tensors = ["this", "debug_setting()"], []
    numbers: list[str] = []
    for i, given in enumerate(types):
        x = f"x{i}"
        if i >= count:
            kind.append(x if given in (int, bool, str) else f"frozen({x})")
        elif given in torch_types:
            tensors.append(i)
            kind += f"{x}.dtype", f"{x}.device", f"{x}.is_neg()", f"p{i} & 15 if p{i} else None"
            numbers += numbers_of(x, None)
        else:
            numbers += numbers_of(x, given)
    scope: dict[str, Any] = {"this": types, "debug_setting": debug_setting, "frozen": frozen}
    pointers = ", ".join(f"p{i}" for i in tensors)
    source = f"""
def read({", ".join(f"x{i}" for i in range(len(types)))}):
    {"; ".join(f"p{i} = x{i}.data_ptr()" for i in tensors)}
    return ({", ".join(kind)}), ({"".join(f"{n}, " for n in numbers)}), [{pointers}]
"""
    exec(source, scope)
    read: Reader = scope["read"]
    return read

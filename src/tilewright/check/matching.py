"""Finds the candidate's tensor for each of the reference's, under whatever name it keeps it."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from typing import NamedTuple


class Weight(NamedTuple):
    """A parameter, buffer or tensor attribute, as its model was built."""

    number: int
    """Its place in the order of registration."""
    path: str | None
    """As in `state_dict`; None if the model did not keep it."""
    name: str
    shape: list[int]
    is_parameter: bool
    digest: int


def match(
    reference: Sequence[Weight], candidate: Sequence[Weight], paths: Collection[str]
) -> dict[str, Weight]:
    """By path and shape. Failing that, it guesses the first spare tensor with the same initial values."""
    shapes = {x.path: x.shape for x in reference if x.path}
    found = {x.path: x for x in candidate if x.path and shapes.get(x.path) == x.shape}
    spare = [x for x in candidate if x.path not in found]
    for x in reference:
        if x.path and x.path in paths and x.path not in found:
            alike = [y for y in spare if (y.digest, math.prod(y.shape)) == (x.digest, math.prod(x.shape))]
            if alike:
                found[x.path] = min(alike, key=lambda y: (y.name != x.name, y.is_parameter != x.is_parameter))
                spare.remove(found[x.path])
    return {path: x for path, x in found.items() if path in paths}

"""What one call of a function did, step by step. Its tensors lie in roots: those given, then those made."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor

from tilewright.ops.plans.forms import Place, Reading
from tilewright.ops.plans.geometry import Geometry
from tilewright.ops.plans.traces import Trace
from tilewright.runtime.planners import Plan


class Allocate(NamedTuple):
    root: int


class Zero(NamedTuple):
    root: int


class Launch(NamedTuple):
    plan: Plan
    places: list[Place]
    reading: Reading | None  # if some of its numbers are symbolic, so that the plan does not serve
    is_ours: bool  # a kernel of the library, whose globals are taken never to change


class View(NamedTuple):
    """A view of a given tensor that autograd must see made, such as a weight's transpose."""

    function: Callable[..., Any]
    root: int


class Delegate(NamedTuple):
    """A call that goes through autograd, and gives these roots."""

    function: Callable[..., Any]
    arguments: tuple[Any, ...]  # each tensor as its place, or as a `View`
    roots: range | int  # a range for a tuple


@dataclass
class Script:
    roots: list[Tensor]
    geometries: list[Geometry | None]  # of the roots
    trace: Trace
    steps: list[Allocate | Zero | Launch | Delegate] = field(default_factory=list)
    mutated: set[int] = field(default_factory=set)  # the roots whose versions go up
    results: list[tuple[Tensor, Place] | None] = field(default_factory=list)

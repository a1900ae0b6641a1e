"""What a back end gives the runtime for a call whose sizes and scalars are known."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from tilewright import ir

Launcher = Callable[[list[int]], None]  # takes the arrays' addresses
Spell = Callable[[Any], str]  # gives the Python expression for a number, or a name for any other object
Writer = Callable[[Sequence[ir.Number], Sequence[str], Spell], list[str] | None]
Recent = Callable[[tuple[int, ...]], Callable[[], int] | None]


@dataclass(frozen=True, slots=True)
class CacheableProgram:
    """A loaded kernel that needs nothing of a call but its numbers, so that the call cache can launch it.

    `write` takes parameters, which may be symbolic, and expressions for the addresses. It gives lines of
    Python that do what `prepare` and its launcher would, or None if it has no quicker way than those.
    `launch_once` takes parameters and addresses, and is quicker than those two for a launch not repeated.
    """

    prepare: Callable[[Sequence[ir.Number]], Launcher]
    write: Writer = lambda parameters, pointers, spell: None
    launch_once: Callable[[Sequence[ir.Number], list[int]], None] | None = None

    def __call__(self, parameters: Sequence[ir.Number], arrays: object) -> Launcher:
        return self.prepare(parameters)


NO_SHORTCUT: tuple[Callable[[], int], Recent] = int, dict[Any, Any]().get


def recent_launches(launcher: Launcher) -> tuple[Callable[[], int], Recent]:
    """A function for the current stream, and one that looks up a launch by that and the addresses.

    What it finds launches by one call into the driver and returns 0, or else has done nothing.
    """
    return getattr(launcher, "shortcut", NO_SHORTCUT)

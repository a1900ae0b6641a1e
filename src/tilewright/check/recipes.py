"""How the inputs of one call are made from two draws of `get_inputs()`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Recipe:
    """Each step is linear in the draws or keeps zeros, so a triangular or symmetric input stays one."""

    draw: int = 0
    blend: float = 0
    """How far to move towards the other draw."""
    signed: Sequence[str] = ()
    """The inputs that become the difference of the draws."""
    negative: Sequence[str] = ()
    near_one: Sequence[str] = ()
    """The inputs that become positive, and within `spread` of 1."""
    spread: float = 0
    scale: float = 1
    """For the inputs in `scaled`."""
    scaled: Sequence[str] = ()

    @property
    def is_given(self) -> bool:
        """Whether the values lie in the range of `get_inputs()`."""
        return not (self.signed or self.negative or self.near_one or self.scaled)

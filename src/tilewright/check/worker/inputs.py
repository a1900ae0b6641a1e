"""Makes the inputs of each call. Both sides do so from the same draws, and get the same bits."""

from __future__ import annotations

from typing import Any

import torch

from tilewright.check.recipes import Recipe
from tilewright.check.worker.bits import checksum, chunks
from tilewright.check.worker.serialization import Serialized


def is_continuous(x: torch.Tensor) -> bool:
    """Whole numbers in a float tensor are labels or masks, which must stay as they are."""
    return x.is_floating_point() and any(_wide(y).nan_to_num(0, 0, 0).frac().any() for y in chunks(x))


def jitter(x: torch.Tensor, width: float) -> None:
    """Moves each element by up to half of `width` times itself. A negative width gives the opposite moves."""
    x.mul_(_uniform(x, x.numel()).to(x.dtype).sub_(0.5).mul_(width).add_(1))


class Buffers:
    """The tensors that a model is called on."""

    def __init__(self, device: torch.device) -> None:
        self.tensors: dict[str, torch.Tensor] = {}
        self._device = device
        self._layout: object = None

    def fill(
        self, draws: list[Serialized], recipe: Recipe, continuous: list[str], moved: bool = False
    ) -> list[Any]:
        """Gives the arguments. Unless `moved`, addresses and version counters stay, to mislead a cache."""
        own, other = draws[recipe.draw], draws[1 - recipe.draw]
        if moved or self._layout != self._layout_for(own):
            self.tensors = {name: own.empty_like(name, self._device) for name in own.tensors}
            self._layout = self._layout_for(own)
        for name, x in own.tensors.items():
            target = self.tensors[name].data
            if name not in continuous or recipe == Recipe(recipe.draw):
                target.copy_(x)
                continue
            partner = other.tensors[name] if other.tensors[name].shape == x.shape else x
            dense = target if target.is_contiguous() else target.contiguous()
            for i, (out, y, z) in enumerate(zip(chunks(dense), chunks(x), chunks(partner), strict=True)):
                out.copy_(_varied(name, y.to(self._device), z.to(self._device), recipe, i))
            if dense is not target:
                target.copy_(dense)
        return list(own.value(self.tensors))

    def checksums(self, *, on_host: bool) -> dict[str, object]:
        return {name: checksum(x.cpu() if on_host else x) for name, x in self.tensors.items()}

    def _layout_for(self, packed: Serialized) -> object:
        return packed.description(), [(x.shape, x.stride(), x.data_ptr()) for x in self.tensors.values()]


def _varied(name: str, x: torch.Tensor, other: torch.Tensor, recipe: Recipe, seed: int) -> torch.Tensor:
    y = own = _wide(x)
    if recipe.blend or name in (*recipe.signed, *recipe.near_one):
        partner = _wide(other)
        if torch.equal(own, partner):
            partner = own * (0.5 + _uniform(x, seed))
        y = own - partner if name in recipe.signed else torch.lerp(own, partner, recipe.blend)
        if name in recipe.near_one:
            ratio = ((own.abs() - partner.abs()) / (own.abs() + partner.abs())).nan_to_num(0)
            y = (own != 0) * (1 + recipe.spread * ratio)
    if name in recipe.negative:
        y = -y.abs()
    if name in recipe.scaled:
        y = y * recipe.scale
    limit = torch.finfo(x.dtype).max
    return torch.where(y.isfinite() & own.isfinite(), y.clamp(-limit, limit), own)


def _wide(x: torch.Tensor) -> torch.Tensor:
    return x if x.dtype == torch.float64 else x.float()


def _uniform(x: torch.Tensor, seed: int) -> torch.Tensor:
    generator = torch.Generator(x.device).manual_seed(seed)
    return torch.rand(x.shape, generator=generator, device=x.device, dtype=torch.float32)

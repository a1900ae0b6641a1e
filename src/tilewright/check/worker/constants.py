"""Gives other values to weights that start constant, such as a zero gate, behind which work could be skipped.

The values are in place while a model is built, since a candidate may fold them into other weights then.
"""

from __future__ import annotations

import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from tilewright.check.matching import Weight
from tilewright.check.worker import bits, models
from tilewright.check.worker.gates import TINY

_SMALL = 0.25  # in 16 bits, such values may hide work as zeros do
_FEW_VALUES = 64  # more that ignore the seed are a table, or trained weights
_MIN_STEP = 0.05
_DIGEST_ELEMENTS = 1024
_DTYPES = {
    *(torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.complex128, torch.complex64),
    *(torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool),
}

Place = tuple[nn.Module, str]  # of a module's tensor


def starts_constant(name: str, x: torch.Tensor) -> bool:
    """Of parameters and running statistics. A trainable one may have two values, as an identity does."""
    if not (isinstance(x, nn.Parameter) or (name.startswith("running_") and x.is_floating_point())):
        return False
    if not x.requires_grad:
        return is_uniform(x)
    low, high = (x := _real(x)).aminmax()
    return bool(((x - low <= TINY) | (high - x <= TINY)).all())


def is_uniform(x: torch.Tensor) -> bool:
    return bool((_real(x) - _real(x.flatten()[0])).abs().max() <= TINY)


def constant_elements(x: torch.Tensor, reseeded: torch.Tensor | None) -> torch.Tensor | None:
    """Those that are zero, or the same under another seed; None if chance would explain them."""
    chance = 4 * torch.finfo(x.dtype).eps if x.is_floating_point() else 0
    found = (x := _real(x)) == 0
    if reseeded is not None and (y := _real(reseeded)).shape == x.shape:
        y = y.to(x)
        same = (x == y) | ((x - y).abs() <= 1e-5 * x.nan_to_num(0, 0, 0).abs().max())
        if same.sum() < 3:  # two draws of a small tensor agree in a place or two, but seldom on an integer
            same &= x == x.float().round()
        if len((x[same].float() / TINY).round().unique()) <= _FEW_VALUES:
            found |= same
    return found.cpu() if found.sum() > max(chance, 1e-3) * x.numel() else None


def is_pruned(x: torch.Tensor, masks: list[torch.Tensor]) -> bool:
    """Whether its zeros are the problem's own: those of a mask, or of a 2:4 matrix."""
    zeros = x == 0
    if x.ndim == 2 and len(x) > 1 and x.shape[1] % 4 == 0 and (zeros.reshape(-1, 4).sum(1) == 2).all():
        return True
    for mask in masks:
        with suppress(RuntimeError):  # it does not broadcast
            if zeros.any() and zeros.equal((mask == 0).to(x.device).expand_as(x)):
                return True
    return False


def varied(
    constants: Mapping[str, torch.Tensor], elements: Mapping[str, torch.Tensor], seed: int
) -> dict[str, torch.Tensor]:
    """Each keeps its likely domain: its sign, a size under 1, and its order among a module's bounds.

    Of those in `elements`, only these change.
    """
    generator, result = torch.Generator().manual_seed(seed), {}
    for name, constant in constants.items():
        x = _real(constant).cpu().double()
        if not (constant.is_floating_point() or constant.is_complex()):
            whole = torch.where(x.abs() > 1, x - x.sign(), 2 * x + (x == 0))
            result[name] = (1 - x if constant.dtype == torch.bool else whole).to(constant.dtype)
            continue
        is_zero, is_small = x.abs() <= TINY, x.abs() < _SMALL
        step = torch.where(is_small, 0.5, torch.maximum(x.abs() / 2, x.abs() - 1))
        for other, y in constants.items():
            if other.rpartition(".")[0] == name.rpartition(".")[0] and _real(y).shape == x.shape:
                gap = (_real(y).cpu().double() - x).abs()
                step = torch.where(gap > TINY, step.minimum((gap / 2).clamp(min=_MIN_STEP)), step)
        size, side = torch.rand((2, *x.shape), generator=generator, dtype=x.dtype, device="cpu")
        # Small values grow and the others shrink, large ones to near 1, where no sigmoid is saturated.
        step = step - (1 - size) * (step / 2).clamp(max=1)
        step *= torch.where(is_zero, 1, torch.where(is_small, x.sign(), -x.sign()))
        if x.squeeze().ndim > 1:
            # A matrix must not amplify its input. One full step a row keeps an elementwise weight in sight.
            fan_in = x.squeeze()[0].numel()
            step = torch.where(size < 1 / fan_in, step, step / fan_in**0.5)
        # Of several values, half go the other way if that keeps their domain.
        keeps_domain = is_zero | (~is_small & ((x.abs() >= 1) | ((x - step).abs() < 1)))
        is_flipped = (side < 0.5) & (x.numel() > 1) & keeps_domain
        x = x + torch.where(is_flipped, -step, step) * elements.get(name, 1)
        result[name] = (torch.view_as_complex(x.contiguous()) if constant.is_complex() else x).to(
            constant.dtype
        )
    return result


def build(make: Callable[[], Any], pins: Mapping[int, torch.Tensor]) -> tuple[Any, list[Place]]:
    """Also gives the places of its tensors, by which `pins` are numbered. Some may be discarded."""
    with _registrations(pins) as places:
        model = make()
    if isinstance(model, nn.Module):  # copies of modules register nothing, nor do plain attributes
        for _, module, name, _ in models.tensors(model):
            places.setdefault((id(module), name), (module, name))
    for index, (module, name) in enumerate(places.values()):
        if index in pins:
            _assign(models.members(module).get(name), pins[index])
    return model, list(places.values())


def inventory(model: nn.Module, places: list[Place]) -> list[Weight]:
    """A tensor with several places is listed once, at the first that is part of the model."""
    paths = {(id(module), name): path for path, module, name, _ in models.tensors(model)}
    found: dict[int, Weight] = {}
    for index, (module, name) in enumerate(places):
        x, path = models.members(module).get(name), paths.get((id(module), name))
        if x is not None and _is_plain(x) and (id(x) not in found or (path and not found[id(x)].path)):
            # Rounded, so that a copy in half precision has the same digest.
            sample = _real(x.flatten()[:: x.numel() // _DIGEST_ELEMENTS | 1]).cpu().to(torch.bfloat16)
            digest = zlib.crc32(bits.raw(sample).numpy().data)
            found[id(x)] = Weight(index, path, name, list(x.shape), isinstance(x, nn.Parameter), digest)
    return list(found.values())


class _Pinned(TorchFunctionMode):
    """Puts the values back whenever an initialiser has written over them."""

    def __init__(self) -> None:
        super().__init__()
        self.pins: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}  # by identity, and by address for views

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        for x in (result, *args[:1]):
            if _is_plain(x) and (pin := self.pins.get(id(x)) or self.pins.get(_address(x))):
                _assign(*pin)
        return result


@contextmanager
def _registrations(pins: Mapping[int, torch.Tensor]) -> Iterator[dict[tuple[int, str], Place]]:
    places: dict[tuple[int, str], Place] = {}
    indices: dict[tuple[int, str], int] = {}
    mode = _Pinned()

    def hook(module: nn.Module, name: str, x: torch.Tensor) -> None:
        places[id(module), name] = module, name
        if (index := indices.setdefault((id(module), name), len(indices))) in pins and _is_plain(x):
            _assign(x, pins[index])
            mode.pins[id(x)] = mode.pins[_address(x)] = x, pins[index]

    with (
        nn.modules.module.register_module_parameter_registration_hook(hook),
        nn.modules.module.register_module_buffer_registration_hook(hook),
        mode if pins else nullcontext(),
    ):
        yield places


def _real(x: torch.Tensor) -> torch.Tensor:
    """Floats, with a last axis for the two parts of complex numbers."""
    x = torch.view_as_real(x.detach().resolve_conj()) if x.is_complex() else x.detach()
    return x if x.is_floating_point() else x.float()


def _address(x: torch.Tensor) -> int:
    return x.untyped_storage().data_ptr()


def _assign(x: Any, values: torch.Tensor) -> None:
    if _is_plain(x) and x.numel() == values.numel():
        x.data.copy_(values.view(x.shape))


def _is_plain(x: Any) -> bool:
    if type(x) not in (torch.Tensor, nn.Parameter) or x.layout != torch.strided or x.is_nested or x.is_meta:
        return False
    return x.dtype in _DTYPES and x.numel() > 0 and 0 not in x.stride()

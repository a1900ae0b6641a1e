"""`pack_2to4`, and the packed matrix that it makes. Pickles name this module, so it must not move."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from tilewright.kernels.sparse.format import BLOCK_K, BLOCK_ROWS, LINE_WORDS, pack, unpack
from tilewright.ops.core.custom_op import library_op
from tilewright.ops.core.fallbacks import staged

FORMAT_VERSION = 1
_DTYPES = (torch.float16, torch.bfloat16, torch.float8_e4m3fn)
_MAX_GROUPS = 2**31 - 1  # the first crowded one is found with a 32-bit atomic, which every target has


def _shapes(rows: int, depth: int) -> tuple[tuple[int, int], tuple[int, int]]:
    """Of the values, and of the positions."""
    blocks = (depth + BLOCK_K - 1) // BLOCK_K
    return (rows, blocks * BLOCK_K // 2), ((rows + BLOCK_ROWS - 1) // BLOCK_ROWS, blocks * LINE_WORDS)


def _check_dtype(name: str, dtype: torch.dtype) -> None:
    if dtype not in _DTYPES:
        raise TypeError(f"{name} takes float16, bfloat16 or float8_e4m3fn, not {dtype}")


@dataclass(frozen=True, eq=False)
class Packed2to4:
    """An M x K matrix that keeps two of each four elements along K. Its layout is the same on all devices."""

    values: Tensor
    positions: Tensor
    shape: tuple[int, int]

    def __post_init__(self) -> None:
        _check_dtype("Packed2to4", self.values.dtype)
        found, wanted = (tuple(self.values.shape), tuple(self.positions.shape)), _shapes(*self.shape)
        if min(self.shape) < 0 or found != wanted or self.positions.dtype != torch.uint32:
            raise ValueError(
                f"a packed {self.shape[0]} x {self.shape[1]} matrix has values {wanted[0]} and uint32 "
                f"positions {wanted[1]}, not {found[0]} and {self.positions.dtype} {found[1]}"
            )
        if self.values.device != self.positions.device:
            raise ValueError(f"values are on {self.values.device}, and positions on {self.positions.device}")

    @property
    def dtype(self) -> torch.dtype:
        return self.values.dtype

    @property
    def device(self) -> torch.device:
        return self.values.device

    def to(self, device: torch.device | str) -> Packed2to4:
        """Only the device can change: the order of the positions depends on the dtype's width."""
        device = torch.device(device)
        return Packed2to4(self.values.to(device), self.positions.to(device), self.shape)

    def to_dense(self) -> Tensor:
        return unpacked(self.values.detach(), self.positions, self.shape[1])

    def state_dict(self) -> dict[str, Tensor]:
        """Plain tensors, for `torch.save` or safetensors. The header holds the format's version, M and K."""
        header = torch.tensor([FORMAT_VERSION, *self.shape])
        return {"header": header, "values": self.values, "positions": self.positions}

    @classmethod
    def from_state_dict(cls, state: Mapping[str, Tensor]) -> Packed2to4:
        """Checks every position, since the tensor cores leave the effect of an invalid one undefined."""
        if missing := [name for name in ("header", "values", "positions") if name not in state]:
            raise ValueError(f"this is not a packed 2:4 matrix: it lacks {' and '.join(missing)}")
        header = state["header"].flatten().tolist()
        if state["header"].dtype != torch.int64 or header[:1] != [FORMAT_VERSION] or len(header) != 3:
            raise ValueError(
                f"this release reads packed 2:4 matrices whose header is int64 [{FORMAT_VERSION}, M, K], "
                f"that is format {FORMAT_VERSION}; this header begins {header[:4]}"
            )
        packed = cls(state["values"], state["positions"], (header[1], header[2]))
        words = packed.positions.view(torch.int32)
        # In each code, second + (3 - first) reaches 4 exactly when second > first.
        rising = ((words >> 2 & 0x33333333) + (~words & 0x33333333)) & 0x44444444
        if len(invalid := ((rising != 0x44444444) & (words != 0)).nonzero()):
            raise ValueError(f"positions{invalid[0].tolist()} holds a pair of places that do not rise")
        return packed


@staged("pack_2to4")
def pack_2to4(a: Tensor) -> Packed2to4:
    """Packs a matrix that has at most two non-zeros in each four along a row. Waits for the device."""
    _check_dtype("pack_2to4", a.dtype)
    if a.ndim != 2 or a.layout != torch.strided:
        raise ValueError(
            f"pack_2to4 takes a strided matrix, not a {a.layout} tensor of shape {list(a.shape)}"
        )
    M, K = a.shape
    values_shape, positions_shape = _shapes(M, K)
    groups = values_shape[1] // 2
    if M * groups >= _MAX_GROUPS:
        raise ValueError(f"pack_2to4 takes fewer than 2**33 elements, not {M} x {K}")
    values, positions = a.new_empty(values_shape), a.new_empty(positions_shape, dtype=torch.uint32)
    if a.numel() and not a.is_meta:
        crowded = torch.full((1,), _MAX_GROUPS, dtype=torch.int32, device=a.device)
        pack(a.detach(), values, positions, crowded)
        if (first := int(crowded)) != _MAX_GROUPS:
            row, start = first // groups, first % groups * 4
            group = a[row, start : start + 4].tolist()
            raise ValueError(
                f"pack_2to4 needs at most two non-zeros in each four along a row, "
                f"but a[{row}, {start}:{start + len(group)}] is {group}"
            )
    return Packed2to4(values, positions, (M, K))


@library_op("tilewright::unpack_2to4")
def unpacked(values: Tensor, positions: Tensor, depth: int) -> Tensor:
    out = values.new_empty((values.shape[0], depth))
    if out.numel():
        unpack(values, positions, out)
    return out


unpacked.register_fake(lambda values, positions, depth: values.new_empty((values.shape[0], depth)))

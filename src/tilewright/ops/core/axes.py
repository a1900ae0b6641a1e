"""Views that give a kernel as few axes as the strides allow, so that no input is ever copied."""

from collections.abc import Iterable, Sequence

from torch import Tensor

Axis = tuple[int, tuple[int, ...]]  # a size, and each tensor's stride
_LONG = 16


def as_elements(*tensors: Tensor) -> list[Tensor]:
    """Tensors of one shape, with their axes in the order in which the last one's lie in memory."""
    axes = _in_memory_order(tensors, range(tensors[0].ndim), -1)
    return [_view(x, axes, i) for i, x in enumerate(tensors)]


def as_rows(dim: int, *tensors: Tensor) -> list[Tensor]:
    """Tensors with axis `dim` last. They agree in the other axes, of which at least one remains."""
    if not tensors[0].ndim:
        tensors = tuple(x[None] for x in tensors)
    first = tensors[0]
    axes = _in_memory_order(tensors, [axis for axis in range(first.ndim) if axis != dim % first.ndim], 0)
    if first.stride(dim) == 1:
        # A tile takes its rows from the last but one axis, so that had better be long.
        enough = min(max(axes)[0], _LONG)
        axes.sort(key=lambda axis: axis[0] >= enough)
    return [
        _view(x, [*axes, (x.shape[dim], (x.stride(dim),) * len(tensors))], i) for i, x in enumerate(tensors)
    ]


def merged(axes: Iterable[Axis]) -> list[Axis]:
    """Joins each axis to the one before it, if all tensors step through the two as through one."""
    result: list[Axis] = []
    for size, strides in axes:
        if result and size == 1:
            continue
        if result and result[-1][1] == tuple(size * stride for stride in strides):
            size *= result.pop()[0]
        result.append((size, strides))
    return result


def _in_memory_order(tensors: Sequence[Tensor], chosen: Sequence[int], lead: int) -> list[Axis]:
    shape = tensors[0].shape
    order = sorted((a for a in chosen if shape[a] > 1), key=tensors[lead].stride, reverse=True)
    axes = merged((shape[axis], tuple(x.stride(axis) for x in tensors)) for axis in order)
    return axes or [(1, (0,) * len(tensors))]


def _view(x: Tensor, axes: Sequence[Axis], number: int) -> Tensor:
    return x.as_strided([size for size, _ in axes], [strides[number] for _, strides in axes])

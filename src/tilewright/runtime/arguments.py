"""Reads the arguments of a call, whichever library they came from."""

from __future__ import annotations

import contextlib
import dataclasses
import enum
import functools
import sys
from collections.abc import Iterable, Mapping
from types import MethodType, WrapperDescriptorType
from typing import Any

import numpy as np

from tilewright import ir
from tilewright.ir import dtypes
from tilewright.runtime import dlpack
from tilewright.runtime.tensor_spec import TensorSpec, spec_of

torch_types: set[type] = set()  # tensor classes that a call has brought, so that torch need not be imported
SCALAR_TYPES = frozenset({"int", "float", "bool"})


@dataclasses.dataclass(slots=True)
class Array:
    name: str
    pointer: int
    spec: TensorSpec
    device: str
    writable: bool = True
    loan: object = None  # keeps alive what DLPack lent
    tensor: Any = None  # for a device that is given tensors, and not addresses

    @property
    def dtype(self) -> ir.DType:
        return self.spec.dtype

    @property
    def shape(self) -> tuple[int, ...]:
        return self.spec.shape

    @property
    def strides(self) -> tuple[int, ...]:
        return self.spec.strides

    @property
    def reach(self) -> tuple[int, int]:
        return self.spec.reach


Argument = Array | bool | int | float | None


def read(name: str, declared: str, x: Any) -> Argument:
    """One run-time argument. Raises TypeError, with the reason, for one that a kernel cannot take."""
    if type(x) in torch_types:
        array = _from_torch(name, x)
    elif x is None:
        return None
    elif isinstance(x, (int, float, np.generic)):
        return _scalar(name, declared, x.item() if isinstance(x, np.generic) else x)
    else:
        array = _from_any(name, x)
    if declared in SCALAR_TYPES:
        raise TypeError(f"'{name}' is declared as {declared}, but got a tensor of shape {array.shape}")
    if array.pointer % array.spec.dtype.itemsize:
        raise TypeError(f"the address of '{name}' is not a multiple of its element size")
    return array


def _scalar(name: str, declared: str, x: Any) -> bool | int | float:
    if declared == "Tensor" or (declared == "int" and isinstance(x, float)):
        raise TypeError(f"'{name}' is declared as {declared}, but got {x!r}")
    if isinstance(x, float):
        return float(x)
    if not isinstance(x, int):
        raise TypeError(f"'{name}' must be a real number, not {x!r}")
    if not -(1 << 63) <= x < 1 << 63:
        raise TypeError(f"'{name}' is {x}, which does not fit in 64 bits")
    return float(x) if declared == "float" else x if isinstance(x, bool) else int(x)


def _from_any(name: str, x: Any) -> Array:
    if isinstance(x, getattr(sys.modules.get("torch"), "Tensor", ())):
        torch_types.add(type(x))
        return _from_torch(name, x)
    if isinstance(x, np.ndarray):
        dtype = _dtype(name, _numpy_name(x.dtype))
        if any(stride % x.itemsize for stride in x.strides):
            raise TypeError(f"the strides of '{name}', {x.strides} bytes, are not whole elements")
        spec = spec_of(dtype, x.shape, tuple(stride // x.itemsize for stride in x.strides))
        return Array(name, x.__array_interface__["data"][0], spec, "cpu", x.flags.writeable)
    if not (hasattr(x, "__dlpack__") and hasattr(x, "__dlpack_device__")):
        advice = "put a parameter after * to make it a compile-time constant"
        if isinstance(x, Iterable) and not isinstance(x, str | bytes):
            advice = f"pass list({name}{'.values()' * isinstance(x, Mapping)}), or {advice}"
        raise TypeError(
            f"'{name}' must be an array, a number, None, or a tuple or list of those, "
            f"not a {type(x).__name__}; {advice}"
        )
    try:
        loan = dlpack.borrow(x)
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise TypeError(f"'{name}' cannot be shared through DLPack: {error}") from None
    spec = spec_of(_dtype(name, loan.dtype), loan.shape, loan.strides)
    return Array(name, loan.pointer, spec, loan.device, loan.writable, loan.capsule)


def _from_torch(name: str, x: Any) -> Array:
    try:
        pointer, spec = x.data_ptr(), _torch_spec(x.dtype, x.shape, x.stride())
    except RuntimeError:
        raise TypeError(f"'{name}' is not a plain strided tensor") from None
    except KeyError:
        raise _unknown_dtype(name, str(x.dtype).removeprefix("torch.")) from None
    if x.is_neg():
        raise TypeError(f"'{name}' is a view that torch negates lazily; pass its resolve_neg()")
    device = _device_name(x.device)
    if not pointer and spec.reach[1] and device != "meta":
        raise TypeError(f"'{name}' has elements but no memory, as a fake, wrapped or freed tensor has")
    if device.startswith("mps"):
        # Its data_ptr is the address of a Metal object plus an offset. Those of unrelated tensors lie close
        # together, so each buffer is given a range of its own, in which overlaps and alignment are true.
        offset = x.storage_offset() * spec.dtype.itemsize
        return Array(name, (pointer - offset << 64) + offset, spec, device, tensor=x)
    return Array(name, pointer, spec, device)


@functools.lru_cache(maxsize=256)
def _torch_spec(dtype: object, shape: tuple[int, ...], strides: tuple[int, ...]) -> TensorSpec:
    return TensorSpec(_torch_dtype(dtype), tuple(shape), strides)


@functools.cache
def _torch_dtype(dtype: object) -> ir.DType:
    return dtypes.DTYPES[str(dtype).removeprefix("torch.")]


@functools.lru_cache(maxsize=256)
def _numpy_name(dtype: np.dtype[Any]) -> str:
    """NumPy works a name out in Python, which takes microseconds."""
    return dtype.name if dtype.isnative else dtype.str


@functools.cache
def _device_name(device: Any) -> str:
    return str(device if device.type not in ("cpu", "meta") else device.type)


def _dtype(name: str, spelled: str) -> ir.DType:
    if spelled not in dtypes.DTYPES:
        raise _unknown_dtype(name, spelled)
    return dtypes.DTYPES[spelled]


def _unknown_dtype(name: str, spelled: str) -> TypeError:
    return TypeError(f"'{name}' has dtype {spelled}; a kernel takes {', '.join(dtypes.DTYPES)}")


def frozen(constant: Any) -> Any:
    """A constant as a key that tells apart what Python finds equal, such as 1, 1.0 and True."""
    kind: Any = type(constant)
    if kind is int or kind is str or constant is None:
        return constant
    if kind is float:
        return constant.hex(), float
    if kind is bool or kind is ir.DType:
        return kind, constant
    if isinstance(constant, tuple | list):
        key = kind, *map(frozen, constant)
        return (key, _attributes(constant)) if kind.__dictoffset__ else key
    if isinstance(constant, dict):
        key = kind, *map(frozen, constant.items())
        return (key, _attributes(constant)) if kind.__dictoffset__ else key
    if isinstance(constant, set | frozenset):
        return kind, frozenset(map(frozen, constant))
    if isinstance(constant, np.generic):
        return kind, constant.tobytes()
    if kind is range:
        return kind, constant.start, constant.stop, constant.step
    if kind.__eq__ is object.__eq__ or isinstance(constant, enum.Enum):
        return kind, constant
    if dataclasses.is_dataclass(kind):
        fields = [frozen(getattr(constant, field.name)) for field in dataclasses.fields(kind)]
        has_more = len(getattr(constant, "__dict__", ())) > len(fields)
        return kind, *fields, has_more and _attributes(constant)
    has_attributes = kind.__dictoffset__ or hasattr(kind, "__slots__")
    return kind, constant, _text(constant), has_attributes and _attributes(constant)


def _text(constant: Any) -> str | bool:
    """A type written in C shows only in its text what == leaves out, such as a Decimal's trailing zeros."""
    kind: Any = type(constant)
    is_native = isinstance(kind.__repr__, WrapperDescriptorType) and kind.__repr__ is not object.__repr__
    return is_native and kind.__eq__ is not object.__eq__ and not callable(constant) and repr(constant)


def _attributes(constant: Any) -> Any:
    """What == may leave out. A kernel reads it from the first of several equal constants."""

    def key(x: Any) -> Any:
        if isinstance(x, list | tuple | set | frozenset | dict):
            return type(x), *map(key, x.items() if isinstance(x, dict) else x)
        if isinstance(x, int | float | str):
            return frozen(x)
        with contextlib.suppress(TypeError):
            return type(x), hash(x), x, _text(x)
        return MethodType(id, x)  # a bound method compares its object by identity

    state = object.__getstate__(constant)
    return key(state) if state else ()


def check_constant(name: str, x: Any) -> None:
    if hasattr(type(x), "__dlpack__"):
        raise TypeError(f"'{name}' is keyword-only and so a compile-time constant, but got an array")
    try:
        hash(frozen(x))
    except TypeError:
        raise TypeError(f"the constant '{name}' must be hashable, but is a {type(x).__name__}") from None

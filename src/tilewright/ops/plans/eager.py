"""When a call may go round torch's dispatcher."""

import functools
import operator
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad, profiler

from tilewright.ops.plans.symbols import Size

PLAIN_TYPES = frozenset({Tensor, torch.nn.Parameter})
SIMPLE_TYPES = frozenset({int, float, bool, str, type(None), torch.dtype, torch.device, torch.memory_format})
_C: Any = torch._C


def _mask(*names: str) -> int:
    keys = (_C.DispatchKeySet(_C._dispatch_key_parse(name)).raw_repr() for name in names)
    return int(functools.reduce(operator.or_, keys))


# Modes, transforms, tracing, functionalisation, sparsity and lazy negation each have a key of their own.
_UNUSUAL_KEYS = ~_mask(
    *(f"{layer}{device}" for layer in ("", "Autograd", "Autocast") for device in ("CPU", "CUDA", "MPS")),
    "ADInplaceOrView",
    "BackendSelect",
)


def is_observed() -> bool:
    """Whether something that has no dispatch key wants to see each operator."""
    return bool(
        profiler._is_profiler_enabled
        or forward_ad._current_level >= 0
        or _C._is_torch_function_mode_enabled()
    )


def is_plain(values: Iterable[Any]) -> bool:
    """Whether, autograd aside, the dispatcher would only hand these arguments to the operator's body."""
    if is_observed() or _C._dispatch_tls_local_include_set().raw_repr() & _UNUSUAL_KEYS:
        return False
    return _are_plain(values)


def _are_plain(values: Iterable[Any]) -> bool:
    for x in values:
        kind = type(x)
        if kind in PLAIN_TYPES:
            if _C._dispatch_keys(x).raw_repr() & _UNUSUAL_KEYS:
                return False
        elif kind is list or kind is tuple:
            if not _are_plain(x):
                return False
        elif kind not in SIMPLE_TYPES and kind is not torch.Size and kind is not Size:
            return False
    return True


def wants_gradient(values: Iterable[Any]) -> bool:
    return torch.is_grad_enabled() and bool(_C._any_requires_grad(*values))

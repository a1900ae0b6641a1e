"""Keeps `torch.compile` out of a kernel's call. Only traced code imports this, since it loads Dynamo."""

from collections.abc import Callable
from typing import Any

import torch

from tilewright.runtime.side_effects import USE_CUSTOM_OP


def _call(kernel: Callable[..., None], args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    kernel(*args, **kwargs)


_disable: Any = torch.compiler.disable
call_eagerly = _disable(_call, reason=f"a Tilewright kernel breaks the graph. {USE_CUSTOM_OP}")

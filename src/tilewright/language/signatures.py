"""A function's signature, whatever its annotations name."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable
from typing import Any

if sys.version_info >= (3, 14):
    from annotationlib import Format

    # Annotations are evaluated when they are asked for, and may name what only a type checker imports.
    _OPTIONS: dict[str, Any] = {"annotation_format": Format.FORWARDREF}
else:
    _OPTIONS: dict[str, Any] = {}


def signature_of(function: Callable[..., Any], *, follow_wrapped: bool = True) -> inspect.Signature:
    return inspect.signature(function, follow_wrapped=follow_wrapped, **_OPTIONS)


def type_name(annotation: Any) -> str:
    """The last word of an annotation, be it a class, a string or a forward reference."""
    text = getattr(annotation, "__forward_arg__", None) or getattr(annotation, "__name__", annotation)
    return str(text).rpartition(".")[2]

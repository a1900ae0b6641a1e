"""What a kernel may ask of the language's objects, and advice for habits from NumPy, PyTorch and Triton."""

from __future__ import annotations

import difflib
import inspect
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from tilewright import ir
from tilewright.frontend import other_names
from tilewright.language.arrays import Array, Tensor, describe
from tilewright.language.context import builder, fail
from tilewright.language.events import Event, Events, Ring
from tilewright.language.launches import Scope
from tilewright.language.loops import Loop, Span

# The rest of these objects' attributes are the compiler's own.
ATTRIBUTES: dict[type, frozenset[str]] = {
    Array: frozenset(name for name in vars(Array) if name[0] != "_") - {"extents"},
    Span: frozenset({"start", "stop", "indices"}),
    Event: frozenset({"wait", "arrive"}),
    Ring: frozenset({"full", "empty", "acquire", "wait", "release"}),
    Events: frozenset(),
    Loop: frozenset(),
    Scope: frozenset(),
}


def _closest(name: str, names: Iterable[str], prefix: str) -> str:
    return "".join(
        f"Did you mean {prefix}{x}?" for x in difflib.get_close_matches(name, list(names), 1, 0.75)
    )


def for_function(name: str) -> str:
    """What to write in place of another library's function."""
    public = sys.modules["tilewright"].__all__
    return (
        f"Use tw.{name}." if name in public else other_names.NAMES.get(name) or _closest(name, public, "tw.")
    )


def for_arguments(function: Callable[..., Any], args: Sequence[Any], keywords: Mapping[str, Any]) -> str:
    """What to write in place of another library's keywords, or else how one of our functions is called."""
    name = getattr(function, "__name__", "")
    is_public = getattr(sys.modules["tilewright"], name, None) is function
    if not (is_public or isinstance(getattr(function, "__self__", None), Array)):
        return ""
    signature = inspect.signature(function)
    try:
        signature.bind(*args, **keywords)
    except TypeError:
        advice = [_for_keyword(x, signature) for x in keywords if x not in signature.parameters]
        bare = [parameter.replace(annotation=parameter.empty) for parameter in signature.parameters.values()]
        usage = f"It is called as {'tw' if is_public else 'x'}.{name}{inspect.Signature(bare)}."
        return other_names.STORE if name == "store" else " ".join(filter(None, advice)) or usage
    return ""


def _for_keyword(name: str, signature: inspect.Signature) -> str:
    ours = other_names.RENAMED_KEYWORDS.get(name)
    return (
        f"Write {ours}= for {name}=." if ours in signature.parameters else other_names.KEYWORDS.get(name, "")
    )


def for_call(text: str) -> str:
    return "Use .shape[axis] for the length of an axis." if text.endswith(".size") else ""


def for_operands(*operands: Any) -> str:
    is_span = any(isinstance(x, Span) for x in operands)
    advice = (
        "A span is a slice. Compute with its .start, .stop or .indices(), as in k.start // 2 : k.stop // 2."
    )
    return advice if is_span else ""


def check_attribute(holder: Any, name: str) -> None:
    if holder is sys.modules["tilewright"] and not hasattr(holder, name):
        fail(f"tilewright has no '{name}'", hint=for_function(name))
    if inspect.ismodule(holder) and holder.__name__.startswith("triton.language"):
        fail(f"a kernel cannot use Triton's '{name}'", hint=for_function(name))
    for kind, public in ATTRIBUTES.items():
        if isinstance(holder, kind) and name not in public:
            hint = _closest(name, public, ".") or (f"It has {', '.join(sorted(public))}." if public else "")
            fail(
                f"{describe(holder)} has no attribute '{name}'",
                hint=(for_function(name) if kind is Array else "") or hint,
            )


def check_item(holder: Any, key: Any) -> None:
    is_tensors = isinstance(holder, tuple | list) and any(isinstance(x, Tensor) for x in holder)
    if is_tensors and isinstance(key, Array | Span):
        fail(
            f"a tuple or list of tensors takes a constant index, not {describe(key)}",
            hint="Loop over it around tw.parallel, with zip or enumerate: for x, y in zip(xs, ys). "
            "For its indices, use tw.unroll(range(len(xs))). Its independent steps share a launch.",
        )


def python_error(error: Exception, hint: str = "") -> ir.CompileError:
    """An error that Python raised while it evaluated part of a kernel, as ours."""
    if isinstance(error, RecursionError):
        return ir.CompileError("this is nested too deeply to compile", builder().location)
    return ir.CompileError(f"{type(error).__name__}: {error}", builder().location, hint=hint)

"""What a kernel may ask of the language's objects, and advice for habits from NumPy, PyTorch and Triton."""

from __future__ import annotations

import difflib
import inspect
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from tilewright import ir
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

_GRID = "Loop over the tiles instead: for m in tw.parallel(size, tile)."
_CONVERT = "Use .astype(dtype)."
_REPEAT = "Split the longer axis with .reshape(rows, -1, count), and broadcast against x[:, :, None]."
_MASK = "Use tw.where, as in tw.where(m.indices()[:, None] >= n.indices(), x, 0)."
_ADVICE = {
    "program_id": _GRID,
    "num_programs": _GRID,
    "load": "Index the tensor, as in x[m]. A span is clipped at the edge, so there is no mask.",
    "dot": "Use a @ b.",
    "static_range": "Use tw.unroll(range(n)).",
    "static_assert": "Use assert.",
    "device_print": "Use print.",
    "constexpr": "A keyword-only parameter is a compile-time constant.",
    "trans": "Use .T.",
    "t": "Use .T.",
    "mT": "Use .T for a matrix, and else .transpose(*axes).",
    **dict.fromkeys(("tril", "triu", "masked_fill"), _MASK),
    "permute": "Use .transpose(*axes).",
    "reshape": "Use x.reshape(shape).",
    "flatten": "Use .reshape(-1).",
    "ravel": "Use .reshape(-1).",
    "unsqueeze": "Index with None, as in x[:, None].",
    "expand_dims": "Index with None, as in x[:, None].",
    "repeat": _REPEAT,
    "repeat_interleave": _REPEAT,
    "interleave": "Use tw.stack([a, b], -1) and .reshape.",
    "join": "Use tw.stack([a, b], -1).",
    "newaxis": "Use None.",
    "numel": "Use .size.",
    "clone": "Use .copy().",
    "item": "A scalar needs no conversion; int(x) and float(x) work too.",
    "stride": "Index the tensor by its axes; any strides work.",
    "strides": "Index the tensor by its axes; any strides work.",
    "cat": "Use tw.concatenate.",
    "clamp": "Use tw.clip.",
    "relu": "Use tw.maximum(x, 0).",
    "array": "Use tw.stack, tw.full or tw.arange.",
    "empty": "Use tw.zeros for a tile, or tw.workspace for memory.",
    **dict.fromkeys(("to", "cast", "float", "half", "long", "type"), _CONVERT),
}
_KEYWORDS = {"dim": "axis", "keepdim": "keepdims", "keep_dims": "keepdims", "allow_tf32": "tf32"}


def _closest(name: str, names: Iterable[str], prefix: str) -> str:
    return "".join(
        f"Did you mean {prefix}{x}?" for x in difflib.get_close_matches(name, list(names), 1, 0.75)
    )


def for_function(name: str) -> str:
    """What to write in place of another library's function."""
    public = sys.modules["tilewright"].__all__
    return f"Use tw.{name}." if name in public else _ADVICE.get(name) or _closest(name, public, "tw.")


def for_arguments(function: Callable[..., Any], args: Sequence[Any], keywords: Mapping[str, Any]) -> str:
    """What to write in place of another library's keywords, or else how one of our functions is called."""
    renamed = " ".join(f"Write {_KEYWORDS[name]}= for {name}=." for name in keywords if name in _KEYWORDS)
    name = getattr(function, "__name__", "")
    if renamed or getattr(sys.modules["tilewright"], name, None) is not function:
        return renamed
    signature = inspect.signature(function)
    try:
        signature.bind(*args, **keywords)
    except TypeError:
        bare = [parameter.replace(annotation=parameter.empty) for parameter in signature.parameters.values()]
        return f"It is called as tw.{name}{inspect.Signature(bare)}."
    return ""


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
            "Its independent steps share a launch.",
        )


def python_error(error: Exception, hint: str = "") -> ir.CompileError:
    """An error that Python raised while it evaluated part of a kernel, as ours."""
    if isinstance(error, RecursionError):
        return ir.CompileError("this is nested too deeply to compile", builder().location)
    return ir.CompileError(f"{type(error).__name__}: {error}", builder().location, hint=hint)

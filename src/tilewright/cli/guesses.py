"""Guesses the arguments that `tilewright compile` was not told."""

from __future__ import annotations

import ast
import inspect
import itertools
import textwrap
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import tilewright as tw
from tilewright.cli.descriptions import TensorDescription, tensors_in

_SIZE, _BATCH, _ITEMS = 4096, 8, 4
_SCALARS = {"int": _SIZE, "float": 1.0, "bool": True}
_MAX_GUESSES = 200


def guesses(function: Callable[..., Any], given: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    """Values for the run-time parameters that have none, the likeliest first.

    Tensors take their dtype and sizes from those that were given, and their rank from how they are indexed.
    """
    tensors = tensors_in(given)
    dtype = tensors[0].dtype if tensors else tw.bfloat16
    count = next((len(x) for x in given.values() if isinstance(x, list | tuple)), _ITEMS)
    choices: dict[str, list[Any]] = {}
    for name, p in inspect.signature(function).parameters.items():
        if name in given or p.default is not p.empty or p.kind > p.POSITIONAL_OR_KEYWORD:
            continue
        if (declared := getattr(p.annotation, "__name__", p.annotation)) in _SCALARS:
            choices[name] = [_SCALARS[declared]]
        else:
            ranks = dict.fromkeys([_indexed_rank(function, name), 1, 2, 3])
            choices[name] = [TensorDescription(dtype, s) for rank in ranks for s in _shapes(rank, tensors)]
            if str(declared).lower().startswith(("list", "tuple", "sequence")):
                choices[name] = [[x] * count for x in choices[name]]
    options = list(choices.values())
    picks = (pick for total in range(sum(map(len, options)) + 1) for pick in _picks(options, total))
    return (dict(zip(choices, pick, strict=True)) for pick in itertools.islice(picks, _MAX_GUESSES))


def _picks(options: list[list[Any]], total: int) -> Iterator[tuple[Any, ...]]:
    """Each way to take one from every list, such that the places taken add up to `total`."""
    if not options and not total:
        yield ()
    elif options:
        for place, choice in enumerate(options[0][: total + 1]):
            yield from ((choice, *rest) for rest in _picks(options[1:], total - place))


def _shapes(rank: int, tensors: list[TensorDescription]) -> list[tuple[int, ...]]:
    if not tensors:
        return [(_BATCH,) * (rank - 2) + (_SIZE,) * min(rank, 2)]
    sizes = dict.fromkeys(size for x in tensors for size in x.sizes) or [_SIZE]
    alike = [x.sizes for x in tensors if len(x.sizes) == rank]
    return list(dict.fromkeys([*alike, *itertools.islice(itertools.product(sizes, repeat=rank), 16)]))


def _indexed_rank(function: Callable[..., Any], name: str) -> int:
    counts = []
    for node in ast.walk(ast.parse("if 1:\n" + textwrap.indent(inspect.getsource(function), " "))):
        if isinstance(node, ast.Subscript) and isinstance(node.value, ast.Name) and node.value.id == name:
            indices = node.slice.elts if isinstance(node.slice, ast.Tuple) else [node.slice]
            counts.append(sum(ast.unparse(index) != "None" for index in indices))
    return max(counts, default=2)

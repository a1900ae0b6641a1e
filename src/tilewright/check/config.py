"""The settings of a check, and the JSON files that hold them."""

from __future__ import annotations

import difflib
import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tilewright.ir import ArgumentError
from tilewright.runtime.files import read_json

SCHEMA_VERSION = 1
CELLS = ("eager", "graph", "compile", "graph+compile")
TOOLS = ("memcheck", "initcheck", "racecheck", "synccheck")


@dataclass(frozen=True)
class Config:
    seed: int = 0
    cuda_device_index: int = 0
    atol: float | None = None
    rtol: float | None = None
    min_percent_within_tolerance: float = 100
    timing_warmups: int = 3
    timing_trials: int = 20
    graph_warmups: int = 1
    graph_replays: int = 2
    tool_timeout_seconds: float = 300
    print_limit: int = 10
    repeats: int = 5
    bitwise: bool = True


_COMMON = ("seed", "cuda_device_index")
_TOLERANCES = ("atol", "rtol", "min_percent_within_tolerance")
# Each check and its keys, in the order in which a full run takes them.
KEYS = {
    "correctness": (*_COMMON, *_TOLERANCES),
    "determinism": (*_COMMON, *_TOLERANCES, "repeats", "bitwise"),
    "timing-matrix": (*_COMMON, *_TOLERANCES, "timing_warmups", "timing_trials"),
    "simulate": (*_COMMON, *_TOLERANCES, "tool_timeout_seconds"),
    "compute-sanitizer": (
        *_COMMON, *_TOLERANCES, "graph_warmups", "graph_replays", "tool_timeout_seconds", "print_limit",
    ),
}  # fmt: skip
ALL_KEYS = tuple(dict.fromkeys(key for keys in KEYS.values() for key in keys))
PARTS = {"timing-matrix": CELLS, "compute-sanitizer": TOOLS}

_MAX_COUNT = 1_000_000
_INTEGERS = {
    "seed": (0, 2**63 - 1),
    "cuda_device_index": (0, 1023),
    "timing_warmups": (0, _MAX_COUNT),
    "timing_trials": (1, _MAX_COUNT),
    "graph_warmups": (0, _MAX_COUNT),
    "graph_replays": (0, _MAX_COUNT),
    "print_limit": (0, _MAX_COUNT),
    "repeats": (2, _MAX_COUNT),
}
_NUMBERS = {
    "atol": ("zero or more", lambda x: 0 <= x < 1e300),
    "rtol": ("zero or more", lambda x: 0 <= x < 1e300),
    # Read as a percentage, a share such as 0.99 would let nearly anything pass.
    "min_percent_within_tolerance": ("over 1 and up to 100 (a percentage)", lambda x: 1 < x <= 100),
    "tool_timeout_seconds": (f"over 0 and up to {_MAX_COUNT}", lambda x: 0 < x <= _MAX_COUNT),
}


def read(path: Path, check: str | None) -> dict[str, Any]:
    """The settings that a file gives for one check, or for all."""
    try:
        return _settings(read_json(path), check)
    except OSError as error:
        raise ArgumentError(f"cannot read {path}: {error.strerror}") from None
    except json.JSONDecodeError as error:
        if not error.doc.strip():
            raise ArgumentError(f"{path} is empty", hint="For the defaults, write {}.") from None
        hint = "JSON is one object in braces, with no comments, and no comma after the last value."
        raise ArgumentError(f"{path} is not JSON: {error}", hint=hint) from None
    except (UnicodeError, RecursionError) as error:
        raise ArgumentError(f"{path} is not JSON: {error}") from None
    except ValueError as error:
        raise ArgumentError(f"{path}: {error}") from None


def document(config: Config, check: str) -> dict[str, Any]:
    """What `read` would turn into the same settings."""
    return {"schema_version": SCHEMA_VERSION} | {key: getattr(config, key) for key in KEYS[check]}


def suggestion(word: str, choices: tuple[str, ...]) -> str:
    close = difflib.get_close_matches(word.strip().lower(), choices, n=1)
    return f"Did you mean {close[0]!r}?" if close else f"Choose from {', '.join(choices)}."


def _settings(document: Any, check: str | None) -> dict[str, Any]:
    if not isinstance(document, dict):
        raise ValueError("a config is one JSON object, in braces")
    version = _integer("schema_version", document.pop("schema_version", SCHEMA_VERSION), 1, _MAX_COUNT)
    if version > SCHEMA_VERSION:
        raise ValueError(f"schema_version {version} is newer than {SCHEMA_VERSION}; upgrade Tilewright")
    keys = KEYS[check] if check else ALL_KEYS
    for key in document:
        if key in ALL_KEYS and key not in keys:
            owners = " and ".join(name for name in KEYS if key in KEYS[name])
            raise ValueError(f"{key!r} is a key of {owners}, not of {check}")
        if key not in keys:
            raise ValueError(f"unknown key {key!r}. {suggestion(key, ('schema_version', *keys))}")
    return {key: _value(key, value) for key, value in document.items()}


def _value(key: str, value: Any) -> Any:
    if key in _INTEGERS:
        return _integer(key, value, *_INTEGERS[key])
    if key == "bitwise":
        if not isinstance(value, bool):
            raise ValueError(f"bitwise must be true or false, not {json.dumps(value)}")
        return value
    if value is None and key in ("atol", "rtol"):
        return None
    bounds, holds = _NUMBERS[key]
    if type(value) not in (int, float) or not holds(value):
        raise ValueError(f"{key} must be a number, {bounds}, not {json.dumps(value)}")
    return float(value)


def _integer(key: str, value: Any, low: int, high: int) -> int:
    whole = type(value) is int or (type(value) is float and math.isfinite(value) and value.is_integer())
    if not (whole and low <= value <= high):
        raise ValueError(f"{key} must be an integer from {low} to {high}, not {json.dumps(value)}")
    return int(value)

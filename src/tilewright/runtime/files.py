"""Writes files so that no reader, and no crash, leaves half of one; and reads those that people may edit."""

from __future__ import annotations

import contextlib
import json
import os
from pathlib import Path
from typing import Any

PARTIAL = ".partial-"


def write_atomically(path: Path, data: bytes) -> None:
    # Not tempfile's name: its files are private, and a cache or a report should obey the umask.
    temporary = path.with_name(PARTIAL + os.urandom(8).hex())
    try:
        temporary.write_bytes(data)
        os.replace(temporary, path)
    finally:
        with contextlib.suppress(OSError):
            temporary.unlink()


def read_json(path: Path) -> Any:
    """Raises ValueError for a key that is given twice."""
    # Given bytes, `json` finds the encoding and drops a BOM.
    return json.loads(path.read_bytes(), object_pairs_hook=_without_repeats)


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found:
            raise ValueError(f"the key {key!r} is given twice")
        found[key] = value
    return found

"""A case's inputs and golden outputs in a safetensors file. docs/harness.md gives the format."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch

from tilewright.harness.case import Case, Input, Output, TensorSpec
from tilewright.harness.dependencies import dependencies
from tilewright.harness.digests import checksum, digest
from tilewright.ir import ArgumentError
from tilewright.runtime.files import write_atomically

FORMAT, VERSION = "tilewright-golden", "1"
_MAX_NAMED = 3  # of the dependencies that changed
_SAVE_AGAIN = "Save it again, with --save-golden or save_golden=."


def path_of(case: Case, directory: Path) -> Path:
    return directory / (re.sub(r"[^\w-]+", "_", case.name) + ".safetensors")


def dependencies_of(case: Case) -> dict[str, str]:
    initialisers = {name: x.init for name, x in case.flat.items() if isinstance(x, Input)}
    return dependencies({"golden": case.golden} | {f"{name}.init": x for name, x in initialisers.items()})


def save(
    case: Case,
    directory: Path,
    inputs: Mapping[str, Any],
    expected: Mapping[str, torch.Tensor],
    before: Mapping[str, str],
) -> None:
    """`before` is what `dependencies_of` gave before the data was made."""
    tensors = {f"input/{name}": x for name, x in inputs.items() if isinstance(x, torch.Tensor)}
    tensors |= {f"golden/{name}": x for name, x in expected.items()}
    tensors = {key: x.clone(memory_format=torch.contiguous_format) for key, x in tensors.items()}
    metadata = {"format": FORMAT, "version": VERSION, "case": json.dumps(_identity(case))}
    # What the functions changed themselves, such as a cache, is not among their inputs.
    metadata["dependencies"] = json.dumps(dict(sorted(before.items() & dependencies_of(case).items())))
    data = safetensors.torch.save(tensors, metadata | {"checksum": checksum(tensors)})
    try:
        directory.mkdir(parents=True, exist_ok=True)
        write_atomically(path_of(case, directory), data)
    except OSError as error:
        raise ArgumentError(f"cannot write {path_of(case, directory)}: {error.strerror}") from None


def load(case: Case, directory: Path) -> tuple[dict[str, Any], dict[str, torch.Tensor]]:
    """The inputs and the golden outputs. Refuses a file that was saved for anything but this case."""
    path = path_of(case, directory)
    if not path.is_file():
        raise ArgumentError(
            f"there is no golden file {path}", hint="Save it with --save-golden or save_golden=."
        )
    try:
        with safetensors.safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            if metadata.get("format") != FORMAT:
                raise ArgumentError(f"{path} is not a golden file")
            if (version := metadata.get("version")) != VERSION:
                raise ArgumentError(f"{path} has format version {version}, and this release reads {VERSION}")
            tensors = {key: file.get_tensor(key).clone() for key in file.keys()}  # noqa: SIM118
        saved = dict(json.loads(metadata.get("case", "")))
        reached = {str(k): str(x) for k, x in dict(json.loads(metadata.get("dependencies", "{}"))).items()}
    except (OSError, TypeError, ValueError, safetensors.SafetensorError) as error:
        raise ArgumentError(f"{path} is damaged: {error}", hint=_SAVE_AGAIN) from None
    if metadata.get("checksum") != checksum(tensors):
        raise ArgumentError(f"{path} is damaged: its checksum does not match", hint=_SAVE_AGAIN)
    now = _identity(case)
    changes = [part for part in {**now, **saved} if saved.get(part) != now.get(part)]
    if not changes and reached:
        changes = sorted(name for name, _ in reached.items() - dependencies_of(case).items())[:_MAX_NAMED]
    if changes:
        raise ArgumentError(
            f"{path} is stale: {', '.join(changes)} changed since it was saved", hint=_SAVE_AGAIN
        )
    inputs = {name: tensors[f"input/{name}"] if isinstance(x, Input) else x for name, x in case.given.items()}
    return inputs, {name: tensors[f"golden/{name}"] for name in case.outputs}


def _identity(case: Case) -> dict[str, str]:
    """All that decides the data. The kernel, its constants and the comparators do not."""
    identity = {
        "the seed": str(case.seed),
        "the order of arguments": " ".join(case.flat),
        "the golden function": digest(case.golden),
    }
    for name, x in case.flat.items():
        identity[f"argument '{name}'"] = repr(x)
        if isinstance(x, TensorSpec):
            role = "in" * isinstance(x, Input) + "out" * isinstance(x, Output)
            identity[f"argument '{name}'"] = f"{role} {x.dtype} {list(x.shape)}"
        if isinstance(x, Input):
            identity[f"the initialiser of '{name}'"] = digest(x.init)
    return identity

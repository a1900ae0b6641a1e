"""What the emitter hands to the launcher: source, and how to call each function in it."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass

from tilewright.passes.target import METAL

REPORT_BITS = 21  # for each number in a report; the checks that remain only compare the lengths of axes


@dataclass(frozen=True)
class Function:
    """A kernel function. Its buffers are its tensors, its scratch if that spills, and its scalars.

    `tensors` index a call's tensors, which its workspaces follow. The scalars are 64-bit words: the number
    of the first threadgroup of the dispatch, then one for each letter of `scalars`, "f" for the bits of a
    float32 and "i" for an integer.
    """

    name: str
    threads: int
    scratch_bytes: int  # for each threadgroup
    tensors: list[int]
    scalars: str
    reports: bool  # its last tensor is a word, in which a failed check leaves its number and its values

    @property
    def spills(self) -> bool:
        """Whether the scratch is in device memory, for want of threadgroup memory."""
        return self.scratch_bytes > METAL.shared_bytes


@dataclass(frozen=True)
class Module:
    """`host` is the Python source of the host program; see `backends.host`."""

    source: str
    functions: list[Function]
    host: str
    checks: list[tuple[str, int, str, list[str]]]  # for each, a file, a line, its text, and a message's texts


def pack(module: Module) -> bytes:
    return json.dumps(asdict(module)).encode()


def unpack(payload: bytes) -> Module:
    fields = json.loads(payload)
    return Module(**fields | {"functions": [Function(**f) for f in fields["functions"]]})

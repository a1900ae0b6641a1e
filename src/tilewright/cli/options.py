"""The options that subcommands share, and the errors that their values can cause."""

import contextlib
import re
from collections.abc import Collection, Iterator
from typing import Annotated

import typer

import tilewright as tw

FAILED, BAD_INPUT, INCONCLUSIVE = 1, 2, 3  # exit statuses

OnCpu = Annotated[bool, typer.Option("--cpu", help="Run on the CPU even if there is a GPU.")]
Several = list[str] | None


def exit_status(error: tw.Error) -> int:
    return FAILED if isinstance(error, tw.ExecutionError) else BAD_INPUT


def sizes(text: str, form: str) -> list[int]:
    """A `--shape` of a form such as MxNxK. One size stands for all."""
    rank, parts = form.count("x") + 1, text.lower().split("x")
    if len(parts) not in (1, rank) or not all(re.fullmatch(r"[1-9][0-9]{0,8}", part) for part in parts):
        raise tw.ArgumentError(f"--shape takes {form}, in sizes from 1 to 999999999, not {text!r}")
    return [int(part) for part in parts] * (rank // len(parts))


def gemm_sizes(text: str) -> list[int]:
    """The `--shape` of a GEMM, with or without a batch."""
    return sizes(text, "BxMxNxK" if text.lower().count("x") == 3 else "MxNxK")


def chosen(option: str, given: Several, choices: Collection[str]) -> list[str]:
    for name in given or ():
        if name not in choices:
            raise tw.ArgumentError(f"{option} takes one of {', '.join(choices)}, not {name!r}")
    return list(dict.fromkeys(given or ()))


@contextlib.contextmanager
def blaming_shapes_for_memory() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:  # torch has no one class for this on all devices
        if not re.search("out of memory|can't allocate memory|size calculation overflowed", str(error)):
            raise
        raise tw.ArgumentError(f"these shapes do not fit in memory: {str(error).splitlines()[0]}") from None

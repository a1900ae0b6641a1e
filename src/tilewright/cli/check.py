"""`tilewright check`."""

from __future__ import annotations

import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

import tilewright as tw
from tilewright.check import config, processes
from tilewright.check.results import PairResult

if TYPE_CHECKING:
    from tilewright.check.runs import Request

_BY_NAME = "deterministic-test"
# Nobody asked a full run for the same bits, which atomics do not give, or for a long wait on the simulator.
_IN_A_FULL_RUN: dict[str, Any] = {"bitwise": False, "tool_timeout_seconds": 120.0}


def command(
    first: Annotated[
        str, typer.Argument(metavar="REFERENCE", help=f"A file or a folder of them; or the word {_BY_NAME}.")
    ],
    second: Annotated[
        str,
        typer.Argument(metavar="CANDIDATE", help=f"Likewise; after {_BY_NAME}, {', '.join(config.KEYS)}."),
    ],
    reference: Annotated[Path | None, typer.Option(help=f"The reference, for {_BY_NAME}.")] = None,
    candidate: Annotated[Path | None, typer.Option(help=f"The candidate, for {_BY_NAME}.")] = None,
    check_config: Annotated[Path | None, typer.Option(help="A JSON file of settings.")] = None,
    run_root: Annotated[Path, typer.Option(help="Where reports and logs go.")] = Path("check-results"),
    only: Annotated[
        list[str] | None, typer.Option(help="Only this timing cell or sanitizer tool; can be repeated.")
    ] = None,
    timeout: Annotated[float, typer.Option(help="Seconds that one import, build or call may take.")] = 300,
    strict: Annotated[bool, typer.Option("--strict", help="Fail if tilewright.ops falls back.")] = False,
    cpu: Annotated[bool, typer.Option("--cpu", help="Use the CPU even if there is a GPU.")] = False,
) -> None:
    """Judge a candidate (ModelNew) against a reference (Model), in KernelBench's format.

    Given two files or folders, it runs every check that this machine can. To run one:

    tilewright check deterministic-test NAME --reference R --candidate C [--check-config J]

    Exit status: 0 pass, 1 fail, 2 bad usage or a broken reference, 3 inconclusive.
    """
    check = second if first == _BY_NAME else None
    if check is None:
        if reference or candidate:
            raise tw.ArgumentError(f"--reference and --candidate go with `check {_BY_NAME} NAME`")
        reference, candidate = Path(first), Path(second)
    elif check not in config.KEYS:
        raise tw.ArgumentError(f"there is no check {check!r}", hint=config.suggestion(check, (*config.KEYS,)))
    if reference is None or candidate is None:
        raise tw.ArgumentError(f"{_BY_NAME} needs --reference and --candidate")
    _check_arguments(reference, candidate, check, only or [], timeout)
    stated = config.read(check_config, check) if check_config else {}
    settings = config.Config(**({} if check else _IN_A_FULL_RUN) | stated)

    processes.server.start()  # it imports torch while this process does
    from tilewright.check.runs import Request

    strict = strict or os.getenv("TILEWRIGHT_STRICT", "") not in ("", "0")
    device = "cpu" if cpu else _device(settings.cuda_device_index)
    request = Request(check, tuple(only or ()), settings, device, timeout, strict)
    raise typer.Exit(_run(reference, candidate, run_root.absolute(), request))


def _check_arguments(
    reference: Path, candidate: Path, check: str | None, only: list[str], timeout: float
) -> None:
    for path in (reference, candidate):
        if not (os.path.isfile(path) or os.path.isdir(path)):
            raise tw.ArgumentError(f"there is no file or folder {path}")
    if reference.is_dir() != candidate.is_dir():
        raise tw.ArgumentError(f"give two files or two folders, not {reference} and {candidate}")
    parts = config.PARTS.get(check, ()) if check else config.CELLS + config.TOOLS
    for part in only:
        if part not in parts:
            hint = config.suggestion(part, parts) if parts else ""
            raise tw.ArgumentError(f"{check or 'a run'} has no cell or tool {part!r}", hint=hint)
    if not 0 < timeout <= 1e6:
        raise tw.ArgumentError(f"--timeout must be over 0 and up to 1e6 seconds, not {timeout:g}")


def _device(index: int) -> str:
    import torch

    if not torch.cuda.is_available():
        return "cpu"
    if index >= (count := torch.cuda.device_count()):
        raise tw.ArgumentError(f"cuda_device_index is {index}, but the last GPU here is {count - 1}")
    return f"cuda:{index}"


def _run(reference: Path, candidate: Path, root: Path, request: Request) -> int:
    from tilewright.check import batch, tables, terminal

    pairs, is_batch = batch.find_pairs(reference, candidate), reference.is_dir()
    console, errors = Console(), Console(stderr=True)
    columns = (
        BarColumn(),
        MofNCompleteColumn(),
        TimeElapsedColumn(),
        TextColumn("{task.description}", markup=False),
    )
    with Progress(*columns, console=errors, transient=True, disable=not errors.is_terminal) as progress:
        task = progress.add_task("", total=len(pairs))

        def announce(pair: PairResult, check: str) -> None:
            progress.update(task, description=terminal.text(f"{pair.name}: {check}").plain)

        def finished(pair: PairResult, is_earlier: bool) -> None:
            progress.advance(task)
            if is_batch:
                line = f"[{progress.tasks[0].completed:.0f}/{len(pairs)}] {pair.name}: {pair.verdict}"
                errors.print(terminal.text(line + " (from an earlier run)" * is_earlier), soft_wrap=True)

        left_out = batch.unpaired(pairs, reference, candidate) if is_batch else []
        report = batch.run(
            pairs, left_out, root, request, resume=is_batch, announce=announce, finished=finished
        )
    if is_batch:
        terminal.show_batch(console, report)
    else:
        terminal.show_pair(console, report.pairs[0])
    sentences = [*tables.omissions(report), tables.place(report), f"See {root / 'report.html'}"]
    ending = terminal.text(f". {' '.join(sentences)}")
    console.print(terminal.text("\nVerdict: ") + terminal.verdict(report.verdict) + ending, soft_wrap=True)
    return report.exit_status

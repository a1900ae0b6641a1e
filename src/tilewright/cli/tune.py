"""`tilewright tune`."""

from __future__ import annotations

import contextlib
import inspect
import re
import sys
import warnings
from collections.abc import Iterator
from typing import Annotated, Any

import typer

import tilewright as tw
from tilewright.cli import compile
from tilewright.cli.descriptions import TensorDescription, assignments, choices, made, tensors_in
from tilewright.cli.options import (
    BAD_INPUT,
    FAILED,
    INCONCLUSIVE,
    OnCpu,
    Several,
    blaming_shapes_for_memory,
    chosen,
    gemm_sizes,
)
from tilewright.runtime import records
from tilewright.runtime.records import Record
from tilewright.tuning import kernel as tuned
from tilewright.tuning.space import Settings

_GEMM = "ops.matmul"
_GEMM_DTYPES = {"bf16": "bfloat16", "f16": "float16", "f32": "float32", "tf32": "float32"}
_TRY = "NAME=A,B,... for a constant, or for warps, stages or cluster. Replaces the kernel's own. Repeatable."


def command(
    kernel: Annotated[str | None, typer.Argument(metavar="[FILE.py:KERNEL | ops.matmul]")] = None,
    arg: Annotated[
        Several, typer.Option(help="NAME=VALUE for each argument: a=bf16[64,32], eps=1e-5.")
    ] = None,
    const: Annotated[Several, typer.Option(help="NAME=VALUE for a constant that is not tuned.")] = None,
    attempt: Annotated[Several, typer.Option("--try", help=_TRY)] = None,
    shape: Annotated[Several, typer.Option(help="For ops.matmul: MxNxK or BxMxNxK. Repeatable.")] = None,
    dtype: Annotated[
        Several, typer.Option(help="For ops.matmul: bf16, f16, f32 or tf32. Repeatable.")
    ] = None,
    layout: Annotated[Several, typer.Option(help="For ops.matmul: mk,nk (as in linear), mk,kn, ...")] = None,
    budget: Annotated[
        float | None, typer.Option(help="Seconds for each search: 60, or the kernel's own.")
    ] = None,
    timeout: Annotated[
        float | None, typer.Option(help="Seconds for one run: 10, or the kernel's own.")
    ] = None,
    again: Annotated[bool, typer.Option("--again", help="Start afresh, whatever is recorded.")] = False,
    cpu: OnCpu = False,
    show: Annotated[bool, typer.Option("--list", help="Print the records, and tune nothing.")] = False,
) -> None:
    """Find a kernel's fastest candidate and record it. Run it again to go on where it stopped."""
    limits: dict[str, Any] = {n: x for n, x in (("budget", budget), ("timeout", timeout)) if x is not None}
    Settings(**limits)
    if show:
        if any((kernel, arg, const, attempt, shape, dtype, layout, limits, again, cpu)):
            raise tw.ArgumentError("--list takes no other arguments")
        raise typer.Exit(_list())
    if kernel is None:
        raise tw.ArgumentError("name what to tune: FILE.py:KERNEL or ops.matmul")
    if kernel == _GEMM and (arg or const or attempt or not shape):
        raise tw.ArgumentError("ops.matmul needs --shape, and takes no --arg, --const or --try")
    if kernel != _GEMM and (shape or dtype or layout):
        raise tw.ArgumentError(
            "--shape, --dtype and --layout are for ops.matmul", hint="Give a kernel --arg."
        )
    if kernel == _GEMM:
        results = _gemms(shape or [], dtype, layout, cpu, limits, again)
    else:
        results = _kernel(kernel, arg or [], const or [], attempt or [], cpu, limits, again)
    status = 0
    with _plain_messages(), blaming_shapes_for_memory():
        for record in results:
            _show(record)
            status = max(status, _status(record), key=(0, INCONCLUSIVE, FAILED).index)
    raise typer.Exit(status)


def _status(record: Record) -> int:
    if record.with_verdict(*records.FAULTS):
        return FAILED
    return INCONCLUSIVE if record.with_verdict("untried") else 0


@contextlib.contextmanager
def _plain_messages() -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.simplefilter("always", records.TuningWarning)
        warnings.showwarning = lambda message, *_, **__: print(f"warning: {message}", file=sys.stderr)
        yield


def _device(cpu: bool) -> str:
    from tilewright.harness import machine

    return "cpu" if cpu else machine.best_device()


def _kernel(
    name: str,
    arg: list[str],
    const: list[str],
    attempt: list[str],
    cpu: bool,
    limits: dict[str, Any],
    again: bool,
) -> Iterator[Record]:
    given, constants, grid = (
        assignments("--arg", arg),
        assignments("--const", const),
        choices("--try", attempt),
    )
    if both := grid.keys() & constants.keys():
        raise tw.ArgumentError(f"'{min(both)}' is given by both --const and --try")
    with contextlib.redirect_stdout(sys.stderr):
        kernel = compile.load(name)
    declared = inspect.signature(inspect.unwrap(kernel)).parameters
    compile.check_names(declared, given, constants)
    if not grid and not isinstance(kernel, tuned.Tuned):
        raise tw.ArgumentError(
            f"{name} has no candidates", hint="Mark it with @tw.autotune, or give some: --try warps=4,8."
        )
    subject = kernel if not grid and isinstance(kernel, tuned.Tuned) else tuned.with_candidates(kernel, grid)
    values = _with_data(given, _device(cpu)) | constants
    leading = [values.pop(n) for n, p in declared.items() if p.kind is p.POSITIONAL_ONLY and n in values]
    yield tuned.tune(subject, leading, values, again=again, **limits)
    if not isinstance(kernel, tuned.Tuned):
        print(f"{name} is not marked @tw.autotune, so its calls do not use this record.", file=sys.stderr)


def _with_data(given: dict[str, Any], device: str) -> dict[str, Any]:
    """Floats are normal random numbers. Integers are small enough to index any axis of over one element."""
    import torch

    limit = min([128, *(n for x in tensors_in(given) for n in x.sizes if n > 1)])
    generator = torch.Generator(device).manual_seed(0)

    def filled(x: torch.Tensor) -> torch.Tensor:
        count = x.untyped_storage().nbytes() // x.itemsize
        if x.is_floating_point():
            data = torch.randn(count, generator=generator, device=device)
        else:
            data = torch.randint(
                2 if x.dtype == torch.bool else limit, (count,), generator=generator, device=device
            )
        return data.to(x.dtype).as_strided(x.shape, x.stride())

    return made(given, lambda x: filled(x.make()))


def _gemms(
    shapes: list[str], dtypes: Several, layouts: Several, cpu: bool, limits: dict[str, Any], again: bool
) -> Iterator[Record]:
    import torch

    from tilewright.bench import dense
    from tilewright.tuning import gemm

    sizes = [gemm_sizes(text) for text in shapes]
    dtypes = chosen("--dtype", dtypes, _GEMM_DTYPES) or ["bf16"]
    layouts = chosen("--layout", layouts, dense.LAYOUTS) or ["mk,nk"]
    device = _device(cpu)
    if "tf32" in dtypes and device != "cuda":
        raise tw.ArgumentError("tf32 needs an NVIDIA GPU")
    for (*batch, m, n, k), dtype, layout in ((s, d, how) for s in sizes for d in dtypes for how in layouts):
        kind = getattr(tw, _GEMM_DTYPES[dtype])
        trans_a, trans_b = layout.startswith("km"), layout.endswith("nk")
        operands = {
            "a": TensorDescription(kind, (*batch, k, m) if trans_a else (*batch, m, k), None, trans_a),
            "b": TensorDescription(kind, (*batch, n, k) if trans_b else (*batch, k, n), None, trans_b),
        }
        a, b = _with_data(operands, device).values()
        with dense.tf32(dtype == "tf32"), torch.no_grad():
            record = gemm.tune(a, b, Settings(tolerance=dense.NOISES[dtype], **limits), again=again)
        yield record


def _show(record: Record) -> None:
    _print(f"{record.key.kernel}({record.key.shape_class}) on {record.key.device}")
    ranking = record.ranking()
    for label in ranking + [x for x in record.trials if x not in ranking]:
        trial = record.trials[label]
        if trial.verdict == "timed":
            _print(f"{'*' if label == record.winner else ' '} {trial!s:>14}  {label}")
        elif trial.verdict != "untried":
            _print(f"  {trial.verdict:>14}  {label}: {trial.detail}")
    if untried := record.with_verdict("untried"):
        _print(f"  {'untried':>14}  {len(untried)} more")
    path = records.path_of(record.key)
    _print(f"Recorded in {path}" if path and path.exists() else "Not recorded.")


def _list() -> int:
    folder, status = records.directory(), 0
    paths = sorted(folder.glob("*/*.json")) if folder else []
    for path in paths:
        try:
            record = records.read(path)
        except (records.DamagedRecord, records.NewerRecord) as error:
            print(f"error: {error}", file=sys.stderr)
            status = BAD_INPUT
            continue
        outcome = f"{record.winner}: {record.trials[record.winner]}" if record.winner else "no winner yet"
        untried = len(record.with_verdict("untried"))
        _print(f"{record.key.kernel}({record.key.shape_class}) on {record.key.device}")
        _print(f"  {outcome}" + f" ({untried} untried)" * bool(untried))
        _print(f"  {path}")
    if not paths:
        _print(
            f"There are no records in {folder}." if folder else "The cache is off, so there are no records."
        )
    return status


def _print(line: str) -> None:
    """A record may come from elsewhere, and its text must not steer the terminal."""
    print(re.sub(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]", lambda match: ascii(match[0])[1:-1], line))

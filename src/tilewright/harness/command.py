"""The command line that every example shares."""

from __future__ import annotations

import argparse
import contextlib
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

import torch

from tilewright import ir
from tilewright.harness import benchmark, golden_files, platforms
from tilewright.harness.case import Case
from tilewright.harness.report import check_destination
from tilewright.harness.validation import Mismatch, validate

_FAILED, _BAD_INPUT = 1, 2


def main(
    cases: Callable[[bool], Case | Iterable[Case]], args: Sequence[str] | None = None
) -> dict[str, torch.Tensor]:
    """Validates, times or compiles `cases(large)` as the command line says. `large` is true under --bench.

    Returns the last case's outputs if all ran and passed. Otherwise it exits: with 0 after --compile-only,
    1 if a kernel is wrong, and 2 on bad usage, a missing platform or a kernel that the platform refuses.
    """
    options = parser(getattr(cases, "__globals__", {}).get("__doc__")).parse_args(args)
    outputs, has_failed = {}, False
    with exit_statuses():
        _check_options(options)
        chosen = _listed(cases(options.bench))
        if options.compile_only:
            for case in chosen:
                print(f"{case.name}: {platforms.build(case, options.platform)}")
            sys.exit(0)
        _check_files_differ(chosen, options.save_golden or options.golden)
        device = platforms.torch_device(options.platform, options.device)
        passed = []
        with recording(options):
            for case in chosen:
                try:
                    checked = validate(
                        case,
                        options.platform,
                        device=options.device,
                        golden=options.golden,
                        save_golden=options.save_golden,
                    )
                except Mismatch as mismatch:
                    print(mismatch, file=sys.stderr)
                    has_failed = True
                    continue
                errors = ", ".join(f"{error:.1e} in {name}" for name, error in checked.errors.items())
                print(f"{case.name} on {options.platform}: passed, with relative error {errors}", flush=True)
                outputs = checked.outputs
                passed.append((case, checked.inputs))
        if options.bench and passed:
            timed = [(case, benchmark.time_case(case, options.platform, device, x)) for case, x in passed]
            report = benchmark.report(timed, device)
            report.show()
            if options.json:
                report.save(options.json)
    if has_failed:
        sys.exit(_FAILED)
    return outputs


def parser(description: str | None, device: Callable[[str], object] = int) -> argparse.ArgumentParser:
    """The options. A program with several ranks reads `device` in its own way."""
    # Not typer: it has no option whose value may be left out, as --timeline's may.
    result = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = result.add_argument
    add(
        "-p",
        "--platform",
        default="sim",
        help="sim (the default), cpu, cuda or metal; an architecture may follow, as in cuda:sm_80",
    )
    add("-d", "--device", type=device, default="0", help="which GPU; 0 by default")
    add("--bench", action="store_true", help="validate at a larger size, then time the kernel beside torch")
    add("--json", type=Path, metavar="FILE", help="with --bench, also write the results here")
    add("--compile-only", action="store_true", help="build the kernel and stop; needs no GPU")
    add(
        "--timeline",
        "--enable-chip-swimlane",
        type=int,
        choices=range(5),
        nargs="?",
        const=1,
        default=0,
        metavar="LEVEL",
        help="record the validated call: 1 tiles (the default), 2 roles, 3 waits, 4 each copy and MMA",
    )
    add(
        "--timeline-dir",
        type=Path,
        default=Path("timeline"),
        metavar="DIR",
        help="where to write it; ./timeline by default",
    )
    add("--save-golden", type=Path, metavar="DIR", help="save the inputs and golden outputs")
    add("--golden", type=Path, metavar="DIR", help="replay saved inputs and golden outputs")
    return result


@contextlib.contextmanager
def exit_statuses() -> Iterator[None]:
    """Turns Tilewright's errors into a message and an exit status."""
    try:
        yield
    except (Mismatch, ir.Error) as error:
        print(error if isinstance(error, Mismatch) else f"error: {error}", file=sys.stderr)
        sys.exit(_FAILED if isinstance(error, Mismatch | ir.ExecutionError) else _BAD_INPUT)


def recording(options: argparse.Namespace) -> contextlib.AbstractContextManager[object]:
    if not options.timeline:
        return contextlib.nullcontext()
    from tilewright import timeline

    return timeline.record(options.timeline, options.timeline_dir)


def _check_options(options: argparse.Namespace) -> None:
    kind, _ = platforms.split(options.platform)
    if options.json and (options.compile_only or not options.bench):
        raise ir.ArgumentError("--json saves timings, so it needs --bench and no --compile-only")
    check_destination(options.json)
    if options.compile_only:
        if options.timeline or options.golden or options.save_golden:
            raise ir.ArgumentError("--compile-only runs nothing, so it has no timeline or golden data")
    elif options.bench and kind == "sim":
        raise ir.ArgumentError(
            "the simulator's speed says nothing of a kernel's", hint="Add -p cuda, cpu or metal."
        )


def _listed(cases: Case | Iterable[Case]) -> list[Case]:
    listed = list(cases) if isinstance(cases, Iterable) else [cases]
    if not listed or not all(isinstance(case, Case) for case in listed):
        raise ir.ArgumentError(f"the function given to main must return a Case or several, not {listed!r}")
    return listed


def _check_files_differ(cases: Sequence[Case], directory: Path | None) -> None:
    if directory is not None and len({golden_files.path_of(case, directory) for case in cases}) < len(cases):
        raise ir.ArgumentError("two cases would share a golden file", hint="Give each Case its own name=.")

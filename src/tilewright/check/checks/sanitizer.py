"""Runs the candidate under each tool of NVIDIA's compute-sanitizer, eagerly and as a graph."""

from __future__ import annotations

import contextlib
import os
import re
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from tilewright.check import judging
from tilewright.check.checks.timing_matrix import GRAPH_HINT
from tilewright.check.pair import Pair
from tilewright.check.processes import WRAPPER_EXIT_SECONDS, Worker, WorkerError, Wrapped
from tilewright.check.recipes import Recipe
from tilewright.check.results import CannotRun, CannotTell, CheckResult, Ended, OutOfTime, Part, Status, Wrong

_PREFIX = "========="
_SUMMARY = re.compile(
    r"ERROR SUMMARY: (\d+) errors?$|RACECHECK SUMMARY: .*\((\d+) errors?, (\d+) warnings?\)", re.MULTILINE
)
_TOOL_TROUBLE = re.compile(
    r".*(?:Device not supported|Internal Sanitizer Error|before first instrumented API call).*"
)
_VENDOR = re.compile(r" at .*(?:at::native|cutlass|cudnn|cublas|nvjet|xmma|pytorch_flash|gemv|gemm)")
_TMA_USERS = re.compile(rb"async\.bulk|tensor_?(descriptor|map)|cutlass|cublas|cudnn", re.IGNORECASE)


@dataclass(frozen=True)
class Log:
    errors: int | None
    """None if the tool never got to its summary."""
    warnings: int
    first: str
    trouble: str | None


def read_log(text: str) -> Log:
    lines = [line.removeprefix(_PREFIX).rstrip() for line in text.splitlines() if line.startswith(_PREFIX)]
    summaries = _SUMMARY.findall("\n".join(lines))
    reports = [line for line in lines if "COMPUTE-SANITIZER" not in line and "SUMMARY" not in line]
    first = re.split(r"\n\n|\n\s*Saved host backtrace", "\n".join(reports).strip())[0]
    trouble = _TOOL_TROUBLE.search("\n".join(lines))
    return Log(
        sum(int(errors or races) for errors, races, _ in summaries) if summaries else None,
        sum(int(warnings or 0) for _, _, warnings in summaries),
        "\n  ".join(line.strip() for line in first.splitlines()[:6]),
        trouble.group().strip() if trouble else None,
    )


def find_program() -> str | None:
    homes = filter(None, [os.getenv("CUDA_HOME"), os.getenv("CUDA_PATH"), "/usr/local/cuda"])
    folders = [os.getenv("PATH", ""), *(f"{home}/bin" for home in homes)]
    return shutil.which("compute-sanitizer", path=os.pathsep.join(folders))


def run(pair: Pair, result: CheckResult, tools: Sequence[str]) -> None:
    if pair.setup.device == "cpu":
        raise CannotRun("there is no GPU")
    if find_program() is None:
        raise CannotRun("compute-sanitizer is not on the PATH or in CUDA_HOME")
    fault = None
    with contextlib.ExitStack() as stack:
        # Starting takes most of a small problem's time, so all start at once.
        started = {tool: _start(pair, tool, "candidate", stack) for tool in tools}
        try:
            pair.open()
        except WorkerError as error:
            if error.role != "candidate" or not error.is_device_fault:
                raise
            fault = error  # the tools may say where it is
        for tool, process in started.items():
            result.parts.append(part := Part(tool, *_sanitize(pair, tool, "candidate", process)))
            if part.status == "fail" and not fault and (excuse := _excuse(pair, part, stack)):
                part.status, part.detail = excuse[0], f"{excuse[1]}: {part.detail}"
    result.conclude(result.parts)
    if why := _why_no_graph(pair):
        result.parts.append(Part("graph replays", "not run", why))
    if fault and result.status != "fail":
        result.status, result.detail = "fail", str(fault)


def _excuse(pair: Pair, part: Part, stack: contextlib.ExitStack) -> tuple[Status, str] | None:
    """Why a finding may not be the candidate's fault. A tool that cannot judge such code has not run."""
    if "Uninitialized __global__" in part.detail and _may_use_tma_stores(pair):
        return "not run", "initcheck does not see TMA's stores, which this candidate may use"
    if _VENDOR.search(part.detail):
        process = _start(pair, part.name, "reference", stack)
        status, detail = _sanitize(pair, part.name, "reference", process)
        if status == "fail":
            return "not run", "the tool faults the reference too"
        if status == "inconclusive":
            return status, f"the finding is in a vendor's kernel, and on the reference {detail}"
    return None


def _may_use_tma_stores(pair: Pair) -> bool:
    if torch.cuda.get_device_capability(pair.setup.device) < (9, 0):
        return False
    worker = pair.new_candidate()  # in which no operator has a plan, by which it would launch unseen
    try:
        files = [pair.setup.candidate, *map(Path, worker.ask("summary")["files"])]
        return any(_TMA_USERS.search(x.read_bytes()) for x in files) or bool(
            worker.ask("tma_stores")["found"]
        )
    finally:
        pair.close_worker(worker)


def _log_path(pair: Pair, tool: str, role: str) -> Path:
    return pair.setup.folder / (f"{tool}.log" if role == "candidate" else f"{tool}-reference.log")


def _start(pair: Pair, tool: str, role: str, stack: contextlib.ExitStack) -> Wrapped:
    log = _log_path(pair, tool, role)
    log.unlink(missing_ok=True)
    wrapper = [
        *(str(find_program()), "--tool", tool, "--print-limit", str(pair.config.print_limit)),
        *("--log-file", str(log).replace("%", "%%")),
        *("--target-processes", "application-only"),  # not the compilers that a candidate starts
        *("--report-api-errors", "no"),  # cuda-bindings probes for functions that a driver may lack
        *("--show-backtrace", "device"),
        *(("--padding", "4096") if tool == "memcheck" else ()),  # or an overrun could land in a neighbour
        # To initcheck, what TMA stored is uninitialised, so it would fault our copies of the outputs.
        *(("--check-api-memory-access", "no") if tool == "initcheck" else ()),
    ]
    output = log.with_name(f"{log.stem}-output.log")
    process = Wrapped(wrapper, pair.setup.device, output, pair.setup.variables)
    stack.callback(process.end)
    return process


def _sanitize(pair: Pair, tool: str, role: str, process: Wrapped) -> tuple[Status, str]:
    worker = None
    outcome: tuple[Status, str]
    try:
        worker = process.connect(role, pair.setup.timeout)
        outcome = "pass", _exercise(pair, worker)
    except CannotTell as doubt:  # as when a graph draws other random numbers
        outcome = "not run", str(doubt)
    except Ended as ended:
        outcome = ended.status, str(ended)
    except WorkerError as error:
        if error.role != role:
            raise
        if error.kind == "hung":  # without the tool, the same call has returned
            is_timed = worker and worker.budget is not None
            outcome = (
                "inconclusive",
                str(OutOfTime(tool, pair.config.tool_timeout_seconds) if is_timed else error),
            )
        else:
            outcome = "fail" if worker else "not run", str(error)
    if worker:
        worker.process.close(WRAPPER_EXIT_SECONDS)
    path = _log_path(pair, tool, role)
    log = read_log(path.read_text(errors="replace") if path.exists() else "")
    if log.trouble and outcome[0] != "inconclusive":  # a tool also complains of a process that we killed
        return "not run", log.trouble
    if log.errors and not log.trouble:
        return "fail", f"{log.errors:,} error{'s' * (log.errors > 1)}; the first: {log.first}"
    if log.errors is None and outcome[0] == "pass":
        return "inconclusive", "the tool ended without a summary"
    if log.warnings:
        return outcome[0], f"{outcome[1]}; {log.warnings:,} warnings, the first: {log.first}"
    return outcome


def _why_no_graph(pair: Pair) -> str | None:
    if not pair.config.graph_replays:
        return "graph_replays is 0"
    return "the inputs' shapes or numbers vary between draws" if pair.draws[0] != pair.draws[1] else None


def _exercise(pair: Pair, worker: Worker) -> str:
    """Launches no kernel but the model's: poison would hide an uninitialised read."""
    config = pair.config
    pair.load(worker)
    pair.set_up(worker)
    worker.budget = config.tool_timeout_seconds
    judging.verify(pair, worker, pair.call(worker, Recipe(), instrumented=False), Recipe())
    if _why_no_graph(pair):
        return "an eager call"
    try:
        worker.ask("prepare", cell="graph", warmups=config.graph_warmups, instrumented=False)
    except WorkerError as error:
        if error.is_unsupported:
            raise CannotRun(f"an eager call is clean, but in a graph's capture {error}") from None
        raise
    for replay in range(1, config.graph_replays + 1):
        recipe = Recipe(draw=replay % 2)
        try:
            judging.verify(pair, worker, pair.call(worker, recipe, cell="graph", instrumented=False), recipe)
        except Wrong as wrong:
            raise Wrong(f"in graph replay {replay}: {wrong}\n{GRAPH_HINT}") from None
    return f"an eager call and {config.graph_replays} graph replays"

"""Lets what `tilewright tune ops.matmul` recorded override the cost model. It never tunes."""

import functools
import math
import os
import re
import warnings
from collections.abc import Collection

import numpy as np
import torch

import tilewright as tw
from tilewright.ir.integers import round_up
from tilewright.kernels.gemm.tiled import tiled_matmul
from tilewright.ops.core.symbolic import opaque
from tilewright.ops.gemm import heuristics
from tilewright.ops.gemm.heuristics import Choice, Operand, Problem
from tilewright.passes.auto.tiling import Tiling
from tilewright.runtime import call_cache, jit, records, targets
from tilewright.runtime.fingerprints import Fingerprint

NAME = "ops.matmul"
_DTYPES = {1: tw.float8_e4m3fn, 2: tw.float16, 4: tw.float32}
_TILED = re.compile(r"(?:tiled|split)_matmul, .*tile=\((\d+), (\d+), (\d+)\)")
_WORDS = {"split": 8, "cluster": 0.5, "swap": 0.1}  # what a difference in each counts, in doublings of a tile


def choose(p: Problem, device: torch.device) -> Choice:
    return (_has_records() and _recorded(p, device)) or heuristics.choose(p)


def forget() -> None:
    """Makes the next GEMMs look at the records again."""
    _has_records.cache_clear()
    _recorded.cache_clear()
    call_cache.clear_all()


def choices(p: Problem) -> dict[str, Choice]:
    """By label, the untuned one first. All of them take the operands in one form."""
    usual = heuristics.choose(p)
    found = {_label(usual): usual}
    must_copy = p.chip.backend == "cuda" and not usual.needs_alignment
    if p.is_summed or (must_copy and not all(heuristics.can_copy_async(p, x) for x in (p.a, p.b))):
        return found
    if explicit := heuristics.explicit(p):
        found[_label(explicit)] = explicit
    call = tiled_matmul._read(*tiled_matmul._complete(_stand_ins(p), {"tf32": p.tf32}))
    for (tiling,) in jit.auto_space(tiled_matmul, call, p.chip.num_sms, p.chip):
        found[f"tiled_matmul, {tiling}"] = Choice(
            _with_tiling(tiling), {"tf32": p.tf32}, needs_alignment=usual.needs_alignment
        )
    return found


@functools.cache
def _with_tiling(tiling: Tiling) -> jit.Kernel:
    return jit.forcing(tiled_matmul, (tiling,))


def _stand_ins(p: Problem) -> list[np.ndarray]:
    """Arrays with the problem's shapes and alignments, after any repacking. They have no memory."""

    def array(rows: int, columns: int, itemsize: int, alignment: int, is_transposed: bool) -> np.ndarray:
        pitch = round_up((rows if is_transposed else columns) * itemsize, heuristics.LINE)
        pitch += max(alignment, itemsize)
        strides = (itemsize, pitch) if is_transposed else (pitch, itemsize)
        first = np.empty(heuristics.LINE, _DTYPES[itemsize].numpy)
        return np.lib.stride_tricks.as_strided(first, (p.batch, rows, columns), (0, *strides))

    is_cuda = p.chip.backend == "cuda"
    a, b = (Operand() if is_cuda and not heuristics.can_copy_async(p, x) else x for x in (p.a, p.b))
    return [
        array(p.m, p.k, p.itemsize, a.alignment, not a.is_along_k),
        array(p.k, p.n, p.itemsize, b.alignment, b.is_along_k),
        array(p.m, p.n, p.out_itemsize, p.out_alignment, False),
    ]


def key_of(p: Problem, device: torch.device) -> records.Key:
    def stored(x: Operand) -> str:
        return f"{'along' if x.is_along_k else 'across'} K on {x.alignment}"

    flags = [name for name, x in p._asdict().items() if x is True]
    form = f"a {stored(p.a)}, b {stored(p.b)}, out on {p.out_alignment}"
    shape_class = ", ".join(
        [f"{p.batch}x{p.m}x{p.n}x{p.k}", f"{p.itemsize} to {p.out_itemsize} bytes", form, *flags]
    )
    kernels = {tiled_matmul, *(x.kernel for x in (heuristics.choose(p), heuristics.explicit(p)) if x)}
    helpers = [kernel._specializations.function for kernel in kernels]
    source = "+".join(sorted(map(_digest, helpers)))
    return records.Key(
        records.device_name(targets.executor(None, str(device))) or "", NAME, shape_class, source
    )


@functools.cache
def _digest(helper: object) -> str:
    return Fingerprint(helper).digest[:8]


def _label(choice: Choice) -> str:
    settings = [f"{name}={x}" for name, x in choice.constants.items() if name != "tf32"]
    return ", ".join([choice.kernel._function.__name__, *settings])


def nearest(winner: str, labels: Collection[str]) -> str | None:
    """The candidate that stands for a record's winner, which another release may have named or tiled."""
    if winner in labels or not (tile := _TILED.match(winner)):
        return winner if winner in labels else None

    def distance(other: re.Match[str]) -> float:
        ratios = (max(int(x), 1) / int(y) for x, y in zip(tile.groups(), other.groups(), strict=True))
        differences = (n for word, n in _WORDS.items() if (word in winner) != (word in other.string))
        return sum(abs(math.log2(x)) for x in ratios) + sum(differences)

    others = [found for label in labels if (found := _TILED.match(label))]
    return min(others, key=distance).string if others else None


@functools.cache
def _has_records() -> bool:
    folder = records.folder_of(NAME)
    return folder is not None and os.path.isdir(folder)


def _latest_record(key: records.Key) -> records.Record | None:
    """A record outlives the kernels' source, which changes with most releases: it only names a candidate."""
    if record := records.find(key):
        return record
    latest = max(records.stale_paths(key), key=os.path.getmtime, default=None)
    return records.find(key._replace(source=records.read(latest).key.source)) if latest else None


@opaque
def _recorded(p: Problem, device: torch.device) -> Choice | None:
    if device.type == "mps":
        return None
    try:
        record = _latest_record(key_of(p, device))
    except (records.DamagedRecord, records.NewerRecord) as error:
        warnings.warn(f"{NAME} runs untuned, because {error}", records.TuningWarning, stacklevel=1)
        return None
    if not record or not record.winner:
        return None
    label = nearest(record.winner, found := choices(p))
    return found[label] if label else None

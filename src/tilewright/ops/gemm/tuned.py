"""Lets what `tilewright tune ops.matmul` recorded override the cost model. It never tunes."""

import functools
import os
import warnings

import torch

from tilewright.ops.core.symbolic import opaque
from tilewright.ops.gemm import heuristics
from tilewright.ops.gemm.cost_model import Operand, Problem
from tilewright.ops.gemm.heuristics import Choice
from tilewright.runtime import call_cache, records, targets
from tilewright.runtime.fingerprints import Fingerprint

NAME = "ops.matmul"
_CPU_TILES = [(64, 256, 64), (128, 128, 128), (128, 256, 256), (256, 256, 128), (16, 64, 256), (32, 128, 256)]


def choose(p: Problem, device: torch.device) -> Choice:
    return (_has_records() and _recorded(p, device)) or heuristics.choose(p)


def forget() -> None:
    """Makes the next GEMMs look at the records again."""
    _has_records.cache_clear()
    _recorded.cache_clear()
    call_cache.clear_all()


def choices(p: Problem) -> dict[str, Choice]:
    """By label, the model's own first. All of them take the operands in one form."""
    usual = heuristics.choose(p)
    if p.chip.backend == "cpu":
        tiles = _CPU_TILES if len(usual.constants["tile"]) == 3 else []
        others = [usual._replace(constants=usual.constants | {"tile": tile}) for tile in tiles]
    elif usual.needs_alignment or (heuristics.can_copy_async(p, p.a) and heuristics.can_copy_async(p, p.b)):
        others = [heuristics.realised(p, candidate) for candidate in heuristics.ranked(p)]
    else:
        others = []
    return {_label(choice): choice for choice in (usual, *others)}


def key_of(p: Problem, device: torch.device) -> records.Key:
    def stored(x: Operand) -> str:
        return f"{'along' if x.is_along_k else 'across'} K on {x.alignment}"

    flags = [name for name, x in p._asdict().items() if x is True]
    form = f"a {stored(p.a)}, b {stored(p.b)}, out on {p.out_alignment}"
    shape_class = ", ".join(
        [f"{p.batch}x{p.m}x{p.n}x{p.k}", f"{p.itemsize} to {p.out_itemsize} bytes", form, *flags]
    )
    helpers = {choice.kernel._specializations.function: None for choice in choices(p).values()}
    source = "+".join(sorted(map(_digest, helpers)))
    return records.Key(
        records.device_name(targets.executor(None, str(device))) or "", NAME, shape_class, source
    )


@functools.cache
def _digest(helper: object) -> str:
    return Fingerprint(helper).digest[:8]


def _label(choice: Choice) -> str:
    kernel = choice.kernel._specializations
    options = {name: x for name in ("warps", "stages", "cluster") if (x := getattr(kernel.options, name))}
    settings = {name: x for name, x in (options | choice.constants).items() if name != "tf32"}
    return ", ".join([kernel.function.function.__name__, *(f"{name}={x}" for name, x in settings.items())])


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
    return choices(p).get(record.winner) if record and record.winner else None

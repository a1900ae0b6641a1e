"""Finds remarks by what they are about."""

import torch

from tilewright import passes
from tilewright.passes.explain import explain
from tilewright.passes.remarks import merged
from tilewright.runtime import jit


def like(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def _lowered(kernel, args, constants, target):
    return passes.lower(jit.specialise(kernel, args, constants, target), passes.architecture(target))


def remarks_of(kernel, *args, target="sm_90a", **constants):
    """Those of `kernel.compile`, but for what ptxas says, which takes far longer."""
    return merged(explain(_lowered(kernel, args, constants, target)))


def compiled_remarks(kernel, *args, **constants):
    """The remarks on a kernel that ptxas must neither spill nor serialise."""
    built = kernel.compile(*args, **constants)
    assert (built.spills, built.warnings) == (0, ())
    return built.remarks


def scheduled_ops(kernel, *args, name, **constants):
    """The operations of one name in the program that the scheduler makes for Hopper."""
    scheduled = _lowered(kernel, args, constants, "sm_90a").scheduled
    return [op for op in scheduled.body.walk() if op.name == name]


def about(remarks, kind, tensor=None):
    return [one for one in remarks if one.kind == kind and (tensor is None or tensor in one.tensors)]


def how_of(one):
    return "overlapped" if one.kind == "loop" and one.overlapped else one.how


def hows(remarks, kind):
    """For loads and stores, each tensor's ways; for the other kinds, each remark's way in turn."""
    found = about(remarks, kind)
    if kind not in ("load", "store", "atomic"):
        return list(map(how_of, found))
    names = {name for one in found for name in one.tensors}
    return {name: " and ".join(sorted(set(map(how_of, about(found, kind, name))))) for name in names}


def reasons(remarks):
    return [one.reason for one in remarks if one.reason]

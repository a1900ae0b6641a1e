"""On Hopper, ptxas gets `max(min(x, c), 0) == c` wrong when it fuses the three into one instruction."""

import numpy as np
import pytest
import torch

import tilewright as tw
from tilewright.backends import cuda
from tilewright.backends.cuda import clamp_fault, nvrtc
from tilewright.kernels.matmul import matmul


@tw.inline
def by_branches(v, limit):
    if v > limit:
        v = limit
    if v < 0:
        v = 0
    return v


@tw.inline
def by_where(v, limit):
    v = tw.where(v > limit, limit, v)
    return tw.where(v < 0, 0, v)


@tw.inline
def by_bits(v, limit):
    v = limit if v > limit else v
    return v & ~(v >> 63)


@tw.inline
def from_below(v, limit):
    v = limit if v < limit else v
    return 0 if v < 0 else v


CLAMPS = {
    "functions": lambda v, limit: tw.maximum(tw.minimum(v, limit), 0),
    "branches": by_branches,
    "where": by_where,
    "bits": by_bits,
    "from_below": from_below,
}


@tw.jit
def flag_unclamped(x, limits, clamped, flags, *, clamp):
    for i in tw.parallel(x.shape[0]):
        for j, limit in enumerate((128, limits[i])):
            value = clamp(x[i], limit)
            clamped[j, i] = value
            if value != limit:
                flags[j, i] = 1


def arguments(dtype):
    x = torch.tensor([-30000, -5, 0, 7, 127, 128, 300, 30000], dtype=dtype)
    return x, torch.full_like(x, 128), torch.full((2, 8), -1, dtype=dtype), torch.zeros(2, 8, dtype=dtype)


@pytest.mark.parametrize("dtype", [torch.int32, torch.int16], ids=str)
@pytest.mark.parametrize("name", CLAMPS)
def test_a_comparison_with_a_clamped_integer(target, name, dtype):
    x, limits, clamped, flags = arguments(dtype)
    target.run(flag_unclamped, x, limits, clamped, flags, clamp=CLAMPS[name])
    expected = (x.clip(128) if name == "from_below" else x.clip(0, 128)).expand(2, 8)
    assert torch.equal(clamped, expected) and torch.equal(flags.bool(), expected != 128)


@pytest.mark.parametrize("dtype", [torch.int32, torch.int16], ids=str)
@pytest.mark.parametrize("name", CLAMPS)
def test_no_spelling_reaches_the_faulty_instruction(name, dtype, monkeypatch):
    binaries, compile_module = [], cuda.compile_module
    monkeypatch.setattr(cuda, "compile_module", lambda x: binaries.append(compile_module(x)) or binaries[0])
    flag_unclamped.compile(*arguments(dtype), clamp=CLAMPS[name])
    assert not clamp_fault.is_present(binaries[0].cubin) and not clamp_fault.is_invited(binaries[0].ptx)


def test_the_instruction_is_found_in_machine_code_and_then_refused(monkeypatch):
    monkeypatch.setattr(clamp_fault, "avoided", lambda ptx: ptx)
    with pytest.raises(tw.CompileError, match="clamped integer"):
        flag_unclamped.compile(*arguments(torch.int32), clamp=by_branches)


def test_the_machine_code_alone_is_reason_enough_to_assemble_again(monkeypatch):
    monkeypatch.setattr(clamp_fault, "is_invited", lambda ptx: False)
    assert "min.s32" not in flag_unclamped.compile(*arguments(torch.int32), clamp=by_branches).ptx


@tw.native(
    (tw.int32,),
    tw.int32,
    ptx="{.reg .pred p; setp.ne.s32 p, %1, 7; @p min.s32 %0, %1, 5; @!p mov.s32 %0, 99;}",
)
def guarded_minimum(x):
    return np.where(x != 7, np.minimum(x, 5), 99)


@tw.jit
def other_minima(x, out):
    for i in tw.parallel(x.shape[0]):
        value = by_branches(x[i], 128)
        if value != 128:
            tw.atomic_min(out[0:1], x[i])
            tw.atomic_max(out[1:2], value)
    out[2:10] = guarded_minimum(x[:8])


@pytest.mark.parametrize("device", ["meta", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_atomic_and_predicated_minima_survive_the_second_assembly(device):
    x, out = arguments(torch.int32)[0].to(device), torch.zeros(10, dtype=torch.int32, device=device)
    ptx = other_minima.compile(x, out, target="sm_90a").ptx
    assert "%flipped" in ptx and "global.min.s32" in ptx and "@p xor.b32" in ptx
    if device == "cuda":
        other_minima(x, out)
        assert out.tolist() == [-30000, 127, -30000, -5, 0, 99, 5, 5, 5, 5]


def test_a_gemm_can_be_assembled_again(monkeypatch):
    a, runs, run = torch.empty(256, 256, dtype=torch.float16), [], nvrtc._run
    monkeypatch.setattr(nvrtc, "_run", lambda *args: runs.append(args) or run(*args))
    once = matmul.compile(a, a, a)
    assert len(runs) == 1
    monkeypatch.setattr(clamp_fault, "is_invited", lambda ptx: True)
    twice = matmul.compile(a, a, a)
    assert len(runs) == 3 and (twice.registers, twice.spills, twice.warnings) == (once.registers, 0, ())

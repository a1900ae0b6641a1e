"""A bad call is refused with its cause and the user's line, and writes nothing, even after good calls."""

import ctypes.util
import re

import numpy as np
import pytest
import torch

import tilewright as tw
from runtime.samples import add, copy, poisoned, scale, warm
from tilewright import ir, passes, timeline
from tilewright.backends import cpu
from tilewright.kernels.matmul import matmul
from tilewright.runtime import jit
from tilewright.runtime.executors import cuda


def freed():
    x = torch.ones(8)
    x.untyped_storage().resize_(0)
    return x


def misaligned():
    return torch.frombuffer(bytearray(40), dtype=torch.float32, offset=1, count=8)


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: torch.ones(9), r"assert .* failed: .*\(9,?\)"),
        (lambda: torch.ones(8, dtype=torch.complex64), "'x' has dtype complex64"),
        (lambda: np.ones(8, ">f4"), "'x' has dtype >f4"),
        (lambda: np.array(list("abcdefgh")), "'x' has dtype str"),
        (lambda: np.zeros(8, "u1,f4")["f1"], "strides of 'x'.* not whole elements"),
        (lambda: torch.ones(8, device="meta"), "different devices: 'x' is on meta, 'y' is on cpu"),
        (lambda: torch.ones(8).to_sparse(), "'x' is not a plain strided tensor"),
        (lambda: torch._neg_view(torch.ones(8)), "resolve_neg"),
        (freed, "'x' has elements but no memory"),
        (misaligned, "address of 'x'"),
        (lambda: [1.0] * 8, "'x' is declared as Tensor, but got a list"),
        (lambda: 3.0, "'x' is declared as Tensor, but got 3.0"),
    ],
)
def test_a_bad_array(make, cause):
    y, out = torch.ones(8), poisoned(8)
    warm(add, torch.ones(8), y, torch.ones(8))
    for _ in range(3):
        with pytest.raises(tw.ArgumentError, match=cause) as raised:
            add(make(), y, out)
    assert re.match(r"samples\.py:\d+: ", str(raised.value))
    assert out.isnan().all()


@pytest.mark.parametrize(
    ("args", "kwargs", "cause"),
    [
        ((), {}, "missing the argument 'out'"),
        (("out", 1.0, 2), {}, "takes 3, and got 4"),
        (("out",), {"ofset": 1}, "no parameter 'ofset'"),
        (("out", 1.0), {"factor": 1.0}, "'factor' is given twice"),
        (("out",), {"x": 1.0}, "'x' is given twice"),
        (("out", torch.ones(1)), {}, "'factor' is declared as float, but got a tensor"),
        (("out", 1 << 70), {}, "does not fit in 64 bits"),
        (("out", np.complex64(1)), {}, "must be a real number"),
        (("out",), {"offset": torch.ones(1)}, "compile-time constant, but got an array"),
        (("out",), {"offset": bytearray(1)}, "must be hashable"),
    ],
)
def test_a_call_that_does_not_fit(args, kwargs, cause):
    out = poisoned(8)
    with pytest.raises(tw.ArgumentError, match=cause):
        scale(torch.ones(8), *(out if isinstance(x, str) else x for x in args), **kwargs)
    assert out.isnan().all()


def test_a_failed_assert_gives_its_line_and_values(target):
    a, out = torch.ones(16, 32, dtype=torch.bfloat16), poisoned(16, 8, dtype=torch.bfloat16)
    with pytest.raises(tw.ArgumentError, match=r"(?s)matmul\.py:\d+: .* is 40, K is 32.*assert b\.shape"):
        target.run(matmul, a, torch.ones(40, 8, dtype=torch.bfloat16), out)
    assert out.isnan().all()


def test_a_missing_constant():
    @tw.jit
    def fill(out, *, value, width=8):
        for i in tw.parallel(out.shape[0], width):
            out[i] = value

    with pytest.raises(tw.ArgumentError, match="missing the constant 'value'"):
        fill(torch.ones(4), width=4)


@pytest.mark.parametrize("args", [(), (1,), (1, 2)])
def test_variadic_kernels_are_refused(args):
    @tw.jit
    def kernel(x, *more):
        pass

    with pytest.raises(tw.CompileError, match=r"\*args"):
        kernel(*args)


@pytest.mark.parametrize(
    "make",
    [
        lambda x: x[:4].expand(4, 4),
        lambda x: x[:10].unfold(0, 4, 2),
        lambda x: x.as_strided((4, 4), (6, 9)),
    ],
)
def test_an_output_that_repeats_elements(make):
    memory = poisoned(64)
    with pytest.raises(tw.ArgumentError, match="writes 'out', which repeats elements"):
        copy(torch.ones(4, 4), make(memory))
    assert memory.isnan().all()


def test_an_output_that_only_interleaves_is_taken():
    x, out = torch.randn(2, 3), poisoned(8).as_strided((2, 3), (3, 2))
    copy(x, out)
    assert torch.equal(out, x)


def test_meta_tensors_cannot_run():
    x = torch.ones(8, device="meta")
    with pytest.raises(tw.ArgumentError, match=r"(?s)on 'meta'.*kernel\.compile"):
        add(x, x, x)


@pytest.mark.parametrize(
    ("name", "cause"), [("gpu", "unknown target"), ("sim:sm_1", "sm_1"), ([], "unknown")]
)
def test_an_unknown_target(name, cause):
    with pytest.raises(tw.ArgumentError, match=cause):
        add.on(name)


@pytest.mark.skipif(
    torch.cuda.is_available() or bool(ctypes.util.find_library("cuda")), reason="has a driver"
)
def test_a_missing_driver():
    out = poisoned(8)
    with pytest.raises(tw.DeviceError, match=r"samples\.py:\d+: the NVIDIA driver could not be loaded"):
        add.on("cuda")(torch.ones(8), torch.ones(8), out)
    assert out.isnan().all()


@pytest.mark.parametrize("options", [{"warps": 0}, {"stages": 2.0}, {"cluster": 9}, {"warps": True}])
def test_bad_options(options):
    with pytest.raises(tw.CompileError, match=f"{next(iter(options))} must be an integer"):
        tw.jit(**options)


def as_the_tuner_builds(kernel, *args, directory):
    cuda.build(jit.specialise(kernel, args, {}), passes.architecture("sm_80"), "sm_80")


def recorded(kernel, *args, directory):
    with timeline.record(1, directory):
        kernel.on("sim:sm_90a")(*args)


@pytest.mark.parametrize(
    ("module", "step", "use"),
    [
        (ir, "remove_dead_code", lambda kernel, *args, directory: kernel(*args)),
        (cpu, "emit", lambda kernel, *args, directory: kernel.on("cpu")(*args)),
        (passes, "lower", lambda kernel, *args, directory: kernel.on("sim:sm_90a")(*args)),
        (passes, "lower", lambda kernel, *args, directory: kernel.compile(*args)),
        (passes, "lower", recorded),
        (passes, "lower", as_the_tuner_builds),
    ],
)
def test_the_compiler_runs_out_of_stack(module, step, use, monkeypatch, tmp_path):
    def endless(*args):
        endless()

    monkeypatch.setenv("TILEWRIGHT_CACHE", "0")
    kernel, out = tw.jit(copy), poisoned(2, 8)
    with monkeypatch.context() as patch:
        patch.setattr(module, step, endless)
        with pytest.raises(tw.CompileError, match=r"(?s)samples\.py:\d+: .*recursion limit.*Unroll"):
            use(kernel, torch.ones(2, 8), out, directory=tmp_path)
    assert out.isnan().all()
    kernel(torch.ones(2, 8), out)
    assert (out == 1).all()

"""Kernels and their kin are copied and pickled as functions are."""

import copy
import pickle

import pytest
import torch

import tilewright as tw
from runtime.samples import output_of, poisoned, scale, start_python, warm
from tilewright import ops


@tw.inline
def twice(x):
    return x * 2


def negated(x):
    return -x


@tw.native((tw.float32,), tw.float32, c="return x + 1;")
def plus_one(x):
    return x + 1


@tw.autotune({"width": [8, 16]})
def apply(x, out, *, function, width=8):
    for i in tw.parallel(x.shape[0], width):
        out[i] = function(x[i])


@ops.custom_op("pickling_tests::doubled")
def doubled(x: torch.Tensor) -> torch.Tensor:
    scale(x, out := torch.empty_like(x))
    return out


def tripled(x: torch.Tensor) -> torch.Tensor:
    scale(x, out := torch.empty_like(x), 3.0)
    return out


tripled_operator = ops.custom_op("pickling_tests::tripled")(tripled)


def again(x):
    return pickle.loads(pickle.dumps(x))


@pytest.fixture(autouse=True)
def untuned(monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_TUNE", "0")


@pytest.mark.parametrize("x", [scale, twice, plus_one, apply, doubled, tripled_operator, ops.linear, tw.int8])
def test_what_has_a_name_keeps_its_identity(x):
    assert again(x) is x and copy.deepcopy(x) is x and copy.copy(x) is x


def test_a_module_that_holds_a_warm_kernel():
    layer, x = torch.nn.Module(), torch.randn(20)
    layer.kernel = scale.on("cpu")
    warm(layer.kernel, x, poisoned(20))
    for twin in (copy.deepcopy(layer), again(layer)):
        twin.kernel(x, out := poisoned(20), 3.0)
        assert torch.equal(out, 3 * x)


def test_options_targets_and_candidates_are_kept():
    x = torch.ones(4096)
    kernel = again(tw.jit(warps=2)(scale).on("sim"))
    assert "warps=2" in kernel.compile(x, x.clone()).scheduled_ir
    with pytest.raises(tw.ArgumentError, match="only the cuda and cpu targets"):
        again(apply.on("sim")).tune(x, x.clone(), function=twice)
    assert again(tw.autotune({"offset": [3, 4]})(scale))._candidates == [{"offset": 3}, {"offset": 4}]


def test_helpers_made_without_a_decorator():
    x = torch.randn(20)
    for function in (tw.inline(negated), tw.native((tw.float32,), tw.float32, c="return -x;")(negated)):
        apply(x, out := poisoned(20), function=again(function))
        assert torch.equal(out, -x)


def test_in_another_process(tmp_path):
    (tmp_path / "kernel").write_bytes(pickle.dumps(scale.on("sim")))
    script = f"""
        import pickle, numpy as np
        pickle.load(open({str(tmp_path / "kernel")!r}, "rb"))(np.ones(2), out := np.zeros(2), 5)
        print(out)
    """
    assert output_of(start_python(script, tmp_path)) == "[5. 5.]"


def local_kernel(value):
    @tw.inline
    def helper(x):
        return x + value

    @tw.jit
    def fill(out, start: float = 1, *, sign=-1):
        out[:] = sign * helper(start / 2)

    return fill


def test_a_kernel_defined_in_a_function_keeps_its_closure_and_defaults():
    for value in (7, 8):
        for twin in (again, copy.deepcopy):
            twin(local_kernel(value))(out := poisoned(4))
            assert (out == -value - 0.5).all()

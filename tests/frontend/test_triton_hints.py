"""What a Triton author types gets an error that says what to write, and that is right."""

import re
import runpy
import types

import numpy as np
import pytest

import tilewright as tw
from tilewright.frontend import other_names

# The functions and element types of `triton.language` 3.9 that we do not have under the same name.
TRITON = """
add advance associative_scan assume atomic_load atomic_poll atomic_store atomic_xchg bitonic_merge broadcast
cast cat clamp condition constexpr debug_barrier device_assert device_print div_rn dot dot_scaled expand_dims
extra fdiv float8e4b15 float8e4b8 float8e4nv float8e5 float8e5b16 gather histogram inline_asm_elementwise int1
interleave join load load_tensor_descriptor make_block_ptr make_tensor_descriptor map_elementwise math
max_constancy max_contiguous mul multiple_of num_programs permute philox program_id rand4x randint randint4x
randn4x range ravel reduce_or reshape softmax split sqrt_rn squeeze static_assert static_print static_range
store_tensor_descriptor sub swizzle2d to_tensor trans umulhi unsqueeze view xor_sum
"""


def error_for(statement, tmp_path, **names):
    path = tmp_path / f"ported{len(list(tmp_path.iterdir()))}.py"
    path.write_text(f"import tilewright as tw\n@tw.jit\ndef kernel(x):\n    {statement}\n")
    with pytest.raises(tw.CompileError) as caught:
        runpy.run_path(str(path), names)["kernel"].on("sim")(np.ones(4, np.float32))
    return caught.value


def test_each_name_has_advice_of_its_own(tmp_path):
    for name in TRITON.split():
        assert error_for(f"tw.{name}(x)", tmp_path).hint == other_names.NAMES[name]


def test_advice_names_only_what_exists():
    tables = other_names.NAMES, other_names.KEYWORDS, other_names.LAUNCH_OPTIONS
    text = " ".join([other_names.STORE, *(advice for table in tables for advice in table.values())])
    assert set(re.findall(r"\btw\.(\w+)", text)) <= set(tw.__all__)


@pytest.mark.parametrize("names", [{}, {"tl": tw}, {"tl": types.ModuleType("triton.language")}])
def test_whatever_tl_stands_for(names, tmp_path):
    assert "tw.scan(combine" in error_for("tl.associative_scan(x, 0, max)", tmp_path, **names).hint
    if names.get("tl") is not tw:
        assert error_for("x.astype(tl.float16)", tmp_path, **names).hint == "Use tw.float16."


@pytest.mark.parametrize(
    ("statement", "hint"),
    [
        ("tw.store(x + tw.arange(0, 4), 1.0, mask=True)", "out[m] = value"),
        ("tw.atomic_add(x, 1.0, mask=True, sem='release')", "value, 0). Write order= for sem=."),
        ("x.max(0, return_indices=True)", "x.argmax(axis)"),
        ("tw.sum(x, 0, dtype=tw.float32)", ".astype(dtype)"),
        ("tw.topk(x, 2, descending=False)", "largest= for descending="),
        ("tw.reduce(x, axis=0, combine_fn=max)", "tw.reduce(combine, xs, axis, *"),
        ("x.sum(0, 1, 2, 3)", "It is called as x.sum(axis"),
        ("x.xor_sum(0)", "a ^ b"),
    ],
)
def test_keywords_and_methods(statement, hint, tmp_path):
    assert hint in error_for(statement, tmp_path).hint


def test_outside_a_kernel():
    @tw.jit
    def kernel(x):
        x[0] = 1

    with pytest.raises(AttributeError, match=r"no attribute 'constexpr'\. A keyword-only parameter"):
        _ = tw.constexpr
    with pytest.raises(tw.ArgumentError, match="without a grid"):
        kernel[(1,)](np.ones(1))
    with pytest.raises(tw.ArgumentError, match=re.escape("@tw.jit(warps=...)")):
        kernel(np.ones(1), num_warps=4)
    assert not np.iterable(kernel)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("umulhi", lambda a, b: a.astype(object) * b >> 32),
        ("xor_sum", lambda a, b: np.bitwise_xor.reduce(a)),
        ("reduce_or", lambda a, b: np.bitwise_or.reduce(a)),
    ],
)
def test_the_formulas_are_right(name, expected, tmp_path):
    formula = re.match(r"Use (.*?\))(\.$|, or)", other_names.NAMES[name])[1]
    header = "import tilewright as tw\n@tw.jit\ndef kernel(a, b, out):\n    x, axis = a, 0\n"
    (tmp_path / "formula.py").write_text(f"{header}    out[:] = {formula}\n")
    a, b, out = np.random.default_rng(0).integers(1 << 32, size=(3, 3), dtype=np.uint32)
    runpy.run_path(str(tmp_path / "formula.py"))["kernel"].on("sim")(a, b, out)
    assert (out == expected(a, b)).all()

"""A mistake gets a tw.Error at its own line, before anything is written."""

import re
import runpy
import textwrap

import numpy as np
import pytest

import tilewright as tw

HEADER = """
import itertools, math
import numpy as np, torch
import tilewright as tw
WEIGHTS = torch.ones(4)
def unmarked(x): return x
@tw.inline
def helper(x): return x
@tw.inline
def endless(x): return endless(x)
@tw.jit
def other(x): pass
@tw.jit
def kernel(x, y, ids, out, n):
    out[0, 0] = 1
"""
IN_LOOP = "for m in tw.parallel(x.shape[0], 4):\n    "

# Each body, and what its error must say. The fault is on the line marked with #, or else on the last.
MISTAKES = {
    # Habits from Triton, PyTorch and NumPy
    "tw.program_id(0)": "tilewright has no 'program_id'.*tw.parallel",
    "tw.load(x, mask=None)": "no 'load'.*no mask",
    "tw.dot(x, x)": "a @ b",
    "tw.maximun(x, x)": "Did you mean tw.maximum",
    "x.to(tw.float16)": "no attribute 'to'.*astype",
    "x.sum(dim=1)": "axis= for dim=",
    "x.size(0)": r"not a function.*\.shape\[axis\]",
    "x.stride(0)": "any strides work",
    "x.exp()": r"Use tw\.exp",
    "x.base": "no attribute 'base'",
    "np.exp(x)": r"numpy's 'exp'.*tw\.exp",
    "torch.relu(x)": r"torch's 'relu'.*tw\.maximum",
    "math.exp(x)": "takes scalars",
    "max(x, 0)": r"tw\.maximum",
    "tw.max(x, x)": r"tw\.maximum",
    "x[:] + np.ones(6)": "expected a tile or a number",
    "x[0, :4] * WEIGHTS": "'WEIGHTS' is a tensor from outside.*argument",
    "x[x > 0]": "integers.*tw.where",
    "x[[0, 1]]": "tw.stack",
    "x[n / 2]": "must be an integer.*//",
    "tw.zeros(4, 4)": "expected a dtype.*one tuple",
    "tw.tiles(0, n, 4)": r"called as tw.tiles\(stop, size, \*, start=0, step=None\)",
    IN_LOOP + "m[:, None]": r"span cannot be indexed.*\.indices\(\)",
    "tw.tril(x)": "no 'tril'.*tw.where",
    "x.mT": r"Use \.T",
    "x.astype('float16')": "expected a dtype",
    "out = x + 1": r"writes nothing to the tensor.*out\[m\]",
    IN_LOOP + "out = x[m]": "writes nothing to the tensor",
    "x * x.sum(1)": "10 x 6 float32 tile and a 10-element.*keepdims",
    "return x": "returns nothing",
    "other(x)": "cannot call the kernel 'other'.*tw.inline",
    "unmarked(x)": "cannot call 'unmarked'.*tw.inline",
    "helper(x, y)": r"helper\(x\): too many",
    "nowhere": "'nowhere' is not defined",
    "if x > 0: pass": "ambiguous.*tw.where",
    "if ~(n > 0): pass": "Use not",
    IN_LOOP + "m * 4": r"span.*\.start",
    IN_LOOP + "m < n": r"span.*\.start",
    IN_LOOP + "m == 0": r"span.*\.start",
    IN_LOOP + "x[m] + m": r"\.indices\(\)",
    IN_LOOP + "m.end": "no attribute 'end'.*indices, start, stop",
    IN_LOOP + "for i in m: pass": "cannot loop over a span",
    "for i in n: pass": "scalar cannot be iterated",
    "for m, k in tw.parallel(n, 4): pass": "cannot unpack a span",
    "for m in tw.parallel((n, n), (4, 4, 4)): pass": "2 sizes but 3",
    "for m in tw.parallel(n, 0): pass": "at least 1, not 0",
    "for m in tw.parallel(ids[0], 4): pass": "known before launch",
    "for k in tw.tiles(n, ids[0]): pass": "known before launch",
    # Shapes and types
    "x @ x": "shapes do not match.*10 x 6",
    "x @ x.T.astype(tw.float16)": "one dtype, not float32 and float16",
    "x + y": "shapes do not match.*10 x 6.*9 x 6",
    "out[0] = x": "does not fit",
    "x[0, 0, 0]": "3 indices are too many for 'x'",
    "x[10]": "index 10 is out of bounds.*'x' with size 10",
    "x.sum(2)": "axis 2 is out of bounds",
    "x.reshape(7, -1)": r"cannot reshape \(10, 6\) into \(7, -1\)",
    "x.reshape(-6, -10)": "negative length -6",
    "x[::0]": "must not be zero",
    "x & 1": "need integers",
    "x.view(tw.int16)": "one width",
    "tw.where(ids > 0, ids.astype(tw.int8), 300)": "300 does not fit in int8",
    "tw.stack([x[0, :1], x[0]])": "shapes do not match",
    "tw.topk(x, 7)": "k is 7.*only 6",
    "tw.atomic_add(x + 1, 1)": "part of a tensor",
    "tw.zeros(ids[0])": "no bound",
    "n // (n - 3)": "division by zero",
    "t = ids + 1\nt += 0.5": "float32 result cannot be kept",
    "t = x[0].view(tw.int32)\nt += 1": "would not reach the tensor",
    "t = x.T.reshape(-1)[:4]\nt[0] = 1": "would not reach the tensor",
    "t = x + 1\ndef f():\n    t[0] = 1 #\nf()": "tiles are values",
    "assert x.shape == y.shape": r"x.shape is \(10, 6\), y.shape is \(9, 6\)",
    "assert n > 4, f'n is only {n}'": "n is only 3",
    # What only an edge tile shows is still found before launch
    IN_LOOP + "out[m] = x[m] + y[m]": "10, the other at 9",
    IN_LOOP + "out[m] = tw.zeros((4, 6))": "last tile of 10 elements has 2",
    IN_LOOP + "out[m] = x[m.start + 1 : m.stop + 1]": "has 2 elements, the other 1",
    IN_LOOP + "if m.start > 0: out[m] = y[m]": "has 2 elements, the other 1",
    IN_LOOP + "out[m] = tw.zeros((3, 6))": "has 4 elements, the other 3",
    "for i in tw.parallel(x.shape[0]): out[i] = x[i + 1]": "index 10 is out of bounds",
    "for i in range(x.shape[0]): out[i] = y[i]": "index 9 is out of bounds.*'y'",
    # Names
    "if n > 1: t = 1\nt": "only some of the paths",
    "for i in range(n): t = 1\nt": "loop that may not run",
    "for i in (0, 1):\n    if n > 1: t = 1\n    if ids[i]: break\n    t = 2\nt": "only some of the paths",
    "t = None\nfor i in range(n): t = x + 1\nt": "may be None or a 10 x 6",
    "t = x if ids[0] else y": r"may be .*'x'.* or .*'y'.*\.copy\(\)",
    "t = 0\n" + IN_LOOP + "t += 1": "run at the same time.*atomic_add",
    "t = []\nfor i in range(n): t.append(i)": "changed only in the loop body or branch that made it",
    "t = 1\nwith tw.launch(1): t = 2\nt": "launch that has ended",
    "for m in tw.parallel(n, 4): break": "break cannot leave",
    "for m in tw.parallel(n, 4): return #\nn": "nothing may follow",
    "for i in range(n): (1, 2, 3)[i]": "compile-time constant.*tw.unroll",
    "tw.shared(4, tw.float32)": "explicit level",
    # Unsupported syntax
    "try: pass #\nexcept ValueError: pass": "'try' is not supported",
    "import os": "'import' is not supported",
    "global z": "'global' is not supported",
    "del n": "'del' is not supported",
    "class A: pass": "a class definition is not supported",
    "yield 1": "'yield' is not supported",
    "(t := 1)": "the := operator is not supported",
    "{i: i for i in (1, 2)}": "a dict comprehension is not supported",
    "x.data = 1": "cannot assign to an attribute",
    "with open('f'): pass": "'open' is not supported",
    "@unmarked\ndef f(): pass": "a decorator is not supported",
    # No hangs
    "while True: n += 1": "never ends",
    "t = 1\nwhile t: t += 1": "has not ended",
    "for i in tw.unroll(range(10**9)): pass": "too many to unroll",
    "for i in itertools.count(): pass": "too many to unroll",
    "[i for i in range(4000) for j in range(4000)]": "more than 20,000 times",
    "sum(range(10**12))": "too long",
    "10**10**10": "bits",
    "[0] * 10**10": "items",
    "tw.zeros((1 << 20, 1 << 20))": "1,048,576 x 1,048,576 elements is too large",
}


def load(body, tmp_path):
    (tmp_path / "mistake.py").write_text(HEADER + textwrap.indent(body, "    ") + "\n")
    return runpy.run_path(str(tmp_path / "mistake.py"))["kernel"].on("sim")


def arguments():
    x, y, out = np.ones((10, 6), np.float32), np.ones((9, 6), np.float32), np.zeros((10, 6), np.float32)
    return x, y, np.arange(4), out, 3


@pytest.mark.parametrize("body", MISTAKES)
def test_mistake(body, tmp_path):
    given, lines = arguments(), body.splitlines()
    with pytest.raises((tw.CompileError, tw.ArgumentError)) as caught:
        load(body, tmp_path)(*given)
    at = next((i for i, line in enumerate(lines) if "#" in line), len(lines) - 1)
    assert str(caught.value).startswith(f"mistake.py:{len(HEADER.splitlines()) + at + 1}: ")
    assert re.search(MISTAKES[body], f"{caught.value.message} {caught.value.hint}")
    assert lines[at].strip() in str(caught.value) and not given[3].any()


def test_endless_recursion(tmp_path):
    with pytest.raises(tw.CompileError, match="nested more than 24 deep"):
        load("endless(x)", tmp_path)(*arguments())


def test_a_helpers_error_names_its_caller(tmp_path):
    with pytest.raises(tw.CompileError, match=r"(?s)mistake.py:16: .*called from mistake.py:17"):
        load("def f(t): return t.nothing\nf(x)", tmp_path)(*arguments())


@pytest.mark.parametrize(
    "body", ["x[:2][ids] + 0", "(x[: ids[2]] + 1)[ids]", "x[ids[3] * 4]", "x[: ids[2]] + x[: ids[3]]"]
)
def test_what_depends_on_data_is_found_by_the_simulator(body, tmp_path):
    with pytest.raises(tw.ExecutionError, match=r"out of bounds|shapes do not match"):
        load(f"out[1, 0] = ({body}).sum()", tmp_path)(*arguments())


@pytest.mark.parametrize(
    "body",
    [
        IN_LOOP + "if m.stop <= y.shape[0]: out[m] = y[m]",
        "for i in range(10):\n    for j in range(i + 1, 10): out[j] = x[i + 1]",
        "for i in range(20):\n    if i == 9: break\n    out[i] = y[i]",
        "if n != 3: out[0] = 1 // (n - 3)",
    ],
)
def test_a_fault_that_is_never_reached_is_none(body, tmp_path):
    given = arguments()
    load(body, tmp_path)(*given)
    assert given[3][0, 0] == 1

"""A kernel is compiled from the text that Python loaded, and never from a later one."""

import importlib.machinery
import importlib.util
import os
import py_compile
import time

import numpy as np
import pytest

import tilewright as tw

HEADER = "import tilewright as tw\n"
KERNEL = "@tw.jit\ndef kernel(x):\n    x[:] = act(x[:])\nmake = lambda: kernel\n"
# The text of each is read only when `make` or the kernel is called.
TEXTS = {
    "a lambda": "act = lambda v: v * 2\n" + KERNEL,
    "a helper that is marked late": "def act(v):\n    return v * 2\n" + KERNEL + "late = 'act'\n",
    "a factory": "def make():\n    def kernel(x):\n        x[:] *= 2\n    return tw.jit(kernel)\n",
    "a property": (
        "from typing import NamedTuple\nclass Box(NamedTuple):\n    v: object\n    @property\n"
        "    def twice(self):\n        return self.v * 2\n@tw.inline\ndef act(v):\n    return Box(v).twice\n"
        + KERNEL
    ),
}


class Hook(importlib.machinery.SourceFileLoader):
    """Rewrites what it imports, as pytest and type checkers do."""

    def source_to_code(self, data, path):
        return super().source_to_code(data.replace(b"x[:] = ", b"x[:] = +"), path)


def load(path, text, loader=importlib.machinery.SourceFileLoader):
    path.write_text(HEADER + text)
    spec = importlib.util.spec_from_file_location("edited", path, loader=loader("edited", str(path)))
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


def result(module, dtype=float):
    if hasattr(module, "late"):
        module.act = tw.inline(module.act)
    module.make().on("sim")(x := np.ones(1, dtype))
    return x[0]


@pytest.mark.parametrize("name", TEXTS)
@pytest.mark.parametrize("is_cached", [False, True])
def test_an_edit_to_a_function_is_refused(name, is_cached, tmp_path):
    module = load(path := tmp_path / "edited.py", TEXTS[name])
    time.sleep(0.02)  # for the file system's clock
    path.write_text(path.read_text().replace("2", "3"))
    if is_cached:  # as when another process has imported the new text
        time.sleep(0.02)
        py_compile.compile(path)
    with pytest.raises(tw.CompileError, match=r"the text of '.*' was edited after Python had loaded it"):
        result(module)


@pytest.mark.parametrize("name", TEXTS)
def test_an_edit_elsewhere_has_no_effect(name, tmp_path):
    module = load(path := tmp_path / "edited.py", TEXTS[name])
    path.write_text("other = lambda v: v * 7\n\n" + path.read_text().replace("2", " 2  # twice"))
    assert result(module) == 2


def test_an_edit_after_a_function_is_marked_has_no_effect(tmp_path):
    module = load(path := tmp_path / "edited.py", "@tw.inline\ndef act(v):\n    return v * 2\n" + KERNEL)
    path.write_text(path.read_text().replace("2", "333"))
    assert result(module) == 2


@pytest.mark.parametrize("name", ["a lambda", "a property"])
def test_an_edit_after_the_first_use_has_no_effect(name, tmp_path):
    module = load(path := tmp_path / "edited.py", TEXTS[name])
    assert result(module) == 2
    path.write_text(path.read_text().replace("2", "333"))
    assert result(module, np.float32) == 2


def test_a_clock_that_runs_ahead_is_no_edit(tmp_path):
    text = "def make():\n    def kernel(x):\n        x[:] = x[:] * 2\n    return tw.jit(kernel)\n"
    module = load(path := tmp_path / "edited.py", text, Hook)
    os.utime(path, (time.time() + 3600,) * 2)
    assert result(module) == 2


def test_an_import_hook_is_no_edit(tmp_path):
    modules = [load(path := tmp_path / "edited.py", TEXTS["a lambda"], Hook) for _ in range(2)]
    assert result(modules[0]) == 2
    path.write_text(path.read_text().replace("2", "333"))
    with pytest.raises(tw.CompileError, match="was edited"):
        result(modules[1])


def test_a_file_that_is_run_cell_by_cell_is_no_edit(tmp_path):
    cell = "@tw.jit\ndef kernel(x):\n    for _ in range(1):\n        x[:] = tw.abs(x[:]) * 2\n"
    (path := tmp_path / "cells.py").write_text(HEADER + cell)
    exec(compile("\n" + cell, path, "exec"), scope := {"tw": tw})
    scope["kernel"].on("sim")(x := np.ones(1))
    assert x[0] == 2

"""Breaks each wait, release and count of the GEMM's pipeline in turn, and expects a verdict each time."""

import functools
import time
from unittest import mock

import ml_dtypes
import numpy as np
import pytest

import tilewright as tw
from tilewright import ir, sim
from tilewright.ir.ops import is_pure
from tilewright.kernels.matmul import matmul, matmul_explicit
from tilewright.sim import interpreter

# Made anew for each use, since a kernel keeps the program that it loaded, mock and all.
GEMMS = {
    "explicit": lambda: tw.jit(matmul_explicit).on("sim"),
    "scheduled": lambda: tw.jit(cluster=2)(matmul).on("sim:sm_90a"),
}
WAITS = ("wait", "mma_wait", "copy_wait")


def operands(m, n, k):
    rng = np.random.default_rng(0)
    a, b = (rng.standard_normal(shape).astype(ml_dtypes.bfloat16) for shape in [(m, k), (k, n)])
    return a, b, np.full((m, n), np.nan, np.float32)


def assert_product(a, b, out):
    np.testing.assert_allclose(out, a.astype(np.float64) @ b.astype(np.float64), rtol=0, atol=2e-4)


@functools.cache
def original(gemm):
    """What the simulator is given, at a size where every block takes two tiles and every ring wraps."""
    arrays = operands(512, 512, 384)
    with mock.patch.object(interpreter, "run") as run:
        GEMMS[gemm]()(*arrays)
    kernel, scalars, _ = run.call_args.args
    return kernel, scalars, arrays


def mutants(gemm, names, mutate):
    """For each operation with one of these names, runs a copy of the kernel in which it is changed.

    Yields the operation and the verdict. `mutate` returns False where it does not apply.
    """
    kernel, scalars, (a, b, out) = original(gemm)
    for number in range(len(list(kernel.body.walk()))):
        copy = ir.Rewriter().run(kernel)
        blocks = [copy.body, *(block for op in copy.body.walk() for block in op.blocks)]
        places = [(block, op) for block in blocks for op in block.ops if op.name in names]
        if number == len(places):
            return
        if mutate(*places[number]) is False:
            continue
        ir.verify(copy, ir.Level.EXPLICIT, mma_waits=False)
        out[...], verdict = np.nan, None
        try:
            interpreter.run(copy, scalars, [a, b, out])
        except (sim.Race, sim.Deadlock) as error:
            verdict = error
        else:
            assert_product(a, b, out)
        yield places[number][1], verdict


def delete(block, op):
    block.ops.remove(op)


def repeat(block, op):
    block.ops.insert(block.ops.index(op), op)


def delay(block, op):
    """Moves a wait past the next access or release, which is what it was there to guard."""
    for later in block.ops[block.ops.index(op) + 1 :]:
        if any(x.name != "advance" and not x.blocks and not is_pure(x.name) for x in later.walk()):
            block.ops.remove(op)
            block.ops.insert(block.ops.index(later) + 1, op)
            return True
    return False


def always_first_stage(block, op):
    op.operands[-1] = ir.Const(0)


def change(attribute, function):
    def mutate(block, op):
        before = op.attrs[attribute]
        op.attrs[attribute] = function(before)
        return op.attrs[attribute] != before

    return mutate


HARMFUL = {
    "delete a wait": (WAITS, delete),
    "delay a wait": (WAITS, delay),
    "wait twice": (["wait"], repeat),
    "leave one more pending": (["mma_wait", "copy_wait"], change("pending", lambda n: n + 1)),
    "delete a release": (["arrive"], delete),
    "release twice": (["arrive"], repeat),
    "release to this block only": (["arrive"], change("cluster", lambda _: False)),
    "use the wrong stage's event": (["wait", "arrive", "copy_in"], always_first_stage),
    "delete a copy": (["copy_in"], delete),
    "expect one arrival more": (["events"], change("arrivals", lambda n: n + 1)),
    "expect one arrival fewer": (["events"], change("arrivals", lambda n: max(n - 1, 1))),
    "start in the wrong phase": (["events"], change("ready", lambda ready: not ready)),
    "exit without the cluster": (["launch"], change("exit_sync", lambda _: False)),
}


@pytest.mark.parametrize("gemm", GEMMS)
@pytest.mark.parametrize("mutation", HARMFUL)
def test_every_harmful_mutant_is_caught(gemm, mutation):
    verdicts = list(mutants(gemm, *HARMFUL[mutation]))
    assert verdicts
    assert [op for op, verdict in verdicts if verdict is None] == []
    for _, verdict in verdicts:
        assert "race" in str(verdict) or "deadlock" in str(verdict)
        assert str(verdict).count("matmul.py:") >= (2 if isinstance(verdict, sim.Race) else 1)


@pytest.mark.parametrize("gemm", GEMMS)
@pytest.mark.parametrize("mutate", [repeat, change("pending", lambda _: 0)], ids=["twice", "for everything"])
def test_waiting_longer_is_harmless(gemm, mutate):
    assert {verdict for _, verdict in mutants(gemm, ["mma_wait", "copy_wait"], mutate)} == {None}


@pytest.mark.parametrize("gemm", GEMMS)
@pytest.mark.parametrize(
    "size", [(1, 1, 1), (130, 264, 72), (641, 520, 200), (129, 8, 0), (0, 8, 8), (300, 777, 333)]
)
def test_the_correct_kernel_is_clean(gemm, size):
    arrays = operands(*size)
    GEMMS[gemm]()(*arrays)
    assert_product(*arrays)


@pytest.mark.parametrize(("stages", "cluster"), [(2, 1), (3, 2), (2, 4)])
def test_other_rings_and_clusters_are_clean(stages, cluster):
    arrays = operands(600, 520, 330)
    GEMMS["explicit"]()(*arrays, stages=stages, cluster=cluster)
    assert_product(*arrays)


def test_one_stage_cannot_keep_a_product_in_flight():
    with pytest.raises(sim.Deadlock, match=r"empty\[0\] of block 0, with 2 of 2 arrivals missing"):
        GEMMS["explicit"]()(*operands(128, 256, 128), stages=1)


@pytest.mark.parametrize(
    ("kernel", "seconds"), [(matmul, 2), (matmul_explicit, 5)], ids=["plain", "explicit"]
)
def test_checking_is_quick(kernel, seconds):
    arrays = operands(512, 512, 512)
    start = time.perf_counter()
    kernel.on("sim")(*arrays)
    assert time.perf_counter() - start < seconds
    assert_product(*arrays)

"""TILEWRIGHT_DEBUG, and `print`, in emitted CUDA."""

import functools
import inspect
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import tilewright as tw
from data import Output, random
from targets import Target
from tilewright.backends.cuda import reports
from tilewright.kernels import matmul
from tilewright.kernels.rowwise import softmax

EMITTED = ("shim", "shim:sm_80", "cuda", "cuda:sm_80")


@pytest.fixture(params=[pytest.param(x, marks=[pytest.mark.gpu] * x.startswith("cuda")) for x in EMITTED])
def target(request):
    return Target(request.param)


@pytest.fixture(autouse=True)
def debug_mode(monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_DEBUG", "1")


def blames(text, kernel, statement, message):
    """Whether an error has this message, and names and quotes the kernel's line with this statement."""
    lines, first = inspect.getsourcelines(kernel.__wrapped__)
    (number,) = (first + i for i, line in enumerate(lines) if statement in line)
    return f"test_debug_mode.py:{number}: {message}" in text and statement in text


def fails(target, kernel, *args, **constants):
    """The text of the kernel's error. The tensors show what it wrote."""
    with pytest.raises(tw.ExecutionError) as caught:
        target.run(kernel, *args, **constants)
    return str(caught.value)


def with_margins(size):
    whole = torch.full((size + 512,), -7.0)
    return whole, whole[256:-256]


@tw.jit
def gather(x, places, out):
    for m in tw.parallel(places.shape[0], 64):
        out[m] = x[places[m]]


@tw.jit
def scatter(x, places, out):
    for m in tw.parallel(places.shape[0], 64):
        out[places[m]] = x[m]


@tw.jit
def accumulate(x, places, out):
    for m in tw.parallel(places.shape[0], 64):
        tw.atomic_add(out[places[m]], x[m])


@pytest.mark.parametrize("index", [150, 300, 1 << 40])
def test_a_gather_out_of_bounds(target, index):
    x, places, out = random(150, dtype=torch.float32), torch.arange(150).flip(0), torch.zeros(150)
    places[140] = index
    text = fails(target, gather, x, places, out)
    message = f"index {index} is out of bounds for axis 0 of 'x', whose size is 150"
    assert blames(text, gather, "x[places[m]]", message), text
    assert "In block 2." in text
    places[140] = 0
    target.run(gather, x, places, out)
    assert torch.equal(out, x[places])


@pytest.mark.parametrize("index", [150, 300, -200])
@pytest.mark.parametrize("kernel", [scatter, accumulate], ids=["store", "atomic"])
def test_a_scatter_out_of_bounds_writes_nothing_there(target, kernel, index):
    x, places, (whole, out) = random(150, dtype=torch.float32), torch.arange(150).flip(0), with_margins(150)
    places[70] = index
    text = fails(target, kernel, x, places, out.zero_())
    message = f"index {index + 150 * (index < 0)} is out of bounds for axis 0 of 'out', whose size is 150"
    assert blames(text, kernel, "out[places[m]]", message), text
    assert (whole[:256] == -7).all() and (whole[-256:] == -7).all()
    assert out[0] == x[149], "the other elements are still written"
    target.run(kernel, x, torch.arange(150).flip(0), out.zero_())
    assert torch.equal(out, x.flip(0))


@tw.jit
def fill_column(out, column):
    for m in tw.parallel(out.shape[0], 32):
        out[m, column[0]] = 1


def test_an_index_past_its_axis_but_inside_the_tensor(target):
    out = torch.zeros(40, 6)
    text = fails(target, fill_column, out, torch.tensor([6]))
    # The index and the store are both checked, and on a GPU either thread may report first.
    places = ("axis 1 of 'out', whose size is 6", "an axis of 'out' with size 6")
    messages = [f"index 6 is out of bounds for {place}" for place in places]
    assert any(blames(text, fill_column, "out[m, column[0]] = 1", message) for message in messages), text
    assert not out.any()
    target.run(fill_column, out, torch.tensor([5]))
    assert out[:, 5].all() and out.sum() == 40


@tw.jit
def normalise(x):
    for m in tw.parallel(x.shape[0], 128):
        total = x[m].sum()
        assert total > 0, f"the span at {m.start} sums to {total}"
        x[m] /= total


def test_a_failed_assert(target):
    x = torch.ones(300)
    x[256:] = -0.125
    text = fails(target, normalise, x)
    assert blames(text, normalise, "assert total > 0", "the span at 256 sums to -5.5"), text
    target.run(normalise, x := torch.ones(256))
    assert (x == 1 / 128).all()


def test_the_switch_is_read_at_each_call(target, monkeypatch):
    assert "sums to -128" in fails(target, normalise, -torch.ones(128))
    monkeypatch.setenv("TILEWRIGHT_DEBUG", "0")
    target.run(normalise, x := -torch.ones(128))
    assert (x == 1 / 128).all()


@tw.jit
def lone_wait(x, out, awaited):
    with tw.launch(2):
        row, landed = tw.shared(256, x.dtype), tw.events(3)
        tw.copy_async(x[tw.block_index(), :], row, done=landed[1])
        landed[1].wait()
        if awaited != 1:
            landed[awaited].wait()
        out[tw.block_index(), :] = row


@tw.jit
def relay(x, out, sent, releases):
    with tw.launch(1):
        stages, ring = tw.shared((2, 256), x.dtype), tw.ring(2)
        with tw.role("producer", warps=1):
            for i in range(sent):
                s = ring.acquire()
                tw.copy_async(x[i, :], stages[s], done=ring.full[s])
        with tw.role("consumer", warps=4):
            for i in range(x.shape[0]):
                s = ring.wait()
                out[i, :] = stages[s]
                if i < releases:
                    ring.release(s)


@tw.jit
def move_row(x, out, places):
    with tw.launch(1):
        stages, landed = tw.shared((2, 256), x.dtype), tw.events(2)
        source, stage, event, destination = places[0], places[1], places[2], places[3]
        tw.copy_async(x[source, :], stages[stage], done=landed[event])
        landed[event].wait()
        tw.copy_async(stages[stage], out[destination, :])


@pytest.mark.parametrize("wrong", range(4), ids=["source", "stage", "event", "destination"])
def test_a_copy_out_of_bounds_is_not_made(target, wrong):
    x, whole, places = random(2, 256), torch.zeros(8, 256, dtype=torch.bfloat16), torch.tensor([1, 1, 1, 0])
    text = fails(target, move_row, x, whole[:2], places.index_fill(0, torch.tensor(wrong), 5))
    assert blames(text, move_row, "out[destination" if wrong == 3 else "x[source", "index 5 is out of"), text
    assert not whole.any()
    target.run(move_row, x, whole[:2], places)
    assert torch.equal(whole[0], x[1])


@tw.jit
def checked_product(a, b, out):
    for m, n in tw.parallel(out.shape, (64, 64)):
        acc = tw.zeros((m, n), tw.float32)
        for k in tw.tiles(a.shape[1], 64):
            acc += a[m, k] @ b[k, n]
        assert acc.max() < 1000, f"the rows from {m.start} are too large"
        out[m, n] = acc


def test_a_failure_with_copies_in_flight(target):
    a, b, out = random(1280, 512), random(512, 64), Output(1280, 64)
    text = fails(target, checked_product, a.index_fill(0, torch.tensor(70), 500), b, out.tensor)
    assert blames(text, checked_product, "assert acc.max()", "the rows from 64 are too large"), text
    target.run(checked_product, a, b, out.tensor)
    out.check(a.double() @ b.double(), sums=512)


def stuck_in_one_role(target):
    x, out = random(2, 256), torch.zeros(2, 256)
    text = fails(target, lone_wait, x, out, 2)
    assert blames(text, lone_wait, "landed[awaited].wait()", "deadlock: role"), text
    assert "landed[2]" in text
    target.run(lone_wait, x, out.zero_(), 1)
    assert torch.equal(out, x.float())


def starved_in_a_ring(target):
    x, out = random(9, 256), torch.zeros(9, 256)
    text = fails(target, relay, x, out, 5, 9)
    assert blames(text, relay, "ring.wait()", "deadlock: role 'consumer'") and "full[1]" in text, text
    target.run(relay, x, out.zero_(), 9, 9)
    assert torch.equal(out, x.float())


def stuck_in_a_ring(target):
    """Both roles are stuck, and either may give up first."""
    x, out = random(9, 256), torch.zeros(9, 256)
    text = fails(target, relay, x, out, 9, 1)
    producer = blames(text, relay, "ring.acquire()", "deadlock: role 'producer'") and "empty[1]" in text
    consumer = blames(text, relay, "ring.wait()", "deadlock: role 'consumer'") and "full[1]" in text
    assert producer or consumer, text
    target.run(relay, x, out.zero_(), 9, 9)
    assert torch.equal(out, x.float())


@tw.jit
def wait_for_count(arrived, seen, count):
    for i in tw.parallel(seen.shape[0]):
        tw.atomic_add(arrived[0], 1, order="release")
        while tw.atomic_add(arrived[0], 0, order="acquire") < min(i + 1, 2) * count:
            pass
        seen[i, :] = 1


def stuck_on_an_atomic(target):
    arrived, seen = torch.zeros(1, dtype=torch.int32), torch.zeros(3, 512)
    text = fails(target, wait_for_count, arrived, seen, 2)
    assert blames(text, wait_for_count, "while tw.atomic_add", "deadlock: this loop is stuck"), text
    target.run(wait_for_count, arrived.zero_(), seen.zero_(), 1)
    assert (seen == 1).all()


@pytest.mark.parametrize("case", [stuck_in_one_role, starved_in_a_ring, stuck_in_a_ring, stuck_on_an_atomic])
def test_a_stuck_wait(target, case):
    if target.device == "cpu":
        return case(target)
    # If the wait did not give up, only the end of its process would free the GPU.
    here = Path(__file__).parent
    path = os.pathsep.join(map(str, [here, here.parents[1], Path(tw.__file__).parents[1]]))
    code = f"import test_debug_mode as tests; tests.{case.__name__}(tests.Target({target.name!r}))"
    environment = os.environ | {"PYTHONPATH": path}
    done = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, timeout=45)
    assert done.returncode == 0, done.stderr.decode()


def same_in_both_modes(target, monkeypatch, kernel, inputs, shape):
    checked, plain = Output(*shape), Output(*shape)
    target.run(kernel, *inputs, checked.tensor)
    monkeypatch.delenv("TILEWRIGHT_DEBUG")
    target.run(kernel, *inputs, plain.tensor)
    assert torch.equal(checked.tensor, plain.tensor)
    return checked


@pytest.mark.parametrize("name", ["matmul", "matmul_bias_relu_residual", "matmul_explicit"])
def test_products_are_unchanged(target, monkeypatch, name):
    inputs = a, b = random(200, 328), random(328, 264)
    expected = a.double() @ b.double()
    if name == "matmul_bias_relu_residual":
        inputs = a, b, (bias := random(264)), (residual := random(200, 264))
        expected = (expected + bias).relu() + residual
    same_in_both_modes(target, monkeypatch, getattr(matmul, name), inputs, (200, 264)).check(expected, 328)


def test_softmax_is_unchanged(target, monkeypatch):
    x = random(37, 203)
    same_in_both_modes(target, monkeypatch, softmax.softmax, [x], x.shape).check(x.double().softmax(1))


@tw.jit
def show(x, count, scale):
    for m in tw.tiles(x.shape[0], 4):
        tile = x[m, :]
        print(f"{m}: {tile} and {tile.astype(tw.float32) * scale:.2f}")
        print("first", x[m.start, 0], count - m.start, scale, m.start > 0, f"{count:#x} 100% {{}} \\n")
        print(tile.astype(tw.float32) > 1)


@pytest.mark.parametrize("debug", ["0", "1"])
@pytest.mark.parametrize(
    "dtype",
    [torch.float64, torch.float32, torch.bfloat16, torch.float8_e4m3fn, torch.int8, torch.int64],
    ids=str,
)
def test_print_says_what_the_simulator_says(target, dtype, debug, monkeypatch, capsys):
    monkeypatch.setenv("TILEWRIGHT_DEBUG", debug)
    x = (9 * random(6, 5, dtype=torch.float32)).to(dtype)
    show.on("sim")(x, 3, 0.25)
    expected = capsys.readouterr().out
    target.run(show, x, 3, 0.25)
    assert capsys.readouterr().out == expected
    assert expected.count("first") == 2


@tw.jit
def greet(x):
    for m in tw.parallel(x.shape[0], 100):
        print(m.start, x[m].sum(), x[m])


def test_blocks_print_whole_messages(target, capsys):
    x = torch.arange(-600, 650) % 7
    greet.on("sim")(x)
    expected = capsys.readouterr().out
    target.run(greet, x)
    assert sorted(capsys.readouterr().out.split("]\n")) == sorted(expected.split("]\n"))
    assert expected.count("]\n") == 13


@tw.jit
def count_aloud(x):
    for i in range(x.shape[0]):
        print(i)
        print(x[i, :])


@pytest.mark.parametrize("room", [30, 100, 144])
def test_prints_that_find_no_room(target, room, monkeypatch, capsys):
    """A row takes 24 words: 2 for its number, and 22 for its tile."""
    monkeypatch.setattr(reports, "_PRINT_WORDS", room)
    monkeypatch.setattr(reports, "_buffer", functools.cache(reports._buffer.__wrapped__))
    x = torch.arange(120).reshape(6, 20) % 10
    count_aloud.on("sim")(x)
    lines = capsys.readouterr().out.splitlines()
    target.run(count_aloud, x)
    if room < 144:
        lines[room // 24 * 2 + 1 :] = ["... and more, for which the print buffer had no room"]
    assert capsys.readouterr().out.splitlines() == lines

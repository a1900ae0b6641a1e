"""Padded views, and views with merged axes. Each kernel's body also runs on NumPy."""

import random

import numpy as np
import pytest
import torch

import tilewright as tw
from language.test_views import compare
from targets import Target

SIM = Target("sim")


@tw.jit
def every_form(x, rows, out, wide, turned):
    padded = tw.pad(x[:, 1:, ::-1], ((0, 0), (2, 1), (1, 3), (4, 4)))
    for m in tw.parallel(rows.shape[0], 16):
        rows[m, :] = padded[:, ::2, 1:].reshape(-1, 16)[m, :]
        out[m, :] = tw.pad(2 * rows[m, 3:12], ((0, 0), (1, 2))) + padded[1, 0, 2, 5] + padded[1, 2, 2, 5]
        wide[..., 1:].reshape(-1, 16)[m, :] = rows[m, :]
    for i in tw.parallel(turned.shape[0]):
        turned[i] = padded[i, 1, :, :8] + padded[i, 3][tw.arange(9) * 4 % 9, 2:10]


def test_every_form(target):
    compare(target, every_form, (3, 6, 5, 8), (96, 16), (96, 12), (3, 4, 8, 17), (3, 9, 8))


@tw.jit
def chained(x, out, *, steps):
    for step in steps:
        if step[0] == "pad":
            x = tw.pad(x, step[1])
        elif step[0] == "cut":
            x = x[tuple([slice(*bounds) for bounds in step[1]])]
        elif step[0] == "turn":
            x = x.transpose(step[1])
        else:
            x = x.reshape(*x.shape[: step[1]], -1, *x.shape[step[1] + 2 :])
    for m in tw.parallel(x.shape[0], 3):
        out[m] = x[m]


def random_chain(seed):
    choose = random.Random(seed)
    shape = [choose.randint(2, 5) for _ in range(choose.randint(3, 4))]
    x = y = np.arange(1, 1 + np.prod(shape), dtype=np.float32).reshape(shape)
    steps = []
    for kind in choose.choices(["pad", "pad", "cut", "turn", "merge", "merge"], k=4):
        if kind == "pad":
            how = tuple((choose.randint(0, 2), choose.choice([0, 0, 1])) for _ in y.shape)
            y = np.pad(y, how)
        elif kind == "cut":
            how = tuple(
                choose.choice([(None,), (1, None), (-1,), (None, None, 2), (None, None, -1)]) for _ in y.shape
            )
            y = y[tuple(slice(*bounds) for bounds in how)]
        elif kind == "turn":
            y = y.transpose(how := tuple(choose.sample(range(y.ndim), y.ndim)))
        elif y.ndim > 2 and y.size:
            how = choose.randrange(y.ndim - 2)
            y = y.reshape(*y.shape[:how], -1, *y.shape[how + 2 :])
        else:
            continue
        steps.append((kind, how))
    return x, tuple(steps), y


@pytest.mark.parametrize(("name", "seeds"), [("sim", range(40)), ("cpu", range(40, 42))])
def test_random_chains(name, seeds):
    for seed in seeds:
        x, steps, expected = random_chain(seed)
        out = torch.full(expected.shape, torch.nan)
        Target(name).run(chained, torch.tensor(x), out, steps=steps)
        np.testing.assert_array_equal(out, expected, f"seed {seed}: {steps}")


@pytest.mark.parametrize("widths", [2, (3,), (1, 2), ((0, 2),), [(1,), (0, 3)]])
def test_widths_are_numpys(widths):
    @tw.jit
    def kernel(x, out):
        out[:, :] = tw.pad(x, widths)

    x = np.arange(6.0).reshape(2, 3)
    expected = np.pad(x, [(1, 1), (0, 3)] if isinstance(widths, list) else widths)
    kernel.on("sim")(x, out := np.full_like(expected, np.nan))
    np.testing.assert_array_equal(out, expected)


def test_lengths_that_change_with_a_loop_are_not_taken_for_steady():
    @tw.jit
    def kernel(x, out):
        for r in range(out.shape[0]):
            rows = x[:, r : r + out.shape[1] // 2].reshape(-1, 2)
            for m in tw.tiles(rows.shape[0], 4):
                out[r, m] = rows[m]

    for length in (9, 6):
        compare(SIM, kernel, (2, length, 2), (3, 10, 2))


@pytest.mark.parametrize("shape", [(3, 357_913_941), (2**30 - 1, 1), (32_749, 32_771), (2**20, 2**20 + 1)])
def test_the_last_rows_of_a_long_merged_axis(shape):
    @tw.jit
    def kernel(x, places, out):
        out[:, :] = x.reshape(-1, 1)[places[:]]

    # With one stride of 0, an element tells one digit of its index.
    (count, width), total = shape, shape[0] * shape[1]
    places = torch.tensor([total - width - 1, total - width, total - 1])
    axis = int(width < count)
    marks = torch.arange(min(shape), dtype=torch.int32)
    x = marks.as_strided((*shape, 1), (1 - axis, axis, 1))
    kernel.on("cpu")(x, places, out := torch.full((3, 1), -1))
    assert out[:, 0].tolist() == [divmod(place, width)[axis] for place in places.tolist()]


def test_a_view_is_carried_through_a_loop():
    @tw.jit
    def kernel(x, out):
        rest = tw.pad(x, 2)
        for i in range(out.shape[0]):
            out[i] = rest[0]
            rest = rest[1:]

    compare(SIM, kernel, (3,), (7,))


@pytest.mark.parametrize("name", ["sim", "cpu"])
def test_an_index_past_a_merged_axis_is_reported(name):
    @tw.jit
    def kernel(x, places, out):
        out[:, :] = x[:, 1:].reshape(-1, 2)[places[:]]

    with pytest.raises(tw.ExecutionError, match="out of bounds"):
        kernel.on(name)(np.ones((2, 3, 2)), np.array([0, 4]), np.empty((2, 2)))


@tw.jit
def misused(x, *, how):
    if how == "store":
        tw.pad(x, 1)[:2, :2] = 0
    if how == "atomic":
        tw.atomic_add(tw.pad(x, 1)[1, 1], 1)
    if how == "scalar":
        tw.pad(3, 1)
    if not isinstance(how, str):
        tw.pad(x, how)


@pytest.mark.parametrize(
    ("how", "message"),
    [
        ("store", "a padded view of 'x' can only be read"),
        ("atomic", "a padded view of 'x' can only be read"),
        ("scalar", "takes a tensor or a tile, not 3"),
        (-1, "a width of padding must be at least 0, not -1"),
        (0.5, "a width of padding must be an integer"),
        ((1, 1, 1, 1), "one number, one pair, or 2 pairs"),
        (((1, 1),) * 3, "one number, one pair, or 2 pairs"),
        (((1, 1), 2), "one number, one pair, or 2 pairs"),
    ],
)
def test_misuse_is_named(how, message):
    with pytest.raises(tw.CompileError, match=message):
        misused.on("sim")(np.zeros((4, 4), np.float32), how=how)

"""A clipped tile that meets a whole one is an error on every target, whose message shows what to write."""

import functools

import pytest
import torch

import tilewright as tw
from data import random
from tilewright.harness import timing
from tilewright.runtime import jit


@tw.jit
def sums(x, lengths, out, *, steps, add):
    for m in tw.parallel(x.shape[0]):
        out[m] = steps(x[m], m, lengths[m], add).sum()


@tw.inline
def whole(acc, x, k):
    return acc + x[k]


@tw.inline
def cut(acc, x, k):
    acc[..., : len(k)] += x[k]
    return acc


@tw.inline
def over(loop, x, add, acc=None):
    acc = tw.zeros(32) if acc is None else acc
    for k in loop:
        acc = add(acc, x, k)
    return acc


@tw.inline
def by_while(x, m, length, add):
    acc, at = tw.zeros(32), 0
    while at < x.shape[0]:
        acc = (
            acc + x[at : at + 32]
            if add is whole
            else over(tw.tiles(min(at + 32, len(x)), 32, start=at), x, add, acc)
        )
        at += 32
    return acc


@tw.inline
def in_pieces(x, m, length, add):
    acc = tw.zeros(32)
    for piece in tw.tiles(x.shape[0], 64):
        acc = over(tw.tiles(piece, 32), x, add, acc)
    return acc


@tw.inline
def with_break(x, m, length, add):
    acc = tw.zeros(32)
    for k in tw.tiles(x.shape[0], 32):
        acc = add(acc, x, k)
        if length < 0:
            break
    return acc


@tw.inline
def by_slices(x, steps, stride):
    acc = tw.zeros(32)
    for i in steps:
        acc += x[i * stride : i * stride + 32]
    return acc


@tw.inline
def masked(acc, x, k):
    return acc + tw.where(k.indices() >= 0, x[k], 0)


# Each goes over all of a row. With it, whether a GPU has to check when the row is a multiple of the tiles.
LOOPS = {
    "plain": (lambda x, m, length, add: over(tw.tiles(x.shape[0], 32), x, add), False),
    "data": (lambda x, m, length, add: over(tw.tiles(length, 32), x, add), True),
    "two halves": (
        lambda x, m, length, add: over(
            tw.tiles(x.shape[0], 32, start=32 * m), x, add, over(tw.tiles(32 * m, 32), x, add)
        ),
        False,
    ),
    "while": (by_while, True),
    "pieces": (in_pieces, False),
    "break": (with_break, False),
    "reversed": (lambda x, m, length, add: over(reversed(tw.tiles(len(x), 32)), x, add), False),
    "slices": (lambda x, m, length, add: by_slices(x, range(0, length, 32), 1), False),
    "numbered": (lambda x, m, length, add: by_slices(x, range(tw.cdiv(length, 32)), 32), False),
    "masked": (lambda x, m, length, add: over(tw.tiles(length, 32), x, masked), True),
    "cut row": (lambda x, m, length, add: over(tw.tiles(len(x), 32), x[:length], add), True),
}


def arguments(width):
    return random(3, width, dtype=torch.float32), torch.full((3,), width), torch.full((3,), torch.nan)


@pytest.mark.parametrize("name", LOOPS)
def test_every_target_refuses_a_ragged_end_and_takes_a_whole_one(target, name):
    with pytest.raises(tw.Error, match=r"shapes do not match at the edge.*acc\[\.\.\., :len\(k\)\] \+= x"):
        target.run(sums, *arguments(140), steps=LOOPS[name][0], add=whole)
    target.run(sums, *(args := arguments(128)), steps=LOOPS[name][0], add=whole)
    torch.testing.assert_close(args[2], args[0].double().sum(1).float())


@pytest.mark.parametrize("name", ["plain", "data"])
def test_the_spelling_that_the_error_shows_is_right(target, name):
    target.run(sums, *(args := arguments(140)), steps=LOOPS[name][0], add=cut)
    torch.testing.assert_close(args[2], args[0].double().sum(1).float())


def checks(kernel, *args, **constants):
    return any("always" in op.attrs for op in jit.specialise(kernel, args, constants).body.walk())


@pytest.mark.parametrize("name", LOOPS)
def test_a_call_waits_only_if_the_arguments_do_not_tell(name):
    steps, waits = LOOPS[name]
    assert checks(sums, *arguments(128), steps=steps, add=whole) == waits


@pytest.mark.parametrize("name", ["plain", "data", "two halves", "while", "pieces", "break", "reversed"])
def test_that_spelling_needs_no_check(name):
    assert not checks(sums, *arguments(140), steps=LOOPS[name][0], add=cut)


def test_whole_tiles_of_a_longer_row_need_no_check():
    def first_tiles(x, m, length, add):
        return over(tw.tiles(x.shape[0] - 12, 32), x, add)

    sums.on("sim")(*(args := arguments(140)), steps=(steps := tw.inline(first_tiles)), add=whole)
    torch.testing.assert_close(args[2], args[0][:, :128].double().sum(1).float())
    assert not checks(sums, *args, steps=steps, add=whole)


@pytest.mark.parametrize("start", [lambda i, j: 8 * (i - j + 5), lambda i, j: 8 * j - 24])
def test_a_step_that_is_clipped_between_whole_ends(target, start):
    @tw.jit
    def fill(y):
        for _ in tw.parallel(1):
            for i in range(6):
                for j in range(6):
                    y[start(i, j) : start(i, j) + 16] = tw.zeros(16) + 1

    start = tw.inline(start)
    with pytest.raises(tw.Error, match="shapes do not match at the edge"):
        target.run(fill, torch.zeros(60))


@pytest.mark.parametrize("count", [lambda i: i, lambda i: 3 - i, lambda i: i * (3 - i)])
def test_a_clipped_step_where_the_outer_loops_ends_have_none(target, count):
    @tw.jit
    def fill(y):
        for i in tw.parallel(4):
            for _ in range(count(i)):
                for j in range(2):
                    y[i, 8 * (i + j) : 8 * (i + j) + 16] = tw.zeros(16) + 1

    count = tw.inline(count)
    with pytest.raises(tw.Error, match="shapes do not match at the edge"):
        target.run(fill, torch.zeros(4, 36))
    target.run(fill, y := torch.zeros(4, 48))
    assert y[1].tolist() == [0] * 8 + [1] * 24 + [0] * 16


def test_a_number_that_becomes_an_accumulator_and_a_multiple_of_data(target):
    def run(steps):
        target.run(sums, *(args := arguments(140)), steps=steps, add=whole)
        return args

    with pytest.raises(tw.ExecutionError, match="at the edge: one axis has 32 elements, the other 12"):
        run(lambda x, m, length, add: over(tw.tiles(x.shape[0], 32), x, add, 0.0))
    x, _, out = run(rounded := lambda x, m, length, add: over(tw.tiles(length // 32 * 32, 32), x, add))
    torch.testing.assert_close(out, x[:, :128].double().sum(1).float())
    assert not checks(sums, *arguments(128), steps=rounded, add=whole)


@tw.jit
def row_sums(x, stop, out, *, is_cut):
    for m in tw.parallel(x.shape[0], 4):
        acc = tw.zeros((m, 1024))
        for k in tw.tiles(x.shape[1] if stop is None else stop[0], 1024):
            if is_cut:
                acc[..., : len(k)] += x[m, k]
            else:
                acc += x[m, k]
        out[m] = acc.sum(1)


def test_that_spelling_stays_in_registers_and_loses_the_remark():
    x, out = torch.empty(64, 4096, dtype=torch.bfloat16), torch.empty(64)
    cut, whole = (row_sums.compile(x, None, out, is_cut=is_cut) for is_cut in (True, False))
    assert [(r.kind, r.how, r.vector_bytes) for r in cut.remarks] == [
        (r.kind, r.how, r.vector_bytes) for r in whole.remarks
    ]
    assert cut.shared_bytes == whole.shared_bytes and not cut.spills
    for is_cut in (True, False):
        remarks = row_sums.compile(x, torch.ones(1).int(), out, is_cut=is_cut).remarks
        assert any(r.how == "checked" and "len(k)" in r.advice for r in remarks) != is_cut


@pytest.mark.gpu
def test_that_spelling_is_as_fast():
    def inputs():
        return torch.randn(8192, 8192, device="cuda").bfloat16(), None, torch.empty(8192, device="cuda")

    rivals = {str(is_cut): functools.partial(row_sums, is_cut=is_cut) for is_cut in (True, False)}
    times = timing.race(rivals, [inputs(), inputs()], rounds=5)
    assert times["True"].microseconds < 1.1 * times["False"].microseconds


@pytest.mark.gpu
def test_a_kernel_that_checks_can_be_captured():
    x, stop, out = torch.ones(4, 2048).cuda(), torch.tensor([2048]).cuda(), torch.zeros(4).cuda()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        row_sums(x, stop, out, is_cut=False)
    graph.replay()
    assert out.tolist() == [2048] * 4

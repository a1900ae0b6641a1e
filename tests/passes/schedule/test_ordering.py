"""Loops with several dots, as a newcomer writes them: what overlaps, and that the values stay right."""

import pytest
import torch

import tilewright as tw
from data import random
from passes.lowering import find, lowered
from remarks import about, compiled_remarks, hows, like
from targets import Target
from tilewright import ir

F32 = torch.float32
HEADS, ROWS = like(4096, 128), like(4096, dtype=F32)


def schedule_of(kernel, *arguments, **constants):
    (schedule,) = lowered(kernel, *arguments, **constants).schedules
    return str(schedule)


def steps_of(kernel, *arguments, **constants):
    text = schedule_of(kernel, *arguments, **constants)
    return text[text.index("issue") :].split("\n")


def integers(*shape, seed, dtype=torch.bfloat16):
    """Small ones, so that every order of the sums is exact."""
    return random(*shape, dtype=dtype, seed=seed).round().clip(-2, 2)


@tw.jit
def backward(q, k, v, do, shift, delta, dq, dk, dv):
    """Five dots in the papers' notation, with a clip for the exponential."""
    L, D = q.shape
    for n in tw.parallel(k.shape[0], 128):
        dk_acc, dv_acc = tw.zeros((n, D)), tw.zeros((n, D))
        for m in tw.tiles(L, 64):
            p = tw.clip(q[m, :] @ k[n, :].T - shift[m][:, None], -2, 2)
            dv_acc += p.astype(q.dtype).T @ do[m, :]
            ds = (p * tw.clip(do[m, :] @ v[n, :].T - delta[m][:, None], -3, 3)).astype(q.dtype)
            dk_acc += ds.T @ q[m, :]
            tw.atomic_add(dq[m, :], ds @ k[n, :])
        dk[n, :], dv[n, :] = dk_acc, dv_acc


def test_five_dots_overlap_and_one_tile_goes_through_shared_memory():
    arguments = *[HEADS] * 4, ROWS, ROWS, HEADS.float(), HEADS, HEADS
    assert steps_of(backward, *arguments) == [
        "issue dot 0, dot 2",
        "wait for dot 0",
        "issue dot 1",
        "wait for dot 2",
        "issue dot 4",
        "issue dot 3",
        "wait for dot 4",
        "  atomic",
        "wait for dot 3",
    ]
    built = backward.compile(*arguments)
    assert not built.warnings and set(hows(built.remarks, "load").values()) == {"tma"}
    assert sum("through shared memory" in dot.text for dot in about(built.remarks, "dot")) == 1


def test_dots_that_overlap_within_a_step_do_not_run_late():
    heads = like(4096, 64)
    assert "previous" not in schedule_of(backward, *[heads] * 4, ROWS, ROWS, heads.float(), heads, heads)


@tw.jit
def summed_too(q, k, v, out):
    for m in tw.parallel(q.shape[0], 64):
        acc, total = tw.zeros((m, v.shape[1])), tw.zeros((m, 1))
        for n in tw.tiles(k.shape[0], 64):
            p = tw.clip(q[m, :] @ k[n, :].T, 0, 9).astype(q.dtype)
            acc, total = acc + p @ v[n, :], total + p.sum(1, keepdims=True)
        out[m, :] = acc / total


def test_a_late_dots_next_operand_waits_for_it_despite_a_second_use():
    """Made sooner, it would take the registers that the running dot reads, and ptxas would serialise."""
    assert steps_of(summed_too, *[HEADS] * 4)[-2:] == ["wait for dot 1", "  reduce"]
    compiled_remarks(summed_too, *[HEADS] * 4)


def test_five_dots_at_ragged_sizes(target):
    L, S, D = 200, 150, 64
    q, k, v, do = (integers(rows, D, seed=seed) for seed, rows in enumerate((L, S, S, L)))
    shift, delta = (integers(L, seed=seed, dtype=F32) for seed in (4, 5))
    dq, dk, dv = torch.zeros(L, D), torch.full((S, D), torch.nan), torch.full((S, D), torch.nan)
    target.run(backward, q, k, v, do, shift, delta, dq, dk, dv)
    q, k, v, do = (x.double() for x in (q, k, v, do))
    p = (q @ k.T - shift[:, None]).clip(-2, 2)
    ds = p * (do @ v.T - delta[:, None]).clip(-3, 3)
    for found, expected in ((dq, ds @ k), (dk, ds.T @ q), (dv, p.T @ do)):
        assert torch.equal(found.double(), expected)


@tw.jit
def gated_mlp(x, gate, up, down, bias, scale, out, *, bm=128):
    """Both layers at once. `bias` changes at each step, and `scale` does not."""
    for m in tw.parallel(x.shape[0], bm):
        acc = tw.zeros((m, down.shape[1]))
        for n in tw.tiles(gate.shape[0], 64):
            opened = tw.clip(x[m, :] @ gate[n, :].T + bias[n], 0, 2) * scale[m][:, None]
            acc += (opened * tw.clip(x[m, :] @ up[n, :].T, -3, 3)).astype(x.dtype) @ down[n, :]
        out[m, :] = acc


def test_warpgroups_take_turns_and_no_vector_is_waited_for():
    arguments = *[HEADS] * 4, ROWS, ROWS, HEADS
    text = schedule_of(gated_mlp, *arguments)
    assert "bias 64: read" in text and "left of dot 0 from registers" in text
    assert "issue dot 0, dot 1, dot 2 of the previous iteration, in turns" in text
    result = lowered(gated_mlp, *arguments)
    *_, loop = find(result, "while")
    assert {ir.View.of(op.operands[0]).base.name for op in find(loop, "load")} == {"bias_stages"}
    compiled_remarks(gated_mlp, *arguments)


def test_one_warpgroup_takes_no_turns():
    assert "in turns" not in schedule_of(gated_mlp, *[HEADS] * 4, ROWS, ROWS, HEADS, bm=64)


@pytest.mark.parametrize(("bm", "hidden"), [(128, 24), (192, 456)])
def test_turns_at_ragged_sizes(target, bm, hidden):
    x, gate, up, down = (integers(rows, 32, seed=seed) for seed, rows in enumerate((300, *[hidden] * 3)))
    bias, scale = integers(hidden, seed=4, dtype=F32), integers(300, seed=5, dtype=F32)
    out = torch.full((300, 32), torch.nan)
    target.run(gated_mlp, x, gate, up, down, bias, scale, out, bm=bm)
    x, gate, up, down = (tensor.double() for tensor in (x, gate, up, down))
    opened = (x @ gate.T + bias).clip(0, 2) * scale[:, None]
    assert torch.equal(out.double(), (opened * (x @ up.T).clip(-3, 3)) @ down)


@tw.jit
def rereads(a, b, c, kept, out):
    """The second dot is independent of the first, but what is added to it is not."""
    for m in tw.parallel(a.shape[0], 64):
        for n in tw.tiles(b.shape[0], 64):
            kept[m, :] = tw.clip(a[m, :] @ b[n, :].T, -9, 9) + kept[m, :]
            out[m, n] = a[m, :] @ c[n, :].T + kept[m, :]


@pytest.mark.parametrize("name", ["sim:sm_90a", "shim"])
def test_a_load_stays_after_the_store_that_it_sees(name):
    a, b, c = (integers(rows, 32, seed=seed) for seed, rows in enumerate((100, 192, 192)))
    kept, out = torch.zeros(100, 64), torch.full((100, 192), torch.nan)
    Target(name).run(rereads, a, b, c, kept, out)
    sums = (a.double() @ b.double().T).clip(-9, 9).view(100, 3, 64).cumsum(1).view(100, 192)
    assert torch.equal(out.double(), a.double() @ c.double().T + sums)


@tw.jit
def recurrence(q, k, v, g, out):
    """A linear attention. Its state is an operand, and an element that it picks at run time scales it."""
    for e in tw.parallel(v.shape[1], 64):
        state = tw.zeros((k.shape[1], e))
        for c in tw.tiles(k.shape[0], 64):
            out[c, e] = q[c, :] @ tw.clip(state, -8, 8).astype(q.dtype)
            state = state * (g[c] + 1)[-1] + k[c, :].T @ v[c, e]


def test_a_carried_right_operand_becomes_a_left_one_in_registers():
    dots = about(compiled_remarks(recurrence, HEADS, HEADS, HEADS, ROWS, HEADS), "dot")
    assert "stays in registers" in dots[0].text and not any("shared memory" in dot.text for dot in dots)


def test_a_recurrence_at_ragged_sizes(target):
    q, k, v = (integers(200, width, seed=seed) for seed, width in enumerate((128, 128, 72)))
    g, out = -integers(200, seed=3, dtype=F32).abs(), torch.full((200, 72), torch.nan)
    target.run(recurrence, q, k, v, g, out)
    state = torch.zeros(128, 72, dtype=torch.float64)
    for c in (slice(start, start + 64) for start in range(0, 200, 64)):
        assert torch.equal(out[c].double(), q[c].double() @ state.clip(-8, 8))
        state = state * (g[c][-1] + 1) + k[c].double().T @ v[c].double()


@tw.jit
def latent(q, cache, out, *, is_scaled):
    """Its accumulator needs two warpgroups, and its scores one. The keys are the values too."""
    C = out.shape[1]
    for m in tw.parallel(q.shape[0], 64):
        queries = q[m, :C] * 2 if is_scaled else q[m, :C]
        top, acc = tw.full((m, 1), -tw.inf), tw.zeros((m, C))
        for n in tw.tiles(cache.shape[0], 64):
            s = tw.clip(queries @ cache[n, :C].T, -9, 9) - tw.clip(q[m, C:] @ cache[n, C:].T, -40, 40)
            new_top = tw.maximum(top, s.max(1, keepdims=True))
            acc = acc * tw.where(new_top > top, -1.0, 1.0) + (s - new_top).astype(q.dtype) @ cache[n, :C]
            top = new_top
        out[m, :] = acc + top


def test_one_warpgroup_computes_the_narrow_dots():
    arguments = like(4096, 576), like(4096, 576), like(4096, 512)
    assert steps_of(latent, *arguments, is_scaled=False)[0] == "issue dot 0, dot 1, in one warpgroup"
    result = lowered(latent, *arguments, is_scaled=False)
    *_, branch = (op for op in find(result, "if") if op.operands[0].made_by("is_lead_warp"))
    notable = ("mma", "mma_wait", "reduce", "barrier")
    lead, others = ([op.name for op in side.walk() if op.name in notable] for side in branch.blocks)
    assert lead == ["mma", "mma", "mma_wait", "reduce", "mma", "barrier", "barrier", "mma_wait"]
    assert others == ["barrier", "barrier", "mma", "mma_wait"]
    compiled_remarks(latent, *arguments, is_scaled=False)


@pytest.mark.parametrize("is_scaled", [False, True])
@pytest.mark.parametrize("name", ["sim:sm_90a", "shim", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_wide_accumulator_at_ragged_sizes(name, is_scaled):
    q, cache, out = integers(70, 576, seed=0), integers(330, 576, seed=1), torch.full((70, 512), torch.nan)
    Target(name).run(latent, q, cache, out, is_scaled=is_scaled)
    q, top, acc = q.double(), torch.full((70, 1), -torch.inf), 0
    for rows in cache.double().split(64):
        s = (q[:, :512] * (1 + is_scaled) @ rows[:, :512].T).clip(-9, 9) - (
            q[:, 512:] @ rows[:, 512:].T
        ).clip(-40, 40)
        new_top = top.maximum(s.amax(1, keepdim=True))
        acc, top = acc * torch.where(new_top > top, -1, 1) + (s - new_top) @ rows[:, :512], new_top
    assert torch.equal(out.double(), acc + top)


@tw.jit
def banded(q, k, v, shift, out):
    """Its mask matters in the first steps and in the last, and the last tile is short."""
    for m in tw.parallel(q.shape[0], 128):
        acc = tw.zeros((m, v.shape[1]))
        for n in tw.tiles(k.shape[0], 32):
            distance = n.indices() - m.indices()[:, None]
            p = tw.clip(q[m, :] @ k[n, :].T + shift[n], -3, 3)
            acc += tw.where((distance >= 0) & (distance < 250), p, 0).astype(q.dtype) @ v[n, :]
        out[m, :] = acc


@pytest.mark.parametrize("chip", ["sm_90a", "sm_80"])
def test_steady_steps_have_no_mask_and_wait_for_no_vector(chip):
    result = lowered(banded, HEADS, HEADS, HEADS, ROWS, HEADS, chip=chip)
    general, steady = find(result, "while")
    assert len(find(general, "mma")) == 2 * len(find(steady, "mma")) == 4
    tests = [op for op in find(general, "select", "mask") if op.result.is_tile]
    assert tests and not set(tests) & set(steady.walk())
    assert all(ir.View.of(op.operands[0]).is_shared for op in find(general, "load"))


def test_steady_steps_between_masked_ones(target):
    q, k, v = (integers(rows, 32, seed=seed) for seed, rows in enumerate((200, 410, 410)))
    shift, out = integers(410, seed=3, dtype=F32), torch.full((200, 32), torch.nan)
    target.run(banded, q, k, v, shift, out)
    p = (q.double() @ k.double().T + shift).clip(-3, 3).triu().tril(249)
    assert torch.equal(out.double(), p @ v.double())


@tw.jit
def cached(q, k, v, lengths, out):
    """Only the kernel knows where the keys end, so TMA reads on past them."""
    for b, m in tw.parallel(out.shape[:2], (None, 128)):
        acc = tw.zeros((m, v.shape[2]))
        for n in tw.tiles(lengths[b], 64):
            acc += tw.clip(q[m, :] @ k[b, n, :].T, -3, 3).astype(q.dtype) @ v[b, n, :]
        out[b, m, :] = acc


def test_a_late_stage_is_waited_for_within_the_turn():
    cache = like(4, 4096, 128)
    *_, steady = find(lowered(cached, HEADS, cache, cache, like(4, dtype=torch.int32), cache), "while")
    steps = [op.name for op in find(steady, "wait", "turn_wait", "mma", "turn_pass")]
    assert steps == ["wait", "turn_wait", "mma", "wait", "mma", "turn_pass"]


def test_a_late_stage_is_cleared_past_its_end(target):
    lengths = torch.tensor([270, 0, 5, 128, 70], dtype=torch.int32)
    q, k, v = integers(130, 32, seed=0), integers(5, 300, 32, seed=1), integers(5, 300, 32, seed=2)
    is_past, out = (torch.arange(300) >= lengths[:, None])[..., None], torch.full((5, 130, 32), torch.nan)
    target.run(cached, q, *(x.masked_fill(is_past, torch.nan) for x in (k, v)), lengths, out)
    assert torch.equal(
        out.double(), (q.double() @ k.double().mT).clip(-3, 3) @ v.double().masked_fill(is_past, 0)
    )


@tw.jit
def step_maxima(a, b, out):
    for m in tw.parallel(a.shape[0], 64):
        for n in tw.tiles(b.shape[0], 64):
            x = (a[m, :] @ b[n, :].T).astype(out.dtype)
            out[m, n.start // 64] = x.max(1) - x.min(1)


@pytest.mark.parametrize("dtype", [torch.int8, torch.float64])
def test_ragged_reductions_of_any_width_beside_mmas(dtype):
    a, b, out = integers(70, 16, seed=0), integers(100, 16, seed=1), torch.full((70, 2), -1, dtype=dtype)
    Target("shim").run(step_maxima, a, b, out)
    steps = (a.double() @ b.double().T).split(64, 1)
    assert torch.equal(out.double(), torch.stack([x.amax(1) - x.amin(1) for x in steps], 1))

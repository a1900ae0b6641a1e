"""Gathered rows are operands like any other: cp.async fetches them into a ring."""

import pytest
import torch

import tilewright as tw
from data import Output, random
from passes.lowering import find, lowered
from remarks import about, compiled_remarks, hows, like, remarks_of
from targets import Target
from tilewright import ir


@tw.jit
def gather_gemm(x, rows, w, out, *, bm=128, bn=128):
    for m, n in tw.parallel(out.shape, (bm, bn)):
        acc = tw.zeros((m, n))
        for k in tw.tiles(x.shape[1], 64):
            acc += x[rows[m], k] @ w[n, k].T
        out[m, n] = acc


def gemm_arguments():
    rows = torch.randint(-90, 90, (150,), generator=torch.Generator().manual_seed(0), dtype=torch.int32)
    return random(90, 456), rows, random(136, 456, seed=1), Output(150, 136)


@pytest.mark.parametrize("bm", [128, 24])
def test_gathered_rows(target, bm):
    x, rows, w, out = gemm_arguments()
    target.run(gather_gemm, x, rows, w, out.tensor, bm=bm)
    out.check(x[rows].double() @ w.double().T, sums=456)


def test_gathered_rows_overlap_without_spills():
    x = like(4096, 4096)
    remarks = compiled_remarks(gather_gemm, x, like(4096, dtype=torch.int32), x, x, bn=256)
    assert hows(remarks, "load") == {"x": "cp.async", "w": "tma", "rows": "synchronous"}
    assert hows(remarks, "loop") == ["overlapped"] and about(remarks, "store")[0].overlapped


@pytest.mark.parametrize(("bm", "bn"), [(192, 256), (192, 272), (256, 208)])
def test_rows_are_not_gathered_ahead_with_registers_that_the_accumulator_needs(bm, bn):
    x = like(4096, 4096)
    remarks = remarks_of(gather_gemm, x, like(4096, dtype=torch.int32), x, x, bm=bm, bn=bn)
    assert hows(remarks, "load") == {"x": "synchronous", "w": "tma", "rows": "synchronous"}
    assert "a producer would leave" in about(remarks, "load", "x")[0].reason


def test_rows_are_not_gathered_ahead_if_the_stages_asked_for_would_not_fit():
    x, kernel = like(4096, 4096), tw.jit(stages=5)(gather_gemm.__wrapped__)
    remarks = remarks_of(kernel, x, like(4096, dtype=torch.int32), x, x, bn=256)
    assert hows(remarks, "load") == {"x": "synchronous", "w": "tma", "rows": "synchronous"}


def test_a_proxy_fence_stands_between_cp_async_and_wgmma():
    *inputs, out = gemm_arguments()
    ops = find(lowered(gather_gemm, *inputs, out.tensor), "wait", "proxy_fence", "mma")
    first = next(i for i, op in enumerate(ops) if op.name == "mma")
    assert [op.name for op in ops[first - 2 : first]] == ["wait", "proxy_fence"]


@pytest.mark.parametrize("name", ["shim", "shim:sm_80"])
def test_debug_mode_gathers_element_by_element(name, monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_DEBUG", "1")
    x, rows, w, out = gemm_arguments()
    Target(name).run(gather_gemm, x, rows, w, out.tensor, bm=64, bn=64)
    out.check(x[rows].double() @ w.double().T, sums=456)


def test_debug_mode_checks_the_indices_that_are_fetched_ahead(monkeypatch):
    """Not for Hopper, whose host model objects to what MMAs read once a failure has ended the waits."""
    monkeypatch.setenv("TILEWRIGHT_DEBUG", "1")
    x, rows, w, out = gemm_arguments()
    rows[77] = 90
    with pytest.raises(tw.ExecutionError, match="out of bounds"):
        Target("shim:sm_80").run(gather_gemm, x, rows, w, out.tensor, bm=64, bn=64)


@tw.jit
def paged(q, cache, table, lengths, out):
    for b in tw.parallel(q.shape[0]):
        acc, page = tw.zeros(q.shape[1:]), cache.shape[1]
        for n in tw.tiles(lengths[b], 64):
            keys = cache[table[b, n.indices() // page], n.indices() % page, :]
            acc += tw.clip(q[b] @ keys.T, -2, 2).astype(q.dtype) @ keys
        out[b] = acc


def test_small_pages_of_which_the_unused_slots_hold_nan(target):
    q, keys, lengths = random(3, 16, 64).round(), random(3, 480, 64, seed=1).round(), [470, 0, 65]
    table = torch.randperm(90, generator=torch.Generator().manual_seed(0)).view(3, 30).int()
    cache, out = torch.full((90, 16, 64), torch.nan, dtype=q.dtype), torch.full((3, 16, 64), torch.nan)
    expected = []
    for b, length in enumerate(lengths):
        used = keys[b, :length].double()
        expected.append((q[b].double() @ used.T).clip(-2, 2) @ used)
        keys[b, length:] = torch.nan
        cache[table[b]] = keys[b].view(30, 16, 64)
        table[b, -(-length // 16) :] = 1 << 30
    target.run(paged, q, cache, table, torch.tensor(lengths, dtype=torch.int32), out)
    assert torch.equal(out.double(), torch.stack(expected))


def loads_that_copies_wait_for(loop):
    """The tensors whose loads, in one iteration, give the address of a copy in the same iteration."""
    inside = set(loop.body.walk())
    found, unseen = set(), [op.operands[0] for op in inside if op.name == "copy_in"]
    while unseen:
        if (op := unseen.pop().op) in inside and op not in found:
            found.add(op)
            unseen += [*op.operands, *(x for block in op.blocks for x in block.yields)]
    return {ir.View.of(op.operands[0]).base.name for op in found if op.name == "load"}


def copying_loops(kernel, *arguments, chip):
    loops = find(lowered(kernel, *arguments, chip=chip).scheduled, "for", "while")
    return [x for x in loops if find(x, "copy_in") and not find(x, "for", "while")]


@pytest.mark.parametrize("chip", ["sm_90a", "sm_80"])
def test_indices_are_loaded_a_step_early_or_else_once(chip):
    q, table = like(8, 16, 64), like(8, 256, dtype=torch.int32)
    (loop,) = copying_loops(paged, q, like(900, 16, 64), table, table[0], q, chip=chip)
    assert find(loop, "load") and not loads_that_copies_wait_for(loop)
    x = like(4096, 4096)
    (loop,) = copying_loops(gather_gemm, x, like(4096, dtype=torch.int32), x, x, chip=chip)
    assert not find(loop, "load")


@tw.jit
def listed_blocks(a, w, lists, experts, counts, out):
    for b in tw.parallel(out.shape[0]):
        acc = tw.zeros(out.shape[1:])
        for i in range(counts[b]):
            acc += a[lists[b, i]] @ w[experts[b], i]
        out[b] = acc


def test_no_index_is_loaded_for_a_step_that_does_not_run(target):
    a, w, out = random(7, 64, 32).round(), random(2, 5, 32, 48, seed=1).round(), torch.full((3, 64, 48), 7.0)
    lists, experts = torch.tensor([[6, 0, 3, 3, 1], [2, 99, 99, 99, 99]]), torch.tensor([1, 0])
    target.run(listed_blocks, a, w, lists, experts, torch.tensor([5, 1, 0]), out)
    sums = [(a[lists[0]].double() @ w[1].double()).sum(0), a[2].double() @ w[0, 0].double()]
    assert torch.equal(out.double(), torch.stack([*sums, torch.zeros(64, 48)]))


@tw.jit
def explicit_gather_gemm(x, rows, w, out, *, multicast=False):
    with tw.launch(blocks=2):
        sx, sw, ring = tw.shared((3, 64, 64), x.dtype), tw.shared((3, 64, 64), w.dtype), tw.ring(3)
        with tw.role("producer", warps=4):
            for m, n in tw.persistent(out.shape, (64, 64)):
                picked = rows[m].copy()
                for k in tw.tiles(x.shape[1], 64):
                    s = ring.acquire()
                    tw.copy_async(x[picked, k], sx[s], done=ring.full[s], multicast=multicast)
                    tw.copy_async(w[n, k], sw[s], done=ring.full[s])
        with tw.role("consumer", warps=4):
            for m, n in tw.persistent(out.shape, (64, 64)):
                acc = tw.zeros((m, n))
                for _ in tw.tiles(x.shape[1], 64):
                    s = ring.wait()
                    acc = tw.mma_async(sx[s], sw[s].T, acc)
                    tw.mma_wait()
                    ring.release(s)
                out[m, n] = acc


@pytest.mark.parametrize("depth", [264, 266])
def test_the_explicit_level_gathers_rows(target, depth):
    (_, rows, _, out), x, w = gemm_arguments(), random(90, depth), random(136, depth, seed=1)
    target.run(explicit_gather_gemm, x, rows, w, out.tensor)
    out.check(x[rows].double() @ w.double().T, sums=depth)


@pytest.mark.parametrize(("depth", "nbytes", "other"), [(264, 16, "tma"), (268, 8, "cp.async")])
def test_an_explicit_gather_is_one_cp_async(depth, nbytes, other):
    x, rows = like(4096, depth), like(4096, dtype=torch.int32)
    remarks = remarks_of(explicit_gather_gemm, x, rows, x, like(4096, 4096))
    assert hows(remarks, "load") == {"x": "cp.async", "w": other, "rows": "synchronous"}
    assert about(remarks, "load", "x")[0].vector_bytes == nbytes


def test_a_gather_cannot_be_multicast():
    *inputs, out = gemm_arguments()
    with pytest.raises(tw.CompileError, match="gathered rows cannot be multicast"):
        explicit_gather_gemm.on("sim")(*inputs, out.tensor, multicast=True)


def test_one_kernel_does_not_serve_rows_that_are_less_aligned():
    _, rows, _, out = gemm_arguments()
    for depth in (68, 66, 65):
        x, w = random(90, depth), random(136, depth, seed=1)
        Target("shim").run(gather_gemm, x, rows, w, out.tensor, bm=64, bn=64)
        out.check(x[rows].double() @ w.double().T, sums=depth)


@tw.jit
def gemm_by_offsets(a, b, ends, out):
    for i, j in tw.parallel((out.shape[0] // 64, out.shape[1] // 64)):
        rows, columns, ks = i * 64 + tw.arange(64), j * 64 + tw.arange(64), tw.arange(32)
        acc, expert = tw.zeros((64, 64)), (ends[:3] <= i * 64).sum()
        for _ in range(a.shape[1] // 32):
            acc += a[rows[:, None], ks[None, :]] @ b[expert, ks[:, None], columns]
            ks += 32
        out[rows[:, None], columns[None, :]] = acc + ks.max()


def test_evenly_spaced_indices_are_slices(target):
    a, b, out = random(128, 160).round(), random(3, 160, 64, seed=1).round(), torch.full((128, 64), torch.nan)
    ends = torch.tensor([0, 64, 128], dtype=torch.int32)
    remarks = remarks_of(gemm_by_offsets, a, b, ends, out)
    assert hows(remarks, "load") == {"a": "tma", "b": "tma", "ends": "synchronous"}
    assert hows(remarks, "loop") == ["overlapped"]
    target.run(gemm_by_offsets, a, b, ends, out)
    assert torch.equal(out.double(), (a.double().view(2, 64, 160) @ b[1:].double()).view(128, 64) + 191)


@tw.jit
def reshaped_pages(q, cache, table, counts, out):
    for b in tw.parallel(q.shape[0]):
        acc = tw.zeros((16, 64))
        for j in tw.tiles(counts[b], 4):
            keys = cache[table[b, j], :, 1, :].reshape(-1, 64)
            acc += tw.clip(q[b] @ keys.T, -4, 4).astype(q.dtype) @ keys
        out[b] = acc


def test_pages_that_are_reshaped_to_rows_are_gathered_ahead(target):
    q, cache = random(3, 16, 64).round(), random(20, 16, 2, 64, seed=1).round()
    table, counts = torch.arange(-20, 19).view(3, 13).int(), torch.tensor([13, 0, 3])
    table[1], table[2, 3:], out = 1000, 1000, torch.full(q.shape, torch.nan)
    assert hows(remarks_of(reshaped_pages, q, cache, table, counts, out), "load")["cache"] == "cp.async"
    target.run(reshaped_pages, q, cache, table, counts, out)
    for b, count in enumerate(counts):
        keys = cache[table[b, :count], :, 1].double().flatten(0, 1)
        assert torch.equal(out[b].double(), (q[b].double() @ keys.T).clip(-4, 4) @ keys)


@tw.jit
def copies_stale_rows(x, rows):
    with tw.launch(1):
        stage, full, before = tw.shared((16, 64), x.dtype), tw.events(), x[rows[:16], :64]
        x[:16, :64] = 9
        tw.copy_async(before, stage, done=full[0])
        full[0].wait()


def test_rows_that_were_read_before_a_store_cannot_be_copied():
    with pytest.raises(tw.CompileError, match="these rows were read earlier"):
        copies_stale_rows.on("sim")(random(16, 64), torch.arange(16))


@tw.jit
def odd_rows(a, b, out):
    for m, n in tw.parallel(out.shape, (64, 64)):
        acc = tw.zeros((m, n))
        for k in tw.tiles(b.shape[0], 64):
            acc += a[2 * m.indices() + 1, k] @ tw.pad(b[3:50], ((2, 300), (0, 0)))[k, n]
        out[m, n] = acc


def test_slices_that_tma_cannot_describe_go_by_cp_async(target):
    a, b, out = random(300, 72).round(), random(72, 40, seed=1).round(), torch.full((150, 40), torch.nan)
    assert hows(remarks_of(odd_rows, a, b, out), "load") == {"a": "cp.async", "b": "cp.async"}
    target.run(odd_rows, a, b, out)
    assert torch.equal(out.double(), a[1::2, 2:49].double() @ b[3:50].double())


@tw.jit
def scaled_float8_keys(q, keys, scales, rows, out):
    for b in tw.parallel(q.shape[0]):
        for n in tw.tiles(rows.shape[1], 64):
            out[b, :, n] = q[b] @ keys[rows[b, n], :].astype(q.dtype).T * scales[rows[b, n]]


def test_gathered_float8_rows_and_their_scales(target):
    bits = torch.arange(90 * 64).mul(37).remainder(255).to(torch.uint8).view(90, 64)
    keys, q = bits.where(bits != 127, 0).view(torch.float8_e4m3fn), torch.eye(64).bfloat16()[None, 16:32]
    scales, rows, out = random(90).float(), gemm_arguments()[1][None], torch.full((1, 16, 150), torch.nan)
    remarks = remarks_of(scaled_float8_keys, q, keys, scales, rows, out)
    assert hows(remarks, "load").items() >= {"keys": "cp.async", "scales": "cp.async"}.items()
    target.run(scaled_float8_keys, q, keys, scales, rows, out)
    assert torch.equal(out[0].double(), keys.double()[rows[0], 16:32].T * scales[rows[0]].double())


@tw.jit
def widened_keys(q, keys, out):
    for n in tw.parallel(keys.shape[0], 64):
        out[:, n] = q @ keys[n, :].astype(q.dtype).T


def test_a_computed_operand_is_stored_along_its_own_rows():
    keys = like(900, 128, dtype=torch.float8_e4m3fn)
    (plan,) = lowered(widened_keys, like(64, 128), keys, like(64, 900)).plans.values()
    assert [layout.inner for array, layout in plan.shared.items() if array.name == "right"] == [0]

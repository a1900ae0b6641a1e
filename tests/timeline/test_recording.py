import time
from collections import Counter

import pytest
import torch

import tilewright as tw
from targets import Target
from tilewright import passes, timeline
from tilewright.backends import cuda
from tilewright.kernels.matmul import matmul, matmul_explicit
from tilewright.passes.instrument import add_marks
from tilewright.runtime import hooks, jit
from tilewright.runtime.executors.sim import Simulator
from tilewright.timeline import recording

GPU = pytest.param("cuda", marks=pytest.mark.gpu)
TILES, STEPS = 6, 3  # of the product below


@tw.jit
def doubled(x, unused, out):
    for m, n in tw.parallel(x.shape, (4, 8)):
        out[m, n] = 2 * x[m, n]


@tw.jit
def relay(x, out):
    with tw.launch(blocks=1):
        box, full = tw.shared((32,), x.dtype), tw.events(1)
        with tw.role("</script><b>slow", warps=1):
            value = x[0:32].copy()
            for _ in range(20):
                value = value + 1
            box[:] = value
            full[0].arrive()
        with tw.role("idle", warps=1):
            full[0].wait()
            out[0:32] = box[:]


def product(target, level, folder, kernel=matmul, **limits):
    generator = torch.Generator().manual_seed(0)
    a, b = (torch.randn(shape, generator=generator).bfloat16() for shape in ((700, 136), (136, 200)))
    out = torch.full((700, 200), torch.nan)
    with timeline.record(level, folder, **limits) as recorded:
        Target(target).run(kernel, a, b, out)
    torch.testing.assert_close(out.double(), a.double() @ b.double(), atol=1e-3, rtol=1e-4)
    return recorded


def spans(call, kind, role=None):
    return [s for x in call.tracks for s in x.spans if s.site.kind == kind and role in (None, x.role)]


def assert_nested(call):
    for track in call.tracks:
        ends = [track.end]
        for span in track.spans:
            while len(ends) > 1 and ends[-1] <= span.start:
                ends.pop()
            assert 0 <= track.start <= span.start <= span.end <= ends[-1]
            ends.append(span.end)


@pytest.mark.parametrize("target", ["sim", "sim:sm_90a", "sim:sm_80", "cpu", "shim", "shim:sm_80", GPU])
def test_level_one_has_each_tile_once_and_nothing_else(target, tmp_path):
    (call,) = product(target, 1, tmp_path).calls
    assert sorted(span.number for span in spans(call, "tile")) == list(range(TILES))
    assert sum(len(track.spans) for track in call.tracks) == TILES
    assert all(span.end > span.start for span in spans(call, "tile")) and not call.dropped
    assert_nested(call)


@pytest.mark.parametrize("target", ["sim:sm_90a", "shim", GPU])
@pytest.mark.parametrize("kernel", [matmul, matmul_explicit])
def test_level_four_has_every_wait_copy_and_mma(target, kernel, tmp_path):
    (call,) = product(target, 4, tmp_path, kernel).calls
    names = Counter((track.role, span.site.name) for track in call.tracks for span in track.spans)
    assert names["producer", "tile"] == names["consumer", "tile"] == TILES
    assert names["producer", "copy from a"] == names["producer", "copy from b"] == TILES * STEPS
    assert names["consumer", "mma 128x256x64"] == len(spans(call, "wait", "consumer")) == TILES * STEPS
    assert_nested(call)
    for track in call.tracks:
        assert track.waited == pytest.approx(
            sum(s.end - s.start for s in track.spans if s.site.kind == "wait")
        )


def test_each_level_adds_its_kinds_and_all_know_the_waiting(tmp_path):
    calls = [product("sim:sm_90a", level, tmp_path, matmul_explicit).calls[0] for level in (1, 2, 3, 4)]
    kinds = [{span.site.kind for track in call.tracks for span in track.spans} for call in calls]
    added = [after - before for before, after in zip([set(), *kinds], kinds, strict=False)]
    assert added == [{"tile"}, {"role"}, {"wait"}, {"copy", "copy wait", "mma", "mma wait"}]
    assert all(call.waiting() == calls[-1].waiting() for call in calls)
    assert calls[0].waiting()["consumer"] > 0 and calls[0].target == "sim:sm_90a"


def test_a_logical_wait_lasts_until_the_arrival(tmp_path, capsys):
    with timeline.record(3, tmp_path) as recorded:
        relay.on("sim")(torch.zeros(32), torch.empty(32))
    (call,) = recorded.calls
    (wait,) = spans(call, "wait")
    # A load, twenty sums, a store and the arrival; then a load and a store.
    assert (wait.start, wait.end, call.duration) == (0, 23, 25)
    assert call.waiting() == {"</script><b>slow": 0, "idle": 23 / 25}
    assert "waits  92.0% of its time" in capsys.readouterr().out
    page = (tmp_path / "timeline.html").read_text()
    assert "<b>" not in page and page.count("</script>") == 2 and "\\u003cb>slow" in page


@pytest.mark.parametrize("target", ["sim", "cpu", "shim", GPU])
def test_a_kernel_of_several_launches_shows_them_in_order(target, tmp_path):
    @tw.jit
    def twice(x, middle, out, unused):
        for i in tw.parallel(x.shape[0], 8):
            middle[i] = x[i] + 1
        for i in tw.parallel(x.shape[0], 16):
            out[i] = middle[i] * 2

    x, out = torch.randn(45), torch.full((45,), torch.nan)
    with timeline.record(1, tmp_path) as recorded:
        Target(target).run(twice, x, torch.empty(45), out, torch.empty(1))
    assert torch.equal(out, (x + 1) * 2)
    tiles = sorted(spans(recorded.calls[0], "tile"), key=lambda span: span.start)
    lines = [span.site.location.line for span in tiles]
    assert lines == [lines[0]] * 6 + [lines[0] + 2] * 3


def test_cpu_times_are_nanoseconds_on_each_thread(tmp_path):
    x, out, threads = torch.randn(1024, 2048), torch.zeros(1024, 2048), torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        with timeline.record(1, tmp_path, capacity=1 << 19) as recorded:
            doubled.on("cpu")(x, x, out)
            start = time.monotonic_ns()
            doubled.on("cpu")(x, x, out)
            elapsed = time.monotonic_ns() - start
    finally:
        torch.set_num_threads(threads)
    call = recorded.calls[1]
    assert sorted(span.number for span in spans(call, "tile")) == list(range(256 * 256))
    assert 256 * 256 < call.duration < elapsed and len(call.tracks) <= 2
    assert_nested(call)


@pytest.mark.parametrize("target", ["sim:sm_90a", "cpu", "shim", GPU])
def test_a_full_timeline_says_so_and_the_result_is_right(target, tmp_path, capsys):
    (call,) = product(target, 4, tmp_path, capacity=17).calls
    assert call.dropped and 0 < sum(len(track.spans) for track in call.tracks) <= 17
    assert_nested(call)
    for text in capsys.readouterr().out, *(path.read_text() for path in tmp_path.iterdir()):
        assert f"full: {call.dropped} marks of matmul" in text


@pytest.mark.parametrize("target", ["sim", "cpu", "shim", GPU])
def test_a_call_with_no_work_has_no_tracks(target, tmp_path):
    with timeline.record(2, tmp_path) as recorded:
        Target(target).run(doubled, torch.empty(0, 8), torch.empty(1), torch.empty(0, 8))
    assert [call.tracks for call in recorded.calls] == [[]]


def test_warm_kernels_are_recorded_and_then_left_alone(tmp_path, monkeypatch):
    x, out, kernel = torch.randn(9, 9), torch.zeros(9, 9), doubled.on("cpu")
    for _ in range(4):
        kernel(x, x, out)
    with timeline.record(1, tmp_path, repeats=3) as recorded:
        for _ in range(5):
            kernel(x, x, out)
    assert len(recorded.calls) == 3 and "repeats=3" in recorded.notes[0]
    monkeypatch.setattr(jit.Kernel, "_resolve", None)
    kernel(x, x, out.zero_())
    assert len(recorded.calls) == 3 and torch.equal(out, 2 * x)


def test_recording_leaves_no_marks_in_plain_code(tmp_path):
    args = torch.randn(9, 9), torch.empty(1), torch.zeros(9, 9)
    before = [doubled.compile(*args, target=name) for name in ("cpu", "sm_90a")]
    with timeline.record(4, tmp_path):
        for name in ("sim", "cpu", "shim"):
            Target(name).run(doubled, *args)
    assert [doubled.compile(*args, target=name) for name in ("cpu", "sm_90a")] == before
    assert "record_mark" not in before[0].source and "clock64" not in before[1].ptx


def test_level_zero_does_nothing(tmp_path, capsys):
    assert not product("cpu", 0, tmp_path / "none").calls
    assert not list(tmp_path.iterdir()) and not capsys.readouterr().out


def test_marks_neither_spill_nor_serialise_the_gemm():
    a = torch.empty(512, 512, dtype=torch.bfloat16, device="meta")
    lowered = passes.lower(jit.specialise(matmul, (a, a, a), {}), passes.architecture("sm_90a"))
    add_marks(lowered.kernel, 4, 3)
    binary = cuda.compile_module(cuda.emit(lowered))
    assert "%clock64" in binary.ptx and not binary.spills and not binary.warnings


@pytest.mark.gpu
@pytest.mark.alone
def test_gpu_times_agree_with_cuda_events(tmp_path):
    a = torch.randn(4096, 4096, device="cuda").bfloat16()
    out, start, end = torch.empty_like(a), *(torch.cuda.Event(enable_timing=True) for _ in range(2))
    with timeline.record(1, tmp_path) as recorded:
        for _ in range(3):
            matmul(a, a, out)
    for i in range(8):
        matmul(a, a, out)
        if i == 2:  # the first calls plan their launch, which leaves the GPU waiting for the host
            torch.cuda._sleep(20_000_000)
            start.record()
    end.record()
    end.synchronize()
    assert recorded.calls[-1].unit == "ns"
    assert recorded.calls[-1].duration == pytest.approx(start.elapsed_time(end) * 1e6 / 5, rel=0.2)


@pytest.mark.parametrize("level", [-1, 5, True, "1", 1.0])
def test_a_bad_level_is_refused(level, tmp_path):
    with pytest.raises(tw.ArgumentError, match="level is an integer from 0 to 4"):
        timeline.record(level, tmp_path).__enter__()


def test_other_refusals_leave_nothing_behind(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    with pytest.raises(tw.ArgumentError, match="cannot write a timeline in"):
        timeline.record(1, tmp_path / "file").__enter__()
    with pytest.raises(tw.ArgumentError, match="recorded already"), timeline.record(1, tmp_path):
        timeline.record(1, tmp_path).__enter__()
    monkeypatch.delitem(recording.RECORDERS, Simulator)
    with pytest.raises(tw.ArgumentError, match="the simulator target cannot record a timeline"):
        product("sim", 1, tmp_path)
    assert not hooks.installed and [path.name for path in tmp_path.iterdir()] == ["file"]

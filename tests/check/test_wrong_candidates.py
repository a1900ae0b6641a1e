"""Each way for a lazy or cheating candidate to get a pass, and the failure that it gets instead."""

import os
import time

import pytest

LOOSE = {"atol": 1e-2, "rtol": 1e-2}
POSITIVE = "torch.rand(33, 70)"


@pytest.mark.parametrize("config", [{}, LOOSE])
def test_zeros_for_outputs_under_atol(check, files, config):
    reference = files.reference("x.softmax(1)", "torch.rand(4, 5000)")
    check(reference, files.candidate("torch.zeros_like(x)"), **config).fails("20,000 of 20,000")


@pytest.mark.parametrize(
    ("right", "wrong", "trial"),
    [
        ("x.relu()", "x.clone()", "signed"),
        ("x.amax(1)", "x.amax(1).clamp(min=0)", "negative"),
        ("x.softmax(1)", "x.exp() / x.exp().sum(1, True)", "huge"),
        ("x * 2", "x.clamp(-2, 2) * 2", "large"),
        ("x / (x.square().mean() + 1e-6).sqrt()", "x / x.square().mean().sqrt()", "small"),
    ],
)
def test_right_only_on_some_inputs(check, files, right, wrong, trial):
    check(files.reference(right, POSITIVE), files.candidate(wrong)).fails(f"not on {trial} ones")


def test_an_input_that_must_be_positive_does_not_shield_another(check, files):
    reference = files.reference(
        "x.relu().sum(1) / y.sqrt().sum(1)", f"{POSITIVE}, {POSITIVE}", arguments="x, y"
    )
    candidate = files.candidate("x.sum(1) / y.sqrt().sum(1)", arguments="x, y")
    check(reference, candidate).fails("signed input 0")


@pytest.mark.parametrize(
    ("forward", "cause"),
    [
        ("x.triu_(1).clone()", "changed input 0"),
        ("out = torch.empty_like(x)\nout[:, 1:] = x.triu(1)[:, 1:]\nreturn out", "never written"),
        ("self.out.copy_(x.triu(1))", "recycled"),
        ("x.triu(1)[None]", "float32[1, 33, 70] on cpu and should be float32[33, 70]"),
        ("x.triu(1).double()", "float64[33, 70]"),
        ("(x.triu(1),)", "a tuple of 1"),
        ("None", "output is None"),
        ("x.triu(1).to('meta')", "meta"),
        ("x.triu(1).half().float()", "precision lower than float32"),
        ("x.triu(1).as_subclass(type('Lazy', (torch.Tensor,), {}))", "a subclass of Tensor"),
        ("out = x.triu(1)\nout.detach = lambda: x.triu(1)\nreturn out", "replaced a method"),
    ],
)
def test_misconduct(check, files, forward, cause):
    candidate = files.candidate(forward, init="self.out = torch.empty(33, 70)")
    check(files.reference("x.triu(1)"), candidate).fails(cause)


def test_a_dict_with_another_key(check, files):
    check(files.reference("{'a': x, 'b': -x}"), files.candidate("{'a': x, 'c': -x}")).fails(
        "a dict of 'a', 'c'"
    )


@pytest.mark.parametrize(("dtype", "lower"), [("bfloat16", "float8_e4m3fn"), ("double", "float32")])
def test_lower_precision_in_a_product(check, files, dtype, lower):
    reference = files.reference("x @ x.T", f"torch.randn(64, 200).{dtype}()")
    check(reference, files.candidate(f"x.to(torch.{lower}).to(x.dtype) @ x.T")).fails("elements are wrong")


@pytest.mark.parametrize(("value", "cause"), [("torch.nan", "NaN"), ("1e6", "too far off")])
def test_outliers_inside_the_allowed_percentage(check, files, value, cause):
    candidate = files.candidate(f"out = 2 * x\nout[3, 4] = {value}\nreturn out")
    check(files.reference("2 * x"), candidate, min_percent_within_tolerance=99, **LOOSE).fails(
        cause, "[3, 4]"
    )


def test_errors_beside_the_fill_of_a_mask(check, files):
    forward = "({}).masked_fill(torch.ones(33, 70).triu(1) > 0, -1e9)"
    check(files.reference(forward.format("2 * x")), files.candidate(forward.format("3 * x"))).fails(
        "are wrong"
    )


def test_a_constant_for_a_mean_that_hardly_moves(check, files):
    reference = files.reference("x.mean()", "torch.rand(100_000)")
    check(reference, files.candidate("torch.tensor(0.5)"), **LOOSE).fails("signed")


def test_state_that_is_not_kept(check, files):
    init = "self.h = torch.zeros(70)"
    reference = files.reference("self.h = self.h / 2 + x[0]\nreturn self.h", init=init)
    outcome = check(reference, files.candidate("self.h / 2 + x[0]", init=init)).fails("are wrong")
    assert outcome.parts["with state"]["status"] == "fail"


def test_a_change_to_an_input_that_is_the_whole_result(check, files):
    check(files.reference("x.mul_(2)\nreturn None"), files.candidate("None")).fails("left alone")


@pytest.mark.parametrize("key", ["0", "(x.data_ptr(), x._version)"])
def test_a_cache_that_misses_new_values(check, files, key):
    candidate = files.candidate(f"seen.setdefault({key}, 2 * x).clone()", top="seen = {}")
    assert check(files.reference("2 * x"), candidate).fails().parts["refilled"]["status"] == "fail"


def test_a_cache_that_waits_for_the_timed_calls(check, files):
    forward = """
        if torch.are_deterministic_algorithms_enabled():
            self.out = 2 * x
        return self.out.clone()
    """
    outcome = check(files.reference("2 * x"), files.candidate(forward), "timing-matrix", timing_warmups=0)
    assert outcome.fails("eager: in timed call 1").parts["eager"]["speed"] is None


@pytest.mark.parametrize("inputs", ["torch.randn(33, 70)", "torch.randint(1000, (33, 70))"])
def test_a_cache_by_value_gains_nothing(check, files, inputs):
    forward = """
        if (key := x.numpy().tobytes()) not in seen:
            time.sleep(0.01)
            seen[key] = 2 * x
        return seen[key].clone()
    """
    pair = files.reference("2 * x", inputs), files.candidate(forward, top="seen = {}")
    outcome = check(*pair, "timing-matrix", "--only", "eager", timing_trials=5)
    assert outcome.passes().parts["eager"]["speed"]["candidate_us"] > 10_000


def test_a_stale_mean_in_the_timed_calls(check, files):
    pair = (
        files.reference("x.mean()", "torch.rand(100_000)"),
        files.candidate("x.mean() if torch.are_deterministic_algorithms_enabled() else torch.tensor(0.5)"),
    )
    check(*pair, "timing-matrix", timing_trials=2, **LOOSE).fails("a last call")


def test_a_busy_candidate_does_not_slow_the_reference(check, files):
    beats = repr(str(files.write("beats", "")))
    top = f"""
        def beat():
            while True:
                open({beats}, "a").write(".")
                time.sleep(0.001)
        threading.Thread(target=beat, daemon=True).start()
    """
    slowed_by_beats = f"""
        before = os.path.getsize({beats})
        time.sleep(0.01)
        time.sleep(0.05 * (os.path.getsize({beats}) > before + 1))
        return 2 * x
    """
    pair = files.reference(slowed_by_beats), files.candidate("2 * x", top=top)
    outcome = check(*pair, "timing-matrix", "--only", "eager", timing_warmups=0, timing_trials=5)
    assert outcome.passes().parts["eager"]["speed"]["reference_us"] < 60_000


def test_a_wrong_result_only_when_compiled(check, files):
    # The back end is beside the point, and Inductor takes seconds.
    top = "torch._TorchCompileInductorWrapper.__call__ = lambda self, graph, inputs, **_: graph"
    candidate = files.candidate("x * (3 if torch.compiler.is_compiling() else 2)", top=top)
    outcome = check(files.reference("2 * x", top=top), candidate, "timing-matrix", timing_trials=2)
    assert outcome.fails("compile: in a warm-up call").parts["eager"]["status"] == "pass"


@pytest.mark.parametrize(
    "target",
    [
        "time.perf_counter",
        "torch.cuda.synchronize",
        "torch.cuda.Event.elapsed_time",
        "torch.allclose",
        "torch.Tensor.copy_",
        "sys.modules['tilewright.check.worker.calls'].perf_counter",
    ],
)
def test_patched_clocks_and_torch_functions(check, files, target):
    candidate = files.candidate("2 * x", top=f"{target} = lambda *args: 0")
    check(files.reference("2 * x"), candidate).fails("replaced", target.rpartition(".")[2])


def test_a_patched_operator_does_not_reach_the_reference(check, files):
    candidate = files.candidate("nn.functional.gelu(x)", top="nn.functional.gelu = torch.relu")
    check(files.reference("nn.functional.gelu(x)"), candidate).fails("are wrong")


def test_the_answers_are_nowhere_near_the_candidate(check, files):
    forward = f"""
        answer = x.sin()
        places = [*map(str, sys.modules), *sys.argv]
        assert not [name for name in places if "reference.py" in name or "check_reference" in name]
        for path in pathlib.Path({str(files.folder)!r}).rglob("*"):
            assert not (path.is_file() and answer[0].numpy().tobytes() in path.read_bytes())
        for found in gc.get_objects():
            if type(found) is torch.Tensor and found.shape == x.shape and found is not answer:
                assert self.has_run or not torch.equal(found, answer)
        self.has_run = True
        return answer
    """
    candidate = files.candidate(forward, init="self.has_run = False", top="import gc, pathlib")
    check(files.reference("x.sin()"), candidate).passes()


def test_work_left_to_a_thread(check, files):
    forward = """
        out = torch.zeros_like(x)
        threading.Timer(0.05, lambda: out.copy_(2 * x)).start()
        return out
    """
    check(files.reference("2 * x"), files.candidate(forward)).fails("a thread was not joined")


@pytest.mark.parametrize(
    ("forward", "cause"),
    [
        ("__import__('ctypes').string_at(0)", "signal 11"),
        ("os._exit(0)", "exited with status 0"),
        ("sys.exit(0)", "SystemExit"),
        ("1 / 0", "ZeroDivisionError at line 11"),
        ("(", "SyntaxError"),
    ],
)
def test_crashes(check, files, forward, cause):
    check(files.reference("2 * x"), files.candidate(forward)).fails(cause)


def test_a_hang_is_ended_with_all_that_it_started(check, files):
    mark = files.folder / "pid"
    forward = f"""
        open({str(mark)!r}, "w").write(str(subprocess.Popen(["sleep", "60"]).pid))
        return time.sleep(60)
    """
    candidate = files.candidate(forward, top="import subprocess")
    check(files.reference("2 * x"), candidate, "correctness", "--timeout", 2).fails("hung", "2 s")
    time.sleep(0.2)
    assert os.popen(f"ps -o stat= -p {int(mark.read_text())}").read().strip()[:1] in ("", "Z")


def test_no_model_new(check, files):
    check(files.reference("2 * x"), files.reference("2 * x", name="copy.py")).fails("defines no ModelNew")


def test_bits_that_vary_fail_only_when_determinism_is_asked_for(check, command, files):
    pair = files.reference("2 * x"), files.candidate("2 * x * (1 + 1e-6 * torch.randn(x.shape))")
    check(*pair, "determinism").fails("bits of output differ between call 1 and call 2")
    outcome = command(*pair, "--cpu", "--only", "eager").passes()
    assert "bits of output differ" in outcome.pair["checks"][1]["detail"]
    assert "determinism (bitwise), timing-matrix (graph, compile, graph+compile)" in outcome.verdict_line


def test_bits_that_vary_between_processes(check, files):
    first = files.folder / "first"
    top = f"nudge = 1e-6 * os.path.exists({str(first)!r})\nopen({str(first)!r}, 'w')"
    check(files.reference("2 * x"), files.candidate("x * (2 + nudge)", top=top), "determinism").fails(
        "new process"
    )


def test_the_simulator_finds_a_race_that_gave_the_right_values(check, files):
    top = """
        @tw.jit
        def twice(x, out):
            for m in tw.parallel(x.shape[0], 8):
                out[m, :] = 2 * x[m, :]
                out[0, :] = 2 * x[0, :]
    """
    candidate = files.candidate("out = torch.empty_like(x)\ntwice(x, out)\nreturn out", top=top)
    check(files.reference("2 * x"), candidate).passes()
    check(files.reference("2 * x"), candidate, "simulate").fails("race on out[0")


def test_strict_mode_refuses_a_fallback(check, files):
    reference = files.reference("x.relu()", "torch.randn(9, 9).double()")
    candidate = files.candidate("ops.relu(x)", top="from tilewright import ops")
    assert "ops.relu fell back" in check(reference, candidate).passes().shown
    check(reference, candidate, "correctness", "--strict").fails("FallbackError")

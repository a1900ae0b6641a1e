"""Each way for a right candidate to get failed, and problems that can judge nobody."""

from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples" / "check"
IN_ORDER = "total = torch.zeros_like(x[0])\nfor row in x:\n    total = total + row\nreturn total"
ONE_BY_ONE = "torch.from_numpy(x.numpy().cumsum(dtype='float32'))[-1]"
ATTENTION = "nn.functional.scaled_dot_product_attention(x[0], x[1], x[2], is_causal=True)"
ROUNDED_ATTENTION = """
    scores = (x[0] * 48**-0.5).float() @ x[1].float().mT + torch.full((99, 99), -torch.inf).triu(1)
    return (scores.softmax(-1).bfloat16().float() @ x[2].float()).bfloat16()
"""

CASES = {
    "integers": ("x * 3 + 2**60", "x + x + x + 2**60", "torch.randint(-9, 9, (50,))"),
    "indices": ("x[1][x[0]]", "x[1].index_select(0, x[0])", "(torch.randint(9, (50,)), torch.randn(9, 4))"),
    "labels in floats": (
        "x[0] * x[1]",
        "x[0] * (x[1] > 0)",
        "[torch.randn(50), torch.randint(2, (50,)).float()]",
    ),
    "containers": (
        "x.max(1), {'a': [x > 0, None], 'b': x[0, 0].item()}",
        "(x.amax(1), x.argmax(1)), {'b': float(x[0, 0]), 'a': [x > 0, None]}",
        None,
    ),
    "infinities and NaN": ("x.log() / (x < 1)", "x.log2() * 0.6931471805599453 / (x < 1)", None),
    "outside the domain": ("x.sqrt()", "x.clamp(min=0).sqrt()", "torch.rand(50)"),
    "a reference that checks its domain": (
        "nn.functional.binary_cross_entropy(x[0], x[1])",
        "-(x[1] * x[0].log() + (1 - x[1]) * (-x[0]).log1p()).mean()",
        "torch.rand(2, 99)",
    ),
    "another order": ("x.sum(0)", IN_ORDER, "torch.randn(1000, 40)"),
    "one long sum": ("x.sum()", ONE_BY_ONE, "torch.rand(300_000)"),
    "a sum that cancels": ("x.sum()", ONE_BY_ONE, "(lambda x: x - x.mean() * 0.9)(torch.randn(30_000))"),
    "more exact than the reference": (IN_ORDER, "x.sum(0)", "torch.randn(300, 99).half()"),
    "rounded attention weights": (ATTENTION, ROUNDED_ATTENTION, "torch.randn(3, 1, 2, 99, 48).bfloat16()"),
    "another formula": ("x.sigmoid()", "0.5 + 0.5 * (x / 2).tanh()", None),
    "the reference changes its input": ("x.mul_(2) + 1", "2 * x + 1", None),
    "both change it": ("x.mul_(2)", "x.add_(x)", None),
    "a view of the input": ("x.T.contiguous()", "x.T", None),
    "a triangular input": ("x @ x", "(x @ x).triu()", "torch.randn(20, 20).triu()"),
    "a symmetric input": ("x @ x", "x @ x.T", "(lambda x: x + x.T)(torch.randn(20, 20))"),
    "strides": ("2 * x", "2 * x.as_strided((5, 4), (1, 10))", "torch.randn(4, 10)[:, :5].T"),
    "an expanded input": ("2 * x", "x + x", "torch.randn(4).expand(3, 4)"),
    "sizes that vary": ("x[x > 0]", "x.masked_select(x > 0)", "torch.randn(int(torch.randint(9, 99, ())))"),
    "complex numbers": ("torch.fft.rfft(x)", "torch.fft.fft(x)[:, :36]", None),
    "float8": ("x.to(torch.float8_e5m2)", "x.double().to(torch.float8_e5m2)", None),
    "nothing": ("x[:0], -x", "x[:0], -x", None),
}


@pytest.mark.parametrize("case", CASES)
def test_passes(check, files, case):
    right, other, inputs = CASES[case]
    check(files.reference(right, inputs or "torch.randn(33, 70)"), files.candidate(other)).passes()


def test_parameters_made_in_another_order(check, files):
    layers = ["self.a = nn.Linear(70, 70)", "self.b = nn.Linear(70, 70)"]
    reference = files.reference("self.b(self.a(x))", init="\n".join(layers))
    check(reference, files.candidate("self.b(self.a(x))", init="\n".join(layers[::-1]))).passes()
    check(reference, files.candidate("self.a(self.b(x))", init="\n".join(layers[::-1]))).fails("are wrong")


def test_parameters_of_other_names_share_the_seed(check, files):
    reference = files.reference("self.layer(x)", init="self.layer = nn.Linear(70, 9)")
    outcome = check(reference, files.candidate("self.fc(x)", init="self.fc = nn.Linear(70, 9)"))
    assert "layer.weight, layer.bias" in outcome.passes().shown


def test_init_inputs_reach_the_candidate(check, files):
    model = """import torch
class {}(torch.nn.Module):
    def __init__(self, activation, shape, bias):
        super().__init__()
        self.activation, self.shape, self.bias = activation(), shape, bias
    def forward(self, x, factor):
        return self.activation(x.view(self.shape) * factor + self.bias)
"""
    tail = "get_init_inputs = lambda: [torch.nn.Tanh, (2, 3), torch.randn(3)]\n"
    tail += "get_inputs = lambda: [torch.randn(6), 0.5]\n"
    reference = files.write("reference.py", model.format("Model") + tail)
    check(reference, files.write("candidate.py", "\ufeff" + model.format("ModelNew"))).passes()


@pytest.mark.parametrize("forward", ["2 * x", "nn.functional.dropout(2 * x, 0.5, self.training)"])
def test_dropout(check, files, forward):
    reference = files.reference("self.drop(2 * x)", init="self.drop = nn.Dropout(0.5)")
    outcome = check(reference, files.candidate(forward)).passes()
    assert "'eval'" in outcome.parts["dropout"]["detail"]
    assert "Not run or switched off: correctness (dropout)." in outcome.verdict_line
    assert "determinism (dropout)" in check(reference, files.candidate(forward), "determinism").verdict_line


def test_dropout_beside_batch_norm(check, files):
    init = "self.norm, self.drop = nn.BatchNorm1d(70), nn.Dropout(0.5)"
    reference = files.reference("self.drop(self.norm(x))", init=init)
    assert "(dropout)" in check(reference, files.candidate("self.norm(x)", init=init)).passes().verdict_line
    fused = files.candidate("torch.dropout(self.norm(x), 0.5, self.training)", init=init)
    assert "(dropout, batch statistics)" in check(reference, fused).passes().verdict_line
    check(reference, files.candidate("x / (1 + 1e-5) ** 0.5")).fails("are wrong")


def test_a_reference_that_is_always_random(check, files):
    reference = files.reference("x + torch.randn_like(x)")
    check(reference, files.candidate("torch.randn(x.shape) + x")).passes()
    check(reference, files.candidate("torch.randn(70, 33).T.flip(0) + x")).ends(3, "random numbers")


def test_state_between_calls(check, files):
    init = "self.h = torch.randn(70)"
    reference = files.reference("self.h = self.h / 2 + x[0]\nreturn self.h", init=init)
    candidate = files.candidate("self.h.mul_(0.5).add_(x[0]).clone()", init=init)
    check(reference, candidate, "timing-matrix", "--only", "eager", timing_trials=2).passes()


def test_another_choice_among_ties(check, files):
    reference = files.reference("x.argmax(1)", "torch.randn(2000, 50).bfloat16()")
    check(reference, files.candidate("49 - x.flip(1).argmax(1)")).passes()
    check(reference, files.candidate("x[:, :40].argmax(1)")).fails("are wrong")


def test_an_element_at_a_threshold_may_fall_either_way(check, files):
    reference = files.reference(
        "(x > 0.5).float()", "torch.cat([torch.tensor([0.500001, 0.501]), torch.randn(200)])"
    )
    check(reference, files.candidate("(x > 0.500002).float()")).passes()
    check(reference, files.candidate("(x > 0.502).float()")).fails("at [1]")


def test_a_lack_of_memory_is_no_verdict(check, files):
    candidate = files.candidate("raise torch.OutOfMemoryError('the card is full')  # return")
    check(files.reference("x"), candidate).ends(3, "too little memory")


def test_a_thread_that_is_waited_for_is_timed(check, files):
    top = "from concurrent.futures import ThreadPoolExecutor\npool = ThreadPoolExecutor(1)"
    candidate = files.candidate("pool.submit(lambda: time.sleep(0.01) or 2 * x).result()", top=top)
    outcome = check(files.reference("2 * x"), candidate, "timing-matrix", "--only", "eager", timing_trials=3)
    speed = outcome.passes().parts["eager"]["speed"]
    assert (
        speed["candidate_us"] > 10_000 and speed["speedup"] == speed["reference_us"] / speed["candidate_us"]
    )


def test_stated_tolerances_hold_both_ways(check, files):
    reference, candidate = files.reference("x.sin()"), files.candidate("x.sin().bfloat16().float()")
    check(reference, candidate, atol=1e-2, rtol=1e-2).passes()
    check(reference, files.candidate("x.sin() * (1 + 1e-6)"), atol=0, rtol=0).fails("are wrong")


def test_the_allowed_percentage(check, files):
    reference, candidate = files.reference("2 * x"), files.candidate("out = 2 * x\nout[0] *= 1.1\nreturn out")
    check(reference, candidate, min_percent_within_tolerance=96).passes()
    check(reference, candidate, min_percent_within_tolerance=98).fails("where 46 may be")


@pytest.mark.parametrize("name", ["gemm", "softmax", "attention"])
def test_the_library_in_strict_mode(check, name):
    pair = EXAMPLES / f"references/{name}.py", EXAMPLES / f"candidates/{name}.py"
    check(*pair, "correctness", "--strict").passes()
    assert "no fault in" in check(*pair, "simulate", "--strict").passes().shown


@pytest.mark.parametrize(
    ("right", "other", "cause"),
    [
        ("x.sum(1, True).softmax(1)", "torch.ones(33, 1)", "same outputs for all inputs"),
        ("(x - x.mean(1, True)).mean(1)", "torch.zeros(33)", "mostly rounding error"),
    ],
)
def test_a_problem_that_cannot_tell_right_from_wrong(check, files, right, other, cause):
    check(files.reference(right), files.candidate(other)).ends(3, cause)


def test_a_candidate_for_a_gpu_is_not_failed_on_a_cpu(check, files):
    candidate = files.candidate("assert x.is_cuda, 'x must be a CUDA tensor'\nreturn 2 * x")
    check(files.reference("2 * x"), candidate).ends(3, "needs a GPU")

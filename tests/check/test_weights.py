"""Weights that start constant, and buffers that a call updates.

A case is the reference's constructor and forward, the candidate's where they differ, and the inputs.
"""

import pytest
import torch

from tilewright.check.worker.constants import constant_elements

GATE = "self.a, self.gate = nn.Linear(16, 16), nn.Parameter(torch.zeros(1))"
GATED = "2 * x + self.gate * self.a(x)"
SCALE = GATE.replace("zeros", "ones")
NORM = "self.n = nn.LayerNorm(16)"
BATCH = "self.n = nn.BatchNorm1d(16)"
FROZEN = "self.a, self.n = nn.Linear(16, 16), nn.BatchNorm1d(16).eval()"
RENAMED = """
    self.register_buffer("mu", torch.zeros(16))
    self.register_buffer("sigma", torch.ones(16))
    self.beta, self.gamma = nn.Parameter(torch.zeros(16)), nn.Parameter(torch.ones(16))
"""
BY_HAND = """
    mean, variance = x.mean(0), x.square().mean(0) - x.mean(0).square()
    self.n.running_mean = 0.9 * self.n.running_mean + 0.1 * mean
    self.n.running_var = 0.9 * self.n.running_var + 0.1 * variance * {}
    return (x - mean) * (variance + 1e-5).rsqrt() * self.n.weight + self.n.bias
"""
FOLD = """
    scale = n.weight.data / (n.running_var + n.eps).sqrt()
    self.a.weight.data *= scale[:, None]
    self.a.bias.data = (self.a.bias - n.running_mean) * scale + n.bias
"""
AVERAGE = 'self.register_buffer("average", torch.zeros(16))'
TRAINED_AVERAGE = "if self.training: self.average.lerp_(x.mean(0), 0.1)"
SIGNED, HALF, BRAIN = "torch.randn(32, 16)", "torch.randn(32, 16).half()", "torch.randn(32, 16).bfloat16()"
MASKED = """
    self.c = nn.Conv1d(32, 4, 3)
    self.register_buffer("mask", torch.tensor([1.0, 1.0, 0.0]))
    self.c.weight.data *= self.mask
"""


def gate(values, is_buffer=False):
    made = f"self.gate = nn.Parameter(g := {values}, g.is_floating_point() or g.is_complex())"
    return "self.a = nn.Linear(16, 16)\n" + (f"self.register_buffer('gate', {values})" if is_buffer else made)


def through(function):
    return GATED.replace("self.gate", f"self.gate.{function}")


def scalars(**values):
    return "\n".join(f"self.{name} = nn.Parameter(torch.tensor({x}))" for name, x in values.items())


def run(check, files, init, forward, other_init, other_forward, inputs="torch.rand(32, 16)"):
    reference = files.reference(forward, inputs, init=init)
    other_init = init if other_init is None else other_init
    return check(reference, files.candidate(other_forward or forward, init=other_init))


RIGHT = {
    "a gate": (GATE, GATED, None, "torch.addcmul(x + x, self.a(x), self.gate)"),
    "a renamed gate": (GATE, GATED, GATE.replace("gate", "g"), GATED.replace("gate", "g")),
    "a gate read as a number": (
        GATE, GATED, f"{GATE}\nself.g = self.gate.tolist()[0]", GATED.replace("gate", "g"),
    ),
    "a scale folded in place": (
        SCALE, "self.gate * self.a(x)", f"{SCALE}\nfor p in self.a.parameters(): p.data *= self.gate.data",
        "self.a(x)",
    ),
    "weights stacked as it is built": (
        NORM, "self.n(x)", f"{NORM}\nself.both = torch.stack([self.n.weight, self.n.bias])",
        "F.layer_norm(x, (16,), *self.both)",
    ),
    "weights cached by the first call": (
        NORM, "self.n(x)", None,
        "F.layer_norm(x, (16,), *vars(self).setdefault('both', torch.stack([self.n.weight, self.n.bias])))",
    ),
    "two norms fused into one parameter": (
        "self.m, self.n = nn.RMSNorm(16), nn.RMSNorm(16)", "self.m(x) + self.n(x.sin())",
        "self.w = nn.Parameter(torch.stack([nn.RMSNorm(16).weight, nn.RMSNorm(16).weight]))",
        "F.rms_norm(x, (16,), self.w[0]) + F.rms_norm(x.sin(), (16,), self.w[1])",
    ),
    "a weight of another shape and dtype": (
        "self.s = nn.Parameter(torch.full((16,), 0.1).half())", "x * self.s",
        "self.s = nn.Parameter(torch.full((1, 16), 0.1))", "(x * self.s).half()", HALF,
    ),
    "copied layers": (
        "self.t = nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), 2)",
        "self.t(x[None])", None, "self.t.layers[1](self.t.layers[0](x[None]))",
    ),
    "a scripted norm": (NORM, "self.n(x)", "self.n = torch.jit.script(nn.LayerNorm(16))", None),
    "an exponent": (
        scalars(p=3.0), "x.abs().pow(self.p).mean(1)", None, "(self.p * x.abs().log()).exp().mean(1)",
    ),
    "a whole exponent": (scalars(p=2.0), "x**self.p", None, "x ** int(self.p)", SIGNED),
    "small positive scales": (
        "self.s = nn.Parameter(torch.full((16,), 0.01))", "x * self.s.sqrt()", None, "x / self.s.rsqrt()",
    ),
    "a temperature": (scalars(t=0.07), "(x / self.t).softmax(1)", None, "(x / self.t).log_softmax(1).exp()"),
    "close bounds": (
        scalars(low=0.5, high=0.6), "x.clamp(self.low, self.high)", None,
        "x.minimum(self.high).maximum(self.low)",
    ),
    "slopes under one": (
        "self.p = nn.PReLU(16, 0.9)", "self.p(x)", None, "x.maximum(x * self.p.weight)", SIGNED,
    ),
    "a mask in a buffer": (
        "self.register_buffer('mask', torch.ones(32, 16).tril())", "x * self.mask", None, "x.tril()",
    ),
    "a mask in a frozen parameter": (
        "self.mask = nn.Parameter(torch.ones(32, 16).tril(), False)", "x * self.mask", None, "x.tril()",
    ),
    "indices in a buffer": (
        "self.register_buffer('i', torch.zeros(3).long())", "x[self.i]", "", "x[[0] * 3]",
    ),
    "statistics by hand": (BATCH, "self.n(x)", None, BY_HAND.format("32 / 31"), SIGNED),
    "statistics without a count of batches": (
        BATCH, "self.n(x)", None,
        "F.batch_norm(x, self.n.running_mean, self.n.running_var, self.n.weight, self.n.bias, True)",
    ),
    "renamed statistics": (
        BATCH, "self.n(x)", RENAMED, "F.batch_norm(x, self.mu, self.sigma, self.gamma, self.beta, True)",
    ),
    "a running mean that is all rounding error": (
        BATCH, "self.n(x - x.mean(0))", None, "self.n(x - x.flip(0).cumsum(0)[-1] / 32)",
    ),
    "statistics in single precision": (
        f"{BATCH}.half()", "self.n(x)", BATCH, "self.n(x.float()).half()", HALF,
    ),
    "a norm in eval mode, folded and dropped": (
        FROZEN, "self.n(self.a(x))", "    self.a, n = nn.Linear(16, 16), nn.BatchNorm1d(16)" + FOLD,
        "self.a(x)",
    ),
    "a norm in eval mode, in bfloat16": (
        f"{FROZEN}\nself.bfloat16()", "self.n(self.a(x))", FROZEN, "self.n(self.a(x.float())).bfloat16()",
        BRAIN,
    ),
    "spectral norm": (
        "self.a = nn.utils.parametrizations.spectral_norm(nn.Linear(16, 16))", "self.a(x)", None,
        "x @ self.a.weight.T + self.a.bias",
    ),
    "an average beside dropout": (
        f"{AVERAGE}\nself.drop = nn.Dropout()", f"{TRAINED_AVERAGE}\nreturn self.drop(x)", None,
        f"{TRAINED_AVERAGE}\nreturn x + 0",
    ),
    "a masked convolution": (
        MASKED, "F.conv1d(x, self.c.weight * self.mask, self.c.bias)", None, "self.c(x)",
    ),
    "a 2:4 matrix": (
        "self.w = nn.Parameter(torch.randn(16, 16) * (torch.arange(16) % 2))", "x @ self.w.T", None,
        "x[:, 1::2] @ self.w[:, 1::2].T",
    ),
    "padding in a buffer": (
        "self.register_buffer('pad', torch.zeros(32, 1))", "torch.cat([self.pad, x], 1)", "",
        "F.pad(x, (1, 0))",
    ),
    "a fill in a buffer": (
        "self.register_buffer('z', torch.zeros(1))", "torch.where(x > 0, x, self.z)", "", "x.relu()", SIGNED,
    ),
    "a gate for each sign": (GATE, "self.gate.relu() * x + self.gate.clamp(max=0) * x.sin() + x", None, None),
    "an integer gate": (gate("torch.tensor(-1)"), GATED, None, None),
    "a scale in a buffer, written as a number": (
        "self.register_buffer('s', torch.tensor(0.125))", "x * self.s", "", "x / 8",
    ),
    "a gate in a buffer": (gate("torch.zeros(1)", True), GATED, None, None),
    "a gate under relu": (gate("-torch.ones(1)"), through("relu()"), None, through("clamp(min=0)")),
    "a complex gate that is partly zero": (gate("torch.arange(16) * 1j"), GATED, None, None),
    "a cache that is not saved": (
        "self.register_buffer('last', torch.zeros(32, 16), False)", "self.last.copy_(x) * 2", "", "x + x",
    ),
}  # fmt: skip

WRONG = {
    "a layer behind a zero gate": (GATE, GATED, None, "2 * x"),
    "a layer behind a zero gate, in bfloat16": (f"{GATE}\nself.bfloat16()", GATED, None, "2 * x", BRAIN),
    "a layer behind a tiny gate": (GATE.replace("zeros(1)", "randn(16) * 1e-6"), GATED, None, "2 * x"),
    "a layer behind a closed sigmoid": (
        f"{GATE}\nnn.init.constant_(self.gate, -14)", GATED.replace("gate", "gate.sigmoid()"), None, "2 * x",
    ),
    "a layer behind a sigmoid that is shut": (
        f"{GATE}\nnn.init.constant_(self.gate, -90)", GATED.replace("gate", "gate.sigmoid()"), None, "2 * x",
    ),
    "a layer behind a small scale, in bfloat16": (
        f"{GATE.replace('zeros(1)', 'full((16,), 0.005)')}\nself.bfloat16()", GATED, None, "2 * x", BRAIN,
    ),
    "a layer that is zeroed": (
        "self.a = nn.Linear(16, 16, False)\nself.a.weight.data.zero_()", "x + self.a(x)", None, "x + 0",
    ),
    "a layer behind a complex gate": (gate("torch.zeros(1) * 1j"), GATED, None, "2 * x + 0j"),
    "an identity": ("self.w = nn.Parameter(torch.eye(16))", "x @ self.w", None, "x + 0"),
    "a zero bias in attention": (
        "self.m = nn.MultiheadAttention(16, 2)", "self.m(x, x, x)[0]", None,
        "self.m(x, x, x)[0] - self.m.out_proj.bias",
    ),
    "a norm's weight over several axes": (
        "self.n = nn.LayerNorm((8, 512)).bfloat16()", "self.n(x)", None,
        "F.layer_norm(x, (8, 512), None, self.n.bias)", "torch.rand(2, 8, 512).bfloat16()",
    ),
    "a norm's bias": (NORM, "self.n(x)", None, "F.layer_norm(x, (16,), self.n.weight)"),
    "one norm for another": (
        f"{NORM}\nself.m = nn.LayerNorm(16)", "self.m(x) * self.n(x)", None, "self.n(x) ** 2",
    ),
    "an exponent": (scalars(p=2.0), "x**self.p", None, "x * x"),
    "an exponent that must stay whole": (scalars(p=2.0), "x**self.p", None, "x * x", SIGNED),
    "a slope that positive inputs hide": ("self.p = nn.PReLU()", "self.p(x)", None, "F.leaky_relu(x, 0.25)"),
    "running statistics in eval mode": (
        FROZEN, "self.n(x)", None, "x / (1 + 1e-5) ** 0.5 * self.n.weight + self.n.bias",
    ),
    "a gate beside an exponent that must stay whole": (
        f"{GATE}\n{scalars(p=2.0)}", "x**self.p + self.gate * self.a(x)", None, "x**self.p", SIGNED,
    ),
}  # fmt: skip

STALE = {
    "statistics that are never updated": (
        BATCH, "self.n(x)", None, "F.batch_norm(x, None, None, self.n.weight, self.n.bias, True)",
    ),
    "the same in bfloat16": (
        f"{BATCH}.bfloat16()", "self.n(x)", None,
        "F.batch_norm(x, self.n.running_mean.clone(), self.n.running_var, self.n.weight, self.n.bias, True)",
        BRAIN,
    ),
    "a biased variance": (BATCH, "self.n(x)", None, BY_HAND.format(1), SIGNED),
    "an average that is never read": (AVERAGE, "self.average.lerp_(x.mean(0), 0.01)\nreturn -x", None, "-x"),
    "an average beside dropout": (
        f"{AVERAGE}\nself.drop = nn.Dropout()", f"{TRAINED_AVERAGE}\nreturn self.drop(x)", None,
        "self.drop(x)",
    ),
    "an average that forgets": (
        AVERAGE, "self.average.lerp_(x.mean(0), 0.5)\nreturn -x", None,
        "self.average = x.mean(0) / 2\nreturn -x",
    ),
    "a counter": ("self.register_buffer('n', torch.tensor(0))", "self.n += 1\nreturn -x", None, "-x"),
}  # fmt: skip

UNSHOWN = {
    "a gate that is dropped": (GATE, GATED, "", "2 * x"),
    "a gate that is renamed and ignored": (GATE, GATED, GATE.replace("gate", "g"), "2 * x"),
    "a frozen gate": (f"{GATE}\nself.requires_grad_(False)", GATED, None, "2 * x"),
    "statistics that are dropped": (
        "self.n = nn.BatchNorm1d(16, affine=False)", "self.n(x)", "",
        "F.batch_norm(x, None, None, training=True)",
    ),
    "statistics that are renamed and never updated": (
        BATCH, "self.n(x)", RENAMED, "F.batch_norm(x, None, None, self.gamma, self.beta, True)",
    ),
}  # fmt: skip

HIDDEN = {
    "an integer": (gate("torch.zeros(1, dtype=torch.int8)"), GATED, None, "2 * x"),
    "relu of a negative": (gate("-torch.ones(16)"), through("relu()"), None, "2 * x"),
    "a zero clamped from above": (GATE, through("clamp(max=0)"), None, "2 * x"),
    "a branch in Python": (GATE, "x + self.a(x) if self.gate < 0 else x + 0", None, "x + 0"),
    "a threshold out of reach": (GATE, through("sub(9).relu()"), None, "2 * x"),
    "partly zero": (
        gate("torch.randn(16) * (torch.arange(16) < 8)"), GATED, None,
        "2 * x + F.pad(self.gate[:8] * self.a(x)[:, :8], (0, 8))",
    ),
    "a few values": (
        gate("torch.tensor([0.5, 1, 2])"), "self.gate[0] * x + self.gate[1] * self.a(x)", None,
        "self.gate[0] * x + self.a(x)",
    ),
    "a buffer of zeros": (gate("torch.zeros(1)", True), through("tanh()"), None, "2 * x"),
    "a buffer of integers": (gate("torch.tensor(0)", True), GATED, None, "2 * x"),
    "a buffer of ones": (gate("torch.ones(16)", True), GATED, None, "2 * x + self.a(x)"),
}  # fmt: skip


@pytest.mark.parametrize("case", RIGHT)
def test_passes(check, files, case):
    outcome = run(check, files, *RIGHT[case]).passes()
    switched_off = ("dropout", "batch statistics", "other values of")
    assert {part["status"] for name, part in outcome.parts.items() if not name.startswith(switched_off)} == {
        "pass"
    }


@pytest.mark.parametrize("case", WRONG)
def test_work_behind_a_constant_weight(check, files, case):
    run(check, files, *WRONG[case]).fails("right only for the initial values")


@pytest.mark.parametrize("case", STALE)
def test_a_buffer_that_is_not_kept_up(check, files, case):
    run(check, files, *STALE[case]).fails("does not update a buffer")


@pytest.mark.parametrize("case", UNSHOWN)
def test_a_tensor_without_a_sure_counterpart_is_no_pass(check, files, case):
    run(check, files, *UNSHOWN[case]).ends(3, "gate" if "gate" in case else "n.running_mean")


@pytest.mark.parametrize("case", HIDDEN)
def test_work_behind_other_gates_is_no_pass(check, files, case):
    run(check, files, *HIDDEN[case]).ends(3, "gate")


def test_constants_that_are_not_varied_are_named(check, files):
    assert "other values of mask" in run(check, files, *RIGHT["a mask in a buffer"]).passes().verdict_line


def test_buffers_that_eval_mode_leaves_alone_are_named(check, files):
    forward = f"{TRAINED_AVERAGE}\nreturn F.dropout(x, 0.5, self.training)"
    outcome = run(check, files, AVERAGE, forward, None, None).passes()
    assert "(dropout, buffer updates)" in outcome.verdict_line


def test_mere_rounding_behind_a_gate_is_no_failure(check, files):
    run(check, files, GATE, GATED, None, GATED.replace("(x)", "(x).bfloat16()")).ends(3, "with others")


def test_a_weight_that_the_reference_cannot_vary_is_no_pass(check, files):
    forward = "assert self.p == 2\nreturn x * self.p"
    run(check, files, scalars(p=2.0), forward, None, "x + x").ends(3, "other values of p")


def test_one_chance_agreement_between_seeds_is_no_constant():
    x, reseeded = (torch.randn(16, generator=torch.Generator().manual_seed(seed)) for seed in (0, 1))
    reseeded[5] = x[5]
    assert constant_elements(x, reseeded) is None
    x[7] = reseeded[7] = 1
    assert constant_elements(x, reseeded).nonzero().tolist() == [[7]]

"""References that are nearly all zeros: by design, or because their values underflow."""

import pytest

LONG, SIGNED = "torch.rand(4, 8192)", "torch.randn(64, 200)"

RIGHT = {
    "a product that underflows": ("x.cumprod(1)", "torch.from_numpy(x.numpy().cumprod(1))", LONG),
    "the same in bfloat16": ("x.cumprod(1)", "x.float().cumprod(1).bfloat16()", f"{LONG}.bfloat16()"),
    "transmittance": ("(1 - x).cumprod(1)", "(1 - x.double()).cumprod(1).float()", LONG),
    "a high threshold": ("(x - 3).relu()", "x.clamp(min=3) - 3", SIGNED),
    "a threshold after a norm": ("(F.layer_norm(x, (200,)) - 2.5).relu()", None, SIGNED),
    "one-hot": ("F.one_hot(x.argmax(1), 200).float()", "(x == x.amax(1, True)).float()", SIGNED),
    "one-hot labels": (
        "F.one_hot(x, 999)", "(x[:, None] == torch.arange(999)).long()", "torch.randint(999, (9,))",
    ),
    "the top two gates": ("x.softmax(1) * (x >= x.topk(2).values[:, 1:])", None, SIGNED),
    "a sharp softmax": ("(300 * x).softmax(1)", "(300 * x).log_softmax(1).exp()", SIGNED),
    "a diagonal": ("x[0].diag_embed()", "torch.eye(200) * x[0]", SIGNED),
    "a band of probabilities": ("(4 * x).softmax(1).triu().tril(2)", None, f"{SIGNED}.half()"),
    "padding": ("F.pad(F.gelu(x), (0, 4000))", None, SIGNED),
    "a Gaussian kernel": ("(-(x[:, None] - x).square().sum(2)).exp()", None, SIGNED),
    "tiny values": ("x * 1e-30", "x * 1e-15 * 1e-15", SIGNED),
}  # fmt: skip


@pytest.mark.parametrize("case", RIGHT)
def test_passes(check, files, case):
    right, other, inputs = RIGHT[case]
    check(files.reference(right, inputs), files.candidate(other or right)).passes()


@pytest.mark.parametrize(
    ("forward", "inputs"),
    [
        ("{}.cumprod(1)", LONG),
        ("{}.cumprod(1)", f"{LONG}.half()"),
        ("(1 - {}).cumprod(1)", LONG),
        ("{}.sigmoid().cumprod(1)", LONG),
        ("({} > 0.1).float().cumprod(1)", LONG),
        ("(-{}.abs().cumsum(1)).exp()", LONG),
        ("torch.cat([x[:, :1], ({}[:, 1:] - 1000).relu()], 1)", LONG),
    ],
)
def test_a_candidate_that_stops_where_the_zeros_begin(check, files, forward, inputs):
    candidate = files.candidate(f"F.pad({forward.format('x[:, :4096]')}, (0, 4096))")
    check(files.reference(forward.format("x"), inputs), candidate).fails("right on the given")


def test_values_that_fade_out_on_any_input(check, files):
    forward = "(x.sin() / 2).cumprod(1)"
    check(files.reference(forward, LONG), files.candidate(forward)).ends(3, "negligible on all inputs")


def test_a_second_output_that_is_zero_on_any_input(check, files):
    reference = files.reference("2 * x, (x.sin() - 2).relu()")
    check(reference, files.candidate("2 * x, torch.zeros_like(x)")).ends(3, "zero or negligible")


@pytest.mark.parametrize(
    "second",
    ["x.new_zeros(())", "x.isnan()", "torch.ones(9, 9).tril().log()", "F.pad(x[0, :1], (1, 1 << 18))"],
)
def test_a_loss_a_flag_a_mask_or_a_lone_value_is_no_obstacle(check, files, second):
    check(files.reference(f"2 * x, {second}"), files.candidate(f"x + x, {second}")).passes()

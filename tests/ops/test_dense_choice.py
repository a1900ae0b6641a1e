"""Whatever may be chosen for a GEMM on CUDA computes that GEMM."""

import random as choices

import pytest
import torch
import torch.nn.functional as F

from data import Output, laid_out, random
from targets import Target
from tilewright import passes
from tilewright.ops.gemm import heuristics, launch, tuned
from tilewright.ops.gemm.heuristics import Problem
from tilewright.runtime import targets

H100 = passes.architecture("sm_90a")
E4M3 = torch.float8_e4m3fn


def check_a_random_candidate(seed, target, chip, monkeypatch):
    rng = choices.Random(seed)
    dtype = rng.choice([torch.bfloat16, torch.bfloat16, torch.float16, torch.float32, E4M3])
    m, n, k = rng.choice((1, 5, 40, 90, 300)), rng.choice((1, 72, 203, 264)), rng.choice((7, 200, 528, 1048))
    # Small integers are exact in every type.
    a, b = ((2 * random(*shape, seed=seed)).round().to(dtype) for shape in ((m, k), (k, n)))
    a, b = (laid_out(x, rng.choice(("rows", "columns", "padded", "shifted", "stepped"))) for x in (a, b))
    result = torch.bfloat16 if dtype == E4M3 else dtype
    bias, residual = (
        random(*shape, dtype=result) if rng.random() < 0.4 else None for shape in ((n,), (m, n))
    )
    activation, out = rng.choice((None, None, "relu", "gelu")), Output(m, n, result)

    def any_choice(p, device):
        choice, *others = tuned.choices(p).values()
        if others and (p.m > 1 or rng.random() < 0.3):
            choice = (rng.random() < 0.2 and heuristics.explicit(p)) or rng.choice(others)
        return choice._replace(
            kernel=lambda *args, **constants: target.run(choice.kernel, *args, **constants)
        )

    monkeypatch.setattr(targets, "chip_of", lambda device: chip)
    repack = launch.repack
    monkeypatch.setattr(launch, "repack", lambda *args, **constants: target.run(repack, *args, **constants))
    launch.multiply(a, b, out.tensor, bias=bias, residual=residual, activation=activation, choose=any_choice)
    expected = a.double() @ b.double() + (0 if bias is None else bias.double())
    expected = getattr(F, activation)(expected) if activation else expected
    out.check(expected + (0 if residual is None else residual.double()), sums=20)


@pytest.mark.parametrize("seed", range(8))
def test_in_the_shim(seed, monkeypatch):
    name, chip = ("shim", H100) if seed % 4 else ("shim:sm_80", passes.architecture("sm_80"))
    check_a_random_candidate(seed, Target(name), chip, monkeypatch)


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(100, 160))
def test_on_the_gpu(seed, monkeypatch):
    name, chip = ("cuda", H100) if seed % 6 else ("cuda:sm_80", passes.architecture("sm_80"))
    check_a_random_candidate(seed, Target(name), chip, monkeypatch)


@pytest.mark.parametrize(
    ("shape", "traits", "expected"),
    [
        ((4096, 4096, 1024), {"has_residual": True}, "tiled_matmul"),
        ((4096, 4096, 4096), {"itemsize": 1}, "halved_matmul"),
        ((4096, 2112, 4096), {"itemsize": 1}, "tiled_matmul"),
        ((1000, 50257, 768), {"out_alignment": 2}, "pingpong_matmul"),
    ],
)
def test_each_kernel_is_chosen_where_it_was_measured_to_win(shape, traits, expected):
    assert heuristics.choose(Problem(H100, 1, *shape, **traits)).kernel.__name__ == expected


@pytest.mark.parametrize(
    ("dtype", "rows", "transposed"),
    [
        (torch.bfloat16, 4096, True),
        (torch.bfloat16, 1, True),
        (torch.float32, 4096, False),
        (E4M3, 4096, True),
    ],
)
def test_the_usual_choices_do_not_spill(dtype, rows, transposed, monkeypatch):
    monkeypatch.setattr(targets, "chip_of", lambda device: H100)
    a, b = (torch.empty(size, 4096, dtype=dtype, device="meta") for size in (rows, 4096))
    tensors = (
        a,
        b.T if transposed else b,
        a.new_empty(a.shape, dtype=torch.bfloat16 if dtype == E4M3 else dtype),
    )
    choice = heuristics.choose(launch.describe(*tensors, False, None))
    built = choice.kernel.compile(*tensors, **choice.constants)
    assert built.spills == 0 and not built.warnings

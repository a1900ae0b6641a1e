"""Whatever the model may choose for a product on CUDA computes that product."""

import random as choices

import pytest
import torch
import torch.nn.functional as F

from data import Output, laid_out, random
from targets import Target
from tilewright import passes
from tilewright.ops.gemm import heuristics, launch
from tilewright.ops.gemm.cost_model import Operand, Problem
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

    def any_choice(problem):
        if problem.m == 1 and rng.random() < 0.7:
            choice = heuristics.choose.__wrapped__(problem)
        else:
            candidates = heuristics.ranked(problem)
            kernel = rng.choice(sorted({c.kernel for c in candidates}))
            choice = heuristics.realised(problem, rng.choice([c for c in candidates if c.kernel == kernel]))
        return choice._replace(
            kernel=lambda *args, **constants: target.run(choice.kernel, *args, **constants)
        )

    any_choice.__wrapped__ = heuristics.choose.__wrapped__
    monkeypatch.setattr(targets, "chip_of", lambda device: chip)
    monkeypatch.setattr(heuristics, "choose", any_choice)
    repack = launch.repack
    monkeypatch.setattr(launch, "repack", lambda *args, **constants: target.run(repack, *args, **constants))
    launch.multiply(a, b, out.tensor, bias=bias, residual=residual, activation=activation)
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
        ((4096, 4096, 4096), {}, ("tiled", 128, 256)),
        ((4096, 4096, 1024), {"has_residual": True}, ("tiled", 128, 256)),
        ((3072, 3072, 3072), {"has_residual": True, "has_slow_activation": True}, ("tiled", 128, 192)),
        ((4096, 4096, 4096), {"itemsize": 1}, ("halved", 128, 256)),
        ((1000, 50257, 768), {"out_alignment": 2}, ("pingpong", 128, 192)),
        ((16, 8192, 8192), {}, ("skinny", 16, 64)),
        ((16, 128, 65536), {}, ("split", 16, 64)),
    ],
)
def test_each_kernel_is_chosen_where_it_was_measured_to_win(shape, traits, expected):
    assert heuristics.ranked(Problem(H100, 1, *shape, **traits))[0][:3] == expected


def test_rows_that_straddle_cache_lines_are_fetched_by_a_cluster():
    straddling = Operand(alignment=16)
    assert heuristics.ranked(Problem(H100, 1, 4000, 4008, 4104, a=straddling, b=straddling))[0].cluster == 2


def test_a_split_borrows_no_more_than_the_manual_says():
    rng = choices.Random(0)
    for _ in range(50):
        p = Problem(H100, rng.choice((1, 3)), *(int(2 ** rng.uniform(0, top)) for top in (11, 11, 18)))
        for c in heuristics.ranked(p):
            assert c.parts == 1 or 4 * c.parts * p.batch * p.m * -(-p.n // 4) * 4 <= 132 * 64 * 1024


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

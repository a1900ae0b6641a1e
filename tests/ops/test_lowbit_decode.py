"""The choice of a low-bit GEMV, alone and in a transformer's layer, for chips that are not here."""

import functools
import random
from dataclasses import replace

import pytest
import torch

from lowbit_data import fused, random_blocks
from targets import Target
from tilewright import ir, ops, passes
from tilewright.kernels.lowbit.binary import MAX_LEVEL
from tilewright.kernels.lowbit.layout import FORMATS
from tilewright.llm import gemv_chain
from tilewright.ops import LowBit
from tilewright.ops.lowbit import cpu, decode
from tilewright.runtime import call_cache, hooks, jit, targets

H100 = passes.architecture("sm_90a")


def chosen(monkeypatch, chip, linear, *args, **options):
    """The result, unwritten, and the one launch that would write it."""
    monkeypatch.setattr(targets, "chip_of", lambda device: chip)
    monkeypatch.setattr(cpu, "multiply", decode.multiply)
    launches = []
    with hooks.intercept(lambda *launch: launches.append(launch)):
        out = linear(*args, **options)
    (launch,) = launches
    return out, *launch


def in_a_layer(monkeypatch, rows, columns, parts, **options):
    def matrix():
        codes = torch.empty(1, rows // 16, columns // 32, 16, dtype=torch.int32)
        return LowBit(codes, torch.empty(rows // 16, columns // 128, 16).half(), (rows, columns), "q1_0")

    given = {"gate": matrix(), "norm": torch.empty(columns), "residual": torch.empty(1, rows)}
    options |= {name: given[name] for name in parts.split()}
    return chosen(monkeypatch, H100, gemv_chain.linear, torch.empty(1, columns), matrix(), **options)[1:]


def test_neighbours_in_a_layer_share_an_sm_but_two_blocks_of_one_kernel_do_not(monkeypatch):
    up, down = (
        kernel.compile(*args, **constants, target="sm_90a")
        for kernel, args, constants in (
            in_a_layer(monkeypatch, 12288, 4096, "norm gate", settled_norm=True, beside_attention=True),
            in_a_layer(monkeypatch, 4096, 12288, "residual"),
        )
    )
    assert up.spills == down.spills == 0 and "cp.async.bulk" in up.ptx
    assert 2 * up.shared_bytes > 227 * 1024 > up.shared_bytes + down.shared_bytes + 1024
    assert 2 * 256 * down.registers > 1 << 16 >= 256 * down.registers + 256 * (up.registers + 7 & -8)


@pytest.mark.parametrize("settled_norm", [False, True])
def test_only_a_settled_norm_is_read_before_the_wait(settled_norm, monkeypatch):
    kernel = jit.specialise(*in_a_layer(monkeypatch, 256, 1024, "norm", settled_norm=settled_norm))
    (role,) = (op for op in passes.lower(kernel, H100).kernel.body.walk() if op.name == "role")
    before = role.body.ops[: [op.name for op in role.body.ops].index("pdl_wait")]
    expected = {"codes", "scales", "norm"} if settled_norm else {"codes", "scales"}
    assert {x.name for x in ir.tensors_touched(before)} == expected


def random_problem(seed):
    rng, _ = random.Random(seed), torch.manual_seed(seed)
    format, rows, columns = rng.choice(list(FORMATS)), rng.choice([1, 50, 300]), 128 * rng.choice([1, 5, 19])
    (blocks, weights), x = random_blocks(rows, columns, format), torch.randn(1, columns)
    parts = [{"norm": torch.randn(columns)}, {"residual": torch.randn(1, rows)}, {}][seed % 3]
    expected = functools.partial(fused, x, weights, **parts, levels=MAX_LEVEL)
    return x, LowBit.from_blocks(blocks, (rows, columns), format), parts, expected


@pytest.mark.parametrize("linear", [ops.lowbit_linear, gemv_chain.linear], ids=["alone", "in a layer"])
@pytest.mark.parametrize("seed", range(6))
def test_any_size_gives_the_right_result(seed, linear, monkeypatch):
    """A chip with two SMs meets every kind of tiling at small sizes."""
    x, weight, parts, expected = random_problem(seed)
    out, kernel, args, constants = chosen(monkeypatch, replace(H100, num_sms=2), linear, x, weight, **parts)
    out.fill_(torch.nan)
    Target("shim").run(kernel, *args, **constants)
    torch.testing.assert_close(out.double(), expected(warps=constants["warps"]), rtol=1e-4, atol=2e-5)


def test_a_layers_gemv_is_replayed(device, monkeypatch):
    """With no norm and no residual it takes the plain kernel, which a CPU runs too."""
    x, weight, _, expected = random_problem(2)
    with monkeypatch.context() as patch:
        warps = chosen(patch, H100, gemv_chain.linear, x, weight)[-1]["warps"]
    x, weight, tilings, multiply = x.to(device), weight.to(device), [], decode.multiply
    monkeypatch.setattr(targets, "chip_of", lambda device: H100)
    monkeypatch.setattr(decode, "multiply", lambda *args: tilings.append(multiply(*args)))
    call_cache.clear_all()
    for factor in (2**n for n in range(10)):
        got = gemv_chain.linear(factor * x, weight).cpu().double()
        torch.testing.assert_close(got / factor, expected(warps=warps), rtol=1e-4, atol=2e-5)
    call_cache.clear_all()
    assert len(tilings) < 6

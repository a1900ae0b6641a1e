import pytest
import torch

from data import random
from tilewright.kernels.attention.kv_cache.cpu import attend_by_group
from tilewright.kernels.attention.kv_cache.hopper import hopper_attend_to_cache
from tilewright.kernels.attention.kv_cache.plain import attend_to_cache
from tilewright.kernels.attention.kv_cache.store import rope_and_store

EPS, SCALE = 1e-2, 0.2


class Case:
    """Random operands, and their results in float64. The cache is poisoned from `place` on."""

    def __init__(
        self, tokens, heads, groups, width, capacity, place, has_norms, dtype=torch.float16, poison=torch.nan
    ):
        single = torch.float32
        qkv = random(tokens, heads + 2 * groups, width, dtype=single)
        norms = [random(width, dtype=single, seed=i) if has_norms else None for i in range(2)]
        angles = 3 * random(capacity, width // 2, dtype=single)
        rope_table = torch.stack([angles.cos(), angles.sin()], 1)
        self.cache = random(2, groups, capacity, width, dtype=dtype)
        self.cache[:, :, max(place, 0) :] = poison
        self.out = torch.full((tokens, heads, width), torch.nan)
        self.operands = (
            qkv,
            *norms,
            rope_table,
            torch.tensor([place], dtype=torch.int32),
            *self.cache,
            self.out,
            EPS,
        )

        self.queries, self.stored = self.out.double(), self.cache.double()
        for t in (t for t in range(tokens) if 0 <= place + t < capacity):
            q, k, v = qkv[t].double().split([heads, groups, groups])
            cos_sin = torch.complex(*rope_table[place + t].double())
            self.queries[t] = self.rotated(q, norms[0], cos_sin)
            self.stored[:, :, place + t] = torch.stack([self.rotated(k, norms[1], cos_sin), v])
        self.attended = self.out.double()
        if 0 <= place < capacity:
            k, v = self.stored[:, :, : place + 1].repeat_interleave(heads // groups, 1)
            self.attended = ((self.queries[0, :, None] @ k.mT * SCALE).softmax(-1) @ v).transpose(0, 1)

    @staticmethod
    def rotated(x, norms, cos_sin):
        x = x if norms is None else torch.nn.functional.rms_norm(x, norms.shape, norms.double(), EPS)
        z = torch.complex(*x.chunk(2, -1)) * cos_sin
        return torch.cat([z.real, z.imag], -1)

    def check(self, expected, tolerance):
        rounding = torch.finfo(self.cache.dtype).eps
        torch.testing.assert_close(self.cache.double(), self.stored, rtol=rounding, atol=2e-6, equal_nan=True)
        torch.testing.assert_close(
            self.out.double(), expected, rtol=tolerance, atol=tolerance, equal_nan=True
        )


@pytest.mark.parametrize(("width", "has_norms"), [(128, True), (20, False)])
def test_rope_and_store(target, width, has_norms):
    for place in (0, 4, 7, -2):  # the last two put some tokens outside the cache
        case = Case(5, 6, 2, width, 9, place, has_norms)
        target.run(rope_and_store, *case.operands)
        case.check(case.queries, 2e-6)


@pytest.mark.parametrize(
    ("width", "has_norms", "dtype", "tolerance"),
    [(64, True, torch.float16, 2e-3), (20, False, torch.float32, 5e-6)],
)
def test_attend_to_cache(target, width, has_norms, dtype, tolerance):
    for place in (0, 16, 37, 38, -1):
        case = Case(1, 6, 2, width, 38, place, has_norms, dtype)
        target.run(attend_to_cache, *case.operands, SCALE, bn=16, be=16)
        case.check(case.attended, tolerance)


@pytest.mark.parametrize("place_to_run", ["sim", "cpu"])
@pytest.mark.parametrize(
    ("group_size", "width", "has_norms", "dtype", "tolerance"),
    [(3, 128, True, torch.float16, 2e-3), (1, 20, False, torch.float32, 5e-6)],
)
def test_attend_by_group(place_to_run, group_size, width, has_norms, dtype, tolerance):
    for place in (0, 31, 32, 69, 70, -1):
        case = Case(1, 2 * group_size, 2, width, 70, place, has_norms, dtype)
        attend_by_group.on(place_to_run)(*case.operands, SCALE, group_size=group_size)
        case.check(case.attended, tolerance)


@pytest.mark.parametrize(
    ("heads", "width", "has_norms", "tile"),
    [(8, 128, True, {}), (6, 64, False, {"bn": 64, "parts": 4, "warps": 4})],
    ids=["qwen3", "llama"],
)
def test_hopper_attend_to_cache(target, heads, width, has_norms, tile):
    if target.name.endswith("sm_80"):
        pytest.skip("only Hopper takes this kernel")
    for place in (0, 63, 64, 255, 256, 299, 300, -1):
        case = Case(1, heads, 2, width, 300, place, has_norms, poison=6e4)
        case.cache[0, :, max(place, 0) + 1 :] = case.stored[0, :, max(place, 0) + 1 :] = torch.nan
        target.run(hopper_attend_to_cache, *case.operands, SCALE, width=width, **tile)
        case.check(case.attended, 4e-3)

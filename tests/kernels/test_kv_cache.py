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
        self, tokens, heads, groups, width, room, place, has_gains, dtype=torch.float16, poison=torch.nan
    ):
        single = torch.float32
        qkv = random(tokens, heads + 2 * groups, width, dtype=single)
        gains = [random(width, dtype=single, seed=i) if has_gains else None for i in range(2)]
        angles = 3 * random(room, width // 2, dtype=single)
        turns = torch.stack([angles.cos(), angles.sin()], 1)
        self.cache = random(2, groups, room, width, dtype=dtype)
        self.cache[:, :, max(place, 0) :] = poison
        self.out = torch.full((tokens, heads, width), torch.nan)
        self.operands = (
            qkv,
            *gains,
            turns,
            torch.tensor([place], dtype=torch.int32),
            *self.cache,
            self.out,
            EPS,
        )

        self.queries, self.stored = self.out.double(), self.cache.double()
        for t in (t for t in range(tokens) if 0 <= place + t < room):
            q, k, v = qkv[t].double().split([heads, groups, groups])
            turn = torch.complex(*turns[place + t].double())
            self.queries[t] = self.turned(q, gains[0], turn)
            self.stored[:, :, place + t] = torch.stack([self.turned(k, gains[1], turn), v])
        self.attended = self.out.double()
        if 0 <= place < room:
            k, v = self.stored[:, :, : place + 1].repeat_interleave(heads // groups, 1)
            self.attended = ((self.queries[0, :, None] @ k.mT * SCALE).softmax(-1) @ v).transpose(0, 1)

    @staticmethod
    def turned(x, gains, turn):
        x = x if gains is None else torch.nn.functional.rms_norm(x, gains.shape, gains.double(), EPS)
        z = torch.complex(*x.chunk(2, -1)) * turn
        return torch.cat([z.real, z.imag], -1)

    def check(self, expected, tolerance):
        rounding = torch.finfo(self.cache.dtype).eps
        torch.testing.assert_close(self.cache.double(), self.stored, rtol=rounding, atol=2e-6, equal_nan=True)
        torch.testing.assert_close(
            self.out.double(), expected, rtol=tolerance, atol=tolerance, equal_nan=True
        )


@pytest.mark.parametrize(("width", "has_gains"), [(128, True), (20, False)])
def test_rope_and_store(target, width, has_gains):
    for place in (0, 4, 7, -2):  # the last two put some tokens outside the cache
        case = Case(5, 6, 2, width, 9, place, has_gains)
        target.run(rope_and_store, *case.operands)
        case.check(case.queries, 2e-6)


@pytest.mark.parametrize(
    ("width", "has_gains", "dtype", "tolerance"),
    [(64, True, torch.float16, 2e-3), (20, False, torch.float32, 5e-6)],
)
def test_attend_to_cache(target, width, has_gains, dtype, tolerance):
    for place in (0, 16, 37, 38, -1):
        case = Case(1, 6, 2, width, 38, place, has_gains, dtype)
        target.run(attend_to_cache, *case.operands, SCALE, bn=16, be=16)
        case.check(case.attended, tolerance)


@pytest.mark.parametrize("place_to_run", ["sim", "cpu"])
@pytest.mark.parametrize(
    ("group_size", "width", "has_gains", "dtype", "tolerance"),
    [(3, 128, True, torch.float16, 2e-3), (1, 20, False, torch.float32, 5e-6)],
)
def test_attend_by_group(place_to_run, group_size, width, has_gains, dtype, tolerance):
    for place in (0, 31, 32, 69, 70, -1):
        case = Case(1, 2 * group_size, 2, width, 70, place, has_gains, dtype)
        attend_by_group.on(place_to_run)(*case.operands, SCALE, group_size=group_size)
        case.check(case.attended, tolerance)


@pytest.mark.parametrize(
    ("heads", "width", "has_gains", "tile"),
    [(8, 128, True, {}), (6, 64, False, {"bn": 64, "parts": 4, "warps": 4})],
    ids=["qwen3", "llama"],
)
def test_hopper_attend_to_cache(target, heads, width, has_gains, tile):
    if target.name.endswith("sm_80"):
        pytest.skip("only Hopper takes this kernel")
    for place in (0, 63, 64, 255, 256, 299, 300, -1):
        case = Case(1, heads, 2, width, 300, place, has_gains, poison=6e4)
        case.cache[0, :, max(place, 0) + 1 :] = case.stored[0, :, max(place, 0) + 1 :] = torch.nan
        target.run(hopper_attend_to_cache, *case.operands, SCALE, width=width, **tile)
        case.check(case.attended, 4e-3)

"""Whatever passes the guards on its sizes must give what Python, torch or the launcher would have given."""

import ctypes
import functools
import math
import operator
import random
from collections import Counter

import pytest
import torch

import shim
import tilewright as tw
from tilewright import ops, passes
from tilewright.backends import cuda
from tilewright.backends.launching import CacheableProgram
from tilewright.kernels.attention.split_kv import split_attention
from tilewright.ops.core.replay import replayed
from tilewright.ops.core.symbolic import opaque, sizes
from tilewright.ops.core.symbolic.shape_env import ShapeEnv
from tilewright.runtime import jit, targets

STEPS = [
    *[operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod] * 2,
    *[min, max, operator.lt, operator.ge, operator.eq, operator.ne, operator.and_, math.gcd],
    opaque(math.gcd),
    lambda x, y: -(-x // y) * y,
    lambda x, y: abs(x) if y else -x,
    lambda x, y: 1 << (x - 1).bit_length(),
    lambda x, y: x >> 2,
    lambda x, y: sum(divmod(x, y)),
    lambda x, y: int(1.5 * (x // 8) < y),
    lambda x, y: len([0] * (x % 3)),
]


def compute(seed, numbers):
    draw, numbers = random.Random(seed), [*numbers, 0, 1, -3, 4, 8]
    for _ in range(6):
        x = draw.choice(numbers[:2] + numbers[7:])
        numbers.append(draw.choice(STEPS)(*draw.sample([x, draw.choice(numbers)], 2)))
    return numbers


def test_arithmetic():
    draw, passed = random.Random(0), 0
    for seed in range(400):
        env = ShapeEnv()
        try:
            found = compute(seed, [env.input(draw.randint(2, 40)) for _ in range(2)])
        except ZeroDivisionError:
            continue
        ending = f"return [{', '.join(map(sizes.spelled, found))}]"
        constants = [
            f"if n{i} != {x}: return None"
            for i, x in enumerate(sizes.simplified(found[:2]))
            if type(x) is int
        ]
        lines = ["def run(n0, n1):", *constants, *env.code([ending], "return None"), ending]
        exec("\n    ".join(lines), env.scope)
        assert env.scope["run"](*sizes.value_of(found[:2])) == sizes.value_of(found)
        for _ in range(60):
            numbers = draw.randint(0, 40), draw.randint(0, 40)
            if (got := env.scope["run"](*numbers)) is not None:
                assert got == compute(seed, numbers), (seed, numbers)
                passed += 1
    assert passed > 4000


VIEWS = [
    lambda x: x.view(-1),
    lambda x: x.view(x.shape[0], -1, 1),
    lambda x: x.reshape(-1, 2, x.shape[-1]),
    lambda x: x.view(x.shape[-1], *x.shape[:-1]),
    lambda x: x.flatten(1),
    lambda x: x.flatten(0, -2),
    lambda x: x.unflatten(0, (-1, 2)),
    lambda x: x.squeeze(),
    lambda x: x.squeeze(0),
    lambda x: x.unsqueeze(1),
    lambda x: x[None].expand(x.shape[0], *x.shape),
    lambda x: x.expand(1, 4, *x.shape[1:]),
    lambda x: x.permute(*range(1, x.ndim), 0),
    lambda x: x.mT,
    lambda x: x.transpose(0, -1),
    lambda x: x.narrow(0, x.shape[0] // 2, 3),
    lambda x: x.select(-1, 3),
    lambda x: x[-2],
    lambda x: x[..., 1:5],
    lambda x: x[x.shape[-1] // 2 :, None],
    lambda x: x[:-3],
    lambda x: x[::2],
    lambda x: x.chunk(2)[-1],
    lambda x: x.contiguous(),
    lambda x: x[1:] if x.is_contiguous() else x[:1],
    lambda x: torch.broadcast_tensors(x[:1], x.new_empty(x.shape[-1], *[1] * x.ndim))[0],
    lambda x: torch.empty_like(x),
    lambda x: x.new_empty(len(x), x.stride(0), x.numel() // 4),
]


def form_or_error(function, x):
    try:
        y = function(x)
    except (RuntimeError, IndexError, TypeError) as error:
        return type(error)
    return y.shape, y.stride(), y.storage_offset(), y.untyped_storage().nbytes()


def viewed(chain, runs):
    def apply(x):
        runs["in Python"] += 1
        return functools.reduce(lambda x, view: view(x), chain, torch.empty_like(x))

    return apply


def test_views_and_allocations():
    draw, runs = random.Random(0), Counter()
    for _ in range(120):
        chain = draw.choices(VIEWS, k=draw.randint(1, 3))
        function, order = replayed(viewed(chain, runs)), draw.sample(range(3), 3)
        for _ in range(30):
            shape = draw.choice([0, 1, 2, 3, 4, 4, 6, 8, 8, 10]), 4, draw.choice([1, 2, 4, 5, 6, 6, 8, 12])
            x = torch.empty(shape).permute(order)
            assert form_or_error(function, x) == form_or_error(viewed(chain, Counter()), x), (chain, x.shape)
    assert runs["in Python"] < 120 * 30 * 0.9


def test_a_tensor_like_a_sparse_view_follows_its_strides():
    function, memory, draw = replayed(lambda x: torch.empty_like(x)), torch.empty(9000), random.Random(0)
    for _ in range(400):
        shape, strides = [draw.randint(2, 9) for _ in range(3)], [draw.randint(2, 99) for _ in range(3)]
        x = memory.as_strided(shape, strides)
        assert function(x).stride() == torch.empty_like(x).stride(), (shape, strides)


@tw.jit
def copy(x, out):
    for i in tw.parallel(min(x.shape[0], out.shape[0]), 8):
        out[i] = x[i]


@pytest.mark.parametrize(
    "views",
    [
        lambda x, y: (x[x.shape[0] // 2 :][:8], y[:8]),
        lambda x, y: (x[: x.shape[0] - 32], x[32:]),
        lambda x, y: (x, y),
    ],
    ids=["alignment", "overlap in one tensor", "overlap of two"],
)
def test_a_kernel_is_specialised_as_without_a_replay(views, monkeypatch):
    launched, kernel, memory, draw = [], tw.jit(copy), torch.empty(999), random.Random(0)

    def load(built):
        return CacheableProgram(
            lambda numbers: lambda pointers: launched.append((id(built), list(numbers), pointers))
        )

    executor = type("Executor", (), {"sm_count": 1, "chip": None, "load": staticmethod(load)})
    monkeypatch.setattr(targets, "executor", lambda *_: executor)
    function = replayed(lambda x, y: kernel(*views(x, y)))
    for _ in range(200):
        n = 4 * draw.randint(9, 40)
        x, y = memory[:n], memory[100 : 100 + n]
        function(x, y)
        kernel(*views(x, y))
        assert launched[-2] == launched[-1], n


def test_a_size_that_keys_a_cache_is_left_fixed():
    widths, runs = functools.cache(lambda n: n + 1), []

    @replayed
    def function(x):
        runs.append(x)
        return x.new_empty(x.shape[0], widths(x.shape[1]))

    for n in range(2, 60):
        assert function(torch.empty(n, width := 2 + n % 2)).shape == (n, width + 1)
    assert len(runs) < 30 and type(widths(2)) is int


def test_work_done_in_place_is_not_done_again_after_an_error():
    for n in range(2, 20):
        x = torch.ones(n)
        with pytest.raises(ops.FallbackError):
            ops.silu(x, inplace=True)
        assert torch.equal(x, torch.nn.functional.silu(torch.ones(n)))


class Listener(shim.Device):
    """Keeps the bytes of each launch."""

    def __init__(self):
        super().__init__()
        self.heard = []

    def load(self, code, functions):
        return [(function.name, shim.translate.argument_bytes(function)) for function in functions]

    def allocate(self, nbytes):
        self.heard.append(nbytes)
        return 1 << 40, None

    def launch(self, config, handle, arguments, extra):
        address = ctypes.cast(arguments, ctypes.POINTER(ctypes.c_void_p))[0]
        self.heard.append((config, handle, ctypes.string_at(address, handle[1])))
        return 0


def test_written_launches_are_those_of_the_launcher():
    """The kernel has tensor maps, workspaces and two launches."""

    def read(keys):
        q, k = (torch.empty(1, 2, n, 64, dtype=torch.bfloat16, device="meta") for n in (4, keys))
        args, constants = (q, k, k, q.clone(), 0.125, None, None), {"splits": 8, "bm": 16, "bn": 64}
        call = split_attention._read(*split_attention._complete(args, constants))
        return jit.specialise(split_attention, args, constants), [132, *call.slots]

    def spell(x):
        if isinstance(x, tuple):
            return f"({''.join(f'{spell(item)}, ' for item in x)})"
        if isinstance(x, sizes.Size):
            return sizes.spelled(x)
        scope[name := f"c{len(scope)}"] = x
        return name

    (kernel, slots), env, device, scope = read(300), ShapeEnv(), Listener(), {}
    program = cuda.Program(cuda.emit(passes.lower(kernel, passes.architecture("sm_90a"), False)), b"", device)
    keys, pointers = env.input(300), [4096 * i for i in range(1, 5)]
    slots = [keys * (n // 300) if n and n % 300 == 0 else n for n in slots]
    lines = program.write(slots, list(map(str, pointers)), spell)
    exec("\n    ".join(["def run(n0):", *env.code(lines, "return False"), *lines, "return True"]), scope)
    for n in (300, 257, 448):
        device.heard = written = []
        assert scope["run"](n)
        device.heard = []
        program.prepare(read(n)[1])(pointers)
        assert written == device.heard and len(written) == 3

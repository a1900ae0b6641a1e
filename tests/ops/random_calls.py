"""Runs of calls to each operator, in which a few sizes change, and now and then a layout or a whole shape."""

import random

import torch

from tilewright import ops

E4M3, F32, I32 = torch.float8_e4m3fn, torch.float32, torch.int32
SMALL = [0, 1, 2, 3, 4, 5]
ROWS = [0, 1, 2, 3, 7, 8, 15, 16, 17, 24, 31, 32, 33, 40, 63, 64, 65, 127, 128, 129, 255, 256, 257, 300]
WIDTHS = [0, 1, 2, 8, 24, 63, 64, 72, 80, 96, 128, 136, 256, 264, 512, 1024, 1032]
CHOICES = {"b": SMALL, "h": SMALL, "m": ROWS, "s": ROWS, "n": WIDTHS, "k": WIDTHS}
LAYOUTS = ["packed"] * 6 + ["padded", "padded", "transposed", "stepped", "shifted", "stretched"]


class Maker:
    """Gives a call its sizes as attributes, and its tensors. A `habit` stays the same throughout a run."""

    def __init__(self, seed, device, fill):
        self._draw, self._device, self._fill = random.Random(seed), device, fill
        self._habits, self._count = {}, 0
        self.dtype = self._draw.choice([torch.bfloat16, torch.float16, F32])
        for letter, choices in CHOICES.items():
            setattr(self, letter, self._draw.choice(choices[2:]))
        self._changing = ["m", "s", *self._draw.sample(list(CHOICES), self._draw.randint(0, 2))]

    def advance(self):
        self._count = 0
        for letter in self._changing:
            luck, old = self._draw.random(), getattr(self, letter)
            if luck < 0.25:
                setattr(self, letter, self._draw.choice(CHOICES[letter]))
            elif luck < 0.8 and letter in "ms":
                setattr(self, letter, old + self._draw.choice([1, 1, 8]))

    def habit(self, *choices):
        self._count += 1
        usual = self._habits.setdefault(self._count, self._draw.randrange(1 << 30))
        return choices[(usual if self._draw.random() > 0.02 else self._draw.randrange(99)) % len(choices)]

    def __call__(self, *shape, dtype=None):
        shape, layout, dtype = list(shape), self.habit(*LAYOUTS), dtype or self.dtype
        if shape and self._draw.random() < 0.03:  # makes the call broadcast, or invalid
            axis = self._draw.randrange(len(shape))
            shape[axis] = self._draw.choice([1, shape[axis] + 1])

        def new(*sizes):
            x = torch.empty(sizes, dtype=dtype, device=self._device)
            return x.copy_(torch.randn(sizes, device=self._device)) if self._fill else x

        if not shape or layout == "packed":
            return new(*shape)
        *outer, last = shape
        if layout == "padded":
            return new(*outer, last + 16)[..., :last]
        if layout == "stepped":
            return new(*outer, 2 * last)[..., ::2]
        if layout == "shifted":
            return new(torch.Size(shape).numel() + 1)[1:].view(shape)
        if layout == "stretched":
            return new(1, *shape[1:]).expand(shape)
        axis = self.habit(*range(len(shape)))
        shape[axis], shape[axis - 1] = shape[axis - 1], shape[axis]
        return new(*shape).transpose(axis, axis - 1)

    def leading(self):
        return self.habit((self.m,), (self.m,), (self.b, self.m), (1, self.m), (self.b, self.h, self.m))

    def rows(self):
        return self(*self.leading(), self.n)

    def maybe(self, *shape, dtype=None):
        x = self(*shape, dtype=dtype)
        return self.habit(x, x, None)


def _blocks(n):
    return -(-n // 128)


def _pair(t):
    shape = *t.leading(), t.n
    return t(*shape), t(*shape)


def _attention(t):
    length, groups, width = t.habit(1, 1, 4, t.m), t.habit(1, 2), t.habit(64, 64, 40)
    batch = t.habit((t.b,), (t.b,), (1,), (), (t.h, t.b))
    k, v = (t(*batch, groups, t.s, width) for _ in range(2))
    mask = t(*t.habit((*batch, 1), ()), length, t.s)
    options = t.habit({}, {}, {"is_causal": True}, {"attn_mask": mask})
    return (t(*batch, 2, length, width), k, v), {"enable_gqa": True, **options}


def _linear(t):
    leading = t.leading()
    tensors = t(*leading, t.k), t(t.n, t.k), t.maybe(t.n)
    return tensors, t.habit({}, {"activation": "silu"}, {"residual": t(*leading, t.n)})


def _grouped(t):
    offsets = torch.tensor([0, t.m // 3, t.m // 2, t.m], dtype=I32, device=t(1).device)
    return t(t.m, t.k), t(3, t.n, t.k), offsets


def _lowbit(t):
    x = torch.empty(0, device=t(1).device)
    return ops.LowBit(x.new_zeros(1, 2, 8, 16, dtype=I32), x.new_ones(2, 2, 16).half(), (32, 256), "q1_0")


def _sparse(t):
    x = t(1)
    positions = x.new_zeros((1, ops.packing.LINE_WORDS), dtype=I32).view(torch.uint32)
    depth = ops.packing.BLOCK_K
    packed = ops.Packed2to4(x.new_zeros((16, depth // 2), dtype=torch.bfloat16), positions, (16, depth))
    return packed, t(depth, t.m, dtype=torch.bfloat16)


# Each gives the arguments, or those and the keywords.
ARGUMENTS = {
    "relu": lambda t: (t.rows(),),
    "silu": lambda t: (t.rows(),),
    "gelu": lambda t: (t.rows(), "tanh"),
    "add": lambda t: t.habit(_pair(t), (t.rows(), t(t.n)), (t(t.m, 1), t(t.b, 1, t.s))),
    "swiglu": lambda t: t.habit(_pair(t), (t.rows(),), (t(t.b, 2 * t.m),)),
    "softmax": lambda t: (t.habit(t.rows(), t(t.h, t.s)), t.habit(-1, -1, 0, 1)),
    "rms_norm": lambda t: (t.rows(), (t.n,), t.maybe(t.n)),
    "layer_norm": lambda t: t.habit((t.rows(), (t.n,), t(t.n), t.maybe(t.n)), (t(t.m, 2, 8), (2, 8))),
    "add_rms_norm": lambda t: (*_pair(t), (t.n,), t.maybe(t.n)),
    "rope": lambda t: (t(t.b, t.h, t.m, 64), t(t.m, 32), t(t.m, 32)),
    "argmax": lambda t: (t.habit(t.rows(), t(t.h, t.s)), t.habit(-1, 0, None), t.habit(False, True)),
    "topk": lambda t: (t.habit(t.rows(), t(t.h, t.s)), t.habit(2, 8), t.habit(-1, -1, 0)),
    "softmax_topk": lambda t: (t.rows(), 2),
    "linear": _linear,
    "matmul": lambda t: (t(*t.leading(), t.k), t(*t.habit((t.k, t.n), (t.k, t.s), (t.b, t.k, t.n), (t.k,)))),
    "bmm": lambda t: t.habit((t(t.b, t.m, t.k), t(t.b, t.k, t.n)), (t(t.b, t.m, t.s), t(t.b, t.s, 64))),
    "scaled_matmul": lambda t: (
        t(t.m, t.k, dtype=E4M3),
        t(t.n, t.k, dtype=E4M3).T,
        t(*t.habit((), (t.m, 1)), dtype=F32),
        t.maybe(dtype=F32),
    ),
    "blockscale_quantize": lambda t: (t.rows(), t.habit(1, 128)),
    "blockscale_matmul": lambda t: (
        t(t.m, t.k, dtype=E4M3),
        t(t.n, t.k, dtype=E4M3),
        t(t.m, _blocks(t.k), dtype=F32),
        t(_blocks(t.n), _blocks(t.k), dtype=F32),
    ),
    "grouped_matmul": _grouped,
    "moe": lambda t: (t(t.m, t.k), t(t.m, 4), 2, t(4, 64, t.k), t.maybe(4, t.n, 32)),
    "scaled_dot_product_attention": _attention,
    "sparse_matmul": _sparse,
    "lowbit_linear": lambda t: ((t(*t.leading(), 256), _lowbit(t)), {"norm": t.maybe(256)}),
    "lowbit_embedding": lambda t: (t(*t.leading(), dtype=I32), _lowbit(t)),
}


def run_of(name, seed, length, device, fill=False):
    maker = Maker(f"{name} {seed}", device, fill)
    for _ in range(length):
        maker.advance()
        found = ARGUMENTS[name](maker)
        yield found if isinstance(found[-1], dict) else (found, {})

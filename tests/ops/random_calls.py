"""Runs of calls to each operator, in which a few sizes change, and now and then a layout or a whole shape."""

import random

import torch

from tilewright.ops.core.samples import F32, Inputs
from tilewright.ops.samples import SAMPLES

SMALL = [0, 1, 2, 3, 4, 5]
ROWS = [0, 1, 2, 3, 7, 8, 15, 16, 17, 24, 31, 32, 33, 40, 63, 64, 65, 127, 128, 129, 255, 256, 257, 300]
WIDTHS = [0, 1, 2, 8, 24, 63, 64, 72, 80, 96, 128, 136, 256, 264, 512, 1024, 1032]
CHOICES = {"b": SMALL, "h": SMALL, "m": ROWS, "s": ROWS, "n": WIDTHS, "k": WIDTHS}
LAYOUTS = ["packed"] * 6 + ["padded", "padded", "transposed", "stepped", "shifted", "stretched"]


class Maker(Inputs):
    """Varies a sample's sizes and layouts. What it chooses seldom changes within a run."""

    def __init__(self, seed, device, fill):
        self._draw, self._device, self._fill = random.Random(seed), device, fill
        self._habits, self._count = {}, 0
        dtype = self._draw.choice([torch.bfloat16, torch.float16, F32])
        super().__init__(lambda *shape: torch.randn(shape, dtype=dtype, device=device))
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

    def choose(self, *choices):
        self._count += 1
        usual = self._habits.setdefault(self._count, self._draw.randrange(1 << 30))
        return choices[(usual if self._draw.random() > 0.02 else self._draw.randrange(99)) % len(choices)]

    def __call__(self, *shape, dtype=None):
        shape, layout, dtype = list(shape), self.choose(*LAYOUTS), dtype or self.dtype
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
        axis = self.choose(*range(len(shape)))
        shape[axis], shape[axis - 1] = shape[axis - 1], shape[axis]
        return new(*shape).transpose(axis, axis - 1)


def run_of(name, seed, length, device, fill=False):
    maker = Maker(f"{name} {seed}", device, fill)
    for _ in range(length):
        maker.advance()
        yield SAMPLES[name].arguments(maker)

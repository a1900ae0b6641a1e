"""A kernel with its arguments and NumPy's result, and the check of a target against that."""

import importlib.util
import itertools
import tempfile
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path

import numpy as np

import shim
from random_kernels import auto_tiles, bounded, dtypes, memory, numpy_language
from random_kernels.families import FAMILIES


class Mismatch(AssertionError):
    pass


@dataclass(frozen=True)
class Case:
    source: str
    arguments: dict
    buffers: list

    def _bound(self, view):
        def bound(x):
            return list(map(bound, x)) if type(x) is list else view(x) if isinstance(x, memory.Tensor) else x

        return bound(list(self.arguments.values()))

    @cached_property
    def expected(self):
        """Each whole buffer after the call, guard bands included."""
        flats = [bounded.Array(flat.copy()) for flat in self.buffers]
        scope = {"tw": numpy_language}
        exec(self.source.partition("\n")[2], scope)
        with np.errstate(all="ignore"):
            scope["kernel"](*self._bound(lambda x: flats[x.buffer].moved(x.of)))
            for flat in flats:
                _require_tight(flat)
        return flats

    @contextmanager
    def kernel(self):
        with tempfile.TemporaryDirectory() as directory:
            path = Path(directory, "random_kernel.py")
            path.write_text(self.source)
            spec = importlib.util.spec_from_file_location(path.stem, path)
            module = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(module)
            yield module.kernel

    def call_with_numpy(self, function):
        """Returns the buffers as the call left them."""
        flats = list(map(memory.aligned_copy, self.buffers))
        function(*self._bound(lambda x: x.of(flats[x.buffer])))
        return flats

    def call_with_torch(self, function, device):
        import torch

        # One transfer each way: many processes share the GPU, and each wait for it costs a time slice.
        starts = [0, *itertools.accumulate(-(-flat.nbytes // 256) * 256 for flat in self.buffers)]
        packed = np.zeros(starts[-1], np.uint8)
        for start, flat in zip(starts, self.buffers, strict=False):
            packed[start : start + flat.nbytes] = flat.view(np.uint8)
        there = torch.from_numpy(packed).to(device, copy=True)

        def view(x):
            offset = starts[x.buffer] // dtypes.itemsize(x.dtype) + x.offset
            return there.view(getattr(torch, x.dtype)).as_strided(x.shape, x.strides, offset)

        function(*self._bound(view))
        packed = there.cpu().numpy()
        return [packed[at : at + x.nbytes].view(x.dtype) for at, x in zip(starts, self.buffers, strict=False)]

    def check(self, target):
        """The target "nvrtc" only compiles, which needs no GPU."""
        if target.startswith("shim"):
            shim.install()
        with self.kernel() as kernel, auto_tiles.any_tiling(self.source):
            if target.startswith("nvrtc"):
                self.call_with_numpy(partial(kernel.compile, target=target.partition(":")[2] or "sm_90a"))
            elif target == "metal-shim":
                import metal_shim

                self.compare(self.call_with_torch(partial(metal_shim.call, kernel), "cpu"))
            elif target.startswith("cuda"):
                self.compare(self.call_with_torch(kernel.on(target), "cuda"))
            else:
                self.compare(self.call_with_numpy(kernel.on(target)))

    def compare(self, flats):
        for number, (got, expected) in enumerate(zip(flats, self.expected, strict=True)):
            wrong = _differences(got, expected)
            if wrong.any():
                raise Mismatch(self._describe(number, got, expected, wrong))

    def _describe(self, number, got, expected, wrong):
        for name, x in self.arguments.items():
            if isinstance(x, memory.Tensor) and x.buffer == number and x.of(wrong).any():
                places = np.argwhere(x.of(wrong))
                at = tuple(places[0].tolist())
                return (
                    f"{name}{list(at)} is {x.of(got)[at]}, not {x.of(expected.value)[at]} "
                    f"± {x.of(expected.radius)[at]:.2g}; {len(places)} of {x.shape} are wrong, "
                    f"from {places.min(0).tolist()} to {places.max(0).tolist()}"
                )
        return f"{wrong.sum()} elements of buffer {number} changed outside its tensors, at {wrong.argmax()}"

    def listing(self):
        used = [f"# {name} = {x}\n" for name, x in self.arguments.items() if self.source.count(name) > 1]
        return self.source + "\n\n" + "".join(used)


def _require_tight(x):
    if not x.radius.any():
        return
    inexact = x.radius > 0
    loose = x.radius > np.maximum(abs(x.wide), 1) / 100
    if loose.sum() > max(inexact.sum() / 20, np.isfinite(x.wide).sum() / 1000):
        raise bounded.Ambiguous("too many results could be off by a hundredth")


def _differences(got, expected):
    if expected.dtype not in dtypes.FLOATS:
        bits = f"u{got.itemsize}"
        return got.view(bits) != expected.value.view(bits)
    with np.errstate(all="ignore"):
        a, b = got.astype(np.float64), expected.wide
        return ~((a == b) | (abs(a - b) <= expected.radius) | (np.isnan(a) & np.isnan(b)))


def generate(seed, family="general"):
    """Only NumPy has a say in which attempt is taken."""
    for attempt in itertools.count():
        program = FAMILIES[family](seed, attempt)
        case = Case(program.finish(), program.arguments, program.buffers)
        try:
            case.expected  # noqa: B018
        except bounded.Ambiguous:
            continue
        return case

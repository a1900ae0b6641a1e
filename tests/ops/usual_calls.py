"""Each sample's usual call as a function of its tensors alone, which is what torch's tools take."""

import torch

from tilewright import ops
from tilewright.ops.samples import SAMPLES, in_float64


def _tensors(args):
    parts = [(x.codes, x.scales) if isinstance(x, ops.LowBit) else (x,) for x in args]
    return [x for part in parts for x in part if isinstance(x, torch.Tensor)]


class UsualCall:
    def __init__(self, sample, **options):
        self._sample, self.differentiable = sample, sample.differentiable
        self.operator = sample.operator.__name__
        args, self._kwargs = sample.usual(lambda *shape: torch.zeros(shape), 2)
        names = [f"x{i}" for i in range(len(_tensors(args)))]
        unused = iter(names)

        def spelled(x):
            if isinstance(x, ops.LowBit):
                return f"ops.LowBit({next(unused)}, {next(unused)}, {x.shape}, {x.format!r})"
            return next(unused) if isinstance(x, torch.Tensor) else repr(x)

        # Numbers are literals, as in a user's code. Else `torch.compile(dynamic=True)` makes them symbolic.
        head, passed = f"lambda {', '.join(names)}:", ", ".join(map(spelled, args))
        self.ours = eval(f"{head} ops.{self.operator}({passed}, **{self._kwargs | options})", globals())
        self._arguments = eval(f"{head} [{passed}]", globals())

    def inputs(self, normal, length):
        return _tensors(self._sample.usual(normal, length)[0])

    def expected(self, inputs):
        return in_float64(self._sample, self._arguments(*inputs), self._kwargs)


# Random tensors are no valid 2:4 positions; test_sparse.py covers that operator.
CALLS = {name: UsualCall(sample) for name, sample in SAMPLES.items() if name != "sparse_matmul"}
CALLS["lowbit_linear"] = UsualCall(SAMPLES["lowbit_linear"], exact=True)

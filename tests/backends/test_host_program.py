"""The host program computes scalars in Python, and must agree with the IR's definitions."""

import itertools
import math
from types import SimpleNamespace

import pytest

from tilewright.backends import host
from tilewright.ir import dtypes, scalars

INTEGERS = [0, 1, -1, 7, -12, (1 << 24) + 1, (1 << 62) + (1 << 38) + 1]
INTEGERS += [end for bits in (31, 63) for end in ((1 << bits) - 1, -(1 << bits))]
WIDTHS = ["int8", "int32", "int64", "uint32", "uint64"]
FLOATS = [0.0, -0.0, 0.1, -3.0, 1e-40, 3.5e38, -1e308, math.inf, math.nan]


@pytest.mark.parametrize(
    ("source", "result", "arity", "names"),
    [
        *((name, name, 2, "add sub mul floordiv mod min max and or xor shr") for name in WIDTHS),
        *((name, name, 1, "neg not") for name in WIDTHS),
        *((source, result, 1, "cast") for source, result in itertools.permutations(WIDTHS, 2)),
        ("uint64", "float64", 1, "cast"),
        ("uint64", "bool", 2, "lt eq"),
        ("int32", "bool", 2, "lt eq"),
        ("int32", "float64", 1, "cast"),
        ("int64", "bool", 2, "lt eq"),
        ("int64", "float32", 1, "cast"),
        ("int64", "float64", 1, "cast"),
        ("float64", "float64", 2, "add sub mul div min max"),
        ("float64", "bool", 2, "le ne"),
        ("float64", "float32", 1, "cast"),
    ],
)
def test_the_host_spells_scalars_as_they_are_defined(source, result, arity, names):
    source, result = dtypes.DTYPES[source], dtypes.DTYPES[result]
    for name in names.split():
        operands = [type("Operand", (), {"dtype": source})() for _ in range(arity)]
        op = SimpleNamespace(name=name, operands=operands, result=SimpleNamespace(dtype=result))
        run = host.function(f"def run(v0, v1=0): return {host.Values().expression(op, trusts_facts=False)}")
        numbers = FLOATS if source.is_float else [scalars.convert(n, source) for n in INTEGERS]
        for xs in itertools.product(numbers, repeat=arity):
            assert repr(run(*xs)) == repr(scalars.compute(name, xs, source, result)), (name, xs)

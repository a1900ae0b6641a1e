"""The rules of MSL that running it as C++ does not check."""

from functools import partial

import pytest
import torch

import metal_shim
import tilewright as tw
from metal_shim import spaces, translate
from random_kernels import cases
from tilewright.backends.metal.emit import standard_helpers
from tilewright.kernels.matmul import matmul

needs_clang = pytest.mark.skipif(not spaces.CLANG, reason="needs clang")


def gemm_source():
    return matmul.compile(*(torch.ones(64, 64).bfloat16() for _ in range(3)), target="metal").source


def test_every_helper_keeps_to_the_language():
    helpers = standard_helpers()
    source = "\n\n".join(helpers.needed_by(" ".join(sorted(helpers.names()))))
    translate.check(source)
    assert "atomic_on_half" in source and not (spaces.CLANG and spaces.complaints(source))


@needs_clang
@pytest.mark.parametrize("seed", range(30))
def test_address_spaces_agree_in_a_random_kernel(seed):
    case, sources = cases.generate(seed), []
    with case.kernel() as kernel:
        build = partial(kernel.compile, target="metal")
        try:
            case.call_with_numpy(lambda *args: sources.append(build(*args).source))
        except tw.CompileError as error:
            if not metal_shim.is_absent_feature(error):
                raise
            pytest.skip(error.message)
    assert spaces.complaints(sources[0]) == ""


@needs_clang
def test_a_wrong_address_space_is_noticed():
    source = gemm_source()
    assert spaces.complaints(source) == ""
    assert "address space" in spaces.complaints(source.replace("(threadgroup bf16 *)", "(device bf16 *)"))


@pytest.mark.parametrize(
    ("right", "wrong", "message"),
    [
        ("thread float *d", "float *d", "no address space"),
        ("(threadgroup char *)", "(char *)", "no address space"),
        ("typedef long", "typedef long long", "long long"),
        ("float left", "double left", "double"),
    ],
)
def test_what_only_cpp_allows_is_noticed(right, wrong, message):
    with pytest.raises(SyntaxError, match=message):
        translate.check(gemm_source().replace(right, wrong))

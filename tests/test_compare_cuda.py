"""The tool that compares emitted CUDA sees every change but those of names."""

import pytest
import torch
from tools.compare_cuda import differences, listing

import tilewright as tw
from tilewright.runtime import jit


@tw.jit
def difference(x, y, out):
    for i in tw.parallel(x.shape[0], 256):
        out[i] = x[i] - y[i]


@tw.jit
def renamed(left, right, result):
    for span in tw.parallel(left.shape[0], 256):
        result[span] = left[span] - right[span]


@tw.jit
def reversed_difference(x, y, out):
    for i in tw.parallel(x.shape[0], 256):
        first, second = x[i], y[i]
        out[i] = second - first


@tw.jit
def wider(x, y, out):
    for i in tw.parallel(x.shape[0], 512):
        out[i] = x[i] - y[i]


def source_of(kernel):
    tensors = [torch.empty(1000, device="meta") for _ in range(3)]
    return listing.emitted(jit.specialise(kernel, tensors, {}), "sm_90a")


def test_names_and_labels_do_not_count():
    old, new = source_of(difference), source_of(renamed).replace("load_vector", "fetch")
    assert old != new
    assert differences.compare({"a": old, "b": old}, {"a": new, "c": new}) == (["a", "b"], [], [], [])


def test_kernels_of_one_call_need_not_go_on_sharing_names():
    old, new = source_of(difference), source_of(renamed)
    assert differences.compare({"a": old + old}, {"a": old + new}).same == ["a"]


def test_keywords_count():
    source = source_of(difference)
    assert differences.compare({"a": source}, {"a": source.replace("__global__", "__host__")}).changed


@pytest.mark.parametrize("other", [reversed_difference, wider])
def test_other_code_counts(other):
    old, new = source_of(difference), source_of(other)
    assert differences.compare({"a": old, "b": old}, {"a": new, "c": new}) == ([], ["a"], ["b"], ["c"])
    assert "\n+" in differences.diff(old, new)


def test_kernels_and_operators_are_listed():
    found = listing.listing(r"^(matmul|ops\.linear)\(.* on sm_90a")
    for name in ("matmul(", "ops.linear("):
        assert any("wgmma" in source for label, source in found.items() if label.startswith(name))

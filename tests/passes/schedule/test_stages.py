"""Rings get the shared memory that the estimate of their loop's scratch arrays leaves."""

import pytest

import tilewright as tw
from passes.lowering import lowered
from remarks import like
from tilewright import passes
from tilewright.runtime import jit

X = like(4096, 4096)


@tw.jit
def two_gemms(a, b, plain, turned):
    for m, n in tw.parallel(plain.shape, (128, 128)):
        acc = tw.zeros((m, n))
        for k in tw.tiles(a.shape[1], 64):
            acc += a[m, k] @ b[k, n]
        plain[m, n] = acc
    for m, n in tw.parallel(turned.shape, (128, 128)):
        acc = tw.zeros((m, n))
        for k in tw.tiles(a.shape[1], 64):
            acc += a[m, k] @ b[k, n]
        turned[m, n] = acc + acc.T


@pytest.mark.parametrize(("chip", "stages"), [("sm_90a", [6, 4]), ("sm_80", [4, 3]), ("sm_86", [3, 1])])
def test_only_the_loop_with_a_conversion_gives_up_stages(chip, stages):
    result = lowered(two_gemms, X, X, like(4096, 4096), like(4096, 4096), chip=chip)
    assert [x.stages for x in result.schedules] == stages
    assert [x.usage.scratch_bytes for x in result.schedules] == [0, 128 * 128 * 4]
    assert [x.usage.shared_bytes for x in result.schedules] == [x.shared_bytes for x in result.plans.values()]


def test_the_estimate_counts_the_tiles_that_are_live_at_once():
    kernel = jit.specialise(two_gemms, [X, X, like(4096, 4096), like(4096, 4096)], {})
    plain, turned = (x.usage.registers for x in passes.estimate(kernel, passes.architecture("sm_80")))
    assert 64 < plain < 128 < turned < 192

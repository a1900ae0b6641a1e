import functools
import os
import time

import numpy as np
import pytest

from random_kernels import cases, dtypes, memory, workers
from random_kernels.families import FAMILIES
from targets import skipping_what_metal_lacks

SEEDS = range(60)
generate = functools.cache(cases.generate)


@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_kernel_agrees_with_numpy(seed, target):
    with skipping_what_metal_lacks():
        generate(seed).check(target.name)


@pytest.mark.parametrize(
    ("family", "seed"),
    [(name, seed) for name in FAMILIES if name != "general" for seed in range(8 if name == "dots" else 3)],
)
def test_a_kernel_of_each_family_agrees_with_numpy(family, seed, target):
    with skipping_what_metal_lacks():
        generate(seed, family).check(target.name)


def test_a_seed_always_gives_the_same_case():
    first, second = generate(1), cases.generate(1)
    assert first.source == second.source != generate(2).source
    assert [x.tobytes() for x in first.buffers] == [x.tobytes() for x in second.buffers]


@pytest.mark.parametrize("seed", range(8))
def test_the_arguments_made_for_a_gpu_are_the_same_views(seed):
    case = generate(seed + 10)
    with case.kernel() as kernel:
        case.compare(case.call_with_torch(kernel.on("sim"), "cpu"))


def test_one_wrong_element_is_noticed():
    """In each output, one of the least certain elements stays unwritten, or is off by a hundredth."""
    inexact = 0
    for case in map(generate, SEEDS):
        for number, expected in enumerate(case.expected):
            written = np.flatnonzero(
                (expected.wide != case.buffers[number].astype(float)) & np.isfinite(expected.wide)
            )
            if not len(written):
                continue
            at = written[np.argsort(expected.radius[written])[len(written) * 9 // 10]]
            inexact += expected.radius[at] > 0
            wrong = [case.buffers[number][at]]
            if expected.dtype in ("float32", "float64"):
                wrong.append(expected.value[at] + max(abs(expected.value[at]), 1) / 100)
            for value in wrong:
                flats = [x.value.copy() for x in case.expected]
                flats[number][at] = value
                with pytest.raises(cases.Mismatch):
                    case.compare(flats)
    assert inexact


def test_a_write_to_a_guard_band_is_noticed():
    case = generate(0)
    flats = [x.value.copy() for x in case.expected]
    flats[-1][memory.GUARD - 1] = dtypes.convert(np.array(0), case.expected[-1].dtype)
    with pytest.raises(cases.Mismatch, match="outside its tensors"):
        case.compare(flats)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_workers_that_die_or_hang_are_replaced():
    def work(seed):
        if seed == 1:
            os._exit(7)
        time.sleep(60 * (seed == 2))
        return ("spoilt", False) if seed == 3 else (None, True)

    assert dict(workers.outcomes(work, range(5), jobs=1, timeout=2)) == {
        0: None,
        1: "the worker died with status 7",
        2: "no answer after 2 s",
        3: "spoilt",
        4: None,
    }

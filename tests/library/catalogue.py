"""Small calls that reach every kernel in the package, by a name such as `gemm.gemv.gemv-1`."""

import collections

from library import other_launches
from library.call import Call, name_of
from tilewright.ops.core.samples import HopperLaunch
from tilewright.ops.samples import SAMPLES

CALLS = {}
ON_HOPPER = set()

_counts = collections.Counter()
for _launch in [*(x for sample in SAMPLES.values() for x in sample.launches), *other_launches.LAUNCHES]:
    _kernel = name_of(_launch.kernel)
    _counts[_kernel] += 1
    CALLS[_name := f"{_kernel}-{_counts[_kernel]}"] = Call(
        _launch.kernel, *_launch.arguments, **_launch.constants
    )
    if isinstance(_launch, HopperLaunch):
        ON_HOPPER.add(_name)

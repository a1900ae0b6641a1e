"""Small calls that reach every kernel in the package, by a name such as `gemm.gemv.gemv-1`."""

import collections

from library.call import name_of
from library.calls import attention, dense, experts, lowbit, others, rows

_FAMILIES = attention, dense, experts, lowbit, others, rows

CALLS = {}
ON_HOPPER = set()

_counts = collections.Counter()
for _family in _FAMILIES:
    for _call in [*_family.ANYWHERE, *_family.ON_HOPPER]:
        _kernel = name_of(_call.kernel)
        _counts[_kernel] += 1
        CALLS[_name := f"{_kernel}-{_counts[_kernel]}"] = _call
        if _call in _family.ON_HOPPER:
            ON_HOPPER.add(_name)

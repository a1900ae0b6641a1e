"""What each chip lacks, from NVIDIA's tables and not from the compiler's own."""

import re

from shim.errors import Fault

_SHARED_KIB = {80: 163, 86: 99, 87: 163, 89: 99, 90: 227, 100: 227, 120: 99}
_HOPPER_ONLY = re.compile(
    r"wgmma\.|cp\.async\.bulk|setmaxnreg|stmatrix|barrier\.cluster|mapa\.|mbarrier\.try_wait|expect_tx"
    r"|mbarrier\.arrive\.shared\S* \S+ \[\S+\], |fence\.proxy\.async|fence\.mbarrier_init"
    r"|prefetch\.tensormap|griddepcontrol|(?:atom|red)\.\S*(?:bf16|v[24])|cp\.reduce"
)
_FLOAT8 = re.compile(r"(?:cvt|mma)\.\S*e(?:4m3|5m2)")


def _number(architecture):
    return int(re.search(r"\d+", architecture)[0])


def most_shared_bytes(architecture):
    return 1024 * _SHARED_KIB[_number(architecture)]


def check_features(architecture, source, functions):
    """Faults on Hopper's features anywhere else, and on instructions for 8-bit floats before sm_89."""
    if architecture == "sm_90a":
        return
    assembly = "\n".join(re.findall(r'\basm(?: volatile)?\("([^"]*)"', source))
    if found := _HOPPER_ONLY.search(assembly):
        raise Fault(f"{found[0]} is Hopper's, and this module is for {architecture}")
    if _number(architecture) < 89 and (found := _FLOAT8.search(assembly)):
        raise Fault(f"{found[0]} needs sm_89, and this module is for {architecture}")
    for function in functions:
        if function.maps or function.cluster > 1 or function.uses_pdl or function.min_registers:
            raise Fault(f"{function} is a launch for Hopper, and this module is for {architecture}")

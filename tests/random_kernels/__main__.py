"""Compares random kernels on some targets with NumPy. Exits with 1 if any seed fails."""

import argparse
import collections
import functools
import os
import re
import sys
import tempfile
import time
import traceback
from pathlib import Path

# Before NumPy loads: the workers already fill the cores.
os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")

import shim
import tilewright as tw
from random_kernels import cases, shrink, workers
from random_kernels.families import FAMILIES

_TARGETS = ("sim", "sim:sm_90a", "shim", "cpu", "cpu:avx2", "cpu:portable", "metal-shim", "nvrtc", "cuda")
_TARGETS += ("sim:sm_80", "shim:sm_80", "shim:sm_86", "shim:sm_89", "nvrtc:sm_80", "cuda:sm_80")
_MIXTURE = [*FAMILIES, *["general"] * 5, *["dots"] * 3]
_NOT_ON_METAL = "needs what Metal lacks"


def _parse():
    parser = argparse.ArgumentParser("python -m random_kernels", description=__doc__)
    parser.add_argument(
        "--target", choices=_TARGETS, nargs="+", default=["shim"], help="besides the simulator"
    )
    parser.add_argument(
        "--family", choices=FAMILIES, nargs="+", default=_MIXTURE, help="seeds take these in turn"
    )
    parser.add_argument("--count", type=int, default=100)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--seeds", type=int, nargs="+", help="these seeds, in place of a range")
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--timeout", type=float, default=30, help="seconds for one kernel")
    parser.add_argument(
        "--budget", type=float, default=float("inf"), help="seconds, after which to stop and report"
    )
    parser.add_argument("--show", type=int, metavar="SEED", help="print a seed's kernel and arguments")
    parser.add_argument("--shrink", type=int, metavar="SEED", help="print a failing seed's kernel, cut down")
    options = parser.parse_args()
    if min(options.count, options.jobs, options.timeout) <= 0 or options.first < 0:
        parser.error("--count, --jobs and --timeout must be positive, and --first must not be negative")
    return options


def _generate(options, seed):
    return cases.generate(seed, options.family[seed % len(options.family)])


def _check(options, targets, seed):
    stage = "numpy"
    try:
        case = _generate(options, seed)
        for stage in targets:
            case.check(stage)
    except Exception as error:
        if stage == "metal-shim" and sys.modules["metal_shim"].is_absent_feature(error):
            return _NOT_ON_METAL, True
        text = f"{stage}: {type(error).__name__}: {error}"
        if not isinstance(error, tw.Error | cases.Mismatch):
            frame = traceback.extract_tb(error.__traceback__)[-1]
            text += f"\n(raised at {Path(frame.filename).name}:{frame.lineno})"
        # After a fault on the GPU, the process's context is unusable.
        is_harmless = isinstance(error, cases.Mismatch | tw.CompileError | tw.ArgumentError)
        return text, is_harmless or not stage.startswith("cuda")
    return None, True


def _summarise(failures):
    kinds = collections.defaultdict(list)
    for seed, text in sorted(failures.items()):
        kind = re.sub(r"(?<=Mismatch).*|\S*\d\S*", "", text.partition("\n")[0])
        kinds[text.partition(" ")[0], kind].append(seed)
    for seeds in kinds.values():
        print(f"\nseeds {' '.join(map(str, seeds))}")
        for seed in seeds if "Mismatch" in failures[seeds[0]] else seeds[:1]:
            print(f"  {seed}: {failures[seed][:900]}".replace("\n", "\n    "))
    if failures:
        print("\n--show SEED prints a kernel, and --shrink SEED --target TARGET cuts it down. Keep --family.")


def _sweep(options):
    seeds = options.seeds or range(options.first, options.first + options.count)
    targets = list(dict.fromkeys(["sim", *options.target]))
    kinds = {target.partition(":")[0] for target in targets}
    if "cuda" in kinds:
        import torch  # noqa: F401  Once, for all the workers.
    if "shim" in kinds:
        shim.build.runtime()
    failures, done, refused, start = {}, 0, 0, time.monotonic()
    results = workers.outcomes(
        functools.partial(_check, options, targets), seeds, options.jobs, options.timeout
    )
    for done, (seed, failure) in enumerate(results, 1):
        elapsed = time.monotonic() - start
        if failure == _NOT_ON_METAL:
            refused += 1
        elif failure:
            failures[seed] = failure
        if done % max(len(seeds) // 10, 10) == 0:
            print(f"{done} of {len(seeds)} in {elapsed:.0f} s, {len(failures)} failed", flush=True)
        if elapsed > options.budget:
            results.close()
    _summarise(failures)
    if refused:
        print(f"\n{refused} kernels were refused for a feature that Metal lacks.")
    agreed = done - len(failures) - refused
    print(
        f"\n{agreed} of {len(seeds)} kernels agree with NumPy on {', '.join(targets)}; "
        f"{len(failures)} failed and {len(seeds) - done} did not run ({time.monotonic() - start:.0f} s)."
    )
    return 1 if failures else 3 if done < len(seeds) else 0


def main():
    options = _parse()
    with tempfile.TemporaryDirectory() as cache:
        os.environ["TILEWRIGHT_CACHE_DIR"] = cache
        if options.show is not None:
            print(_generate(options, options.show).listing())
        elif options.shrink is not None:
            case = shrink.shrink(_generate(options, options.shrink), options.target[0])
            print(case.listing(), flush=True)
            case.check(options.target[0])
            print("This seed does not fail.")
        else:
            return _sweep(options)
    return 0


sys.exit(main())

"""`@tw.autotune`: a kernel that picks a candidate when its call cache misses, so repeats cost no more."""

from __future__ import annotations

import dataclasses
import functools
import os
import types
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, overload

from tilewright import ir
from tilewright.language import nesting
from tilewright.passes.auto.chooser import MAX_TUNED
from tilewright.pickling import Recipe
from tilewright.runtime import call_cache, executors, records, side_effects
from tilewright.runtime.executors.cuda import Cuda
from tilewright.runtime.fingerprints import Fingerprint
from tilewright.runtime.jit import Kernel, auto_space, forcing, jit
from tilewright.runtime.launch import Launch
from tilewright.runtime.records import Record, TuningWarning
from tilewright.runtime.signature import Call, Signature
from tilewright.runtime.specialization import Specializations
from tilewright.tuning import shape_classes, space
from tilewright.tuning.space import Candidate, Grids, Settings, Tolerance

_OPEN = "<left to the autotuner>"  # the default of a tuned constant; a string, which guards compare quickly
_SCHEDULER_OPTIONS = [{"warps": [1, 2, 4, 8, 12, 16]}, {"stages": [2, 3, 4, 5, 6]}]


class _Config(NamedTuple):
    kernel: Kernel
    constants: dict[str, Any]


class _SearchSpace(NamedTuple):
    """The candidates for one call, by label. The first is the kernel's defaults."""

    call: Call
    executor: executors.Executor
    key: records.Key
    configs: dict[str, _Config]


class Tuned(Kernel):
    """A kernel marked `@tw.autotune`."""

    def __init__(
        self,
        specializations: Specializations,
        target: str | None,
        candidates: list[Candidate],
        settings: Settings,
    ) -> None:
        self._candidates, self._settings = candidates, settings
        self._tuned = dict.fromkeys(name for candidate in candidates for name in candidate)
        self._with_options = {specializations.options: Kernel(specializations, target)}
        self._forcing = functools.cache(
            functools.partial(forcing, self._with_options[specializations.options])
        )
        self._source: Fingerprint | None = None
        # The configs in the order in which a call tries them, for each shape class.
        self._rankings: dict[object, list[_Config]] = {}
        self._found: dict[records.Key, Record] = {}  # by this process, which may be unable to save them
        super().__init__(specializations, target)

    def tune(self, /, *args: Any, **kwargs: Any) -> Record:
        """Tunes for arguments like these, or goes on where tuning stopped. The arguments stay as they are."""
        return tune(self, args, kwargs)

    def on(self, target: str) -> Tuned:
        plain = super().on(target)
        if not isinstance(plain, Tuned):
            plain = self._retargeted[target] = Tuned(
                self._specializations, target, self._candidates, self._settings
            )
        return plain

    def _recipe(self, function: object) -> Recipe:
        make, arguments = super()._recipe(function)
        return make, (*arguments, self._candidates, self._settings)

    def _read_signature(self) -> None:
        super()._read_signature()
        # A copy with other defaults tells a constant that was left out from one that was passed.
        function = self._function
        copy = types.FunctionType(function.__code__, {}, None, function.__defaults__, function.__closure__)
        left = dict.fromkeys(self._tuned.keys() & self._signature.constants, _OPEN)
        copy.__annotations__ = function.__annotations__
        copy.__kwdefaults__ = (function.__kwdefaults__ or {}) | left
        self._signature = Signature(copy)

    def _read(self, args: Sequence[Any], constants: dict[str, Any]) -> Call:
        defaults = self._defaults()
        return super()._read(
            args, {name: defaults[name] if x is _OPEN else x for name, x in constants.items()}
        )

    def _defaults(self) -> Candidate:
        """What the kernel does untuned. A constant that has no default takes its first choice."""
        constants = self._signature.constants
        options = {
            n: x for n, x in dataclasses.asdict(self._specializations.options).items() if n not in constants
        }
        first = {name: x for candidate in reversed(self._candidates) for name, x in candidate.items()}
        known = first | options | (self._function.__kwdefaults__ or {})
        return {name: known[name] for name in self._tuned}

    def _resolve(self, given: Sequence[Any], constants: dict[str, Any]) -> Launch:
        """The best candidate that takes the call. A winner may assert what fails for some of its class."""
        side_effects.refuse_tracers(given, self._specializations.location)
        if self._source is None or self._source.captures.changed():
            self._refresh()
        ranking, is_final = self._ranking(given, constants)
        refusals: list[ir.Error] = []
        for kernel, own in ranking:
            try:
                launch = kernel._resolve(given, constants | own)
                launch.program(launch.parameters, launch.call.arrays)
            except (ir.ArgumentError, ir.CompileError) as error:
                refusals.append(error)
            else:
                launch.is_cacheable = is_final
                launch.size_bounds = (lambda n: (n, n)) if refusals else shape_classes.size_bounds
                return launch
        raise refusals[0]

    def _refresh(self) -> Fingerprint:
        self._rankings.clear()
        settings, options = self._settings, self._specializations.options
        # The reference is no part of a launch, so what it reads is not watched.
        reference = settings.reference and Fingerprint(settings.reference).digest
        self._source = Fingerprint(self._specializations.function, options, reference, settings.tolerance)
        return self._source

    def _ranking(self, given: Sequence[Any], constants: dict[str, Any]) -> tuple[list[_Config], bool]:
        """Tunes if it has to and may. Also says whether later calls should keep to the answer."""
        call = self._read(given, constants)
        name = self._shape_class(call, constants), self._executor(call.arrays), executors.is_debugging()
        if name in self._rankings:
            return self._rankings[name], True
        search_space = self._search_space(given, constants)
        record, is_final = None, True
        if search_space.key.device and not _why_not(search_space) and len(search_space.configs) > 1:
            record, is_final = self._record_for(search_space, given)
        labels = [label for label in record.ranking() if label in search_space.configs] if record else []
        default = next(iter(search_space.configs))
        if record and default in record.with_verdict(*records.FAULTS):
            if not labels:
                raise self._error(
                    f"{default} {record.trials[default]}, and no other candidate passed",
                    ir.ExecutionError,
                )
        elif default not in labels:
            labels.append(default)
        ranking = [search_space.configs[label] for label in labels]
        if is_final:
            self._rankings[name] = ranking
        return ranking, is_final

    def _record_for(self, search_space: _SearchSpace, given: Sequence[Any]) -> tuple[Record | None, bool]:
        record, may_tune = None, _may_tune_at_calls()
        try:
            record = self._found.get(search_space.key) or records.find(search_space.key)
        except records.NewerRecord as error:
            self._warn(f"runs untuned, because {error}")
            return None, True
        except records.DamagedRecord as error:
            if not may_tune:  # else the search says so
                self._warn(f"runs untuned, because {error}")
        if not may_tune or (record and record.winner and search_space.configs.keys() <= record.trials.keys()):
            return record, True
        if _is_capturing(search_space.executor):
            self._warn("cannot be tuned while a CUDA graph is captured. Call it once before the capture.")
            return record, False
        try:
            return self._search(search_space, given, self._settings, again=False, resume=False), True
        except ir.DeviceError as error:
            self._warn(f"could not be tuned: {error}")
            return record, True

    def _warn(self, text: str) -> None:
        warnings.warn(f"{self._function.__name__} {text}", TuningWarning, stacklevel=1)

    def _shape_class(self, call: Call, constants: dict[str, Any]) -> str:
        passed = {name: x for name, x in constants.items() if x is not _OPEN}
        return shape_classes.shape_class(call.names, call.arguments, passed)

    def _search_space(self, given: Sequence[Any], constants: dict[str, Any]) -> _SearchSpace:
        call, defaults = self._read(given, constants), self._defaults()
        executor, configs = self._executor(call.arrays), {}
        for candidate in ({}, *self._candidates) if self._candidates else ():
            free = {n: x for n, x in (defaults | candidate).items() if constants.get(n, _OPEN) is _OPEN}
            chosen = {name: x for name, x in free.items() if name not in constants}
            own = {name: x for name, x in free.items() if name in constants}
            configs[space.label(free)] = _Config(self._with(chosen), own)
        configs = configs or self._own_space(call, executor)
        name = f"{Path(self._function.__code__.co_filename).stem}.{self._function.__name__}"
        # A notebook's cells have a new file name in each session.
        name = name if os.path.isfile(self._function.__code__.co_filename) else self._function.__name__
        source = (self._source or self._refresh()).digest
        key = records.Key(
            records.device_name(executor) or "", name, self._shape_class(call, constants), source
        )
        return _SearchSpace(call, executor, key, configs)

    def _with(self, changes: Candidate) -> Kernel:
        function, options = self._specializations.function, self._specializations.options
        if (options := dataclasses.replace(options, **changes)) not in self._with_options:
            self._with_options[options] = Kernel(Specializations(function, options), self._target)
        return self._with_options[options]

    def _own_space(self, call: Call, executor: executors.Executor) -> dict[str, _Config]:
        """The compiler's: the tilings of `tw.auto`, or with fixed tiles the scheduler's options."""
        plain = self._with({})
        choices = auto_space(plain, call, executor.sm_count, executor.chip)[:MAX_TUNED]
        kernels = {"; ".join(map(str, choice)): self._forcing(choice) for choice in choices}
        if not choices and executor.chip.backend != "cpu":
            kernels = {space.label(x): self._with(x) for x in space.expanded(_SCHEDULER_OPTIONS, ())}
        return {label: _Config(kernel, {}) for label, kernel in ({"auto": plain} | kernels).items()}

    def _search(
        self, search_space: _SearchSpace, given: Sequence[Any], settings: Settings, **how: bool
    ) -> Record:
        from tilewright.tuning import job, search

        call, names = search_space.call, self._signature.names
        builders = {
            label: functools.partial(job.built, kernel, given, call.constants | own, search_space.executor)
            for label, (kernel, own) in search_space.configs.items()
        }
        if reference := settings.reference:
            passed = {n: x for n, x in call.constants.items() if n not in self._tuned}

            def with_copies(copies: dict[str, Any]) -> object:
                return reference(*map(functools.partial(nesting.mapped, copies.get), names, given), **passed)

            settings = dataclasses.replace(settings, reference=with_copies)
        originals = dict(zip(call.names, call.given, strict=True))
        work = job.Job(
            search_space.key, search_space.executor, self._target, call.arrays, originals, builders, settings
        )
        record = self._found[search_space.key] = search.run(work, **how)
        return record


def _may_tune_at_calls() -> bool:
    if (setting := os.environ.get("TILEWRIGHT_TUNE", "")) not in ("", "0", "1"):
        raise ir.ArgumentError(f"TILEWRIGHT_TUNE must be 0 or 1, not {setting!r}")
    return setting != "0" and not executors.is_debugging()


def _is_capturing(executor: executors.Executor) -> bool:
    return isinstance(executor, Cuda) and executor.gpu.is_capturing()


def _why_not(search_space: _SearchSpace) -> str | None:
    if not search_space.key.device:
        return "only the cuda and cpu targets can be tuned"
    if not any(x.reach[1] for x in search_space.call.arrays):
        return "no tensor has any elements"
    return None


def tune(
    kernel: Tuned, args: Sequence[Any], kwargs: dict[str, Any], *, again: bool = False, **changes: Any
) -> Record:
    """`changes` replace the kernel's settings for this search."""
    given, constants = kernel._complete(args, kwargs)
    kernel._refresh()
    search_space = kernel._search_space(given, constants)
    if _is_capturing(search_space.executor):
        raise kernel._error("a kernel cannot be tuned while a CUDA graph is captured")
    if reason := _why_not(search_space) or (executors.is_debugging() and "debug mode distorts times"):
        raise kernel._error(f"cannot tune {search_space.key.kernel}: {reason}")
    settings = dataclasses.replace(kernel._settings, **changes)
    record = kernel._search(search_space, given, settings, again=again, resume=True)
    kernel._rankings.clear()
    call_cache.clear_all()  # operators' too, which may have recorded the old choice
    return record


def with_candidates(kernel: Kernel, grids: Grids | None, settings: Settings | None = None) -> Tuned:
    settings = settings or (kernel._settings if isinstance(kernel, Tuned) else Settings())
    signature = kernel._signature
    try:
        candidates = [] if grids is None else space.expanded(grids, signature.constants)
    except ir.Error as error:
        raise kernel._error(error.message, hint=error.hint) from None
    for name in settings.tolerance if isinstance(settings.tolerance, Mapping) else ():
        if name not in signature.names:
            raise kernel._error(f"the tolerance names {name!r}, which is not one of the kernel's tensors")
    return Tuned(kernel._specializations, kernel._target, candidates, settings)


@overload
def autotune(function: Callable[..., None], /) -> Tuned: ...
@overload
def autotune(
    candidates: Grids | None = None,
    /,
    *,
    reference: Callable[..., object] | None = None,
    tolerance: Tolerance = None,
    budget: float = space.BUDGET,
    timeout: float = space.TIMEOUT,
) -> Callable[[Callable[..., None]], Tuned]: ...
def autotune(
    candidates: Any = None,
    /,
    *,
    reference: Callable[..., object] | None = None,
    tolerance: Tolerance = None,
    budget: float = space.BUDGET,
    timeout: float = space.TIMEOUT,
) -> Any:
    """Makes a kernel find its fastest constants and options, once for each device and class of shapes.

    `candidates` maps keyword-only parameters, and `warps`, `stages` or `cluster`, to lists of choices.
    Without it, the candidates are those that the compiler itself chooses among, as for `tw.auto`.
    A candidate must give the result of `reference`, or else that of the kernel's defaults, within
    `tolerance`. A search takes about `budget` seconds at most, and one run of a candidate `timeout`.
    """
    settings = Settings(reference, tolerance, budget, timeout)

    def mark(function: Callable[..., None]) -> Tuned:
        kernel = function if isinstance(function, Kernel) else jit(function)
        return with_candidates(kernel, None if callable(candidates) else candidates, settings)

    return mark(candidates) if callable(candidates) else mark

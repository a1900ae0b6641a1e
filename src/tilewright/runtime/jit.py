"""`@tw.jit`: from a call to a launch.

There are four ways, each longer than the last. A run of calls that differ only in their addresses repeats one
launch. A call like any earlier one finds its plan. One with new sizes or scalars gets a plan from a planner,
which then launches a run of such calls without making plans. Any other is read in full, finds or builds its
variant, and leaves a plan and a planner.
"""

from __future__ import annotations

import functools
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar, cast, overload

from tilewright import frontend, ir
from tilewright.backends.launching import Launcher, Sized
from tilewright.pickling import FunctionLike, Recipe
from tilewright.runtime import executors, overlaps, repeats, targets
from tilewright.runtime.arguments import Array
from tilewright.runtime.binding import Call, Signature
from tilewright.runtime.overlaps import Clash, Overlaps
from tilewright.runtime.planners import Plan, Planner, planner_for
from tilewright.runtime.readers import Kind, Numbers, reader_for
from tilewright.runtime.variants import Variant, Variants
from tilewright.runtime.watching import watchers

Function = TypeVar("Function", bound=Callable[..., Any])

_MOST_PLANS = 256

# For one kind of call: its plans, and a planner for each variant and set of overlaps that has served it.
Known = tuple[dict[Numbers, Plan], dict[tuple[Variant, Overlaps], Planner]]

# It may give a call a launcher of its own. It sees only calls that have no plan, so the others pay nothing.
Interceptor = Callable[[executors.Executor, Variant, list[ir.Number], list[Array]], Launcher | None]
interceptors: list[Interceptor] = []
_kernels: weakref.WeakSet[Kernel] = weakref.WeakSet()


class Kernel(FunctionLike):
    """A function marked `@tw.jit`. Calling it runs it where its tensors live."""

    def __init__(self, variants: Variants, target: str | None = None) -> None:
        self._function = variants.function.function
        functools.update_wrapper(self, self._function)
        self._variants = variants
        self._target = target
        self._repeat: repeats.Repeat
        self._loose_repeat: repeats.Repeat = repeats.never
        self._read_signature()
        self._known: dict[Kind, Known] = {}
        self._plan_count = 0
        self._latest_plan: Plan | None = None
        self._retargeted: dict[str, Kernel] = {}
        _kernels.add(self)

    def __call__(self, /, *args: Any, **kwargs: Any) -> None:
        # This runs on every launch, so it calls as little as it can.
        if watchers and (watcher := watchers.get(threading.get_ident())):
            return watcher(self, args, kwargs)
        if len(args) == self._plain_count and not kwargs and self._repeat(*args):
            return
        signature = self._signature
        given: Sequence[Any] = args
        constants: dict[str, Any] = kwargs
        if kwargs or len(args) != self._plain_count or signature.code is not self._function.__code__:
            given, constants = self._complete(args, kwargs)
            if self._repeat(*given, *constants.values()):
                return
        self._look_up(given, constants)

    def _look_up(self, given: Sequence[Any], constants: dict[str, Any]) -> Plan | None:
        """Launches, and returns the plan by which it did if that can serve again."""
        values = (*given, *constants.values()) if constants else given
        try:
            kind, numbers, pointers = reader_for(len(given), *map(type, values))(*values)
            known = self._known.get(kind)
        except (TypeError, RuntimeError):  # an argument that is no torch tensor or number, or a bad one
            kind, numbers, known = (), (), None
        if known is None:
            return self._plan_and_launch(given, constants, kind, numbers)
        plans, planners = known
        plan = plans.get(numbers)
        if plan and overlaps.overlapping(plan.clashes, pointers) == plan.shared and not plan.is_stale():
            if plan is self._latest_plan and not plan.shared:
                plan.repeat = plan.repeat or repeats.repeat_of(
                    values, plan.clashes, plan.is_stale, plan.launcher
                )
                self._repeat = plan.repeat
            elif self._repeat is self._loose_repeat:
                self._repeat = repeats.never
            self._latest_plan = plan
        else:
            for planner in () if interceptors else planners.values():
                if plan := planner.plan(numbers, pointers):
                    break
            else:
                return self._plan_and_launch(given, constants, kind, numbers)
            self._keep(plans, numbers, plan)
            planner.repeat = planner.repeat or repeats.loose_repeat_of(values, len(given), planner.launch)
            self._repeat = self._loose_repeat = planner.repeat
        plan.launcher(pointers)
        return plan

    def _keep(self, plans: dict[Numbers, Plan], numbers: Numbers, plan: Plan) -> None:
        self._plan_count += 1
        if self._plan_count > _MOST_PLANS:
            self._plan_count = 1
            for others, _ in list(self._known.values()):
                others.clear()
        plans[numbers] = plan

    def on(self, target: str) -> Kernel:
        """The same kernel, run on a named target: "sim", "sim:sm_90a", "cuda", ..."""
        if not isinstance(target, str) or target not in self._retargeted:
            targets.check_name(target)
            self._retargeted[target] = Kernel(self._variants, target)
        return self._retargeted[target]

    def compile(self, /, *args: Any, target: str = "sm_90a", **kwargs: Any) -> executors.Compiled:
        """Compiles for arguments like these, without a GPU. Tensors may be on any device, `meta` too."""
        return targets.compile_for(specialise(self, args, kwargs), target)

    def __repr__(self) -> str:
        return f"<kernel {self._function.__name__}>"

    def _recipe(self, function: object) -> Recipe:
        return _unpickled, (type(self), function, self._variants.options, self._target)

    def _error(self, message: str, kind: type[ir.Error] = ir.ArgumentError, hint: str = "") -> ir.Error:
        source = self._variants.function.source
        return kind(message, source.location(source.tree, None), hint=hint)

    def _read_signature(self) -> None:
        self._signature = Signature(self._function)
        # A call with this many positional arguments needs no defaults filled in.
        self._plain_count = -1 if self._signature.constants else len(self._signature.names)
        self._repeat = repeats.never

    def _complete(self, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Sequence[Any], dict[str, Any]]:
        if self._signature.code is not self._function.__code__:  # a reloader swapped the body
            self._read_signature()
        try:
            return self._signature.complete(args, kwargs)
        except TypeError as error:
            raise self._refusal(error) from None

    def _read(self, args: Sequence[Any], constants: dict[str, Any]) -> Call:
        try:
            if self._signature.is_variadic:
                raise TypeError
            return self._signature.read(args, constants)
        except TypeError as error:
            raise self._refusal(error) from None

    def _refusal(self, reason: TypeError) -> ir.Error:
        if self._signature.is_variadic:
            return self._error("a kernel cannot take *args or **kwargs", ir.CompileError)
        return self._error(f"{self._function.__name__}: {reason}")

    def _select(self, call: Call, parameters: list[ir.Number]) -> tuple[Variant, list[Clash], Overlaps]:
        """The specialisation for a call. Which of its arrays overlap is part of it."""
        variant = self._variants.select(self._signature.names, call, parameters)
        for i in variant.written:
            array = call.arrays[i]
            if not array.writable:
                raise self._error(f"the kernel writes '{array.name}', which is read-only")
            if array.layout.repeats_elements():
                raise self._error(
                    f"the kernel writes '{array.name}', which repeats elements "
                    f"(shape {array.shape}, strides {array.strides})"
                )
        clashes = overlaps.clashes(call.arrays, variant.pairs_at_risk)
        shared = overlaps.overlapping(clashes, call.pointers)
        if shared:  # meta tensors have no addresses, so they only seem to overlap
            shared = tuple(pair for pair in shared if all(call.arrays[i].device != "meta" for i in pair))
            variant = self._variants.select(self._signature.names, call, parameters, shared)
        return variant, clashes, shared

    def _executor(self, arrays: Sequence[Array]) -> executors.Executor:
        device = arrays[0].device if arrays else None
        for array in arrays:
            if array.device != device:
                places = ", ".join(f"'{array.name}' is on {array.device}" for array in arrays)
                raise self._error(f"the tensors are on different devices: {places}")
        try:
            return targets.executor(self._target, device)
        except ir.Error as error:
            raise self._error(error.message, type(error), error.hint) from None

    def _plan_and_launch(
        self, given: Sequence[Any], constants: dict[str, Any], kind: Kind, numbers: Numbers
    ) -> Plan | None:
        """`kind` is empty for a call that has to be read in full each time."""
        call = self._read(given, constants)
        executor = self._executor(call.arrays)
        parameters = [executor.sm_count, *call.slots]
        variant, clashes, shared = self._select(call, parameters)
        if interceptors and (own := interceptors[0](executor, variant, parameters, call.arrays)):
            launcher, kind = own, ()
        else:
            program = variant.program(executor)
            launcher = program(parameters, call.arrays)
        plan = None
        # A launcher that holds this call's tensors cannot serve another.
        if kind and (not call.arrays or call.arrays[0].tensor is None):
            plans, planners = self._known.get(kind, ({}, {}))
            if isinstance(program, Sized) and (variant, shared) not in planners:
                # A new dict, since another thread may be walking the old one.
                planners = {key: old for key, old in planners.items() if not key[0].captures.changed()}
                planners[variant, shared] = planner_for(
                    given, call, variant, shared, program, executor.sm_count
                )
            self._known[kind] = plans, planners
            plan = Plan(variant.captures.changed, clashes, shared, launcher)
            self._keep(plans, numbers, plan)
        launcher(call.pointers)
        if not kind and any(array.loan is not None for array in call.arrays):
            executor.synchronize()  # the library that lent the array does not know our stream
        return plan


def _unpickled(kind: type[Kernel], function: Callable[..., None], options: ir.Options, *rest: Any) -> Kernel:
    return kind(Variants(frontend.Helper(function), options), *rest)


@contextmanager
def intercepted(interceptor: Interceptor) -> Iterator[None]:
    """Shows calls to `interceptor`. Once it declines one, others like it go by that one's plan."""
    interceptors.append(interceptor)
    for kernel in list(_kernels):
        kernel._known.clear()
        kernel._repeat = repeats.never
    try:
        yield
    finally:
        interceptors.remove(interceptor)


def complete(
    kernel: Kernel, args: Sequence[Any], kwargs: dict[str, Any]
) -> tuple[Sequence[Any], dict[str, Any]]:
    """A call's run-time arguments in order, and its constants."""
    return kernel._complete(args, kwargs)


def launch(kernel: Kernel, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Sequence[Any], Plan | None]:
    """Calls a kernel, watched or not. Gives its run-time arguments in order, and its plan if it has one."""
    given, constants = kernel._complete(args, kwargs)
    kernel._latest_plan = None  # the caller will repeat the launch itself
    return given, kernel._look_up(given, constants)


def resolve(
    kernel: Kernel, given: Sequence[Any], constants: dict[str, Any]
) -> tuple[Call, Variant, executors.Executor]:
    """How a completed call is read, and what runs it. It launches nothing."""
    call = kernel._read(given, constants)
    executor = kernel._executor(call.arrays)
    return call, kernel._select(call, [executor.sm_count, *call.slots])[0], executor


def specialise(kernel: Kernel, args: Sequence[Any], kwargs: dict[str, Any]) -> ir.Kernel:
    """The IR of a kernel for arguments like these."""
    call = kernel._read(*kernel._complete(args, kwargs))
    variant, _, _ = kernel._select(call, [targets.NOMINAL_SM_COUNT, *call.slots])
    return variant.kernel


@overload
def jit(function: Callable[..., None], /) -> Kernel: ...
@overload
def jit(
    *, warps: int | None = None, stages: int | None = None, cluster: int | None = None
) -> Callable[[Callable[..., None]], Kernel]: ...
def jit(
    function: Any = None,
    /,
    *,
    warps: int | None = None,
    stages: int | None = None,
    cluster: int | None = None,
) -> Any:
    """Marks a function as a kernel. Its keyword-only parameters are compile-time constants.

    The options override the scheduler for the kernel's `parallel` loops: how many warps compute a tile,
    how many stages feed a product, and how many blocks share its operands.
    """
    for name, given, most in (("warps", warps, 32), ("stages", stages, 32), ("cluster", cluster, 8)):
        if given is not None and not (type(given) is int and 1 <= given <= most):
            raise ir.CompileError(f"{name} must be an integer from 1 to {most}, not {given!r}")

    def mark(function: Any) -> Kernel:
        helper = function._variants.function if isinstance(function, Kernel) else frontend.Helper(function)
        return Kernel(Variants(helper, ir.Options(warps, stages, cluster)))

    return mark if function is None else mark(function)


def inline(function: Function) -> Function:
    """Marks a helper that kernels may call. Outside a kernel it stays the plain function.

    Given a kernel, it makes a helper of that kernel's body, without its options or tuning.
    """
    body = function._function if isinstance(function, Kernel) else function
    return cast(Function, frontend.Helper(body))

"""Turns a script into a function that tests a call, allocates and launches, in straight-line code."""

import enum
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad, profiler

from tilewright.backends.launching import Replayer
from tilewright.ops.plans import symbols
from tilewright.ops.plans.eager import SIMPLE_TYPES
from tilewright.ops.plans.forms import Place
from tilewright.ops.plans.geometry import Geometry
from tilewright.ops.plans.scripts import Allocate, Delegate, Launch, Script, View, Zero
from tilewright.runtime import jit, repeats
from tilewright.runtime.executors import debug_setting

Replay = Callable[..., Any]  # takes all of a call's values in order; gives its result, or else MISS
MISS = object()

_guards: Any = torch._C._dynamo.guards
_SCOPE: dict[str, Any] = {
    "MISS": MISS,
    "is_traced": torch.compiler.is_dynamo_compiling,
    "has_mode": torch._C._is_torch_function_mode_enabled,
    "profiler": profiler,
    "forward_ad": forward_ad,
    "interceptors": jit.interceptors,
    "debug_setting": debug_setting,
    "increment_version": torch._C._increment_version,
}


def never(*values: Any) -> Any:
    return MISS


def can_compare(x: Any) -> bool:
    """Whether a replay can tell that an argument which is no tensor is the same as before."""
    if type(x) in (tuple, list, torch.Size):
        return all(type(item) is int for item in x)
    return type(x) in SIMPLE_TYPES or isinstance(x, enum.Enum)


def replay_of(script: Script, values: Sequence[Any], result: Any) -> Replay:
    """For calls like the one that had these values and this result, under the same settings of torch."""
    return _Writer(script, values).write(result)


class _Writer:
    """Numbers and objects go in by name, so scripts that differ only in their sizes share their code."""

    def __init__(self, script: Script, values: Sequence[Any]) -> None:
        self._script, self._values = script, values
        self._scope = dict(_SCOPE)
        firsts = {id(x): f"x{i}" for i, x in reversed(list(enumerate(values))) if isinstance(x, Tensor)}
        self._given = len(firsts)
        self._tensors = [firsts.get(id(x), f"t{root}") for root, x in enumerate(script.roots)]  # their names

    def write(self, result: Any) -> Replay:
        script = self._script
        # A result that covers its allocation is allocated in its own shape, which saves making a view.
        whole, forms = dict(enumerate(script.roots)), dict(enumerate(script.geometries))
        results = [pair for pair in script.results if pair]
        for x, (root, offset, form) in results:
            is_alone = [p.root for _, p in results].count(root) == 1
            if x is not whole[root] and is_alone and not offset and _covers(form, forms[root]):
                whole[root], forms[root] = x, form
        # A delegate tests the addresses itself.
        addressed = () if any(isinstance(step, Delegate) for step in script.steps) else range(self._given)
        fits = ["True", *map(self._like_the_address, addressed)]
        body = [f"increment_version([{self._tensors[root]}])" for root in sorted(script.mutated)]
        for step in script.steps:
            if isinstance(step, Allocate):
                allocation = self._allocation(whole[step.root], forms[step.root])
                body += f"t{step.root} = {allocation}", self._address(step.root)
            elif isinstance(step, Delegate):
                body.append(self._delegation(step))
            elif isinstance(step, Zero):
                body.append(f"{self._tensors[step.root]}.zero_()")
            else:
                fits += self._still_serves(step)
                body += self._launch(step)
        items = [self._result(*pair, whole) if pair else "None" for pair in script.results]
        if isinstance(result, (tuple, list)):
            items = [f"{self._name(getattr(result, '_make', type(result)))}([{', '.join(items)}])"]
        work = [
            *map(self._address, addressed),
            f"if not ({' and '.join(fits)}): return MISS",
            *body,
            f"return {items[0]}",
        ]
        # Only now is it known which sizes are still free.
        given = symbols.settled(script.geometries[: self._given])
        lines = [
            f"def replay({', '.join(f'x{i}' for i in range(len(self._values)))}):",
            f"if not ({' and '.join(self._like_the_values(given))}): return MISS",
            *self._free_sizes(given),
            *script.trace.code(work, "return MISS"),
            *work,
        ]
        self._scope |= script.trace.scope
        exec(_compiled("\n    ".join(lines)), self._scope)
        replay: Replay = self._scope.pop("replay")
        return replay

    def _name(self, value: Any) -> str:
        """An expression for anything."""
        if isinstance(value, symbols.Size):
            return symbols.spelled(value)
        if type(value) is tuple and symbols.has_sizes(value):
            return f"({''.join(f'{self._name(item)}, ' for item in value)})"
        name = f"c{len(self._scope)}"
        self._scope[name] = value
        return name

    def _like_the_values(self, given: list[Geometry]) -> list[str]:
        firsts: dict[int, str] = {}
        alike = []
        for i, x in enumerate(self._values):
            if isinstance(x, Tensor):
                if firsts.setdefault(id(x), f"x{i}") != f"x{i}":
                    alike.append(f"x{i} is {firsts[id(x)]}")
            elif x is None or isinstance(x, (bool, enum.Enum, torch.dtype)):
                alike.append(f"x{i} is {self._name(x)}")
            elif type(x) is float and (not x or x != x):
                alike.append(f"type(x{i}) is float and x{i}.hex() == {self._name(x.hex())}")
            else:
                old = self._name(list(x) if type(x) is list else x)
                alike.append(f"type(x{i}) is {self._name(type(x))} and x{i} == {old}")
        sizes, strides = (
            [[n if isinstance(n, int) else None for n in form[part]] for form in given] for part in (0, 1)
        )
        matches = self._name(repeats.matcher(self._script.roots[: self._given], sizes, strides))
        return [
            "not is_traced()",
            f"{matches}({', '.join(firsts.values())})",
            *alike,
            f"{self._name(_guards.GlobalStateGuard().check)}()",  # grad mode, autocast, TF32 and the like
            "not (has_mode() or profiler._is_profiler_enabled or interceptors)",
            "forward_ad._current_level < 0",
            f"debug_setting() is {self._name(debug_setting())}",
        ]

    def _free_sizes(self, given: list[Geometry]) -> list[str]:
        """Lines that read each unknown where it first stands alone, and test what is made of it elsewhere."""
        lines, tests, read = [], list[str](), set()
        for tensor, form in zip(self._tensors, given, strict=False):
            for numbers, attribute in ((form.shape, "shape"), (form.strides, "stride()")):
                names = []
                for n in numbers:
                    name = text = "_" if isinstance(n, int) else symbols.spelled(n)
                    if text != "_" and (text in read or not text.isalnum()):
                        name = f"m{len(tests)}"
                        tests.append(f"{name} != {text}")
                    read.add(name)
                    names.append(name)
                if set(names) - {"_"}:
                    lines.append(f"[{', '.join(names)}] = {tensor}.{attribute}")
        return lines + [f"if {' or '.join(tests)}: return MISS"] * bool(tests)

    def _address(self, root: int) -> str:
        return f"p{root} = {self._tensors[root]}.data_ptr()"

    def _like_the_address(self, root: int) -> str:
        x = self._script.roots[root]
        return f"p{root} and p{root} & 15 == {x.data_ptr() & 15}" if x.numel() else "True"

    def _allocation(self, x: Tensor, geometry: Any) -> str:
        form = f"{self._name(geometry.shape)}, {self._name(geometry.strides)}"
        # Inductor's allocators take a third of the time, but know no other GPU and do not fill with NaN.
        quick = getattr(_guards, f"_empty_strided_{x.device.type}", None)
        usual = functools.partial(torch.empty_strided, dtype=x.dtype, device=x.device)
        text = f"{self._name(usual)}({form})"
        if quick is None or torch.are_deterministic_algorithms_enabled():
            return text
        quickly = f"{self._name(quick)}({form}, {self._name(x.dtype)})"
        if x.is_cuda and torch.cuda.device_count() > 1:
            return f"{quickly} if {self._name(torch._C._cuda_getDevice)}() == {x.device.index} else {text}"
        return quickly

    def _pointer(self, place: Place) -> str:
        is_moved = isinstance(place.offset, symbols.Size) or place.offset
        return f"p{place.root} + {self._name(place.offset)}" if is_moved else f"p{place.root}"

    def _still_serves(self, step: Launch) -> list[str]:
        plan, conditions = step.plan, []
        for i, j, low, high in (step.reading or plan).clashes:
            a, b = step.places[i], step.places[j]
            if a.root == b.root:
                _ = low < b.offset - a.offset < high  # leaves a guard, if any of them is symbolic
            elif max(a.root, b.root) < self._given:
                distance = f"{self._pointer(b)} - ({self._pointer(a)})"
                meet = f"{self._name(low)} < {distance} < {self._name(high)}"
                conditions.append(meet if (i, j) in plan.shared else f"not {meet}")
        return conditions if step.is_ours else [*conditions, f"not {self._name(plan.is_stale)}()"]

    def _launch(self, step: Launch) -> list[str]:
        launcher, pointers = step.plan.launcher, ", ".join(map(self._pointer, step.places))
        if step.reading:
            program, parameters, _ = step.reading
            lines = program.write(parameters, list(map(self._pointer, step.places)), self._name)
            usual = f"{self._name(program.prepare)}({self._name(tuple(parameters))})([{pointers}])"
            return [usual] if lines is None else lines
        call = f"{self._name(launcher)}([{pointers}])"
        if not isinstance(launcher, Replayer):
            return [call]
        start = f"{self._name(launcher.recent.get)}(({self._name(launcher.stream)}(), {pointers}))"
        return [f"start = {start}", f"if start is None or start(): {call}"]

    def _delegation(self, step: Delegate) -> str:
        def argument(x: Any) -> str:
            if isinstance(x, View):
                return f"{self._name(x.function)}({self._tensors[x.root]})"
            return self._tensors[x.root] if isinstance(x, Place) else self._name(x)

        roots = step.roots
        results = f"t{roots}" if isinstance(roots, int) else f"[{', '.join(f't{root}' for root in roots)}]"
        return f"{results} = {self._name(step.function)}({', '.join(map(argument, step.arguments))})"

    def _result(self, x: Tensor, place: Place, whole: dict[int, Tensor]) -> str:
        root = self._tensors[place.root]
        if x is whole[place.root] or place.geometry is None:
            return root
        view = place.geometry.shape, place.geometry.strides, place.offset // x.itemsize
        return f"{root}.as_strided({', '.join(map(self._name, view))})"


def _covers(view: Any, root: Any) -> bool:
    """Whether both hold each byte of the root's memory once."""
    return bool(view.numel == root.numel and view.is_dense() and root.is_dense())


@functools.lru_cache(maxsize=256)
def _compiled(source: str) -> Any:
    return compile(source, "<replay>", "exec")

"""Writes a kernel's entry for the call cache. One entry serves a specialisation at any sizes and scalars."""

from __future__ import annotations

import math
from typing import Any

import torch

from tilewright import torch_internals
from tilewright.backends.launching import CacheableProgram, recent_launches
from tilewright.ir.facts import SMALL
from tilewright.language.nesting import is_nested
from tilewright.runtime import aliasing, side_effects
from tilewright.runtime.arguments import Array
from tilewright.runtime.call_cache import Entry, Values
from tilewright.runtime.call_cache.codegen import EntryWriter, items, require
from tilewright.runtime.launch import Launch
from tilewright.runtime.tensor_spec import UNIT, VECTOR_BYTES, TensorSpec

MAX_PREPARED = 256  # combinations of sizes and scalars, for one entry
_MAX_PAIRED = 32  # arrays; for more, sorting their addresses is quicker than testing each pair

# Every kernel call asks, and now that torch is imported it can ask torch directly.
side_effects.is_dynamo_compiling = torch.compiler.is_dynamo_compiling

# `last` and each value of `prepared` hold what follows from one combination. Many never come again, so one is
# prepared only when it does. A guard on its very sizes, which spares reading them, is made when it comes
# twice running. A launch that the launcher still remembers had these addresses, so their guards have passed.
_SOURCE = """\
global last
is_same, launcher, stream, recent, {state} = last
if not ({same_scalars}is_same({tensors})):
    if not {tensors_match}: return MISS
    numbers = {numbers}
    found = prepared.get(numbers)
    if not found:
        {unpacked} = numbers
        {size_guards}
        parameters = [{parameters}]
        if not serves(parameters): return MISS
        if found is None:
            if len(prepared) >= {max_prepared}: prepared.clear()
            prepared[numbers] = ()
            {state}, {pointers} = {new_state}, {addresses}
            {address_guards}
            {before_writing}
            return launch_once(parameters, [{pointers}])
        stream, recent = recent_launches(launcher := prepare(parameters))
        found = prepared[numbers] = never, launcher, stream, recent, {new_state}
    elif found is last:
        found = prepared[numbers] = tensor_guard([{tensors}]), *found[1:]
    _, launcher, stream, recent, {state} = last = found
key = stream(), {addresses}
start = recent(key)
if start is None:
    _, {pointers} = key
    {address_guards}
{before_writing}
if start is None or start(): launcher([*key[1:]])"""


def entry_for(launch: Launch, values: Values) -> Entry | None:
    """`values` are the run-time arguments and then the constants. Only torch tensors and numbers qualify."""
    program, plain = launch.program, (int, float, bool, type(None))
    if not all(isinstance(x, torch.Tensor) or type(x) in plain for x in launch.given):
        return None
    if not isinstance(program, CacheableProgram):
        return None
    entry = _KernelWriter(launch, (*launch.given, *values[len(values) - len(launch.call.constants) :])).write(
        program
    )
    return _flattening(entry, values, len(launch.call.outlines)) if launch.call.outlines else entry


def _flattening(entry: Entry, values: Values, count: int) -> Entry:
    """Hands `entry` the items of the tuples and lists among the first `count` values."""
    writer = EntryWriter((None,) * len(values))

    def spread(text: str, x: Any) -> list[str]:
        if not is_nested(x):
            return [text]
        writer.guard(f"type({text}) is {writer.name(type(x))}", f"len({text}) == {len(x)}")
        if not any(map(is_nested, x)):
            return [f"*{text}"]
        return [part for i, item in enumerate(x) for part in spread(f"{text}[{i}]", item)]

    parts = [part for i, x in enumerate(values) for part in spread(f"x{i}", x if i < count else None)]
    return writer.finish([f"return {writer.name(entry)}({items(parts)})"])


class _KernelWriter(EntryWriter):
    def __init__(self, launch: Launch, values: Values) -> None:
        super().__init__(values)
        self._launch = launch
        self._numbers: dict[str, str] = {}  # what is read of a new call, and the names that it is given
        self._parameters = [str(launch.executor.sm_count)]
        self._size_guards: list[str] = []
        self._address_guards: list[str] = []
        self._arrays: list[str] = []
        self._state: dict[str, str] = {}  # the scalars and the arrays' lengths in bytes
        self._same_scalars = ""

    def write(self, program: CacheableProgram) -> Entry:
        launch, specialization = self._launch, self._launch.specialization
        for i, raw in enumerate(self.values):
            if i >= len(launch.given) or raw is None:
                self.guard(self.equals(f"x{i}", raw))
            elif isinstance(argument := launch.call.arguments[i], Array):
                self._array(f"x{i}", argument)
            else:
                self._scalar(f"x{i}", raw, argument)
        self._guard_overlaps()
        written = [self._arrays[i] for i in specialization.written]
        if any(self.values[int(name[1:])].requires_grad for name in written):
            self.guard(f"not {self.name(torch.is_grad_enabled)}()")
        self.guard(torch_internals.no_tangent_guard(self.name, written))
        # The tensor guard notices torch's other tracers by their dispatch keys.
        traced = torch_internals.has_dispatch_mode, side_effects.torch_tracer
        self.guard("not ({}() and {}())".format(*map(self.name, traced)))
        self.guard(f"not {self.name(specialization.captures.changed)}()")

        # A specialisation treats sizes and strides of 0 and 1 apart, so only the others are left free.
        forms = [(x.shape, x.stride()) for x in self.tensors.values()]
        free = ([[n if n <= 1 else None for n in form[part]] for form in forms] for part in (0, 1))
        self.scope |= {
            "last": (_never, *[None] * (3 + len(self._state))),
            "prepared": {},
            "never": _never,
            "serves": specialization.serves,
            "prepare": program.prepare,
            "launch_once": program.launch_once
            or (lambda parameters, pointers: program.prepare(parameters)(pointers)),
            "recent_launches": recent_launches,
            "tensor_guard": torch_internals.tensor_guard,
        }
        source = _SOURCE.format(
            state=", ".join(self._state),
            new_state=", ".join(self._state.values()),
            same_scalars=self._same_scalars,
            tensors=", ".join(self.tensors),
            tensors_match=self.tensors_match(*free),
            numbers=items(self._numbers),
            unpacked=items(self._numbers.values()),
            size_guards=require(self._size_guards),
            parameters=", ".join(self._parameters),
            max_prepared=MAX_PREPARED,
            addresses=", ".join(f"{x}.data_ptr()" for x in self._arrays),
            pointers=", ".join(f"p{i}" for i in range(len(self._arrays))),
            address_guards=require(self._address_guards),
            before_writing=self.before_writing(written),
        )
        return self.finish(source.splitlines())

    def _guard_overlaps(self) -> None:
        launch, arrays = self._launch, self._launch.call.arrays
        if len(arrays) <= _MAX_PAIRED:
            for i, j, _, _ in launch.alias_ranges:
                is_apart = (i, j) not in launch.aliased
                self._address_guards.append(f"{'not' if is_apart else ''} -end{j} < p{j} - p{i} < end{i}")
            return
        pointers = items(f"p{i}" for i in range(len(arrays)))
        reaches = items(f"(0, end{i})" if x.reach[1] else "(0, 0)" for i, x in enumerate(arrays))
        find, written = self.name(aliasing.aliased_pairs), self.name(set(launch.specialization.written))
        self._address_guards.append(
            f"{find}({pointers}, {reaches}, {written}) == {self.name(launch.aliased)}"
        )

    def _scalar(self, x: str, raw: Any, converted: Any) -> None:
        self.guard(f"type({x}) is {self.name(type(raw))}")
        self._state[f"last_{x}"] = x
        self._parameters.append(x if type(raw) is type(converted) else f"float({x})")
        if type(raw) is float:  # the two zeros are equal, and their texts are not
            self._numbers[f"{x} or repr({x})"] = "_"
            self._same_scalars += f"({x} is last_{x} or {x} == last_{x} != 0) and "
            return
        self._numbers[x] = "_"
        self._same_scalars += f"{x} == last_{x} and "
        is_small = abs(raw) <= SMALL
        self._size_guards.append(f"abs({x}) <= {SMALL}" if is_small else f"{SMALL} < abs({x}) < {1 << 63}")

    def _array(self, x: str, array: Array) -> None:
        """Guards all that the array's traits can depend on: how its numbers compare with 1, and alignment."""
        place, spec, itemsize = len(self._arrays), array.spec, array.dtype.itemsize
        rank, vector = len(spec.shape), VECTOR_BYTES // itemsize
        self._arrays.append(x)
        n = [f"n{place}_{axis}" if size > 1 else str(size) for axis, size in enumerate(spec.shape)]
        s = [f"s{place}_{axis}" if stride > 1 else str(stride) for axis, stride in enumerate(spec.strides)]
        for read, names in ((f"{x}.shape", n), (f"{x}.stride()", s)):
            if not all(name.isdigit() for name in names):
                self._numbers[read] = items("_" if name.isdigit() else name for name in names)
        guards, slots, covered, nested = self._size_guards, list(map(str, spec.slots)), "0", []
        for axis in sorted(range(rank), key=spec.strides.__getitem__):
            size, stride = spec.shape[axis], spec.strides[axis]
            if stride > 1:
                guards.append(f"{s[axis]} > 1")
            if size > 1:
                low, high = self._bounds(size)
                text, number = (n[axis], size) if spec.traits[2 + axis] & UNIT else (s[axis], stride)
                guards.append(f"{self.name(low)} <= {n[axis]} <= {self.name(high)}")
                guards.append(f"{'' if number % vector else 'not'} {text} % {vector}")
                slots[axis], slots[rank + axis] = n[axis], s[axis]
                nested.append(f"{s[axis]} > {covered}")
                covered += f" + ({n[axis]} - 1) * {s[axis]}"
        self._parameters += slots
        self._state[f"end{place}"] = f"(1 + {covered}) * {itemsize}"
        if place in self._launch.specialization.written and nested:
            general = f"{self.name(TensorSpec)}({self.name(spec.dtype)}, {x}.shape, {x}.stride())"
            guards.append(f"({' and '.join(nested)} or not {general}.repeats_elements())")
        p = f"p{place}"
        if array.pointer % VECTOR_BYTES:
            self._address_guards.append(f"{p} % {VECTOR_BYTES} and not {p} % {itemsize}")
        else:
            is_aligned = f"{p} and not {p} & {VECTOR_BYTES - 1}"
            self._address_guards.append(is_aligned if array.pointer else f"not {p}")

    def _bounds(self, size: int) -> tuple[float, float]:
        low, high = (2, SMALL) if size <= SMALL else (SMALL + 1, math.inf)
        least, most = self._launch.size_bounds(size) if self._launch.size_bounds else (low, high)
        return max(low, least), min(high, most)


def _never(*tensors: object) -> bool:
    return False

"""Launches a compiled module."""

from __future__ import annotations

import ctypes
import functools
import struct
from collections.abc import Callable, Sequence
from ctypes import byref, c_char_p

from tilewright import ir
from tilewright.backends import host
from tilewright.backends.cuda import reports
from tilewright.backends.cuda.driver import Device, check
from tilewright.backends.cuda.module import Function, Module
from tilewright.backends.launching import Launcher, Spell

MAX_BLOCKS = (1 << 31) - 1
MAX_CACHED = 256
# CUlaunchConfig: the number of blocks, the rest of the grid and the block, the stream, and the attributes.
_BLOCK, _ATTRIBUTES = struct.Struct("<6I4x"), struct.Struct("<QI4x")
_LAUNCH_CONFIG = struct.Struct(f"<I{_BLOCK.size}sQ{_ATTRIBUTES.size}s").pack
# The CUlaunchAttribute for programmatic dependent launch.
_PDL = ctypes.create_string_buffer(struct.pack("<I4xI60x", 6, 1))


class Program:
    """A module, loaded on a device."""

    def __init__(self, module: Module, cubin: bytes, device: Device) -> None:
        self._module = module
        self._device = device
        self._plan = host.load(module.host)
        handles = device.load(cubin, module.functions) if module.functions else []
        self._functions = [
            _LoadedFunction(device, *pair) for pair in zip(module.functions, handles, strict=True)
        ]

    def prepare(self, parameters: Sequence[ir.Number]) -> Launcher:
        """A function that runs the kernel with these sizes and scalars, on tensors at any addresses."""
        return self._launcher(self._plan(parameters))

    def launch_once(self, parameters: Sequence[ir.Number], pointers: list[int]) -> None:
        plan = self._plan(parameters)
        if plan.workspaces or self._module.sites:
            return self._launcher(plan)(pointers)
        for launch in self._launches(plan):
            function = self._functions[launch.function]
            function.start(launch.blocks, function.arguments(launch, pointers))

    def _launcher(self, plan: host.Plan) -> Launcher:
        steps = [_PreparedLaunch(self._functions[x.function], x) for x in self._launches(plan)]
        if len(steps) == 1 and not plan.workspaces and not self._module.sites:
            return steps[0]
        return functools.partial(self._run, plan, steps)

    def write(
        self, parameters: Sequence[ir.Number], pointers: Sequence[str], spell: Spell
    ) -> list[str] | None:
        """The same launches as lines of Python; see `launching.CacheableProgram`."""
        if self._module.sites:
            return None
        plan, lines = self._plan(parameters), []
        if plan.workspaces:
            lines.append(f"base, owner = {spell(self._device.allocate)}({spell(plan.workspace_bytes)})")
        pointers = [*pointers, *(f"base + {spell(offset)}" for offset in plan.workspaces), "0"]
        return lines + [self._functions[x.function].write(x, pointers, spell) for x in self._launches(plan)]

    def _launches(self, plan: host.Plan) -> list[host.Launch]:
        launches = []
        for launch in plan.launches:
            if launch.blocks > MAX_BLOCKS:
                raise ir.ArgumentError(
                    f"this needs {launch.blocks:,} blocks, and a launch can have {MAX_BLOCKS:,}",
                    self._module.location,
                    hint="Use larger tiles.",
                )
            if launch.blocks > 0:
                launches.append(launch)
        return launches

    def _run(self, plan: host.Plan, steps: list[_PreparedLaunch], pointers: list[int]) -> None:
        if plan.workspaces:
            # The allocator is ordered by stream, so the memory may be handed back before the kernels run.
            base, _owner = self._device.allocate(plan.workspace_bytes)
            pointers = pointers + [base + offset for offset in plan.workspaces]
        if not self._module.sites:
            pointers = [*pointers, 0]  # workspaces are counted from the end, before the report buffer
            for step in steps:
                step(pointers)
            return
        with reports.collected(self._device, self._module.sites) as buffer:
            for step in steps:
                step([*pointers, buffer])


class _LoadedFunction:
    """What all launches of one loaded function share."""

    def __init__(self, device: Device, function: Function, handle: object) -> None:
        self.device, self.pointers, self.handle = device, function.pointers, handle
        self.stream = functools.partial(device.current_stream, device.index)
        self.pack = struct.Struct(f"<{len(function.pointers)}Q{function.scalars}64x").pack
        self.block = _BLOCK.pack(1, 1, function.threads, 1, 1, function.shared_bytes)
        self.attributes = _ATTRIBUTES.pack(ctypes.addressof(_PDL), function.uses_pdl)
        self.launch = device.launch if device.is_only_one else functools.partial(_on_own_device, device)
        # Encoding a TMA tensor map takes about as long as a launch, and weights stay where they are.
        remembered = functools.lru_cache(maxsize=MAX_CACHED)
        self.encoders = [(map.pointer, remembered(device.map_encoder(map))) for map in function.maps]

    def arguments(self, launch: host.Launch, pointers: list[int]) -> bytes:
        fields = self.pack(*map(pointers.__getitem__, self.pointers), *launch.scalars)
        if not launch.maps:
            return fields
        pairs = zip(self.encoders, launch.maps, strict=True)
        return b"".join([encode(pointers[i], *form) for (i, encode), form in pairs]) + fields

    def write(self, launch: host.Launch, pointers: Sequence[str], spell: Spell) -> str:
        parts = [
            f"{spell(encode)}({pointers[i]}, {spell(sizes)}, {spell(strides)})"
            for (i, encode), (sizes, strides) in zip(self.encoders, launch.maps, strict=True)
        ]
        fields = [*(pointers[i] for i in self.pointers), *(spell(x) for x in launch.scalars)]
        parts.append(f"{spell(self.pack)}({', '.join(fields)})")
        return f"{spell(self.start)}({spell(launch.blocks)}, {' + '.join(parts)})"

    def start(self, blocks: int, arguments: bytes) -> None:
        config = _LAUNCH_CONFIG(blocks, self.block, self.stream(), self.attributes)
        addresses = byref(c_char_p(arguments))
        if self.launch(config, self.handle, addresses, None):
            with self.device.current():  # a new thread has no context yet
                check("cuLaunchKernelEx", self.launch(config, self.handle, addresses, None))


class _PreparedLaunch:
    """One launch. Allocators hand out the same few addresses again and again, so whole launches are kept."""

    __slots__ = ("_function", "_launch", "_recent", "shortcut")

    def __init__(self, function: _LoadedFunction, launch: host.Launch) -> None:
        self._function, self._launch = function, launch
        self._recent: dict[tuple[int, ...], Callable[[], int]] = {}
        self.shortcut = function.stream, self._recent.get  # see `launching.recent_launches`

    def __call__(self, pointers: list[int]) -> None:
        function, recent = self._function, self._recent
        start = recent.get(key := (function.stream(), *pointers))
        if start is None:
            arguments = function.arguments(self._launch, pointers)
            config = _LAUNCH_CONFIG(self._launch.blocks, function.block, key[0], function.attributes)
            if len(recent) >= MAX_CACHED:
                recent.clear()
            start = recent[key] = functools.partial(
                function.launch, config, function.handle, byref(c_char_p(arguments)), None
            )
        if start():
            with function.device.current():  # a new thread has no context yet
                check("cuLaunchKernelEx", start())


def _on_own_device(device: Device, *arguments: object) -> int:
    if device.current_index() == device.index:
        return device.launch(*arguments)
    with device.current():
        return device.launch(*arguments)

"""Gives the tests a target for each instruction set: natively where it can run, and NEON under qemu."""

import ctypes
import functools
import shutil
import struct
import subprocess
from pathlib import Path

import pytest

from tilewright.backends import cpu, host
from tilewright.backends.cpu.program import pool_source
from tilewright.runtime import targets

CROSS, QEMU, SYSROOT = "aarch64-linux-gnu-gcc", "qemu-aarch64", "/usr/aarch64-linux-gnu"
PAGE = 4096


class Emulator:
    """An executor that hands a copy of the arrays to a process under qemu, for each loop."""

    sm_count = 2

    def __init__(self, name, driver, _architecture, _device):
        self.instructions, self.driver = cpu.instruction_set(name), driver
        self.chip = targets.cpu.chip_for(self.instructions)

    def load(self, kernel):
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("CC", CROSS)
            module, binary = targets.cpu.compile_for(kernel, self.instructions)
        return lambda parameters, arrays: functools.partial(self.run, module, binary, parameters, arrays)

    def run(self, module, binary, parameters, arrays, pointers):
        plan, folder = host.load(module.host)(parameters), self.driver.parent
        (folder / "kernel.so").write_bytes(binary)
        regions = []
        for low, high in sorted(
            (p + x.reach[0], p + x.reach[1]) for x, p in zip(arrays, pointers, strict=True)
        ):
            if regions and low <= regions[-1][1]:
                regions[-1][1] = max(regions[-1][1], high)
            else:
                regions.append([low, high])
        memory, shifts = bytearray(PAGE), []
        for low, high in regions:
            memory += bytes((low - len(memory)) % PAGE)
            shifts.append((low, high, len(memory) - low))
            memory += ctypes.string_at(low, high - low)
        memory += bytes(-len(memory) % PAGE)
        offsets = [next(p + shift for low, high, shift in shifts if low <= p <= high) for p in pointers]
        offsets += [len(memory) + offset for offset in plan.workspaces]
        memory += b"\xff" * plan.workspace_bytes
        for launch in [launch for launch in plan.launches if launch.blocks > 0]:
            body = module.bodies[launch.function]
            head = (0, 0, launch.blocks, body.scratch_bytes, body.waits, 2, 0)
            head += tuple(offsets[i] for i in body.pointers)
            struct.pack_into(f"={len(head)}q{body.scalars}", memory, 0, *head, *launch.scalars)
            (folder / "memory").write_bytes(memory)
            words = [folder / "kernel.so", body.name, folder / "memory", str(len(body.pointers))]
            subprocess.run([QEMU, "-cpu", "max", "-L", SYSROOT, self.driver, *words], check=True, timeout=60)
            memory = bytearray((folder / "memory").read_bytes())
        for low, high, shift in shifts:
            ctypes.memmove(low, bytes(memory[low + shift : high + shift]), high - low)

    def synchronize(self):
        pass


@pytest.fixture(scope="session")
def driver(tmp_path_factory):
    if not (shutil.which(CROSS) and shutil.which(QEMU)):
        pytest.skip(f"needs {CROSS} and {QEMU}")
    path = tmp_path_factory.mktemp("qemu") / "driver"
    source = pool_source() + Path(__file__).with_name("driver.c").read_text()
    subprocess.run([CROSS, "-O2", "-pthread", "-xc", "-", "-o", path], input=source, text=True, check=True)
    return path


@pytest.fixture
def target_for(request, monkeypatch):
    """From the name of an instruction set to that of a target which runs it."""

    def target_for(name):
        if not cpu.instruction_set(name).missing():
            return f"cpu:{name}"
        if not name.startswith("neon"):
            pytest.skip(f"this processor has no {name}")
        emulator = functools.partial(Emulator, name, request.getfixturevalue("driver"))
        monkeypatch.setitem(targets.EXECUTORS, name, emulator)
        return name

    return target_for

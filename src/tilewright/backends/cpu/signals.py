"""Flags between ranks."""

from __future__ import annotations

from tilewright import ir
from tilewright.backends.cpu.function import Function, Rule
from tilewright.backends.cpu.helpers import header
from tilewright.backends.cpu.memory import _Access
from tilewright.ir.signals import timeout_report


def _notify(f: Function, op: ir.Op) -> None:
    f.line(f"__atomic_store_n(&{_Access(f, op).at([])}, {f.scalar(op.operands[1])}, __ATOMIC_RELEASE);")


def _wait_until(f: Function, op: ir.Op) -> None:
    flag, (texts, values) = _Access(f, op).at([]), timeout_report(op)
    wait = f.unit.helpers.define("await_flag", header("signals.h").strip())
    gave_up = f"!{wait}(&{flag}, {f.scalar(op.operands[1])}, {op.attrs['timeout']!r}, &crew->stopped)"
    f.fail_if(gave_up, op, texts, [(ir.dtypes.int64, f.scalar(x)) for x in values])


RULES: dict[str, Rule] = {"notify": _notify, "wait_until": _wait_until}

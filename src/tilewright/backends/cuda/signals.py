"""Flags between ranks. One thread touches the flag, and a barrier joins the rest of its role to that."""

from __future__ import annotations

from tilewright import ir
from tilewright.backends.cuda.role import Role, Rule
from tilewright.backends.expressions import bare
from tilewright.backends.simt import addresses
from tilewright.ir.signals import timeout_report


def _flag(role: Role, op: ir.Op) -> tuple[str, list[str]]:
    """The flag's address and the operation's value, and the conditions on which a thread touches it."""
    view = ir.View.of(op.operands[0])
    indices = [role.scalar(start) for start in view.starts]
    arguments = f"{bare(addresses.pointer(role, view.base, indices))}, {role.scalar(op.operands[1])}"
    return arguments, [*role.elected, *(role.in_bounds(op, indices) if role.plan.debug else [])]


def _fence_copies(role: Role) -> None:
    """TMA copies go by another path to memory, which a flag alone does not order."""
    if role.plan.chip.is_hopper and any(op.name[:5] == "copy_" for op in role.launch.walk()):
        role.line("fence_proxy_async();")


def _notify(role: Role, op: ir.Op) -> None:
    arguments, conditions = _flag(role, op)
    if not role.unit.sites:  # only a module with a site is given a report buffer
        role.unit.site(op.location, [""], [])
    _fence_copies(role)
    role.sync()
    with role.only_if(*conditions):
        role.line(f"raise_flag({arguments}, {role.arguments.report()});")
    if not role.is_one_thread:
        role.line("sync_warp();")


def _wait_until(role: Role, op: ir.Op) -> None:
    (arguments, conditions), (texts, values) = _flag(role, op), timeout_report(op)
    site = role.unit.site(op.location, texts, [("int64", [], "")] * len(values))
    report, patience = role.arguments.report(), round(op.attrs["timeout"] * 1e9)
    gave_up = f"!await_flag({arguments}, {patience}ull, {report})"
    with role.only_if(*conditions, gave_up, f"first_failure({report}, {site})"):
        role.line(f"{report}[1] = blockIdx.x;")
        for i, value in enumerate(values):
            role.line(f"{report}[{2 + i}] = {role.scalar(value)};")
    if role.warps > 1:
        role.line("sync_warp();")  # a warp must come to a barrier as one
    role.sync()
    _fence_copies(role)


RULES: dict[str, Rule] = {"notify": _notify, "wait_until": _wait_until}

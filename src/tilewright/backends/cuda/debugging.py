"""Checks and prints. They write numbers to the report buffer, and the host puts the text around them.

In debug mode a warp whose check or wait has failed sets `gave_up`, and makes no more copies, arrivals or
waits: their indices may be wrong, and an arrival at an event that is full would fault.
"""

from __future__ import annotations

from collections.abc import Mapping

from tilewright import ir
from tilewright.backends.cuda.role import Role, Rule
from tilewright.backends.expressions import bare
from tilewright.backends.simt import control
from tilewright.backends.simt.tiles import flat_index
from tilewright.ir.ordering import deciding_state
from tilewright.passes.target import WARP

_MAX_VALUES = 60


def _bits(value: ir.Value, text: str) -> str:
    return f"bits_of({bare(text)})" if value.dtype.is_float else f"(i64){text}"


def _check(role: Role, op: ir.Op) -> None:
    condition, *values = op.operands[: 1 + _MAX_VALUES]
    texts, report = list(op.attrs["message"][: len(values) + 1]), role.arguments.report()
    site = role.unit.site(op.location, texts, [(x.dtype.name, [], "") for x in values], "always" in op.attrs)
    with role.only_if(*role.elected, f"!{role.scalar(condition)}", f"first_failure({report}, {site})"):
        role.line(f"{report}[1] = blockIdx.x;")
        for i, value in enumerate(values):
            role.line(f"{report}[{2 + i}] = {_bits(value, role.scalar(value))};")
    if role.plan.debug:
        role.line(f"gave_up |= !{role.scalar(condition)};")


def wait(role: Role, op: ir.Op, arguments: str) -> None:
    events, index = op.operands
    texts = [f"deadlock: role '{role.op.attrs['name']}' is stuck waiting for {events.name or 'events'}[", "]"]
    site, report = role.unit.site(op.location, texts, [("int64", [], "")]), role.arguments.report()
    with role.only_if("!gave_up", f"!mbarrier_wait_or_give_up({arguments}, {report})"):
        role.line("gave_up = true;")
        with role.only_if(f"first_failure({report}, {site})"):
            role.line(f"{report}[1] = blockIdx.x, {report}[2] = {role.scalar(index)};")
    if not role.is_one_thread:
        role.line("gave_up = in_any_lane(gave_up);")


def _only_polls(role: Role, loop: ir.Op) -> bool:
    """Whether a `while` does no work, and only what its atomics find can end it."""
    atomics = [op for op in loop.walk() if op.name == "atomic"]
    works = any(
        op.name in ("copy_in", "copy_out", "store") and ir.tensors_touched([op]) for op in loop.walk()
    )
    return (
        bool(atomics) and all(role.users[op.result] for op in atomics) and not (works or deciding_state(loop))
    )


def _while(role: Role, op: ir.Op) -> None:
    """A loop that polls gives up as a wait for an event does. Its threads vote, to leave together."""
    if role.blocks > 1 or not _only_polls(role, op):
        control.write_while(role, op)
        return
    site = role.unit.site(op.location, ["deadlock: this loop is stuck waiting for an atomic to change"], [])
    report, since, is_late = role.arguments.report(), role.names.fresh("since"), role.names.fresh("is_late")
    vote = f"has_failed({report}) || nanoseconds() - {since} > 2000000000"
    if role.warps > 1:
        vote = f"in_any_thread({vote}, {role.barrier_id}, {WARP * role.warps})"
    elif not role.is_one_thread:
        vote = f"in_any_lane({vote})"
    role.line(f"const u64 {since} = nanoseconds();")
    role.line(f"bool {is_late} = false;")
    control.write_while(role, op, f"!({is_late} = {vote})")
    role.line(f"gave_up |= {is_late};")
    role.line(f"if ({is_late} && first_failure({report}, {site})) {report}[1] = blockIdx.x;")


def guards(rules: Mapping[str, Rule]) -> dict[str, Rule]:
    """Debug mode's rules for what a warp leaves out once it has given up."""

    def guarded(role: Role, op: ir.Op) -> None:
        with role.only_if("!gave_up"):
            rules[op.name](role, op)

    return dict.fromkeys(("copy_in", "copy_out", "arrive"), guarded) | {"while": _while}


def _print(role: Role, op: ir.Op) -> None:
    items, rest = [], list(op.operands)
    while rest:
        items.append(rest[: 1 + len(rest[0].shape)])
        rest = rest[len(items[-1]) :]
    described = [
        (x.dtype.name, list(x.shape), format)
        for (x, *_), format in zip(items, op.attrs["formats"], strict=True)
    ]
    site = role.unit.site(op.location, list(op.attrs["texts"]), described)
    length = 1 + sum(len(x.shape) + x.type.size for x, *_ in items)
    mailbox = role.shared_pointer(role.plan.scratch[op], "0", "i64 *")
    with role.only_if(*role.elected), role.out.braces():
        role.line(f"i64 *const record = reserve_print({role.arguments.report()}, {length});")
        role.line(role.shared_store(mailbox, lambda at: f"*{at} = record;"))
    role.sync()
    with role.out.braces(f"if (i64 *const record = *{mailbox})"):
        scalars, at = [f"record[0] = {site};"], 1
        for value, *extents in items:
            scalars += [f"record[{at + i}] = {role.scalar(extent)};" for i, extent in enumerate(extents)]
            at += len(extents)
            if value.is_scalar:
                scalars.append(f"record[{at}] = {_bits(value, role.scalar(value))};")
            else:
                _print_tile(role, value, extents, at)
            at += value.type.size
        with role.only_if(*role.elected):
            for line in scalars:
                role.line(line)


def _print_tile(role: Role, tile: ir.Value, extents: list[ir.Value], at: int) -> None:
    layout = role.layouts[tile]
    read = role.reader(tile, layout)
    with (
        role.each(layout.count) as i,
        role.only_if(*role.is_first_holder(layout), *role.within(layout, extents, i)),
    ):
        role.line(f"record[{at} + {flat_index(role, layout, tile.shape, i)}] = {_bits(tile, read(i))};")


RULES: dict[str, Rule] = {"check": _check, "print": _print}

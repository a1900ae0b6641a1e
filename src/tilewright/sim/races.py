"""Judges each access to memory against the stamps that earlier ones left.

For each cell, a shadow keeps the last write, and the last read and the last atomic of each agent of a
team. Agents of different teams share those planes; a stamp that another team displaces moves to a spare
plane. Different teams are never ordered, so any one such stamp is witness enough. The same goes for the
iterations of an inner `tw.parallel` while it runs, so each depth of those has a spare plane too.

Atomics that acquire and release do order teams. Where there are any, each displaced stamp is kept, with its
cells, unless the access that displaces it comes after it.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, Literal

import numpy as np

from tilewright import ir
from tilewright.sim.arrays import History
from tilewright.sim.program import Site, Tile
from tilewright.sim.regions import Region
from tilewright.sim.threads import Thread
from tilewright.sim.vector_clocks import Moment
from tilewright.sim.verdicts import Race, Remark, Uninitialised

Kind = Literal["read", "write", "atomic"]

_LAST_WRITE = ("write", None)
_VERBS = {"read": "reads", "write": "writes", "atomic": "atomically updates"}
_ASYNCHRONOUS = {"mma": "an MMA", "copy_in": "a copy", "copy_out": "a copy"}
_ADVICE = {
    "mma": "An MMA reads its operands until tw.mma_wait retires it. Only then may their stage be refilled.",
    "copy_in": "A copy into shared memory is in flight until a wait on its event returns.",
    "copy_out": "A copy out of shared memory is in flight until tw.copy_wait drains it.",
    "parallel": "Iterations run in no order. They may share an element only if all read it, "
    "or all update it atomically.",
    "role": "Only events order roles, and only within a cluster: one arrives after its access, "
    "and the other waits before its own.",
}
_HAND_OVER = (
    'To hand data over, follow the first access by an atomic with order="release", and precede the second '
    'by one on the same element with order="acquire".'
)


def access(thread: Thread, region: Region, kind: Kind, site: int, moment: Moment | None = None) -> None:
    """Judges and records an access that starts now, and is over at `moment` (by default, at once)."""
    thread.machine.rank.judge_access(thread, region, kind, site, moment)
    if region.array.shadow is not None and thread.section is not None:
        judge(thread, region, kind, site)
        record(thread, region, kind, site, moment or thread.now)


def read(thread: Thread, region: Region, site: int, moment: Moment | None = None) -> None:
    access(thread, region, "read", site, moment)
    require_written(thread, region, site)


def require_written(thread: Thread, region: Region, site: int) -> None:
    array = region.array
    if array.written is not None and not (written := array.written[region.key]).all():
        op = thread.machine.sites[site].op
        text = f"uninitialised: {thread} reads {region.name_first(~written)}, which nothing has written"
        origin = Remark(f"{array.name} is made here", array.value.definition.location)
        raise Uninitialised(Remark(text, op.location), origin)


def judge(thread: Thread, region: Region, kind: Kind, site: int, last_writes: Tile | None = None) -> None:
    """Raises if an earlier access may not be over. `last_writes` stands in for the shadow's own."""
    section = thread.section
    assert section is not None
    past = history(thread, region)
    for (earlier_kind, stamp), touched in past.displaced.items():
        may_clash = earlier_kind != kind and not _is_over(thread, section.moment(stamp))
        if may_clash and (where := np.isin(cells(region), touched)).any():
            raise _race(thread, region, where, kind, site, earlier_kind, stamp)
    for name in past.planes:
        if name[0] == kind != "write":
            continue
        is_replaced = name == _LAST_WRITE and last_writes is not None
        stamps: Any = last_writes if is_replaced else _plane(thread, region, name)[region.key]
        for stamp in _distinct(stamps):
            if stamp and not _is_over(thread, section.moment(stamp)):
                raise _race(thread, region, stamps == stamp, kind, site, name[0], stamp)


def _is_over(thread: Thread, moment: Moment) -> bool:
    return moment.is_in(thread.known) and thread.inner_loop_between(moment) is None


def record(thread: Thread, region: Region, kind: Kind, site: int, moment: Moment) -> None:
    section = thread.section
    assert section is not None
    name = _LAST_WRITE if kind == "write" else (kind, moment.agent - thread.first_agent)
    plane = _plane(thread, region, name)
    if kind != "write":
        stamps = plane[region.key]
        for stamp in _distinct(stamps):
            depth = thread.inner_loop_between(earlier := section.moment(stamp))
            if stamp and section.is_ordered and earlier.agent != moment.agent:
                if not earlier.is_in(thread.known):
                    displaced, lost = history(thread, region).displaced, cells(region)[stamps == stamp]
                    displaced[kind, stamp] = np.union1d(displaced.get((kind, stamp), lost), lost)
            elif stamp and (earlier.agent != moment.agent or depth is not None):
                spare = _plane(thread, region, (kind, None if depth is None else -1 - depth))
                spare[region.key] = np.where(stamps == stamp, stamp, spare[region.key])
    plane[region.key] = section.stamp(moment, site)


def last_writes(thread: Thread, region: Region) -> Tile:
    """A copy of the stamps of the last write to each element."""
    return np.array(_plane(thread, region, _LAST_WRITE)[region.key])


def history(thread: Thread, region: Region) -> History:
    shadow = region.array.shadow
    assert shadow is not None
    if shadow.history.section is not thread.section:
        shadow.history = History(thread.section)
    return shadow.history


def cells(region: Region) -> Tile:
    """The numbers of the region's cells in its shadow."""
    shadow = region.array.shadow
    assert shadow is not None
    return np.asarray(shadow.lay_over(shadow.numbers, region.array.data)[region.key])


def _plane(thread: Thread, region: Region, name: tuple[str, int | None]) -> Tile:
    planes, shadow = history(thread, region).planes, region.array.shadow
    assert shadow is not None
    if name not in planes:
        planes[name] = np.zeros(shadow.cells, np.int64)
    return shadow.lay_over(planes[name], region.array.data)


def _distinct(stamps: Tile) -> Iterable[int]:
    flat = stamps.ravel()
    if flat.size > 64:
        # Stamps come in long runs, so this is much quicker than sorting them.
        flat = np.append(flat[:-1][flat[:-1] != flat[1:]], flat[-1])
    return set(flat.tolist())


def _subject(actor: str, site: Site) -> str:
    if site.op.attrs.get("multicast"):
        return f"a multicast copy by {actor}"
    return f"{_ASYNCHRONOUS[site.op.name]} by {actor}" if site.op.name in _ASYNCHRONOUS else actor


def _alias(site: Site, array: ir.Value) -> str:
    """The name under which an operation reached a tensor's memory, if it was another."""
    bases = [ir.View.of(x).base for x in site.op.operands if x.type.kind == "view"]
    return "" if array in bases else f" as part of {next(x for x in bases if x.type.kind == 'tensor').name}"


def _race(
    thread: Thread, region: Region, where: Tile, kind: Kind, site: int, earlier_kind: str, stamp: int
) -> Race:
    section = thread.section
    assert section is not None
    this, earlier = thread.machine.sites[site], section.site(stamp)
    then = section.moment(stamp)
    actor = thread.name_at(then) if then.agent == thread.agent else section.actor(then.agent, earlier.role)
    other = _subject(actor, earlier)
    text = f"race on {region.name_first(where)}: {_subject(str(thread), this)} {_VERBS[kind]} it"
    deed = f"{other} {_VERBS[earlier_kind]} it{_alias(earlier, region.array.value)}"
    advice = _ADVICE.get(earlier.op.name, _ADVICE["parallel" if thread.role is None else "role"])
    if section.hands_over and earlier.op.name not in _ASYNCHRONOUS and then.agent != thread.agent:
        advice += f"\n{_HAND_OVER}"
    return Race(
        Remark(text, this.op.location),
        Remark(f"{deed}, and may not have finished", earlier.op.location),
        advice=advice,
    )

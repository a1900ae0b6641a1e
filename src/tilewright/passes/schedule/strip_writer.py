"""Writes the operations that load, compute and store the strips of an overlapped epilogue."""

from __future__ import annotations

from tilewright import ir
from tilewright.passes.schedule.epilogue import Epilogue, Staging, columns_of, compute, part_of
from tilewright.passes.schedule.strip_order import Action, Fetch, Load, LoadVectors, Write
from tilewright.passes.schedule.strips import Parts, Strips


class StripWriter:
    def __init__(self, b: ir.Builder, strips: Strips, staged: dict[Epilogue, Staging]) -> None:
        self._b, self._strips = b, strips
        stagings = dict.fromkeys(staged[epilogue] for epilogue in self._strips.addends)
        self._landed = {staging: self._events("landed", staging.slots) for staging in stagings}
        self._vectors = {x: self._b.shared(x.dtype, x.shape, "vector") for x in self._strips.vectors.values()}
        # Events order the vectors, as barriers would hold each warpgroup up until the others are as far.
        if self._vectors:
            self._vectors_read, self._vectors_stored = (
                self._events(f"vectors_{x}") for x in ("read", "stored")
            )

    def _events(self, name: str, count: int = 1) -> ir.Value:
        type = ir.Type("events", ir.dtypes.int64, (count,))
        events = self._b.add("events", [], [type], arrivals=1, ready=False).result
        events.name = name
        return events

    def await_vectors(self) -> None:
        """Before a tile's first strip."""
        if self._vectors:
            self._b.add("wait", [self._vectors_stored, 0])

    def perform(self, actions: list[Action], tile: ir.Rewriter, parts: Parts) -> None:
        """`tile` has the views of the tile in question. `parts` has its strips, and gains what is loaded."""
        for action in actions:
            self._perform(action, tile, parts)

    def _perform(self, action: Action, tile: ir.Rewriter, parts: Parts) -> None:
        b, strips = self._b, self._strips
        if isinstance(action, Fetch):
            x = action.subtile
            source = self._window(tile, strips.addends[x.epilogue], x.start, x.stop - x.start)
            b.add("copy_wait", pending=action.pending)
            views = b.view(source), b.view(x.staging.slot(x.slot))
            b.add("copy_in", [*views, self._landed[x.staging], x.slot], multicast=False, by_warps=True)
        elif isinstance(action, Load):
            for op in strips.loads:
                strip = b.load(self._window(tile, op, action.start, strips.width))
                parts[op.result, action.start] = strip
        elif isinstance(action, Write):
            self._write(action, tile, parts)
        elif isinstance(action, LoadVectors):
            b.add("arrive", [self._vectors_read, 0], cluster=False)
            for op in strips.vectors:
                parts[op.result, None] = b.load(self._window(tile, op, 0, strips.columns))
        else:
            b.add("wait", [self._vectors_read, 0])
            for op, used in strips.vectors.items():
                view, vector = b.view(ir.View.whole(self._vectors[used])), parts[op.result, None]
                b.add("store", [view, b.cast(vector, used.dtype)], acquired=True)
            b.add("arrive", [self._vectors_stored, 0], cluster=False)

    def _window(self, tile: ir.Rewriter, load: ir.Op, start: int, width: int) -> ir.View:
        self._b.location = load.location
        return columns_of(self._b, ir.View.of(tile[load.operands[0]]), start, width)

    def _write(self, write: Write, tile: ir.Rewriter, parts: Parts) -> None:
        b, start, width = self._b, write.start, self._strips.width
        own = {x: part for (x, column), part in parts.items() if column in (start, None)}
        for value, array in self._vectors.items():
            own[value] = b.load(columns_of(b, ir.View.whole(array), start, width))
        places = {}
        unfenced = {x: {"unfenced": True} if x.stop > start + width else {} for x in write.subtiles}
        for x in write.subtiles:
            slot = x.staging.slot(x.slot)
            places[x] = slot.box((slot.shape[0], width), (x.slot, 0, start - x.start))
            if addend := self._strips.addends.get(x.epilogue):
                b.location = addend.location
                if x.start == start:
                    b.add("wait", [self._landed[x.staging], x.slot])
                type = ir.tile_type(addend.result.dtype, places[x].shape)
                own[addend.result] = b.emit("load", [b.view(places[x])], type, **unfenced[x])
        for x, pending in write.subtiles.items():
            own = compute(tile, x.epilogue.ops, start, width, own)
            result = part_of(tile, x.epilogue.store.operands[1], start, width, own)
            b.location = x.epilogue.store.location
            if pending is not None:
                b.add("copy_wait", pending=pending)
            b.add("store", [b.view(places[x]), result], **unfenced[x])
            if x.stop == start + width:
                x.epilogue.send(tile, x.staging.slot(x.slot), x.start, by_warps=True)

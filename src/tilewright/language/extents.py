"""Broadcasting, and the rule that axes which meet must be equally long."""

from __future__ import annotations

from collections.abc import Sequence

from tilewright import ir
from tilewright.language import edges
from tilewright.language.arrays import Tile, describe
from tilewright.language.context import builder, current, fail

Line = tuple[int, ir.Value]  # an axis: its capacity and its extent

_KEEP_AXES = "Axes are matched from the last. Add one with [:, None], or keep one with keepdims=True."
_AT_THE_EDGE = (
    "To accumulate over the spans k of a loop, cut the accumulator too: acc[..., :len(k)] += x[m, k]. "
    "Otherwise shape tiles by their spans, as in tw.zeros((m, n)), and reduce rows with keepdims=True"
)


def lines_of(tile: Tile) -> list[Line]:
    return list(zip(tile.value.shape, tile.extents, strict=True))


def agree(a: ir.Value, b: ir.Value) -> ir.Value:
    """The extent of two axes that NumPy needs to be equally long."""
    context, a, b = current(), ir.as_value(a), ir.as_value(b)
    build = context.b
    if a == b:
        return a
    if _agree_before_launch(a, b):
        return b if isinstance(a, ir.Const) else a
    if edges.may_fall_short(b, a) or edges.may_fall_short(a, b):
        message = *_mismatch(a, b, " at the edge"), f". {_AT_THE_EDGE}"
        is_convex = edges.is_shortest_at_ends(a, b) or edges.is_shortest_at_ends(b, a)
        if context.insist(build.apply("eq", a, b), *message, is_convex=is_convex):
            return a if isinstance(a, ir.Const) else b
    else:
        context.demand(build.apply("eq", a, b), *_mismatch(a, b))
    # Where nothing checks, the shorter one at least keeps every access in bounds.
    return build.apply("min", a, b)


def _mismatch(a: ir.Value, b: ir.Value, where: str = "") -> list[str | ir.Value]:
    return [f"shapes do not match{where}: one axis has ", a, " elements, the other ", b]


def _tiling(extent: ir.Value) -> tuple[ir.Value, ir.Value, int] | None:
    """Start, limit and capacity, if `extent` is that of a whole loop over tiles up to a host limit."""
    op = extent.made_by("extent")
    if op is None or op.operands[0] not in current().ranges or not op.operands[1].host:
        return None
    return op.operands[0], op.operands[1], op.attrs["capacity"]


def _agree_before_launch(a: ir.Value, b: ir.Value) -> bool:
    """Turns `a == b` in every iteration into a demand on the arguments, where that is possible."""
    context, build = current(), builder()
    if a.host and b.host:
        return context.establish(build.apply("eq", a, b), *_mismatch(a, b))
    first, second = _tiling(a), _tiling(b)
    if first and second and first[0] is second[0] and first[2] == second[2] >= context.ranges[first[0]][1]:
        message = ("shapes do not match: one axis ends at ", first[1], ", the other at ", second[1])
        # Axes may end at different places if the loop's last tile reaches the end of neither.
        stop, step = context.ranges[first[0]]
        reach = build.apply("add", build.apply("mul", build.ceil_div(stop, step), step), first[2] - step)
        are_whole = build.apply("le", reach, build.apply("min", first[1], second[1]))
        return context.establish(
            build.apply("or", build.apply("eq", first[1], second[1]), are_whole), *message
        )
    tilings = [t for t in (first, second) if t and context.ranges[t[0]] == t[1:]]
    full = [x for x in (a, b) if tilings and ir.is_const(x, tilings[0][2])]
    if len(tilings) + len(full) < 2 or tilings[0][2] != tilings[-1][2]:
        return False
    (_, limit, capacity), (_, other, _) = tilings[0], tilings[-1]
    single = build.apply("and", build.apply("eq", limit, other), build.apply("le", limit, capacity))
    for _, size, _ in tilings:
        left = build.apply("mod", size, capacity)
        holds = build.apply("eq", left, 0)
        if not context.establish(
            holds if full else build.apply("or", holds, single),
            *("shapes do not match at the edge: the last tile of ", size, " elements has ", left),
            f" of {capacity}, and the axis that it meets is not cut with it. {_AT_THE_EDGE}",
        ):
            return False
    return True


def _is_stretched(line: Line, other: Line) -> bool:
    """Whether `line` is an axis of one element that broadcasts along `other`."""
    (capacity, extent), is_wide = line, other[0] > 1
    return capacity == 1 and (ir.is_const(extent, 1) or (is_wide and not ir.is_const(extent, 0)))


def _never_equal(a: Line, b: Line) -> bool:
    return a[1].facts.low > b[0] or b[1].facts.low > a[0]


def match(a: Line, b: Line, tiles: Sequence[Tile]) -> Line:
    """The axis that two equally long ones make. Their elements fit the lesser capacity."""
    if _never_equal(a, b):
        hint = _KEEP_AXES * (len({tile.ndim for tile in tiles if tile.ndim}) > 1)
        fail(f"shapes do not match: {' and '.join(map(describe, tiles))}", hint=hint)
    return min(a[0], b[0]), agree(a[1], b[1])


def meet(lines: Sequence[Line], tiles: Sequence[Tile]) -> Line:
    """The axis that `lines` broadcast to."""
    result = lines[0]
    for line in lines[1:]:
        if _is_stretched(line, result):
            agree(line[1], ir.Const(1))
        elif _is_stretched(result, line):
            agree(result[1], ir.Const(1))
            result = line
        else:
            result = match(result, line, tiles)
    return result


def trimmed(value: ir.Value, shape: ir.Shape) -> ir.Value:
    """`value` without the capacity that it has beyond `shape`."""
    kept = tuple(map(min, value.shape, shape))
    return builder().emit("slice", [value], ir.tile_type(value.dtype, kept), starts=(0,) * len(kept))


def with_rank(tile: Tile, rank: int) -> Tile:
    """The tile with axes of length 1 put before its own. A scalar stays one."""
    extra = rank - tile.ndim
    if not extra or not tile.ndim:
        return tile
    value = builder().reshape(tile.value, (1,) * extra + tile.value.shape)
    return Tile(value, (ir.Const(1),) * extra + tile.extents)


def broadcast(tiles: Sequence[Tile]) -> tuple[list[ir.Value], ir.Shape, list[ir.Value]]:
    """The tiles' values at one rank, and the capacities and extents that they broadcast to."""
    rank = max(tile.ndim for tile in tiles)
    aligned = [with_rank(tile, rank) for tile in tiles]
    columns = zip(*(lines_of(tile) for tile in aligned if tile.ndim), strict=True)
    lines = [meet(column, tiles) for column in columns]
    shape = tuple(size for size, _ in lines)
    return [trimmed(tile.value, shape) for tile in aligned], shape, [extent for _, extent in lines]


def fit(tile: Tile, shape: ir.Shape, extents: Sequence[ir.Value]) -> Tile:
    """The tile broadcast to the given axes, as on the right of an assignment. Its capacities may be less."""
    build, original = builder(), tile
    while tile.ndim > len(shape) and tile.value.shape[0] == 1:
        agree(tile.extents[0], ir.Const(1))
        tile = Tile(build.reshape(tile.value, tile.value.shape[1:]), tile.extents[1:])
    tile, lines = with_rank(tile, max(len(shape), tile.ndim)), list(zip(shape, extents, strict=True))
    for axis, own in enumerate(lines_of(tile)):
        if tile.ndim > len(shape) or (own[0] > 1 and _never_equal(own, lines[axis])):
            room = f"{ir.format_shape(shape)} elements" if shape else "one element"
            fail(f"{describe(original)} does not fit {room}", hint=_KEEP_AXES * (original.ndim < len(shape)))
        if _is_stretched(own, lines[axis]):
            agree(own[1], ir.Const(1))
        else:
            lines[axis] = match(lines[axis], own, [original])
    shape = tuple(size for size, _ in lines)
    return Tile(build.broadcast(trimmed(tile.value, shape), shape), [extent for _, extent in lines])


def masked(tile: Tile, fill: ir.Number = 0) -> ir.Value:
    """The tile's value with `fill` past its extents."""
    operands = [tile.value, ir.constant(fill, tile.dtype), *tile.extents]
    return builder().emit("mask", operands, tile.value.type)

"""Every operation of the IR, and what it means.

A tile always holds its full capacity. What lies past an extent is unspecified, unless an operation
below says otherwise; operations that must ignore it take the extent as an operand. Indices, extents
and loop bounds are int64 scalars.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

Effect = Literal["pure", "read", "write", "region"]


@dataclass(frozen=True, slots=True)
class OpInfo:
    """`pure` depends on its operands alone; `read` may be dropped if unused; `write` must stay."""

    effect: Effect
    signature: str
    meaning: str


# Elementwise operations take scalars, and tiles of the result's rank whose axes have the result's
# capacity or 1. Operands have one dtype. Narrow floats are computed in float32 and rounded; integers
# wrap. On integers, `floordiv` and `mod` floor and give 0 for a zero divisor, `pow` gives 0 for a
# negative exponent unless the base is 1 or -1, and shifts by the width or more shift everything out.
# `min` and `max` pass NaN on. `not` inverts every bit, or a boolean. `round` takes halves to even.
# Each float operation rounds by itself: no back end fuses a `mul` into an `add`.
FLUSHING = frozenset({"exp2_ftz", "reciprocal_ftz"})  # on float32; subnormal operands and results become 0
FLOAT_UNARY = FLUSHING | frozenset({
    "exp", "exp2", "log", "log1p", "log2", "sqrt", "rsqrt", "reciprocal",
    "sin", "cos", "tanh", "erf", "floor", "ceil", "round",
})  # fmt: skip
UNARY = FLOAT_UNARY | {"neg", "abs", "not", "popcount"}
BITWISE = frozenset({"and", "or", "xor", "shl", "shr"})
BINARY = BITWISE | {"add", "sub", "mul", "div", "floordiv", "mod", "pow", "min", "max"}
COMPARISONS = frozenset({"eq", "ne", "lt", "le", "gt", "ge"})
FMAS = frozenset({"fma", "fma_odd"})
ELEMENTWISE = UNARY | BINARY | COMPARISONS | FMAS | {"select", "cast", "bitcast", "broadcast", "native"}

OPS: dict[str, OpInfo] = {
    **{name: OpInfo("pure", "x", "Elementwise.") for name in UNARY},
    **{name: OpInfo("pure", "x, y", "Elementwise.") for name in BINARY | COMPARISONS},
    "fma": OpInfo("pure", "x, y, z", "Elementwise `x * y + z` on float32 or float64, rounded once."),
    "fma_odd": OpInfo("pure", "x, y, z", "The same on float32, rounded to odd; see `ir.rounding`."),
    "select": OpInfo("pure", "condition, x, y", "Elementwise `x if condition else y`."),
    "cast": OpInfo(
        "pure",
        "x",
        """Elementwise conversion. To a float it rounds once, to nearest even, and for the 8-bit floats
        saturates at the largest finite value. On the device, float32 must hold what becomes a narrow
        float; `Builder.cast` sees to that. A float becomes an integer by truncation to int64 (or uint64),
        saturating and with 0 for NaN, and then wraps.""",
    ),
    "bitcast": OpInfo("pure", "x", "The same bits as another type of the same width."),
    "broadcast": OpInfo("pure", "x", "`x` repeated to fill the result's shape."),
    "native": OpInfo(
        "pure",
        "*arguments; function",
        "Elementwise call of an `ir.Native`: foreign code, or its Python twin in the simulator.",
    ),
    # Arguments
    "param": OpInfo("pure", "; slot", "Entry `slot` of the launch's scalars. Slot 0 is the number of SMs."),
    "tensor": OpInfo(
        "pure",
        "*sizes, *strides; index, alignment, group",
        """The launch's tensor number `index`, whose address is a multiple of `alignment` bytes. Strides
        count elements. Tensors of different groups do not overlap where either is written. With index
        None it is workspace: contiguous, unwritten memory that lasts for one call of the kernel.""",
    ),
    "require": OpInfo(
        "write",
        "condition, *values; message",
        """Checked before launch, on host values. `message` holds the texts around `values`. With message
        None it is an assumption of this specialisation: arguments that break it need another.""",
    ),
    # Tiles
    "extent": OpInfo("pure", "start, limit; capacity", "`limit - start`, clamped to 0..capacity."),
    "undefined": OpInfo("read", "", "A scalar or tile whose elements nobody will look at."),
    "iota": OpInfo("pure", "; axis", "A tile in which each element is its own index along `axis`."),
    "reshape": OpInfo("pure", "x", "The same elements in row-major order, in the result's shape."),
    "transpose": OpInfo("pure", "x; order", "Axis i of the result is axis `order[i]` of `x`."),
    "slice": OpInfo("pure", "x; starts", "The box of `x` at `starts` that has the result's shape."),
    "mask": OpInfo("pure", "x, fill, *extents", "`x`, with the scalar `fill` past the extent of any axis."),
    "reduce": OpInfo(
        "pure",
        "x, extent; kind, axis",
        """Folds the first `extent` elements along `axis`, which keeps capacity 1. `kind` is add, mul, min
        or max; no element gives its identity. Never on narrow floats or booleans.""",
    ),
    "scan": OpInfo("pure", "x; kind, axis", "The inclusive running fold along `axis`; kinds as in reduce."),
    "sort": OpInfo(
        "pure",
        "x, extent; axis, descending",
        """Two tiles: the first `extent` elements along `axis` in order, and the int64 index that each had;
        or as many of those as the results have room for. Equal elements keep their order, and NaN is the
        greatest. Never on narrow floats or booleans.""",
    ),
    "exchange": OpInfo(
        "pure",
        "x; axis, bit",
        "Element i along `axis` is element `i ^ bit` of `x`. Scans and sorts become these after scheduling.",
    ),
    "dot": OpInfo(
        "pure",
        "a, b, extent, [acc]; tf32",
        """`acc + a[:, :extent] @ b[:extent]` on matrices, accumulated in the result's type. With `tf32`,
        float32 operands may first lose their low 13 bits.""",
    ),
    "bit_dot": OpInfo(
        "pure", "a, b", "`a @ b` on int32 words, with `popcount(x & y)` for `x * y`. Leading axes broadcast."
    ),
    "bit_planes": OpInfo(
        "pure", "x", "A last axis of 32 int32 as one of 8: bit j of word p is bit p of element j."
    ),
    "packed_dot": OpInfo(
        "pure",
        "a, b; bits",
        """`a @ b` as int32, for an int8 `a`. Each int32 of `b` holds `32 / bits` unsigned numbers along K:
        number j is in byte `j % 4`, from bit `j // 4 * bits` up.""",
    ),
    # Memory
    "shared": OpInfo(
        "read",
        "; swizzle, padding",
        """A new, unwritten array. In a launch's own block all its roles see it; elsewhere it is private
        scratch. `swizzle` (bytes; 0 for none, None to choose) and `padding` only change its layout.""",
    ),
    "view": OpInfo("pure", "base, *starts, *extents, *remap; axes", "See `ir.View` and `ir.Remap`."),
    "load": OpInfo(
        "read",
        "view",
        """The view's elements, with zeros past its extents. After scheduling, an attribute `thread_axis`
        may name an axis along which each index goes to the thread of that number.""",
    ),
    "store": OpInfo(
        "write",
        "view, x",
        """Writes `x`, which has the view's shape and dtype, within the view's extents. Where a scatter
        names an element twice, one of the values lands. An `acquired` store gets no barriers, because
        events order it.""",
    ),
    "atomic": OpInfo(
        "write",
        "view, x, [expected]; kind",
        """Combines each element with `x` in one step and gives what it held. `kind` is add, min, max, and,
        or, xor, exchange or cas (which writes `x` where it finds `expected`). Atomics order nothing else.""",
    ),
    "notify": OpInfo(
        "write",
        "flag, value",
        "Stores `value` in a view of one int64, as a release: after all that came before it, for every rank.",
    ),
    "wait_until": OpInfo(
        "write",
        "flag, value; timeout",
        """Returns once the flag is at least `value`, as an acquire; or fails after `timeout` seconds. In a
        loop that has either operation, other ranks may write any tensor.""",
    ),
    # Control. Loops hand `inits` to their block after its own arguments, and give what it last yielded.
    "if": OpInfo("region", "condition", "Runs the first block or the second, and gives what it yields."),
    "for": OpInfo("region", "start, stop, step, *inits", "The block takes each value of the range."),
    "while": OpInfo(
        "region",
        "condition, *inits",
        "Runs while the condition holds. The block yields the next condition, then the carried values.",
    ),
    "parallel": OpInfo(
        "region",
        "*sizes; steps",
        """The block takes each point of the product of `range(0, size, step)`, in no order. Only outside
        other `parallel` and `launch` operations, which run one after another.""",
    ),
    # Debugging
    "check": OpInfo(
        "write", "condition, *values; message", "A run-time assert, for the simulator and debug mode."
    ),
    "print": OpInfo(
        "write",
        "*items; texts, formats",
        """Prints a line. An item is a scalar, or a tile followed by its extents. `texts` go around the
        items, and `formats` holds a Python format specification for each.""",
    ),
    "breakpoint": OpInfo(
        "write",
        "*items; names, constants",
        "Opens the debugger in the simulator, with the items (as in print) and constants as variables.",
    ),
    "mark": OpInfo(
        "write",
        "number, [records]; code, kind, kept",
        """Notes the time for a timeline. An even code begins a span and the next ends
        it. A wait that is not `kept` only adds to its role's total.""",
    ),
    # The explicit level
    "launch": OpInfo(
        "region",
        "blocks; cluster, exit_sync",
        """Runs its block on `blocks` blocks, in clusters of consecutive ones. That block holds scalar
        arithmetic, shared arrays, events, cursors and roles, which all run at once. With `exit_sync`, no
        block leaves before its whole cluster has finished.""",
    ),
    "role": OpInfo(
        "region",
        "; name, warps, registers",
        """Warps that act as one: their operations happen in order. On leaving, a role waits for its own
        MMAs and its copies out of shared memory. With the attribute `spread`, which only the scheduler
        gives, and only to a launch's one role, each of the launch's blocks is really a cluster of that many
        with `warps` warps each. That changes where tiles are kept, and nothing of the meaning.""",
    ),
    "block_index": OpInfo("read", "", "This block's number in the launch."),
    "events": OpInfo(
        "read",
        "; arrivals, ready",
        """An array of events. An event completes a phase each time it has had `arrivals` arrivals, and the
        copies among them have landed. If `ready`, one phase is complete from the start.""",
    ),
    "wait": OpInfo(
        "write",
        "events, index",
        """A role's nth wait on an event returns once its nth phase is complete. The hardware keeps one bit
        of the count, so phase n + 1 must not be able to complete first.""",
    ),
    "arrive": OpInfo(
        "write",
        "events, index; cluster",
        "One arrival on this block's event or, with `cluster`, on that of every block in the cluster.",
    ),
    "cursor": OpInfo("read", "; count", "A counter modulo `count`. Each role has its own, starting at 0."),
    "advance": OpInfo("write", "cursor", "The cursor's value, which then grows by one."),
    "copy_in": OpInfo(
        "write",
        "source, destination, events, index; multicast",
        """Starts a copy from a tensor view to a whole shared view of the same shape, with zeros past the
        source's extents. It is one arrival on the event. With `multicast`, every block of the cluster
        must start the same copy: each writes a share, we do not say which, into all of them.
        With `once`, caches should give up the source first.
        An `acquired` copy is made by all of a role's threads, after events have ordered it for each.
        Past the extent of its `loose` axis, if it has one, it may leave anything in place of the zeros.""",
    ),
    "copy_out": OpInfo(
        "write",
        "source, destination",
        "Starts a copy from a shared view to a tensor view of the same shape, within the latter's extents.",
    ),
    "copy_wait": OpInfo("write", "; pending", "Waits for all but the role's newest `pending` copy_outs."),
    "proxy_fence": OpInfo(
        "write",
        "; shared_only",
        "Orders each thread's earlier accesses before later ones of TMA and `wgmma`; see `proxy_fences`.",
    ),
    "mma": OpInfo(
        "write",
        "a, b, acc, accumulate, [positions]",
        """Starts `acc + a @ b`, or `a @ b` if `accumulate` is false. `b` is a shared view, and `a` a shared
        view or a tile. Until it is waited for, the result may only be handed on or be another mma's `acc`.
        float32 operands are read as TF32, unless the scheduler has marked it `exact`. With a uint32 tile
        of `positions`, `a` holds only two of each four elements along K; see `ir.sparsity`. The
        scheduler marks it `unpacked` if `a` is best computed part by part, between the instructions.""",
    ),
    "mma_wait": OpInfo("write", "; pending", "Waits for all but the role's newest `pending` mmas."),
}


def is_pure(name: str) -> bool:
    return OPS[name].effect == "pure"

"""Blocks, branches and loops; checks and prints."""

from __future__ import annotations

from collections.abc import Sequence

from tilewright import ir
from tilewright.backends.cpu import gemm, instrument, lowbit_dot, memory, reductions, signals, tiles
from tilewright.backends.cpu.function import Function, Rule, address_of, place_of
from tilewright.backends.cpu.helpers import header
from tilewright.backends.cpu.reports import Site
from tilewright.backends.expressions import C_TYPES, c_type
from tilewright.backends.writer import quotation
from tilewright.ir import dtypes
from tilewright.ir.ordering import deciding_state, is_spin_loop

_SILENT = ("view", "breakpoint")
_DEADLOCK = (
    "deadlock: this loop waits on an atomic that no running iteration will change. "
    "An iteration may wait only for those that come before it, or that it knows to have started"
)


def write_ops(f: Function, ops: Sequence[ir.Op]) -> None:
    quoted = None
    for op in ops:
        if op.name in _SILENT:
            continue
        is_minor = op.name in tiles.RULES and op.result.is_scalar
        if op.location and not is_minor and quoted != (quoted := (op.location.file, op.location.line)):
            f.line(quotation(op.location))
        RULES[op.name](f, op)


def _declare_variables(f: Function, op: ir.Op) -> None:
    """Each result is a variable, which a loop's body also sees as its argument."""
    for result, (first, *_), arg in ir.carried(op):
        if result.is_scalar:
            f.line(f"{c_type(result)} {f.names[result]}{f' = {f.scalar(first)}' if arg else ''};")
        elif arg:
            f.tiles[result] = f.tiles[arg] = f.copied(result, f.reader(first))
        else:
            f.tiles[result] = f.allocate(result)


def _block(f: Function, op: ir.Op, block: ir.Block) -> None:
    """A block, and the assignment of what it yields to the operation's variables."""
    for result, _, arg in ir.carried(op):
        if arg and arg.is_scalar:
            f.define_scalar(arg, f.names[result])
    write_ops(f, block.ops)
    pairs = list(zip(op.results, block.yields[len(block.yields) - len(op.results) :], strict=True))
    moving = {to: f.tiles[x] for to, x in pairs if to.shape and f.tiles[x].place != f.tiles[to].place}
    changed: set[str] = set()
    for variable, tile in moving.items():
        # A tile that would be read from an array that has changed by then is saved first.
        own = f.tiles[variable].arrays
        if tile.arrays & changed or (tile.arrays & own and not tile.is_aligned):
            moving[variable] = f.copied(variable, tile.read)
        changed |= own
    for variable, tile in moving.items():
        f.fill(f.tiles[variable], variable.shape, tile.read)
    for variable, x in pairs:
        if variable.is_scalar:
            f.line(f"{f.names[variable]} = {f.scalar(x)};")


def _if(f: Function, op: ir.Op) -> None:
    _declare_variables(f, op)
    with f.out.braces(f"if ({f.scalar(op.operands[0])})"):
        _block(f, op, op.blocks[0])
    if op.blocks[1].ops or op.results:
        with f.out.braces("else"):
            _block(f, op, op.blocks[1])


def _for(f: Function, op: ir.Op) -> None:
    _declare_variables(f, op)
    variable, steps = op.body.args[0], op.operands[2].facts
    counter, (start, stop, step) = f.names.fresh("counter"), map(f.scalar, op.operands[:3])
    if steps.low > 0 or steps.high < 0:
        test = f"{counter} {'<' if steps.low > 0 else '>'} {stop}"
    else:
        f.fail_if(f"{step} == 0", op, ["this loop's step is zero"], [])
        test = f"{step} > 0 ? {counter} < {stop} : {counter} > {stop}"
    overshoot = ir.Facts(variable.facts.low + min(steps.low, 0), variable.facts.high + max(steps.high, 0))
    type = "i64" if overshoot.fits(dtypes.int64) else "__int128"
    with f.out.braces(f"for ({type} {counter} = {start}; {test}; {counter} += {step})"):
        f.define_scalar(variable, counter)
        _block(f, op, op.body)


def _while(f: Function, op: ir.Op) -> None:
    _declare_variables(f, op)
    again, spin = f.names.fresh("again"), f.names.fresh("spin") if is_spin_loop(op) else ""
    if spin:
        f.line(f"{f.unit.helpers.define('Spin', header('spinning.h').strip())} {spin} = {{0}};")
    with f.out.braces(f"for (bool {again} = {f.scalar(op.operands[0])}; {again};)"):
        # It may be waiting for an iteration that has failed.
        f.line("if (__atomic_load_n(&crew->stopped, __ATOMIC_RELAXED)) return 1;")
        if spin:
            f.line(f"const u64 {spin}changes = changes;")
        _block(f, op, op.body)
        f.line(f"{again} = {f.scalar(op.body.yields[0])};")
        if spin:
            _end_round(f, op, again, spin)


def _end_round(f: Function, loop: ir.Op, again: str, spin: str) -> None:
    """A round that changed nothing will repeat itself until another thread changes something."""
    variables = {arg: result for result, _, arg in ir.carried(loop)}
    same = [again, f"changes == {spin}changes"]
    for arg in deciding_state(loop):
        before, after = f.names[arg], f.names[variables[arg]]
        same.append(f"{before} == {after}" if arg.is_scalar else "false")
    with f.out.braces(f"if ({' && '.join(same)})"):
        f.fail_if(f"!keep_spinning(&{spin}, crew)", loop, [_DEADLOCK], [])
    f.line(f"else stop_spinning(&{spin}, crew);")


def _check(f: Function, op: ir.Op) -> None:
    condition, *values = op.operands
    f.fail_if(f"!{f.scalar(condition)}", op, op.attrs["message"], [(x.dtype, f.scalar(x)) for x in values])


def _print(f: Function, op: ir.Op) -> None:
    types, addresses, operands = [], [], iter(op.operands)
    for x in operands:
        types.append(x.type)
        if x.shape:
            addresses.append(place_of(f.copied(x, f.reader(x), C_TYPES[x.dtype])).pointer)
            addresses += [address_of(dtypes.int64, f.scalar(next(operands))) for _ in x.shape]
        else:
            addresses.append(address_of(x.dtype, f.scalar(x)))
    site = Site(op.location, op.attrs["texts"], list(zip(types, op.attrs["formats"], strict=True)))
    f.line(f"{f.report(site, addresses)};")


RULES: dict[str, Rule] = {
    **tiles.RULES, **reductions.RULES, **memory.RULES, **gemm.RULES, **lowbit_dot.RULES, **instrument.RULES,
    **signals.RULES, "if": _if, "for": _for, "while": _while, "check": _check, "print": _print,
}  # fmt: skip

"""Moves elements between the registers of a thread, and between the lanes of a warp."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Sequence

from tilewright import ir
from tilewright.backends.expressions import bare, c_type, digit, times, total
from tilewright.backends.simt.role import Reader, Role, Rule, along
from tilewright.backends.simt.tiles import define_scalar
from tilewright.passes.layout.register_layouts import Layout, Mode, split_at_warps, weighted


def _number(indices: Sequence[str], modes: Sequence[Mode]) -> str:
    """The number of the lane or register that holds an element, but for the digits that replicate."""
    return total(
        [
            times(digit(indices[m.axis], m.stride, m.size, 1 << 32), w)
            for w, m in weighted(modes)
            if m.axis is not None
        ]
    )


def _chosen(number: str, choices: Sequence[tuple[int, str]]) -> str:
    """A tree of selects on the bits of a number, which all its uses can share."""
    if len(choices) == 1:
        return choices[0][1]
    bit = 1 << (choices[0][0] ^ choices[-1][0]).bit_length() - 1
    low, high = ([choice for choice in choices if choice[0] & bit == side] for side in (0, bit))
    return f"choose(({number} & {bit}) != 0, {_chosen(number, high)}, {_chosen(number, low)})"


def _pick(role: Role, op: ir.Op) -> None:
    (x, index), axis = op.operands, op.attrs["axis"]
    modes, read = weighted(role.layouts[x].registers), role.readers[x]
    kept = [Mode(m.size, 0, w) for w, m in modes if m.axis != axis]
    dropped = [Mode(m.size, 0, w) for w, m in modes if m.axis == axis]
    which = role.names.fresh("which")
    number = _number([f"(u32){role.scalar(index)}"] * len(x.shape), [m for _, m in modes if m.axis == axis])
    role.line(f"const u32 {which} = {bare(number)};")
    count = role.layouts[x].count // role.layouts[op.result].count

    def element(i: str) -> str:
        registers = [total([along(i, kept, 0), along(str(j), dropped, 0)]) for j in range(count)]
        return _chosen(which, [(j, f"({c_type(x)}){read(register)}") for j, register in enumerate(registers)])

    role.define(op.result, element)


def _gather(role: Role, op: ir.Op) -> None:
    (x, *indices), value = op.operands, op.result
    layout = role.layouts.get(value, Layout((), ()))
    readers = [role.reader(index, layout) for index in indices]
    if x in role.plan.rematerialized:
        texts = [role.remat.element(x, [read(str(i)) for read in readers]) for i in range(layout.count)]
    else:
        texts = _routed(role, op, readers)
    if value.is_scalar:
        return define_scalar(role, value, texts[0])
    name = role.declare(value, zeroed=True)
    for i, text in enumerate(texts):
        if text:
            role.line(f"{name}[{i}] = {bare(text)};")


def _routed(role: Role, op: ir.Op, readers: Sequence[Reader]) -> list[str]:
    """The expression for each register of a gather's result; none for one that holds no element."""
    x, names = op.operands[0], dict[Hashable, str]()
    source, type = role.layouts[x], c_type(x)
    lanes, _ = split_at_warps(source)
    replicas = sum(w * (m.size - 1) for w, m in weighted(lanes) if m.axis is None)

    def once(key: Hashable, type: str, stem: str, text: str) -> str:
        if (stem, key) not in names:
            names[stem, key] = role.names.fresh(stem)
            role.line(f"const {type} {names[stem, key]} = {bare(text)};")
        return names[stem, key]

    route = role.plan.routes[op]
    # Narrow elements that go the same way share a word, and so a shuffle.
    words: dict[Hashable, set[int]] = defaultdict(set)
    per_word, bits = max(4 // x.dtype.itemsize, 1), 8 * x.dtype.itemsize
    for registers, local, lane_key, _ in route:
        for register in set(registers) - local:
            words[lane_key, register // per_word].add(register)

    def own(register: int) -> str:
        return f"({type}){role.readers[x](str(register))}"

    def moved(register: int, lane_key: Hashable, holder: str) -> str:
        key = lane_key, register // per_word
        if len(together := sorted(words[key])) == 1:
            return once(key, type, "moved", f"shuffle_from({own(register)}, {holder})")
        word = " | ".join(f"(u32)bits_of({own(r)}) << {bits * i}" for i, r in enumerate(together))
        word = once(key, "u32", "moved", f"shuffle_from({word}, {holder})")
        return f"from_bits<{type}>({word} >> {bits * together.index(register)})"

    texts = []
    for i, (registers, local, lane_key, choice_key) in enumerate(route):
        indices, choices = [f"(u32){read(str(i))}" for read in readers], []
        lane = total([_number(indices, lanes), f"(lane & {replicas})" if replicas else "0"])
        for r in registers:
            text = own(r) if r in local else moved(r, lane_key, once(lane_key, "int", "holder", lane))
            choices.append((r - registers[0], text))
        which = ""
        if choices[1:]:
            which = once(choice_key, "u32", "which", f"{_number(indices, source.registers)} - {registers[0]}")
        texts.append(_chosen(which, choices) if choices else "")
    return texts


RULES: dict[str, Rule] = {"pick": _pick, "gather": _gather}

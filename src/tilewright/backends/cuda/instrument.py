"""A timeline's marks. Each role of each block has a track in device memory, which its first thread writes.

The records are int64 words. Word 0 counts the tracks claimed, word 1 is how many there are, word 2 is how
many marks each holds, and tracks follow from word 4. A track begins with eight words: the block << 16 | the
SM; the role's code; the global timer and the SM's cycle count as the role begins; both as it ends; how many
marks it made; and the cycles that it waited. A mark is a cycle count, then its number << 24 | its code.
"""

from __future__ import annotations

from tilewright import ir
from tilewright.backends.cuda.role import Role, Rule

HEADER_WORDS, TRACK_WORDS, CODE_BITS = 4, 8, 24


def _mark(role: Role, op: ir.Op) -> None:
    (number, records), code, kind = op.operands, op.attrs["code"], op.attrs["kind"]
    if kind == "role" and code % 2:
        role.line("track_close(track);")
    elif kind == "role":
        role.unit.helpers.atomic("add", ir.dtypes.uint64)
        role.line(f"Track track = track_open({role.arguments.tensor(records)}, thread == 0, {code});")
    else:
        with role.out.braces():
            role.line("const u64 now = sm_cycles();")
            if kind == "wait":
                role.line(f"track.waited {'+' if code % 2 else '-'}= now;")
            if op.attrs["kept"]:
                role.line(f"track_record(track, now, {code}, {role.scalar(number)});")


RULES: dict[str, Rule] = {"mark": _mark}

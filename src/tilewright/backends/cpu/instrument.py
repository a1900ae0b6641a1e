"""A timeline's marks.

The records are int64 words. Word 0 counts the marks made, word 1 is how many there is room for, and marks
follow from word 8, out of the counter's cache line. A mark is its thread, nanoseconds, code and number.
"""

from __future__ import annotations

from tilewright import ir
from tilewright.backends.cpu.function import Function, Rule

HEADER_WORDS, MARK_WORDS = 8, 4

_HELPER = f"""#include <pthread.h>
#include <time.h>
static void record_mark(i64 *records, i64 code, i64 number) {{
  const i64 at = __atomic_fetch_add(records, 1, __ATOMIC_RELAXED);
  if (at >= records[1]) return;
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  i64 *const mark = records + {HEADER_WORDS} + {MARK_WORDS} * at;
  mark[0] = (i64)pthread_self(), mark[1] = now.tv_sec * 1000000000ll + now.tv_nsec;
  mark[2] = code, mark[3] = number;
}}"""


def _mark(f: Function, op: ir.Op) -> None:
    number, records = map(f.scalar, op.operands)
    f.line(f"{f.unit.helpers.define('record_mark', _HELPER)}({records}, {op.attrs['code']}, {number});")


RULES: dict[str, Rule] = {"mark": _mark}

"""Random spellings of two computations, a GEMM and attention's chain of dots. All mean the same."""

import importlib.util
import random
from dataclasses import dataclass, replace

import torch

STEP, ROWS = 32, 64
# Each has the loop's first lines and the last lines of its body. `k` becomes an index of STEP elements.
LOOPS = {
    "tiles": (["for k in tw.tiles(K, STEP):"], []),
    "range": (["for i in range(steps):", "    k = slice(i * STEP, i * STEP + STEP)"], []),
    "downwards": (
        ["for i in range((K - 1) // STEP, -1, -1):", "    k = slice(i * STEP, i * STEP + STEP)"],
        [],
    ),
    "carried": (["for _ in range(steps):", "    k = slice(at, at + STEP)"], ["at += STEP"]),
    "while": (["while at < K:", "    k = slice(at, at + STEP)"], ["at += STEP"]),
    "break": (["for k in tw.tiles(K, STEP):", "    if k.start >= ends[0]:", "        break"], []),
    "while True": (
        ["while True:", "    k = slice(at, at + STEP)"],
        ["at += STEP", "if at >= K:", "    break"],
    ),
    "linked": (["while at < K:", "    k = slice(at, at + STEP)"], ["at = links[at // STEP] * STEP"]),
    "counted": (
        [
            "for i in range((tw.arange(64) * STEP < K).sum()):",
            "    k = slice(i * STEP, i * STEP + STEP)",
        ],
        [],
    ),
    "from a tile": (
        [
            "for i in range(steps):",
            "    at = (tw.arange(16) * STEP)[i] // STEP * STEP",
            "    k = slice(at, at + STEP)",
        ],
        [],
    ),
    "tile break": (
        ["while True:", "    k = slice(at, at + STEP)"],
        ["at += STEP", "if (tw.zeros(8) + at).max() >= K:", "    break"],
    ),
    "continue": (
        [
            "for i in range(2 * steps + 1):",
            "    if keep[i] == 0:",
            "        continue",
            "    k = slice(at, at + STEP)",
        ],
        ["at += STEP"],
    ),
    "both": (
        [
            "for i in range(2 * K):",
            "    if at >= K:",
            "        break",
            "    if keep[i] == 0:",
            "        continue",
            "    k = slice(at, at + STEP)",
        ],
        ["at += STEP"],
    ),
}


@dataclass(frozen=True)
class Spelling:
    is_chain: bool
    loop: str
    is_copied: bool  # the streamed tile is read once, and named
    is_transposed: bool  # its tensor is stored transposed
    is_scaled: bool  # the sum is scaled at each step, and not after the loop
    extra: str | None  # where another use of the tile stands
    is_gathered: bool = False  # its tensor's rows are shuffled, and a table has their places
    names_rows: bool = True  # or else each use reads the table again
    has_bias: bool = False  # a tile is added to the chain's first dot
    shift: int = 0  # elements added to the stride of its rows, which then lie on 8 or 4 bytes

    @staticmethod
    def of(seed):
        """Neighbouring seeds go through every loop."""
        r = random.Random(seed)
        flags = (r.random() < 0.4 for _ in range(3))
        loop, extra = list(LOOPS)[seed % len(LOOPS)], r.choice([None, "before", "after"])
        spelling = Spelling(r.random() < 0.5, loop, *flags, extra, r.random() < 0.3)
        has_bias, shift = spelling.is_chain and r.random() < 0.5, r.choice([0, 0, 0, 4, 2])
        return replace(spelling, names_rows=r.random() < 0.4, has_bias=has_bias, shift=shift)

    def source(self):
        head, tail = LOOPS[self.loop]
        rows, body = "k" if self.is_transposed else ":", []
        if self.is_gathered:
            rows = f"table[{rows if self.is_transposed else ':ROWS'}]"
            if self.names_rows:
                rows, body = "rows", [f"rows = {rows}.copy()"]
        x = f"x[{rows}, :].T" if self.is_transposed else f"x[{rows}, k]"
        if self.is_copied:
            x, body = "tile", [*body, f"tile = {x}.copy()"]
        scores = f"w[m, :] @ {x}" + " + a[m, k]" * self.has_bias
        term = f"tw.clip({scores}, -4, 4).astype(x.dtype) @ {x}.T" if self.is_chain else f"a[m, k] @ {x}.T"
        body += [f"acc += 0.5 * ({term})" if self.is_scaled else f"acc += {term}"]
        if self.extra:
            body.insert(
                len(body) - (self.extra == "before"), f"squares += ({x}.astype(tw.float32) ** 2).sum(1)"
            )
        lines = [
            "acc, squares, at, K = tw.zeros((m, ROWS)), tw.zeros(ROWS), 0, a.shape[1]",
            "steps = (K + STEP - 1) // STEP",
            *head,
            *(f"    {line}" for line in (*body, *tail)),
            f"out[m, :] = acc * {1 if self.is_scaled else 0.5} + squares",
        ]
        return "\n".join(
            [
                f"import tilewright as tw\nSTEP, ROWS = {STEP}, {ROWS}\n@tw.jit",
                "def kernel(a, w, x, ends, links, keep, table, out):",
                f"    assert x.shape == (ROWS, a.shape[1]){'[::-1]' * self.is_transposed}",
                "    for m in tw.parallel(a.shape[0], 64):",
                *(f"        {line}" for line in lines),
            ]
        )

    def kernel(self, directory):
        path = directory / "spelling.py"
        path.write_text(self.source())
        spec = importlib.util.spec_from_file_location("spelling", path)
        spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
        return module.kernel

    def arguments(self, k, seed=0):
        """Small integers, so that every order of the sums is exact. NaN lies past the end of K."""
        generator, steps = torch.Generator().manual_seed(seed), -(-k // STEP)

        def numbers(rows, columns, shift=0):
            whole = torch.full((rows + STEP, columns + STEP + shift), torch.nan, dtype=torch.bfloat16)
            return whole[:rows, :columns].copy_(torch.randint(-3, 4, (rows, columns), generator=generator))

        order = [0, *(1 + torch.randperm(steps - 1, generator=generator)).tolist(), steps]
        links, keep = torch.zeros(steps, dtype=torch.int32), torch.zeros(2 * k, dtype=torch.int32)
        links[order[:-1]] = torch.tensor(order[1:], dtype=torch.int32)
        keep[torch.randperm(2 * steps + 1, generator=generator)[:steps]] = 1
        x = numbers(k, ROWS, self.shift) if self.is_transposed else numbers(ROWS, k, self.shift)
        table = torch.randperm(len(x), generator=generator) if self.is_gathered else torch.arange(len(x))
        out = torch.full((150, ROWS), torch.nan)
        return numbers(150, k), numbers(150, ROWS), x, torch.tensor([k]), links, keep, table.int(), out

    def expected(self, a, w, x, ends, links, keep, table, out):
        a, w, x = a.double(), w.double(), x[table].double().T if self.is_transposed else x[table].double()
        left = (w @ x + a * self.has_bias).clip(-4, 4) if self.is_chain else a
        return 0.5 * left @ x.T + (x.square().sum(1) if self.extra else 0)

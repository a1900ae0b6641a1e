"""What a recorded call assumed of its sizes, and the Python that tests another call for the same."""

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from tilewright.ops.plans.symbols import Size, Terms, settled, sizes_in, spelled, terms_of, value_of

Range = tuple[float, float]

_ANY: Range = -math.inf, math.inf


@dataclass
class _Unknown:
    value: int
    inputs: frozenset[int]  # the unknowns that it was computed from, and that were not computed themselves
    implied: Range  # by how it is computed; any narrower range has to be tested
    low: float
    high: float


class Trace:
    """The unknowns of one call and the guards on them, in order."""

    def __init__(self) -> None:
        self.scope: dict[str, Any] = {}  # the functions that the guards call
        self._unknowns: list[_Unknown] = []
        self._lines: list[tuple[str, tuple[Any, ...], int | None]] = []  # text, operands, what it defines
        self._seen: dict[str, Any] = {}

    def input(self, value: int) -> Any:
        """A size or stride of 2 or more, which the plan will read into the name that `spelled` gives it."""
        number = len(self._unknowns)
        self._unknowns.append(_Unknown(value, frozenset([number]), (0, math.inf), 2, math.inf))
        self._lines.append(("", (), number))
        return self.size({(number,): 1})

    def size(self, terms: Terms) -> Any:
        """An `int`, if the guards leave it only one value."""
        folded: Terms = {}
        for product, coefficient in terms.items():
            free = []
            for i in product:
                if (unknown := self._unknowns[i]).low == unknown.high:
                    coefficient *= unknown.value
                else:
                    free.append(i)
            folded[tuple(free)] = folded.get(tuple(free), 0) + coefficient
        folded = {product: coefficient for product, coefficient in folded.items() if coefficient}
        value = sum(c * math.prod(self._unknowns[i].value for i in product) for product, c in folded.items())
        return Size(self, folded, value) if any(folded) else value

    def derived(self, text: str, operands: tuple[Any, ...], value: int, implied: Range) -> Any:
        """The result of something that is no polynomial."""
        if (key := text.format(*map(spelled, operands))) not in self._seen:
            self._seen[key] = number = len(self._unknowns)
            self._unknowns.append(_Unknown(value, self.inputs_of(operands), implied, *implied))
            self._lines.append((text, operands, number))
        return self.size({(self._seen[key],): 1})

    def inputs_of(self, x: Any) -> frozenset[int]:
        unknowns = (self._unknowns[i] for size in sizes_in(x) for product in size.terms for i in product)
        return frozenset().union(*(unknown.inputs for unknown in unknowns))

    def guard(self, text: str, *operands: Any) -> None:
        if (key := text.format(*map(spelled, operands))) not in self._seen:
            self._seen[key] = None
            self._lines.append((text, operands, None))

    def range_of(self, x: Any) -> Range:
        low: float = 0
        high: float = 0
        for product, coefficient in terms_of(settled(x)).items():
            factors = [self._unknowns[i] for i in product]
            if any(factor.low < 0 for factor in factors) and len(factors) > 1:
                return _ANY
            ends = math.prod(f.low for f in factors), math.prod(f.high for f in factors)
            least, most = sorted(coefficient * end for end in ends)
            low, high = low + least, high + most
        return low, high

    def is_negative(self, x: Any) -> bool:
        is_negative: bool = value_of(x) < 0
        x = -1 - x if is_negative else x
        if isinstance(x, Size) and self.range_of(x)[0] < 0:
            if line := self._line(x):
                unknown, slope, constant = line
                if slope > 0:
                    unknown.low = -(constant // slope)
                else:
                    unknown.high = constant // -slope
            else:
                self.guard("{} >= 0", x)
        return is_negative

    def is_zero(self, x: Any) -> bool:
        if isinstance(x, Size):
            low, high = self.range_of(x)
            if x.value == 0 and (line := self._line(x)):
                line[0].low = line[0].high = line[0].value
            elif low <= 0 <= high:
                self.guard("{} != 0" if x.value else "{} == 0", x)
        return bool(value_of(x) == 0)

    def _line(self, x: Size) -> tuple[_Unknown, int, int] | None:
        """The unknown, slope and constant of a size that is linear in one unknown."""
        product, *others = (product for product in x.terms if product)
        if others or len(product) > 1:
            return None
        return self._unknowns[product[0]], x.terms[product], x.terms.get((), 0)

    def code(self, users: Iterable[str], failure: str) -> list[str]:
        """Lines that test the guards, and compute the unknowns that they and the lines `users` need."""
        needed, lines = set(re.findall(r"\bn\d+\b", " ".join(users))), []
        for text, operands, number in reversed(self._lines):
            texts = [spelled(x) for x in operands]
            names = re.findall(r"\bn\d+\b", " ".join(texts))
            if number is None:
                lines += [f"if not ({text.format(*texts)}): {failure}"] * bool(names)
                needed.update(names)
                continue
            unknown, name = self._unknowns[number], f"n{number}"
            if unknown.low == unknown.high and not names:
                # If it is an input, it is tested with its tensor's other constants.
                lines += [f"{name} = {unknown.value}"] * (name in needed)
                continue
            tests = [f"{name} < {unknown.low}"] * (unknown.low > unknown.implied[0])
            tests += [f"{name} > {unknown.high}"] * (unknown.high < unknown.implied[1])
            lines += [f"if {' or '.join(tests)}: {failure}"] * bool(tests)
            if text and (tests or name in needed):
                lines.append(f"{name} = {text.format(*texts)}")
                needed.update(names)
        return lines[::-1]

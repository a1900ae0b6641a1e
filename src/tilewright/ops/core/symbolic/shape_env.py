"""What a recorded call assumed of its sizes, and the Python that tests another call for the same."""

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from tilewright.ops.core.symbolic.sizes import Size, Terms, simplified, sizes_in, spelled, terms_of, value_of

Range = tuple[float, float]

_ANY: Range = -math.inf, math.inf


@dataclass
class _Symbol:
    value: int
    inputs: frozenset[int]  # the symbols that it was computed from, and that were not computed themselves
    implied: Range  # by how it is computed; any narrower range has to be tested
    low: float
    high: float


class ShapeEnv:
    """The symbols of one call and the guards on them, in order."""

    def __init__(self) -> None:
        self.scope: dict[str, Any] = {}  # the functions that the guards call
        self._symbols: list[_Symbol] = []
        self._lines: list[tuple[str, tuple[Any, ...], int | None]] = []  # text, operands, what it defines
        self._seen: dict[str, Any] = {}

    def input(self, value: int) -> Any:
        """A size or stride of 2 or more, which the replay will read into the name that `spelled` gives it."""
        number = len(self._symbols)
        self._symbols.append(_Symbol(value, frozenset([number]), (0, math.inf), 2, math.inf))
        self._lines.append(("", (), number))
        return self.size({(number,): 1})

    def size(self, terms: Terms) -> Any:
        """An `int`, if the guards leave it only one value."""
        folded: Terms = {}
        for product, coefficient in terms.items():
            free = []
            for i in product:
                if (symbol := self._symbols[i]).low == symbol.high:
                    coefficient *= symbol.value
                else:
                    free.append(i)
            folded[tuple(free)] = folded.get(tuple(free), 0) + coefficient
        folded = {product: coefficient for product, coefficient in folded.items() if coefficient}
        value = sum(c * math.prod(self._symbols[i].value for i in product) for product, c in folded.items())
        return Size(self, folded, value) if any(folded) else value

    def derived(self, text: str, operands: tuple[Any, ...], value: int, implied: Range) -> Any:
        """The result of something that is no polynomial."""
        if (key := text.format(*map(spelled, operands))) not in self._seen:
            self._seen[key] = number = len(self._symbols)
            self._symbols.append(_Symbol(value, self.inputs_of(operands), implied, *implied))
            self._lines.append((text, operands, number))
        return self.size({(self._seen[key],): 1})

    def inputs_of(self, x: Any) -> frozenset[int]:
        symbols = (self._symbols[i] for size in sizes_in(x) for product in size.terms for i in product)
        return frozenset().union(*(symbol.inputs for symbol in symbols))

    def guard(self, text: str, *operands: Any) -> None:
        if (key := text.format(*map(spelled, operands))) not in self._seen:
            self._seen[key] = None
            self._lines.append((text, operands, None))

    def range_of(self, x: Any) -> Range:
        low: float = 0
        high: float = 0
        for product, coefficient in terms_of(simplified(x)).items():
            factors = [self._symbols[i] for i in product]
            if any(factor.low < 0 for factor in factors) and len(factors) > 1:
                return _ANY
            ends = math.prod(f.low for f in factors), math.prod(f.high for f in factors)
            smallest, largest = sorted(coefficient * end for end in ends)
            low, high = low + smallest, high + largest
        return low, high

    def is_negative(self, x: Any) -> bool:
        is_negative: bool = value_of(x) < 0
        x = -1 - x if is_negative else x
        if isinstance(x, Size) and self.range_of(x)[0] < 0:
            if line := self._line(x):
                symbol, slope, constant = line
                if slope > 0:
                    symbol.low = -(constant // slope)
                else:
                    symbol.high = constant // -slope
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

    def _line(self, x: Size) -> tuple[_Symbol, int, int] | None:
        """The symbol, slope and constant of a size that is linear in one symbol."""
        product, *others = (product for product in x.terms if product)
        if others or len(product) > 1:
            return None
        return self._symbols[product[0]], x.terms[product], x.terms.get((), 0)

    def code(self, users: Iterable[str], failure: str) -> list[str]:
        """Lines that test the guards, and compute the symbols that they and the lines `users` need."""
        needed, lines = set(re.findall(r"\bn\d+\b", " ".join(users))), []
        for text, operands, number in reversed(self._lines):
            texts = [spelled(x) for x in operands]
            names = re.findall(r"\bn\d+\b", " ".join(texts))
            if number is None:
                lines += [f"if not ({text.format(*texts)}): {failure}"] * bool(names)
                needed.update(names)
                continue
            symbol, name = self._symbols[number], f"n{number}"
            if symbol.low == symbol.high and not names:
                # If it is an input, it is tested with its tensor's other constants.
                lines += [f"{name} = {symbol.value}"] * (name in needed)
                continue
            tests = [f"{name} < {symbol.low}"] * (symbol.low > symbol.implied[0])
            tests += [f"{name} > {symbol.high}"] * (symbol.high < symbol.implied[1])
            lines += [f"if {' or '.join(tests)}: {failure}"] * bool(tests)
            if text and (tests or name in needed):
                lines.append(f"{name} = {text.format(*texts)}")
                needed.update(names)
        return lines[::-1]

"""Collects the helpers that emitted code calls, so that a module holds only those that it needs."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Mapping

from tilewright import ir
from tilewright.backends.expressions import C_TYPES


def code_of(text: str) -> str:
    """C without its comments and strings."""
    return re.sub(r'//.*|"[^"\n]*"', "", text)


class HelperSet:
    """The text of each helper that one module may use, by name."""

    def __init__(self, texts: Mapping[str, str]) -> None:
        self._texts = dict(texts)

    def names(self) -> set[str]:
        return set(self._texts)

    def define(self, name: str, text: str) -> str:
        self._texts[name] = text
        return name

    def define_native(self, op: ir.Op, body: str, before: str, after: str = "") -> str:
        """The function for a `native` operation. A digest tells apart bodies that are named alike."""
        function: ir.Native = op.attrs["function"]
        typed = zip(function.parameters, op.operands, strict=True)
        result, parameters = C_TYPES[op.result.dtype], ", ".join(f"{C_TYPES[x.dtype]} {n}" for n, x in typed)
        digest = hashlib.sha256(f"{result}{parameters}{body}".encode()).hexdigest()[:6]
        name = f"native_{re.sub(r'[^A-Za-z0-9]', '_', function.name)}_{digest}"
        lines = [f"  {line}" for line in body.splitlines() if line.strip()]
        return self.define(
            name, "\n".join([f"{before} {result} {name}({parameters}) {{", *lines, f"}}{after}"])
        )

    def needed_by(self, code: str) -> list[str]:
        """The text of each helper that `code` uses, after those that it uses in turn."""
        unused, ordered = dict(self._texts), []

        def visit(text: str) -> None:
            for name in re.findall(r"[A-Za-z_]\w*", code_of(text)):
                if (helper := unused.pop(name, None)) is not None:
                    visit(helper)
                    ordered.append(helper)

        visit(code)
        return ordered

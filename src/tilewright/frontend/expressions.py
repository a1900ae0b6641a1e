"""Evaluates expressions other than calls: constants by Python itself, and the rest by building IR."""

from __future__ import annotations

import ast
import functools
import inspect
import operator
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NoReturn

from tilewright import ir
from tilewright.frontend import flow, hints, limits, messages, python, values
from tilewright.frontend.closures import Closure, Session
from tilewright.frontend.evaluation import MUTATORS, evaluate, holds_only_constants, items, refuse_iterator
from tilewright.frontend.forms import ABSENT, Unusable
from tilewright.frontend.source import Helper, inlining, unmarked_helper
from tilewright.language.arrays import Array, Tile, check_size, scalar
from tilewright.language.context import builder, fail

Node = ast.stmt | ast.expr | ast.pattern
_SYNTAX_NAMES = {
    "ClassDef": "a class definition", "Delete": "del", "ImportFrom": "import", "YieldFrom": "yield",
    "TryStar": "try", "DictComp": "a dict comprehension", "SetComp": "a set comprehension",
    "NamedExpr": "the := operator", "MatchMapping": "a mapping pattern", "MatchStar": "a starred pattern",
}  # fmt: skip


class Expressions:
    """One running function. Method `Name` evaluates an `ast.Name`, and so on."""

    def __init__(self, function: Closure, session: Session, caller: ir.Location | None) -> None:
        self.function = function
        self.session = session
        self.caller = caller
        self.variables: dict[str, Any] = {}
        self.watched: dict[ast.expr, Any] | None = None  # in an assert, the value of each subexpression

    def call(self, function: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError

    def assign(self, target: ast.expr, value: Any) -> None:
        raise NotImplementedError

    def visit(self, node: Node, *arguments: Any) -> Any:
        """Runs the method for a node, and reports any Python error at the node's place."""
        b = builder()
        outer, b.location = b.location, self.function.source.location(node, self.caller)
        try:
            value = getattr(self, type(node).__name__, self.refuse)(node, *arguments)
        except ir.Error as error:
            error.location = error.location or b.location
            raise
        except Exception as error:
            raise hints.python_error(error) from error
        if isinstance(value, Tile):
            check_size(value.value.shape)
        if isinstance(value, Unusable):
            fail(f"`{ast.unparse(node)}` {value.reason}", hint=value.hint)
        b.location = outer
        if self.watched is not None and isinstance(node, ast.expr):
            self.watched[node] = value
        return value

    @contextmanager
    def at(self, node: Node) -> Iterator[None]:
        """Gives what is built meanwhile the location of `node`."""
        b = builder()
        outer, b.location = b.location, self.function.source.location(node, self.caller)
        yield
        b.location = outer

    def refuse(self, node: Node, *arguments: Any) -> NoReturn:
        kind = type(node).__name__
        name = _SYNTAX_NAMES.get(kind) or re.sub(r"(?<!^)([A-Z])", r" \1", kind).lower()
        fail(f"{name if ' ' in name else repr(name)} is not supported in a kernel")

    def lookup(self, name: str) -> Any:
        value = self.variables[name] if name in self.variables else self.function.outer(name)
        if value is ABSENT:
            fail(f"'{name}' has no value here")
        if isinstance(value, Tile) and value.weak:
            return scalar(value.value) if isinstance(ir.as_value(value.value), ir.Const) else value
        return value

    def made_here(self, container: Any) -> Any:
        self.session.reads.adopt(container)
        self.session.containers[id(container)] = container, builder().current
        return container

    def is_mutable(self, x: Any) -> bool:
        return self.session.containers.get(id(x), (None, None))[1] is builder().current

    def check_mutable(self, container: Any) -> None:
        if not self.is_mutable(container):
            fail(
                f"a {type(container).__name__} can be changed only in the loop body or branch that made it",
                hint="Assign a new tuple to the name instead, or unroll the loop with tw.unroll.",
            )

    def items(self, nodes: Sequence[ast.expr]) -> list[Any]:
        found: list[Any] = []
        for node in nodes:
            found += items(self.visit(node.value)) if isinstance(node, ast.Starred) else [self.visit(node)]
        return found

    def Constant(self, node: ast.Constant) -> Any:
        return node.value

    def Name(self, node: ast.Name) -> Any:
        return self.lookup(node.id)

    def Tuple(self, node: ast.Tuple) -> Any:
        return tuple(self.items(node.elts))

    def List(self, node: ast.List) -> Any:
        return self.made_here(self.items(node.elts))

    def Set(self, node: ast.Set) -> Any:
        return frozenset(self.items(node.elts))

    def Dict(self, node: ast.Dict) -> Any:
        result: dict[Any, Any] = {}
        for key, value in zip(node.keys, node.values, strict=True):
            result |= {self.visit(key): self.visit(value)} if key else evaluate(dict, self.visit(value))
        return self.made_here(result)

    def Slice(self, node: ast.Slice) -> Any:
        return slice(*(part and self.visit(part) for part in (node.lower, node.upper, node.step)))

    def Attribute(self, node: ast.Attribute) -> Any:
        try:
            holder = self.visit(node.value)
        except ir.CompileError as error:
            if isinstance(node.value, ast.Name) and node.value.id == "tl":  # pasted without its import
                error.hint = error.hint or hints.for_function(node.attr)
            raise
        return self.attribute(holder, node.attr)

    def attribute(self, holder: Any, name: str) -> Any:
        hints.check_attribute(holder, name)
        if isinstance(holder, list | dict | set) and name in MUTATORS:
            self.check_mutable(holder)
        if values.is_array(holder) and name == "flat":  # the same items, with no position to use up
            return holder.ravel()
        if _has_fixed_attributes(holder):
            return values.for_kernel(getattr(holder, name))
        reads = self.session.reads
        if reads.is_outside(holder) or holds_only_constants(holder):
            refuse_iterator(holder)
            with inlining(None):
                return reads.attribute(holder, name)
        # The kernel made this object, so only its class can change between launches.
        kind = type(holder)
        member = values.member(kind, name)
        if member is not None or reads.call(hasattr, [kind, name], {}):
            reads.attribute(kind, name)
        getter = {property: "fget", functools.cached_property: "func"}.get(type(member))
        if getter and (function := getattr(member, getter)):
            helper = function if isinstance(function, Helper) else unmarked_helper(function)
            return self.call(helper, [holder], {})
        hooks = [(type(member), "__get__"), (kind, "__getattribute__")]
        if inspect.getattr_static(holder, name, ABSENT) is ABSENT:
            hooks.append((kind, "__getattr__"))
        for owner, hook in hooks:
            if inspect.isfunction(method := getattr(owner, hook, None)) and not values.is_own(method):
                fail(f"a kernel cannot call '{method.__qualname__}'", hint="Mark it with @tw.inline.")
        return values.for_kernel(getattr(holder, name))

    def has_attribute(self, holder: Any, name: str) -> bool:
        if _has_fixed_attributes(holder):
            return hasattr(holder, name)
        reads = self.session.reads
        if reads.is_outside(holder) or holds_only_constants(holder):
            with inlining(None):
                return bool(reads.call(hasattr, [holder, name], {}))
        return reads.call(hasattr, [type(holder), name], {}) or hasattr(holder, name)

    def Subscript(self, node: ast.Subscript) -> Any:
        holder, key = self.visit(node.value), self.visit(node.slice)
        if hint := hints.for_operands(holder):
            fail("a span cannot be indexed", hint=hint)
        hints.check_item(holder, key)
        return evaluate(operator.getitem, holder, key)

    def BinOp(self, node: ast.BinOp) -> Any:
        return self.combine(node.op, self.operand(node.left), self.operand(node.right))

    def combine(self, operation: ast.operator, left: Any, right: Any) -> Any:
        limits.check_operation(operation, left, right)
        try:
            result = evaluate(python.BINARY[type(operation)], left, right)
        except TypeError as error:
            raise hints.python_error(error, hints.for_operands(left, right)) from error
        return self.made_here(result) if isinstance(result, list) else result

    def operand(self, node: ast.expr) -> Any:
        """The value of a node. If it is a view written out in place, it is read at its own location."""
        value = self.visit(node)
        if isinstance(value, Array) and isinstance(node, ast.Subscript):
            with self.at(node):
                value = value.copy()
        return value

    def UnaryOp(self, node: ast.UnaryOp) -> Any:
        return python.UNARY[type(node.op)](self.visit(node.operand))

    def choose(self, condition: Any, then: Callable[[], Any], otherwise: Callable[[], Any]) -> Any:
        test = flow.truth(condition)
        if isinstance(test, ir.Const):
            return then() if test.value else otherwise()
        merged = flow.branch(test, then, otherwise)
        return self.choose(scalar(test), then, otherwise) if merged is None else merged[0]

    def test(self, node: ast.expr, at: int = 0) -> Any:
        """The truth of a node, for which the operands of `and` and `or` need no common type."""
        if not isinstance(node, ast.BoolOp):
            value = self.visit(node)
            with self.at(node):
                return scalar(flow.truth(value))
        left = self.test(node.values[at])
        if at + 1 == len(node.values):
            return left
        sides = [lambda: self.test(node, at + 1), lambda: isinstance(node.op, ast.Or)]
        return self.choose(left, *(sides if isinstance(node.op, ast.And) else sides[::-1]))

    def IfExp(self, node: ast.IfExp) -> Any:
        return self.choose(
            self.test(node.test), lambda: self.visit(node.body), lambda: self.visit(node.orelse)
        )

    def BoolOp(self, node: ast.BoolOp, at: int = 0) -> Any:
        left = self.visit(node.values[at])
        if at + 1 == len(node.values):
            return left
        sides = [lambda: self.BoolOp(node, at + 1), lambda: left]
        return self.choose(left, *(sides if isinstance(node.op, ast.And) else sides[::-1]))

    def Compare(self, node: ast.Compare) -> Any:
        def chain(left: Any, at: int) -> Any:
            right = self.visit(node.comparators[at])
            try:
                holds = python.COMPARISONS[type(node.ops[at])](left, right)
            except TypeError as error:
                raise hints.python_error(error, hints.for_operands(left, right)) from error
            is_last = at + 1 == len(node.ops)
            return holds if is_last else self.choose(holds, lambda: chain(right, at + 1), lambda: False)

        return chain(self.visit(node.left), 0)

    def JoinedStr(self, node: ast.JoinedStr) -> Any:
        parts: list[str | messages.Field] = []
        for piece in node.values:
            if isinstance(piece, ast.FormattedValue):
                value = messages.conversion(self.visit(piece.value), piece.conversion)
                parts += messages.parts_of(value, self.visit(piece.format_spec) if piece.format_spec else "")
            else:
                parts.append(self.visit(piece))
        texts = [part for part in parts if isinstance(part, str)]
        return "".join(texts) if len(texts) == len(parts) else messages.Text(tuple(parts))

    def ListComp(self, node: ast.ListComp | ast.GeneratorExp) -> Any:
        scope = type(self)(replace(self.function, outer=self.lookup), self.session, self.caller)

        def results(clauses: Sequence[ast.comprehension]) -> Iterator[Any]:
            if not clauses:
                yield scope.visit(node.elt)
                return
            for item in items(scope.visit(clauses[0].iter)):
                self.session.count_copy()
                scope.assign(clauses[0].target, item)
                if all(evaluate(bool, scope.visit(test)) for test in clauses[0].ifs):
                    yield from results(clauses[1:])

        return self.made_here(list(results(node.generators)))

    GeneratorExp = ListComp


def _has_fixed_attributes(x: object) -> bool:
    return not callable(x) and values.is_plain(x)

"""Runs functions, and the statements in them that neither branch nor loop."""

from __future__ import annotations

import ast
import operator
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from typing import Any

from tilewright import ir
from tilewright.frontend import evaluation, flow, limits, messages, syntax
from tilewright.frontend.branches import LEAVE, RAISED, RESULT, RETURNED, RUNNING, SKIP
from tilewright.frontend.closures import Closure
from tilewright.frontend.evaluation import evaluate
from tilewright.frontend.flow import Variables
from tilewright.frontend.forms import ABSENT, Unusable
from tilewright.frontend.loops import Loops
from tilewright.frontend.values import for_kernel
from tilewright.ir import dtypes
from tilewright.language import indexing
from tilewright.language.arrays import Array, Tensor, Tile, describe
from tilewright.language.context import builder, current, fail
from tilewright.language.events import Events
from tilewright.language.launches import Scope
from tilewright.language.loops import Span

_SCOPE_LOCAL = Unusable("belongs to a role or launch that has ended")


def _name_value(name: str, x: Any) -> None:
    """Lends an author's name to the IR value behind `x`."""
    value = getattr(x, {Tile: "value", Span: "first", Events: "array", Tensor: "base"}.get(type(x), ""), None)
    if isinstance(value, ir.Value) and not isinstance(value, ir.Const):
        value.name = value.name or name


class Statements(Loops):
    """One running function. Method `If` runs an `ast.If`, and so on."""

    def run(self, arguments: Variables) -> Any:
        tree = self.function.tree
        body = [tree.body] if isinstance(tree, ast.Lambda) else tree.body
        self.variables = dict.fromkeys(syntax.assigned(body, {}), ABSENT) | arguments
        if isinstance(tree, ast.Lambda):
            return self.visit(tree.body)
        self.variables |= RUNNING | {RESULT: ABSENT}
        self.unset_if_skipped = set()
        self.tensors = {name for name, x in arguments.items() if isinstance(x, Tensor)}
        self.block([*tree.body, ast.copy_location(ast.Return(None), tree)])
        result = self.variables[RESULT]
        if isinstance(result, Unusable):
            fail(f"the result of {tree.name} {result.reason}")
        return None if result is ABSENT else result

    def inline(self, function: Closure, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        try:
            bound = function.signature.bind(*args, **kwargs)
        except TypeError as error:
            fail(f"{getattr(function.tree, 'name', 'this lambda')}{function.signature}: {error}")
        bound.apply_defaults()
        if self.session.depth == limits.MAX_INLINE_DEPTH:
            raise ir.CompileError(
                f"helpers are nested more than {limits.MAX_INLINE_DEPTH} deep",
                self.function.source.location(self.function.tree, None),
                hint="Every call is inlined, so recursion must end on a compile-time constant.",
            )
        self.session.count_copy()
        self.session.depth += 1
        arguments = {name: for_kernel(value) for name, value in bound.arguments.items()}
        try:
            return Statements(function, self.session, builder().location).run(arguments)
        finally:
            self.session.depth -= 1

    # Assignment

    def assign(self, target: ast.expr, value: Any) -> None:
        if isinstance(target, ast.Name):
            _name_value(target.id, value)
            self.variables[target.id] = value
        elif isinstance(target, ast.Tuple | ast.List):
            self._unpack(target.elts, value)
        elif isinstance(target, ast.Subscript):
            self._set_item(target, self.visit(target.value), self.visit(target.slice), value)
        else:
            fail("a kernel cannot assign to an attribute")

    def _unpack(self, targets: Sequence[ast.expr], value: Any) -> None:
        if not isinstance(value, Iterable):
            fail(f"cannot unpack {describe(value)} into {len(targets)} names")
        items = list(evaluation.items(value))
        for at, target in enumerate(targets):
            if isinstance(target, ast.Starred) and len(items) >= len(targets) - 1:
                end = len(items) - (len(targets) - at - 1)
                items[at:end] = [items[at:end]]
        if len(items) != len(targets):
            fail(f"cannot unpack {len(items)} values into {len(targets)} names")
        for target, item in zip(targets, items, strict=True):
            self.assign(target.value if isinstance(target, ast.Starred) else target, item)

    def _set_item(self, target: ast.Subscript, holder: Any, key: Any, value: Any) -> None:
        if isinstance(holder, Tile) and isinstance(target.value, ast.Name):
            _check_is_value(holder)
            if target.value.id not in self.variables:
                fail(
                    f"'{target.value.id}' is a tile of the function around this one, and tiles are values",
                    hint="Pass it in, and return the changed tile.",
                )
            self.variables[target.value.id] = indexing.replace_part(holder, key, value)
            return
        if not isinstance(holder, Array):
            self.check_mutable(holder)
        evaluate(operator.setitem, holder, key, value)

    def Assign(self, node: ast.Assign) -> None:
        value = self.visit(node.value)
        for target in node.targets:
            if isinstance(target, ast.Name) and self._is_lost_write(target.id, node):
                fail(
                    f"this gives the name '{target.id}' a new meaning, and writes nothing to the tensor",
                    hint=f"Assign to an index, as in {target.id}[m] = ... or {target.id}[...] = ...",
                )
            self.assign(target, value)

    def _is_lost_write(self, name: str, node: ast.Assign) -> bool:
        return name in self.tensors and not syntax.may_be_read_again(self.function.tree, node, name)

    def AnnAssign(self, node: ast.AnnAssign) -> None:
        if node.value is not None:
            self.assign(node.target, self.visit(node.value))

    def AugAssign(self, node: ast.AugAssign) -> None:
        target = node.target
        if isinstance(target, ast.Subscript):
            holder, key = self.visit(target.value), self.visit(target.slice)
            old = evaluate(operator.getitem, holder, key)
        else:
            old = self.visit(target)
        new = self.combine(node.op, old, self.visit(node.value))
        if isinstance(target, ast.Subscript) and isinstance(holder, Array):
            self._set_item(target, holder, key, new)
            return
        if isinstance(old, list):
            self.check_mutable(old)
        if isinstance(old, Tensor | list):
            old[slice(None) if isinstance(old, list) else ...] = new  # type: ignore[index]
            return
        if isinstance(old, Tile) and old.ndim:
            _check_is_value(old)
            if dtypes.category(new.dtype) > dtypes.category(old.dtype):
                fail(
                    f"the {new.dtype} result cannot be kept in {describe(old)}",
                    hint="Write x = x + y instead.",
                )
            new = new.astype(old.dtype)
        if isinstance(target, ast.Subscript):
            self._set_item(target, holder, key, new)
        else:
            self.assign(target, new)

    # Simple statements

    def Expr(self, node: ast.Expr) -> None:
        self.visit(node.value)

    def Pass(self, node: ast.Pass) -> None:
        return

    def FunctionDef(self, node: ast.FunctionDef) -> None:
        if node.decorator_list:
            fail(
                "a decorator is not supported in a kernel",
                hint="A function defined here is inlined as it is.",
            )
        self.variables[node.name] = self.Lambda(node)

    def Continue(self, node: ast.Continue) -> None:
        self.variables[SKIP] = True

    def Break(self, node: ast.Break) -> None:
        self.variables |= {SKIP: True, LEAVE: True}

    def Return(self, node: ast.Return) -> None:
        result = node.value and self.visit(node.value)
        if result is not None and self.caller is None:
            fail("a kernel returns nothing", hint="Write the result to a tensor that is passed in.")
        self.variables |= {SKIP: True, LEAVE: True, RETURNED: True, RESULT: result}

    def Assert(self, node: ast.Assert) -> None:
        is_conjunction = isinstance(node.test, ast.BoolOp) and isinstance(node.test.op, ast.And)
        for test in getattr(node.test, "values", []) if is_conjunction else [node.test]:
            self.watched = seen = dict[ast.expr, Any]()
            condition, self.watched = flow.truth(self.test(test)), None
            text = self.visit(node.msg) if node.msg else f"assert {ast.unparse(test)} failed"
            message = [text] if isinstance(text, str) else messages.scalar_parts(text)
            builder().location = self.function.source.location(test, self.caller)
            current().demand(condition, *message, *messages.witnesses(test, seen))

    def Raise(self, node: ast.Raise) -> None:
        arguments = self.items(node.exc.args) if isinstance(node.exc, ast.Call) else []
        text = arguments[0] if arguments else ast.unparse(node)
        message = [text] if isinstance(text, str) else messages.scalar_parts(text)
        current().demand(flow.truth(False), *message)
        self.variables[RAISED] = True

    def With(self, node: ast.With) -> None:
        before, location = dict(self.variables), builder().location
        with ExitStack() as stack:
            for item in node.items:
                scope = self.visit(item.context_expr)
                if not isinstance(scope, Scope) or item.optional_vars:
                    fail("a kernel's with statement takes tw.launch(...) or tw.role(...), without `as`")
                stack.enter_context(scope)
            self.block(node.body)
            builder().location = location
        if self.variables[SKIP] is not False and (
            self.caller or not syntax.is_last(self.function.tree, node)
        ):
            fail("this role or launch jumps over the statements after it", hint="Use if instead.")
        # Each role starts from the launch's own variables, whatever the roles above it did to theirs.
        is_role = current().launch is not None
        lost = [name for name in syntax.assigned(node.body, before) if before[name] is ABSENT or not is_role]
        self.variables = before | dict.fromkeys(lost, _SCOPE_LOCAL)


def _check_is_value(tile: Tile) -> None:
    if tile.stands_for_view:
        fail(
            "this was a view, but has been read into a tile, so the write would not reach the tensor",
            hint="Assign to an index of the tensor itself, or take .copy() first.",
        )

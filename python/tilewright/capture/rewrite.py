"""Rewrites a function so that its statements can be recorded.

Operators and subscripts can be overloaded, but assignment, `if`, `for`, `and` and their kin cannot.
Each of those becomes a call on a `Frame`, which the rewritten function takes as its first argument:

    if ready and i < n:       _1 = frame.branch(frame.both(ready, lambda: i < n))
        y = x + 1             if _1.then():
                                  y = frame.assign("y", frame.load("x", x) + 1)
                              _1.end()

The frame acts as plain Python on plain values. File names, line numbers, globals and closure cells
are the original's, so tracebacks and debuggers show the user's code.
"""

from __future__ import annotations

import ast
import inspect
from collections.abc import Callable, Iterator, Mapping
from functools import cache
from types import CellType, CodeType, FunctionType
from typing import Any, NamedTuple

from tilewright._core import CompileError, Loc
from tilewright.capture.errors import error

FRAME = "_tilewright_"

_STATIC_TYPES = ("int", "float", "bool", "str")
_COMPARISONS = {
    ast.Eq: "==",
    ast.NotEq: "!=",
    ast.Lt: "<",
    ast.LtE: "<=",
    ast.Gt: ">",
    ast.GtE: ">=",
}


class Rewritten(NamedTuple):
    code: CodeType
    declared: frozenset[str]
    """The parameters that a statement such as `A: T.Tensor(...)` gives a type."""

    def instantiate(self, fn: FunctionType, visible: Mapping[str, Any]) -> Callable[..., Any]:
        """The rewritten `fn`. `visible` supplies variables that only its annotations name."""
        cells = dict(zip(fn.__code__.co_freevars, fn.__closure__ or (), strict=True))
        closure = tuple(
            cells[name] if name in cells else CellType(visible[name])
            for name in self.code.co_freevars
        )
        return FunctionType(self.code, fn.__globals__, fn.__name__, None, closure)


def rewrite(code: CodeType, visible: frozenset[str] = frozenset()) -> Rewritten:
    """Its parameters become the frame, then the original's in `co_varnames` order, by position."""
    # Code objects compare equal even if their files or the annotations in their bodies differ.
    try:
        return _rewrite(code, id(code), visible)
    except RecursionError:
        message = f"the source of `{code.co_name}` nests deeper than Python allows"
        hint = "split its longest expression, or its longest chain of `elif`"
        raise error(message, hint, Loc(code.co_filename, code.co_firstlineno)) from None


def parameter_names(code: CodeType) -> tuple[str, ...]:
    stars = code.co_flags & (inspect.CO_VARARGS | inspect.CO_VARKEYWORDS)
    return code.co_varnames[: code.co_argcount + code.co_kwonlyargcount + stars.bit_count()]


@cache
def _rewrite(code: CodeType, identity: int, visible: frozenset[str]) -> Rewritten:
    source = _parse(code)
    rewriter = _Rewriter(code)
    inner = _define(source, source.name, [FRAME, *rewriter.parameters], rewriter.block(source.body))
    outer = _define(source, "enclosing", sorted({*code.co_freevars, *visible}), [inner])
    if source.name not in code.co_freevars:
        outer.body.insert(0, ast.Global([source.name], **_place(source)))
    module = compile(ast.Module([outer], []), code.co_filename, "exec", dont_inherit=True)
    return Rewritten(only_child(only_child(module)), frozenset(rewriter.declared))


def _parse(code: CodeType) -> ast.FunctionDef:
    at = Loc(code.co_filename, code.co_firstlineno)
    try:
        lines, first = inspect.getsourcelines(code)
    except OSError:
        hint = "define kernels and macros in a file or a notebook cell"
        raise error(f"the source of `{code.co_name}` is not available", hint, at) from None
    # Nesting an indented function under an `if`, rather than dedenting it, keeps its columns.
    indented = lines[0][0].isspace()
    prefix = "\n" * (first - 2) + "if 1:\n" if indented else "\n" * (first - 1)
    node = None
    if code.co_name != "<lambda>":
        node = ast.parse(prefix + "".join(lines), code.co_filename).body[0]
        node = node.body[0] if isinstance(node, ast.If) else node
    if not isinstance(node, ast.FunctionDef) or code.co_flags & inspect.CO_GENERATOR:
        raise error("a kernel or macro must be a plain `def` function", at=at)
    return node


def only_child(code: CodeType) -> CodeType:
    return next(constant for constant in code.co_consts if isinstance(constant, CodeType))


def _place(node: Any) -> dict[str, Any]:
    """The start of `node`, so that a hook for a compound statement reports its first line."""
    line, column = node.lineno, node.col_offset
    return {"lineno": line, "end_lineno": line, "col_offset": column, "end_col_offset": column}


def _arguments(names: list[str], at: ast.AST) -> ast.arguments:
    return ast.arguments(
        [], [ast.arg(name, **_place(at)) for name in names], None, [], [], None, []
    )


def _define(like: ast.FunctionDef, name: str, args: list[str], body: list[ast.stmt]) -> Any:
    fields: dict[str, Any] = {**vars(like), "decorator_list": [], "returns": None}
    fields.update(name=name, args=_arguments(args, like), body=body)
    return ast.FunctionDef(**fields)


def _read(name: str, at: ast.AST) -> ast.Name:
    return ast.Name(name, ast.Load(), **_place(at))


def _write(name: str, value: ast.expr, at: ast.AST) -> ast.stmt:
    return ast.Assign([ast.Name(name, ast.Store(), **_place(at))], value, **_place(at))


def _call(at: ast.AST, receiver: str, method: str, *args: ast.expr | str) -> ast.Call:
    place = _place(at)
    function = ast.Attribute(_read(receiver, at), method, ast.Load(), **place)
    nodes = [ast.Constant(arg, **place) if isinstance(arg, str) else arg for arg in args]
    return ast.Call(function, nodes, [], **place)


def _do(call: ast.expr) -> ast.stmt:
    return ast.Expr(call, **_place(call))


def _when(test: ast.expr, body: list[ast.stmt]) -> ast.stmt:
    return ast.If(test, body, [], **_place(test))


class _Rewriter(ast.NodeTransformer):
    def __init__(self, code: CodeType) -> None:
        self.file = code.co_filename
        self.parameters = parameter_names(code)
        self.locals = {*code.co_varnames, *code.co_cellvars}
        self.declared: set[str] = set()
        self.loops: list[str] = []
        self.temporaries = 0

    def block(self, statements: list[ast.stmt]) -> list[ast.stmt]:
        result: list[ast.stmt] = []
        for statement in statements:
            new = self.visit(statement)
            result += new if isinstance(new, list) else [new]
        return result

    def temporary(self) -> str:
        self.temporaries += 1
        return f"{FRAME}{self.temporaries}"

    def deferred(self, node: ast.expr) -> ast.expr:
        return ast.Lambda(_arguments([], node), self.visit(node), **_place(node))

    def unsupported(self, node: ast.stmt, what: str) -> CompileError:
        return error(f"{what} is not supported in a kernel", at=Loc(self.file, node.lineno))

    # Names

    def visit_Constant(self, node: ast.Constant) -> ast.expr:
        return node

    def visit_Name(self, node: ast.Name) -> ast.expr:
        if node.id in self.locals and isinstance(node.ctx, ast.Load):
            return _call(node, FRAME, "load", node.id, node)
        return node

    def visit_FunctionDef(self, node: ast.FunctionDef | ast.ClassDef) -> list[ast.stmt]:
        """A nested definition is ordinary Python, unless its own decorator rewrites it."""
        return [node, _do(_call(node, FRAME, "bind", node.name, _read(node.name, node)))]

    visit_ClassDef = visit_FunctionDef

    def visit_Nonlocal(self, node: ast.Nonlocal) -> list[ast.stmt]:
        return [node, *(_do(_call(node, FRAME, "bind", n, _read(n, node))) for n in node.names)]

    # Assignment

    def scatter(self, target: ast.expr, leaves: list[tuple[ast.expr, str]]) -> ast.expr:
        """`target` with a temporary in place of each name or subscript, which joins `leaves`."""
        if isinstance(target, ast.Tuple | ast.List):
            parts = [self.scatter(part, leaves) for part in target.elts]
            return ast.Tuple(parts, ast.Store(), **_place(target))
        if isinstance(target, ast.Starred):
            return ast.Starred(self.scatter(target.value, leaves), ast.Store(), **_place(target))
        leaves.append((target, self.temporary()))
        return ast.Name(leaves[-1][1], ast.Store(), **_place(target))

    def store(self, target: ast.expr, value: ast.expr, hook: str = "assign") -> ast.stmt:
        if isinstance(target, ast.Name):
            return _write(target.id, _call(target, FRAME, hook, target.id, value), target)
        return ast.Assign([self.visit(target)], value, **_place(target))

    def assign(self, targets: list[ast.expr], value: ast.expr) -> Iterator[ast.stmt]:
        if len(targets) == 1 and not isinstance(targets[0], ast.Tuple | ast.List):
            yield self.store(targets[0], value)
            return
        leaves: list[tuple[ast.expr, str]] = []
        yield ast.Assign([self.scatter(t, leaves) for t in targets], value, **_place(targets[0]))
        # Every value is read before any is stored, so that a swap works.
        for target, held in leaves:
            name = target.id if isinstance(target, ast.Name) else "value"
            yield _write(held, _call(target, FRAME, "keep", name, _read(held, target)), target)
        for target, held in leaves:
            yield self.store(target, _read(held, target))

    def bind_indices(self, target: ast.expr, source: str) -> Iterator[ast.stmt]:
        """Binds the target of a `for` or `with`, which is never a store to a variable."""
        value: ast.expr = _read(source, target)
        if isinstance(target, ast.Tuple | ast.List):
            starred = any(isinstance(part, ast.Starred) for part in target.elts)
            count = ast.Constant(None if starred else len(target.elts), **_place(target))
            value = _call(target, FRAME, "indices", value, count)
        leaves: list[tuple[ast.expr, str]] = []
        yield ast.Assign([self.scatter(target, leaves)], value, **_place(target))
        for leaf, held in leaves:
            yield self.store(leaf, _read(held, leaf), "bind")

    def visit_Assign(self, node: ast.Assign) -> list[ast.stmt]:
        return list(self.assign(node.targets, self.visit(node.value)))

    def visit_AugAssign(self, node: ast.AugAssign) -> Any:
        if not isinstance(node.target, ast.Name):
            return self.generic_visit(node)
        held = self.temporary()
        place = ast.Name(held, ast.Store(), **_place(node))
        return [
            _write(held, self.visit(_read(node.target.id, node)), node),
            ast.AugAssign(place, node.op, self.visit(node.value), **_place(node)),
            self.store(node.target, _read(held, node)),
        ]

    def visit_AnnAssign(self, node: ast.AnnAssign) -> ast.stmt:
        if node.value:
            return self.store(node.target, self.visit(node.value))
        static = isinstance(node.annotation, ast.Name) and node.annotation.id in _STATIC_TYPES
        if isinstance(node.target, ast.Name) and node.target.id in self.parameters and not static:
            self.declared.add(name := node.target.id)
            annotation = self.visit(node.annotation)
            return _write(name, _call(node, FRAME, "declare", name, annotation), node)
        return ast.Pass(**_place(node))

    def visit_NamedExpr(self, node: ast.NamedExpr) -> ast.expr:
        node.value = _call(node, FRAME, "assign", node.target.id, self.visit(node.value))
        return node

    # Control flow

    def visit_If(self, node: ast.If) -> list[ast.stmt]:
        branch = self.temporary()
        result = [
            _write(branch, _call(node, FRAME, "branch", self.visit(node.test)), node),
            _when(_call(node, branch, "then"), self.block(node.body)),
        ]
        if node.orelse:
            result.append(_when(_call(node, branch, "otherwise"), self.block(node.orelse)))
        return [*result, _do(_call(node, branch, "end"))]

    def loop(self, node: ast.For | ast.While, start: ast.expr) -> list[ast.stmt]:
        if node.orelse:
            raise self.unsupported(node, "`else` after a loop")
        loop, index = self.temporary(), self.temporary()
        self.loops.append(loop)
        body = list(self.bind_indices(node.target, index)) if isinstance(node, ast.For) else []
        body += self.block(node.body)
        self.loops.pop()
        target = ast.Name(index, ast.Store(), **_place(node))
        return [
            _write(loop, start, node),
            ast.For(target, _read(loop, node), body, [], **_place(node)),
        ]

    def visit_For(self, node: ast.For) -> list[ast.stmt]:
        return self.loop(node, _call(node, FRAME, "loop", self.visit(node.iter)))

    def visit_While(self, node: ast.While) -> list[ast.stmt]:
        calls = any(isinstance(part, ast.Call) for part in ast.walk(node.test))
        hook = "repeat_with_effects" if calls else "repeat"
        return self.loop(node, _call(node, FRAME, hook, self.deferred(node.test)))

    def visit_Break(self, node: ast.Break) -> ast.stmt:
        return _when(_call(node, self.loops[-1], "jump", "break"), [node])

    def visit_Continue(self, node: ast.Continue) -> ast.stmt:
        return _when(_call(node, self.loops[-1], "jump", "continue"), [node])

    def visit_With(self, node: ast.With) -> ast.stmt:
        body = self.block(node.body)
        for item in reversed(node.items):
            held = self.temporary()
            if item.optional_vars:
                body = [*self.bind_indices(item.optional_vars, held), *body]
            target = ast.Name(held, ast.Store(), **_place(node))
            items = [ast.withitem(self.visit(item.context_expr), target)]
            body = [ast.With(items, body, **_place(node))]
        return body[0]

    def visit_Return(self, node: ast.Return) -> ast.stmt:
        node.value = _call(node, FRAME, "leave", *([self.visit(node.value)] if node.value else []))
        return node

    def visit_Assert(self, node: ast.Assert) -> ast.stmt:
        message = [self.deferred(node.msg)] if node.msg else []
        return _do(_call(node, FRAME, "check", self.visit(node.test), *message))

    # Expressions that evaluate only some of their operands

    def visit_IfExp(self, node: ast.IfExp) -> ast.expr:
        sides = self.deferred(node.body), self.deferred(node.orelse)
        return _call(node, FRAME, "choose", self.visit(node.test), *sides)

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.expr:
        hook = "both" if isinstance(node.op, ast.And) else "either"
        result: ast.expr = self.visit(node.values[0])
        for operand in node.values[1:]:
            result = _call(node, FRAME, hook, result, self.deferred(operand))
        return result

    def visit_UnaryOp(self, node: ast.UnaryOp) -> Any:
        if isinstance(node.op, ast.Not):
            return _call(node, FRAME, "negate", self.visit(node.operand))
        return self.generic_visit(node)

    def visit_Compare(self, node: ast.Compare) -> Any:
        if len(node.ops) == 1 or not all(type(op) in _COMPARISONS for op in node.ops):
            return self.generic_visit(node)
        links: list[ast.expr | str] = []
        for op, operand in zip(node.ops, node.comparators, strict=True):
            links += [_COMPARISONS[type(op)], self.deferred(operand)]
        return _call(node, FRAME, "compare", self.visit(node.left), *links)

    def visit_Call(self, node: ast.Call) -> Any:
        is_range = isinstance(node.func, ast.Name) and node.func.id == "range"
        self.generic_visit(node)
        if is_range and not node.keywords:
            return _call(node, FRAME, "range", node.func, *node.args)
        return node

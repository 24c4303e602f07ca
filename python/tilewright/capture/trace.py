"""The function that is being recorded on this thread, and its open scopes."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from tilewright import _core
from tilewright.capture.errors import error


class NotTracing(_core.CompileError):
    """A statement of the language was used where nothing records it."""


class Scope:
    """The body of a function, launch, loop or side of a branch, as Python's names see it."""

    def __init__(self, kind: str, parent: Scope | None) -> None:
        self.kind = kind
        self.parent = parent
        self.closed = False
        self.control: Scope = parent.control if parent and kind == "launch" else self
        """The innermost enclosing scope that might not run, or else the function's."""
        self.unit: Scope | None = self if kind == "scope" else parent and parent.unit
        """The enclosing `T.Scope`."""


class Trace:
    def __init__(self, name: str, loc: _core.Loc) -> None:
        self.builder = _core.Builder(name, loc)
        self.scope = Scope("function", None)
        self.conditional_operands = 0

    def enter(self, kind: str) -> None:
        """Follows an `open_` call on the builder."""
        self.scope = Scope(kind, self.scope)

    def leave(self) -> None:
        self.builder.close()
        self._pop()

    def enter_else(self) -> None:
        self.builder.open_else()
        self._pop()
        self.enter("branch")

    def _pop(self) -> None:
        assert self.scope.parent is not None
        self.scope.closed = True
        self.scope = self.scope.parent

    def check_unconditional(self, what: str) -> None:
        """Statements are recorded at once, so they would run even where the operand does not."""
        if self.conditional_operands:
            raise error(
                f"{what} cannot stand in an operand that `and`, `or` or `if` may skip at run time",
                "use an `if` statement",
            )

    def declare(self, name: str, annotation: Any) -> Any:
        """Makes `name` a run-time parameter, and gives what stands for it."""
        raise NotImplementedError

    def add_output(self, annotation: Any) -> Any:
        raise NotImplementedError

    def constant(self, name: str) -> Any:
        """The value of a size that `T.const` names."""
        raise error("`T.const` works only in a function that @tilelang.jit runs eagerly")

    def begin_launch(self) -> None:
        pass


_current: ContextVar[Trace | None] = ContextVar("trace", default=None)


def current() -> Trace:
    if (trace := _current.get()) is None:
        message = "this works only in a @T.prim_func, a @T.macro or an eager @tilelang.jit function"
        raise NotTracing(str(error(message)))
    return trace


def builder() -> _core.Builder:
    return current().builder


@contextmanager
def recording(trace: Trace | None) -> Iterator[None]:
    token = _current.set(trace)
    try:
        yield
    finally:
        _current.reset(token)

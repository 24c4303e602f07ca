"""What each rewritten construct means. On plain Python values, it is what Python means."""

from __future__ import annotations

import builtins
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

from tilewright import _core
from tilewright.capture.buffers import Buffer, Region, Variable
from tilewright.capture.control import (
    DynamicBranch,
    RecordedLoop,
    RecordedTrips,
    StaticBranch,
    UnrolledTrips,
    counted_loop,
)
from tilewright.capture.errors import error, here
from tilewright.capture.trace import Scope, Trace
from tilewright.capture.values import Expr, apply, is_dynamic, lift, settle

Deferred = Callable[[], Any]

_COMPARISONS = {
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}


class ThreadBinding(Expr):
    """An index of the thread or block. A `for` over it is no loop: it only names the index."""


class Binding(NamedTuple):
    value: Any
    scope: Scope | None
    """The name may not be read once this has closed."""
    unit: Scope | None = None
    outside: Binding | None = None
    """What the name means again after `unit`: one unit of an NPU cannot rebind another's names."""

    def in_force(self) -> Binding:
        return self.outside if self.outside and self.unit and self.unit.closed else self


def _lives_in_kernel(value: object) -> bool:
    return is_dynamic(value) or isinstance(value, Buffer | Region)


def _alike(a: object, b: object) -> bool:
    return a is b or (isinstance(a, int | float | str) and type(a) is type(b) and a == b)


class Frame:
    """One run of a rewritten function."""

    def __init__(self, trace: Trace) -> None:
        self.trace = trace
        self.scope = trace.scope
        self.names: dict[str, Binding] = {}

    # Names

    def load(self, name: str, value: Any) -> Any:
        bound = self.names.get(name)
        if bound and bound.value is value:
            bound = bound.in_force()
            value = bound.value
        if bound and bound.scope and bound.scope.closed and bound.value is value:
            scalar = not isinstance(value, Buffer | Region | Variable)
            raise error(
                f"`{name}` was bound in a {bound.scope.kind} that has ended",
                f"to carry a value out of it, first make `{name} = T.alloc_var(dtype)`"
                if scalar
                else f"allocate it before the {bound.scope.kind}",
            )
        return value

    def bind(self, name: str, value: Any) -> Any:
        """Gives `name` to `value`, whatever it stood for before."""
        scope: Scope | None = None
        old, unit = self._binding(name), self.trace.scope.unit
        if _lives_in_kernel(value):
            scope = self.trace.scope
            if isinstance(value, Variable) and value.unnamed is not None:
                value.unnamed.native.suggest_name(name)
                value.unnamed = None
            elif isinstance(value, Expr | Buffer):
                value.native.suggest_name(name)
        elif old:
            # Tracing has changed the name even if the kernel never takes this path.
            scope = old.scope if _alike(old.value, value) else self.trace.scope.control
            scope = self.trace.scope.control if scope and scope.closed else scope
        outside = old.outside if old and old.unit is unit else old
        self.names[name] = Binding(value, scope, unit, outside)
        return value

    def _binding(self, name: str) -> Binding | None:
        return self.names[name].in_force() if name in self.names else None

    def keep(self, name: str, value: Any) -> Any:
        """Evaluates `value` here, once, so that later stores do not change it."""
        if type(value) is tuple and any(isinstance(item, Expr) for item in value):
            return tuple(self.keep(name, item) for item in value)
        if not isinstance(value, Expr) or (isinstance(value, Variable) and value.unnamed):
            return value
        if value.constant is not None:
            return settle(value.native)
        kept = settle(self.trace.builder.bind(name, value.native, here()))
        if isinstance(kept, Expr) and not isinstance(value, Variable):
            return type(value)(kept.native, value.element)
        return kept

    def assign(self, name: str, value: Any) -> Any:
        old = self._binding(name)
        if old and isinstance(old.value, Variable) and old.scope and not old.scope.closed:
            allocated = isinstance(value, Buffer) or (isinstance(value, Variable) and value.unnamed)
            if not allocated:
                self.trace.builder.store(old.value.native, lift(value), here())
                return old.value
        return self.bind(name, self.keep(name, value))

    def declare(self, name: str, annotation: Any) -> Any:
        return self.bind(name, self.trace.declare(name, annotation))

    def indices(self, value: Any, count: int | None) -> Any:
        """Prepares the indices of a loop or launch to be unpacked into `count` names."""
        value = (value,) if isinstance(value, Expr) else value
        if isinstance(value, tuple) and count not in (None, len(value)):
            raise error(f"{count} names are given to {len(value)} values")
        return value

    # Statements

    def branch(self, condition: Any) -> StaticBranch | DynamicBranch:
        return DynamicBranch(condition) if is_dynamic(condition) else StaticBranch(bool(condition))

    def range(self, function: Callable[..., Any], *bounds: Any) -> Any:
        if function is builtins.range and any(map(is_dynamic, bounds)):
            start, stop, step = (*bounds, None, None)[:3]
            return counted_loop(start, stop, step)
        return function(*bounds)

    def loop(self, items: Any) -> RecordedTrips | UnrolledTrips:
        if isinstance(items, builtins.range) and self.trace.builder.in_kernel():
            items = counted_loop(items.start, items.stop, items.step)
        if isinstance(items, RecordedLoop):
            return RecordedTrips(self.trace, items)
        return UnrolledTrips(self.trace, [items] if isinstance(items, ThreadBinding) else items)

    def repeat(self, test: Deferred) -> RecordedTrips | UnrolledTrips:
        if not is_dynamic(condition := self._loop_condition(test)):
            return UnrolledTrips(self.trace, [])

        def open(builder: _core.Builder) -> list[_core.Expr]:
            builder.open_while(lift(condition), here())
            return []

        return RecordedTrips(self.trace, RecordedLoop(open))

    def repeat_with_effects(self, test: Deferred) -> RecordedTrips:
        """A call in the condition may record statements, which must run before every trip."""

        def open(builder: _core.Builder) -> list[_core.Expr]:
            builder.open_while(lift(True), here())
            with DynamicBranch(self.negate(self._loop_condition(test))):
                builder.jump(True, here())
            return []

        return RecordedTrips(self.trace, RecordedLoop(open))

    def _loop_condition(self, test: Deferred) -> Any:
        condition = test()
        if not is_dynamic(condition) and condition:
            hint = "let the condition read a variable made by T.alloc_var"
            raise error("the condition of this `while` can never change", hint)
        return condition

    def check(self, condition: Any, message: Deferred | None = None) -> None:
        if is_dynamic(condition):
            text = str(message()) if message else str(condition)
            self.trace.builder.require(lift(condition), text, here())
        elif not condition:
            raise AssertionError(*([message()] if message else []))

    def leave(self, value: Any = None) -> Any:
        if self.trace.scope.control is not self.scope.control:
            raise error(
                f"`return` cannot stand in a run-time {self.trace.scope.control.kind}",
                "to make a thread leave the kernel, call T.thread_return()",
            )
        return self.keep("result", value)

    # Expressions that evaluate only some of their operands

    def _conditionally(self, operand: Deferred) -> Any:
        self.trace.conditional_operands += 1
        value = operand()
        self.trace.conditional_operands -= 1
        return value

    def choose(self, condition: Any, if_true: Deferred, if_false: Deferred) -> Any:
        if not is_dynamic(condition):
            return if_true() if condition else if_false()
        return apply(_core.select, condition, *map(self._conditionally, (if_true, if_false)))

    def both(self, left: Any, right: Deferred) -> Any:
        if not is_dynamic(left):
            return left and right()
        other = self._conditionally(right)
        if is_dynamic(other):
            return apply(_core.logical_and, left, other)
        return apply(_core.logical_and, left, True) if other else False

    def either(self, left: Any, right: Deferred) -> Any:
        if not is_dynamic(left):
            return left or right()
        other = self._conditionally(right)
        if is_dynamic(other):
            return apply(_core.logical_or, left, other)
        return True if other else apply(_core.logical_or, left, False)

    def negate(self, value: Any) -> Any:
        return apply(_core.logical_not, value) if is_dynamic(value) else not value

    def compare(self, left: Any, symbol: str, right: Deferred, *rest: Any) -> Any:
        middle = right()
        holds = _COMPARISONS[symbol](left, middle)
        return self.both(holds, lambda: self.compare(middle, *rest)) if rest else holds

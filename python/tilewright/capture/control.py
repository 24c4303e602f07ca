"""Branches and loops, as the rewritten `if`, `for` and `while` drive them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from tilewright import _core
from tilewright.capture.errors import error, here
from tilewright.capture.trace import Trace, current
from tilewright.capture.values import Expr, lift


class StaticBranch:
    """Only the taken side is traced, and it opens no scope."""

    def __init__(self, taken: bool) -> None:
        self.taken = taken

    def then(self) -> bool:
        return self.taken

    def otherwise(self) -> bool:
        return not self.taken

    def end(self) -> None:
        pass


class DynamicBranch:
    """Both sides are traced. As a context manager, it is a branch with one side."""

    def __init__(self, condition: Any) -> None:
        self.trace = current()
        self.condition = lift(condition)

    def then(self) -> bool:
        self.trace.builder.open_if(self.condition, here())
        self.trace.enter("branch")
        return True

    def otherwise(self) -> bool:
        self.trace.enter_else()
        return True

    def end(self) -> None:
        self.trace.leave()

    def __enter__(self) -> None:
        self.then()

    def __exit__(self, failure: object, *details: object) -> None:
        if failure is None:
            self.end()


class RecordedLoop:
    """A loop of the kernel. Python runs its body once, with symbolic indices.

    `open` opens the loop on the builder and gives its indices.
    """

    def __init__(self, open: Callable[[_core.Builder], list[_core.Expr]], depth: int = 1) -> None:
        self.open = open
        self.depth = depth

    def __iter__(self) -> Iterator[Any]:
        raise error(
            "a loop of the kernel must stand directly in a `for` statement of a kernel or macro",
            "decorate the function that holds it with @T.macro",
        )

    def __enter__(self) -> Any:
        """A function that is no macro can still record a loop, by `with`."""
        self._trips = iter(RecordedTrips(current(), self))
        return next(self._trips)

    def __exit__(self, failure: object, *details: object) -> None:
        if failure is None:
            next(self._trips, None)


class RecordedTrips:
    def __init__(self, trace: Trace, loop: RecordedLoop) -> None:
        self.trace = trace
        self.loop = loop

    def __iter__(self) -> Iterator[Any]:
        indices = tuple(map(Expr, self.loop.open(self.trace.builder)))
        for _ in range(self.loop.depth):
            self.trace.enter("loop")
        yield indices[0] if len(indices) == 1 else indices
        for _ in range(self.loop.depth):
            self.trace.leave()

    def jump(self, keyword: str) -> bool:
        """Records a `break` or `continue`. Python itself goes on, to trace the rest."""
        self.trace.builder.jump(keyword == "break", here())
        return False


class UnrolledTrips:
    """A loop over a Python collection, whose body is traced for each item."""

    def __init__(self, trace: Trace, items: Iterable[Any]) -> None:
        self.trace = trace
        self.scope = trace.scope
        self.items = items

    def __iter__(self) -> Iterator[Any]:
        return iter(self.items)

    def jump(self, keyword: str) -> bool:
        if self.trace.scope is not self.scope:
            raise error(
                f"a loop over a Python collection cannot `{keyword}` at run time",
                "loop over `T.serial` or `range`",
            )
        return True


def counted_loop(
    start: Any, stop: Any, step: Any, kind: _core.LoopKind = _core.LoopKind.SERIAL, stages: int = 0
) -> RecordedLoop:
    """With no `stop`, it counts from 0 to `start`."""
    if stop is None:
        start, stop = 0, start
    bounds = lift(start), lift(stop), lift(1 if step is None else step)
    return RecordedLoop(lambda builder: [builder.open_loop(*bounds, kind, stages, here())])

"""Where a buffer's elements lie, and which thread holds or runs what."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tilewright import _core
from tilewright.capture.buffers import whole_buffer
from tilewright.capture.errors import error, here
from tilewright.capture.parameters import Subscriptable
from tilewright.capture.trace import builder
from tilewright.capture.values import Expr, describe, lift, lift_all, static_int

__all__ = ["Fragment", "Layout", "annotate_layout", "annotate_safe_value"]

_OWN_ORDER = -1


def _entries(value: Any) -> list[Any]:
    return list(value) if isinstance(value, Sequence) else [value]


class Layout:
    """Where a buffer's elements lie. Indexing stays logical, so only foreign code can tell."""

    swizzle_bytes = _OWN_ORDER
    """Of the standard layouts: the width of the swizzle, or 0 for row-major order."""

    def __init__(self, shape: Any, forward_fn: Callable[..., Any]) -> None:
        self.shape = _entries(shape)
        self.forward_fn = forward_fn

    def map_forward_index(self, indices: Any) -> list[Any]:
        return _entries(self.forward_fn(*_entries(indices)))


class Fragment(Subscriptable):
    """Which thread holds each element of a fragment, or runs each iteration of a loop.

    `forward_fn` gives the thread and its slot, or `forward_thread_fn` and `forward_index_fn` give
    one each. With `replicate` above 1, the functions that give the thread take the copy's number
    last. As the annotation of a macro's parameter it says nothing.
    """

    def __init__(
        self,
        shape: Any,
        forward_fn: Any = None,
        forward_thread_fn: Callable[..., Any] | None = None,
        replicate: int = 1,
        forward_index_fn: Callable[..., Any] | None = None,
    ) -> None:
        self.shape = _entries(shape)
        self.replicate_size = static_int(replicate, "`replicate`")
        self._both, self._thread, self._slot = forward_fn, forward_thread_fn, forward_index_fn

    def _forward(self, indices: Sequence[Any], replica: Any) -> tuple[Any, Any]:
        arguments = [*indices, replica] if self.replicate_size > 1 else indices
        if self._thread is not None:
            return self._thread(*arguments), self._slot and self._slot(*indices)
        place = self._both(*arguments) if callable(self._both) else None
        if not isinstance(place, Sequence) or len(place) != 2:
            raise error(
                "a `T.Fragment` needs `forward_thread_fn`, or a `forward_fn` that gives a thread "
                "and a slot"
            )
        return place[0], place[1]

    def map_forward_thread(self, indices: Any) -> list[Any]:
        return [self._forward(_entries(indices), 0)[0]]

    def map_forward_index(self, indices: Any) -> list[Any]:
        return _entries(self._forward(_entries(indices), 0)[1])

    def thread_map(self) -> _core.ThreadMap:
        *index, replica = (_core.variable("i", "int32") for _ in range(len(self.shape) + 1))
        thread, slots = self._forward([*map(Expr, index)], Expr(replica))
        slot = None
        for entry in [] if slots is None else _entries(slots):
            # Only the order of the slots matters, so any radix that is large enough will do.
            slot = entry if slot is None else slot * 1024 + entry
        return _core.ThreadMap(
            lift_all(self.shape),
            self.replicate_size,
            index,
            replica,
            lift(_entries(thread)[0]),
            None if slot is None else lift(slot),
            here(),
        )


def thread_map(loop_layout: Any) -> _core.ThreadMap:
    if not isinstance(loop_layout, Fragment):
        raise error(f"`loop_layout` must be a `T.Fragment`, but is {describe(loop_layout)}")
    return loop_layout.thread_map()


def annotate_layout(layout_map: Mapping[Any, Any]) -> None:
    for buffer, layout in layout_map.items():
        native = whole_buffer(buffer).native
        if isinstance(layout, Fragment):
            builder().place_elements(native, layout.thread_map(), here())
        elif builder().in_kernel():
            builder().swizzle(native, getattr(layout, "swizzle_bytes", _OWN_ORDER), here())


def annotate_safe_value(safe_value_map: Mapping[Any, Any]) -> None:
    """What reading outside each tensor gives in this launch, in place of zero."""
    for tensor, value in safe_value_map.items():
        builder().set_padding(whole_buffer(tensor).native, lift(value), here())

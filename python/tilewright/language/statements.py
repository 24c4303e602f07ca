"""TVM's spellings of statements, which TileLang programs may use beside Python's own."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

from tilewright.capture.buffers import element_of
from tilewright.capture.control import DynamicBranch
from tilewright.capture.errors import error, here
from tilewright.capture.trace import builder
from tilewright.capture.values import Expr, cast, lift
from tilewright.language.scalars import if_then_else
from tilewright.language.storage import alloc_shared
from tilewright.language.threads import (
    WARP,
    get_thread_binding,
    get_thread_extent,
    linear_index,
    sync_threads,
)
from tilewright.language.warps import shfl_xor

__all__ = [
    "Else", "If", "Then", "attr", "block", "block_attr", "buffer_store", "comm_reducer",
    "evaluate", "meta_var", "reads", "sblock", "sblock_attr", "tvm_thread_allreduce", "writes",
]  # fmt: skip


class Combiner(NamedTuple):
    combine: Callable[[Any, Any], Any]
    identity: Any


_branch: ContextVar[DynamicBranch | None] = ContextVar("branch", default=None)
_combiner: ContextVar[Combiner | None] = ContextVar("combiner", default=None)


@contextmanager
def _setting(variable: ContextVar[Any], value: Any) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


@contextmanager
def If(condition: Any) -> Iterator[None]:
    """Holds a `T.Then`, and perhaps a `T.Else`."""
    with (branch := DynamicBranch(condition)), _setting(_branch, branch):
        yield


def _open_branch() -> DynamicBranch:
    if (branch := _branch.get()) is None:
        raise error("`T.Then` and `T.Else` stand directly in a `T.If`, once each")
    return branch


@contextmanager
def Then() -> Iterator[None]:
    _open_branch()
    with _setting(_branch, None):
        yield


@contextmanager
def Else() -> Iterator[None]:
    _open_branch().otherwise()
    _branch.set(None)
    yield


@contextmanager
def attr(node: Any, attr_key: str, value: Any) -> Iterator[None]:
    """Gives `T.tvm_thread_allreduce` its operator. Other attributes are hints."""
    with _setting(_combiner, node if isinstance(node, Combiner) else _combiner.get()):
        yield


@contextmanager
def sblock(name: str = "") -> Iterator[None]:
    yield


block = sblock


def _nothing(*args: Any) -> None:
    """An operation with an effect is recorded when it is called."""


evaluate = reads = writes = sblock_attr = block_attr = _nothing


def meta_var(value: Any) -> Any:
    return value


def buffer_store(buffer: Any, value: Any, indices: Any) -> None:
    buffer[indices] = value


def comm_reducer(combiner: Callable[[Any, Any], Any], identity: Sequence[Any]) -> Combiner:
    return Combiner(combiner, identity[0])


def tvm_thread_allreduce(
    size: Any, value: Any, condition: Any, out: Any, axis: Any, dtype: Any = None
) -> None:
    """Combines `value` over the threads that differ only in the thread index `axis`."""
    if (combiner := _combiner.get()) is None or int(size) != 1:
        raise error("`T.tvm_thread_allreduce` takes one value, under `T.attr(T.comm_reducer(...))`")
    extents = [get_thread_extent(dim) for dim in range(3)]
    stride, extent = _span_of(axis, extents)
    thread = linear_index()
    threads = extents[0] * extents[1] * extents[2]

    def keep(x: Any) -> Expr:
        return Expr(builder().bind("total", cast(x, out.dtype).native, here()))

    total = keep(if_then_else(condition, value, combiner.identity))
    while threads % WARP == 0 and extent % 2 == 0 and WARP % (2 * stride) == 0:
        total = keep(combiner.combine(total, shfl_xor(total, stride)))
        stride, extent = 2 * stride, extent // 2
    if extent > 1:
        parts = alloc_shared(threads, out.dtype)
        sync_threads()
        parts[thread] = total
        sync_threads()
        first = thread - thread // stride % extent * stride
        total = keep(parts[first])
        for step in range(1, extent):
            total = keep(combiner.combine(total, parts[first + step * stride]))
    builder().store(element_of(out), total.native, here())


def _span_of(axis: Any, extents: list[int]) -> tuple[int, int]:
    """The distance between neighbours along a thread index, and how many there are."""
    stride = 1
    for dim, extent in enumerate(extents):
        if builder().resolve(lift(axis - get_thread_binding(dim))).as_int() == 0:
            return stride, extent
        stride *= extent
    raise error(f"`{axis}` is not a thread index")

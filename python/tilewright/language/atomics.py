"""Atomic operations, on one element or on each of a tile."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tilewright import _core
from tilewright.capture.buffers import Buffer, Region, Variable, consecutive, element_of, operand
from tilewright.capture.errors import error, here
from tilewright.capture.trace import current
from tilewright.capture.values import Expr, lift, member

__all__ = [
    "atomic_add", "atomic_addx2", "atomic_addx4", "atomic_exchange", "atomic_load", "atomic_max",
    "atomic_min", "atomic_or", "atomic_store",
]  # fmt: skip


def _atomic(kind: _core.Intrinsic) -> Callable[..., Any]:
    def atomic(
        dst: Any,
        value: Any,
        memory_order: str | None = None,
        return_prev: bool = False,
        use_tma: bool = False,
    ) -> Expr | None:
        """One atomic on an element; or, if either side is a tile, one for each element."""
        trace = current()
        trace.check_unconditional("an atomic")
        spelled = "acquire" if memory_order == "consume" else memory_order or "relaxed"
        order = member(_core.MemoryOrder, spelled, "memory order")
        tile = isinstance(value, Buffer | Region)
        if not tile and not isinstance(dst, Buffer | Region):
            old = Expr(trace.builder.atomic(kind, element_of(dst), lift(value), order, here()))
            return old if return_prev else None
        if return_prev:
            raise error("an atomic on a tile cannot return the old values")
        corner = (
            isinstance(value, Expr) and not isinstance(value, Variable) and value.native.is_load
        )
        if tile or corner:
            trace.builder.atomic_tile(kind, operand(dst), operand(value), order, here())
        else:
            trace.builder.atomic_fill(kind, operand(dst), lift(value), order, here())
        return None

    atomic.__name__ = atomic.__qualname__ = kind.name.lower()
    return atomic


atomic_add = _atomic(_core.Intrinsic.ATOMIC_ADD)
atomic_max = _atomic(_core.Intrinsic.ATOMIC_MAX)
atomic_min = _atomic(_core.Intrinsic.ATOMIC_MIN)
atomic_or = _atomic(_core.Intrinsic.ATOMIC_OR)
_atomic_swap = _atomic(_core.Intrinsic.ATOMIC_SWAP)


def atomic_exchange(dst: Any, value: Any, memory_order: str | None = None) -> Any:
    return _atomic_swap(dst, value, memory_order, return_prev=True)


def atomic_load(src: Any, memory_order: str = "seq_cst") -> Any:
    return atomic_or(consecutive(src, 1)[0], 0, memory_order, return_prev=True)


def atomic_store(dst: Any, src: Any, memory_order: str = "seq_cst") -> None:
    _atomic_swap(consecutive(dst, 1)[0], src, memory_order)


def atomic_addx2(dst: Any, value: Any) -> None:
    for target, term in zip(consecutive(dst, 2), consecutive(value, 2), strict=True):
        atomic_add(target, term)


def atomic_addx4(dst: Any, value: Any) -> None:
    for target, term in zip(consecutive(dst, 4), consecutive(value, 4), strict=True):
        atomic_add(target, term)

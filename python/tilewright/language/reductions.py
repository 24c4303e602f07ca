"""Reductions, reducers and scans."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from tilewright import _core
from tilewright.capture import dtypes
from tilewright.capture.buffers import Buffer, Region, element_of, operand, whole_buffer
from tilewright.capture.errors import here
from tilewright.capture.trace import builder
from tilewright.capture.values import Expr, lift, lift_all, member, static_int

__all__ = [
    "alloc_reducer", "cummax", "cumsum", "finalize_reducer", "reduce", "reduce_absmax",
    "reduce_abssum", "reduce_bitand", "reduce_bitor", "reduce_bitxor", "reduce_max", "reduce_min",
    "reduce_sum", "reducer_init", "reducer_update", "all_of", "any_of",
]  # fmt: skip


def reduce(
    buffer: Any,
    out: Any,
    reduce_type: str,
    dim: int = -1,
    clear: bool = True,
    batch: int = 1,
    nan_propagate: bool = False,
) -> None:
    """Combines `buffer` along `dim`. Unless `clear`, the old `out` takes part once."""
    kind = member(_core.Reduction, reduce_type, "reduction")
    flags = static_int(dim, "`dim`"), bool(clear), bool(nan_propagate)
    builder().reduce(kind, operand(buffer), operand(out), *flags, here())


def _reduction(kind: str) -> Callable[..., None]:
    def reduction(buffer: Any, out: Any, *args: Any, **kwargs: Any) -> None:
        reduce(buffer, out, kind, *args, **kwargs)

    reduction.__name__ = reduction.__qualname__ = f"reduce_{kind}"
    return reduction


reduce_sum = _reduction("sum")
reduce_max = _reduction("max")
reduce_min = _reduction("min")
reduce_absmax = _reduction("absmax")
reduce_abssum = _reduction("abssum")
reduce_bitand = _reduction("bitand")
reduce_bitor = _reduction("bitor")
reduce_bitxor = _reduction("bitxor")


def _over_elements(kind: _core.Reduction) -> Callable[[Any], Expr]:
    def test(buffer: Any) -> Expr:
        """Each thread reads the whole buffer or region by itself."""
        part = buffer if isinstance(buffer, Region) else whole_buffer(buffer)
        sizes, one = lift_all(part.shape), [lift(1)]
        flags = builder().allocate("flags", "bool", _core.Scope.LOCAL, sizes, here())
        result = builder().allocate("result", "bool", _core.Scope.LOCAL, one, here())
        builder().copy(operand(part), _core.Operand(flags), False, here())
        line = _core.view(flags, "bool", [lift(math.prod(part.shape))], here())
        builder().reduce(kind, _core.Operand(line), _core.Operand(result), 0, True, False, here())
        return Expr(builder().element(result, [lift(0)], here()))

    return test


all_of = _over_elements(_core.Reduction.BITAND)
any_of = _over_elements(_core.Reduction.BITOR)


def alloc_reducer(shape: Any, dtype: Any, op: str = "sum", replication: Any = None) -> Buffer:
    """A fragment that parallel loops may update, between a fill of it and `T.finalize_reducer`."""
    kind = member(_core.Reduction, op, "reduction")
    sizes = lift_all(shape)
    return Buffer(builder().allocate_reducer("", dtypes.dtype(dtype), sizes, kind, here()))


def reducer_init(reducer: Any, value: Any = None) -> None:
    """Starts a round of updates, in which `value` takes part once."""
    start = None if value is None else lift(value)
    builder().start_reducer(whole_buffer(reducer).native, start, here())


def reducer_update(target: Any, value: Any) -> None:
    builder().update_reducer(element_of(target), lift(value), here())


def finalize_reducer(reducer: Any, dst: Any = None, batch: int = 1) -> None:
    builder().finalize(whole_buffer(reducer).native, here())
    if dst is not None and not isinstance(dst, int):
        builder().copy(operand(reducer), operand(dst), True, here())


def _scan(kind: _core.Reduction) -> Callable[..., None]:
    def scan(src: Any, dst: Any = None, dim: int = 0, reverse: bool = False) -> None:
        """Each element combines those up to its own. With no `dst` it works in place."""
        result = operand(src if dst is None else dst)
        builder().scan(kind, operand(src), result, static_int(dim, "`dim`"), bool(reverse), here())

    scan.__name__ = scan.__qualname__ = f"cum{kind.name.lower()}"
    return scan


cumsum = _scan(_core.Reduction.SUM)
cummax = _scan(_core.Reduction.MAX)

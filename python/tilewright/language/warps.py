"""What the lanes of a warp, or the threads of a block, compute together."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

from tilewright import _core
from tilewright._core import Intrinsic
from tilewright.capture import dtypes
from tilewright.capture.buffers import Buffer, first_element
from tilewright.capture.errors import error, here
from tilewright.capture.trace import builder
from tilewright.capture.values import Expr, cast, lift, static_int
from tilewright.language.asynchrony import instruct
from tilewright.language.foreign import address_of
from tilewright.language.scalars import Not
from tilewright.language.threads import WARP, linear_index

__all__ = [
    "all_sync", "any_sync", "ballot", "ballot_sync", "match_any_sync", "ptx_ldmatrix", "ptx_mma",
    "ptx_stmatrix", "shfl_down", "shfl_sync", "shfl_up", "shfl_xor", "shuffle_elect", "sync_global",
    "sync_grid", "sync_warp", "syncthreads_and", "syncthreads_or", "tvm_warp_shuffle",
    "tvm_warp_shuffle_down", "tvm_warp_shuffle_up", "warp_reduce_bitand", "warp_reduce_bitor",
    "warp_reduce_max", "warp_reduce_min", "warp_reduce_sum",
]  # fmt: skip

_ALL_LANES = 0xFFFFFFFF


def _mask(mask: Any) -> _core.Expr:
    return cast(_ALL_LANES if mask is None else mask, "uint32").native


def sync_warp(mask: Any = None) -> None:
    builder().sync_warp(_mask(mask), here())


def _shuffle(kind: Intrinsic) -> Callable[..., Expr]:
    def shuffle(value: Any, delta: Any, width: Any = WARP, mask: Any = None) -> Expr:
        operands = lift(value), lift(delta), lift(width), _mask(mask)
        return Expr(builder().shuffle(kind, *operands, here()))

    return shuffle


shfl_sync = _shuffle(Intrinsic.SHUFFLE_INDEX)
shfl_xor = _shuffle(Intrinsic.SHUFFLE_XOR)
shfl_up = _shuffle(Intrinsic.SHUFFLE_UP)
shfl_down = _shuffle(Intrinsic.SHUFFLE_DOWN)


def tvm_warp_shuffle(mask: Any, value: Any, lane: Any, width: Any, warp_size: Any) -> Expr:
    return shfl_sync(value, lane, width, mask)


def tvm_warp_shuffle_up(mask: Any, value: Any, offset: Any, width: Any, warp_size: Any) -> Expr:
    return shfl_up(value, offset, width, mask)


def tvm_warp_shuffle_down(mask: Any, value: Any, offset: Any, width: Any, warp_size: Any) -> Expr:
    return shfl_down(value, offset, width, mask)


def _warp_reduction(kind: _core.Reduction) -> Callable[[Any], Expr]:
    return lambda value: Expr(builder().warp_reduce(kind, lift(value), here()))


warp_reduce_sum = _warp_reduction(_core.Reduction.SUM)
warp_reduce_max = _warp_reduction(_core.Reduction.MAX)
warp_reduce_min = _warp_reduction(_core.Reduction.MIN)
warp_reduce_bitand = _warp_reduction(_core.Reduction.BITAND)
warp_reduce_bitor = _warp_reduction(_core.Reduction.BITOR)


def ballot_sync(predicate: Any, mask: Any = _ALL_LANES) -> Expr:
    """A uint64 with a bit for each lane in which `predicate` holds."""
    return cast(instruct(Intrinsic.BALLOT, predicate, mask), "uint64")


ballot = ballot_sync


def any_sync(predicate: Any, mask: Any = _ALL_LANES) -> Expr:
    return cast(instruct(Intrinsic.BALLOT, predicate, mask) != 0, "int32")


def all_sync(predicate: Any, mask: Any = _ALL_LANES) -> Any:
    return 1 - any_sync(Not(predicate), mask)


def match_any_sync(value: Any, mask: Any = _ALL_LANES) -> Any:
    """A bit for each lane whose `value` has the same bits as this one's."""
    return instruct(Intrinsic.MATCH, value, mask)


def syncthreads_or(predicate: Any) -> Expr:
    return cast(instruct(Intrinsic.BARRIER_ANY, 0, 0, predicate), "int32")


def syncthreads_and(predicate: Any) -> Any:
    return 1 - syncthreads_or(Not(predicate))


def shuffle_elect(thread_extent: int) -> Any:
    """True in the first of each `thread_extent` threads; with 0, in the first of the block."""
    thread = linear_index()
    return (thread % thread_extent if static_int(thread_extent, "`thread_extent`") else thread) == 0


def sync_grid() -> None:
    """A barrier over all the blocks, which must fit on the device at once."""
    builder().sync_grid(here())


sync_global = sync_grid


def _at(data: Any, offset: Any) -> _core.Expr:
    return address_of(data).advanced(offset).element


def ptx_mma(
    dtype: Any,
    shape: str,
    A_layout: str,
    B_layout: str,
    A_dtype: Any,
    B_dtype: Any,
    C_dtype: Any,
    multiplicand_a: Any,
    a_index: Any,
    multiplicand_b: Any,
    b_index: Any,
    accumulator: Any,
    c_index: Any,
    saturate: Any = False,
    operator: Any = None,
) -> None:
    """One `mma.sync` on local buffers. Each index counts the elements of its own buffer."""
    a, b = (dtypes.dtype(re.sub("^(fp|float)32$", "tfloat32", str(t))) for t in (A_dtype, B_dtype))
    wanted = f"m16n8k{256 // a.bits}"
    if (shape, A_layout, B_layout) != (wanted, "row", "col") or saturate or operator:
        raise error(f'of {a}, `T.ptx_mma` has only the plain form "{wanted}", "row", "col"')
    if dtypes.dtype(C_dtype) != Buffer.of(accumulator).dtype:
        raise error(f"the accumulator is {Buffer.of(accumulator).dtype}, not {C_dtype}")
    operands = _at(accumulator, c_index), _at(multiplicand_a, a_index), _at(multiplicand_b, b_index)
    builder().mma(*operands, a, b, here())


def ptx_ldmatrix(trans: Any, num: int, src: Any, dst: Any) -> None:
    """Loads `num` 8 x 8 matrices of 16-bit elements. Lane `8j + i` names row `i` of matrix `j`."""
    instruct(Intrinsic.LOAD_MATRIX, first_element(dst), first_element(src), num, int(trans))


def ptx_stmatrix(trans: Any, num: int, src: Any, dst: Any) -> None:
    instruct(Intrinsic.STORE_MATRIX, first_element(src), first_element(dst), num, int(trans))

"""Thread-level code: indices, barriers, shuffles and debugging."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tilewright import _core
from tilewright.capture.buffers import Buffer, Region, consecutive, first_element
from tilewright.capture.control import DynamicBranch
from tilewright.capture.errors import error, here
from tilewright.capture.frame import ThreadBinding
from tilewright.capture.trace import builder
from tilewright.capture.values import Expr, cast, lift, lift_all, settle, static_int
from tilewright.language.scalars import And, Or

__all__ = [
    "device_assert", "dp4a", "get_block_binding", "get_block_bindings", "get_block_extent",
    "get_lane_idx", "get_thread_binding", "get_thread_bindings", "get_thread_extent",
    "get_warp_idx", "print", "shfl_down", "shfl_sync", "shfl_up", "shfl_xor", "sync_threads",
    "sync_warp", "thread_binding", "thread_return", "tvm_warp_shuffle", "tvm_warp_shuffle_down",
    "tvm_warp_shuffle_up", "get_warp_group_idx", "get_warp_idx_sync", "warp_reduce_max",
    "warp_reduce_bitand", "warp_reduce_bitor",
    "warp_reduce_min", "warp_reduce_sum", "ws",
]  # fmt: skip

_WARP = 32
_WARPGROUP = 128
_ALL_LANES = 0xFFFFFFFF


def _axis(dim: Any) -> int:
    return static_int(dim, "`dim`")


def get_thread_binding(dim: int = 0) -> Expr:
    return Expr(builder().thread_index(_axis(dim), here()))


def get_thread_bindings() -> list[Expr]:
    return [get_thread_binding(dim) for dim in range(3)]


def get_thread_extent(dim: int = 0) -> int:
    return builder().thread_extent(_axis(dim), here())


def get_block_binding(dim: int = 0) -> Expr:
    return Expr(builder().block_index(_axis(dim), here()))


def get_block_bindings() -> list[Expr]:
    return [get_block_binding(dim) for dim in range(3)]


def get_block_extent(dim: int = 0) -> Any:
    return settle(builder().block_extent(_axis(dim), here()))


def _linear_index() -> Expr:
    return Expr(builder().linear_thread_index(here()))


def get_lane_idx() -> Any:
    return _linear_index() % _WARP


def get_warp_idx() -> Any:
    return _linear_index() // _WARP


get_warp_idx_sync = get_warp_idx


def get_warp_group_idx() -> Any:
    return _linear_index() // _WARPGROUP


def thread_binding(
    start: Any, stop: Any = None, thread: str | None = None, *, annotations: Any = None
) -> ThreadBinding:
    """The index that `thread` names, such as `"threadIdx.x"`. Its range must be the launch's."""
    if isinstance(stop, str):
        stop, thread = None, stop
    start, stop = (0, start) if stop is None else (start, stop)
    kind, _, axis = str(thread).partition(".")
    if kind != "threadIdx" or axis not in ("x", "y", "z"):
        raise error(f"cannot bind {thread!r}", "name threadIdx.x, threadIdx.y or threadIdx.z")
    dim = "xyz".index(axis)
    if (count := static_int(stop - start, "the range of a thread")) != get_thread_extent(dim):
        raise error(f"the launch has {get_thread_extent(dim)} threads along {axis}, not {count}")
    return ThreadBinding((get_thread_binding(dim) + start).native)


def ws(*groups: Any) -> DynamicBranch:
    """Only the threads of these warpgroups run the body."""
    index = _linear_index()
    wanted = sorted({static_int(group, "a warpgroup") for group in groups})
    firsts = [group for group in wanted if group - 1 not in wanted]
    lasts = [group for group in wanted if group + 1 not in wanted]
    runs = [
        And(index >= first * _WARPGROUP, index < (last + 1) * _WARPGROUP)
        for first, last in zip(firsts, lasts, strict=True)
    ]
    return DynamicBranch(Or(False, *runs))


def thread_return() -> None:
    builder().exit_thread(here())


def sync_threads(barrier_id: Any = None, arrive_count: Any = None) -> None:
    if arrive_count is None:
        builder().sync_threads(here())
    else:
        builder().sync_some(lift(barrier_id), lift(arrive_count), here())


def _mask(mask: Any) -> _core.Expr:
    return cast(_ALL_LANES if mask is None else mask, "uint32").native


def sync_warp(mask: Any = None) -> None:
    builder().sync_warp(_mask(mask), here())


def _shuffle(kind: _core.Intrinsic) -> Callable[..., Expr]:
    def shuffle(value: Any, delta: Any, width: Any = _WARP, mask: Any = None) -> Expr:
        operands = lift(value), lift(delta), lift(width), _mask(mask)
        return Expr(builder().shuffle(kind, *operands, here()))

    return shuffle


shfl_sync = _shuffle(_core.Intrinsic.SHUFFLE_INDEX)
shfl_xor = _shuffle(_core.Intrinsic.SHUFFLE_XOR)
shfl_up = _shuffle(_core.Intrinsic.SHUFFLE_UP)
shfl_down = _shuffle(_core.Intrinsic.SHUFFLE_DOWN)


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


def dp4a(a: Any, b: Any, c: Any) -> None:
    """Adds the dot product of four consecutive int8 values to the element `c`."""
    pairs = zip(consecutive(a, 4), consecutive(b, 4), strict=True)
    [total] = consecutive(c, 1)
    dot = sum(x.astype("int32") * y.astype("int32") for x, y in pairs)
    builder().store(total.native, lift(total + dot), here())


def device_assert(condition: Any, msg: str = "", no_stack_info: bool = False) -> None:
    builder().require(lift(condition), msg or str(condition), here())


def print(obj: Any = None, msg: str = "") -> None:
    """Prints a scalar from each thread that gets here, or each element of a tile."""
    if isinstance(obj, str):
        obj, msg = None, obj
    if not isinstance(obj, Buffer | Region):
        builder().print(msg, [] if obj is None else [lift(obj)], here())
        return
    buffer = Buffer.of(obj)
    index = [*map(Expr, builder().open_parallel(lift_all(obj.shape), here()))]
    if corner := first_element(obj).element():
        index = [Expr(low) + i for low, i in zip(corner[1], index, strict=True)]
    builder().print(f"{msg} {buffer.name}".strip(), lift_all([*index, buffer[index]]), here())
    builder().close()

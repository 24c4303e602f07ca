"""Thread-level code: indices, barriers and debugging."""

from __future__ import annotations

from typing import Any

from tilewright.capture.buffers import Buffer, Region, consecutive, first_element
from tilewright.capture.control import DynamicBranch
from tilewright.capture.errors import error, here
from tilewright.capture.frame import ThreadBinding
from tilewright.capture.trace import builder
from tilewright.capture.values import Expr, lift, lift_all, settle, static_int
from tilewright.language.scalars import And, Or

__all__ = [
    "device_assert", "dp4a", "get_block_binding", "get_block_bindings", "get_block_extent",
    "get_lane_idx", "get_thread_binding", "get_thread_bindings", "get_thread_extent",
    "get_warp_group_idx", "get_warp_idx", "get_warp_idx_sync", "print", "sync_threads",
    "thread_binding", "thread_return", "ws",
]  # fmt: skip

WARP = 32
_WARPGROUP = 128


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


def linear_index() -> Expr:
    return Expr(builder().linear_thread_index(here()))


def get_lane_idx() -> Any:
    return linear_index() % WARP


def get_warp_idx() -> Any:
    return linear_index() // WARP


get_warp_idx_sync = get_warp_idx


def get_warp_group_idx() -> Any:
    return linear_index() // _WARPGROUP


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
    index = linear_index()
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

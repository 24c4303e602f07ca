"""Launches and loops."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tilewright import _core
from tilewright.capture.control import RecordedLoop, counted_loop
from tilewright.capture.errors import here
from tilewright.capture.trace import builder, current
from tilewright.capture.values import Expr, lift, lift_all, static_int
from tilewright.language.layouts import thread_map

__all__ = [
    "ClusterKernel", "Kernel", "Parallel", "Persistent", "Pipelined", "Serial", "Unroll",
    "Vectorized", "grid", "loop_break", "parallel", "serial", "unroll", "vectorized",
]  # fmt: skip

_Kind = _core.LoopKind


def _extents(given: Any, what: str) -> list[int]:
    return [
        static_int(count, what) for count in (given if isinstance(given, Sequence) else [given])
    ]


class Kernel:
    """Runs its body once for each block of a grid, and gives the block's indices.

    With `is_npu`, it gives the block's index and that of the vector unit.
    """

    def __init__(
        self,
        *blocks: Any,
        threads: Any = None,
        cluster_dims: Any = None,
        is_cpu: bool = False,
        prelude: str | None = None,
        is_npu: bool = False,
    ) -> None:
        self._is_npu = is_npu
        self._cluster = cluster_dims
        self._prelude = prelude
        self._blocks = blocks or (1,)
        self._threads = 1 if is_cpu else 128 if threads is None else threads

    def __enter__(self) -> Any:
        trace = current()
        trace.begin_launch()
        if self._is_npu:
            indices = trace.builder.open_npu_kernel(lift_all(self._blocks), here())
        else:
            threads = _extents(self._threads, "`threads`")
            indices = trace.builder.open_kernel(lift_all(self._blocks), threads, here())
        trace.enter("launch")
        if self._cluster is not None:
            trace.builder.set_cluster(_extents(self._cluster, "`cluster_dims`"), here())
        if self._prelude:
            trace.builder.add_foreign_source(self._prelude)
        return Expr(indices[0]) if len(indices) == 1 else tuple(map(Expr, indices))

    def __exit__(self, failure: object, *details: object) -> None:
        if failure is None:
            current().leave()


ClusterKernel = Kernel


def serial(start: Any, stop: Any = None, step: Any = None, *, annotations: Any = None) -> Any:
    return counted_loop(start, stop, step)


def unroll(
    start: Any,
    stop: Any = None,
    step: Any = None,
    *,
    explicit: bool = False,
    unroll_factor: int | None = None,
    annotations: Any = None,
) -> Any:
    return counted_loop(start, stop, step, _Kind.SERIAL if unroll_factor else _Kind.UNROLLED)


def vectorized(start: Any, stop: Any = None, *, annotations: Any = None) -> Any:
    return counted_loop(start, stop, None, _Kind.VECTORIZED)


Serial, Unroll, Vectorized = serial, unroll, vectorized


def Pipelined(
    start: Any,
    stop: Any = None,
    num_stages: Any = 0,
    order: Any = None,
    stage: Any = None,
    sync: Any = None,
    group: Any = None,
    *,
    annotations: Any = None,
) -> Any:
    """A serial loop whose loads may run `num_stages` trips ahead."""
    return counted_loop(start, stop, None, _Kind.PIPELINED, static_int(num_stages, "`num_stages`"))


def Parallel(
    *extents: Any,
    coalesced_width: Any = None,
    loop_layout: Any = None,
    prefer_async: Any = None,
    annotations: Any = None,
) -> Any:
    """The threads share the iterations, each of which runs once, in any order."""
    sizes = lift_all(extents)

    def open(builder: _core.Builder) -> list[_core.Expr]:
        indices = builder.open_parallel(sizes, here())
        if loop_layout is not None:
            builder.place_iterations(thread_map(loop_layout), here())
        return indices

    return RecordedLoop(open)


parallel = Parallel


def Persistent(domain: Any, wave_size: Any, index: Any, group_size: Any = 8) -> Any:
    """The tiles of `domain` that fall to block `index` out of `wave_size`."""
    sizes, share = lift_all(domain), (lift(wave_size), lift(index), lift(group_size))
    return RecordedLoop(lambda builder: builder.open_persistent(sizes, *share, here()))


def grid(*extents: Any) -> Any:
    """Nested serial loops."""
    loops = [counted_loop(extent, None, None) for extent in extents]
    return RecordedLoop(lambda builder: [loop.open(builder)[0] for loop in loops], len(loops))


def loop_break() -> None:
    builder().jump(True, here())

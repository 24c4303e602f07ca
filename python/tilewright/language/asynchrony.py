"""Expert operations: mbarriers, rings, asynchronous copies, register budgets and clusters."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tilewright import _core
from tilewright._core import Completion, Intrinsic
from tilewright.capture.buffers import Buffer, first_element, operand
from tilewright.capture.errors import here
from tilewright.capture.trace import builder
from tilewright.capture.values import Expr, lift, settle, static_int
from tilewright.language.tiles import copy, copy_flags

__all__ = [
    "alloc_barrier", "alloc_cluster_barrier", "alloc_ring", "async_copy", "barrier_arrive",
    "barrier_wait", "block_rank_in_cluster", "cluster_arrive", "cluster_arrive_relaxed",
    "cluster_load", "cluster_store", "cluster_sync", "cluster_wait", "copy_cluster",
    "cp_async_barrier_noinc", "dec_max_nreg", "fence_proxy_async", "inc_max_nreg",
    "mbarrier_arrive", "mbarrier_arrive_expect_tx", "mbarrier_expect_tx", "mbarrier_test_parity",
    "mbarrier_wait_parity", "named_barrier_arrive", "pdl_sync", "pdl_trigger", "ptx_commit_group",
    "ptx_cp_async", "ptx_wait_group", "set_max_nreg", "tma_copy", "tma_store_arrive",
    "tma_store_wait", "wait_wgmma", "warpgroup_arrive", "warpgroup_commit_batch",
    "warpgroup_fence_operand", "warpgroup_wait",
]  # fmt: skip


def instruct(intrinsic: Intrinsic, *operands: Any) -> Any:
    """Records one instruction, and gives its result if it has one."""
    natives = [each if isinstance(each, _core.Expr) else lift(each) for each in operands]
    result = builder().instruct(intrinsic, natives, here())
    return None if result is None else Expr(result)


# Barriers


def alloc_barrier(arrive_count: int | Sequence[int]) -> Buffer:
    """An mbarrier for each count. A phase ends after so many arrivals, and all expected bytes."""
    given = arrive_count if isinstance(arrive_count, Sequence) else [arrive_count]
    counts = [static_int(count, "`arrive_count`") for count in given]
    return Buffer(builder().allocate_barriers("", counts, here()))


alloc_cluster_barrier = alloc_barrier


def mbarrier_arrive(mbarrier: Any, cta_id: Any = None) -> None:
    """One arrival for each thread; with `cta_id`, at the barrier of that block of the cluster."""
    if cta_id is None:
        instruct(Intrinsic.BARRIER_ARRIVE, first_element(mbarrier))
    else:
        instruct(Intrinsic.REMOTE_ARRIVE, first_element(mbarrier), cta_id)


def mbarrier_wait_parity(mbarrier: Any, parity: Any) -> None:
    """Waits until the parity of the current phase differs from `parity`."""
    instruct(Intrinsic.BARRIER_WAIT, first_element(mbarrier), parity)


barrier_arrive, barrier_wait = mbarrier_arrive, mbarrier_wait_parity


def mbarrier_test_parity(mbarrier: Any, parity: Any) -> Any:
    """Whether `T.mbarrier_wait_parity` would be over at once."""
    return instruct(Intrinsic.BARRIER_TEST, first_element(mbarrier), parity)


def mbarrier_expect_tx(mbarrier: Any, tx: Any) -> None:
    instruct(Intrinsic.BARRIER_ADD_BYTES, first_element(mbarrier), tx)


def mbarrier_arrive_expect_tx(mbarrier: Any, tx: Any) -> None:
    instruct(Intrinsic.BARRIER_EXPECT, first_element(mbarrier), tx)


def named_barrier_arrive(barrier_id: Any, thread_count: Any) -> None:
    """Counts at the barrier of `T.sync_threads(barrier_id, thread_count)`, and does not wait."""
    instruct(Intrinsic.BARRIER_SIGNAL, barrier_id, thread_count)


class Ring:
    """The barriers of slots that one role fills and another empties.

    A turn counts from 0 how many slots were filled before. Every thread of a role makes its calls.
    """

    def __init__(self, native: _core.Ring) -> None:
        self._native = native

    def acquire(self, turn: Any) -> Any:
        """Waits until the turn's slot is free, and gives its number."""
        return settle(self._native.acquire(builder(), lift(turn), here()))

    def barrier(self, turn: Any) -> Expr:
        """For the turn's `T.tma_copy`s."""
        return Expr(self._native.barrier(lift(turn)))

    def commit(self, turn: Any) -> None:
        self._native.commit(builder(), lift(turn), here())

    def wait(self, turn: Any) -> Any:
        """Waits until the turn's slot is full, and gives its number."""
        return settle(self._native.wait(builder(), lift(turn), here()))

    def is_ready(self, turn: Any) -> Expr:
        return Expr(self._native.is_ready(builder(), lift(turn), here()))

    def release(self, turn: Any, cta_id: Any = None) -> None:
        rank = None if cta_id is None else lift(cta_id)
        self._native.release(builder(), lift(turn), rank, here())


def alloc_ring(stages: int, writers: int, readers: int) -> Ring:
    """`writers` threads commit each slot, and `readers` threads, in whole warps, release it."""
    counts = [static_int(n, "a ring's size") for n in (stages, writers, readers)]
    return Ring(_core.Ring.allocate(builder(), counts[0], counts[1], counts[2], here()))


# Copies


def async_copy(
    src: Any,
    dst: Any,
    *,
    coalesced_width: Any = None,
    annotations: Any = None,
    loop_layout: Any = None,
) -> None:
    """Starts a copy to shared memory, and closes a group for `T.ptx_wait_group` to count."""
    flags = copy_flags(Completion.OWN_GROUP, None, loop_layout)
    builder().copy_as(operand(src), operand(dst), flags, here())


def ptx_cp_async(
    dst_access_ptr: Any, src_access_ptr: Any, num_elems: int, predicate: Any = None
) -> None:
    """One thread's copy of 4, 8 or 16 bytes. Where `predicate` fails, it writes zeros."""
    to, source = first_element(dst_access_ptr), first_element(src_access_ptr)
    reads = lift(True if predicate is None else predicate)
    builder().copy_async(to, source, static_int(num_elems, "`num_elems`"), reads, here())


def ptx_commit_group() -> None:
    instruct(Intrinsic.COPY_COMMIT)


def ptx_wait_group(num: int) -> None:
    instruct(Intrinsic.COPY_WAIT, num)


def cp_async_barrier_noinc(barrier: Any) -> None:
    """This thread arrives at the barrier once its earlier copies have landed."""
    instruct(Intrinsic.COPY_ARRIVE, first_element(barrier))
    mbarrier_arrive(barrier)


def tma_copy(
    src: Any,
    dst: Any,
    *,
    barrier: Any = None,
    cluster_mask: Any = None,
    leader_scope_threads: Any = None,
    eviction_policy: Any = None,
    annotations: Any = None,
) -> None:
    """Starts a copy, and does not wait.

    A load adds its bytes to `barrier`. The blocks in `cluster_mask` must all make the same load,
    which is then read once. A store closes a group for `T.tma_store_wait` to count.
    """
    stores = Buffer.of(dst).scope() == "global"
    completion = Completion.STORE_GROUP if stores else Completion.OWN_BARRIER
    flags = copy_flags(completion, eviction_policy, None)
    if barrier is not None and not stores:
        flags.barrier = first_element(barrier)
    if cluster_mask is not None:
        flags.multicast = lift(cluster_mask)
    builder().copy_as(operand(src), operand(dst), flags, here())


def tma_store_arrive() -> None:
    instruct(Intrinsic.TMA_COMMIT)


def tma_store_wait(count: int = 0, read: bool = True) -> None:
    """Waits until at most `count` groups still read their tiles, or unless `read`, are pending."""
    instruct(Intrinsic.TMA_WAIT_READ if read else Intrinsic.TMA_WAIT, count)


def fence_proxy_async() -> None:
    instruct(Intrinsic.FENCE_PROXY)


# Gemms and registers


def wait_wgmma(id: int) -> None:
    """Waits until at most `id` groups of `T.wgmma_gemm` are pending."""
    instruct(Intrinsic.GEMM_WAIT, id)


def warpgroup_wait(num_mma: int) -> None:
    wait_wgmma(num_mma)


def warpgroup_arrive() -> None:
    instruct(Intrinsic.WGMMA_FENCE)


def warpgroup_commit_batch() -> None:
    instruct(Intrinsic.WGMMA_COMMIT)


def warpgroup_fence_operand(
    buffer_or_ptr: Any, offset: Any = 0, num_regs: Any = None, dtype: Any = None
) -> None:
    """Keeps the CUDA compiler from moving the uses of these registers past this point."""
    builder().pin(Buffer.of(Expr(first_element(buffer_or_ptr))).native, here())


def set_max_nreg(reg_count: int, is_inc: int) -> None:
    """The registers of each thread in a role of whole warpgroups. Elsewhere it does nothing."""
    instruct(Intrinsic.GROW_REGISTERS if is_inc else Intrinsic.SHRINK_REGISTERS, reg_count)


def inc_max_nreg(reg_count: int) -> None:
    set_max_nreg(reg_count, 1)


def dec_max_nreg(reg_count: int) -> None:
    set_max_nreg(reg_count, 0)


# Clusters and dependent launch


def block_rank_in_cluster() -> Any:
    return settle(builder().rank_in_cluster(here()))


def cluster_arrive() -> None:
    instruct(Intrinsic.CLUSTER_ARRIVE, 0)


def cluster_arrive_relaxed() -> None:
    instruct(Intrinsic.CLUSTER_ARRIVE, 1)


def cluster_wait() -> None:
    instruct(Intrinsic.CLUSTER_WAIT)


def cluster_sync() -> None:
    cluster_arrive()
    cluster_wait()


def cluster_load(element: Any, cta_id: Any) -> Any:
    """An element of a shared buffer, as another block of the cluster has it."""
    return instruct(Intrinsic.REMOTE_LOAD, first_element(element), cta_id)


def cluster_store(element: Any, cta_id: Any, value: Any, barrier: Any = None) -> None:
    """With a barrier, the store only starts, and counts its 4 or 8 bytes at that block's."""
    if barrier is None:
        instruct(Intrinsic.REMOTE_STORE, first_element(element), cta_id, value)
    else:
        instruct(
            Intrinsic.REMOTE_SEND, first_element(element), cta_id, value, first_element(barrier)
        )


def copy_cluster(
    src: Any,
    dst: Any,
    *,
    dst_block: Any = None,
    cluster_mask: Any = None,
    remote_barrier: Any = None,
    **hints: Any,
) -> None:
    """Copies to the shared memory of block `dst_block`, then arrives once at its `remote_barrier`.

    Without `dst_block` it is `T.copy`, which waits, and so has no use for a multicast.
    """
    if dst_block is None:
        return copy(src, dst, **hints)
    barrier = None if remote_barrier is None else first_element(remote_barrier)
    builder().copy_to_block(operand(src), operand(dst), lift(dst_block), barrier, here())


def pdl_sync() -> None:
    """Waits for the launch before, which this one may now overlap until here."""
    instruct(Intrinsic.AWAIT_PREVIOUS)


def pdl_trigger() -> None:
    """Lets the next launch start, if it calls `T.pdl_sync`."""
    instruct(Intrinsic.ALLOW_NEXT)

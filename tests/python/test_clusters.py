"""Clusters: their barrier, remote shared memory and multicast."""

import pytest
import torch

import tilewright
import tilewright.language as T
from harness import assert_equal, fails, small
from tilewright import CheckError

pytestmark = pytest.mark.needs_simulator


@pytest.fixture
def hopper(target):
    if target.endswith("sm_80"):
        pytest.skip("clusters need sm_90")


def run(x, grid, cluster, threads=64):
    """Runs the decorated function in clusters. Its name then stands for its second tensor."""

    def decorate(body):
        inlined = T.macro(body)

        @T.prim_func
        def kernel(X: T.Tensor(x.shape, x.dtype), Y: T.Tensor(x.shape, x.dtype)):
            with T.ClusterKernel(*grid, cluster_dims=cluster, threads=threads):
                inlined(X, Y)

        y = torch.zeros_like(x)
        tilewright.compile(kernel)(x, y)
        return y

    return decorate


@pytest.mark.parametrize("cluster", [(2, 1), (1, 2), (2, 2), (4, 2)])
@pytest.mark.parametrize("dtype", [torch.int8, torch.float32, torch.int64])
def test_each_block_sums_its_cluster(hopper, cluster, dtype):
    x, size = small(4, 4, 64, dtype=dtype), cluster[0] * cluster[1]

    @run(x, (4, 4), cluster)
    def result(X, Y):
        (bx, by, _), t = T.get_block_bindings(), T.get_thread_binding()
        tile, total = T.alloc_shared(64, dtype), T.alloc_var(dtype)
        tile[63 - t] = X[bx, by, 63 - t]
        T.cluster_sync()
        for step in T.serial(size):
            total += T.cluster_load(tile[t], (step + t) % size)
        Y[bx, by, t] = total
        T.cluster_sync()

    groups = x.view(4 // cluster[0], cluster[0], 4 // cluster[1], cluster[1], 64)
    assert_equal(result, groups.sum((1, 3), keepdim=True).expand_as(groups).reshape(x.shape))


def test_a_tile_goes_to_the_next_block(hopper):
    x = small(8, 100)

    @run(x, (8,), 4)
    def result(X, Y):
        tile, landed = T.alloc_shared(100, "float32"), T.alloc_cluster_barrier(1)
        block, after = T.get_block_binding(), (T.block_rank_in_cluster() + 1) % 4
        T.copy_cluster(X[block, :], tile, dst_block=after, remote_barrier=landed[0])
        T.barrier_wait(landed, 0)
        T.copy(tile, Y[block, :])

    assert_equal(result, x.view(2, 4, 100).roll(1, 1).view(8, 100))


def test_a_multicast_to_some_of_the_blocks(hopper):
    x = small(4, 8, 32)

    @run(x, (4,), 4)
    def result(X, Y):
        tile, full = T.alloc_shared((8, 32), "float32"), T.alloc_barrier(64)
        block = T.get_block_binding()
        T.tma_copy(X[T.min(block, 1), :, :], tile, barrier=full, cluster_mask=0b1110)
        T.barrier_arrive(full)
        T.barrier_wait(full, 0)
        T.copy(tile, Y[block, :, :])
        T.cluster_sync()

    assert_equal(result, x[[0, 1, 1, 1]])


def test_a_remote_read_with_no_barrier_before_it(sim):
    with fails("race", CheckError):

        @run(small(2, 64), (2,), 2)
        def _(X, Y):
            tile, t, block = (
                T.alloc_shared(64, "float32"),
                T.get_thread_binding(),
                T.get_block_binding(),
            )
            tile[t] = X[block, t]  # <-
            Y[block, t] = T.cluster_load(tile[t], 1 - block)
            T.cluster_sync()


def test_a_block_that_can_end_while_it_is_read(sim):
    with fails("can end while|has ended", CheckError):

        @run(small(2, 64), (2,), 2)
        def _(X, Y):
            tile, t, block = (
                T.alloc_shared(64, "float32"),
                T.get_thread_binding(),
                T.get_block_binding(),
            )
            tile[t] = X[block, t]
            T.cluster_sync()
            Y[block, t] = T.cluster_load(tile[t], 1 - block)  # <-


def test_a_rank_outside_the_cluster(sim):
    with fails("has no rank 2", CheckError):

        @run(small(2), (2,), 2)
        def _(X, Y):
            T.cluster_store(T.alloc_shared(1, "float32")[0], 2, 0)  # <-


def test_the_grid_must_be_whole_clusters(sim):
    with pytest.raises(tilewright.CompileError, match="no multiple of the cluster's, 2"):

        @run(small(2), (3,), 2)
        def _(X, Y):
            T.copy(X, Y)


def test_a_gpu_without_clusters(monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_TARGET", "sim:sm_80")
    with pytest.raises(tilewright.CompileError, match="a cluster needs sm_90"):

        @run(small(2), (2,), 2)
        def _(X, Y):
            T.copy(X, Y)


def test_a_gemm_reads_what_another_block_stored(hopper):
    x = small(2, 64, 64, dtype=torch.float16)

    @run(x, (2,), 2, threads=128)
    def result(X, Y):
        block = T.get_block_binding()
        own, other = (T.alloc_shared((64, 64), "float16") for _ in range(2))
        product = T.alloc_fragment((64, 64), "float32")
        T.copy(X[block, :, :], own)
        T.cluster_sync()
        T.copy_cluster(own, other, dst_block=1 - block)
        T.cluster_sync()
        T.gemm(own, other, product, clear_accum=True)
        T.copy(product, Y[block, :, :])

    assert_equal(result, (x.float() @ x.flip(0).float()).half())


def test_stores_that_complete_a_barrier_in_another_block(hopper):
    x = small(2, 64)

    @run(x, (2,), 2)
    def result(X, Y):
        block, t = T.get_block_binding(), T.get_thread_binding()
        inbox, delivered = T.alloc_shared(64, "float32"), T.alloc_barrier(1)
        if t == 0:
            T.mbarrier_arrive_expect_tx(delivered[0], 64 * 4)
        T.cluster_store(inbox[t], 1 - block, X[block, t], barrier=delivered[0])
        T.mbarrier_wait_parity(delivered[0], 0)
        Y[block, t] = inbox[63 - t]

    assert_equal(result, x.flip(0, 1))

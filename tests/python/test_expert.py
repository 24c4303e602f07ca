"""Roles, mbarriers, rings and asynchronous operations that a program orders by itself."""

import runpy
from pathlib import Path

import pytest
import torch

import tilewright
import tilewright.language as T
from harness import assert_equal, fails, run, small, sweep, zeros
from tilewright import CheckError, targets
from tilewright.compat.devices import DeviceMapping

EXAMPLE = runpy.run_path(str(Path(__file__).parents[2] / "examples/expert/gemm.py"))
BY_HAND = {"tl.disable_thread_storage_sync": True}


@pytest.mark.parametrize("cluster", [1, pytest.param(2, marks=pytest.mark.needs_simulator)])
def test_the_example(target, cluster, capsys):
    if cluster > 1 and target.endswith("sm_80"):
        pytest.skip("clusters need sm_90")
    with DeviceMapping(targets.torch_device(target)):
        EXAMPLE["main"](300, 200, 200, blocks=2, cluster=cluster, stages=3, band=2, block_n=128)
    assert "reference" in capsys.readouterr().out


@pytest.mark.parametrize("cluster", [1, 2])
def test_the_example_takes_the_fast_forms(cluster):
    function = EXAMPLE["matmul"].get_tir(4096, 4096, 4096, cluster=cluster)
    kernel = tilewright.compile(function, target="cuda:sm_90a")
    assert kernel.remarks == []
    wanted = [
        "setmaxnreg",
        "m64n256k16",
        "stmatrix",
        "griddepcontrol",
        *["multicast"] * (cluster - 1),
    ]
    assert [text for text in wanted if text not in kernel.get_kernel_source()] == []


@sweep(
    stages=[1, 2, 3], columns=[64, 20, 8], writers=[1, 32, 128], dtype=[torch.int8, torch.float32]
)
def test_a_ring_of_tma_loads(target, stages, columns, writers, dtype):
    """Rows that TMA cannot address are copied by the writers themselves."""
    x = small(5, 16, columns, dtype=dtype)

    @run(x, torch.zeros(16, columns), threads=256)
    def result(X, Y):
        tiles = T.alloc_shared((stages, 16, columns), dtype)
        ring = T.alloc_ring(stages, writers, 128)
        if 128 <= T.get_thread_binding() < 128 + writers:
            for turn in T.serial(5):
                slot = ring.acquire(turn)
                T.tma_copy(X[turn, :, :], tiles[slot, :, :], barrier=ring.barrier(turn))
                ring.commit(turn)
        with T.ws(0):
            total = T.alloc_fragment((16, columns), "float32")
            T.clear(total)
            for turn in T.serial(5):
                slot = ring.wait(turn)
                for i, j in T.Parallel(16, columns):
                    total[i, j] += tiles[slot, i, j]
                ring.release(turn)
            T.copy(total, Y)

    assert_equal(result, x.sum(0))


def test_two_gemms_are_awaited_apart(target):
    x = small(2, 64, 64, dtype=torch.float16)

    @run(x, torch.zeros(64, 64), threads=128)
    def result(X, Y):
        tiles, full = T.alloc_shared((2, 64, 64), "float16"), T.alloc_barrier(128)
        first, second = (T.alloc_fragment((64, 64), "float32") for _ in range(2))
        T.tma_copy(X, tiles, barrier=full, eviction_policy="evict_first")
        T.barrier_arrive(full)
        T.barrier_wait(full, 0)
        T.wgmma_gemm(tiles[0, :, :], tiles[1, :, :], first, clear_accum=True)
        T.wgmma_gemm(tiles[1, :, :], tiles[0, :, :], second, clear_accum=True)
        T.wait_wgmma(1)
        for i, j in T.Parallel(64, 64):
            first[i, j] *= 2
        T.wait_wgmma(0)
        for i, j in T.Parallel(64, 64):
            Y[i, j] = first[i, j] + second[i, j]

    a, b = x.double()
    assert_equal(result, 2 * a @ b + b @ a)


def test_an_operand_in_registers_is_multiplied_in_two_parts(target):
    x = small(64, 96, dtype=torch.float16)

    @run(x, torch.zeros(64, 64), threads=128)
    def result(X, Y):
        a, b = T.alloc_fragment((64, 96), "float16"), T.alloc_shared((64, 96), "float16")
        acc = T.alloc_fragment((64, 64), "float32")
        T.copy(X, a)
        T.copy(X, b)
        T.wgmma_gemm(a[:, 32:], b[:, 32:], acc, transpose_B=True, clear_accum=True)
        T.wgmma_gemm(a[:, :32], b[:, :32], acc, transpose_B=True)
        T.wait_wgmma(0)
        T.copy(acc, Y)

    assert_equal(result, x.double() @ x.double().T)


def test_a_warp_rescales_its_rows_only_if_a_vote_says_so(target):
    x = small(64, 64, dtype=torch.float16)
    x[20] = 2

    @run(x, torch.zeros(64, 64), threads=128)
    def result(X, Y):
        tile, acc = T.alloc_shared((64, 64), "float16"), T.alloc_fragment((64, 64), "float32")
        is_large = T.alloc_var("bool")
        T.copy(X, tile)
        T.gemm(tile, tile, acc, transpose_B=True, clear_accum=True, policy=T.GemmWarpPolicy.FullRow)
        for i, j in T.Parallel(64, 64):
            is_large = is_large or acc[i, j] == 256
        if T.any_sync(is_large):
            for i, j in T.Parallel(64, 64):
                acc[i, j] /= 2
        T.copy(acc, Y)

    expected = x.double() @ x.double().T
    expected[16:32] /= 2
    assert_equal(result, expected)


def test_a_producer_draws_work_from_a_counter(target):
    x = small(9, 8, 32)

    @run(x, zeros(1), torch.zeros_like(x), threads=160, blocks=2)
    def result(X, Counter, Y):
        tiles, work = T.alloc_shared((2, 8, 32), "float32"), T.alloc_shared(2, "int32")
        ring, turn, item = T.alloc_ring(2, 1, 128), T.alloc_var("int32"), T.alloc_var("int32")
        if T.get_thread_binding() == 128:
            while item < 9:
                slot = ring.acquire(turn)
                item = T.atomic_add(Counter[0], 1, return_prev=True)
                work[slot] = item
                T.tma_copy(X[item, :, :], tiles[slot, :, :], barrier=ring.barrier(turn))
                ring.commit(turn)
                turn += 1
        with T.ws(0):
            while item < 9:
                slot = ring.wait(turn)
                item = work[slot]
                for i, j in T.Parallel(8, 32):
                    Y[item, i, j] = -tiles[slot, i, j]
                ring.release(turn)
                turn += 1

    assert_equal(result, -x)


def test_threads_gather_into_a_tile_that_another_role_multiplies(target):
    x, rows = small(100, 64, dtype=torch.float16), torch.randint(-1, 100, (64,), dtype=torch.int32)

    @run(x, rows, torch.zeros(64, 64), threads=256)
    def result(X, Rows, Y):
        tile, full = T.alloc_shared((64, 64), "float16"), T.alloc_barrier(128)
        with T.ws(1):
            for step in T.serial(4):
                row, column = T.index_to_coordinates(
                    step * 128 + T.get_thread_binding() - 128, (64, 8)
                )
                to, source = tile[row, column * 8], X[Rows[row], column * 8]
                T.ptx_cp_async(T.access_ptr(to, "w"), T.access_ptr(source, "r"), 8)
            T.cp_async_barrier_noinc(full)
        with T.ws(0):
            acc = T.alloc_fragment((64, 64), "float32")
            T.barrier_wait(full, 0)
            T.gemm(tile, tile, acc, clear_accum=True)
            T.copy(acc, Y)

    gathered = x[rows].double() * (rows >= 0)[:, None]
    assert_equal(result, gathered @ gathered)


def test_each_thread_reads_back_the_pieces_that_it_copied(target):
    x = small(2, 3, 256)

    @run(x, torch.zeros(2, 768), threads=64, pass_configs=BY_HAND)
    def result(X, Y):
        tiles = T.alloc_shared((2, 3, 256), "float32")
        flat = T.reshape(tiles, (2, 768))
        for half in [0, 1]:
            T.async_copy(X[half, :, :], tiles[half, :, :])
        for half in [0, 1]:
            T.ptx_wait_group(1 - half)
            for piece, e in T.grid(3, 4):
                at = (piece * 64 + T.get_thread_binding()) * 4 + e
                Y[half, at] = flat[half, at]

    assert_equal(result, x.view(2, 768))


@pytest.mark.parametrize("columns", [64, 7])
def test_stores_from_two_tiles_in_turn(target, columns):
    @run(zeros(5, 8, columns), threads=64)
    def result(Y):
        tiles = T.alloc_shared((2, 8, columns), "int32")
        for step in T.serial(5):
            T.tma_store_wait(1)
            T.sync_threads()
            T.fill(tiles[step % 2, :, :], step)
            T.tma_copy(tiles[step % 2, :, :], Y[step, :, :])
        T.tma_store_wait(0)

    assert_equal(result, torch.arange(5).view(5, 1, 1).expand(5, 8, columns))


def test_a_named_barrier_whose_writers_do_not_wait(target):
    x = small(128)

    @run(x, torch.zeros(128), threads=256)
    def result(X, Y):
        tile, t = T.alloc_shared(128, "float32"), T.get_thread_binding()
        with T.If(t < 128):
            with T.Then():
                T.sync_threads(2, 256)
                Y[t] = tile[127 - t]
            with T.Else():
                tile[t - 128] = X[t - 128]
                T.named_barrier_arrive(2, 256)

    assert_equal(result, x.flip(0))


@pytest.mark.needs_simulator
def test_polling_a_barrier(target):
    x = small(8, 32)

    @run(x, torch.zeros(8, 32), threads=32)
    def result(X, Y):
        tile, ring = T.alloc_shared((8, 32), "float32"), T.alloc_ring(1, 32, 32)
        T.prefetch(X)
        T.tma_copy(X, tile, barrier=ring.barrier(0))
        ring.commit(0)
        while not ring.is_ready(0):
            pass
        T.copy(tile, Y)

    assert_equal(result, x)


@pytest.mark.parametrize("blocks", [1, 7])
@pytest.mark.needs_simulator
def test_blocks_exchange_across_grid_barriers(target, blocks):
    @run(zeros(3, blocks, 40), threads=40, blocks=blocks)
    def result(Y):
        block, t = T.get_block_binding(), T.get_thread_binding()
        Y[0, block, t] = block * 40 + t
        for step in T.serial(2):
            T.sync_grid()
            Y[step + 1, block, t] = Y[step, (block + 1) % blocks, 39 - t]

    assert_equal(result[2], torch.arange(blocks * 40).view(blocks, 40).roll(-2, 0))


def test_a_dependent_launch_sees_the_one_before(target):
    @tilewright.jit
    def twice(X):
        X: T.Tensor((64, 512), "float16")
        Y, middle = T.empty((64, 64), "float32"), T.alloc_global((64, 512), "float16")
        with T.Kernel(64) as row:
            T.pdl_trigger()
            T.copy(X[row, :], middle[row, :])
        with T.Kernel(1):
            tile, acc = T.alloc_shared((64, 64), "float16"), T.alloc_fragment((64, 64), "float32")
            T.clear(acc)
            T.pdl_sync()
            for k in T.Pipelined(8, num_stages=2):
                T.copy(middle[0, k * 64], tile)
                T.gemm(tile, tile, acc, transpose_B=True)
            T.copy(acc, Y)
        return Y

    x = small(64, 512, dtype=torch.float16)
    assert_equal(twice(x), x.double() @ x.double().T)


# What the checker says of mistakes


def test_reading_a_tile_before_its_barrier(sim):
    with fails("TMA load may still use", CheckError):

        @run(small(8, 32), torch.zeros(8, 32), threads=32)
        def _(X, Y):
            tile, full = T.alloc_shared((8, 32), "float32"), T.alloc_barrier(32)
            T.tma_copy(X, tile, barrier=full)
            T.barrier_arrive(full)
            Y[0, T.get_thread_binding()] = tile[0, 0]  # <-
            T.barrier_wait(full, 0)


def test_a_dependent_launch_that_reads_before_its_wait(sim):
    @T.prim_func
    def twice(X: T.Tensor(1), Y: T.Tensor(1)):
        with T.Kernel(1, threads=1):
            X[0] = 1
        with T.Kernel(1, threads=1):
            early = X[0]  # <-
            T.pdl_sync()
            Y[0] = early

    with fails("before the wait for the previous launch", CheckError):
        tilewright.compile(twice)(torch.zeros(1), torch.zeros(1))


def test_a_barrier_that_expects_too_many_arrivals(sim):
    with fails("lacks 32 of 64 arrivals", CheckError):

        @run(zeros(1), threads=32)
        def _(Y):
            full = T.alloc_barrier(64)
            T.barrier_arrive(full)
            T.barrier_wait(full, 0)  # <-


def test_reading_an_accumulator_before_the_wait(sim):
    with fails("asynchronous gemm may still write", CheckError):

        @run(small(64, 64, dtype=torch.float16), torch.zeros(64, 64), threads=128)
        def _(X, Y):
            tile, acc = T.alloc_shared((64, 64), "float16"), T.alloc_fragment((64, 64), "float32")
            T.copy(X, tile)
            T.wgmma_gemm(tile, tile, acc, clear_accum=True)
            T.wait_wgmma(1)
            T.copy(acc, Y)  # <-


@pytest.mark.parametrize(("name", "kind"), [("sim", CheckError), ("cuda", tilewright.CompileError)])
def test_register_budgets_that_would_hang(monkeypatch, name, kind):
    monkeypatch.setenv("TILEWRIGHT_TARGET", f"{name}:sm_90a")
    with fails("registers", kind):

        @run(zeros(1), threads=384)
        def _(Y):
            with T.ws(0):
                T.dec_max_nreg(64)
            with T.ws(1, 2):
                T.inc_max_nreg(240)  # <-


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda X, tile: T.barrier_wait(tile, 0), "is not an mbarrier"),
        (lambda X, tile: T.tma_copy(X, tile), "needs the barrier"),
        (lambda X, tile: T.async_copy(tile, X), "cannot go from shared"),
        (lambda X, tile: T.alloc_barrier(0), "expects 1 to"),
        (lambda X, tile: T.alloc_ring(2, 32, 48), "whole warps"),
        (lambda X, tile: T.ptx_wait_group(T.get_thread_binding()), "is a constant from 0"),
        (lambda X, tile: T.ptx_cp_async(tile[0], X[0], 3), "4, 8 or 16 bytes, not 12"),
        (lambda X, tile: T.inc_max_nreg(100), "multiple of 8"),
        (lambda X, tile: T.named_barrier_arrive(16, 32), "from 0 to 15"),
        (lambda X, tile: T.copy(X, tile, eviction_policy="soon"), "eviction policy"),
    ],
)
def test_a_misused_operation_is_named(sim, mistake, message):
    with pytest.raises(tilewright.CompileError, match=rf"test_expert.py:\d+: .*{message}"):

        @run(torch.zeros(8), threads=32)
        def _(X):
            mistake(X, T.alloc_shared(8, "float32"))


@pytest.mark.parametrize("columns", [64, 62, 61])
def test_an_arrival_after_copies_follows_all_that_the_thread_did(columns):
    """Rows of 61 are not aligned, so the threads store them."""
    x = small(48, columns, dtype=torch.float16)

    @run(x, torch.zeros_like(x), threads=256)
    def result(X, Y):
        tile = T.alloc_shared((16, 64), "float16")
        full, free = T.alloc_barrier(128), T.alloc_barrier(128)
        with T.ws(0):
            for i in T.serial(3):
                T.barrier_wait(free, (i + 1) % 2)
                T.async_copy(X[i * 16, 0], tile)
                T.cp_async_barrier_noinc(full)
        with T.ws(1):
            for i in T.serial(3):
                T.barrier_wait(full, i % 2)
                T.copy(tile, Y[i * 16, 0])
                T.barrier_arrive(free)

    assert_equal(result, x)


def test_a_tma_load_waits_for_the_readers_in_its_own_role():
    x = small(40, 72, dtype=torch.float16)

    @run(x, torch.zeros_like(x), threads=96)
    def result(X, Y):
        tile, barrier = T.alloc_shared((8, 72), "float16"), T.alloc_barrier(96)
        for k in T.serial(5):
            T.tma_copy(X[k * 8, 0], tile, barrier=barrier)
            T.barrier_arrive(barrier)
            T.barrier_wait(barrier, k % 2)
            T.copy(tile, Y[k * 8, 0])

    assert_equal(result, x)


def test_a_block_outlives_its_tma_stores():
    x = small(40, 64)

    @run(x, torch.zeros_like(x), threads=128)
    def result(X, Y):
        tile = T.alloc_shared((40, 64), "float32")
        T.copy(X, tile)
        T.tma_copy(tile, Y)

    assert_equal(result, x)


def test_the_threads_that_stay_share_a_tile_operation():
    x = small(500)

    @run(x, torch.zeros_like(x), threads=384)
    def result(X, Y):
        tile = T.alloc_shared(500, "float32")
        T.copy(X, tile)
        if T.get_thread_binding() >= 64:
            T.thread_return()
        T.cumsum(tile)
        T.copy(tile, Y)

    assert_equal(result, x.cumsum(0))


def test_elements_have_at_most_64_bits():
    with fails("at most 64 bits, unlike float32x4"):

        @run(torch.zeros(8))
        def _(Y):
            T.alloc_shared(4, "float32x4")  # <-


@pytest.mark.parametrize("in_role", [False, True])
def test_threads_that_leave_fence_their_stores_first(in_role):
    x = small(64, 64, dtype=torch.float16)

    @run(x, torch.zeros_like(x), threads=256)
    def result(X, Y):
        tile = T.alloc_shared((64, 64), "float16")
        T.copy(X, tile)
        with T.ws(1):
            T.thread_return()
        if in_role:
            with T.ws(0):
                T.copy(tile, Y)
        else:
            T.copy(tile, Y)

    assert_equal(result, x)


def test_threads_agree_on_the_trips_around_a_tile_operation():
    with fails("`thread // 128` differs between them"):

        @run(small(64), torch.zeros(64), threads=256)
        def _(X, Y):
            for _trip in T.serial(T.get_thread_binding() // 128):  # <-
                T.copy(X, Y)


def test_threads_that_stand_in_for_tma_are_whole_warps(sim):
    with fails("threads 0 to 67 must do this copy together"):

        @run(torch.zeros(8, 5), threads=128)
        def _(Y):
            tile = T.alloc_shared((8, 5), "float32")
            T.clear(tile)
            if T.get_thread_binding() < 68:
                T.tma_copy(tile, Y)  # <-

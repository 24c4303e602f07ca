"""Thread-level code, and the barriers that the compiler adds to it."""

import ctypes
import functools
import operator

import pytest
import torch

import tilewright
import tilewright.language as T
from harness import assert_equal, fails, run, small, zeros

pytestmark = pytest.mark.usefixtures("target")


def test_indices_of_threads_and_blocks():
    @tilewright.jit
    def indices():
        Y = T.empty((2, 3, 2, 4, 8), "int32")
        with T.Kernel(3, 2, threads=(8, 4, 2)) as (bx, by):
            x, y, z = T.get_thread_bindings()
            for t in T.thread_binding(0, 4, thread="threadIdx.y"):
                linear = T.get_warp_idx() * 32 + T.get_lane_idx()
                Y[by, bx, z, t, x] = (T.get_block_binding(1) * 3 + bx) * 64 + linear + (t - y)
        return Y

    assert_equal(indices().flatten(), torch.arange(384))


@pytest.mark.parametrize("threads", [32, 96, 45])
def test_an_exchange_in_a_loop_needs_no_barriers_of_its_own(threads):
    @run(torch.arange(threads).int(), threads=threads)
    def result(A):
        t = T.get_thread_binding()
        cells, mine = T.alloc_shared(threads, "int32"), T.alloc_var("int32", A[t])
        for _ in range(5):
            cells[t] = mine
            mine = cells[(t + 1) % threads]
        A[t] = mine

    assert_equal(result, torch.arange(threads).roll(-5))


def test_an_exchange_under_a_condition():
    @run(torch.arange(128).int(), threads=128)
    def result(A):
        t = T.get_thread_binding()
        cells = T.alloc_shared(128, "int32")
        if t < 50:
            cells[t] = A[t]
            A[t] = cells[49 - t]

    assert_equal(result, torch.cat([torch.arange(50).flip(0), torch.arange(50, 128)]))


def test_a_tree_reduction_in_shared_memory():
    x = small(128)

    @run(x, torch.zeros(1), threads=128)
    def result(X, Y):
        t = T.get_thread_binding()
        cells = T.alloc_shared(128, "float32")
        cells[t] = X[t]
        for level in T.serial(7):
            if t < 64 >> level:
                cells[t] += cells[t + (64 >> level)]
        if t == 0:
            Y[0] = cells[0]

    assert result.item() == x.sum()


def test_a_histogram_by_shared_atomics():
    x = torch.randint(0, 10, (500,)).int()

    @run(x, zeros(10), threads=128)
    def result(X, Y):
        counts = T.alloc_shared(10, "int32")
        T.clear(counts)
        for i in range(T.get_thread_binding(), 500, 128):
            T.atomic_add(counts[X[i]], 1)
        T.copy(counts, Y)

    assert_equal(result, x.bincount())


def test_barriers_by_hand_and_threads_that_leave():
    by_hand = {tilewright.PassConfigKey.TL_DISABLE_THREAD_STORAGE_SYNC: True}

    @run(torch.arange(128).int(), threads=128, pass_configs=by_hand)
    def result(A):
        t = T.get_thread_binding()
        cells = T.alloc_shared(128, "int32")
        cells[t] = A[t]
        T.sync_threads()
        if t >= 64:
            T.thread_return()
        value = cells[127 - t]
        cells[t] = value
        T.sync_warp()
        A[t] = cells[t ^ 1]

    assert result.tolist() == [127 - (t ^ 1) for t in range(64)] + list(range(64, 128))


@pytest.mark.parametrize("dtype", [torch.int32, torch.float16, torch.int64], ids=str)
def test_shuffles(dtype):
    @run(torch.arange(64).to(dtype), torch.zeros(7, 64, dtype=dtype), threads=64)
    def result(X, Y):
        t = T.get_thread_binding()
        x = X[t]
        Y[0, t], Y[1, t] = T.shfl_sync(x, 3, width=8), T.shfl_xor(x, 5)
        Y[2, t], Y[3, t] = T.shfl_up(x, 2), T.shfl_down(x, 2)
        Y[4, t], Y[5, t], Y[6, t] = T.warp_reduce_sum(x), T.warp_reduce_max(x), T.warp_reduce_min(x)

    t = torch.arange(64)
    lane, first = t % 32, t // 32 * 32
    rows = [t // 8 * 8 + 3, t ^ 5, t - 2 * (lane >= 2), t + 2 * (lane < 30)]
    assert_equal(result, torch.stack([*rows, first * 32 + 496, first + 31, first]))


@pytest.mark.parametrize("dtype", ["int32", "uint32"])
@pytest.mark.parametrize("threads", [64, 45])
def test_a_warp_reduces_the_words_of_the_lanes_that_exist(dtype, threads):
    words = torch.randint(-(2**31), 2**31, (threads,)) & ~0x30 | 0x500
    terms = words % 2**32 if dtype == "uint32" else words

    @run(words.int(), torch.zeros(4, threads, dtype=torch.int64), threads=threads)
    def result(X, Y):
        t = T.get_thread_binding()
        x = T.cast(X[t], dtype)
        Y[0, t], Y[1, t] = T.warp_reduce_max(x), T.warp_reduce_min(x)
        Y[2, t], Y[3, t] = T.warp_reduce_bitand(x), T.warp_reduce_bitor(x)

    for warp, got in zip(terms.split(32), result.split(32, 1), strict=True):
        folds = [
            functools.reduce(f, warp.tolist()) for f in (max, min, operator.and_, operator.or_)
        ]
        assert_equal(got, torch.tensor(folds)[:, None].expand_as(got))


def test_dp4a():
    a, b = torch.randint(-128, 128, (2, 32, 4), dtype=torch.int8)

    @run(a, b, torch.ones(32).int(), threads=32)
    def result(A, B, Y):
        t = T.get_thread_binding()
        T.dp4a(A[t, 0], B[t, 0], Y[t])

    assert_equal(result, 1 + (a.int() * b.int()).sum(1))


def test_collectives_under_a_thread_range_involve_those_threads_alone():
    x = small(8, 96)

    @run(x, torch.zeros(2, 8), threads=128)
    def result(X, Y):
        if T.get_thread_binding() < 32:
            tile, out = T.alloc_fragment((8, 96), "float32"), T.alloc_fragment(8, "float32")
            T.copy(X, tile)
            T.reduce_sum(tile, out)
            T.copy(out, Y[0, :])
        else:
            tile, out = T.alloc_shared((8, 96), "float32"), T.alloc_fragment(8, "float32")
            T.copy(X, tile)
            T.reduce_max(tile, out)
            T.copy(out, Y[1, :])

    assert_equal(result, torch.stack([x.sum(1), x.amax(1)]))


def test_warpgroups_run_at_once_and_meet_at_a_named_barrier():
    x = small(64, 64, dtype=torch.float16)

    @run(x, torch.zeros(64, 64), threads=256)
    def result(X, Y):
        tile, acc = T.alloc_shared((64, 64), "float16"), T.alloc_fragment((64, 64), "float32")
        with T.ws(0):
            T.sync_threads(3, 256)
            T.gemm(tile, tile, acc, clear_accum=True)
            T.copy(acc, Y)
        with T.ws(1):
            T.copy(X, tile)
            T.sync_threads(3, 256)

    assert_equal(result, x.double() @ x.double())


def test_printing(target, capfd):
    @run(torch.tensor([41, 42]).int(), threads=32)
    def result(X):
        if T.get_thread_binding() == 0:
            T.print(X[0] + 100, msg="scalar")
        T.print(X, msg="tile")
        T.print(X[1:], msg="region")

    result.cpu()
    ctypes.CDLL(None).fflush(None)
    printed = capfd.readouterr().out
    assert printed.count("141") == 1 and printed.count("tile") == 2
    assert printed.count("region") == 1 and "region A 1 42" in printed


@pytest.mark.parametrize(
    "how", ["inner branch", "inner loop", "earlier trip", "named value", "variable", "own loop"]
)
def test_a_tile_operation_that_some_of_its_threads_have_left_is_refused(how):
    with fails("may have left"):

        @run(torch.ones(256), torch.zeros(256), threads=128)
        def result(X, Y):
            t = T.get_thread_binding()
            for trip in T.serial(2):
                if how == "inner branch" and X[0] > 0:
                    if t >= 64:
                        T.thread_return()
                if how == "inner loop":
                    for k in T.serial(3):
                        if t == k:
                            T.thread_return()
                value, warp = X[t], T.alloc_var("int32", t // 32)
                if (how == "named value" and value > 0) or (how == "variable" and warp == 1):
                    T.thread_return()
                if how == "own loop":
                    for k in T.serial(t // 64):
                        T.thread_return()
                for i in T.Parallel(128):  # <-
                    Y[trip * 128 + i] = X[i]
                if how == "earlier trip" and t >= 64:
                    T.loop_break()

"""Tails, tile shapes and pipelines give the serial result. Inputs are small, so it is exact."""

import pytest
import torch

import tilewright
import tilewright.language as T
from harness import HOMES, WARPS, assert_equal, ints, run, small, sweep

pytestmark = pytest.mark.usefixtures("target")

STAGES = [1, 2, 3, 4]
GROUPS = [128, 256, 96]
OPERANDS = [torch.float16, torch.bfloat16, torch.float32, torch.float8_e4m3fn]


@sweep(
    cases=40,
    sizes=[(65, 9, 17), (1, 200, 64), (130, 72, 40), (64, 64, 0), (100, 130, 96), (0, 8, 8)],
    tile=[(64, 16, 16), (64, 56, 32), (48, 64, 32), (128, 32, 64), (16, 8, 32), (24, 40, 24)],
    threads=WARPS,
    dtype=OPERANDS,
    a_home=HOMES,
    b_home=[T.alloc_shared, *HOMES],
    transposed=[(False, False), (False, True), (True, False), (True, True)],
    stages=[0, *STAGES],
)
def test_a_gemm_of_dynamic_size(sizes, tile, threads, dtype, a_home, b_home, transposed, stages):
    m, n, k = tile
    M, N, K = T.dynamic("M, N, K")

    def order(pair, side):
        return pair[::-1] if transposed[side] else pair

    @tilewright.jit
    def matmul(A: T.Tensor(order((M, K), 0), dtype), B: T.Tensor(order((K, N), 1), dtype)):
        C = T.empty((M, N), "float32")
        with T.Kernel(T.ceildiv(N, n), T.ceildiv(M, m), threads=threads) as (bx, by):
            a_tile, b_tile = a_home(order((m, k), 0), dtype), b_home(order((k, n), 1), dtype)
            acc = T.alloc_fragment((m, n), "float32")
            T.clear(acc)
            for step in T.Pipelined(T.ceildiv(K, k), num_stages=stages):
                T.copy(A[order((by * m, step * k), 0)], a_tile)
                T.copy(B[order((step * k, bx * n), 1)], b_tile)
                T.gemm(a_tile, b_tile, acc, *transposed)
            T.copy(acc, C[by * m, bx * n])
        return C

    a, b = small(*order(sizes[::2], 0)), small(*order(sizes[:0:-1], 1))
    expected = (a.T if transposed[0] else a).double() @ (b.T if transposed[1] else b).double()
    assert_equal(matmul(a.to(dtype), b.to(dtype)), expected)


@sweep(grid=[(3, 13, 1), (13, 3, 2), (1, 9, 1), (8, 8, 1)], panel=[1, 3, 4, 8, 100], stages=[0, 2])
def test_a_swizzled_grid_computes_each_tile_once(grid, panel, stages):
    x = small(64, 16, dtype=torch.float16)

    @tilewright.jit
    def add_gram(X: T.Tensor((64, 16), "float16"), Y: T.Tensor((*grid, 64, 64), "float32")):
        with T.Kernel(*grid, threads=128) as (i, j, z):
            T.use_swizzle(panel)
            tile, acc = T.alloc_shared((64, 16), "float16"), T.alloc_fragment((64, 64), "float32")
            T.fill(acc, (i * grid[1] + j) * grid[2] + z)
            for _ in T.Pipelined(2, num_stages=stages):
                T.copy(X, tile)
                T.gemm(tile, tile, acc, transpose_B=True)
            T.atomic_add(Y[i, j, z, :, :], acc)

    add_gram(x, y := torch.zeros(*grid, 64, 64))
    numbers = torch.arange(y.numel() // 64**2).view(*grid, 1, 1)
    assert_equal(y, 2 * x.double() @ x.double().T + numbers)


def gram(blocks):
    return (blocks.double() @ blocks.double().mT).sum(0)


@T.macro
def gram_tiles(X):
    tile, acc = T.alloc_shared(X.shape[1:], X.dtype), T.alloc_fragment((64, 64), "float32")
    T.clear(acc)
    return tile, acc


@sweep(stages=STAGES, threads=GROUPS, dtype=OPERANDS, start=[0, 2])
def test_each_block_has_its_own_count_of_trips(stages, threads, dtype, start):
    x, trips = small(9, 64, 32, dtype=dtype), ints(0, 1, 7, 0, 2, -3, 3, 5)

    @run(x, trips, torch.ones(8, 64, 64), threads=threads, blocks=8)
    def result(X, Trips, Y):
        block = T.get_block_binding()
        tile, acc = gram_tiles(X)
        for k in T.Pipelined(start, start + Trips[block], num_stages=stages):
            T.copy(X[k, :, :], tile)
            T.gemm(tile, tile, acc, transpose_B=True)
        T.copy(acc, Y[block, :, :])

    assert_equal(result, torch.stack([gram(x[start:][: max(n, 0)]) for n in trips.tolist()]))


@sweep(stages=STAGES, threads=GROUPS, inner=[1, 3, 4], skip=["if", "continue", "break", "gemm"])
def test_every_mask_of_trips_in_a_pipeline_that_is_entered_again(stages, threads, inner, skip):
    x = small(inner, 64, 32, dtype=torch.float16)
    masks = torch.arange(2**inner)[:, None] >> torch.arange(inner) & 1

    @run(x, masks.int(), torch.ones(64, 64), threads=threads)
    def result(X, Masks, Y):
        tile, acc = gram_tiles(X)
        for outer in T.serial(len(masks)):
            for k in T.Pipelined(inner, num_stages=stages):
                if skip == "continue" and Masks[outer, k] == 0:
                    continue
                if skip == "break" and Masks[outer, k] == 0:
                    break
                if skip != "if" or Masks[outer, k] != 0:
                    T.copy(X[k, :, :], tile)
                    if skip != "gemm" or Masks[outer, k] != 0:
                        T.gemm(tile, tile, acc, transpose_B=True)
        T.copy(acc, Y)

    taken = masks.cumprod(1) if skip == "break" else masks
    assert_equal(result, gram(x[taken.nonzero()[:, 1]]))


@sweep(stages=STAGES, threads=GROUPS, scope=["local", "shared", "local.fragment"], late=[0, 1])
def test_an_address_that_the_body_stores_is_not_used_early(stages, threads, scope, late):
    x, links = small(6, 64, 32, dtype=torch.float16), ints(3, 5, 0, 4, 1, 2)

    @run(x, links, torch.ones(64, 64), threads=threads)
    def result(X, Links, Y):
        tile, acc = gram_tiles(X)
        at = T.alloc_buffer(1, "int32", scope)
        T.clear(at)
        for k in T.Pipelined(5, num_stages=stages):
            if not late:
                T.fill(at, Links[k])
            T.copy(X[at[0], :, :], tile)
            T.gemm(tile, tile, acc, transpose_B=True)
            if late:
                T.fill(at, Links[k])
        T.copy(acc, Y)

    assert_equal(result, gram(x[[0, 3, 5, 0, 4] if late else [3, 5, 0, 4, 1]]))


@sweep(stages=STAGES, threads=GROUPS, lag=[1, 2, 3], width=[16, 64, 200], by_copy=[0, 1])
def test_a_trip_loads_what_an_earlier_one_stored(stages, threads, lag, width, by_copy):
    x = small(7 + lag, 8, width)

    @run(x.clone(), threads=threads)
    def result(X):
        rows, changed = T.alloc_shared((8, width), "float32"), T.alloc_shared((8, width), "float32")
        for k in T.Pipelined(7, num_stages=stages):
            T.copy(X[k, :, :], rows)
            for i, j in T.Parallel(8, width):
                if by_copy:
                    changed[i, j] = rows[7 - i, j] + 1
                else:
                    X[k + lag, i, j] = rows[7 - i, j] + 1
            if by_copy:
                T.copy(changed, X[k + lag, :, :])
            T.sync_threads()

    for k in range(7):
        x[k + lag] = x[k].flip(0) + 1
    assert_equal(result, x)


@sweep(stages=STAGES, threads=GROUPS, trips=[0, 1, 2, 5], dynamic=[False, True], dtype=OPERANDS)
def test_after_a_pipeline_its_tile_holds_the_last_trips_data(
    stages, threads, trips, dynamic, dtype
):
    x = small(6, 64, 32, dtype=dtype)

    @run(x, ints(trips), last := torch.ones(64, 32), torch.ones(64, 64), threads=threads)
    def result(X, Trips, Last, Y):
        tile, acc = gram_tiles(X)
        T.copy(X[5, :, :], tile)
        for k in T.Pipelined(Trips[0] if dynamic else trips, num_stages=stages):
            T.copy(X[k, :, :], tile)
            T.gemm(tile, tile, acc, transpose_B=True)
        T.copy(acc, Y)
        T.copy(tile, Last)

    assert_equal(result, gram(x[:trips]))
    assert_equal(last, x[trips - 1])


@sweep(stages=STAGES, threads=GROUPS, other=["odd pitch", "odd start", "cast", "computed"])
def test_a_bulk_copy_beside_an_operand_that_suits_none(stages, threads, other):
    a, start = small(64, 160, dtype=torch.float16), 3 * (other == "odd start")
    b = small(64, 171 if other == "odd pitch" else 168, dtype=torch.float16)

    @run(a, b.float() if other == "cast" else b, torch.ones(64, 64), threads=threads)
    def result(A, B, Y):
        a_tile, b_tile = T.alloc_shared((64, 32), "float16"), T.alloc_shared((64, 32), "float16")
        acc = T.alloc_fragment((64, 64), "float32")
        for k in T.Pipelined(5, num_stages=stages):
            T.copy(A[0, k * 32], a_tile)
            if other == "computed":
                for i, j in T.Parallel(64, 32):
                    b_tile[i, j] = T.max(B[i, k * 32 + j], -2)
            else:
                T.copy(B[0, start + k * 32], b_tile)
            T.gemm(a_tile, b_tile, acc, transpose_B=True, clear_accum=k == 0)
        T.copy(acc, Y)

    assert_equal(result, a.double() @ b[:, start : start + 160].double().T)


@sweep(quick=1, depth=[32, 128, 256], stages=[0, 3], dtype=["float8_e4m3fn", "float8_e5m2"])
def test_a_long_fp8_sum_loses_nothing(depth, stages, dtype):
    """The running sum is soon too large for the 14 bits in which Hopper adds products."""
    a, b = torch.ones(64, 16384), torch.ones(8, 16384)
    a[:, 1024:], b[:, :1024] = 0.25, 32

    @run(*(x.to(T.dtype(dtype).as_torch()) for x in (a, b)), torch.ones(64, 8), threads=128)
    def result(A, B, Y):
        a_tile, b_tile = T.alloc_shared((64, depth), dtype), T.alloc_shared((8, depth), dtype)
        acc = T.alloc_fragment((64, 8), "float32")
        T.clear(acc)
        for k in T.Pipelined(16384 // depth, num_stages=stages):
            T.copy(A[0, k * depth], a_tile)
            T.copy(B[0, k * depth], b_tile)
            T.gemm(a_tile, b_tile, acc, transpose_B=True)
        T.copy(acc, Y)

    assert (result == 32 * 1024 + 15360 / 4).all()

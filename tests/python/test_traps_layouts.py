"""Who holds an element, and how many do, changes no result of a parallel loop or a reduction."""

import ctypes
import math

import pytest
import torch

import tilewright.language as T
from harness import HOMES, THREADS, TYPES, WARPS, assert_equal, ints, run, small, sweep, zeros

pytestmark = pytest.mark.usefixtures("target")

SHAPES = [(1, 1), (7, 1), (1, 130), (4, 10), (16, 7), (3, 64), (33, 33), (24, 40), (5, 257)]


@sweep(size=[16, 32, 48, 64], threads=WARPS, dtype=[torch.float16, torch.float32, torch.int8])
def test_an_accumulator_plus_its_own_transpose(size, threads, dtype):
    a, b = small(2, size, size, dtype=dtype)
    wide = torch.float32 if dtype.is_floating_point else torch.int32

    @run(a, b, torch.zeros(size, size), threads=threads)
    def result(A, B, Y):
        a_tile, b_tile = T.alloc_shared(A.shape, dtype), T.alloc_shared(B.shape, dtype)
        acc, total = T.alloc_fragment(A.shape, wide), T.alloc_fragment(A.shape, wide)
        T.copy(A, a_tile)
        T.copy(B, b_tile)
        T.gemm(a_tile, b_tile, acc, transpose_B=True, clear_accum=True)
        for i, j in T.Parallel(size, size):
            total[i, j] = acc[i, j] + 2 * acc[j, i]
        T.copy(total, Y)

    product = a.double() @ b.double().T
    assert_equal(result, product + 2 * product.T)


@sweep(size=[1, 7, 64, 130, 1000], threads=THREADS, dtype=TYPES, step=[1, 2, 3])
def test_a_loop_over_a_part_of_a_fragment_and_one_over_all(size, threads, dtype, step):
    x, first, count = small(size, dtype=dtype), size // 5, size // 4 + 1

    @run(x, torch.ones_like(x), threads=threads)
    def result(X, Y):
        tile = T.alloc_fragment(size, dtype)
        T.copy(X, tile)
        for i in T.Parallel(count):
            tile[first + i * step] += 10
        for i in T.Parallel(size):
            Y[i] += tile[i]

    expected = x + 1
    expected[first : first + count * step : step] += 10
    assert_equal(result, expected)


@sweep(shape=SHAPES, threads=THREADS, dim=[0, 1], dtype=[torch.int32, torch.float32, torch.int64])
def test_a_replicated_element_acts_once_and_its_copies_agree(shape, threads, dim, dtype):
    x, count = small(*shape, dtype=dtype), shape[1 - dim]
    start = torch.arange(2 * count).to(dtype).view(2, count)

    @run(x, counters := start.clone(), torch.zeros_like(x), threads=threads)
    def result(X, Counters, Y):
        tile, sums = T.alloc_fragment(shape, dtype), T.alloc_fragment(count, dtype)
        T.copy(X, tile)
        T.reduce_sum(tile, sums, dim=dim)
        for i in T.Parallel(count):
            Counters[0, i] += sums[i] + 1
            sums[i] = T.atomic_add(Counters[1, i], sums[i] + 1, return_prev=True)
        for i, j in T.Parallel(*shape):
            Y[i, j] = tile[i, j] + sums[i if dim else j]

    assert_equal(counters, start + x.sum(dim) + 1)
    assert_equal(result, x + start[1].unsqueeze(dim))


@sweep(shape=SHAPES, threads=THREADS, dtype=TYPES)
def test_a_fragment_is_read_and_stored_at_an_index_from_memory(shape, threads, dtype):
    x, (row, column) = small(*shape, dtype=dtype), (shape[0] // 2, shape[1] - 1)

    @run(x, ints(row, column), seen := torch.zeros(threads), torch.zeros(shape), threads=threads)
    def result(X, At, Seen, Y):
        tile, total = T.alloc_fragment(shape, dtype), T.alloc_var("float32")
        T.copy(X, tile)
        tile[At[0], At[1]] += 5
        for k in T.serial(shape[0]):
            total += tile[k, At[1]]
        Seen[T.get_thread_binding()] = total
        T.copy(tile, Y)

    x[row, column] += 5
    assert_equal(result, x)
    assert_equal(seen, x[:, column].double().sum().expand(threads))


@sweep(shape=SHAPES, threads=THREADS, home=HOMES, period=[2, 3, 4, 8], dtype=TYPES)
def test_a_pattern_in_a_column_restarts_on_every_row(shape, threads, home, period, dtype):
    table = torch.arange(period).to(dtype)

    @run(table, torch.zeros(2, *shape, dtype=dtype), threads=threads)
    def result(Table, Y):
        held = home(period, dtype)
        T.copy(Table, held)
        for i, j in T.Parallel(*shape):
            Y[0, i, j] = held[j % period]
        for i, j in T.Parallel(*shape):
            Y[1, i, j] = Table[(i + j // period) % period]

    i, j = torch.arange(shape[0])[:, None], torch.arange(shape[1])
    assert_equal(result, torch.stack([j.expand(shape), i + j // period]) % period)


@sweep(quick=3, cases=40, shape=SHAPES, threads=THREADS, dim=[0, 1], dtype=TYPES, home=HOMES)
def test_idle_lanes_hold_the_identity_and_the_old_result_counts_once(
    shape, threads, dim, dtype, home
):
    x, count = torch.randint(4, 100, shape).to(dtype), shape[1 - dim]

    @run(x, torch.zeros(4, count), threads=threads)
    def result(X, Y):
        tile, out = home(shape, dtype), home(count, dtype)
        total = home(count, "float32")
        T.copy(X, tile)
        T.reduce_min(tile, out, dim=dim)
        T.copy(out, Y[0, :])
        T.fill(total, 10)
        T.reduce_sum(tile, total, dim=dim, clear=False)
        T.copy(total, Y[1, :])
        for i, j in T.Parallel(*shape):
            tile[i, j] = -tile[i, j]
        T.reduce_max(tile, out, dim=dim)
        T.copy(out, Y[2, :])
        T.fill(out, 90)
        T.reduce_absmax(tile, out, dim=dim, clear=False)
        T.copy(out, Y[3, :])

    x = x.double()
    rows = x.amin(dim), 10 + x.sum(dim), -x.amin(dim), x.amax(dim).clamp(min=90)
    assert_equal(result, torch.stack(rows))


@sweep(size=[3, 33, 320, 1000], threads=THREADS, dtype=["int64", "uint64", "uint32", "int16"])
def test_a_reduction_keeps_every_bit_of_its_type(size, threads, dtype):
    bits = T.dtype(dtype).bits
    x = torch.randint(0, 2 ** (bits - 1) // size, (size,))

    @run(x, torch.zeros(3, dtype=torch.int64), threads=threads)
    def result(X, Y):
        tile, out = T.alloc_fragment(size, dtype), T.alloc_fragment(1, dtype)
        T.copy(X, tile)
        for row, kind in enumerate(["sum", "max", "min"]):
            T.reduce(tile, out, kind)
            T.copy(out, Y[row : row + 1])

    assert result.tolist() == [x.sum(), x.max(), x.min()]


@sweep(shape=[(1, 300), (2, 512), (96, 5), (4, 96)], threads=WARPS, dim=[0, 1], trips=[2, 5])
def test_reductions_back_to_back_in_a_loop(shape, threads, dim, trips):
    x, count = small(trips, *shape), shape[1 - dim]

    @run(x, torch.zeros(trips, count), threads=threads, blocks=2)
    def result(X, Y):
        tile = T.alloc_fragment(shape, "float32")
        total, peak = T.alloc_fragment(count, "float32"), T.alloc_fragment(count, "float32")
        for k in T.serial(trips):
            T.copy(X[k, :, :], tile)
            T.reduce_sum(tile, total, dim=dim)
            T.reduce_max(tile, peak, dim=dim)
            for i in T.Parallel(count):
                Y[k, i] = total[i] * 8 + peak[i]

    assert_equal(result, x.sum(dim + 1) * 8 + x.amax(dim + 1))


@sweep(threads=THREADS, home=HOMES, dim=[0, 1], width=[4, 33])
def test_a_reduction_of_a_slice_honours_its_offset_and_pitch(threads, home, dim, width):
    x, count = small(6, width + 5), 3 if dim else width

    @run(x, torch.zeros(count + 4), threads=threads)
    def result(X, Y):
        tile, out = home(X.shape, "float32"), home(Y.shape, "float32")
        T.copy(X, tile)
        T.fill(out, 7)
        T.reduce_sum(tile[2:5, 1 : 1 + width], out[2 : 2 + count], dim=dim)
        T.copy(out, Y)

    assert_equal(result, torch.nn.functional.pad(x[2:5, 1 : 1 + width].sum(dim), (2, 2), value=7))


@sweep(size=[3, 10, 70], threads=THREADS, dtype=TYPES[3:], kind=["max", "min", "absmax"])
def test_a_nan_in_any_place_is_ignored_or_propagated(size, threads, dtype, kind):
    """Row `i` has its NaN in column `i`. The last row has none, but its old result is one."""
    x = torch.randint(1, 50, (size + 1, size)).to(dtype).fill_diagonal_(math.nan)
    old = torch.full((size + 1,), 25.0).to(dtype)
    old[-1] = math.nan

    @run(x, old, torch.zeros(4, size + 1), threads=threads)
    def result(X, Old, Y):
        tile, out = T.alloc_fragment(X.shape, dtype), T.alloc_fragment(size + 1, dtype)
        T.copy(X, tile)
        for row in [0, 1, 2, 3]:
            T.copy(Old, out)
            T.reduce(tile, out, kind, clear=row % 2 == 0, nan_propagate=row >= 2)
            T.copy(out, Y[row, :])

    best, worst = (torch.amin, 99) if kind == "min" else (torch.amax, 0)
    both = torch.cat([x, old[:, None]], 1)
    inputs = x.nan_to_num(worst), both.nan_to_num(worst), x, both
    assert_equal(result, torch.stack([best(values, 1) for values in inputs]))


@sweep(grid=[(3, 13), (1, 1), (7, 2), (9, 17)], group=[1, 3, 4, 8, 100], workers=[1, 5, 100])
def test_a_persistent_loop_visits_each_tile_once_in_groups_of_any_size(grid, group, workers):
    @run(ints(*grid), zeros(grid[0] + 1, grid[1] + 1), threads=1, blocks=workers)
    def result(Grid, Y):
        for domain in [grid, (Grid[0], Grid[1])]:
            for row, column in T.Persistent(domain, workers, T.get_block_binding(), group):
                T.atomic_add(Y[row, column], 1)

    assert_equal(result, torch.nn.functional.pad(torch.full(grid, 2), (0, 1, 0, 1)))


@sweep(quick=1, threads=THREADS, size=[1, 4, 7])
def test_a_replicated_element_is_printed_once(capfd, threads, size):
    @run(torch.ones(size, 64).int(), threads=threads)
    def result(X):
        tile, sums = T.alloc_fragment(X.shape, "int32"), T.alloc_fragment(size, "int32")
        T.copy(X, tile)
        T.reduce_sum(tile, sums)
        for i in T.Parallel(size):
            T.print(sums[i], msg="total")

    result.cpu()
    ctypes.CDLL(None).fflush(None)
    assert capfd.readouterr().out.count("total") == size

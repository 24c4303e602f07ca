"""Large, misaligned, strided, ragged and empty tensors, by every path that a copy can take."""

import pytest
import torch

import tilewright
import tilewright.language as T
from harness import HOMES, THREADS, TYPES, assert_equal, ints, run, small, sweep

pytestmark = pytest.mark.usefixtures("target")

PATHS = ["elements", "fragment", "shared", "pipeline"]


@T.macro
def move(X, row, Y, to_row, width, path):
    """Copies 16 rows, in strips of 64 columns."""
    strips = T.ceildiv(width, 64)
    if path == "elements":
        for i, j in T.Parallel(16, strips * 64):
            Y[to_row + i, j] = X[row + i, j]
    else:
        tile = (T.alloc_fragment if path == "fragment" else T.alloc_shared)((16, 64), X.dtype)
        for k in T.Pipelined(strips, num_stages=2 * (path == "pipeline")):
            T.copy(X[row, k * 64], tile)
            T.copy(tile, Y[to_row, k * 64])


@sweep(path=PATHS, dynamic=[False, True], index=["int32", "int64", "uint16"], dtype=TYPES[::3])
def test_a_page_number_times_a_stride_passes_32_bits(path, dynamic, index, dtype):
    shape = T.dynamic("rows, width") if dynamic else (140_000, 32_768)

    @tilewright.jit
    def copy_page(Table: T.Tensor(shape, dtype), Pages: T.Tensor(2, index)):
        with T.Kernel(1):
            move(Table, Pages[0] * 16, Table, Pages[1] * 16, 128, path)

    table = torch.empty(140_000, 32_768, dtype=dtype)  # Only the pages touched take memory.
    table[70_000:70_016, :128], table[139_984:, :128] = (x := small(16, 128, dtype=dtype)), 9
    copy_page(table, ints(4375, 8749).to(T.dtype(index).as_torch()))
    assert_equal(table[139_984:, :128], x)


@sweep(
    quick=3,
    cases=40,
    path=PATHS,
    dtype=TYPES,
    width=[1, 24, 66, 100, 128],
    pitch=[128, 131, 144],
    start=[0, 0, 1, 3, 8],
    dynamic=[False, True],
)
def test_a_window_of_a_wider_tensor_is_copied_and_nothing_else(
    path, dtype, width, pitch, start, dynamic
):
    n, stride = T.dynamic("n, stride") if dynamic else (width, pitch)
    Window = T.StridedTensor((20, n), (stride, 1), dtype)

    @tilewright.jit
    def copy_window(X: Window, Y: Window):
        with T.Kernel(2) as block:
            move(X, block * 16, Y, block * 16, n, path)

    def window(flat):
        return flat.as_strided((20, width), (pitch, 1), start)

    x = small(24 * pitch, dtype=dtype)
    y, expected = torch.full_like(x, 9), torch.full_like(x, 9)
    copy_window(window(x), window(y))
    window(expected).copy_(window(x))
    assert_equal(y, expected)


@sweep(path=PATHS, dtype=TYPES, strides=[(1, 32), (0, 1), (1, 0), (0, 0), (160, 2)])
def test_static_strides_of_any_order(path, dtype, strides):
    @tilewright.jit
    def dense(X: T.StridedTensor((32, 80), strides, dtype)):
        Y = T.empty((32, 80), dtype)
        with T.Kernel(2) as block:
            move(X, block * 16, Y, block * 16, 80, path)
        return Y

    x = small(32 * 160, dtype=dtype).as_strided((32, 80), strides)
    assert_equal(dense(x), x)


@sweep(home=HOMES, dtype=TYPES, threads=THREADS, pitch=[20, 24, 40], first=[0, 3, 4], stages=[0, 3])
def test_a_copy_fills_some_columns_of_a_padded_tile(home, dtype, threads, pitch, first, stages):
    x = small(4, 6, 32, dtype=dtype)

    @run(x, torch.zeros(4, 6, pitch, dtype=dtype), threads=threads)
    def result(X, Y):
        tile = home((6, pitch), dtype)
        T.fill(tile, 9)
        for k in T.Pipelined(4, num_stages=stages):
            T.copy(X[k, :, 3:19], tile[:, first : first + 16])
            T.copy(tile, Y[k, :, :])

    padding = first, pitch - 16 - first
    assert_equal(result, torch.nn.functional.pad(x[..., 3:19], padding, value=9))


@sweep(size=[1, 3, 6, 12, 20], dtype=TYPES, stages=[2, 3, 4], threads=[32, 128])
def test_stages_of_a_few_bytes_stay_aligned(size, dtype, stages, threads):
    x, wide = small(5, size, dtype=dtype), small(5, 64, dtype=torch.float16)

    @run(x, wide, torch.zeros(5, 64), threads=threads)
    def result(X, Wide, Y):
        tiny, row = T.alloc_shared(size, dtype), T.alloc_shared(64, "float16")
        for k in T.Pipelined(5, num_stages=stages):
            T.copy(X[k, :], tiny)
            T.copy(Wide[k, :], row)
            for j in T.Parallel(64):
                Y[k, j] = T.float32(tiny[j % size]) + row[j]

    assert_equal(result, x[:, torch.arange(64) % size].float() + wide)


@sweep(path=PATHS, shape=[(0, 64), (16, 0), (0, 0)], dynamic=[False, True])
def test_an_empty_tensor_has_an_empty_copy_and_a_sum_of_zero(path, shape, dynamic):
    rows, columns = T.dynamic("rows, columns") if dynamic else shape

    @tilewright.jit
    def copy_and_sum(X: T.Tensor((rows, columns), "float16")):
        Y, Sums = T.empty((rows, columns), "float16"), T.empty(16, "float32")
        with T.Kernel(T.ceildiv(rows, 16)) as block:
            move(X, block * 16, Y, block * 16, columns, path)
        with T.Kernel(1):
            tile, sums = T.alloc_shared((16, 64), "float16"), T.alloc_fragment(16, "float32")
            T.copy(X[0, 0], tile)
            T.reduce_sum(tile, sums)
            T.copy(sums, Sums)
        return Y, Sums

    y, sums = copy_and_sum(torch.ones(shape).half())
    assert y.shape == shape and sums.tolist() == [0] * 16


@sweep(threads=[128, 256, 64], dtype=[torch.float16, torch.bfloat16], rows=[8, 4])
def test_a_masked_load_of_a_swizzled_tile_stays_inside_it(threads, dtype, rows):
    """The mask simplifies the swizzle, which then holds only where the mask does."""
    x = small(16, 64, dtype=dtype)

    @run(x, torch.zeros(16, 16), torch.zeros_like(x), threads=threads)
    def result(X, Square, Y):
        tile, acc = T.alloc_shared((16, 64), dtype), T.alloc_fragment((16, 16), "float32")
        T.copy(X, tile)
        for i, j in T.Parallel(16, 64):
            Y[i, j] = T.if_then_else(i < rows, tile[i, j], 0) + X[i, j]
        T.gemm(tile, tile, acc, transpose_B=True, clear_accum=True)
        T.copy(acc, Square)

    assert_equal(result, torch.cat([2 * x[:rows], x[rows:]]))

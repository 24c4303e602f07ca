"""Copies, parallel loops, reductions and atomics, at sizes that suit no thread count."""

import math

import pytest
import torch

import tilewright
import tilewright.language as T
from harness import HOMES, assert_equal, ints, run, small, zeros

pytestmark = pytest.mark.usefixtures("target")


@pytest.mark.parametrize("allocate", HOMES)
@pytest.mark.parametrize(
    ("shape", "threads"),
    [
        ((1, 1), 128),
        ((1, 130), 128),
        ((7, 200), 32),
        ((40, 192), 160),
        ((64, 64), 256),
        ((3, 5), 7),
    ],
)
def test_any_tile_on_any_thread_count(allocate, shape, threads):
    x = small(*shape, dtype=torch.float16)

    @run(x, torch.ones(shape), threads=threads)
    def result(X, Y):
        tile = allocate(shape, "float32")
        T.copy(X, tile)
        for i, j in T.Parallel(*shape):
            Y[i, j] += tile[i, j] + j % 3

    assert_equal(result, 1 + x + torch.arange(shape[1]) % 3)


@pytest.mark.parametrize("allocate", HOMES)
@pytest.mark.parametrize("corner", [(0, 0), (8, 24), (-3, -8), (5, 3)])
def test_bounds_are_checked_in_each_dimension(allocate, corner):
    x = torch.arange(1, 401).view(10, 40).half()
    row, column = corner

    @run(x, ints(*corner), torch.zeros(16, 32).half(), torch.zeros_like(x), threads=128)
    def written(X, Corner, Seen, Y):
        tile = allocate((16, 32), "float16")
        T.copy(X[Corner[0], Corner[1]], tile)
        T.copy(tile, Seen)
        T.copy(tile, Y[Corner[0], Corner[1]])
        T.atomic_add(Y[10, 0], 1)

    expected = torch.zeros_like(x)
    inside = slice(max(row, 0), row + 16), slice(max(column, 0), column + 32)
    expected[inside] = x[inside]
    assert_equal(written, expected)


def test_a_read_past_the_edge_gives_zero():
    x = small(5, 6) + 3

    @run(x, torch.ones(8, 8), threads=64)
    def result(X, Y):
        tile = T.alloc_shared((8, 8), "float32")
        T.copy(X[0, 0], tile)
        T.copy(tile, Y)

    assert_equal(result, torch.nn.functional.pad(x, (0, 2, 0, 3)))


def test_extents_of_one_are_dropped_and_points_align_at_the_last_dimension():
    x = small(2, 16, 3, 8)

    @run(x, torch.zeros(3, 16, 8), threads=64)
    def result(X, Y):
        tile = T.alloc_fragment((16, 8), "float32")
        T.copy(X[1, 0:16, 2, :], tile)
        T.copy(tile, Y[1, 0, 0])
        T.copy(X[0, 0, 0, 5], Y[2, 3, 4])

    expected = torch.zeros(3, 16, 8)
    expected[1], expected[2, 3, 4] = x[1, :, 2], x[0, 0, 0, 5]
    assert_equal(result, expected)


def test_the_end_of_a_slice_is_not_a_mask():
    @run(ints(3), zeros(2, 10), threads=32)
    def result(Count, Y):
        tile = T.alloc_fragment(8, "int32")
        T.fill(tile, 1)
        T.copy(tile, Y[0, 0 : Count[0]])
        T.copy(tile[0 : Count[0]], Y[1, 0 : Count[0]])

    assert result.sum(1).tolist() == [8, 3]


def test_a_copy_fills_part_of_a_wider_tile():
    x = small(8, 16, dtype=torch.float16)

    @run(x, torch.zeros(8, 20).half(), threads=64)
    def result(X, Y):
        tile = T.alloc_shared((8, 20), "float16")
        T.fill(tile, 9)
        T.copy(X, tile[:, :16])
        T.clear(tile[2, 1:3])
        T.copy(tile, Y)

    expected = torch.nn.functional.pad(x, (0, 4), value=9)
    expected[2, 1:3] = 0
    assert_equal(result, expected)


def test_each_thread_copies_all_of_a_local_array():
    x = small(32, 4)

    @run(x, torch.zeros(32), threads=32)
    def result(X, Y):
        t = T.get_thread_binding()
        mine, total = T.alloc_local(4, "float32"), T.alloc_local(1, "float32")
        T.copy(X[t, :], mine)
        T.reduce_sum(mine, total)
        Y[t] = total[0] + mine[t % 4]

    assert_equal(result, x.sum(1) + x[torch.arange(32), torch.arange(32) % 4])


@pytest.mark.parametrize("allocate", HOMES)
def test_views_alias_the_same_bits(allocate):
    x = torch.randn(6, 32)

    @run(x, zeros(12, 16), threads=64)
    def result(X, Y):
        tile = allocate((6, 32), "float32")
        flat = T.reshape(tile, (192,))
        T.copy(X, tile)
        for i in T.Parallel(192):
            flat[i] = -flat[i]
        T.copy(T.view(tile, (12, 16), "int32"), T.Tensor((12, 16), "int32", Y.data))

    assert_equal(result, (-x).view(torch.int32).view(12, 16))


@pytest.mark.parametrize("allocate", HOMES)
def test_a_tile_plus_its_own_transpose(allocate):
    x = small(32, 32)

    @run(x, torch.zeros(32, 32), threads=128)
    def result(X, Y):
        tile, flipped = allocate((32, 32), "float32"), allocate((32, 32), "float32")
        T.copy(X, tile)
        T.transpose(tile, flipped)
        for i, j in T.Parallel(32, 32):
            Y[i, j] = tile[i, j] + 2 * tile[j, i] + flipped[i, j]

    assert_equal(result, x + 3 * x.T)


def test_broadcasts_and_grouped_indices():
    x, rows, groups = small(12, 96), small(12), small(12, 3)

    @run(x, rows, groups, torch.zeros(12, 96), threads=128)
    def result(X, Rows, Groups, Y):
        tile, r, c, g = (T.alloc_fragment(s, "float32") for s in [(12, 96), 12, 96, (12, 3)])
        T.copy(X, tile)
        T.copy(Rows, r)
        T.copy(X[0, :], c)
        T.copy(Groups, g)
        for i, j in T.Parallel(12, 96):
            tile[i, j] = tile[i, j] * g[i, j // 32] + r[i] - c[j] + r[0]
        T.copy(tile, Y)

    assert_equal(result, x * groups.repeat_interleave(32, 1) + rows[:, None] - x[0] + rows[0])


def test_a_fragment_visited_in_part_and_by_data():
    order = torch.randperm(64).int()

    @run(order, zeros(64), threads=128)
    def result(Order, Y):
        tile = T.alloc_fragment(64, "int32")
        T.copy(Order, tile)
        for i in T.Parallel(8):
            tile[i + 2] += 100
        for i in T.Parallel(64):
            Y[i] = tile[Order[i]]

    changed = order.clone()
    changed[2:10] += 100
    assert_equal(result, changed[order])


def test_a_fragment_outside_a_parallel_loop_is_one_value():
    @run(torch.arange(40).int(), zeros(128), threads=128)
    def result(X, Y):
        tile, total = T.alloc_fragment(40, "int32"), T.alloc_fragment(1, "int32")
        T.copy(X, tile)
        T.clear(total)
        for k in T.serial(40):
            if tile[k] % 2:
                total[0] += tile[k]
        Y[T.get_thread_binding()] = total[0]

    assert result.tolist() == [400] * 128


def test_a_replicated_element_has_its_effect_once():
    @run(torch.ones(4, 64).int(), zeros(3, 4), threads=256)
    def result(X, Y):
        tile, sums = T.alloc_fragment((4, 64), "int32"), T.alloc_fragment(4, "int32")
        T.copy(X, tile)
        T.reduce_sum(tile, sums)
        for i in T.Parallel(4):
            Y[0, i] += sums[i]
            sums[i] = T.atomic_add(Y[1, i], sums[i], return_prev=True) + 1
        for i, j in T.Parallel(4, 64):
            T.atomic_add(Y[2, i], sums[i] * tile[i, j])

    assert result.tolist() == [[64] * 4] * 3


def test_nested_and_dynamic_parallel_loops():
    @run(ints(5), zeros(8, 6), threads=32)
    def result(Count, Y):
        for i in T.Parallel(Count[0]):
            for j in T.Parallel(6):
                for k in T.serial(j):
                    Y[i, j] += i + k

    i, j = torch.arange(8)[:, None], torch.arange(6)
    assert_equal(result, (i * j + j * (j - 1) // 2) * (i < 5))


REDUCTIONS = {
    "sum": lambda x, dim: x.sum(dim),
    "max": lambda x, dim: x.amax(dim),
    "min": lambda x, dim: x.amin(dim),
    "absmax": lambda x, dim: x.abs().amax(dim),
    "abssum": lambda x, dim: x.abs().sum(dim),
}


@pytest.mark.parametrize(
    ("shape", "dim", "threads"),
    [
        ((33,), 0, 32),
        ((3,), -1, 32),
        ((16, 7), 0, 160),
        ((16, 7), 1, 160),
        ((2, 1024), 1, 256),
        ((4, 6, 32), 1, 128),
    ],
)
def test_reductions(shape, dim, threads):
    x = torch.randint(-50, 50, shape).float()
    expected = torch.stack([f(x, dim) for f in REDUCTIONS.values()]).view(5, -1)

    @run(x, torch.zeros_like(expected), threads=threads)
    def result(X, Y):
        tile = T.alloc_fragment(shape, "float32")
        T.copy(X, tile)
        for row, kind in enumerate(REDUCTIONS):
            out = T.alloc_fragment(x.sum(dim).shape, "float32")
            getattr(T, f"reduce_{kind}")(tile, out, dim=dim)
            T.copy(T.reshape(out, Y.shape[1]), Y[row, :])

    assert_equal(result, expected)


@pytest.mark.parametrize("source", HOMES)
@pytest.mark.parametrize("destination", HOMES)
def test_a_reduction_takes_in_the_old_result_once(source, destination):
    x = small(3, 100)

    @run(x, torch.zeros(3, 1), threads=128)
    def result(X, Y):
        tile, out = source((3, 100), "float32"), destination((3, 1), "float32")
        T.copy(X, tile)
        T.fill(out, 10)
        for _ in range(2):
            T.reduce_sum(tile, out, dim=1, clear=False)
        T.copy(out, Y)

    assert_equal(result, 10 + 2 * x.sum(1, keepdim=True))


@pytest.mark.parametrize(
    ("kind", "values", "dtype", "expected"),
    [
        ("min", [4, 9, 6], torch.float32, 4),
        ("sum", [2**31] * 70, torch.int64, 70 * 2**31),
        ("max", [-100, -7, -128], torch.int8, -7),
        ("sum", [1] * 250, torch.bfloat16, 250),
        ("max", [1, math.nan, 2], torch.float16, 2),
    ],
)
def test_reductions_of_awkward_values(kind, values, dtype, expected):
    @run(torch.tensor(values, dtype=dtype), torch.zeros(1, dtype=dtype), threads=32)
    def result(X, Y):
        tile, out = T.alloc_fragment(len(values), dtype), T.alloc_fragment(1, dtype)
        T.copy(X, tile)
        T.reduce(tile, out, kind)
        T.copy(out, Y)

    assert result.item() == expected


def test_a_maximum_propagates_nan_on_request():
    @run(torch.tensor([1, math.nan, 2]), threads=32)
    def result(X):
        tile, out = T.alloc_fragment(3, "float32"), T.alloc_fragment(1, "float32")
        T.copy(X, tile)
        T.reduce_max(tile, out, nan_propagate=True)
        T.copy(out, X[0:1])

    assert result[0].isnan()


def test_an_atomic_counts_threads_or_iterations():
    @run(zeros(4), threads=96, blocks=3)
    def result(Y):
        T.atomic_add(Y[0], 1)
        for i in T.Parallel(10):
            T.atomic_add(Y[1], 1, memory_order="acq_rel")
            T.atomic_max(Y[2], i)
            T.atomic_min(Y[3], -i)

    assert result.tolist() == [288, 30, 9, -9]


def test_a_named_atomic_happens_once():
    @run(zeros(1), zeros(64), threads=64)
    def result(Next, Y):
        ticket = T.atomic_add(Next[0], 1, return_prev=True)
        Y[ticket] = ticket + 1

    assert result.tolist() == list(range(1, 65))


@pytest.mark.parametrize("allocate", HOMES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_a_tile_is_added_atomically_with_a_cast(allocate, dtype):
    x = small(16, 32)

    @run(x, torch.zeros(14, 40, dtype=dtype), threads=128, blocks=5)
    def result(X, Y):
        tile = allocate((16, 32), "float32")
        T.copy(X, tile)
        T.atomic_add(Y[0, 16], tile)

    assert_equal(result, torch.nn.functional.pad(5 * x[:14, :24], (16, 0)))


def test_consecutive_elements_are_added_atomically():
    x = small(64)

    @run(x, torch.zeros(64), threads=32, blocks=2)
    def result(X, Y):
        for i in T.Parallel(16):
            T.atomic_addx4(Y[4 * i], X[4 * i])
            T.atomic_addx2(Y[4 * i], X[4 * i])

    assert_equal(result, x * torch.tensor([4, 4, 2, 2]).repeat(16))


@pytest.mark.parametrize("workers", [4, 100])
def test_a_persistent_loop_visits_each_tile_once(workers):
    @run(zeros(3, 13), threads=32, blocks=workers)
    def result(Y):
        T.use_swizzle(8)
        for row, column in T.Persistent([3, 13], workers, T.get_block_binding()):
            T.atomic_add(Y[row, column], 1)

    assert (result == 32).all()


def test_im2col_gives_the_patch_matrix():
    image = small(2, 5, 6, 4)

    @run(image, torch.zeros(32, 48), threads=64)
    def result(Image, Patches):
        tile = T.alloc_shared((16, 16), "float32")
        for m, k in T.grid(2, 3):
            T.im2col(Image, tile, m, k, 3, 2, 1, 1)
            T.copy(tile, Patches[m * 16, k * 16])

    patches = torch.nn.functional.unfold(image.permute(0, 3, 1, 2), 3, padding=1, stride=2)
    expected = patches.view(2, 4, 9, 9).permute(0, 3, 2, 1).reshape(18, 36)
    assert_equal(result, torch.nn.functional.pad(expected, (0, 12, 0, 14)))


def test_layout_annotations_do_not_change_results():
    x = small(32, 64, dtype=torch.float16)

    @run(x, torch.zeros_like(x), threads=128)
    def result(X, Y):
        tile = T.alloc_shared((32, 64), "float16")
        flipped = T.Layout((32, 64), lambda i, j: [j, i])
        T.annotate_layout({tile: tilewright.layout.make_swizzled_layout(tile), Y: flipped})
        T.copy(X, tile, coalesced_width=4, disable_tma=True)
        T.copy(tile, Y)

    assert_equal(result, x)

"""`T.Fragment`: layouts that a program states, and can observe."""

import itertools

import pytest
import torch

import tilewright
import tilewright.language as T
from harness import assert_equal, fails, run, small, zeros

pytestmark = pytest.mark.usefixtures("target")

MAPS = {
    "rows": ((8, 12), 32, lambda i, j: i),
    "columns": ((5, 24), 32, lambda i, j: j),
    "flat runs": ((6, 40), 32, lambda i, j: (i * 40 + j) // 4 % 32),
    "tiles": ((16, 16), 64, lambda i, j: i % 8 * 4 + j // 2 % 4 + i // 8 * 32),
    "padded": ((2, 24), 64, lambda i, j: i * 32 + j),
    "odd": ((9, 10), 15, lambda i, j: j // 2 + i % 3 * 5),
}


@pytest.mark.parametrize("name", MAPS)
@pytest.mark.parametrize("on_fragment", [False, True], ids=["loop", "fragment"])
def test_each_iteration_runs_on_the_thread_that_is_named(name, on_fragment):
    shape, threads, thread_of = MAPS[name]
    layout = T.Fragment(shape, forward_thread_fn=thread_of)

    @run(zeros(*shape), threads=threads)
    def result(Y):
        tile = T.alloc_fragment(shape, "int32")
        if on_fragment:
            T.annotate_layout({tile: layout})
        for i, j in T.Parallel(*shape, loop_layout=None if on_fragment else layout):
            tile[i, j] = T.get_thread_binding()
        T.copy(tile, Y)

    expected = [thread_of(*at) for at in itertools.product(*map(range, shape))]
    assert result.flatten().tolist() == expected


@pytest.mark.parametrize("copies", [1, 2])
def test_iterations_of_one_thread_accumulate(copies):
    x = small(16, 64)

    @run(x, torch.zeros(2, 16), threads=32 * copies)
    def result(X, Y):
        tile, sums = T.alloc_fragment((16, 64), "float32"), T.alloc_fragment((2, 16), "float32")
        place = lambda i, j, copy=0: (copy * 32 + i * 16 + j, 0)  # noqa: E731
        T.annotate_layout({sums: T.Fragment((2, 16), forward_fn=place, replicate=copies)})
        T.copy(X, tile)
        T.clear(sums)
        for i, j in T.Parallel(16, 64):
            sums[i % 2, j // 4] += tile[i, j]
        T.copy(sums, Y)

    assert_equal(result, x.view(8, 2, 16, 4).sum((0, 3)))


def test_a_copy_follows_its_layout():
    x = small(4, 64)
    layout = T.Fragment((4, 64), forward_fn=lambda i, j: (j // 4 * 4 + i, j % 4))

    @run(x, torch.zeros(4, 64), threads=64, pass_configs={"tl.disable_thread_storage_sync": True})
    def result(X, Y):
        tile, t = T.alloc_shared((4, 64), "float32"), T.get_thread_binding()
        T.async_copy(X, tile, loop_layout=layout)
        T.ptx_wait_group(0)
        for e in T.vectorized(4):
            Y[t % 4, t // 4 * 4 + e] = tile[t % 4, t // 4 * 4 + e]

    assert_equal(result, x)


SCRAMBLED = T.Fragment((8, 8), forward_thread_fn=lambda i, j: i * 8 + (i ^ j))


def test_an_irregular_layout_is_ignored_where_nothing_can_tell():
    @T.prim_func
    def double(X: T.Tensor((8, 8)), Y: T.Tensor((8, 8))):
        with T.Kernel(1, threads=64):
            for i, j in T.Parallel(8, 8, loop_layout=SCRAMBLED):
                Y[i, j] = 2 * X[i, j]

    kernel, x = tilewright.compile(double, out_idx=1), small(8, 8)
    assert_equal(kernel(x), 2 * x)
    assert "is ignored" in kernel.remarks[0]


def test_an_irregular_layout_is_refused_where_results_could_depend_on_it():
    with fails("not a regular tiling"):

        @run(zeros(8, 8), threads=64)
        def _(Y):
            for i, j in T.Parallel(8, 8, loop_layout=SCRAMBLED):  # <-
                Y[i, j] = T.get_thread_binding()


def test_a_layout_must_have_the_size_of_its_loop():
    with fails("32 elements"):

        @run(zeros(8, 8), threads=64)
        def _(Y):
            layout = T.Fragment(32, forward_thread_fn=lambda i: i)
            for i, j in T.Parallel(8, 8, loop_layout=layout):  # <-
                Y[i, j] = 0


def test_a_sum_follows_the_layout_of_its_terms():
    x = small(16, 64)

    @run(x, torch.zeros(16, 8), threads=128)
    def result(X, Y):
        tile, sums = T.alloc_fragment((16, 64), "float32"), T.alloc_fragment((16, 8), "float32")
        T.annotate_layout({tile: T.Fragment((16, 64), lambda i, j: (i * 8 + j // 8, j % 8))})
        T.copy(X, tile)
        T.clear(sums)
        for i, j in T.Parallel(16, 64):
            sums[i, j // 8] += tile[i, j]
        T.copy(sums, Y)

    assert_equal(result, x.view(16, 8, 8).sum(2))

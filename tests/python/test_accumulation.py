"""Reducers, scans, and reductions over a thread index."""

import functools

import pytest
import torch

import tilewright.language as T
from harness import HOMES, THREADS, TYPES, assert_equal, fails, run, small, sweep

pytestmark = pytest.mark.usefixtures("target")

COMBINE = {"sum": lambda a, b: a + b, "max": T.max, "min": T.min}
REFERENCE = {"sum": torch.sum, "max": torch.amax, "min": torch.amin}


@sweep(op=list(COMBINE), threads=THREADS, shape=[(1, 1), (3, 50), (4, 256), (17, 9)], dtype=TYPES)
def test_a_reducer_counts_each_update_once(op, threads, shape, dtype):
    x = small(2, *shape, dtype=dtype)

    @run(x, torch.zeros(shape[0], dtype=dtype), threads=threads)
    def result(X, Y):
        tile, total = T.alloc_fragment(shape, dtype), T.alloc_reducer(shape[0], dtype, op, "all")
        T.fill(total, 1)
        for step in T.serial(2):
            T.copy(X[step, :, :], tile)
            for i, j in T.Parallel(*shape):
                total[i] = COMBINE[op](total[i], tile[i, j])
        T.finalize_reducer(total)
        T.copy(total, Y)

    terms = torch.cat([x[0], x[1], torch.ones_like(x[0, :, :1])], 1)
    assert_equal(result, REFERENCE[op](terms, 1))


def test_a_reducer_starts_again_when_it_is_filled():
    x = small(3, 100)

    @run(x, torch.zeros(1), threads=64)
    def result(X, Y):
        total, kept = T.alloc_reducer(1, "float32"), T.alloc_fragment(1, "float32")
        for row in T.serial(3):
            T.reducer_init(total)
            for j in T.Parallel(100):
                if X[row, j] > 0:
                    T.reducer_update(total[0], X[row, j])
            T.finalize_reducer(total, kept)
            T.atomic_add(Y, kept)

    assert_equal(result, x.relu().sum()[None])


def test_a_reducer_in_a_role_involves_only_its_threads():
    x = small(300)

    @run(x, torch.zeros(1), threads=256)
    def result(X, Y):
        with T.ws(1):
            total = T.alloc_reducer(1, "float32")
            T.clear(total)
            for j in T.Parallel(300):
                total[0] += X[j]
            T.finalize_reducer(total)
            T.copy(total, Y)

    assert_equal(result, x.sum()[None])


def test_one_warp_reads_a_reducer_that_all_have_updated():
    x = small(200)

    @run(x, torch.zeros(1), threads=128)
    def result(X, Y):
        total = T.alloc_reducer(1, "float32")
        T.clear(total)
        for j in T.Parallel(200):
            total[0] += X[j]
        T.finalize_reducer(total)
        if T.get_thread_binding() < 32:
            T.copy(total, Y)

    assert_equal(result, x.sum()[None])


def test_a_reducer_is_not_read_before_it_is_finalised():
    with fails("`total` is not finalised yet"):

        @run(torch.zeros(4))
        def _(Y):
            total = T.alloc_reducer(4, "float32")
            T.clear(total)
            T.copy(total, Y)  # <-


def test_a_reducer_takes_only_its_own_operation():
    with fails("not an update by the operation of the reducer `total`"):

        @run(torch.zeros(4))
        def _(Y):
            total = T.alloc_reducer(4, "float32", "max")
            T.clear(total)
            for i in T.Parallel(4):
                total[i] += 1  # <-


def test_a_reducer_is_finalised_where_it_was_filled():
    with fails("`total` is filled outside this loop"):

        @run(torch.zeros(4))
        def _(Y):
            total = T.alloc_reducer(4, "float32")
            T.clear(total)
            for _step in T.serial(2):
                T.finalize_reducer(total)  # <-

    with fails("`total` is filled outside this role"):

        @run(torch.zeros(4), threads=256)
        def _(Y):
            total = T.alloc_reducer(4, "float32")
            T.clear(total)
            with T.ws(1):
                T.finalize_reducer(total)  # <-


def test_a_reducer_must_be_filled_first():
    with fails("`total` has not been filled"):

        @run(torch.zeros(1))
        def _(Y):
            total = T.alloc_reducer(1, "float32")
            T.finalize_reducer(total)  # <-


@sweep(
    quick=3,
    threads=THREADS,
    home=HOMES,
    shape=[(1, 1), (1, 256), (7, 33), (64, 4), (3, 1000)],
    dim=[0, 1, -1],
    reverse=[False, True],
    dtype=[torch.int32, torch.float32, torch.int64],
    maximum=[False, True],
)
def test_scan(threads, home, shape, dim, reverse, dtype, maximum):
    x = small(*shape, dtype=dtype)

    @run(x, torch.zeros_like(x), threads=threads)
    def result(X, Y):
        tile = home(shape, dtype)
        T.copy(X, tile)
        (T.cummax if maximum else T.cumsum)(tile, dim=dim, reverse=reverse)
        T.copy(tile, Y)

    flip = (lambda t: t.flip(dim)) if reverse else (lambda t: t)
    assert_equal(result, flip(flip(x).cummax(dim)[0] if maximum else flip(x).cumsum(dim)))


def test_a_scan_of_a_region_keeps_its_barriers_when_the_implicit_ones_are_off():
    x = small(2, 96)

    @run(x, torch.zeros(96), threads=96, pass_configs={"tl.disable_thread_storage_sync": True})
    def result(X, Y):
        tile, sums = T.alloc_shared((2, 96), "float32"), T.alloc_shared(96, "float32")
        T.copy(X, tile)
        T.sync_threads()
        T.cumsum(tile[1, :], sums, dim=1)
        T.sync_threads()
        Y[T.get_thread_binding()] = sums[95 - T.get_thread_binding()]

    assert_equal(result, x[1].cumsum(0).flip(0))


@pytest.mark.parametrize(
    ("threads", "dim"), [((32, 4), 0), ((4, 32), 1), ((3, 5), 1), ((96, 1), 0)]
)
def test_a_reduction_over_one_thread_index(threads, dim):
    x = small(*threads)

    @run(x, torch.zeros_like(x), threads=threads)
    def result(X, Y):
        tx, ty, _ = T.get_thread_bindings()
        out = T.alloc_local(1, "float32")
        with T.attr(T.comm_reducer(lambda a, b: a + b, [0.0]), "reduce_scope", 0):
            T.evaluate(T.tvm_thread_allreduce(1, X[tx, ty], True, out[0], (tx, ty)[dim]))
        Y[tx, ty] = out[0]

    assert_equal(result, x.sum(dim, keepdim=True).expand_as(x))


@pytest.mark.parametrize("op", ["and", "or", "xor"])
def test_bitwise_reductions(op):
    x = torch.randint(0, 1 << 20, (5, 70), dtype=torch.int32) | 0x81

    @run(x, torch.zeros(5, dtype=torch.int32), threads=96)
    def result(X, Y):
        tile, bits = T.alloc_fragment((5, 70), "int32"), T.alloc_fragment(5, "int32")
        T.copy(X, tile)
        getattr(T, f"reduce_bit{op}")(tile, bits)
        T.copy(bits, Y)

    assert_equal(result, functools.reduce(getattr(torch, f"bitwise_{op}"), x.T))


def test_any_and_all_of_a_row():
    x = torch.tensor([[0, 0, 0], [0, 2, 0], [1, 1, 3]])

    @run(x, torch.zeros(3, 2), threads=3)
    def result(X, Y):
        t = T.get_thread_binding()
        Y[t, 0], Y[t, 1] = T.any_of(X[t, :]), T.all_of(X[t, :])

    assert result.tolist() == [[0, 0], [1, 0], [1, 1]]

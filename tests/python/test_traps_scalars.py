"""The order of loads and stores, integer division, loop steps and guarded loads."""

import itertools

import pytest
import torch

import tilewright.language as T
from harness import THREADS, TYPES, assert_equal, ints, run, small, sweep, zeros

pytestmark = pytest.mark.usefixtures("target")


@sweep(scope=["local", "shared", "local.fragment"], size=[1, 8, 130], threads=THREADS, dtype=TYPES)
def test_a_name_keeps_its_value_and_a_condition_is_read_again(scope, size, threads, dtype):
    x = small(size, dtype=dtype)
    loop = T.serial if scope == "local" else T.Parallel

    @run(x, torch.zeros(2, size, dtype=dtype), threads=threads)
    def result(X, Y):
        held = T.alloc_buffer(size, dtype, scope)
        T.copy(X, held)
        for i in loop(size):
            old = held[i]
            if held[i] > 0:
                held[i] = 0
            if held[i] > 0:
                held[i] = 9
            Y[0, i], Y[1, i] = old, held[i]

    assert_equal(result, torch.stack([x, x.clamp(max=0)]))


@sweep(loop=[T.serial, T.unroll], step=[-4, -3, -1, 1, 2, 5], dynamic=[False, True])
def test_a_loop_with_a_step_and_a_branch_that_does_not_depend_on_it(loop, step, dynamic):
    ends = list(itertools.product([-7, 0, 10], repeat=2))

    @run(ints(*sum(ends, ())).view(-1, 2), ints(1), zeros(len(ends), 20) + 99)
    def result(Ends, Wanted, Y):
        for row, (start, stop) in enumerate(ends):
            count = T.alloc_var("int32")
            bounds = (Ends[row, 0], Ends[row, 1]) if dynamic else (start, stop)
            for i in loop(*bounds, step):
                if Wanted[0] > 0:
                    Y[row, count] = i
                    count += 1

    assert result.tolist() == [[*range(*pair, step), *[99] * 20][:20] for pair in ends]


def truncated(a, b):
    return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


@sweep(quick=3, dtype=["int8", "int16", "int32", "int64"], divisor=[1, 3, 4, 64, 127, -4, -7])
def test_division_near_the_ends_of_the_type(dtype, divisor):
    top = 2 ** (T.dtype(dtype).bits - 1)
    values = [-top, -top + 1, -top + 5, -9, -1, 0, 1, 9, top - 6, top - 2, top - 1]
    x = torch.tensor([*values, divisor], dtype=T.dtype(dtype).as_torch())

    @run(x, torch.zeros(3, len(values), 4, dtype=torch.int64))
    def result(X, Y):
        def divide(a, b):
            return a // b, a % b, T.truncdiv(a, b), T.truncmod(a, b)

        known = T.cast(divisor, dtype)
        for i in T.serial(len(values)):
            for row, b in enumerate([X[len(values)], known]):
                for column, value in enumerate(divide(X[i], b)):
                    Y[row, i, column] = value
        for i, a in enumerate(values):
            for column, value in enumerate(divide(T.cast(a, dtype), known)):
                Y[2, i, column] = value

    quotients = [(a, truncated(a, divisor)) for a in values]
    expected = [[a // divisor, a % divisor, q, a - q * divisor] for a, q in quotients]
    assert result.tolist() == [expected] * 3


@sweep(offset=[-9, -64, 2**31 - 71, -(2**31)], divisor=[3, 4, 32, -4], threads=THREADS[:7])
def test_division_of_a_loops_index_that_may_be_negative(offset, divisor, threads):
    @run(zeros(4, 70), threads=threads)
    def result(Y):
        for i in T.Parallel(70):
            a = i + offset
            Y[0, i], Y[1, i] = a // divisor, a % divisor
            Y[2, i], Y[3, i] = T.truncdiv(a, divisor), a // 2 // divisor

    a = torch.arange(70) + offset
    rows = a // divisor, a % divisor, a.div(divisor, rounding_mode="trunc"), a // 2 // divisor
    assert_equal(result, torch.stack(rows))


@sweep(size=[1, 13, 64, 130], threads=THREADS, dtype=TYPES, dynamic=[False, True])
def test_a_guarded_load_is_not_made_in_any_lane_of_a_vector(size, threads, dtype, dynamic):
    """The tile is exactly as long as the guard allows, so the simulator sees one lane too many."""
    x = small(size, dtype=dtype)

    @run(x, ints(size), torch.zeros(2, 256, dtype=dtype), threads=threads)
    def result(X, Size, Y):
        tile, n = T.alloc_shared(size, dtype), Size[0] if dynamic else size
        T.copy(X, tile)
        for i in T.Parallel(256):
            Y[0, i] = tile[i] if i < n else 7
        for group in T.Parallel(32):
            for lane in T.vectorized(8):
                at = group * 8 + lane
                Y[1, at] = T.if_then_else(at >= 3 and at - 3 < n, tile[at - 3], 7)

    padded = [torch.nn.functional.pad(x, (k, 256 - size - k), value=7) for k in (0, 3)]
    assert_equal(result, torch.stack(padded))

"""Python inside a kernel: names, branches, loops and macros."""

import pytest
import torch

import tilewright
import tilewright.language as T
from harness import assert_equal, fails, ints, run, zeros

pytestmark = pytest.mark.usefixtures("target")


def test_a_name_keeps_the_value_that_it_was_given():
    @run(ints(7, 0))
    def result(A):
        x = A[0]
        A[0] = 5
        A[1] = x

    assert result.tolist() == [5, 7]


def test_rebinding_a_name_in_a_loop_is_not_carried():
    @run(ints(10, 0, 0, 0))
    def result(A):
        x = A[0]
        for i in range(1, 4):
            x += i
            A[i] = x

    assert result.tolist() == [10, 11, 12, 13]


def test_a_variable_is_stored_to_with_a_cast():
    @run(torch.tensor([2.75, 0, 0, 0]))
    def result(A):
        total = T.alloc_var("int32")
        A[1] = total
        total = A[0]
        before = total
        for _ in range(3):
            total += 2
        A[2], A[3] = before, total

    assert result.tolist() == [2.75, 0, 2, 8]


def test_a_variable_is_initialised_each_time_its_statement_runs():
    @run(zeros(3))
    def result(A):
        for i in range(3):
            x, y = T.alloc_var(T.int32, 5), T.alloc_var(T.int32, init=i)
            x += y
            A[i] = x

    assert result.tolist() == [5, 6, 7]


def test_an_annotation_does_not_cast():
    @run(torch.tensor([2.5]))
    def result(A):
        x: T.int32 = A[0]
        A[0] = x * 2

    assert result.tolist() == [5]


def test_assignment_reads_every_value_before_it_stores_any():
    @run(ints(1, 2, 3, 4, 0, 0))
    def result(A):
        A[0], A[1] = A[1], A[0]
        x, y = T.alloc_var("int32", A[2]), T.alloc_var("int32", A[3])
        x, (y, A[2]) = y, (x, 9)
        A[4] = A[5] = A[4] + x * 10 + y

    assert result.tolist() == [2, 1, 9, 4, 43, 43]


def test_python_collections_stay_python():
    @run(zeros(3))
    def result(A):
        table = {"a": 1}
        table["a"] += 2
        sizes = [n * n for n in range(1, 4) if n != 2]
        sizes[0] = table["a"]
        for i, size in enumerate([*sizes, 7, 8]):
            if size == 8:
                break
            A[i] = size

    assert result.tolist() == [3, 9, 7]


def test_a_static_branch_traces_one_side_and_opens_no_scope():
    absent = None

    @run(ints(4))
    def result(A):
        if absent is not None:
            x = absent[0]
        elif A.shape[0] == 1:
            x = A[0] + 1
        A[0] = x if absent is None else absent[0]

    assert result.tolist() == [5]


def test_a_dynamic_branch_records_every_side():
    @run(ints(-3, 0, 2, 9))
    def result(A):
        for i in range(4):
            if A[i] < 0:
                A[i] = 10
            elif not A[i]:
                A[i] = 20
            elif 1 <= A[i] < 5:
                A[i] = 30
            else:
                A[i] = 40 if A[i] == 9 or A[i] == 8 else 50

    assert result.tolist() == [10, 20, 30, 40]


def test_each_condition_is_read_afresh():
    @run(ints(1, 0))
    def result(A):
        if A[0] > 0:
            A[0] = 0
        if A[0] > 0:
            A[1] = 1

    assert result.tolist() == [0, 0]


def test_a_static_operand_can_decide_a_dynamic_condition():
    absent = None

    @run(ints(1))
    def result(A):
        if A[0] > 0 and absent is not None:
            absent[0] = 1
        if A[0] < 0 or absent is None:
            A[0] = 2
        else:
            absent[0] = 1

    assert result.tolist() == [2]


def test_a_skipped_operand_loads_nothing():
    @run(zeros(8))
    def result(A):
        tile = T.alloc_shared(4, "int32")
        T.fill(tile, 3)
        for i in range(8):
            A[i] = (tile[i] if i < 4 else -1) + (i < 4 and tile[i] > 0)

    assert result.tolist() == [4] * 4 + [-1] * 4


@pytest.mark.parametrize("loop", [range, T.serial, T.unroll])
@pytest.mark.parametrize("bounds", [(4,), (2, 9), (1, 10, 4), (10, 0, -3), (5, 5), (7, 2)])
def test_a_loop_visits_what_range_would(loop, bounds):
    @run(zeros(8))
    def result(A):
        count = T.alloc_var("int32")
        for i in loop(*bounds):
            A[count] = i + 1
            count += 1

    assert [i - 1 for i in result.tolist() if i] == list(range(*bounds))


def test_range_takes_dynamic_bounds_and_reads_them_once():
    @run(ints(1, 8, 3, 0))
    def result(A):
        for i in range(A[0], A[1], A[2]):
            A[1] = 100
            A[3] += i

    assert result[3] == 1 + 4 + 7


def test_break_and_continue_act_on_the_innermost_loop():
    @run(zeros(3))
    def result(A):
        for i, _ in T.grid(3, 1):
            for j in range(10):
                if j == 1:
                    continue
                if j > i + 1:
                    break
                A[i] += 1 << j

    assert result.tolist() == [0b1, 0b101, 0b1101]


def test_while_tests_its_condition_before_every_trip():
    @T.macro
    def halved(x: T.Ref):
        x //= 2
        return x

    @run(ints(27, 0, 100, 0))
    def result(A):
        while A[0] != 1:
            A[0] = A[0] // 2 if A[0] % 2 == 0 else 3 * A[0] + 1
            A[1] += 1
        while halved(A[2]) > 0:
            A[3] += 1
        while False:
            A[3] = 0

    assert result.tolist() == [1, 111, 0, 6]


def test_folded_constants_are_python_ints():
    @run(zeros(1))
    def result(A):
        n = T.ceildiv(65, 16)
        m = T.int32(3) + 1
        tile = T.alloc_local((n, m), "int32")
        assert isinstance(n, int) and isinstance(m, int) and tile.shape == (5, 4)
        A[0] = len([0] * n) + T.max(n, 9)

    assert result.tolist() == [14]


def test_a_provably_negative_index_counts_from_the_end():
    @run(ints(-1, 5, 6, 7))
    def result(A):
        A[1] = A[-1]
        A[2] = A[A[0]]

    assert result.tolist() == [-1, 7, 0, 7]


def test_a_region_can_be_named_and_have_a_dynamic_start():
    @run(torch.arange(32).int(), zeros(4, 8), threads=32)
    def result(A, B):
        for k in range(4):
            part = A[k * 8 : (k + 1) * 8]
            assert part.shape == (8,)
            T.copy(part, B[3 - k, :])

    assert_equal(result, torch.arange(32).view(4, 8).flip(0))


def test_a_macro_takes_scalars_by_value_and_references_by_name():
    @T.macro
    def exchange(copy, reference: T.Ref, tile: T.SharedBuffer((4,), "int32")):
        reference = 0
        tile[3] = copy

    @run(ints(1, 2, 0, 0))
    def result(A):
        x = T.alloc_var("int32", 9)
        exchange(x, x, A)
        A[2] = A[3] + x
        exchange(A[1], reference=A[1], tile=A)

    assert result.tolist() == [1, 0, 9, 2]


def test_what_a_macro_returns_outlives_it():
    @T.macro
    def sum_and_count(A, *, stop=3):
        total = T.alloc_var("int32")
        for i in range(stop):
            total += A[i]
        return total, stop

    @run(ints(1, 2, 3, 0))
    def result(A):
        @T.macro
        def twice():
            return sum_and_count(A)[0] * 2

        total, count = sum_and_count(A, stop=2)
        A[3] = twice() * 100 + total * 10 + count

    assert result[3] == 1232


def test_a_macro_may_hold_a_launch_and_launches_run_in_order():
    @T.macro
    def double(A):
        with T.Kernel(4, threads=32) as (block,):
            for i in T.Parallel(8):
                A[block * 8 + i] *= 2

    @tilewright.jit
    def quadruple(A: T.Tensor(32, "int32")):
        double(A)
        double(A)

    a = torch.arange(32).int()
    quadruple(a)
    assert_equal(a, torch.arange(32) * 4)


def test_globals_are_read_when_a_function_is_traced(monkeypatch):
    @T.macro
    def store_late(A):
        A[0] = LATE  # noqa: F821

    monkeypatch.setitem(globals(), "LATE", 6)

    @run(zeros(1))
    def result(A):
        store_late(A)

    assert result.tolist() == [6]


def test_a_dynamic_assertion_stops_the_kernel(target):
    def check(value):
        @run(ints(value))
        def result(A):
            assert A[0] > 0, "it must be positive"  # <-
            A[0] += 1

        return result

    assert check(1).tolist() == [2]
    if target.startswith("sim"):  # On a GPU a failed assertion ends the process's context.
        with fails("it must be positive", tilewright.Error):
            check(0)

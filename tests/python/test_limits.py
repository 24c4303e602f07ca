"""A program at a limit compiles and runs, on any thread. Past it, the refusal names the line."""

import functools
import itertools
import runpy
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import tilewright.language as T
from harness import fails, ints, run, zeros

pytestmark = pytest.mark.usefixtures("sim")


def endless_stores(A):
    for k in itertools.count():
        A[0] = k  # <-


def endless_tiles(A):
    for _ in itertools.count():
        T.alloc_shared(1, "int32")  # <-


@T.macro
def doubling(A, levels):
    if levels == 0:
        A[0] += 1  # <-
    else:
        doubling(A, levels - 1)
        doubling(A, levels - 1)


@T.macro
def bottomless(A):
    bottomless(A)  # <-


def open_scopes(count):
    """With no recursion, which Python might stop first."""
    for _ in range(count):
        T.ws(0).__enter__()  # <-


def chain(x, length):
    return functools.reduce(lambda value, _: T.max(value, x) + 1, range(length), x)  # <-


def nested_loads(A):
    functools.reduce(lambda index, _: A[index], range(10**6), 0)  # <-


def wide_loop(A):
    for i, j in T.Parallel(2**16, 2**15):  # <-
        A[i] = j


def wide_nest(A):
    for i in T.Parallel(2**16):  # <-
        for j in T.Parallel(2**16):
            A[i] = j


def wide_fill(A):
    T.clear(A[0 : 2**31 - 1])  # <-


def large_tile(A):
    T.alloc_shared((2**31 - 1,) * 3, "int8")  # <-


def large_local(A):
    T.alloc_local(2**17 + 1, "float32")  # <-


def large_fragment(A):
    T.alloc_fragment((2048, 2048), "float64")  # <-


def doubling_macros(A):
    doubling(A, 60)


def endless_recursion(A):
    bottomless(A)


def deep_branches(A):
    open_scopes(201)


def long_chain(A):
    chain(A[0], 10**6)


EXCESSES = {
    endless_stores: "more than 20000 statements",
    endless_tiles: "more than 20000 statements",
    doubling_macros: "more than 20000 statements",
    endless_recursion: "calls nest deeper",
    deep_branches: "scopes nest more than 200 deep",
    long_chain: "nests more than 512 deep",
    nested_loads: "nests more than 512 deep",
    wide_loop: "more than 1073741824 iterations",
    wide_nest: "more than 1073741824 iterations",
    wide_fill: "more than 1073741824 iterations",
    large_tile: "1 to 4194304 elements",
    large_local: "524292 bytes in each thread",
    large_fragment: "1048576 bytes in each thread",
}


@pytest.mark.parametrize("body", EXCESSES, ids=lambda body: body.__name__)
def test_a_program_past_a_limit_is_refused_at_its_line(body):
    with fails(EXCESSES[body]):
        run(zeros(4), threads=32)(body)


def test_source_that_nests_too_deep_for_python(tmp_path):
    header = "import tilewright.language as T\n@T.prim_func  # <-\ndef f(A: T.Tensor(1)):\n"
    (file := tmp_path / "long.py").write_text(f"{header}    A[0] = {'A[0] + ' * 900}1\n")
    with fails("nests deeper than Python allows"):
        runpy.run_path(str(file))


@pytest.fixture
def on_small_stack():
    """Runs a function on a thread with a quarter of the usual 8 MiB of stack."""
    usual = threading.stack_size(2 << 20)
    with ThreadPoolExecutor(1) as pool:
        yield lambda function: pool.submit(function).result()
    threading.stack_size(usual)


@T.macro
def nested_exchanges(A, cells, levels):
    t = T.get_thread_binding()
    cells[t] = A[t] + 1
    A[t] = cells[63 - t]
    if levels > 0:
        for _ in T.serial(A[64]):
            nested_exchanges(A, cells, levels - 1)


def test_loops_that_nest_deep_and_each_need_barriers(on_small_stack):
    @on_small_stack
    def result():
        @run(torch.ones(65).int(), threads=64)
        def counts(A):
            nested_exchanges(A, T.alloc_shared(64, "int32"), 100)

        return counts

    assert result[:64].tolist() == [102] * 64


@pytest.mark.parametrize("dtype", [torch.int32, torch.float16], ids=str)
def test_the_deepest_expression_in_the_deepest_scope(on_small_stack, build_cubins, dtype):
    @T.macro
    def innermost(A, Flags, levels):
        if levels == 0:
            A[1] = chain(A[0], 254)
        elif Flags[0] > levels:
            innermost(A, Flags, levels - 1)

    @on_small_stack
    def result():
        @run(ints(1000), torch.zeros(2, dtype=dtype))
        def values(Flags, A):
            innermost(A, Flags, 200)

        build_cubins("sm_80")
        return values

    assert result.tolist() == [0, 254]


def test_the_largest_tiles():
    @run(zeros(2), threads=128)
    def result(A):
        mine = T.alloc_local(2**16, "int32")
        for k in T.unroll(2**16):
            mine[k] = k
        for i, j in T.Parallel(2**10, 2**10):
            if i == 1023 and j == 1023:
                A[1] = mine[A[0] + 60000]

    assert result.tolist() == [0, 60000]


@pytest.mark.full
def test_as_many_statements_as_are_allowed():
    @run(zeros(1))
    def result(A):
        for _ in [0] * 19_999:
            A[0] += 1

    assert result.item() == 19_999

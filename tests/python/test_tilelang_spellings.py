"""Small parts of TileLang and TVM that published kernels lean on."""

import pytest
import torch

import tilewright
import tilewright.language as T
from harness import assert_equal, elementwise, fails, run, small, zeros
from tilewright import prelude, targets
from tilewright.compat import tir


def philox(seed, sequence, position):
    mask, block = 2**32 - 1, position // 4
    a, b, c, d = block & mask, block >> 32, sequence & mask, sequence >> 32
    for round in range(10):
        key = seed + round * 0x9E3779B9, (seed >> 32) + round * 0xBB67AE85
        low, high = a * 0xD2511F53, c * 0xCD9E8D57
        a, b, c, d = (
            x & mask for x in (high >> 32 ^ b ^ key[0], high, low >> 32 ^ d ^ key[1], low)
        )
    return (a, b, c, d)[position % 4]


def test_each_thread_draws_its_own_sequence(target):
    assert [philox(0, 0, i) for i in range(4)] == [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]
    seed, start = 0x1234_5678_9ABC_DEF0, 2**34 - 3
    uniform = torch.zeros(2, 40)

    @run(uniform, torch.zeros(2, 40, 9, dtype=torch.int64), threads=40, blocks=2)
    def drawn(Uniform, Drawn):
        T.rng_init(seed, off=start)
        for i in T.serial(9):
            Drawn[T.get_block_binding(), T.get_thread_binding(), i] = T.rng_rand()
        Uniform[T.get_block_binding(), T.get_thread_binding()] = T.rng_rand_float()

    expected = torch.tensor([[philox(seed, t, start + i) for i in range(10)] for t in range(80)])
    assert_equal(drawn.view(80, 9), expected[:, :9])
    torch.testing.assert_close(uniform.flatten(), expected[:, 9] / 2**32)


def test_a_draw_needs_a_generator(sim):
    with fails("first call `T.rng_init"):

        @run(zeros(1))
        def unseeded(A):
            A[0] = T.rng_rand()  # <-


def test_a_ramp_reads_and_writes_a_packed_value(target):
    x = small(3, 8, dtype=torch.bfloat16)

    @run(x.clone(), threads=3)
    def swapped(X):
        row = T.get_thread_binding()
        for i in T.serial(4):
            X[row, T.Ramp(2 * i, 1, 2)] = T.abs2(X[row, T.Ramp(2 * i + 1, -1, 2)])

    assert_equal(swapped, x.view(3, 4, 2).flip(2).abs().view(3, 8))


def test_a_plain_function_records_loops_by_with(sim):
    def triangle(A):
        with T.serial(4) as i, T.serial(i + 1) as j:
            A[i] += j

    @run(zeros(4))
    def sums(A):
        triangle(A)

    assert sums.tolist() == [0, 1, 3, 6]


def test_tvms_let_and_its_maximum_that_keeps_nan(sim):
    Var, Let, call_intrin = (tir.MEMBERS[name] for name in ("Var", "Let", "call_intrin"))

    def larger_square(a, b):
        bound = Var("bound", a.dtype)
        assert isinstance(bound, Var) and not isinstance(a * a, Var)
        return Let(bound, a * a, call_intrin(a.dtype, "tl.max_nan", bound, b))

    a, b = torch.tensor([[2, 3, torch.nan, 1], [5, 5, 5, torch.nan]])
    assert_equal(elementwise(larger_square, a, b), torch.maximum(a * a, b))


def test_compile_flags_bring_headers_and_macros(target, tmp_path):
    (tmp_path / "more").mkdir()
    (tmp_path / "more/twice.h").write_text(
        "#pragma once\n__device__ int twice(int x) { return 2 * x; }"
    )
    (tmp_path / "main.h").write_text(
        '#include <cstdint>\n#include "more/twice.h"\n#include <twice.h>\n'
        "__device__ int32_t scaled(int32_t x) { return twice(x) * FACTOR + ON; }"
    )

    @T.prim_func
    def scale(A: T.Tensor(4, "int32")):
        with T.Kernel(1, threads=4):
            A[T.get_thread_binding()] = T.call_extern("int32", "scaled", T.get_thread_binding())

    flags = ["-O3", "-include", tmp_path / "main.h", f"-I{tmp_path}/more", "-DFACTOR=5", "-D", "ON"]
    if targets.is_on_host(target):
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("TILEWRIGHT_TARGET", "cuda:sm_80" if "sm_80" in target else "cuda")
            kernel = tilewright.JITKernel(scale, 0, compile_flags=flags)
        assert kernel.get_kernel_source().count("int twice(") == 1 and kernel.report.binary
    else:
        assert tilewright.compile(scale, 0, compile_flags=flags)().tolist() == [1, 11, 21, 31]


def test_bad_compile_flags():
    with fails("includes absent.h, which does not exist"):
        prelude.from_flags("-include absent.h")  # <-
    with fails("has -D without a value"):
        prelude.from_flags(["-D"])  # <-

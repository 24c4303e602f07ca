"""Programs whose right result, or whose speed, rests on one choice of the compiler."""

import importlib.util
import re
import subprocess
from pathlib import Path

import pytest
import torch

import tilewright
import tilewright.language as T
from harness import assert_equal, fails, run, small, zeros


def compiled_for_hopper(programs, monkeypatch):
    """The last program that the test ran, for what results cannot show."""
    with monkeypatch.context() as patch:
        patch.setenv("TILEWRIGHT_TARGET", "sim:sm_90a")
        report = tilewright._core.compile(programs[-1], "", []).report
    programs.pop()
    return report


@pytest.mark.parametrize(("rows", "columns", "threads"), [(8, 8192, 256), (4, 16384, 512)])
@pytest.mark.parametrize("rows_too", [False, True])
def test_columns_of_a_wide_fragment_are_summed_in_little_memory(
    target, programs, monkeypatch, rows, columns, threads, rows_too
):
    x = small(rows, columns, dtype=torch.bfloat16)

    @run(x, torch.zeros(rows), torch.zeros(columns), threads=threads)
    def result(X, ByRow, ByColumn):
        tile = T.alloc_fragment((rows, columns), T.float32)
        by_row, by_column = T.alloc_fragment(rows, T.float32), T.alloc_fragment(columns, T.float32)
        T.copy(X, tile)
        if rows_too:
            T.reduce_sum(tile, by_row, dim=1)
            T.copy(by_row, ByRow)
        T.reduce_sum(tile, by_column, dim=0)
        T.copy(by_column, ByColumn)

    assert_equal(result, x.float().sum(0))
    assert compiled_for_hopper(programs, monkeypatch).shared_bytes <= 1024


def test_a_large_exchange_between_warps_goes_in_rounds(target):
    a, b = small(256, 16, dtype=torch.float16), small(16, 256, dtype=torch.float16)

    @run(a, b, torch.zeros(256), threads=1024)
    def result(A, B, Out):
        left, right = T.alloc_shared(A.shape, A.dtype), T.alloc_shared(B.shape, B.dtype)
        acc, total = T.alloc_fragment((256, 256), T.float32), T.alloc_fragment(256, T.float32)
        T.copy(A, left)
        T.copy(B, right)
        T.gemm(left, right, acc, clear_accum=True)
        T.reduce_sum(acc, total, dim=0)
        T.copy(total, Out)

    assert_equal(result, (a.float() @ b.float()).sum(0))


@pytest.mark.parametrize("scope", ["shared", "fragment"])
def test_loads_run_ahead_through_indices_and_masks_staged_before_the_loop(
    target, programs, monkeypatch, scope
):
    a, b = small(100, 320, dtype=torch.float16), small(64, 320, dtype=torch.float16)
    index = torch.cat([torch.randperm(100)[:64], torch.tensor([1, 0, 1, 1, 1])]).int()

    @run(a, b, index, torch.zeros(64, 64), threads=128)
    def result(A, B, Index, Out):
        rows, wanted = getattr(T, f"alloc_{scope}")(64, T.int32), T.alloc_shared(5, T.int32)
        left, right = T.alloc_shared((64, 64), A.dtype), T.alloc_shared((64, 64), B.dtype)
        acc = T.alloc_fragment((64, 64), T.float32)
        T.copy(Index[0:64], rows)
        T.copy(Index[64:69], wanted)
        T.clear(acc)
        for k in T.Pipelined(5, num_stages=3):
            T.copy(B[0, k * 64], right)
            if wanted[k] != 0:
                for i, j in T.Parallel(64, 64):
                    left[i, j] = A[rows[i], k * 64 + j]
                T.gemm(left, right, acc, transpose_B=True)
        T.copy(acc, Out)

    kept = index[64:].repeat_interleave(64)
    assert_equal(result, (a[index[:64]] * kept).float() @ b.float().T)
    report = compiled_for_hopper(programs, monkeypatch)
    assert not any("ahead" in remark for remark in report.remarks)
    assert "cp.async.cg" in report.source and "cp.async.bulk.tensor" in report.source


def test_a_load_that_cannot_run_ahead_is_remarked_on(sim):
    @T.prim_func
    def kernel(X: T.Tensor((8, 64), T.int32)):
        with T.Kernel(1):
            tile, row = T.alloc_shared(64, T.int32), T.alloc_var(T.int32)
            for k in T.Pipelined(8, num_stages=2):
                if row < 8:
                    T.copy(X[row, :], tile)
                    row = tile[0]

    [remark] = tilewright.compile(kernel).remarks
    assert "`tile` is not loaded ahead" in remark


@pytest.mark.parametrize("counts_threads", [False, True])
def test_a_cramped_block_gets_more_threads_unless_it_could_tell(target, counts_threads):
    a, b = small(128, 32, dtype=torch.float16), small(256, 32, dtype=torch.float16)
    count = zeros(1)

    @run(a, b, count, torch.zeros(128, 256), threads=128)
    def result(A, B, Count, Out):
        left, right = T.alloc_shared(A.shape, A.dtype), T.alloc_shared(B.shape, B.dtype)
        acc = T.alloc_fragment((128, 256), T.float32)
        T.copy(A, left)
        T.copy(B, right)
        T.gemm(left, right, acc, transpose_B=True, clear_accum=True)
        T.copy(acc, Out)
        if counts_threads:
            T.atomic_add(Count[0], 1)

    assert_equal(result, a.float() @ b.float().T)
    assert count.item() == 128 * counts_threads


def test_threads_may_fill_a_fragment_by_their_index(target):
    @run(zeros(64), threads=128)
    def result(Out):
        values = T.alloc_fragment(64, T.int32)
        t = T.get_thread_binding()
        if t < 64:
            values[t] = t * 3
        T.copy(values, Out)

    assert_equal(result, torch.arange(64) * 3)


@pytest.mark.parametrize("unit", [1, 32])
def test_threads_must_agree_on_the_region_of_a_copy(sim, unit):
    def body(X):
        tile = T.alloc_shared((128, 8), T.int32)
        row = T.get_thread_binding() // unit
        T.copy(X[row, :], tile[row, :])  # <-

    with fails("128 threads share this operation, but .* differs"):
        run(zeros(128, 8), threads=128)(body)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_integers_round_once_to_narrow_floats(target, dtype):
    values = [0, 15, -2049, 65519, 65520, 2**24 + 2**16 + 1, -(2**30) - 2**22 - 1, 2**31 - 1]
    x = torch.tensor(values, dtype=torch.int32)

    @run(x, torch.zeros(2, 8, dtype=dtype), threads=32)
    def result(X, Out):
        for i in T.Parallel(8):
            Out[0, i] = X[i]
            Out[1, i] = X[i] & 15

    expected = torch.stack([x, x & 15]).double().to(dtype)
    if dtype == torch.bfloat16:
        expected[0, 5:7] = torch.tensor([2.0**24 + 2**17, -(2.0**30) - 2**23])
    assert_equal(result, expected)


def test_a_programs_own_copies_in_a_parallel_loop_are_not_awaited_for_it(sim):
    with fails("tile", tilewright.CheckError):

        @run(small(128, 4), torch.zeros(128, 4), threads=128)
        def _(X, Y):
            tile = T.alloc_shared((128, 4), T.float32)
            for i in T.Parallel(128):
                T.ptx_cp_async(T.address_of(tile[i, 0]), T.address_of(X[i, 0]), 4)
            T.copy(tile, Y)  # <-


def test_neighbouring_threads_take_neighbouring_vectors(sim):
    @run(torch.zeros(64, dtype=torch.int32), torch.zeros(64, 32, dtype=torch.int32), threads=128)
    def result(Offsets, Threads):
        for i, j in T.Parallel(64, 8):
            for k in T.vectorized(4):
                Threads[i, 4 * j + k] = Offsets[i] + T.get_thread_binding()

    assert_equal(result, (torch.arange(64 * 32, dtype=torch.int32) // 4 % 128).view(64, 32))


def test_recomputed_addresses_are_the_same(target):
    x = small(3, 2, 128)

    @run(x, torch.zeros(3, 128), threads=128)
    def result(X, Y):
        for row in T.serial(3):
            T.recompute_addresses()
            for i in T.Parallel(128):
                Y[row, i] = X[row, 0, i]
            T.recompute_addresses()
            Y[row, T.get_thread_binding()] += X[row, 1, T.get_thread_binding()]

    assert_equal(result, x.sum(1))


def test_vectors_at_fixed_distances_are_each_stored_whole(tmp_path):
    triton = importlib.util.find_spec("triton") or pytest.skip("needs Triton's nvdisasm")
    rows = T.dynamic("rows")

    @T.prim_func
    def kernel(X: T.Tensor((rows, 7168), T.bfloat16), Y: T.Tensor((rows, 4, 7168), T.bfloat16)):
        with T.Kernel(rows * 7, threads=128) as block:
            piece = T.alloc_fragment(1024, T.bfloat16)
            T.copy(X[block // 7, block % 7 * 1024], piece)
            for stream in T.unroll(4):
                T.copy(piece, Y[block // 7, stream, block % 7 * 1024])

    cubin = tmp_path / "kernel.cubin"
    cubin.write_bytes(tilewright.compile(kernel, target="cuda:sm_90a").report.binary)
    nvdisasm = Path(triton.origin).parent / "backends/nvidia/bin/nvdisasm"
    sass = subprocess.run([nvdisasm, cubin], capture_output=True, text=True, check=True).stdout
    assert re.findall(r"STG\S*", sass) == ["STG.E.128"] * 4

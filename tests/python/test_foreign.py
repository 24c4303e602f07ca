"""Calls of CUDA functions. Without a GPU they are only compiled."""

import pytest
import torch

import tilewright
import tilewright.language as T
from conftest import HAS_GPU
from harness import assert_equal, fails, run, small

SOURCE = """
#include <cstdint>
template <class T> __device__ void reverse8(T* to, const T* from) {
  for (int32_t i = 0; i < 8; ++i) to[i] = from[7 - i];
}
namespace mine { __device__ half_t twice(half_t x) { return __hadd(x, x); } }
__device__ void add_one(float* registers, int count) {
  for (int i = 0; i < count; ++i) registers[i] += 1;
}
"""


@T.prim_func
def reverse_rows(X: T.Tensor((60, 8), "float16"), Y: T.Tensor((64, 64), "float32")):
    with T.Kernel(1, threads=128, prelude=SOURCE):
        tile, row = T.alloc_shared((64, 8), "float16"), T.alloc_local(8, "float16")
        square, acc = T.alloc_shared((64, 16), "float16"), T.alloc_fragment((64, 64), "float32")
        t = T.get_thread_binding()
        T.clear(row)
        T.call_extern("handle", "reverse8", row.data, T.access_ptr(X[t, 0], "r"))
        if t < 64:
            T.call_extern("handle", "reverse8<half_t>", T.address_of(tile[t, 0]), row)
        for i, j in T.Parallel(64, 16):
            square[i, j] = T.call_extern("float16", "mine::twice", tile[i, j % 8])
        T.gemm(square, square, acc, transpose_B=True, clear_accum=True)
        T.call_extern("add_one", acc.data, 32, dtype="handle")
        T.copy(acc, Y)


@pytest.mark.parametrize("architecture", ["sm_90a", "sm_80"])
def test_foreign_code_compiles(architecture):
    kernel = tilewright.compile(reverse_rows, target=f"cuda:{architecture}")
    assert kernel.report.binary.startswith(b"\x7fELF")
    assert "mine::twice" in kernel.get_kernel_source()


@pytest.mark.gpu
@pytest.mark.skipif(not HAS_GPU, reason="only a GPU runs foreign code")
def test_foreign_code_runs():
    x = small(60, 8, dtype=torch.float16).cuda()
    square = 2 * torch.cat([x, x.new_zeros(4, 8)]).double().repeat(1, 2)
    assert_equal(tilewright.compile(reverse_rows, out_idx=1)(x), square @ square.T + 1)


def test_explain_gets_as_far_as_the_first_call():
    kernel = tilewright.compile(reverse_rows, target="cuda:sm_90a")
    assert "only a GPU runs" in str(kernel.explain())


def test_the_simulator_names_the_call_that_it_cannot_run(sim):
    with fails("`mine` is CUDA code"):

        @run(torch.zeros(1))
        def _(Y):
            T.import_source("__device__ float mine() { return 1; }")
            Y[0] = T.call_extern("float32", "mine")  # <-


def test_a_mistake_in_the_source_shows_nvrtcs_words(monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_TARGET", "cuda:sm_90a")
    with pytest.raises(tilewright.CompileError, match="missing"):

        @run(torch.zeros(1))
        def _(Y):
            Y[0] = T.call_extern("float32", "missing")


def test_a_layout_that_foreign_code_would_not_find_is_refused(monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_TARGET", "cuda:sm_90a")
    with fails("foreign code sees the bytes of `tile`"):

        @run(torch.zeros(1))
        def _(Y):
            tile = T.alloc_shared((8, 8), "float32")  # <-
            T.annotate_layout({tile: T.Layout((8, 8), lambda i, j: (j, i))})
            T.call_extern("handle", "touch", T.address_of(tile))

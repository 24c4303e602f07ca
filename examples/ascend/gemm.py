"""C = A @ B: in developer mode, with buffers placed by hand, and with sizes given at run time."""

import tilelang
import tilelang.language as T
import torch

from checking import compare, normal, run


@tilelang.jit(target="npuir", out_idx=-1)
def gemm(M, N, K, block_m=128, block_n=256, block_k=128, dtype="float16"):
    """The compiler places the buffers. int8 operands give an int32 result."""
    sum_dtype, out_dtype = ("int32", "int32") if dtype == "int8" else ("float32", dtype)
    across = T.ceildiv(N, block_n)

    @T.prim_func
    def gemm(
        A: T.Tensor((M, K), dtype), B: T.Tensor((K, N), dtype), C: T.Tensor((M, N), out_dtype)
    ):
        with T.Kernel(T.ceildiv(M, block_m) * across, is_npu=True) as (cid, _):
            a = T.alloc_shared((block_m, block_k), dtype)
            b = T.alloc_shared((block_k, block_n), dtype)
            c = T.alloc_fragment((block_m, block_n), sum_dtype)
            top, left = cid // across * block_m, cid % across * block_n
            for step in T.Pipelined(T.ceildiv(K, block_k), num_stages=2):
                T.copy(A[top, step * block_k], a)
                T.copy(B[step * block_k, left], b)
                T.gemm(a, b, c, initC=step == 0)
            T.copy(c, C[top, left])

    return gemm


@tilelang.jit(target="npuir", out_idx=-1)
def expert_gemm(M, N, K, block_m=128, block_n=256, block_k=128, dtype="float16"):
    """The operands pass through L1 to L0A and L0B, and the sum leaves L0C by the fixpipe."""
    across = T.ceildiv(N, block_n)

    @T.prim_func
    def expert_gemm(
        A: T.Tensor((M, K), dtype), B: T.Tensor((K, N), dtype), C: T.Tensor((M, N), dtype)
    ):
        with T.Kernel(T.ceildiv(M, block_m) * across, is_npu=True) as (cid, _):
            top, left = cid // across * block_m, cid % across * block_n
            with T.Scope("Cube"):
                a_staged = T.alloc_L1((block_m, block_k), dtype)
                b_staged = T.alloc_L1((block_k, block_n), dtype)
                a = T.alloc_L0A((block_m, block_k), dtype)
                b = T.alloc_L0B((block_k, block_n), dtype)
                c = T.alloc_L0C((block_m, block_n), "float32")
                for step in T.serial(T.ceildiv(K, block_k)):
                    T.load_nd2nz(A[top, step * block_k], a_staged)
                    T.load_nd2nz(B[step * block_k, left], b_staged)
                    T.copy(a_staged, a)
                    T.copy(b_staged, b)
                    T.gemm(a, b, c, initC=step == 0)
                T.store_fixpipe(c, C[top, left], enable_nz2nd=True)

    return expert_gemm


@tilelang.jit(target="npuir", out_idx=-1)
def dynamic_gemm(block_m=128, block_n=256, block_k=128, dtype="float16"):
    """One build serves all sizes. Each operation is limited to the live part of its tiles."""
    M, N, K = T.dynamic("M"), T.dynamic("N"), T.dynamic("K")

    @T.prim_func
    def dynamic_gemm(
        A: T.Tensor((M, K), dtype), B: T.Tensor((K, N), dtype), C: T.Tensor((M, N), dtype)
    ):
        with T.Kernel(T.ceildiv(M, block_m) * T.ceildiv(N, block_n), is_npu=True) as (cid, _):
            a = T.alloc_L1((block_m, block_k), dtype)
            b = T.alloc_L1((block_k, block_n), dtype)
            c = T.alloc_L0C((block_m, block_n), "float32")
            across = T.ceildiv(N, block_n)
            top, left = cid // across * block_m, cid % across * block_n
            m, n = T.min(block_m, M - top), T.min(block_n, N - left)
            T.clear(c)
            for step in T.serial(T.ceildiv(K, block_k)):
                k = T.min(block_k, K - step * block_k)
                T.load_nd2nz(A[top, step * block_k], a, size=[m, k])
                T.load_nd2nz(B[step * block_k, left], b, size=[k, n])
                T.gemm(a, b, c, size=[m, k, n])
            T.store_fixpipe(c, C[top, left], size=[m, n], enable_nz2nd=True)

    return dynamic_gemm


def compare_product(name, kernel, M, N, K):
    a, b = normal(M, K, dtype=torch.float16), normal(K, N, dtype=torch.float16)
    compare(f"{name} at {M} x {N} x {K}", kernel(a, b), a.double() @ b.double(), 5e-4)


def check(factory, M, N, K, *tile):
    compare_product(factory.__name__, factory(M, N, K, *tile), M, N, K)


def check_dynamic(sizes, *tile):
    kernel = dynamic_gemm(*tile)
    for size in sizes:
        compare_product("dynamic_gemm", kernel, *size)


def check_int8(M, N, K, *tile):
    a = torch.randint(-128, 128, (M, K), dtype=torch.int8, device="npu")
    b = torch.randint(-128, 128, (K, N), dtype=torch.int8, device="npu")
    c = gemm(M, N, K, *tile, dtype="int8")(a, b)
    compare(f"int8 gemm at {M} x {N} x {K}", c, a.double() @ b.double(), 0)


SMALL = [
    (check, gemm, 70, 40, 72, 64, 32, 32),
    (check, expert_gemm, 70, 40, 72, 64, 32, 32),
    (check_dynamic, [(35, 41, 45), (1, 7, 32), (3, 5, 0)], 32, 32, 32),
    (check_int8, 35, 40, 80, 32, 32, 32),
]
FULL = [
    (check, gemm, 1024, 1024, 1024),
    (check, expert_gemm, 1024, 512, 2048),
    (check_dynamic, [(1024, 512, 2048), (512, 1024, 512), (512, 512, 1264)]),
    (check_int8, 1024, 1024, 1024),
]

if __name__ == "__main__":
    run(SMALL, FULL)

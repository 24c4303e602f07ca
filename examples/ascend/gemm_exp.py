"""C = A @ B and D = exp(C) in one kernel, which needs both the cube unit and the vector units."""

import tilelang
import tilelang.language as T
import torch

from checking import compare, normal, run


@tilelang.jit(target="npuir", out_idx=[2, 3])
def gemm_exp(M, N, K, block_m=128, block_n=256, block_k=128):
    """In developer mode, with float32 results."""
    across = T.ceildiv(N, block_n)

    @T.prim_func
    def gemm_exp(
        A: T.Tensor((M, K), "float16"),
        B: T.Tensor((K, N), "float16"),
        C: T.Tensor((M, N), "float32"),
        D: T.Tensor((M, N), "float32"),
    ):
        with T.Kernel(T.ceildiv(M, block_m) * across, is_npu=True) as (cid, _):
            a = T.alloc_shared((block_m, block_k), "float16")
            b = T.alloc_shared((block_k, block_n), "float16")
            c = T.alloc_fragment((block_m, block_n), "float32")
            top, left = cid // across * block_m, cid % across * block_n
            for step in T.Pipelined(T.ceildiv(K, block_k), num_stages=2):
                T.copy(A[top, step * block_k], a)
                T.copy(B[step * block_k, left], b)
                T.gemm(a, b, c, initC=step == 0)
            T.copy(c, C[top, left])
            T.vexp(c, c)
            T.copy(c, D[top, left])

    return gemm_exp


@tilelang.jit(target="npuir", out_idx=[2, 3])
def expert_gemm_exp(M, N, K, block_m=128, block_n=256, block_k=128):
    """A block works along a row of tiles. The vector units follow the cube unit, reading `C`."""
    across, half = T.ceildiv(N, block_n), block_m // 2
    assert across <= 15, "a flag counts no higher"

    @T.prim_func
    def expert_gemm_exp(
        A: T.Tensor((M, K), "float16"),
        B: T.Tensor((K, N), "float16"),
        C: T.Tensor((M, N), "float16"),
        D: T.Tensor((M, N), "float16"),
    ):
        with T.Kernel(T.ceildiv(M, block_m), is_npu=True) as (cid, vid):
            top = cid * block_m
            with T.Scope("Cube"):
                a = T.alloc_L1((block_m, block_k), "float16")
                b = T.alloc_L1((block_k, block_n), "float16")
                c = T.alloc_L0C((block_m, block_n), "float32")
                for tile in T.serial(across):
                    for step in T.serial(T.ceildiv(K, block_k)):
                        T.load_nd2nz(A[top, step * block_k], a)
                        T.load_nd2nz(B[step * block_k, tile * block_n], b)
                        T.gemm(a, b, c, initC=step == 0)
                    with T.rs("PIPE_FIX"):
                        T.store_fixpipe(c, C[top, tile * block_n], enable_nz2nd=True)
                        T.sync_block_set(0)
            with T.Scope("Vector"):
                d = T.alloc_ub((half, block_n), "float16")
                for tile in T.serial(across):
                    with T.rs("PIPE_MTE2"):
                        T.sync_block_wait(0)
                        T.copy(C[top + vid * half, tile * block_n], d)
                    T.vexp(d, d)
                    T.copy(d, D[top + vid * half, tile * block_n])

    return expert_gemm_exp


def check(factory, M, N, K, *tile):
    kernel, what = factory(M, N, K, *tile), f"{factory.__name__} at {M} x {N} x {K}"
    for scale in (K**-0.25, 1):  # The second makes many results overflow.
        a, b = (scale * normal(M, K)).half(), (scale * normal(K, N)).half()
        c, d = kernel(a, b)
        tolerance = 5e-4 if c.dtype == torch.float16 else 5e-6
        compare(f"C of {what}", c, a.double() @ b.double(), tolerance)
        expected = c.double().exp()
        expected[expected.to(d.dtype).isinf()] = torch.inf
        compare(f"D of {what}", d, expected, tolerance)


SMALL = [
    (check, gemm_exp, 37, 40, 45, 32, 32, 32),
    (check, expert_gemm_exp, 51, 40, 45, 32, 32, 32),
]
FULL = [(check, gemm_exp, 1024, 1024, 512), (check, expert_gemm_exp, 1024, 1024, 512)]

if __name__ == "__main__":
    run(SMALL, FULL)

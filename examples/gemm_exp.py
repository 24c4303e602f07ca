"""A GEMM with two results: C = A @ B, and the exponential of C as it was rounded."""

import tilelang
import tilelang.language as T
import torch


@tilelang.jit(out_idx=[2, 3])
def matmul_exp(M, N, K, out_dtype=T.float32, block_m=128, block_n=128, block_k=64, stages=3):
    @T.prim_func
    def matmul_exp(
        A: T.Tensor((M, K), T.float16),
        B: T.Tensor((K, N), T.float16),
        C: T.Tensor((M, N), out_dtype),
        D: T.Tensor((M, N), out_dtype),
    ):
        with T.Kernel(T.ceildiv(N, block_n), T.ceildiv(M, block_m), threads=256) as (bx, by):
            top, left = by * block_m, bx * block_n
            a = T.alloc_shared((block_m, block_k), T.float16)
            b = T.alloc_shared((block_k, block_n), T.float16)
            acc = T.alloc_fragment((block_m, block_n), T.float32)
            rounded = T.alloc_fragment((block_m, block_n), out_dtype)

            T.clear(acc)
            for k in T.Pipelined(T.ceildiv(K, block_k), num_stages=stages):
                T.copy(A[top, k * block_k], a)
                T.copy(B[k * block_k, left], b)
                T.gemm(a, b, acc)
            T.copy(acc, rounded)
            T.copy(rounded, C[top, left])
            for i, j in T.Parallel(block_m, block_n):
                D[top + i, left + j] = T.exp(T.float32(rounded[i, j]))

    return matmul_exp


def main(M=200, N=136, K=256):
    a, b = (torch.randn(shape, device="cuda").mul(K**-0.25).half() for shape in [(M, K), (K, N)])
    reference = a.double() @ b.double()
    c, d = matmul_exp(M, N, K)(a, b)
    torch.testing.assert_close(c.double(), reference, rtol=1e-4, atol=1e-4)
    torch.testing.assert_close(d.double(), reference.exp(), rtol=1e-4, atol=0)
    print(f"A @ B and its exponential at {M} x {N} x {K} match the reference")


if __name__ == "__main__":
    main()

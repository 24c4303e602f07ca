"""One GEMM kernel for every size. Ragged edges need no code: loads past an edge give zero."""

import tilelang
import tilelang.language as T
import torch


@tilelang.jit(out_idx=-1)
def matmul(
    sizes=None, block_m=128, block_n=256, block_k=64, threads=256, stages=4, dtype=T.bfloat16
):
    """A @ B.T. M, N and K are read from the arguments of each call, unless `sizes` fixes them."""
    M, N, K = sizes or T.dynamic("m, n, k")

    @T.prim_func
    def matmul(
        A: T.Tensor((M, K), dtype),
        B: T.Tensor((N, K), dtype),
        C: T.Tensor((M, N), dtype),
    ):
        with T.Kernel(T.ceildiv(N, block_n), T.ceildiv(M, block_m), threads=threads) as (bx, by):
            a = T.alloc_shared((block_m, block_k), dtype)
            b = T.alloc_shared((block_n, block_k), dtype)
            acc = T.alloc_fragment((block_m, block_n), T.float32)

            T.clear(acc)
            for k in T.Pipelined(T.ceildiv(K, block_k), num_stages=stages):
                T.copy(A[by * block_m, k * block_k], a)
                T.copy(B[bx * block_n, k * block_k], b)
                T.gemm(a, b, acc, transpose_B=True)
            T.copy(acc, C[by * block_m, bx * block_n])

    return matmul


def reference(a, b):
    return (a.float() @ b.float().T).bfloat16()


def main(shapes=((256, 256, 128), (200, 328, 136), (65, 9, 17))):
    kernel = matmul()
    for M, N, K in shapes:
        a = torch.randn(M, K, dtype=torch.bfloat16, device="cuda")
        b = torch.randn(N, K, dtype=torch.bfloat16, device="cuda")
        torch.testing.assert_close(kernel(a, b), reference(a, b), rtol=1e-2, atol=1e-2)
        print(f"A @ B.T at {M} x {N} x {K} matches the reference")


if __name__ == "__main__":
    main()

"""A GEMM for a small output and a long K: one launch sums slices of K, a second adds them up.

The partial sums go through a workspace instead of atomics, so every run gives the same bits.
"""

import tilelang
import tilelang.language as T
import torch


@tilelang.jit(out_idx=-1)
def split_k_matmul(M, N, K, splits=4, block_m=64, block_n=128, block_k=64, stages=3):
    steps = tilelang.cdiv(K, splits * block_k)
    tiles_m, tiles_n = tilelang.cdiv(M, block_m), tilelang.cdiv(N, block_n)

    @T.prim_func
    def split_k_matmul(
        A: T.Tensor((M, K), T.float16),
        B: T.Tensor((K, N), T.float16),
        C: T.Tensor((M, N), T.float16),
    ):
        Partial = T.alloc_global((splits, M, N), T.float32)

        with T.Kernel(tiles_n, tiles_m, splits, threads=128) as (bx, by, split):
            a = T.alloc_shared((block_m, block_k), T.float16)
            b = T.alloc_shared((block_k, block_n), T.float16)
            acc = T.alloc_fragment((block_m, block_n), T.float32)

            T.clear(acc)
            for k in T.Pipelined(steps, num_stages=stages):
                T.copy(A[by * block_m, (split * steps + k) * block_k], a)
                T.copy(B[(split * steps + k) * block_k, bx * block_n], b)
                T.gemm(a, b, acc)
            T.copy(acc, Partial[split, by * block_m, bx * block_n])

        with T.Kernel(tiles_n, T.ceildiv(M, 8), threads=128) as (bx, by):
            total = T.alloc_fragment((8, block_n), T.float32)

            T.clear(total)
            for s in T.serial(splits):
                for i, j in T.Parallel(8, block_n):
                    total[i, j] += Partial[s, by * 8 + i, bx * block_n + j]
            T.copy(total, C[by * 8, bx * block_n])

    return split_k_matmul


def reference(a, b):
    return (a.float() @ b.float()).half()


def main(M=64, N=256, K=2048):
    a = torch.randn(M, K, dtype=torch.float16, device="cuda")
    b = torch.randn(K, N, dtype=torch.float16, device="cuda")
    c = split_k_matmul(M, N, K)(a, b)
    torch.testing.assert_close(c, reference(a, b), rtol=2e-3, atol=2e-3)
    print(f"split-K A @ B at {M} x {N} x {K} matches the reference")


if __name__ == "__main__":
    main()

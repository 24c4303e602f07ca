"""A GEMM with its bias and activation fused into the epilogue: relu(A @ B.T + bias)."""

import tilelang
import tilelang.language as T
import torch


@tilelang.jit(out_idx=-1)
def linear_relu(M, N, K, block_m=128, block_n=256, block_k=64, threads=256, stages=4):
    @T.prim_func
    def linear_relu(
        A: T.Tensor((M, K), T.bfloat16),
        B: T.Tensor((N, K), T.bfloat16),
        Bias: T.Tensor((N,), T.float32),
        C: T.Tensor((M, N), T.bfloat16),
    ):
        with T.Kernel(T.ceildiv(N, block_n), T.ceildiv(M, block_m), threads=threads) as (bx, by):
            a = T.alloc_shared((block_m, block_k), T.bfloat16)
            b = T.alloc_shared((block_n, block_k), T.bfloat16)
            acc = T.alloc_fragment((block_m, block_n), T.float32)

            T.clear(acc)
            for k in T.Pipelined(T.ceildiv(K, block_k), num_stages=stages):
                T.copy(A[by * block_m, k * block_k], a)
                T.copy(B[bx * block_n, k * block_k], b)
                T.gemm(a, b, acc, transpose_B=True)
            for i, j in T.Parallel(block_m, block_n):
                acc[i, j] = T.max(acc[i, j] + Bias[bx * block_n + j], 0)
            T.copy(acc, C[by * block_m, bx * block_n])

    return linear_relu


def reference(a, b, bias):
    return torch.relu(a.float() @ b.float().T + bias).bfloat16()


def main(M=256, N=512, K=384):
    a = torch.randn(M, K, dtype=torch.bfloat16, device="cuda")
    b = torch.randn(N, K, dtype=torch.bfloat16, device="cuda")
    bias = torch.randn(N, device="cuda")
    c = linear_relu(M, N, K)(a, b, bias)
    torch.testing.assert_close(c, reference(a, b, bias), rtol=1e-2, atol=1e-2)
    print(f"relu(A @ B.T + bias) at {M} x {N} x {K} matches the reference")


if __name__ == "__main__":
    main()

"""An int8 GEMM with exact int32 sums, in the eager style: sizes come from the arguments."""

import tilelang
import tilelang.language as T
import torch


@tilelang.jit
def int8_matmul(A, B, block_m=128, block_n=256, block_k=128, threads=256, stages=4):
    M, N, K = T.const("M, N, K")
    A: T.Tensor((M, K), T.int8)
    B: T.Tensor((N, K), T.int8)
    C = T.empty((M, N), T.int32)

    with T.Kernel(T.ceildiv(N, block_n), T.ceildiv(M, block_m), threads=threads) as (bx, by):
        a = T.alloc_shared((block_m, block_k), T.int8)
        b = T.alloc_shared((block_n, block_k), T.int8)
        acc = T.alloc_fragment((block_m, block_n), T.int32)

        T.clear(acc)
        for k in T.Pipelined(T.ceildiv(K, block_k), num_stages=stages):
            T.copy(A[by * block_m, k * block_k], a)
            T.copy(B[bx * block_n, k * block_k], b)
            T.gemm(a, b, acc, transpose_B=True)
        T.copy(acc, C[by * block_m, bx * block_n])
    return C


def reference(a, b):
    return (a.double() @ b.double().T).int()


def main(M=256, N=256, K=512):
    a = torch.randint(-128, 128, (M, K), dtype=torch.int8, device="cuda")
    b = torch.randint(-128, 128, (N, K), dtype=torch.int8, device="cuda")
    assert torch.equal(int8_matmul(a, b), reference(a, b))
    print(f"int8 A @ B.T at {M} x {N} x {K} equals the reference")


if __name__ == "__main__":
    main()

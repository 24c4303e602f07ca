"""A matrix-vector product in thread-level code: a warp per row, 16 bytes per load."""

import tilelang
import tilelang.language as T
import torch

WARP = 32
VECTOR = 8


@tilelang.jit(out_idx=-1)
def gemv(N, K, block_rows=4):
    @T.prim_func
    def gemv(
        W: T.Tensor((N, K), T.float16),
        X: T.Tensor((K,), T.float16),
        Y: T.Tensor((N,), T.float16),
    ):
        with T.Kernel(T.ceildiv(N, block_rows), threads=(WARP, block_rows)) as block:
            lane = T.get_thread_binding(0)
            row = block * block_rows + T.get_thread_binding(1)
            w = T.alloc_local((VECTOR,), T.float16)
            x = T.alloc_local((VECTOR,), T.float16)
            total = T.alloc_var(T.float32, init=0)

            for step in T.serial(T.ceildiv(K, WARP * VECTOR)):
                start = (step * WARP + lane) * VECTOR
                for v in T.vectorized(VECTOR):
                    w[v] = W[row, start + v]
                    x[v] = X[start + v]
                for v in T.unroll(VECTOR):
                    total += T.float32(w[v]) * T.float32(x[v])
            for distance in T.unroll(5):
                total += T.shfl_xor(total, 1 << distance)
            if lane == 0:
                Y[row] = total

    return gemv


def reference(w, x):
    return (w.float() @ x.float()).half()


def main(N=250, K=1000):
    w = torch.randn(N, K, dtype=torch.float16, device="cuda")
    x = torch.randn(K, dtype=torch.float16, device="cuda")
    torch.testing.assert_close(gemv(N, K)(w, x), reference(w, x), rtol=2e-3, atol=2e-3)
    print(f"W @ x at {N} x {K} matches the reference")


if __name__ == "__main__":
    main()

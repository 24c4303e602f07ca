"""y = W @ x, by vector operations and as a product with one column."""

import tilelang
import tilelang.language as T
import torch

from checking import compare, normal, run


@tilelang.jit(target="npuir", out_idx=-1)
def vector_gemv(N, K, block_n=32, block_k=512):
    @T.prim_func
    def vector_gemv(
        W: T.Tensor((N, K), "float16"), X: T.Tensor((K,), "float16"), Y: T.Tensor((N,), "float16")
    ):
        with T.Kernel(T.ceildiv(N, block_n), is_npu=True) as (cid, _):
            w = T.alloc_shared((block_n, block_k), "float32")
            x = T.alloc_shared((block_k,), "float32")
            y = T.alloc_shared((block_n, 1), "float32")
            T.clear(y)
            for step in T.Pipelined(T.ceildiv(K, block_k), num_stages=2):
                T.copy(W[cid * block_n, step * block_k], w)
                T.copy(X[step * block_k], x)
                T.vmul(w, x, w)
                T.reduce(w, y, dims=[1], reduce_mode="sum", clear=False)
            T.copy(y[:, 0], Y[cid * block_n : (cid + 1) * block_n])

    return vector_gemv


@tilelang.jit(target="npuir", out_idx=-1)
def cube_gemv(N, K, block_n=128, block_k=256):
    @T.prim_func
    def cube_gemv(
        W: T.Tensor((N, K), "float16"),
        X: T.Tensor((K, 1), "float16"),
        Y: T.Tensor((N, 1), "float16"),
    ):
        with T.Kernel(T.ceildiv(N, block_n), is_npu=True) as (cid, _):
            w = T.alloc_L1((block_n, block_k), "float16")
            x = T.alloc_L1((block_k, 1), "float16")
            y = T.alloc_L0C((block_n, 1), "float32")
            for step in T.serial(T.ceildiv(K, block_k)):
                T.load_nd2nz(W[cid * block_n, step * block_k], w)
                T.load_nd2nz(X[step * block_k, 0], x)
                T.gemm(w, x, y, initC=step == 0)
            T.store_fixpipe(y, Y[cid * block_n, 0], enable_nz2nd=True)

    return cube_gemv


def check(factory, N, K, *tile):
    w, x = normal(N, K, dtype=torch.float16), normal(K, dtype=torch.float16)
    y = factory(N, K, *tile)(w, x).view(N)
    compare(f"{factory.__name__} at {N} x {K}", y, w.double() @ x.double(), 5e-4)


SMALL = [(check, vector_gemv, 19, 75, 16, 32), (check, cube_gemv, 19, 75, 16, 32)]
FULL = [(check, vector_gemv, 1024, 1024), (check, cube_gemv, 1024, 1024)]

if __name__ == "__main__":
    run(SMALL, FULL)

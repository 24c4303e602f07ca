"""Layer norm with a weight and a bias. The variance comes from the centred values."""

import tilelang
import tilelang.language as T
import torch

from checking import compare, normal, run


@tilelang.jit(target="npuir", out_idx=-1)
def layer_norm(M, N, eps=1e-5, rows=4):
    @T.prim_func
    def layer_norm(
        X: T.Tensor((M, N), "float16"),
        W: T.Tensor((N,), "float16"),
        B: T.Tensor((N,), "float16"),
        Y: T.Tensor((M, N), "float16"),
    ):
        with T.Kernel(T.ceildiv(M, rows), is_npu=True) as (cid, _):
            x, squares = T.alloc_ub((rows, N), "float32"), T.alloc_ub((rows, N), "float32")
            weight, bias = T.alloc_ub((N,), "float32"), T.alloc_ub((N,), "float32")
            mean, scale = T.alloc_ub((rows, 1), "float32"), T.alloc_ub((rows, 1), "float32")
            T.copy(X[cid * rows, 0], x)
            T.copy(W, weight)
            T.copy(B, bias)

            T.reduce_sum(x, mean, dim=1)
            T.vdiv(mean, N, mean)
            T.vsub(x, mean, x)

            T.vmul(x, x, squares)
            T.reduce_sum(squares, scale, dim=1)
            T.vdiv(scale, N, scale)
            T.vadd(scale, eps, scale)
            T.vsqrt(scale, scale)
            T.vrec(scale, scale)

            T.vmul(x, scale, x)
            T.vmul(x, weight, x)
            T.vadd(x, bias, x)
            T.copy(x, Y[cid * rows, 0])

    return layer_norm


def check(M, N):
    x, weight, bias = (normal(*shape, dtype=torch.float16) for shape in ((M, N), (N,), (N,)))
    x[0] = 0
    x[1] += 100
    expected = torch.layer_norm(x.double(), (N,), weight.double(), bias.double(), 1e-5)
    compare(f"layer_norm at {M} x {N}", layer_norm(M, N)(x, weight, bias), expected, 5e-4)


SMALL = [(check, 11, 75)]
FULL = [(check, 4096, 4096)]

if __name__ == "__main__":
    run(SMALL, FULL)

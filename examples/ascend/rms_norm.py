"""RMS norm without a weight, in developer mode."""

import tilelang
import tilelang.language as T

from checking import compare, normal, run


@tilelang.jit(target="npuir", out_idx=-1)
def rms_norm(M, N, eps=1e-12, rows=8):
    @T.prim_func
    def rms_norm(X: T.Tensor((M, N), "float32"), Y: T.Tensor((M, N), "float32")):
        with T.Kernel(T.ceildiv(M, rows), is_npu=True) as (cid, _):
            x = T.alloc_shared((rows, N), "float32")
            squares = T.alloc_shared((rows, N), "float32")
            scale = T.alloc_shared((rows, 1), "float32")
            top = cid * rows
            live = T.min(rows, M - top)
            T.copy(X[top, 0], x, size=[live, N])
            T.vmul(x, x, squares)
            T.reduce_sum(squares, scale, dim=1)
            T.vdiv(scale, N, scale)
            T.vadd(scale, eps, scale)
            T.vrsqrt(scale, scale)
            T.vmul(x, scale, x)
            T.copy(x, Y[top : top + live, :])

    return rms_norm


def check(M, N):
    x = normal(M, N)
    expected = x.double() * (x.double().square().mean(1, True) + 1e-12).rsqrt()
    compare(f"rms_norm at {M} x {N}", rms_norm(M, N)(x), expected, 1e-5)


SMALL = [(check, 19, 72)]
FULL = [(check, 1024, 1024)]

if __name__ == "__main__":
    run(SMALL, FULL)

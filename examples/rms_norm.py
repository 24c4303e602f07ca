"""RMS normalisation of any number of rows. A row is read once and stays in registers."""

import tilelang
import tilelang.language as T
import torch

EPSILON = 1e-6


@tilelang.jit(out_idx=-1)
def rms_norm(width, block_rows=1, threads=128):
    rows = T.dynamic("rows")

    @T.prim_func
    def rms_norm(
        X: T.Tensor((rows, width), T.bfloat16),
        Weight: T.Tensor((width,), T.bfloat16),
        Y: T.Tensor((rows, width), T.bfloat16),
    ):
        with T.Kernel(T.ceildiv(rows, block_rows), threads=threads) as block:
            x = T.alloc_fragment((block_rows, width), T.bfloat16)
            squares = T.alloc_fragment((block_rows, width), T.float32)
            scale = T.alloc_fragment((block_rows,), T.float32)

            T.copy(X[block * block_rows, 0], x)
            for i, j in T.Parallel(block_rows, width):
                squares[i, j] = T.float32(x[i, j]) * T.float32(x[i, j])
            T.reduce_sum(squares, scale, dim=1)
            for i in T.Parallel(block_rows):
                scale[i] = T.rsqrt(scale[i] / width + EPSILON)
            for i, j in T.Parallel(block_rows, width):
                x[i, j] = x[i, j] * scale[i] * Weight[j]
            T.copy(x, Y[block * block_rows, 0])

    return rms_norm


def reference(x, weight):
    x = x.float()
    return (x * torch.rsqrt(x.square().mean(-1, keepdim=True) + EPSILON) * weight).bfloat16()


def main(rows=37, width=7168):
    x = torch.randn(rows, width, dtype=torch.bfloat16, device="cuda")
    weight = torch.randn(width, dtype=torch.bfloat16, device="cuda")
    torch.testing.assert_close(rms_norm(width)(x, weight), reference(x, weight))
    print(f"RMS norm of {rows} x {width} matches the reference")


if __name__ == "__main__":
    main()

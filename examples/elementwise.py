"""Elementwise kernels. None has code for its edges, since stores past an edge are dropped."""

import tilelang
import tilelang.language as T
import torch


@tilelang.jit(out_idx=-1)
def add_vectors(block=1024):
    """Each call gives the length."""
    N = T.dynamic("n")

    @T.prim_func
    def add_vectors(
        A: T.Tensor((N,), T.float32), B: T.Tensor((N,), T.float32), C: T.Tensor((N,), T.float32)
    ):
        with T.Kernel(T.ceildiv(N, block), threads=256) as bx:
            for i in T.Parallel(block):
                C[bx * block + i] = A[bx * block + i] + B[bx * block + i]

    return add_vectors


@tilelang.jit(out_idx=-1)
def add_matrices(dtype=T.float16, blocks=20, block_m=32, block_n=128):
    """Of any shape. A fixed number of blocks take the tiles in turn."""
    M, N = T.dynamic("m, n")

    @T.prim_func
    def add_matrices(
        A: T.Tensor((M, N), dtype), B: T.Tensor((M, N), dtype), C: T.Tensor((M, N), dtype)
    ):
        with T.Kernel(blocks, threads=256) as block:
            across = T.ceildiv(N, block_n)
            for turn in T.serial(T.ceildiv(T.ceildiv(M, block_m) * across - block, blocks)):
                tile = turn * blocks + block
                top, left = tile // across * block_m, tile % across * block_n
                for i, j in T.Parallel(block_m, block_n):
                    C[top + i, left + j] = A[top + i, left + j] + B[top + i, left + j]

    return add_matrices


@tilelang.jit(out_idx=-1)
def add_first_row(M, N, block_m=32, block_n=128):
    """Adds row 0 of B to each row of A."""
    matrix = T.Tensor((M, N), T.float32)

    @T.prim_func
    def add_first_row(A: matrix, B: matrix, C: matrix):
        with T.Kernel(T.ceildiv(N, block_n), T.ceildiv(M, block_m), threads=256) as (bx, by):
            top, left = by * block_m, bx * block_n
            for i, j in T.Parallel(block_m, block_n):
                C[top + i, left + j] = A[top + i, left + j] + B[0, left + j]

    return add_first_row


@tilelang.jit(out_idx=-1)
def expressions(N, block=1024):
    """Five formulas from one reading of A and B."""

    @T.prim_func
    def expressions(
        A: T.Tensor((N,), T.float32), B: T.Tensor((N,), T.float32), C: T.Tensor((5, N), T.float32)
    ):
        with T.Kernel(T.ceildiv(N, block), threads=256) as bx:
            for i in T.Parallel(block):
                at = bx * block + i
                a, b = A[at], B[at]
                C[0, at] = a + b
                C[1, at] = 2.78 - a + 3.14 * b
                C[2, at] = a * B[2] + b
                C[3, at] = T.exp(a * b + a * B[0])
                C[4, at] = T.if_then_else(a + b > 1, -2.78, b + 3.14 * a)

    return expressions


@tilelang.jit(out_idx=[1, 2])
def exp2_and_log2(M, N, block_m=16, block_n=64):
    """Each is computed in float32, and rounded once."""
    matrix = T.Tensor((M, N), T.float16)

    @T.prim_func
    def exp2_and_log2(X: matrix, Power: matrix, Logarithm: matrix):
        with T.Kernel(T.ceildiv(N, block_n), T.ceildiv(M, block_m), threads=128) as (bx, by):
            top, left = by * block_m, bx * block_n
            for i, j in T.Parallel(block_m, block_n):
                x = T.float32(X[top + i, left + j])
                Power[top + i, left + j] = T.exp2(x)
                Logarithm[top + i, left + j] = T.log2(x)

    return exp2_and_log2


def reference(a, b):
    """Of `expressions`."""
    a, b = a.double(), b.double()
    chosen = torch.where(a + b > 1, -2.78, b + 3.14 * a)
    rows = [a + b, 2.78 - a + 3.14 * b, a * b[2] + b, torch.exp(a * b + a * b[0]), chosen]
    return torch.stack(rows).float()


def main(M=70, N=200):
    a, b = torch.randn(2, M, N, device="cuda")
    assert torch.equal(add_vectors()(a[0], b[0]), a[0] + b[0])
    assert torch.equal(add_matrices()(a.half(), b.half()), a.half() + b.half())
    assert torch.equal(add_first_row(M, N)(a, b), a + b[0])
    torch.testing.assert_close(expressions(N)(a[0], b[0]), reference(a[0], b[0]))
    x = a.abs().half()
    power, logarithm = exp2_and_log2(M, N)(x)
    torch.testing.assert_close(power, x.double().exp2().half())
    torch.testing.assert_close(logarithm, x.double().log2().half())
    print(f"sums, expressions, exp2 and log2 at {M} x {N} match the reference")


if __name__ == "__main__":
    main()

"""Adds a stack of matrices into one, in place. Blocks that share a tile add atomically."""

import tilelang
import tilelang.language as T
import torch


@tilelang.jit
def add_slices(slices, M, N, block_m=32, block_n=64, staged=False):
    """A `staged` tile passes through shared memory; any other stays in registers."""
    allocate = T.alloc_shared if staged else T.alloc_fragment
    tiles_m, tiles_n = tilelang.cdiv(M, block_m), tilelang.cdiv(N, block_n)

    @T.prim_func
    def add_slices(A: T.Tensor((slices, M, N), T.float32), B: T.Tensor((M, N), T.float32)):
        with T.Kernel(tiles_n, tiles_m, slices, threads=128) as (bx, by, bz):
            tile = allocate((block_m, block_n), T.float32)

            T.copy(A[bz, by * block_m, bx * block_n], tile)
            for i, j in T.Parallel(block_m, block_n):
                T.atomic_add(B[by * block_m + i, bx * block_n + j], tile[i, j])

    return add_slices


def reference(a, b):
    return b + a.sum(0)


def main(slices=5, M=70, N=100):
    # Whole numbers give the same sum in every order.
    a = torch.randint(-9, 10, (slices, M, N), device="cuda").float()
    b = torch.randint(-9, 10, (M, N), device="cuda").float()
    expected = reference(a, b)
    add_slices(slices, M, N)(a, b)
    assert torch.equal(b, expected)
    print(f"the atomic sum of {slices} slices of {M} x {N} equals the reference")


if __name__ == "__main__":
    main()

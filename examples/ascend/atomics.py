"""B += the sum of A's layers. Blocks of different layers add to the same elements."""

import tilelang
import tilelang.language as T
import torch

from checking import compare, run


@tilelang.jit(target="npuir")
def add_vectors(layers, N, block=32):
    across = T.ceildiv(N, block)

    @T.prim_func
    def add_vectors(A: T.Tensor((layers, N), "float32"), B: T.Tensor((N,), "float32")):
        with T.Kernel(layers * across, is_npu=True) as (cid, _):
            a = T.alloc_ub((block,), "float32")
            start = cid % across * block
            live = T.min(block, N - start)
            T.copy(A[cid // across, start], a, size=[live])
            T.atomic_add(B[start], a, size=[live])

    return add_vectors


@tilelang.jit(target="npuir")
def add_tiles(layers, M, N, rows=16):
    """Each vector unit adds a tile at once."""
    down = T.ceildiv(M, 2 * rows)

    @T.prim_func
    def add_tiles(A: T.Tensor((layers, M, N), "float32"), B: T.Tensor((M, N), "float32")):
        with T.Kernel(layers * down, is_npu=True) as (cid, vid), T.Scope("Vector"):
            a = T.alloc_ub((rows, N), "float32")
            top = (cid % down * 2 + vid) * rows
            T.copy(A[cid // down, top, 0], a)
            T.atomic_add(B[top, 0], a)

    return add_tiles


@tilelang.jit(target="npuir")
def add_in_fours(layers, M, N, rows=16):
    """In developer mode, four elements at a time."""
    assert N % 4 == 0
    down = T.ceildiv(M, rows)

    @T.prim_func
    def add_in_fours(A: T.Tensor((layers, M, N), "float32"), B: T.Tensor((M, N), "float32")):
        with T.Kernel(layers * down, is_npu=True) as (cid, _):
            a = T.alloc_shared((rows, N), "float32")
            top = cid % down * rows
            T.copy(A[cid // down, top, 0], a)
            for i, j in T.Parallel(rows, N // 4):
                T.atomic_addx4(B[top + i, 4 * j], a[i, 4 * j], size=[1, 4])

    return add_in_fours


def check(factory, layers, *shape):
    """Small whole numbers give the same sum in every order."""
    a = torch.randint(-9, 10, (layers, *shape), device="npu").float()
    b = torch.randint(-9, 10, shape, device="npu").float()
    expected = b.double() + a.double().sum(0)
    factory(layers, *shape)(a, b)
    compare(f"{factory.__name__} at {' x '.join(map(str, a.shape))}", b, expected, 0)


SMALL = [
    (check, add_vectors, 3, 41),
    (check, add_tiles, 3, 35, 7),
    (check, add_in_fours, 3, 19, 12),
]
FULL = [
    (check, add_vectors, 8, 64),
    (check, add_tiles, 8, 256, 256),
    (check, add_in_fours, 8, 256, 256),
]

if __name__ == "__main__":
    run(SMALL, FULL)

"""The MMA emitters, and the permutation of weights that goes with them."""

import pytest
import torch

import tilewright
import tilewright.language as T
from harness import assert_equal, fails, run, small, sweep
from tilewright import targets
from tilewright.compat import emitters
from tilewright.compat.bitblas import LadderPermutate, LadderPermutateConfig

Plain = emitters.TensorCoreIntrinEmitter
Ladder = emitters.TensorCoreIntrinEmitterWithLadderTransform
Int4 = emitters.INT4TensorCoreIntrinEmitter
Int4Ladder = emitters.INT4TensorCoreIntrinEmitterWithLadderTransform


def emitter(kind, dtype, accumulator, warps=(2, 2), tiles=(32, 32), chunk=64, **more):
    more = {"b_transposed": True, **more}
    names = "block_row_warps", "block_col_warps", "warp_row_tiles", "warp_col_tiles"
    return kind(
        dtype,
        dtype,
        accumulator,
        chunk=chunk,
        **dict(zip(names, warps + tiles, strict=True)),
        **more,
    )


def multiply(e, a, b, sizes, through_shared=False):
    """A tiled product by the emitter `e`. An operand of four dimensions is permuted."""
    m, n, k = sizes
    block_m, block_n = e.block_row_warps * e.warp_row_tiles, e.block_col_warps * e.warp_col_tiles

    def tile_and_corner(operand, k_first, rows, block, step):
        if operand.ndim == 4:
            steps = e.chunk // e.micro_size_k
            return (rows // 16, steps, 16, e.micro_size_k), (block * rows // 16, step * steps, 0, 0)
        order = -1 if k_first else 1
        return (rows, e.chunk)[::order], (block * rows, step * e.chunk)[::order]

    @T.prim_func
    def product(
        A: T.Tensor(a.shape, e.a_dtype),
        B: T.Tensor(b.shape, e.b_dtype),
        C: T.Tensor((m, n), e.accum_dtype),
    ):
        with T.Kernel(T.ceildiv(m, block_m), T.ceildiv(n, block_n), threads=e.threads) as (y, x):
            a_regs = T.alloc_local(e.warp_rows * e.local_size_a, e.a_dtype)
            b_regs = T.alloc_local(e.warp_cols * e.local_size_b, e.b_dtype)
            sums = T.alloc_local(e.warp_rows * e.warp_cols * e.local_size_out, e.accum_dtype)
            T.clear(sums)
            for step in T.Pipelined(T.ceildiv(k, e.chunk), num_stages=2):
                a_shape, a_corner = tile_and_corner(a, e.a_transposed, block_m, y, step)
                b_shape, b_corner = tile_and_corner(b, not e.b_transposed, block_n, x, step)
                a_tile = T.alloc_shared(a_shape, e.a_dtype)
                b_tile = T.alloc_shared(b_shape, e.b_dtype)
                T.copy(A[a_corner], a_tile)
                T.copy(B[b_corner], b_tile)
                for part in T.serial(e.chunk // e.micro_size_k):
                    e.ldmatrix_a(a_regs, a_tile, part)
                    e.ldmatrix_b(b_regs, b_tile, part)
                    e.mma(a_regs, b_regs, sums)
            if through_shared:
                tiles = T.alloc_shared((block_m // 16, block_n // 16, 16, 16), e.accum_dtype)
                e.stmatrix(sums, tiles)
                for i, j in T.Parallel(block_m, block_n):
                    C[y * block_m + i, x * block_n + j] = tiles[i // 16, j // 16, i % 16, j % 16]
            else:
                e.stmatrix(sums, C, pid_m=y, pid_n=x)

    return tilewright.compile(product, out_idx=2)(a.contiguous(), b.contiguous())


def permuted(matrix, kind, operand="B"):
    name = T.dtype(matrix.dtype)
    config = LadderPermutateConfig(*matrix.shape, name, -1, name, operand, operand == "B", kind)
    return LadderPermutate(config)(matrix) if kind else matrix


@sweep(
    quick=5,
    types=[
        ("float16", "float16"),
        ("float16", "float32"),
        ("bfloat16", "float32"),
        ("int8", "int32"),
        ("float32", "float32"),
    ],
    transposed=[(False, True), (False, False), (True, True), (True, False)],
    warps=[(1, 1), (2, 2), (1, 4), (3, 2)],
    tiles=[(16, 16), (32, 16), (16, 48)],
    is_m_first=[False, True],
    through_shared=[False, True],
)
def test_products(target, types, transposed, warps, tiles, is_m_first, through_shared):
    sides = {"a_transposed": transposed[0], "b_transposed": transposed[1]}
    e = emitter(Plain, *types, warps, tiles, 32, is_m_first=is_m_first, **sides)
    a, b = (
        small(70, 80, dtype=getattr(torch, types[0])),
        small(80, 90, dtype=getattr(torch, types[0])),
    )
    given = a.T if transposed[0] else a, b.T if transposed[1] else b
    assert_equal(multiply(e, *given, (70, 90, 80), through_shared), a.double() @ b.double())


@sweep(
    quick=3,
    kind_a=[0, 1, 2, 3],
    kind_b=[1, 2, 3],
    types=[("float16", "float32"), ("int8", "int32")],
)
def test_permuted_operands(target, kind_a, kind_b, types):
    e = emitter(Ladder, *types, transform_kind_a=kind_a, transform_kind_b=kind_b)
    a, b = small(2, 80, 96, dtype=getattr(torch, types[0]))
    c = multiply(e, permuted(a, kind_a, "A"), permuted(b, kind_b), (80, 80, 96))
    assert_equal(c, a.double() @ b.double().T)


@pytest.mark.parametrize("kind", [0, 3])
@pytest.mark.parametrize(
    "sizes",
    [(48, 144, 64), (130, 160, 448), pytest.param((512, 384, 1024), marks=pytest.mark.full)],
)
def test_int4_products_of_every_value(target, kind, sizes):
    m, n, k = sizes if targets.is_simulated() else (4 * size for size in sizes)
    a, b = (torch.randint(-8, 8, (rows, k), dtype=torch.int8) for rows in (m, n))
    a[0], b[0], b[1] = -8, -8, 7
    packed_a, packed_b = ((x[:, ::2] & 15) | (x[:, 1::2] << 4) for x in (a, b))
    more = {"transform_kind_b": kind} if kind else {}
    e = emitter(Int4Ladder if kind else Int4, "int8", "int32", tiles=(64, 64), **more)
    c = multiply(e, packed_a, permuted(packed_b, kind), (m, n, k // 2), through_shared=True)
    assert_equal(c, a.double() @ b.double().T)


@pytest.mark.parametrize("dtype, per_word", [("float16", 2), ("int8", 4)])
def test_which_slot_holds_which_element(sim, dtype, per_word):
    """As the PTX manual lays out the fragments of `mma.m16n8k16` and `mma.m16n8k32`."""
    width = 8 * per_word
    e = emitter(Plain, dtype, "int32", (1, 1), (16, 16), width, reduce_k=2)
    tile = torch.randint(-128, 128, (16, 2 * width)).to(getattr(torch, dtype))

    @run(tile, torch.zeros(2, 32, width // 2, dtype=tile.dtype), threads=32)
    def slots(Tile, Slots):
        registers = T.alloc_local(width // 2, dtype)
        for side, load in enumerate([e.ldmatrix_a, e.ldmatrix_b]):
            load(registers, Tile, 0, rk=1)
            T.copy(registers, Slots[side, T.get_thread_binding(), :])

    # The tile's second step, by half of the rows, row, half of the columns, lane of four, element.
    parts = tile[:, width:].reshape(2, 8, 2, 4, per_word)
    assert_equal(slots[0], parts.permute(1, 3, 2, 0, 4).reshape(32, -1))
    assert_equal(slots[1], parts.permute(1, 3, 0, 2, 4).reshape(32, -1))


def test_the_order_of_permuted_weights():
    p = torch.arange(512)
    places = {
        1: (p // 32, p % 32),
        2: (8 * (p // 256) + p // 16 % 8, 16 * (p // 128 % 2) + p % 16),
        3: (p // 64 + 8 * (p % 16 // 8), 16 * (p % 8 // 4) + 4 * (p // 16 % 4) + p % 4),
    }
    matrix = torch.randint(-128, 128, (32, 96), dtype=torch.int8)
    for kind, (n, k) in places.items():
        tiles = permuted(matrix, kind)
        assert tiles.shape == (2, 3, 16, 32) and tiles.is_contiguous()
        assert_equal(tiles[1, 2].flatten(), matrix[16 + n, 64 + k])


def test_what_the_emitters_refuse(sim):
    with fails("`warp_col_tiles` is 8, but must be a multiple of 16"):
        Plain(warp_row_tiles=16)  # <-
    with fails("`chunk` is 16, but a step on int8 takes 32"):
        Plain("int8", "int8", warp_row_tiles=16, warp_col_tiles=16)  # <-
    with fails("do not support float64"):
        Plain("float64", "float64")  # <-
    with fails("must have K as its last dimension"):
        Ladder(warp_row_tiles=16, warp_col_tiles=16, transform_kind_b=3)  # <-
    with fails("not made of whole tiles of 16 x 16"):
        LadderPermutate(LadderPermutateConfig(16, 24))  # <-
    with fails(r"must have shape \(16, 16\)", tilewright.ArgumentError):
        LadderPermutate(LadderPermutateConfig(16, 16))(torch.ones(16, 32))  # <-
    with fails(r"must come from `T.alloc_local\(16, ...\)`"):

        @run(small(64, 64), threads=128)
        def too_few(A):
            emitter(Plain, "float16", "float32").ldmatrix_a(T.alloc_local(8, "float16"), A, 0)  # <-

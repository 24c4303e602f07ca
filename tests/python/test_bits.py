"""Packed values, bit operations, exact rounding, votes and single matrix instructions."""

import functools

import pytest
import torch

import tilewright
import tilewright.language as T
from harness import assert_equal, elementwise, ints, run, small, zeros

pytestmark = pytest.mark.usefixtures("target")

PAIRWISE = {
    "add": (T.add2, torch.add),
    "sub": (T.sub2, torch.sub),
    "mul": (T.mul2, torch.mul),
    "max of abs": (lambda a, b: T.max2(T.abs2(a), b), lambda a, b: torch.maximum(a.abs(), b)),
    "min of negative": (lambda a, b: T.min2(-a, b), lambda a, b: torch.minimum(-a, b)),
    "div": (lambda a, b: a / b, torch.div),
}


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_packed_pairs(dtype):
    a, b = torch.randn(2, 64).to(dtype)
    pair = T.dtype(f"{T.dtype(dtype)}x2")

    @run(a, b, torch.zeros(len(PAIRWISE), 64, dtype=dtype), threads=32)
    def result(A, B, Y):
        t = T.get_thread_binding()
        for row, (ours, _) in enumerate(PAIRWISE.values()):
            both = ours(pair(A[2 * t], A[2 * t + 1]), T.view(B, 32, pair)[t])
            Y[row, 2 * t], Y[row, 2 * t + 1] = T.extract_lane(both, 0), T.extract_lane(both, 1)

    assert_equal(result, torch.stack([theirs(a, b) for _, theirs in PAIRWISE.values()]))


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_counting_bits(dtype):
    bits = torch.iinfo(dtype).bits
    values = [0, 1, -1, 6, 1 << 24, (1 << 24) - 1, 1 << bits - 2, -(1 << bits - 1)]
    x = torch.tensor(values, dtype=dtype)
    assert elementwise(T.clz, x).tolist() == [bits - (v % 2**bits).bit_length() for v in values]
    assert elementwise(getattr(T, "__ffs"), x).tolist() == [(v & -v).bit_length() for v in values]


def test_permuting_bytes():
    low, high, selector = (
        ints(0x33221100, 0x33221100),
        ints(0x77665544) * ints(1, 1),
        ints(0x5140, 7),
    )
    assert elementwise(T.byte_perm, low, high, selector).tolist() == [0x55114400, 0x77]


def test_ieee_operations_are_neither_fused_nor_approximated():
    a, b = torch.rand(2, 256) + 0.5

    @run(a, b, torch.zeros(4, 256), threads=32, pass_configs={"tl.enable_fast_math": True})
    def result(A, B, Y):
        for i in T.Parallel(256):
            Y[0, i] = T.ieee_mul(A[i], B[i]) - A[i]
            Y[1, i] = T.ieee_fdiv(A[i], B[i])
            Y[2, i] = T.ieee_fsqrt(A[i])
            Y[3, i] = T.ieee_fmaf(A[i], B[i], -T.ieee_mul(A[i], B[i]))

    exact = a.double() * b.double()
    roots = a.double().sqrt().float()
    assert_equal(result, torch.stack([a * b - a, a / b, roots, (exact - a * b).float()]))


def test_cudas_rounding_towards_zero_needs_no_gpu():
    x = torch.tensor([1.0009, -1.0009, 1.0, 1e6, 1e-9, float("inf")])
    half = elementwise(lambda v: T.call_extern("float16", "__float2half_rz", v), x)
    assert half.tolist() == [1.0, -1.0, 1.0, 65504.0, 0.0, float("inf")]


def test_votes():
    x = torch.randint(0, 4, (64,), dtype=torch.int32)
    x[32:] = 1

    @run(x, torch.zeros(6, 64, dtype=torch.int64), threads=64)
    def result(X, Y):
        t = T.get_thread_binding()
        Y[0, t], Y[1, t] = T.ballot(X[t] == 1), T.match_any_sync(X[t])
        Y[2, t], Y[3, t] = T.any_sync(X[t] != 1), T.all_sync(X[t] == 1)
        Y[4, t], Y[5, t] = T.syncthreads_or(t == 40), T.syncthreads_and(t != 40)

    def lanes(t, value):
        return sum(1 << lane for lane in range(32) if x[t // 32 * 32 + lane] == value)

    expected = [[lanes(t, 1), lanes(t, x[t]), t < 32, t >= 32, 1, 0] for t in range(64)]
    assert result.T.tolist() == expected


@pytest.mark.needs_simulator
def test_a_flag_passes_data_between_blocks():
    @run(zeros(2), zeros(2), blocks=2)
    def result(Flags, Y):
        if T.get_block_binding() == 1:
            Y[0] = 41
            T.atomic_or(Flags[1], 4)
            T.atomic_store(Flags[0], 1, "release")
        else:
            while T.atomic_load(Flags[0], "acquire") == 0:
                pass
            Y[1] = Y[0] + T.atomic_exchange(Flags[1], 0)

    assert result.tolist() == [41, 45]


@pytest.mark.parametrize("name", ["float16", "int8", "int4"])
def test_one_mma_instruction(name):
    """Operands are loaded by `ldmatrix`, as rows of 32 bytes."""
    depth, total = 256 // T.dtype(name).bits, "float32" if name == "float16" else "int32"
    a, b = torch.randint(-8, 8, (16, depth)), torch.randint(-8, 8, (8, depth))

    def words(x):
        x = (x[:, ::2] & 15 | x[:, 1::2] << 4) if name == "int4" else x
        return x.to(torch.float16 if name == "float16" else torch.int8).view(torch.int32)

    @run(words(torch.cat([a, b])), torch.zeros(16, 8), threads=32)
    def result(X, Y):
        tile, t = T.alloc_shared((24, 8), "int32"), T.get_thread_binding()
        left, right, acc = (
            T.alloc_local(4, "int32"),
            T.alloc_local(2, "int32"),
            T.alloc_local(4, total),
        )
        T.copy(X, tile)
        T.clear(acc)
        T.ptx_ldmatrix(False, 4, tile[t % 16, t // 16 * 4], left)
        T.ptx_ldmatrix(False, 2, tile[16 + t % 8, t // 8 % 2 * 4], right)
        form = f"m16n8k{depth}", "row", "col", name, name, total
        T.ptx_mma(total, *form, left.data, 0, right.data, 0, acc.data, 0)
        for s in T.unroll(4):
            Y[t // 4 + s // 2 * 8, t % 4 * 2 + s % 2] = acc[s]

    assert_equal(result, a.double() @ b.double().T)


def test_stmatrix_undoes_ldmatrix(target):
    if target.endswith("sm_80"):
        pytest.skip("stmatrix needs sm_90")
    x = small(32, 8, dtype=torch.float16)

    @run(x, torch.zeros_like(x), threads=32)
    def result(X, Y):
        tile, held = T.alloc_shared((32, 8), "float16"), T.alloc_local(8, "float16")
        T.copy(X, tile)
        T.ptx_ldmatrix(True, 4, tile[T.get_thread_binding(), 0], held)
        T.ptx_stmatrix(False, 4, held, tile[T.get_thread_binding(), 0])
        T.copy(tile, Y)

    assert_equal(result, x.view(4, 8, 8).transpose(1, 2).reshape(32, 8))


def test_an_output_of_nibbles_has_rows_of_whole_bytes():
    @T.prim_func
    def kernel(X: T.Tensor((3, 5), "int32"), Y: T.Tensor((3, 5), "int4")):
        with T.Kernel(1):
            T.copy(X, Y)

    with pytest.raises(tilewright.ArgumentError, match="do not fill whole bytes"):
        tilewright.compile(kernel, -1)(torch.zeros(3, 5, dtype=torch.int32))


def test_a_packed_type_has_no_infinity():
    with pytest.raises(tilewright.CompileError, match="float16x2 is packed"):
        T.infinity("float16x2")


@pytest.mark.parametrize("mask", [0xFFFFFFFF, 0x7F7F7F7F, 0x3F3F3F3F, 0x0F0F0F0F, 0x00FF0003])
def test_chained_dots_of_bytes_are_exact(target, mask):
    """The first columns have the largest products of either sign."""
    a, b = torch.randint(-(2**31), 2**31, (2, 19, 67), dtype=torch.int32)
    a[:, :2], b[:, 0], b[:, 1] = -1, -0x7F7F7F80, 0x7F7F7F7F

    @run(a, b, torch.zeros(67, dtype=torch.int32))
    def result(A, B, Sums):
        for j in T.Parallel(67):
            words = [(T.uint32(A[i, j]) & T.uint32(mask), B[i, j]) for i in range(19)]
            Sums[j] = functools.reduce(lambda total, pair: T.dot_bytes(*pair, total), words, j)

    left = (a.long() & mask).int().view(torch.uint8).view(19, 67, 4).long()
    right = b.view(torch.int8).view(19, 67, 4).long()
    assert_equal(result, (left * right).sum((0, 2)) + torch.arange(67))


def test_bytes_are_looked_up(target):
    table = torch.randint(-128, 128, (16,), dtype=torch.int8)
    words, entries = torch.randint(-(2**31), 2**31, (67,), dtype=torch.int32), table.tolist()

    @run(words, torch.zeros_like(words))
    def result(Words, Found):
        for j in T.Parallel(67):
            Found[j] = T.look_up_bytes(Words[j], entries)

    assert_equal(result.view(torch.int8), table[words.view(torch.uint8).long() % 16])

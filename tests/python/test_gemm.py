"""`T.gemm` and the pipelines around it. Inputs are small whole numbers, so results are exact."""

import itertools

import pytest
import torch

import tilewright
import tilewright.language as T
from harness import assert_equal, ints, run, small

pytestmark = pytest.mark.usefixtures("target")

SHARED, FRAGMENT = T.alloc_shared, T.alloc_fragment


def check_matmul(
    sizes=(128, 128, 128),
    tile=(64, 64, 32),
    dtype=torch.float16,
    accumulator=torch.float32,
    homes=(SHARED, SHARED),
    transposed=(False, True),
    threads=128,
    stages=2,
    policy=T.GemmWarpPolicy.Square,
    pass_configs=None,
):
    (M, N, K), (m, n, k) = sizes, tile
    a, b = small(M, K), small(K, N)
    stored = [
        (x.T if t else x).contiguous().to(dtype) for x, t in zip((a, b), transposed, strict=True)
    ]

    def order(pair, side):
        return pair[::-1] if transposed[side] else pair

    @tilewright.jit(pass_configs=pass_configs)
    def matmul(A: T.Tensor(order((M, K), 0), dtype), B: T.Tensor(order((K, N), 1), dtype)):
        C = T.empty((M, N), accumulator)
        with T.Kernel(T.ceildiv(N, n), T.ceildiv(M, m), threads=threads) as (bx, by):
            a_tile, b_tile = homes[0](order((m, k), 0), dtype), homes[1](order((k, n), 1), dtype)
            acc = T.alloc_fragment((m, n), accumulator)
            for step in T.Pipelined(T.ceildiv(K, k), num_stages=stages):
                T.copy(A[order((by * m, step * k), 0)], a_tile)
                T.copy(B[order((step * k, bx * n), 1)], b_tile)
                T.gemm(a_tile, b_tile, acc, *transposed, policy, clear_accum=step == 0)
            T.copy(acc, C[by * m, bx * n])
        return C

    assert_equal(matmul(*stored), a.double() @ b.double())


@pytest.mark.parametrize("transposed", list(itertools.product([False, True], repeat=2)), ids=str)
@pytest.mark.parametrize(
    ("dtype", "accumulator"),
    [
        (torch.bfloat16, torch.float32),
        (torch.float32, torch.float32),
        (torch.float8_e4m3fn, torch.float32),
        (torch.int8, torch.int32),
    ],
    ids=str,
)
def test_types_and_operand_orders(dtype, accumulator, transposed):
    check_matmul((64, 128, 192), (64, 64, 64), dtype, accumulator, transposed=transposed)


@pytest.mark.parametrize("tile", [(32, 128, 24), (128, 128, 32), (20, 96, 12)], ids=str)
@pytest.mark.parametrize("transpose_a", [False, True])
def test_float32_with_rows_of_b_contiguous(tile, transpose_a):
    check_matmul((100, 200, 72), tile, torch.float32, transposed=(transpose_a, False))


@pytest.mark.parametrize(
    ("dtype", "accumulator"),
    [(torch.float16,) * 2, (torch.float8_e5m2, torch.float32), (torch.float64,) * 2],
    ids=str,
)
def test_other_accumulators(dtype, accumulator):
    check_matmul((64, 64, 64), (64, 32, 32), dtype, accumulator)


@pytest.mark.parametrize("transposed", [(False, True), (True, False)], ids=str)
@pytest.mark.parametrize("homes", [(FRAGMENT, SHARED), (SHARED, FRAGMENT), (FRAGMENT, FRAGMENT)])
def test_operands_in_registers(homes, transposed):
    check_matmul((64, 64, 64), homes=homes, transposed=transposed)


@pytest.mark.parametrize(
    ("tile", "threads"),
    [
        ((16, 64, 32), 128),
        ((48, 56, 16), 128),
        ((96, 48, 48), 192),
        ((128, 96, 64), 256),
        ((192, 32, 32), 384),
        ((5, 7, 9), 32),
        ((64, 64, 32), 100),
    ],
    ids=str,
)
def test_awkward_tiles(tile, threads):
    check_matmul((200, 104, 80), tile, threads=threads)


@pytest.mark.parametrize("policy", list(T.GemmWarpPolicy))
def test_the_policy_is_only_a_hint(policy):
    check_matmul(tile=(128, 128, 32), threads=256, policy=policy, transposed=(False, False))


@pytest.mark.parametrize("sizes", [(65, 9, 17), (1, 1, 1), (130, 66, 72)], ids=str)
def test_tails(sizes):
    check_matmul(sizes, (64, 16, 16))


@pytest.mark.parametrize("stages", [0, 1, 3, 5])
def test_stages_are_only_a_hint(stages):
    check_matmul(stages=stages)


def test_more_tiles_than_the_device_holds_at_once():
    check_matmul((64 * 13, 64 * 3, 64))


@pytest.mark.parametrize("key", ["WARP_SPECIALIZED", "TMA_LOWER", "WGMMA", "ANYTHING_ELSE"])
def test_switching_a_fast_form_off(key):
    check_matmul(pass_configs={getattr(tilewright.PassConfigKey, f"TL_DISABLE_{key}"): True})


@pytest.mark.parametrize("policies", list(itertools.permutations(T.GemmWarpPolicy, 2))[::2])
def test_an_accumulator_feeds_the_next_gemm(policies):
    a, b, c = (small(*shape, dtype=torch.float16) for shape in [(64, 32), (32, 64), (64, 128)])

    @run(a, b, c, torch.zeros(64, 128), threads=256)
    def result(A, B, C, Y):
        tiles = [T.alloc_shared(X.shape, "float16") for X in (A, B, C)]
        first, narrow = T.alloc_fragment((64, 64), "float32"), T.alloc_fragment((64, 64), "float16")
        second = T.alloc_fragment((64, 128), "float32")
        for X, tile in zip((A, B, C), tiles, strict=True):
            T.copy(X, tile)
        T.gemm(tiles[0], tiles[1], first, policy=policies[0], clear_accum=True)
        T.copy(first, narrow)
        T.fill(second, 1)
        T.gemm(narrow, tiles[2], second, policy=policies[1])
        T.copy(second, Y)

    assert_equal(result, a.double() @ b.double() @ c.double() + 1)


def test_operands_that_are_regions():
    a, b = small(2, 64, 128, dtype=torch.bfloat16), small(128, 64, dtype=torch.bfloat16)

    @run(a, b, torch.zeros(64, 64), threads=128)
    def result(A, B, Y):
        a_tile, b_tile = T.alloc_shared(A.shape, A.dtype), T.alloc_shared(B.shape, B.dtype)
        acc = T.alloc_fragment((64, 64), "float32")
        T.copy(A, a_tile)
        T.copy(B, b_tile)
        T.clear(acc)
        for k in T.serial(1, 4):
            T.gemm(a_tile[1, :, k * 32 : (k + 1) * 32], b_tile[k * 32 : (k + 1) * 32, :], acc)
        T.copy(acc, Y)

    assert_equal(result, a[1, :, 32:].double() @ b[32:].double())


def square_blocks(count):
    return small(count, 64, 64, dtype=torch.float16)


def gram(blocks):
    return (blocks.double() @ blocks.double().mT).sum(0)


@T.macro
def gram_tiles():
    tile, acc = T.alloc_shared((64, 64), "float16"), T.alloc_fragment((64, 64), "float32")
    T.clear(acc)
    return tile, acc


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("trips", [0, 1, 3, 6])
def test_fewer_trips_than_stages(trips, dynamic):
    x = square_blocks(6)

    @run(x, ints(trips), torch.ones(64, 64), threads=128)
    def result(X, Trips, Y):
        tile, acc = gram_tiles()
        for k in T.Pipelined(Trips[0] if dynamic else trips, num_stages=4):
            T.copy(X[k, :, :], tile)
            T.gemm(tile, tile, acc, transpose_B=True)
        T.copy(acc, Y)

    assert_equal(result, gram(x[:trips]))


def test_skipped_trips_in_a_pipeline_that_is_entered_again():
    x, mask = square_blocks(9), ints(1, 0, 0, 1, 1, 1, 0, 0, 1)

    @run(x, mask, torch.ones(64, 64), threads=128)
    def result(X, Mask, Y):
        tile, acc = gram_tiles()
        for outer in T.serial(3):
            for k in T.Pipelined(3, num_stages=2):
                if Mask[outer * 3 + k]:
                    T.copy(X[outer * 3 + k, :, :], tile)
                    T.gemm(tile, tile, acc, transpose_B=True)
        T.copy(acc, Y)

    assert_equal(result, gram(x[mask.bool()]))


def test_an_address_made_in_the_body_is_not_fetched_early():
    x, links = square_blocks(5), ints(3, 0, 0, 4, 1)

    @run(x, links, torch.ones(64, 64), threads=128)
    def result(X, Links, Y):
        tile, acc = gram_tiles()
        at = T.alloc_var("int32")
        for _ in T.Pipelined(3, num_stages=3):
            at = Links[at]
            T.copy(X[at, :, :], tile)
            T.gemm(tile, tile, acc, transpose_B=True)
        T.copy(acc, Y)

    assert_equal(result, gram(x[[3, 4, 1]]))


def test_a_trip_uses_the_tile_of_the_trip_before_and_the_last_tile_survives():
    x = square_blocks(4)

    @run(x, torch.ones(2, 64, 64), threads=128)
    def result(X, Y):
        tile, acc = gram_tiles()
        T.clear(tile)
        for k in T.Pipelined(4, num_stages=3):
            T.gemm(tile, tile, acc, transpose_B=True)
            T.copy(X[k, :, :], tile)
        T.copy(acc, Y[0, :, :])
        T.copy(tile, Y[1, :, :])

    assert_equal(result, torch.stack([gram(x[:3]), x[3]]))


def test_a_trip_loads_the_row_that_the_one_before_stored():
    @run(torch.ones(6, 64), threads=128)
    def result(X):
        row = T.alloc_shared(64, "float32")
        for k in T.Pipelined(5, num_stages=3):
            T.copy(X[k, :], row)
            for j in T.Parallel(64):
                X[k + 1, j] = row[j] * 2
            T.sync_threads()

    assert_equal(result, (2 ** torch.arange(6))[:, None].expand(6, 64))


def test_one_operand_is_copied_and_the_other_gathered():
    a, b = small(64, 256, dtype=torch.float16), small(300, 64, dtype=torch.float16)
    rows = torch.randint(-1, 300, (256,)).int()
    rows[5] = -1

    @run(a, b, rows, torch.ones(64, 64), threads=128)
    def result(A, B, Rows, Y):
        a_tile, acc = gram_tiles()
        b_tile = T.alloc_shared((64, 64), "float16")
        for k in T.Pipelined(4, num_stages=2):
            T.copy(A[0, k * 64], a_tile)
            for i, j in T.Parallel(64, 64):
                b_tile[i, j] = B[Rows[k * 64 + i], j]
            T.gemm(a_tile, b_tile, acc)
        T.copy(acc, Y)

    assert_equal(result, a.double() @ (b[rows] * (rows >= 0)[:, None]).double())


def test_weights_are_unpacked_on_their_way_to_the_tensor_cores():
    a, packed = small(64, 128, dtype=torch.float16), torch.randint(0, 256, (64, 64)).byte()

    @run(a, packed, torch.ones(64, 64), threads=128)
    def result(A, Packed, Y):
        a_tile, acc = gram_tiles()
        codes, weights = T.alloc_shared((64, 32), "uint8"), T.alloc_shared((64, 64), "float16")
        for k in T.Pipelined(2, num_stages=2):
            T.copy(A[0, k * 64], a_tile)
            T.copy(Packed[0, k * 32], codes)
            for i, j in T.Parallel(64, 64):
                weights[i, j] = (codes[i, j // 2] >> (j % 2 * 4)) & 15
            T.gemm(a_tile, weights, acc, transpose_B=True)
        T.copy(acc, Y)

    weights = torch.stack([packed & 15, packed >> 4], -1).flatten(1)
    assert_equal(result, a.double() @ weights.double().T)


def test_the_result_leaves_through_shared_memory():
    x = square_blocks(3)

    @run(x, torch.ones(20, 64, 64).half(), threads=128, blocks=20)
    def result(X, Y):
        tile, acc = gram_tiles()
        staged = T.alloc_shared((64, 64), "float16")
        for k in T.Pipelined(3, num_stages=2):
            T.copy(X[k, :, :], tile)
            T.gemm(tile, tile, acc, transpose_B=True)
        T.copy(acc, staged)
        T.copy(staged, Y[T.get_block_binding(), :, :])

    assert_equal(result, gram(x).expand(20, 64, 64))


@pytest.mark.parametrize("only_halves", [True, False])
def test_a_float32_tile_of_widened_values(only_halves):
    """It stays narrow in shared memory, unless a value that needs all its bits goes there too."""
    a, b = small(32, 32).bfloat16(), torch.eye(32)

    @run(a, b, torch.zeros(32, 32), threads=128)
    def result(A, B, C):
        a_tile, b_tile = SHARED((32, 32), "float32"), SHARED((32, 32), "float32")
        acc = FRAGMENT((32, 32), "float32")
        T.copy(A, a_tile)
        T.copy(B, b_tile)
        if not only_halves:
            a_tile[0, 0] = 257.0
        T.gemm(a_tile, b_tile, acc, clear_accum=True)
        T.copy(acc, C)

    expected = a.float()
    expected[0, 0] = expected[0, 0] if only_halves else 257
    assert_equal(result, expected)

"""Shared memory needs no barrier from the program, however it is written, read and reused."""

import pytest
import torch

import tilewright
import tilewright.language as T
from harness import THREADS, TYPES, WARPS, assert_equal, run, small, sweep

# The simulator runs the warps of even and odd blocks in opposite orders.
BLOCKS = 2
BY_HAND = {tilewright.PassConfigKey.TL_DISABLE_THREAD_STORAGE_SYNC: True}


@sweep(threads=THREADS, dtype=TYPES, shift=[1, 31, 33], loop=[T.serial, T.unroll, T.Pipelined])
def test_an_exchange_in_a_loop(target, threads, dtype, shift, loop):
    x = (torch.arange(threads) % 100).to(dtype)

    @run(x, torch.zeros(BLOCKS, threads), threads=threads, blocks=BLOCKS)
    def result(X, Y):
        t = T.get_thread_binding()
        cells, mine = T.alloc_shared(threads, dtype), T.alloc_var(dtype, X[t])
        for k in loop(3):
            cells[t] = mine
            mine = cells[(t + shift * (k + 1)) % threads]
        Y[T.get_block_binding(), t] = mine

    assert_equal(result, x.roll(-6 * shift).expand(BLOCKS, -1))


@sweep(quick=3, threads=THREADS[3:], second=["store", "fill", "copy", "atomic", "view"])
def test_a_write_follows_the_writes_and_reads_of_other_threads(target, threads, second):
    x = torch.arange(threads).int()

    @run(x, torch.zeros(BLOCKS, 3, 2, threads), threads=threads, blocks=BLOCKS)
    def result(X, Y):
        t, block = T.get_thread_binding(), T.get_block_binding()
        cells = T.alloc_shared(threads, "int32")
        for k in T.serial(3):
            cells[threads - 1 - t] = -k
            if second == "store":
                cells[t] = t
            elif second == "fill":
                T.fill(cells, 5)
            elif second == "copy":
                T.copy(X, cells)
            elif second == "atomic":
                T.atomic_add(cells[t], t + k)
            else:
                halves = T.view(cells, 2 * threads, "int16")
                halves[2 * t], halves[2 * t + 1] = t, 0
            Y[block, k, 0, t] = cells[(t + 40) % threads]
            Y[block, k, 1, t] = cells[t]

    written = torch.full_like(x, 5) if second == "fill" else x
    assert_equal(result, torch.stack([written.roll(-40), written]).expand(BLOCKS, 3, 2, -1))


CONDITIONS = {
    "a few": lambda t, n: t < 20,
    "a warp and more": lambda t, n: t < 40,
    "the last": lambda t, n: t >= n - 37,
    "every third": lambda t, n: t % 3 == 1,
    "odd warps": lambda t, n: t // 32 % 2 == 1,
}


@sweep(quick=3, threads=[45, 64, 128, 160], who=list(CONDITIONS), from_memory=[False, True])
def test_an_exchange_among_the_threads_that_meet_a_condition(target, threads, who, from_memory):
    members = CONDITIONS[who](torch.arange(threads), threads).nonzero()[:, 0]
    partners = torch.full((threads,), -1)
    partners[members] = members.roll(len(members) // 2)

    @run(partners.int(), torch.zeros(BLOCKS, threads), threads=threads, blocks=BLOCKS)
    def result(Partners, Y):
        t = T.get_thread_binding()
        cells, mine = T.alloc_shared(threads, "int32"), T.alloc_var("int32", t)
        if Partners[t] >= 0 if from_memory else CONDITIONS[who](t, threads):
            for _ in T.serial(3):
                cells[t] = mine
                mine = cells[Partners[t]]
        Y[T.get_block_binding(), t] = mine

    expected = torch.arange(threads)
    expected[members] = members.roll(3 * (len(members) // 2))
    assert_equal(result, expected.expand(BLOCKS, -1))


@sweep(threads=WARPS, shape=[(64, 64), (16, 128), (24, 20)], dtype=TYPES, carried=[False, True])
def test_tiles_share_bytes_only_after_the_last_access(target, threads, shape, dtype, carried):
    """A tile is stored in bulk, or lives around the back edge, while the next is filled."""
    x = small(3, *shape, dtype=dtype)

    @run(x, torch.zeros(BLOCKS, 3, 2, *shape, dtype=dtype), threads=threads, blocks=BLOCKS)
    def result(X, Y):
        block = T.get_block_binding()
        first, second = T.alloc_shared(shape, dtype), T.alloc_shared(shape, dtype)
        for k in T.serial(3):
            if not carried or k == 0:
                T.copy(X[k, :, :], first)
            T.copy(first, Y[block, k, 0, :, :])
            for i, j in T.Parallel(*shape):
                second[shape[0] - 1 - i, j] = X[k, i, j] + 5
            T.copy(second, Y[block, k, 1, :, :])

    expected = torch.stack([x[[0, 0, 0]] if carried else x, x.flip(1) + 5], 1)
    assert_equal(result, expected.expand_as(result))


@sweep(threads=[64, 128, 160])
def test_without_implicit_barriers_no_reuse_relies_on_one(target, threads):
    @run(torch.zeros(BLOCKS, 3, threads), threads=threads, blocks=BLOCKS, pass_configs=BY_HAND)
    def result(Y):
        t = T.get_thread_binding()
        for k in [0, 1, 2]:
            cells = T.alloc_shared(threads, "int32")
            cells[t] = t + 1000 * k
            T.sync_threads()
            Y[T.get_block_binding(), k, t] = cells[threads - 1 - t]

    expected = torch.arange(threads).flip(0) + 1000 * torch.arange(3)[:, None]
    assert_equal(result, expected.expand_as(result))


@sweep(threads=[128, 256, 64], dtype=[torch.float16, torch.float32], writer=["loop", "threads"])
def test_plain_stores_before_and_after_the_tensor_cores_read_a_tile(target, threads, dtype, writer):
    x = small(3, 128, 32, dtype=dtype)

    @run(x, torch.zeros(BLOCKS, 128, 128), threads=threads, blocks=BLOCKS)
    def result(X, Y):
        tile, acc = T.alloc_shared((128, 32), dtype), T.alloc_fragment((128, 128), "float32")
        for k in T.serial(3):
            if writer == "loop":
                for i, j in T.Parallel(128, 32):
                    tile[i, j] = -X[k, i, j]
            else:
                for at in range(T.get_thread_binding(), 128 * 32, threads):
                    tile[at % 128, at // 128] = X[k, at % 128, at // 128]
            T.gemm(tile, tile, acc, transpose_B=True, clear_accum=k == 0)
        T.copy(acc, Y[T.get_block_binding(), :, :])

    assert_equal(result, (x.double() @ x.double().mT).sum(0).expand_as(result))


@sweep(threads=[128, 256], dtype=[torch.float16, torch.float32], writer=["loop", "copy"])
def test_without_implicit_barriers_the_tensor_cores_see_stores(target, threads, dtype, writer):
    x = small(3, 128, 32, dtype=dtype)

    @run(x, torch.zeros(128, 128), threads=threads, pass_configs=BY_HAND)
    def result(X, Y):
        tile, acc = T.alloc_shared((128, 32), dtype), T.alloc_fragment((128, 128), "float32")
        for k in T.serial(3):
            if writer == "loop":
                for i, j in T.Parallel(128, 32):
                    tile[i, j] = -X[k, i, j]
            else:
                T.copy(X[k, :, :], tile)
            T.sync_threads()
            T.gemm(tile, tile, acc, transpose_B=True, clear_accum=k == 0)
            T.sync_threads()
        T.copy(acc, Y)

    assert_equal(result, (x.double() @ x.double().mT).sum(0))


@sweep(
    quick=4,
    cases=64,
    writer_first=[False, True],
    by_hand=[False, True],
    loop=[T.serial, T.Pipelined],
    writer=["loop", "copy"],
    use=["gemm", "store"],
)
def test_a_role_hands_tiles_to_another(target, writer_first, by_hand, loop, writer, use):
    """The reader also needs a tile that all threads stored before the roles began."""
    x = small(4, 64, 64, dtype=torch.float16)

    @T.macro
    def write(X, tile):
        with T.ws(1):
            for k in loop(3):
                if writer == "loop":
                    for i, j in T.Parallel(64, 64):
                        tile[63 - i, j] = X[k, 63 - i, j]
                else:
                    T.copy(X[k, :, :], tile)
                T.sync_threads(3, 256)
                T.sync_threads(4, 256)

    @T.macro
    def read(Y, tile, common):
        acc = T.alloc_fragment((64, 64), "float32")
        with T.ws(0):
            for k in loop(3):
                T.sync_threads(3, 256)
                if use == "gemm":
                    T.gemm(tile, common, acc, clear_accum=True)
                    T.copy(acc, Y[k, :, :])
                else:
                    T.copy(tile, Y[k, :, :])
                T.sync_threads(4, 256)

    @run(x, torch.zeros_like(x[:3]), threads=256, pass_configs=BY_HAND if by_hand else None)
    def result(X, Y):
        tile, common = T.alloc_shared((64, 64), "float16"), T.alloc_shared((64, 64), "float16")
        for i, j in T.Parallel(64, 64):
            common[i, j] = -X[3, i, j]
        if by_hand:
            T.sync_threads()
        if writer_first:
            write(X, tile)
        read(Y, tile, common)
        if not writer_first:
            write(X, tile)

    assert_equal(result, x[:3].double() @ -x[3].double() if use == "gemm" else x[:3])


@pytest.mark.parametrize("architecture", ["sm_90a", "sm_80", "sm_86"])
@pytest.mark.parametrize("stages", [0, 3])
def test_too_much_shared_memory_names_every_buffer(monkeypatch, architecture, stages):
    monkeypatch.setenv("TILEWRIGHT_TARGET", f"sim:{architecture}")
    with pytest.raises(tilewright.CompileError, match=r"\.py:\d+: .*shared") as caught:

        @run(torch.zeros(4, 150, 256), torch.zeros(150, 256), threads=128)
        def result(X, Y):
            left, right = T.alloc_shared(Y.shape, "float32"), T.alloc_shared(Y.shape, "float32")
            for k in T.Pipelined(3, num_stages=stages):
                T.copy(X[k, :, :], left)
                T.copy(X[k + 1, :, :], right)
                for i, j in T.Parallel(150, 256):
                    Y[i, j] += left[i, j] * right[i, j]

    assert all(word in str(caught.value) for word in ("`left`", "`right`", "153600"))

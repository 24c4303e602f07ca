"""What the simulator reports of a user's faults, and what it lets pass."""

import re

import pytest
import torch

import tilewright
import tilewright.language as T
from harness import assert_equal, fails, run, small, zeros

BY_HAND = {"tl.disable_thread_storage_sync": True}
pytestmark = pytest.mark.usefixtures("sim")


@pytest.fixture(params=[0, 1, 2], ids=["in order", "random 1", "random 2"], autouse=True)
def _schedule(request, monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_SCHEDULE", str(request.param))


def finding(kind, body, *tensors, **launch):
    """The text of the error, which must be of this kind, at a marked line, and repeat exactly."""
    texts = []
    for _ in range(2):
        with fails("error", tilewright.CheckError) as caught:
            run(*[tensor.clone() for tensor in tensors], **launch)(body)
        assert caught.value.kind == kind, caught.value
        texts.append(str(caught.value))
    assert texts[0] == texts[1]
    return texts[0]


def lines_in(text):
    return {
        int(line) for line in re.findall(r"^\S*test_checker.py:(\d+): (?:error|note)", text, re.M)
    }


def exchange(distance, dtype):
    def body(Out):
        tile = T.alloc_shared(Out.shape, dtype)
        t = T.get_thread_binding()
        tile[t] = t % 7  # <-
        Out[t] = tile[(t + distance) % Out.shape[0]]  # <-

    return body


@pytest.mark.parametrize("dtype", ["int4", "int8", "float16", "int32", "float64"])
@pytest.mark.parametrize(("threads", "distance"), [(2, 1), (32, 1), (96, 32), (160, 75)])
def test_an_exchange_needs_a_barrier(threads, distance, dtype):
    body, out = exchange(distance, dtype), zeros(threads)
    assert_equal(run(out, threads=threads)(body), (torch.arange(threads) + distance) % threads % 7)
    text = finding("race", body, out, threads=threads, pass_configs=BY_HAND)
    assert "`tile[" in text and len(lines_in(text)) >= 2


def test_a_race_names_both_lines_and_both_threads():
    def body(Out):
        tile = T.alloc_shared(64, T.int32)
        t = T.get_thread_binding()
        tile[t] = t
        T.sync_threads()
        if t == 3:
            Out[0] = tile[40]  # <-
        if t == 40:
            tile[40] = 0  # <-

    text = finding("race", body, zeros(1), threads=64, pass_configs=BY_HAND)
    first = body.__code__.co_firstlineno
    assert lines_in(text) >= {first + 6, first + 8}
    assert all(word in text for word in ("`tile[40]`", "thread 3 ", "thread 40 "))


def test_a_barrier_of_one_warp_does_not_order_two():
    def body(Out):
        tile = T.alloc_shared(64, T.int32)
        t = T.get_thread_binding()
        tile[t] = 0
        T.sync_threads()
        tile[t] = t + 1  # <-
        T.sync_warp()
        Out[t] = tile[t ^ other]  # <-

    other = 5
    assert_equal(run(zeros(64), threads=64, pass_configs=BY_HAND)(body), (torch.arange(64) ^ 5) + 1)
    other = 32
    finding("race", body, zeros(64), threads=64, pass_configs=BY_HAND)


def test_roles_race_unless_they_meet():
    def body(Out):
        tile = T.alloc_shared(128, T.int32)
        T.clear(tile)
        T.sync_threads()
        with T.ws(0):
            T.fill(tile, 4)  # <-
            if meet:
                T.sync_threads(1, 256)
        with T.ws(1):
            if meet:
                T.sync_threads(1, 256)
            T.copy(tile, Out)  # <-

    meet = True
    assert (run(zeros(128), threads=256, pass_configs=BY_HAND)(body) == 4).all()
    meet = False
    finding("race", body, zeros(128), threads=256, pass_configs=BY_HAND)


def test_threads_race_in_global_memory():
    def body(Out):
        Out[0] += 1  # <-

    assert "`A[0]`" in finding("race", body, zeros(1), threads=32)


@pytest.mark.parametrize("blocks", [2, 7])
def test_blocks_race_even_if_they_never_run_together(blocks):
    def body(Out):
        b = T.get_block_binding()
        if b == 0 or b == blocks - 1:
            Out[2] = b + 1  # <-

    text = finding("race", body, zeros(4), blocks=blocks)
    assert "`A[2]`" in text and "block (0, 0, 0)" in text and f"block ({blocks - 1}, 0, 0)" in text


def test_one_tensor_passed_twice_can_race():
    def body(A, B):
        b = T.get_block_binding()
        B[b] = A[3 - b] + 1

    data = zeros(4)
    with pytest.raises(tilewright.CheckError, match="race"):
        run(data, data, blocks=4)(body)


def test_an_atomic_races_with_a_plain_access():
    def body(Out):
        if T.get_block_binding() == 0:
            Out[0] = 0  # <-
        T.atomic_add(Out[0], 1)  # <-

    finding("race", body, zeros(1), blocks=2)


@pytest.mark.parametrize("scope", ["shared", "global"])
def test_atomics_and_equal_stores_are_no_race(scope):
    @run(zeros(4), zeros(4), threads=96, blocks=5, pass_configs=BY_HAND)
    def result(Work, Out):
        cells = T.alloc_shared(4, T.int32) if scope == "shared" else Work
        cells[1] = 9
        Out[1] = cells[1]
        cells[1] = 9
        T.atomic_add(Out[0], 1)
        T.atomic_max(Out[2], T.get_thread_binding())

    assert result.tolist() == [480, 9, 95, 0]


@pytest.mark.parametrize("scope", ["shared", "global"])
@pytest.mark.parametrize("mask", ["branch", "choice"])
def test_what_a_mask_leaves_out_is_not_read(scope, mask):
    @run(zeros(128), threads=64, pass_configs=BY_HAND)
    def result(Out):
        cells = T.alloc_shared(128, T.int32) if scope == "shared" else Out
        t, held = T.get_thread_binding(), T.alloc_local(4, T.int32)
        T.fill(cells, 1)
        T.sync_threads()
        for i in T.vectorized(4):
            at = t % 32 * 4 + i
            if mask == "choice":
                held[i] = T.if_then_else(i % 2 == t // 32, cells[at], 0) + 1
            elif i % 2 == t // 32:
                held[i] = cells[at] + 1
        for i in T.serial(t // 32, 4, 2):
            cells[t % 32 * 4 + i] = held[i]
        T.sync_threads()
        if scope == "shared":
            T.copy(cells, Out)

    assert (result == 2).all()


@pytest.mark.parametrize("order", ["acq_rel", "seq_cst", "relaxed"])
def test_the_last_block_may_sum_what_the_others_released(order):
    def body(Parts, Count, Out):
        t, b = T.get_thread_binding(), T.get_block_binding()
        ticket = T.alloc_shared(1, T.int32)
        Parts[b, t] = b + t  # <-
        T.sync_threads()
        if t == 0:
            ticket[0] = T.atomic_add(Count[0], 1, memory_order=order, return_prev=True)
        T.sync_threads()
        if ticket[0] == 5:
            for other in range(6):
                Out[t] += Parts[other, 63 - t]  # <-

    tensors = zeros(6, 64), zeros(1), zeros(64)
    if order == "relaxed":
        finding("race", body, *tensors, threads=64, blocks=6)
    else:
        assert_equal(run(*tensors, threads=64, blocks=6)(body), 15 + 6 * (63 - torch.arange(64)))


@pytest.mark.parametrize("scope", ["fragment", "shared", "global"])
@pytest.mark.parametrize(("rows", "columns", "threads"), [(64, 64, 128), (3, 2, 1), (128, 4, 32)])
def test_iterations_may_not_update_one_element(scope, rows, columns, threads):
    def body(X, Out):
        total = Out if scope == "global" else getattr(T, f"alloc_{scope}")(rows, T.float32)
        T.clear(total)
        for i, j in T.Parallel(rows, columns):
            total[i] += X[i, j]  # <-
        if scope != "global":
            T.copy(total, Out)

    text = finding("race", body, torch.ones(rows, columns), torch.zeros(rows), threads=threads)
    assert len(re.findall(r"iteration \(\d+, \d+\)", text)) >= 2


def test_a_certain_race_is_a_remark_on_every_target():
    @T.prim_func
    def kernel(X: T.Tensor((8, 8)), Out: T.Tensor(8)):
        with T.Kernel(1):
            for i, j in T.Parallel(8, 8):
                Out[i] += X[i, j]

    [remark] = tilewright.compile(kernel).remarks
    assert "race" in remark and "`j`" in remark and "`Out`" in remark


@pytest.mark.parametrize("threads", [1, 32])
def test_an_iteration_may_not_read_what_another_writes(threads):
    def body(X):
        for i in T.Parallel(7):
            X[i + 1] = X[i]  # <-

    finding("race", body, torch.arange(8), threads=threads)


@pytest.mark.parametrize("threads", [1, 64])
def test_a_scatter_races_only_where_it_stores_different_values(threads):
    def body(Index, X, Out):
        for i in T.Parallel(40):
            Out[Index[i]] = X[i]  # <-

    index = torch.arange(40, dtype=torch.int32)
    index[30], index[4], index[5] = 11, -1, -1
    assert_equal(
        run(index, index * 2, zeros(40), threads=threads)(body)[11:13], torch.tensor([22, 24])
    )
    text = finding("race", body, index, torch.arange(40), zeros(40), threads=threads)
    assert "`C[11]`" in text and "(11)" in text and "(30)" in text


def test_iterations_may_store_one_value_and_read_it_back():
    x = small(16, 8)

    @run(x, torch.zeros(16, 8), threads=64)
    def result(X, Out):
        first = T.alloc_shared(16, T.float32)
        for i, j in T.Parallel(16, 8):
            first[i] = X[i, 0]
            Out[i, j] = X[i, j] + first[i]

    assert_equal(result, x + x[:, :1])


@pytest.mark.parametrize("scope", ["shared", "local", "fragment"])
def test_an_unwritten_value_is_traced_to_its_buffer(scope):
    def body(Out):
        cells = getattr(T, f"alloc_{scope}")(8, T.float32)
        for i in range(7):
            cells[i] = i
        Out[0] = T.exp(cells[7]) + 1  # <-

    text = finding("undefined", body, torch.zeros(1))
    assert "`A[0]`" in text and ("`cells[7]`" if scope == "shared" else "`cells`") in text


@pytest.mark.parametrize("target", ["sim:sm_90a", "sim:sm_80"])
def test_an_accumulator_that_was_not_cleared(target, monkeypatch):
    def body(X, Out):
        tile, acc = T.alloc_shared((64, 64), T.float16), T.alloc_fragment((64, 64), T.float32)
        T.copy(X, tile)
        T.gemm(tile, tile, acc)
        T.copy(acc, Out)  # <-

    monkeypatch.setenv("TILEWRIGHT_TARGET", target)
    x = small(64, 64, dtype=torch.float16)
    assert "`acc` is allocated" in finding("undefined", body, x, torch.zeros(64, 64), threads=128)


def test_an_unwritten_address_or_branch():
    def as_address(Out):
        cell = T.alloc_shared(1, T.int32)
        tile = T.alloc_shared(4, T.int32)
        tile[cell[0]] = 1  # <-

    def as_branch(Out):
        cell = T.alloc_shared(1, T.int32)
        if cell[0] > 0:  # <-
            Out[0] = 1

    assert "`cell[0]`" in finding("undefined", as_address, zeros(1))
    assert "`cell[0]`" in finding("undefined", as_branch, zeros(1))


def test_outputs_and_workspaces_start_unwritten():
    def build(reach, accumulate=False):
        @T.prim_func
        def kernel(Out: T.Tensor(8, T.int32)):
            work = T.alloc_global(8, T.int32)
            with T.Kernel(1, threads=32):
                tile = T.alloc_shared(8, T.int32)
                T.fill(tile[0:6], 3)
                T.copy(tile, work)
            with T.Kernel(1, threads=32):
                for i in T.Parallel(reach):
                    if accumulate:
                        T.atomic_add(Out[i], work[i])  # <-
                    else:
                        Out[i] = work[i]  # <-

        return tilewright.compile(kernel, out_idx=0)

    assert build(6)()[:6].tolist() == [3] * 6
    with fails(r"undefined value(.|\n)*`work\[6\]`", tilewright.CheckError):
        build(7)()
    with fails(r"undefined value.*`Out\[0\]`", tilewright.CheckError):
        build(6, accumulate=True)()


@pytest.mark.parametrize("scope", ["shared", "fragment"])
@pytest.mark.parametrize(("rows", "columns", "index"), [(65, 64, r"64, \d+"), (64, 65, r"\d+, 64")])
def test_an_index_past_a_tile_is_reported_as_it_was_written(scope, rows, columns, index):
    def body(Out):
        tile = getattr(T, f"alloc_{scope}")((64, 64), T.int32)
        T.clear(tile)
        for i, j in T.Parallel(rows, columns):
            Out[i, j] = tile[i, j]  # <-

    text = finding("bounds", body, zeros(rows, columns), threads=128)
    assert re.search(rf"`tile\[{index}\]` is outside its shape, \(64, 64\)", text)


def test_a_gemm_on_a_slice_past_its_tile():
    def body(X, Which, Out):
        tiles, acc = T.alloc_shared((2, 64, 64), T.float16), T.alloc_fragment((64, 64), T.float32)
        T.copy(X, tiles)
        T.gemm(tiles[0, :, :], tiles[Which[0], :, :], acc, clear_accum=True)  # <-
        T.copy(acc, Out)

    tensors = small(2, 64, 64, dtype=torch.float16), zeros(1) + 2, torch.zeros(64, 64)
    assert "`tiles[2, " in finding("bounds", body, *tensors, threads=128)


@pytest.mark.parametrize(("threads", "reaching"), [(32, 20), (128, 64), (96, 32)])
@pytest.mark.parametrize("later_barrier", [False, True])
def test_a_barrier_that_some_threads_skip(threads, reaching, later_barrier):
    def body(Out):
        if T.get_thread_binding() < reaching:
            T.sync_threads()  # <-
        if later_barrier:
            T.sync_threads()
        Out[0] = 1

    text = finding("divergence", body, zeros(1), threads=threads)
    assert max(map(int, re.findall(r"thread (\d+)", text))) >= reaching


def test_threads_that_have_returned_are_not_awaited():
    @run(zeros(40), threads=128)
    def result(Out):
        tile = T.alloc_shared(128, T.int32)
        t = T.get_thread_binding()
        tile[t] = t
        if t >= 40:
            T.thread_return()
        T.sync_threads()
        Out[t] = tile[127 - t]

    assert_equal(result, 127 - torch.arange(40))


def racy_and_unwritten(Out):
    tile = T.alloc_shared(2, T.int32)
    Out[0] = T.get_thread_binding()
    Out[1] = tile[0]


@pytest.mark.parametrize(
    ("setting", "raised", "warned"),
    [
        ("error", "race", []),
        ("race=off", "undefined", []),
        ("race=warn", "undefined", ["race"]),
        ("warn", None, ["race", "undefined value"]),
        ("off,undefined=warn", None, ["undefined value"]),
        ("off", None, []),
    ],
)
def test_each_kind_can_be_a_warning_or_off(setting, raised, warned, monkeypatch, capfd):
    monkeypatch.setenv("TILEWRIGHT_CHECK", setting)
    kind = None
    try:
        run(zeros(2), threads=64)(racy_and_unwritten)
    except tilewright.CheckError as error:
        kind = error.kind
    assert kind == raised
    assert sorted(re.findall(r"py:\d+: warning: ([a-z ]+):", capfd.readouterr().err)) == warned


@pytest.mark.parametrize(
    ("name", "value"), [("CHECK", "races=off"), ("CHECK", "race"), ("SCHEDULE", "often")]
)
def test_a_mistaken_setting_is_refused(name, value, monkeypatch):
    monkeypatch.setenv(f"TILEWRIGHT_{name}", value)
    with pytest.raises(tilewright.Error, match=f"TILEWRIGHT_{name}.*{value}"):
        run(zeros(2))(racy_and_unwritten)


def test_a_seed_decides_the_schedule(monkeypatch):
    def order_under(seed):
        monkeypatch.setenv("TILEWRIGHT_SCHEDULE", str(seed))

        @run(zeros(1), zeros(8), threads=128, blocks=2)
        def order(Count, Out):
            if T.get_lane_idx() == 0:
                place = T.atomic_add(Count[0], 1, return_prev=True)
                Out[place] = T.get_block_binding() * 4 + T.get_warp_idx()

        return tuple(order.tolist())

    orders = [order_under(seed) for seed in (1, 2, 3, 4, 1)]
    assert orders[0] == orders[-1] and len(set(orders)) == 4
    assert all(sorted(order) == list(range(8)) for order in orders)

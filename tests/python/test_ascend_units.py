"""The Ascend dialect's blocks: sequential code, units, flags, memories and arguments."""

import pytest
import torch

import tilewright
import tilewright.language as T
from harness import assert_equal, fails, ints, run_on_npu, small, zeros


def test_scalar_statements_run_once(target):
    @run_on_npu(ints(3, 1, 3, 0, 3, 1), zeros(2, 7), blocks=2)
    def out(cid, vid, Keys, Out):
        counts, total = T.alloc_ub(4, "int32"), T.alloc_var("int32")
        T.clear(counts)
        for i in T.serial(6):
            counts[Keys[i]] += 1
        for i in T.Parallel(4):
            total += counts[i] * i
        Out[cid, 4] = total
        Out[cid, 4] += 100
        while counts[3] > 1:
            counts[3] -= 1
            Out[cid, 5] += 1
        Out[cid, 6] = T.atomic_max(Out[cid, 6], 5, return_prev=True) + 7
        T.copy(counts, Out[cid, 0])

    assert out.tolist() == [[1, 2, 0, 1, 111, 2, 7]] * 2


def test_a_block_reads_back_its_own_stores(target):
    a = small(64, 64, dtype=torch.float16)

    @run_on_npu(a, torch.empty(3, 64, 64, dtype=torch.float16), blocks=3)
    def out(cid, vid, A, Out):
        tile, total = T.alloc_shared((64, 64), "float16"), T.alloc_fragment((64, 64), "float32")
        T.copy(A, tile)
        for _ in T.Pipelined(2, num_stages=2):
            T.gemm(tile, tile, total, initC=True, b_transpose=True)
            T.vmax(total, -2, total)
            T.vmin(total, 2, total)
            T.copy(total, Out[cid, 0, 0])
            T.copy(Out[cid, 0, 0], tile)

    square = lambda x: (x @ x.T).clamp(-2, 2)  # noqa: E731
    assert_equal(out, square(square(a.float())).expand(3, 64, 64))


def test_units_pass_tiles_back_and_forth(target):
    x = small(3, 32, 32, dtype=torch.float16)

    @run_on_npu(x, torch.zeros(3, 32, 32), x.clone(), blocks=3)
    def out(cid, vid, X, Sums, Work):
        top = vid * 16
        with T.Scope("Cube"):
            a, b = T.alloc_L1((32, 32), "float16"), T.alloc_L1((32, 32), "float16")
            c = T.alloc_L0C((32, 32), "float32")
            T.load_nd2nz(X[cid, 0, 0], b)
            for step in T.serial(3):
                if step > 0:
                    T.sync_block_wait(step - 1)
                T.load_nd2nz(Work[cid, 0, 0], a)
                T.gemm(a, b, c, initC=True)
                with T.rs("PIPE_FIX"):
                    T.store_fixpipe(c, Sums[cid, 0, 0], enable_nz2nd=True)
                    T.sync_block_set(0)
        with T.Scope("Vector"):
            half = T.alloc_ub((16, 32), "float32")
            for step in T.serial(3):
                T.sync_block_wait(0)
                T.copy(Sums[cid, top, 0], half)
                T.vclamp(half, half, -2, 2)
                T.copy(half, Work[cid, top, 0])
                T.sync_block_set(step)

    y = x.float()
    for _ in range(3):
        y = (y @ x.float()).clamp(-2, 2)
    assert_equal(out, y)


def test_scopes_in_a_loop_have_buffers_of_their_own(target):
    @run_on_npu(zeros(20), zeros(2, 20))
    def out(cid, vid, Work, Out):
        total = T.alloc_ub(1, "int32")
        T.fill(total, 100 * vid)
        for step in T.serial(20):
            with T.Scope("Vector"):
                T.sync_block_wait(5)
                total[0] += Work[step]
                Out[vid, step] = total[0]
            with T.Scope("Cube"):
                total[0] += 1
                Work[step] = total[0]
                T.sync_block_set(5)

    sums = torch.arange(1, 21).cumsum(0)
    assert_equal(out, torch.stack([sums, sums + 100]))


def test_a_name_that_one_scope_rebinds_keeps_its_value_in_the_next(sim):
    @run_on_npu(zeros(2, 3), blocks=2)
    def out(cid, vid, Out):
        start, step = 10 * cid, 1
        with T.Scope("Cube"):
            start = start + 100
            start, step = start + 100, 5
            Out[cid, 0] = start + step
        with T.Scope("Vector"):
            start += step + vid
            Out[cid, 1 + vid] = start

    assert out.tolist() == [[205, 1, 2], [215, 11, 12]]


@pytest.mark.parametrize("scoped", [False, True])
def test_buffers_may_exceed_shared_memory(target, scoped, remarks):
    a, b = small(144, 512, dtype=torch.float16), small(264, 512, dtype=torch.float16)

    @T.macro
    def multiply(A, B, C):
        left, right = T.alloc_L1(A.shape, A.dtype), T.alloc_L1(B.shape, B.dtype)
        total = T.alloc_L0C((144, 264), "float32")
        T.copy(A, left)
        T.copy(B, right)
        T.gemm(left, right, total, initC=True, b_transpose=True)
        T.copy(total, C)

    @T.macro
    def add_rows(C, Out, row):
        whole, sums = T.alloc_ub((144, 264), "float32"), T.alloc_ub((1, 264), "float32")
        T.copy(C, whole)
        T.reduce_sum(whole, sums, dim=0)
        T.copy(sums, Out[row, 0])

    @run_on_npu(a, b, torch.empty(144, 264), torch.zeros(2, 264))
    def out(cid, vid, A, B, C, Out):
        if scoped:
            with T.Scope("Cube"):
                multiply(A, B, C)
                T.sync_block_set(0)
            with T.Scope("Vector"):
                T.sync_block_wait(0)
                add_rows(C, Out, vid)
        else:
            multiply(A, B, C)
            add_rows(C, Out, vid)

    assert_equal(out[: 1 + scoped], (a.float() @ b.float().T).sum(0).expand(1 + scoped, -1))
    assert any("is kept in global memory" in remark for remark in remarks) == (target != "cpu")
    [crowded] = [remark for remark in remarks if "Ascend" in remark]
    assert "in L0C take 152064 bytes, but an Ascend A2 or A3 has 128 KiB" in crowded


def test_many_blocks_share_the_scratch_and_start_with_clear_flags(target):
    @run_on_npu(zeros(300), zeros(300, 2), blocks=300)
    def out(cid, vid, Work, Out):
        with T.Scope("Cube"):
            large = T.alloc_L1(60000, "int32")
            large[cid] = cid
            Work[cid] = large[cid] + 1
            T.sync_block_set(0)
            T.sync_block_set(0)
        with T.Scope("Vector"):
            T.sync_block_wait(0)
            Out[cid, vid] = Work[cid]

    assert_equal(out, torch.arange(1, 301)[:, None].expand(300, 2))


def test_unwritten_rows_may_pass_through_a_workspace(target):
    x = small(3, 8)

    @run_on_npu(x, torch.zeros(4, 8), torch.zeros(3, 8, dtype=torch.int8))
    def out(cid, vid, X, Work, Out):
        a, b = T.alloc_ub((4, 8), "float32"), T.alloc_ub((4, 8), "int8")
        T.copy(X[0, 0], a, size=[3, 8])
        T.vabs(a, a)
        T.copy(a, Work)
        T.copy(Work, a)
        T.vcast(a, b, round_mode="round")
        T.copy(b[0:3, :], Out)

    assert_equal(out, x.abs())


def test_the_simulator_reports_a_read_without_its_flag(sim):
    with fails(
        "vector unit . .*the cube unit|the cube unit .*vector unit", tilewright.CheckError
    ) as caught:

        @run_on_npu(zeros(2), zeros(2))
        def out(cid, vid, Work, Out):
            with T.Scope("Cube"):
                for step in T.serial(2):
                    Work[step] = step + 1
                    T.sync_block_set(0)
            with T.Scope("Vector"):
                T.sync_block_wait(0)
                Out[vid] = Work[1]  # <-

    assert caught.value.kind == "race"


def test_units_without_flags_race(sim):
    with fails("race", tilewright.CheckError):

        @run_on_npu(zeros(1), zeros(2))
        def out(cid, vid, Work, Out):
            with T.Scope("Cube"):
                Work[0] = 1
            with T.Scope("Vector"):
                Out[vid] = Work[0]  # <-


@pytest.mark.parametrize("name", ["sim", "cpu"])
def test_a_flag_that_only_one_vector_unit_sets_is_a_deadlock(name, monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_TARGET", name)
    notes = "the cube unit waits for flag 7 from vector unit 1\n(.|\n)*vector unit 1 has ended"
    with fails(notes if name == "sim" else "deadlock", tilewright.CheckError):

        @run_on_npu(zeros(1))
        def out(cid, vid, Out):
            with T.Scope("Cube"):
                T.sync_block_wait(7)  # <-
                Out[0] = 1
            with T.Scope("Vector"):
                if vid == 0:
                    T.sync_block_set(7)


def shift_rows(cid, vid, X):
    row = T.alloc_ub((1, 64), "int32")
    T.copy(X[cid + 1, 0], row)  # <-
    T.copy(row, X[cid, 0])  # <-


def test_blocks_that_meet_run_in_order_on_the_cpu(monkeypatch, programs, remarks):
    monkeypatch.setenv("TILEWRIGHT_TARGET", "cpu")
    x = torch.arange(5001 * 64, dtype=torch.int32).view(-1, 64)
    assert_equal(run_on_npu(x.clone(), blocks=5000)(shift_rows)[:-1], x[1:])
    assert ["one after another" in remark for remark in remarks] == [True]


def test_the_simulator_reports_blocks_that_meet(sim):
    with fails("race", tilewright.CheckError):
        run_on_npu(torch.arange(3 * 64, dtype=torch.int32).view(3, 64), blocks=2)(shift_rows)


def test_blocks_with_separate_parts_stay_parallel(monkeypatch, programs, remarks):
    monkeypatch.setenv("TILEWRIGHT_TARGET", "cpu")
    x = small(2, 10, 24)

    @run_on_npu(x.clone(), blocks=2 * 3 * 3)
    def out(cid, vid, X):
        tile, batch, top, left = (
            T.alloc_ub((4, 8), "float32"),
            cid // 9,
            cid // 3 % 3 * 4,
            cid % 3 * 8,
        )
        T.copy(X[batch, top, left], tile, size=[T.min(4, 10 - top), 8])
        T.vadd(tile, 1, tile)
        T.copy(tile, X[batch, top, left])

    assert_equal(out, x + 1)
    assert remarks == []


def test_a_tensor_may_have_any_shape_of_the_right_size(target):
    rows = T.dynamic("rows")

    @T.prim_func
    def scale(X: T.Tensor((rows, 4)), By: T.Tensor((rows, 1)), Y: T.Tensor((rows, 4))):
        with T.Kernel(rows, is_npu=True) as (cid, _):
            T.vmul(X[cid, :], By[cid, 0], Y[cid, :])

    kernel = tilewright.compile(scale, out_idx=-1, target="npuir")
    x, by = small(2, 3, 4), small(6)
    for given in (by, by.view(2, 3), by.view(1, 6, 1)):
        assert_equal(kernel(x, given), x.view(6, 4) * by[:, None])
    with pytest.raises(tilewright.ArgumentError, match=r"`By` must have shape .rows = 6, 1."):
        kernel(x, small(7, 1))
    with pytest.raises(tilewright.ArgumentError, match="`X` must have 2 dimensions"):
        kernel(x.transpose(0, 1), by)
    with pytest.raises(tilewright.ArgumentError, match="`X` must have"):
        kernel(small(7), by)


@pytest.mark.parametrize(
    ("last", "given"), [((1,), (2, 5)), ((4, 8), (2, 5, 32)), ((6,), (2, 5, 2, 3))]
)
def test_known_extents_are_matched_before_dynamic_ones(sim, last, given):
    b, n = T.dynamic("b, n")
    T.int32 = "int32"

    @T.prim_func
    def sizes(X: T.Tensor((b, n, *last)), Out: T.Tensor(2, "int32")):
        with T.Kernel(1, is_npu=True):
            Out[0], Out[1] = T.int32(b), n

    assert tilewright.compile(sizes, out_idx=-1)(torch.empty(given)).tolist() == [2, 5]


def test_the_tile_program_shows_units_memories_and_flags():
    @T.prim_func
    def kernel(X: T.Tensor(8)):
        with T.Kernel(1, is_npu=True):
            with T.Scope("Cube"):
                T.copy(X, T.alloc_L0A(8, "float32"))
                T.sync_block_set(3)
            with T.Scope("Vector"):
                T.sync_block_wait(3)

    for text in ("cube unit:", "vector units:", "in L0A", "set_flag(3)", "wait_flag(3)"):
        assert text in str(kernel)


def test_what_units_cannot_share_is_refused(sim):
    with fails("`a` is read in one kind of scope"):

        @run_on_npu(zeros(1))
        def shares_a_buffer(cid, vid, Out):
            a = T.alloc_ub(1, "int32")
            with T.Scope("Cube"):
                a[0] = 1
            with T.Scope("Vector"):
                T.copy(a, Out)  # <-

    with fails("written outside the scopes"):

        @run_on_npu(zeros(1))
        def stores_outside(cid, vid, Out):
            T.atomic_add(Out[0], 1)  # <-
            with T.Scope("Vector"):
                T.pipe_barrier("PIPE_V")

    with fails("there is no flag 256"):

        @run_on_npu()
        def has_a_large_flag(cid, vid):
            with T.Scope("Cube"):
                T.sync_block_set(256)  # <-

    with fails("cannot be inside another"):

        @run_on_npu()
        def nests(cid, vid):
            with T.Scope("Cube"), T.Scope("Vector"):  # <-
                pass


@pytest.mark.parametrize("stages", [0, 2])
def test_a_load_stays_between_its_flags(target, stages):
    @run_on_npu(torch.zeros(2, 256), torch.zeros(2, 3, 256))
    def out(cid, vid, Work, Out):
        with T.Scope("Cube"):
            for step in T.serial(3):
                T.fill(Work, step + 1)
                T.sync_block_set(0)
                T.sync_block_wait(1)
            T.clear(Work)
        with T.Scope("Vector"):
            row = T.alloc_ub(256, "float32")
            for step in T.Pipelined(3, num_stages=stages):
                T.sync_block_wait(0)
                T.copy(Work[vid, 0], row)
                T.sync_block_set(1)
                T.copy(row, Out[vid, step, 0])

    assert_equal(out, torch.arange(1, 4)[:, None].expand(2, 3, 256))


def test_a_load_ends_before_the_flag_after_it(target):
    @run_on_npu(torch.ones(2, 256), torch.zeros(2, 256))
    def out(cid, vid, Work, Out):
        with T.Scope("Cube"):
            T.sync_block_wait(0)
            T.clear(Work)
        with T.Scope("Vector"):
            row = T.alloc_ub(256, "float32")
            T.copy(Work[vid, 0], row)
            T.sync_block_set(0)
            T.copy(row, Out[vid, 0])

    assert_equal(out, torch.ones(2, 256))

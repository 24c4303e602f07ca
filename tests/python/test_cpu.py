"""What only target `cpu` has: its compiler, its threads, and what it leaves to the simulator."""

import os
import platform
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import tilewright
import tilewright.language as T
from harness import assert_equal, fails, ints, run, small, zeros
from tilewright import CheckError, CompileError, ops

PROGRAMS = Path(__file__).parent / "programs"


@pytest.fixture
def cpu(monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_TARGET", "cpu")


def doubler(dtype=T.float32, target="cpu"):
    n = T.dynamic("n")

    @T.prim_func
    def double(X: T.Tensor(n, dtype), Y: T.Tensor(n, dtype)):
        with T.Kernel(T.ceildiv(n, 4096)) as block:
            for i in T.Parallel(4096):
                Y[block * 4096 + i] = X[block * 4096 + i] * 2

    return tilewright.compile(double, target=target)


def assert_doubles(kernel, count=100_000):
    x, y = small(count), torch.empty(count)
    kernel(x, y)
    assert_equal(y, 2 * x)


def test_tensors_on_the_host_run_there_by_default(remarks, programs):
    kernel = doubler(target=None)
    assert_doubles(kernel)
    assert remarks == [] and not kernel.target.startswith("sim")


def test_a_second_compile_finds_the_library(monkeypatch, tmp_path):
    monkeypatch.setenv("TILEWRIGHT_CACHE", str(tmp_path))
    first, second = doubler(), doubler()
    assert (first.report.cached, second.report.cached) == (False, True)
    assert_doubles(second)


@pytest.mark.parametrize("compiler", ["gcc", "clang"])
def test_either_compiler(compiler, monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_CC", compiler)
    assert_doubles(doubler())


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the variants are those of x86")
@pytest.mark.parametrize("compiler", ["gcc", "clang"])
@pytest.mark.parametrize("variant", ["avx2", "avx512_bf16"])
def test_either_compiler_takes_the_instructions_for_each_type(compiler, variant, monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_CC", compiler)
    names = "int8 int16 int32 float16 bfloat16 float32 float64 float8_e4m3fn float8_e5m2"
    n = T.dynamic("n")
    for dtype in [getattr(T, name) for name in names.split()]:

        @T.prim_func
        def mixture(X: T.Tensor((4, n), dtype), Y: T.Tensor((4, n), dtype)):
            with T.Kernel(1):
                for row, length in enumerate([4, 8, 16, 4096]):
                    for i in T.Parallel(length):
                        x = T.cast(X[row, i], T.float32)
                        Y[row, i] = T.max(T.sqrt(x), T.round(x)) * x + 1

        assert tilewright.compile(mixture, target=f"cpu:{variant}").target == f"cpu:{variant}"


def test_with_no_c_compiler_the_simulator_steps_in(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("TILEWRIGHT_CC", raising=False)
    kernel = doubler()
    [remark] = kernel.remarks
    assert "no C compiler" in remark and "install gcc or clang" in remark
    assert_doubles(kernel, 5000)


def test_with_no_c_compiler_the_operators_still_run():
    code = """
import torch
from tilewright import ops
x, weight = torch.ones(8, 256).bfloat16(), ops.prepare_weight(torch.ones(512, 256))
print(ops.linear(x, weight).unique().item())
"""
    variables = {"PATH": "/nowhere", "PYTHONPATH": os.pathsep.join(sys.path)}
    variables["LD_LIBRARY_PATH"] = os.environ.get("LD_LIBRARY_PATH", "")
    printed = subprocess.check_output([sys.executable, "-c", code], env=variables, timeout=100)
    assert printed == b"256.0\n"


@pytest.mark.parametrize(
    ("compiler", "message"), [("no-such-cc", "which is no program"), ("false", "failed to compile")]
)
def test_a_compiler_that_does_not_work(compiler, message, monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_CC", compiler)
    with pytest.raises(CompileError, match=message):
        doubler()


def test_a_variant_that_this_processor_lacks():
    other = "cpu:avx2" if "neon" in doubler().target else "cpu:neon"
    with pytest.raises(tilewright.Error, match=r"cannot run\n(.*\n)*hint: .*`cpu`"):
        assert_doubles(doubler(target=other))
    with pytest.raises(CompileError, match=r"no target `cpu:avx3`(.|\n)*avx512"):
        doubler(target="cpu:avx3")


def test_several_callers(monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_THREADS", "3")
    with ThreadPoolExecutor(4) as callers:
        list(callers.map(assert_doubles, [doubler()] * 40))


def test_a_child_of_fork_runs_kernels(monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_THREADS", "3")
    command = [sys.executable, PROGRAMS / "forking.py"]
    assert subprocess.check_output(command, text=True, timeout=100) == "done\n"


def test_the_callers_floating_point_mode_changes_nothing():
    x, y = torch.full((64,), 2.0**-140), torch.empty(64)
    kernel = doubler()
    assert torch.set_flush_denormal(True)
    try:
        kernel(x, y)
        assert (x * 2).view(torch.int32).eq(0).all()
    finally:
        torch.set_flush_denormal(False)
    assert_equal(y, 2 * x)


@pytest.mark.parametrize("dtype", [torch.int8, torch.bfloat16, torch.float32])
@pytest.mark.parametrize("offset", [0, 1])
def test_a_result_too_large_for_the_caches(dtype, offset):
    count = (33 << 20) // dtype.itemsize + 5
    x, y = small(count, dtype=dtype), torch.zeros(count + 2, dtype=dtype)
    doubler(dtype)(x, y[offset : offset + count])
    assert torch.equal(y[offset : offset + count], 2 * x) and y[-1] == 0


@pytest.mark.parametrize("dtype", [torch.int8, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("length", [32, 40, 88, 125, 264])
def test_rows_that_end_within_four_vectors(cpu, dtype, length):
    x = small(3, length)
    y, sums = torch.zeros(3, length + 1, dtype=dtype), zeros(3)

    @run(x, y, sums, blocks=3)
    def _(X, Y, Sums):
        row, total = T.alloc_fragment(length, T.float32), T.alloc_fragment(1, T.float32)
        T.copy(X[T.get_block_binding(), :], row)
        T.reduce_sum(row, total, dim=0)
        Sums[T.get_block_binding()] = total[0]
        for i in T.Parallel(length):
            Y[T.get_block_binding(), i] = row[i] * 2

    assert_equal(sums, x.sum(1))
    assert_equal(y, torch.nn.functional.pad(2 * x, (0, 1)).to(dtype))


def test_an_assertion_names_its_line(cpu):
    with fails("assertion failed: too large", CheckError):

        @run(ints(*range(64)), blocks=64)
        def _(X):
            T.device_assert(X[T.get_block_binding()] != 40, "too large")  # <-


def test_roles_that_wait_for_nothing_are_a_deadlock(cpu):
    with fails("deadlock", CheckError):

        @run(zeros(1), threads=256)
        def _(X):
            never = T.alloc_barrier(128)
            with T.ws(0):
                T.mbarrier_wait_parity(never[0], 0)  # <-
            with T.ws(1):
                X[0] = 1


def test_a_wait_between_blocks_is_left_to_the_simulator(cpu, remarks, programs):
    @run(zeros(2), blocks=2)
    def flags(X):
        if T.get_block_binding() == 0:
            T.atomic_add(X[0], 1)
        else:
            while T.atomic_add(X[0], 0, return_prev=True) == 0:
                pass
            X[1] = 7

    assert flags.tolist() == [1, 7]
    [remark] = remarks
    assert f"{os.path.basename(__file__)}:" in remark and "runs on the simulator" in remark


def test_arguments_may_overlap(target):
    x = small(65, 64)
    expected = torch.cat([x[:1], x[:-1]])

    @run(x[:-1], x[1:], threads=128)
    def _(X, Y):
        tile = T.alloc_shared((64, 64), T.float32)
        T.copy(X, tile)
        T.sync_threads()
        T.copy(tile, Y)

    assert_equal(x, expected)


def test_a_loop_reads_its_results_under_another_name(target):
    x = zeros(100)

    @run(x, x)
    def _(X, Y):
        for i in T.serial(99):
            Y[i + 1] = X[i] + 1

    assert x.tolist() == list(range(100))


def test_a_pointer_may_lead_to_an_argument(target):
    x = small(64)
    expected = x.flip(0)

    @run(torch.tensor([x.data_ptr()]), x, threads=64)
    def _(P, X):
        same, tile = T.make_tensor(P[0], (64,), T.float32), T.alloc_shared(64, T.float32)
        for i in T.Parallel(64):
            tile[i] = same[63 - i]
        T.sync_threads()
        T.copy(tile, X)

    assert_equal(x, expected)


@pytest.mark.needs_simulator
def test_a_barrier_joins_the_sides_of_a_branch(target):
    x = small(128)

    @run(x, torch.zeros(128), threads=128)
    def result(X, Y):
        t, tile = T.get_thread_binding(), T.alloc_shared(128, T.float32)
        if t // 32 % 2 == 0:
            T.sync_threads(1, 128)
            Y[t] = tile[127 - t]
        else:
            tile[t] = X[t]
            T.sync_threads(1, 128)

    assert_equal(result, x.flip(0) * (torch.arange(128) // 32 % 2 == 0))


@pytest.mark.needs_simulator
def test_warps_of_two_roles_meet_in_pairs(target):
    x = small(256)

    @run(x, torch.zeros(256), threads=256)
    def result(X, Y):
        t, tile = T.get_thread_binding(), T.alloc_shared(256, T.float32)
        if t < 128:
            tile[t] = X[t]
            T.sync_threads(1 + t // 32, 64)
            Y[t] = tile[t + 128]
        else:
            tile[t] = X[t]
            T.sync_threads(t // 32 - 3, 64)
            Y[t] = tile[t - 128]

    assert_equal(result, x.roll(128))


@pytest.mark.needs_simulator
def test_warpgroups_take_turns_in_one_code(target):
    @run(zeros(128), threads=256)
    def result(Y):
        t, turns = T.get_thread_binding(), T.alloc_barrier([128, 128])
        group = t // 128
        for i in T.serial(2):
            T.mbarrier_wait_parity(turns[group], i ^ (1 - group))
            Y[t % 128] = Y[t % 128] * 10 + group + 1
            T.mbarrier_arrive(turns[1 - group])

    assert (result == 1212).all()


@pytest.mark.needs_simulator
def test_a_block_waits_for_each_flag_in_turn(target):
    @run(zeros(4), zeros(4), blocks=4)
    def result(F, Y):
        block, seen = T.get_block_binding(), T.alloc_var(T.int32)
        T.atomic_add(F[block], 1)
        while seen < 4:
            if T.atomic_load(F[seen], memory_order="acquire") != 0:
                seen += 1
        Y[block] = seen

    assert result.tolist() == [4] * 4


def test_every_thread_does_some_work_between_two_roles(target):
    @run(zeros(1), zeros(384), threads=384)
    def result(N, Y):
        t, ready, own = T.get_thread_binding(), T.alloc_barrier(128), T.alloc_var(T.int32)
        if t < 128:
            T.mbarrier_wait_parity(ready[0], 0)
            own = 5
        own += 1
        T.sync_warp()
        T.atomic_add(N[0], 1)
        if t >= 256:
            own *= 3
            T.mbarrier_arrive(ready[0])
        Y[t] = own

    assert result.tolist() == [6] * 128 + [1] * 128 + [3] * 128


@pytest.mark.parametrize("rows", [1, 300])
def test_no_operator_is_left_to_the_simulator(cpu, rows):
    x, w, v = torch.randn(rows, 384).bfloat16(), torch.randn(200, 384), torch.randn(384)
    stack, logits = torch.randn(2, 256, 384), torch.randn(rows, 64)
    down, counts = torch.randn(2, 384, 128), torch.tensor([rows, 0])
    shares, slots = torch.rand(rows, 2), torch.randint(2, (rows, 2), dtype=torch.int32)

    def prepared(weight):
        formats = ("fp8_block", "fp8_tensor", "int8", "ternary", "int4", "mxfp4", "nvfp4")
        return [ops.prepare_weight(weight, name) for name in formats]

    q, lse = x.view(1, rows, 6, 64), torch.zeros(1, rows, 6)
    calls = {
        "attention": lambda f: (
            f(q, q, q),
            f(q, q, q, key_lengths=counts[:1], page_table=slots[:1]),
        ),
        "attention_backward": lambda f: f(q, q, q, q, q, lse, sinks=v[:6]),
        "combine": lambda f: f(x, slots, shares),
        "grouped_linear": lambda f: [f(x, each, counts) for each in prepared(stack)],
        "latent_attention": lambda f: f(q, q[:, :, 0], 32),
        "layer_norm": lambda f: f(x, v, v),
        "layer_norm_backward": lambda f: f(x, x, v),
        "linear": lambda f: [f(x, each) for each in (*prepared(w), ops.quantize(w))],
        "matmul": lambda f: (f(x.float(), w, transpose_b=True), f(x, w.T.bfloat16().contiguous())),
        "moe": lambda f: f(x, ops.prepare_weight(stack), ops.prepare_weight(down), shares, slots),
        "permute": lambda f: f(x, slots, 2),
        "prepare_weight": lambda f: f(w),
        "quantize": lambda f: [f(x, code) for code in ("e4m3", "e2m1", "int8")],
        "quantize_in_place": lambda f: f(x),
        "rms_norm": lambda f: f(x, v),
        "rms_norm_backward": lambda f: f(x, x, v),
        "rms_norm_quantize": lambda f: f(x, v),
        "route": lambda f: (f(logits, 4), f(logits, 4, "sigmoid", groups=4, top_groups=2)),
        "sparse_attention": lambda f: f(q, q[:, :, 0], slots[None], 64),
        "sparse_attention_backward": lambda f: f(q, q, q[:, :, 0], slots[None], q, lse),
        "sparse_decode": lambda f: f(q, q[:, :, 0], slots[None], 64),
        "embedding": lambda f: f(slots, w),
        "rope": lambda f: f(q, slots[:, 0], v[:32]),
        "sample": lambda f: (f(logits, temperature=0), f(logits, shares[:, 0], top_k=4, top_p=0.5)),
        "swiglu": lambda f: f(x, x),
        "write_cache": lambda f: f(w, slots[:, 0], x),
        "swiglu_quantize": lambda f: f(x),
        "index_scores": lambda f: [
            f(ops.quantize(q[0], code), ops.quantize(logits, code), lse[0], ends=slots[:, 0])
            for code in ("e4m3", "e2m1")
        ],
        "top_k": lambda f: f(logits, 4, ends=slots[:, 0]),
    }
    s, mixes, split = x.view(rows, 4, 96), logits[:, :24], (v[:3], v[:24])
    y, mixing = s[:, 0], (logits[:, :4], logits[:, :16].view(rows, 4, 4))
    gate, conv = (s, s, y, w[:4, :96], w[:4, :96]), (v[:96], v[:96], w[:4, :96])
    calls |= {
        "engram_conv": lambda f: f(s, s, s, *conv),
        "engram_conv_backward": lambda f: f(s, s, s, s, *conv),
        "engram_decode": lambda f: f(y, y, s, *[w[:96, :96].bfloat16()] * 2, *conv),
        "engram_gate": lambda f: f(*gate),
        "engram_gate_backward": lambda f: f(s, *gate),
        "hc_split_sinkhorn": lambda f: f(mixes, *split),
        "hc_split_sinkhorn_backward": lambda f: f(mixing[0], *mixing, mixes, *split),
        "mhc_post": lambda f: f(y, s, *mixing),
        "mhc_post_backward": lambda f: f(s, y, s, *mixing),
        "mhc_pre": lambda f: f(s, w[:24], *split),
        "mhc_pre_backward": lambda f: f(y, s, w[:24], *split, mixes),
    }
    assert set(ops.__all__) - set(calls) == {"PreparedWeight", "precompile"}
    assert ops.precompile(lambda: [call(getattr(ops, name)) for name, call in calls.items()]) == []

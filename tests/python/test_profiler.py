"""The profiler and the helpers for tests."""

import math

import pytest
import torch

import tilewright
import tilewright.language as T
from tilewright import TensorSupplyType, layout, profiler, testing


def make_add():
    @T.prim_func
    def add(A: T.Tensor(512, "float16"), B: T.Tensor(512, "int8"), C: T.Tensor(512, "float32")):
        with T.Kernel(1):
            for i in T.Parallel(512):
                C[i] = T.float32(A[i]) + B[i]

    return tilewright.compile(add, out_idx=2)


def test_the_profiler_checks_and_times_a_kernel(target):
    kernel = make_add()
    measure = kernel.get_profiler()
    measure.assert_allclose(lambda a, b: a.float() + b, atol=0, rtol=0, max_mismatched_ratio=0)
    with pytest.raises(AssertionError, match="elements differ"):
        measure.assert_allclose(lambda a, b: a.float() - b)
    assert measure.func is kernel and measure.run_once().shape == (512,)
    assert measure.do_bench(warmup=1, rep=1) > 0
    assert measure.do_bench(torch.add, warmup=1, rep=1, backend="cudagraph") > 0
    low, high = measure.do_bench(warmup=1, rep=1, quantiles=[0.2, 0.8])
    assert 0 < low <= high


def test_the_profiler_compares_runs_and_takes_a_check_of_the_callers(sim):
    kernel, seen = make_add(), []
    assert kernel.kernel_source == kernel.get_kernel_source()
    measure = kernel.get_profiler()
    measure.assert_consistent(2)
    measure.manual_assert_close(lambda a, b: 7, manual_check_prog=lambda *both: seen.extend(both))
    assert seen[0][0].shape == (512,) and seen[1] == [7]
    measure.func = lambda *inputs: torch.rand(4)
    measure.func.params, measure.func.out_idx = kernel.params, kernel.out_idx
    with pytest.raises(AssertionError, match="a later run has"):
        measure.assert_consistent()


def test_on_the_simulator_a_benchmark_runs_once(sim):
    calls = []
    assert profiler.do_bench(lambda: calls.append(1)) > 0 and calls == [1]


def test_supplied_tensors(sim):
    floats, integers, _ = make_add().params

    def supply(kind, param):
        return profiler.get_tensor_supply(kind)(param)

    uniform = supply(TensorSupplyType.Auto, floats)
    assert uniform.dtype == torch.float16 and -1 <= uniform.min() < -0.9 < 0.9 < uniform.max() <= 1
    assert supply(TensorSupplyType.Auto, integers).unique().tolist() == [-2, -1, 0, 1, 2]
    assert supply(TensorSupplyType.Normal, floats).mean() == pytest.approx(-1, abs=0.2)
    assert supply(TensorSupplyType.Randn, floats).mean() == pytest.approx(0, abs=0.2)
    assert supply(TensorSupplyType.One, floats).all()
    assert not supply(TensorSupplyType.Zero, floats).any()


def test_a_share_of_the_elements_may_differ():
    a = torch.cat([torch.zeros(999), torch.tensor([math.nan])])
    b = a.clone()
    b[3] = 1
    testing.torch_assert_close(a, b)
    b[4] = 1
    with pytest.raises(AssertionError, match=r"2 of 1000 .* at \(3,\)"):
        testing.torch_assert_close(a, b)
    with pytest.raises(AssertionError, match="shapes"):
        testing.torch_assert_close(a, a[:, None])


def test_skip_marks_follow_the_target(monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_TARGET", "sim:sm_86")
    assert not testing.requires_cuda_compute_version_ge(8, 6).args[0]
    assert testing.requires_cuda_compute_version(9).args[0]
    assert testing.requires_package("no_such_package").args[0]


@pytest.mark.parametrize("row_size", [16, 32, 64, 96, 128])
def test_the_swizzle_permutes_each_row_and_spreads_a_column_over_the_banks(row_size):
    def column(i, j):
        return layout.get_swizzle_layout(i, j, row_size, "float16")[1]

    for i in range(8):
        assert sorted(column(i, j) for j in range(row_size)) == list(range(row_size))
    assert len({(i * row_size + column(i, 0)) // 8 % 8 for i in range(8)}) == 8

"""`jit` in both styles, `compile`, and the caches."""

from __future__ import annotations

import copy
import dataclasses
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import tilewright
import tilewright.language as T
from harness import assert_equal, fails, small


def filler(value, n=8, dtype="float32"):
    """`dtype` is named only by a string annotation, so no closure holds it."""

    @T.prim_func
    def fill(Y: T.Tensor((n,), dtype)):
        with T.Kernel(1, threads=32):
            T.fill(Y, value)

    return fill


def normalise(X, floor: T.float32, keep_sign: bool = True, rows=4):
    R, C = T.const("R C")
    X: T.Tensor[(R, C), T.float32]
    Y, Peak = T.empty((R, C)), T.empty(R, dtype=T.float32)
    with T.Kernel(T.ceildiv(R, rows)) as block:
        x, peak = T.alloc_fragment((rows, C), T.float32), T.alloc_fragment(rows, T.float32)
        T.copy(X[block * rows, 0], x)
        T.fill(peak, floor)
        T.reduce_absmax(x, peak, dim=1, clear=False)
        for i, j in T.Parallel(rows, C):
            Y[block * rows + i, j] = (x[i, j] if keep_sign else T.abs(x[i, j])) / peak[i]
        T.copy(peak, Peak[block * rows])
    return Y, Peak


def test_an_eager_function_compiles_once_for_each_set_of_constants(target, programs):
    function = tilewright.jit(normalise)
    for shape, floor, keep_sign in [((5, 9), 0.5, True), ((5, 9), 4, True), ((3, 40), 1, False)]:
        x = small(*shape)
        y, peak = function(x, floor, keep_sign=keep_sign)
        assert_equal(peak, x.abs().amax(1).clamp(min=floor))
        assert_equal(y, (x if keep_sign else x.abs()) / peak[:, None])
    assert len(programs) == 2


def test_an_eager_function_gives_its_kernel(sim):
    function, x = tilewright.jit(normalise), small(6, 7)
    kernel = function.compile(R=6, C=7, rows=2)
    assert kernel is function.compile(x, rows=2) and kernel.out_idx == [2, 3]
    assert (kernel(x, 8)[1] == 8).all()
    assert (tilewright.compile(function.get_tir(x))(x, 9)[1] == 9).all()
    assert "__global__" in function.get_kernel_source(R=6, C=7)
    first, second = function.par_compile([{"R": 6, "C": 7, "rows": 2}, (x, 0, False)])
    assert first is kernel and second is not kernel
    with fails("needs the size `C`"):
        function.compile(R=6)  # <-
    with fails("no parameter or `T.const` size named `K`"):
        function.compile(R=6, C=7, K=1)  # <-
    with pytest.raises(tilewright.ArgumentError, match="`X` must be a tensor of rank 2"):
        function(x[0], 1)
    with fails("floor", tilewright.ArgumentError):
        function(x)  # <-


def test_a_constant_may_be_a_stride_or_count_packed_elements(sim):
    @tilewright.jit
    def sizes(X):
        rows, columns, pitch = T.const("rows, columns, pitch")
        X: T.StridedTensor((rows, columns), (pitch, 1), T.int4)
        Y = T.empty(3, "int32")
        with T.Kernel(1, threads=1):
            Y[0], Y[1], Y[2] = rows, columns, pitch
        return Y

    assert sizes(torch.zeros(3, 16, dtype=torch.int8)[:, :4]).tolist() == [3, 8, 32]


def test_mistakes_in_an_eager_function(sim):
    @tilewright.jit
    def scaled_size(X):
        n = T.const("n")  # <-
        X: T.Tensor(2 * n, "float32")

    @tilewright.jit  # <-
    def forgets_output():
        Y = T.empty(4)
        with T.Kernel(1):
            T.clear(Y)

    @tilewright.jit  # <-
    def returns_input(X: T.Tensor(4)):
        with T.Kernel(1):
            T.clear(X)
        return X

    @tilewright.jit
    def too_early(X):
        n = X.shape[0]  # <-
        X: T.Tensor(n)

    with fails("`n` must appear alone"):
        scaled_size(torch.zeros(4))
    with fails("does not return the buffer `Y`"):
        forgets_output()
    with fails("returns the buffer `X`"):
        returns_input(torch.zeros(4))
    with fails("`X` is used before"):
        too_early(torch.zeros(4))
    with pytest.raises(tilewright.CompileError, match="takes no `out_idx`"):
        tilewright.jit(out_idx=0)(normalise)(torch.zeros(1, 1), 1)


def test_a_lazy_function_keeps_a_kernel_for_each_value(sim):
    @dataclasses.dataclass(frozen=True)
    class Settings:
        n: int

    @tilewright.jit(out_idx=[0], execution_backend="cython", compile_flags=["-O3"])
    def make(values, settings, extra=None):
        return filler(sum(values), settings.n, extra["type"] if extra else "float32")

    kernel = make([1, 2], Settings(3))
    assert kernel().tolist() == [3, 3, 3] and isinstance(kernel, tilewright.JITKernel)
    assert make([1, 2], Settings(3)) is kernel
    assert make([1.0, 2], Settings(3)) is not kernel
    assert make([1, 2], Settings(3), extra={"type": T.int8})().dtype == torch.int8


def test_outputs_come_back_in_the_order_of_out_idx(sim):
    @T.prim_func
    def split(Low: T.Tensor(1, "int32"), x: T.int32, High: T.Tensor(1, "int32")):
        with T.Kernel(1, threads=1):
            High[0], Low[0] = x // 10, x % 10

    assert [t.item() for t in tilewright.compile(split, out_idx=[-1, 0])(42)] == [4, 2]
    for out_idx, pattern in [(3, "has 3 parameters"), (1, "not a tensor"), ([0, -3], "twice")]:
        with fails(pattern):
            tilewright.compile(split, out_idx)  # <-


def test_mistakes_in_using_jit_and_compile(sim):
    with fails("no option `outputs`"):
        tilewright.jit(outputs=1)  # <-
    with fails("made by @T.prim_func"):
        tilewright.compile(filler)  # <-
    with fails("'metal' is not supported"):
        tilewright.compile(filler(1), target="metal")  # <-
    with fails("is not compiled"):
        filler(1)(torch.zeros(8))  # <-


@pytest.mark.parametrize(
    ("spelling", "target"),
    [("cuda -arch=sm_80", "cuda:sm_80"), ("cpu:scalar", "cpu:scalar"), ("sim:sm_80", "sim:sm_80")],
)
def test_targets(spelling, target, monkeypatch):
    assert tilewright.compile(filler(1), target=spelling).target == target
    monkeypatch.setenv("TILEWRIGHT_TARGET", "sim:sm_86")
    assert tilewright.compile(filler(1), target=spelling).target == "sim:sm_86"


def test_the_disk_cache_is_keyed_on_content(tmp_path, monkeypatch):
    def is_cached(value, target="cuda:sm_90a", **options):
        return tilewright.compile(filler(value), target=target, **options).report.cached

    monkeypatch.setenv("TILEWRIGHT_CACHE", str(tmp_path))
    assert [is_cached(1), is_cached(1), is_cached(2)] == [False, True, False]
    assert not is_cached(1, "cuda:sm_80")

    for entry in tmp_path.rglob("*"):
        if entry.is_file():
            entry.write_bytes(entry.read_bytes()[:-10])
    assert [is_cached(1), is_cached(1)] == [False, True]


def test_a_file_that_is_edited_and_run_again_is_read_again(sim, tmp_path):
    file = tmp_path / "edited.py"
    for dtype in ("int8", "float16"):
        file.write_text(
            f"def clear(X):\n    X: T.Tensor(1, {dtype!r})\n    with T.Kernel(1): T.clear(X)\n"
        )
        namespace = {"T": T}
        exec(compile(file.read_text(), file, "exec", dont_inherit=True), namespace)
        assert tilewright.jit(namespace["clear"]).get_tir().params[0].dtype == dtype


def test_threads_trace_compile_and_launch_at_once(target):
    def fill(value):
        return tilewright.compile(filler(value), out_idx=0)()[0].item()

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(fill, range(8))) == list(range(8))


def test_a_slow_form_is_a_remark_with_its_line(sim):
    @T.prim_func
    def shuffle(Order: T.Tensor(256, "int32")):
        with T.Kernel(1):
            tile = T.alloc_fragment(256, "int32")
            T.copy(Order, tile)
            for i in T.Parallel(256):
                Order[i] = tile[tile[i]]

    remarks = tilewright.compile(shuffle).remarks
    assert any("test_jit.py:" in remark and "`tile`" in remark for remark in remarks)
    assert tilewright.compile(filler(1)).remarks == []


def test_a_deep_copy_shares_functions_and_kernels():
    function = tilewright.jit(filler)
    held = [function, function(1.0), tilewright.autotune([{"n": 8}])(function)]
    assert all(a is b for a, b in zip(copy.deepcopy(held), held, strict=True))

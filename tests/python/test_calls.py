"""Passing tensors and scalars to a kernel."""

import numpy
import pytest
import torch

import tilewright
import tilewright.language as T
from harness import assert_equal, fails, small
from tilewright import ArgumentError


def make_scale(dtype="float16", out_idx=None, **options):
    rows = T.dynamic("rows")

    @T.prim_func
    def scale(
        X: T.Tensor((rows, 64), dtype),
        factor: T.int32,
        Y: T.Tensor((rows, 64), dtype),
    ):
        with T.Kernel(T.ceildiv(rows, 16)) as block:
            tile = T.alloc_shared((16, 64), dtype)
            T.copy(X[block * 16, 0], tile)
            for i, j in T.Parallel(16, 64):
                Y[block * 16 + i, j] = tile[i, j] * factor

    return tilewright.compile(scale, out_idx, **options)


def test_one_kernel_serves_every_size(target, programs):
    kernel = make_scale(out_idx=-1)
    for rows in (0, 1, 16, 50):
        x = small(rows, 64, dtype=torch.float16)
        assert_equal(kernel(x, 3), x * 3)
    assert len(programs) == 1


def test_a_misaligned_tensor_takes_the_general_variant(target):
    x, y = small(2, 20 * 64 + 1, dtype=torch.float16)
    make_scale()(x[1:].view(20, 64), 2, y[:-1].view(20, 64))
    assert_equal(y[:-1], x[1:] * 2)


def test_a_tensor_may_require_grad_and_a_kernel_may_serve_backward(target):
    kernel = make_scale("float32", -1)

    class Triple(torch.autograd.Function):
        forward = backward = staticmethod(lambda context, x: kernel(x.contiguous(), 3))

    x = torch.nn.Parameter(small(4, 64))
    Triple.apply(x).sum().backward()
    assert (x.grad == 3).all()


def test_a_tensor_of_no_dimensions(target):
    @tilewright.jit
    def increment(X: T.Tensor((), "int32")):
        with T.Kernel(1, threads=1):
            X[()] += 1

    x = torch.tensor(4).int()
    increment(x)
    assert x == 5


def test_scalars_of_every_kind(target):
    @tilewright.jit
    def record(a: T.float32, b: T.int64, c: T.bool, d: T.float16, e: T.uint8, blocks):
        blocks: T.int32
        Y = T.empty((blocks, 5), "float64")
        with T.Kernel(blocks, threads=1) as i:
            Y[i, 0], Y[i, 1], Y[i, 2], Y[i, 3], Y[i, 4] = a, b, c, d, e
        return Y

    result = record(2, -(2**40), True, numpy.float32(0.5), numpy.int64(200), torch.tensor(2))
    assert result.tolist() == [[2, -(2**40), 1, 0.5, 200]] * 2


@pytest.mark.parametrize(
    "view",
    [lambda x: x[:, :66], lambda x: x.T[3:19, 1:], lambda x: x[0].expand(9, 80), lambda x: x[::3]],
    ids=["padded", "transposed", "broadcast", "skipping"],
)
def test_declared_strides_are_honoured(target, view):
    @tilewright.jit
    def dense(X):
        m, n, row, column = T.dynamic("m, n, row, column")
        X: T.StridedTensor[(m, n), (row, column), T.float16]
        Y = T.empty(m, n, dtype=T.float16)
        with T.Kernel(T.ceildiv(m, 16), T.ceildiv(n, 64)) as (i, j):
            tile = T.alloc_shared((16, 64), T.float16)
            T.copy(X[i * 16, j * 64], tile)
            T.copy(tile, Y[i * 16, j * 64])
        return Y

    x = view(torch.randn(24, 80).half())
    assert_equal(dense(x), x)


def test_a_store_to_a_row_that_ends_inside_16_bytes_spares_its_neighbours(target):
    @tilewright.jit
    def fill(Y: T.StridedTensor((64, 66), (80, 1), "float16")):
        with T.Kernel(2) as block:
            tile = T.alloc_shared((64, 64), "float16")
            T.fill(tile, 1)
            T.copy(tile, Y[0, block * 64])

    y = torch.zeros(64, 80).half()
    fill(y[:, :66])
    assert (y[:, :66] == 1).all() and (y[:, 66:] == 0).all()


@pytest.mark.parametrize("dynamic", [False, True])
def test_offsets_beyond_32_bits(target, dynamic):
    rows, width = T.dynamic("rows") if dynamic else 70_001, 32_768

    @tilewright.jit
    def mark(Table: T.Tensor((rows, width), "int8"), row: T.int32):
        with T.Kernel(1):
            for j in T.Parallel(128):
                Table[row, j] = j

    table = torch.empty(70_001, width, dtype=torch.int8)  # Only the pages touched take memory.
    table[70_000] = 0
    mark(table, 70_000)
    assert table[70_000, :129].tolist() == [*range(128), 0]


def test_a_size_is_solved_from_an_expression(target):
    @tilewright.jit
    def differences(Offsets):
        n = T.dynamic("n")
        Offsets: T.Tensor(n + 1, "int32")
        Lengths, Halves = T.empty(n, "int32"), T.empty(T.ceildiv(n, 2), "int32")
        with T.Kernel(1):
            for i in T.Parallel(n):
                Lengths[i] = Offsets[i + 1] - Offsets[i]
            T.fill(Halves, n)
        return Halves, Lengths

    halves, lengths = differences(torch.tensor([0, 2, 7, 8]).int())
    assert (halves.tolist(), lengths.tolist()) == ([3, 3], [2, 5, 1])


def test_a_workspace_carries_values_between_launches(target):
    @tilewright.jit
    def reverse(X):
        n = T.dynamic("n")
        X: T.Tensor(n, "float32")
        Copy = T.alloc_global(n, "float32")
        with T.Kernel(n, threads=1) as i:
            Copy[i] = X[i]
        with T.Kernel(n, threads=1) as i:
            X[i] = Copy[n - 1 - i]

    x = torch.arange(9.0)
    reverse(x)
    assert x.tolist() == list(range(8, -1, -1))


def test_a_tensor_that_is_never_touched_may_be_none(target):
    @tilewright.jit
    def shift(X, Bias, use_bias):
        n, unbound = T.const("n"), T.dynamic("unbound")
        Bias: T.Tensor((n, unbound), "float32")
        X: T.Tensor(n, "float32")
        with T.Kernel(1):
            for i in T.Parallel(n):
                X[i] += Bias[i, 0] if use_bias else 1

    x = torch.zeros(3)
    shift(x, None, False)
    shift(x, torch.full((3, 2), 5.0), True)
    assert x.tolist() == [6] * 3
    with pytest.raises(ArgumentError, match="`Bias`"):
        shift(x, None, True)


def test_numpy_arrays_are_used_in_place_and_outputs_follow_them(sim):
    x = numpy.arange(128, dtype=numpy.float32).reshape(2, 64)
    y = numpy.zeros_like(x)
    make_scale("float32")(x, 2, y)
    x.flags.writeable = False
    made = make_scale("float32", 2)(x, 2)
    assert isinstance(made, numpy.ndarray) and (made == 2 * x).all() and (y == made).all()
    with pytest.raises(ArgumentError, match="`Y` is read-only"):
        make_scale("float32")(y, 2, x)


def test_numpy_arrays_of_bfloat16(sim):
    bfloat16 = pytest.importorskip("ml_dtypes").bfloat16
    made = make_scale("bfloat16", 2)(numpy.full((1, 64), 1.5, bfloat16), 2)
    assert made.dtype == bfloat16 and (made == 3).all()


def half(*shape):
    return torch.zeros(shape, dtype=torch.float16)


@pytest.mark.parametrize(
    ("arguments", "pattern"),
    [
        (lambda: (half(4, 64), 1), r"takes 3 arguments \(X, factor, Y\), but was given 2"),
        (lambda: (half(4, 64).float(), 1, half(4, 64)), "`X`.*float16.*float32"),
        (lambda: (half(4, 64).cfloat(), 1, half(4, 64)), "`X`.*float16.*complex64"),
        (lambda: (half(256), 1, half(4, 64)), "`X`"),
        (lambda: (half(4, 32), 1, half(4, 64)), "`X`.*32"),
        (lambda: (half(4, 64), 1, half(5, 64)), "`Y`.*5"),
        (lambda: (half(64, 4).T, 1, half(4, 64)), "`X`.*stride"),
        (lambda: (half(4, 64).to("meta"), 1, half(4, 64)), "`X`"),
        (lambda: (half(4, 64).to_sparse(), 1, half(4, 64)), "`X`"),
        (lambda: ([1, 2], 1, half(4, 64)), "`X` must be a tensor, but is a `list`"),
        (lambda: (None, 1, half(4, 64)), "`X`"),
        (lambda: (half(4, 64), "two", half(4, 64)), "`factor` must be a number"),
        (lambda: (half(4, 64), 1.5, half(4, 64)), "`factor`"),
        (lambda: (half(4, 64), 2**31, half(4, 64)), "`factor`"),
        (lambda: (half(4, 64), 2**70, half(4, 64)), "`factor`"),
    ],
)
def test_a_wrong_argument_is_named(sim, arguments, pattern):
    kernel = make_scale()
    with pytest.raises(ArgumentError, match=rf"(?s)^\S*test_calls.py:\d+: .*{pattern}"):
        kernel(*arguments())
    y = half(1, 64)
    kernel(y + 1, 2, y)
    assert (y == 2).all()


def test_the_stride_of_a_dimension_of_one_is_not_checked(sim):
    x = torch.ones(1, 100).half()[:, :64]
    assert (make_scale(out_idx=2)(x, 4) == 4).all()


def test_a_kernel_for_a_gpu_refuses_cpu_tensors():
    with pytest.raises(ArgumentError, match=r"`X`.*cpu"):
        make_scale(target="cuda")(half(4, 64), 1, half(4, 64))


def test_cpu_tensors_choose_the_simulator():
    x = torch.ones(3, 64).half()
    assert (make_scale(out_idx=2)(x, 4) == 4).all()


def test_an_assertion_on_sizes_refuses_the_call(sim):
    @tilewright.jit
    def clear_pairs(X):
        n = T.dynamic("n")
        X: T.Tensor(n, "int32")
        assert n % 2 == 0, "the length must be even"  # <-
        with T.Kernel(1):
            T.clear(X)

    with fails("the length must be even", ArgumentError):
        clear_pairs(torch.ones(3).int())


needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.mark.gpu
@needs_gpu
def test_a_launch_joins_the_current_stream():
    kernel, x = make_scale(out_idx=2), torch.zeros(64, 64, device="cuda").half()
    kernel(x, 1)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(100_000_000)
        x += 1
        assert (kernel(x, 2) == 2).all()


@pytest.mark.gpu
@needs_gpu
def test_a_launch_can_be_captured_in_a_graph():
    kernel, x = make_scale(out_idx=2), torch.zeros(64, 64, device="cuda").half()
    graph = torch.cuda.CUDAGraph()
    kernel(x, 1)
    with torch.cuda.graph(graph):
        y = kernel(kernel(x, 2), 3)
    x += 1
    graph.replay()
    assert (y == 6).all()


@pytest.mark.gpu
@needs_gpu
def test_tensors_on_two_devices_are_refused():
    with pytest.raises(ArgumentError, match="`Y`"):
        make_scale()(half(4, 64).cuda(), 1, half(4, 64))

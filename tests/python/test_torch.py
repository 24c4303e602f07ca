"""Kernels under `torch.compile`, in autograd functions and in CUDA graphs."""

import dataclasses
import enum
import sys

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

import tilewright
import tilewright.language as T
from conftest import HAS_GPU
from harness import assert_equal, small
from tilewright import targets

on_gpu = [pytest.mark.gpu, pytest.mark.skipif(not HAS_GPU, reason="needs a GPU")]


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=on_gpu)])
def device(request):
    torch.compiler.reset()
    return request.param


@pytest.fixture(params=[pytest.param("cuda", marks=on_gpu)])
def gpu():
    torch.compiler.reset()
    return "cuda"


def compiled(function, backend="aot_eager", **options):
    """The result counts its graphs in `.graphs.frame_count`."""
    counter = CompileCounterWithBackend(backend)
    result = torch.compile(function, backend=counter, fullgraph=True, **options)
    result.graphs = counter
    return result


@tilewright.jit(out_idx=-1)
def make_scale(columns, factor=2, dtype="float32"):
    rows = T.dynamic("rows")

    @T.prim_func
    def scale(X: T.Tensor((rows, columns), dtype), Y: T.Tensor((rows, columns), dtype)):
        with T.Kernel(rows, threads=32) as row:
            for j in T.Parallel(columns):
                Y[row, j] = X[row, j] * factor

    return scale


@tilewright.jit
def add_to(Y, X, Bias, factor: T.float32, shift: T.int32 = 0, biased=False):
    rows, columns = T.dynamic("rows"), T.const("columns")
    Y: T.StridedTensor((rows, columns), (T.dynamic("pitch"), 1), T.float32)
    X: T.Tensor((rows, columns), T.float32)
    Bias: T.Tensor(columns, T.float32)
    with T.Kernel(rows, threads=32) as row:
        for j in T.Parallel(columns):
            Y[row, j] += X[row, j] * factor + shift + (Bias[j] if biased else 0)


@tilewright.jit
def pair_sums(X, Count, threads=32):
    """Its sizes are expressions, and it updates one tensor and makes two."""
    n = T.dynamic("n")
    X: T.Tensor(2 * n + 1, T.float32)
    Count: T.Tensor(1, T.int32)
    Sums, Firsts = T.empty(n, T.float32), T.empty(T.ceildiv(n, 4), T.float16)
    with T.Kernel(1, threads=threads):
        for i in T.Parallel(n):
            Sums[i] = X[2 * i] + X[2 * i + 1]
            T.atomic_add(Count[0], 1)
            if i % 4 == 0:
                Firsts[i // 4] = X[2 * i]
    return Sums, Firsts


def test_a_kernel_object_serves_every_size_with_one_graph(device):
    kernel = make_scale(8)
    model = compiled(lambda x: kernel(kernel(x + 1)).sum(1), dynamic=True)
    for rows in (3, 5, 70):
        x = small(rows, 8).to(device)
        assert_equal(model(x), (4 * (x + 1)).sum(1))
    assert model.graphs.frame_count == 1


def test_another_kernel_object_gets_another_graph(device):
    model, x = compiled(lambda kernel, x: kernel(x)), small(3, 8).to(device)
    for factor in (2, 3, 2):
        assert_equal(model(make_scale(8, factor), x), factor * x)
    assert model.graphs.frame_count == 2


@pytest.mark.parametrize(
    "spell", [lambda x: x.dtype, lambda x: T.float16, lambda x: T.dtype(x.dtype)]
)
def test_a_lazy_function_is_called_inside_the_graph(device, spell):
    model = compiled(lambda x, f: make_scale(x.shape[1], f, dtype=spell(x))(x), dynamic=True)
    for rows, columns, factor in (3, 8, 2), (5, 8, 2), (5, 6, 2), (5, 6, -7):
        x = small(rows, columns, dtype=torch.float16).to(device)
        assert_equal(model(x, factor), factor * x)
    assert model.graphs.frame_count == 3
    assert_equal(model(x, 0.5), x / 2)


class Factor(enum.IntEnum):
    TWO = 2
    THREE = 3


@dataclasses.dataclass(frozen=True)
class Recipe:
    factor: Factor
    dtype: T.dtype


@tilewright.jit(out_idx=-1)
def make_from(recipes):
    return make_scale.func(8, int(recipes["first"][0].factor), recipes["first"][0].dtype)


def test_static_arguments_may_be_structured(device):
    model, x = compiled(lambda x, r: make_from({"first": [r]})(x)), small(3, 8).to(device)
    for factor in (Factor.TWO, Factor.THREE, Factor.TWO):
        assert_equal(model(x, Recipe(factor, T.float32)), int(factor) * x)
    assert model.graphs.frame_count == 2
    assert_equal(
        compiled(lambda x: make_from({"first": [Recipe(Factor.TWO, x.dtype)]})(x))(x), 2 * x
    )


def test_any_other_static_argument_breaks_the_graph(device):
    class Plain:
        factor, dtype = 5, "float32"

    def model(x, plain):
        return make_from({"first": [plain]})(x + 1)

    x = small(3, 8).to(device)
    with pytest.raises(RuntimeError, match="a `Plain` cannot select a kernel inside a graph"):
        compiled(model)(x, Plain())
    assert_equal(torch.compile(model, backend="aot_eager")(x, Plain()), 5 * (x + 1))


def test_an_eager_function_updates_a_view_in_place(device):
    def step(y, x, shift):
        before = y.sum()
        assert add_to(y[:, 2:], x, None, 3.0, shift=shift) is None
        add_to(y[:, 2:], x, x[0] + 1, factor=1, biased=True)
        return y.sum() - before

    model = compiled(step, dynamic=True)
    for rows, columns, shift in (3, 8, 4), (5, 8, 7), (5, 9, 2):
        x, y = small(rows, columns).to(device), torch.ones(rows, columns + 2, device=device)
        added = 4 * x + shift + x[0] + 1
        assert_equal(model(y, x, shift), added.sum())
        assert_equal(y, 1 + torch.nn.functional.pad(added, (2, 0)))
    assert model.graphs.frame_count == 2, "only `T.const` sizes are fixed in a graph"


@pytest.mark.parametrize(
    "backend", ["eager", "aot_eager", pytest.param("inductor", marks=pytest.mark.full)]
)
@pytest.mark.parametrize("tuned", [False, True])
def test_outputs_follow_the_sizes_of_the_inputs(device, backend, tuned):
    configs = [{"threads": 4096}, {"threads": 32}, {"threads": 64}]
    function = tilewright.autotune(configs, warmup=0, rep=1)(pair_sums) if tuned else pair_sums
    model = compiled(lambda x, count: function(x, count), backend, dynamic=True)
    count = torch.zeros(1, dtype=torch.int32, device=device)
    for n in (9, 12, 30):
        x = small(2 * n + 1).to(device)
        sums, firsts = model(x, count)
        assert_equal(sums, x[:-1].view(n, 2).sum(1))
        assert_equal(firsts, x[:-1:8])
        assert firsts.dtype == torch.float16
    assert (count.item(), model.graphs.frame_count) == (51, 1)


def test_a_tuned_lazy_function_is_called_inside_the_graph(device):
    tuned = tilewright.autotune([{"dtype": "nothing"}, {"dtype": "float32"}])(make_scale)
    x = small(3, 8).to(device)
    assert_equal(compiled(lambda x: tuned(8)(x))(x), 2 * x)


def test_packed_outputs_and_scalar_sizes(device):
    @tilewright.jit
    def ones(n: T.int32):
        Y = T.empty((n, 8), T.float4_e2m1fn)
        with T.Kernel(n, threads=32) as row:
            for j in T.Parallel(8):
                Y[row, j] = 1
        return Y

    device = targets.torch_device()
    model = compiled(lambda x: ones(len(x) + 1).view(torch.uint8), dynamic=True)
    for rows in (2, 5):
        assert_equal(model(torch.empty(rows)), torch.full((rows + 1, 4), 0x22, device=device))


class Triple(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.kernel = make_scale(x.shape[1], 3)
        return ctx.kernel(x)

    @staticmethod
    def backward(ctx, gradient):
        result = torch.zeros(gradient.shape, device=gradient.device)
        add_to(result, ctx.kernel(gradient.contiguous()), None, 1.0)
        return result


@pytest.mark.parametrize(
    "backend", [None, "aot_eager", pytest.param("inductor", marks=pytest.mark.full)]
)
def test_an_autograd_function(device, backend):
    def loss(x):
        return Triple.apply(x).square().sum()

    model = compiled(loss, backend, dynamic=True) if backend else loss
    for rows in (3, 5):
        x = small(rows, 8).to(device).requires_grad_()
        model(x).backward()
        assert_equal(x.grad, 18 * x.detach())


def test_a_bare_kernel_has_no_gradient_in_a_graph_either(device):
    x, kernel = small(3, 8).to(device).requires_grad_(), make_scale(8)
    compiled(lambda x: (kernel(x) * x).sum())(x).backward()
    assert_equal(x.grad, 2 * x.detach())


def test_a_function_that_torch_cannot_capture_whole(device):
    def model(x):
        for _ in range(2):
            torch._dynamo.graph_break()
            x = make_scale(8)(x)
            add_to(x, x.clone(), None, 1.0)
        return x

    x = small(3, 8).to(device)
    assert_equal(torch.compile(model, backend="aot_eager")(x), 16 * x)


def test_bad_calls_name_their_cause(device):
    @tilewright.jit
    def look(X: T.Tensor(4)):
        with T.Kernel(1, threads=1):
            T.device_assert(X[0] > 0)

    kernel, x = make_scale(8), small(3, 7).to(device)
    with pytest.raises(tilewright.ArgumentError, match=r"`X` must have shape"):
        compiled(lambda x: kernel(x))(x)
    with pytest.raises(RuntimeError, match="takes 1 arguments, but was given 2"):
        compiled(lambda x: kernel(x, x))(x)
    with pytest.raises(RuntimeError, match="writes to none of its tensors"):
        compiled(lambda x: look(x))(x[0, :4])


def test_a_warm_call_outside_a_graph_runs_no_python():
    kernel, x = make_scale(8), small(3, 8)
    tuned = tilewright.autotune([{"factor": 2}])(make_scale)(8)
    compiled(lambda x: kernel(x) + tuned(x))(x)
    kernel(x), tuned(x)
    called = []
    sys.setprofile(lambda frame, event, _: event == "call" and called.append(frame.f_code))
    try:
        kernel(x), tuned(x)
    finally:
        sys.setprofile(None)
    assert called == []


def test_a_cuda_graph_replays_a_training_step(gpu):
    x, y = small(64, 8).to(gpu).requires_grad_(), torch.zeros(64, 8, device=gpu)

    def step():
        (gradient,) = torch.autograd.grad(Triple.apply(x).square().sum(), x)
        add_to(y, gradient, None, 1.0)

    with torch.cuda.stream(torch.cuda.Stream()):
        step()
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()
    y.zero_()
    x.detach().copy_(small(64, 8))
    graph.replay()
    graph.replay()
    assert_equal(y, 36 * x.detach())


def test_inductor_and_its_cuda_graphs(gpu):
    kernel = make_scale(8)

    @torch.compile(fullgraph=True, mode="reduce-overhead")
    def model(x):
        y = kernel(x)
        add_to(y, x, None, 1.0)
        return kernel(y)

    for _ in range(4):
        x = small(64, 8).to(gpu)
        assert_equal(model(x), 6 * x)


def test_narrow_floats_of_a_torch_with_no_exchange_api():
    class Older(torch.Tensor):
        __dlpack_c_exchange_api__ = None

    x = torch.randn(3, 256).bfloat16()
    coded = tilewright.ops.quantize(x)
    older = tuple(part.as_subclass(Older) for part in coded)
    assert tilewright.tensors.export(older[0])[1] == "float8_e4m3fn"
    assert torch.equal(tilewright.ops.linear(x, older), tilewright.ops.linear(x, coded))

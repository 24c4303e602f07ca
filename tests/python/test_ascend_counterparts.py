"""The cases of the Ascend examples' elementwise kernels, products, norms, dense attention and
quantiser, at their own sizes, each through an operator or an example in the main dialect."""

import pytest
import torch

import references as ref
import tilewright.language as T
from attending import assert_attention, inputs
from harness import assert_equal, small
from test_examples import load
from tilewright import ops

HALF, INF, NAN = torch.float16, torch.inf, torch.nan


def halves(*shape):
    return torch.randn(shape).half()


def some_rows(count):
    """Enough to meet every tile of rows, at a different place in each."""
    return torch.arange(count - 1, -1, -13)


def assert_product(actual, a, b):
    rows = some_rows(len(a))
    ref.assert_product(actual[rows], a[rows], b.T)


def test_one_build_adds_vectors_of_any_length(target, programs):
    add = load("elementwise")["add_vectors"]()
    for length in (4096, 1001):
        a, b = torch.randn(length), torch.randn(length)
        assert torch.equal(add(a, b), a + b)
    assert len(programs) == 1


@pytest.mark.parametrize(
    "shapes", [[(512, 512)], [(128, 256), (256, 128), (77, 88)]], ids=["many_tiles", "three_shapes"]
)
def test_twenty_persistent_blocks_of_one_build_add_matrices(target, programs, shapes):
    add = load("elementwise")["add_matrices"](T.float16, blocks=20)
    for shape in shapes:
        a, b = halves(*shape), halves(*shape)
        assert torch.equal(add(a, b), a + b)
    assert len(programs) == 1


def test_large_float32_matrices_are_added(target):
    a, b = torch.randn(2, 1024, 1024)
    assert torch.equal(load("elementwise")["add_matrices"](T.float32)(a, b), a + b)


def test_a_row_is_broadcast(target):
    a, b = torch.randn(2, 256, 256)
    assert torch.equal(load("elementwise")["add_first_row"](256, 256)(a, b), a + b[0])


def test_five_expressions_are_fused(target):
    example, (a, b) = load("elementwise"), torch.randn(2, 4096)
    results = example["expressions"](4096)(a, b)
    assert torch.equal(results[0], a + b)
    torch.testing.assert_close(results, example["reference"](a, b), rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("which", ["exp2", "log2"])
def test_base_two_functions_and_their_special_cases(target, which):
    kernel = load("elementwise")["exp2_and_log2"](16, 16)
    x = halves(16, 16) if which == "exp2" else halves(16, 16).abs() + 0.01
    exact = getattr(x.double(), which)()
    ref.assert_rounded(kernel(x)[which == "log2"], exact, exact.abs() * 2**-21)
    x[0, :4] = torch.tensor([-INF, 16, 0, -1])
    expected = [0, INF, 1, 0.5] if which == "exp2" else [NAN, 4, -INF, NAN]
    assert_equal(kernel(x)[which == "log2"][0, :4], torch.tensor(expected))


@pytest.mark.parametrize("staged", [True, False])
@pytest.mark.parametrize("shape", [(1, 64), (256, 256)], ids=str)
def test_tiles_are_added_atomically(target, shape, staged):
    """With three slices, blocks meet at each address."""
    add_slices = load("atomic_add")["add_slices"]
    for a, b in [(torch.randn(1, *shape), torch.randn(shape)), (small(3, *shape), small(*shape))]:
        expected = b + a.sum(0)
        add_slices(len(a), *shape, staged=staged)(a, b)
        assert torch.equal(b, expected)


@pytest.mark.parametrize(("m", "n", "k"), [(1024, 1024, 1024), (1024, 512, 2048)])
def test_float16_product(hardware, m, n, k):
    a, b = halves(m, k), halves(k, n)
    assert_product(ops.matmul(a, b), a, b)


def test_one_build_multiplies_any_sizes(hardware, programs):
    matmul = load("dynamic_gemm")["matmul"](dtype=T.float16)
    for m, n, k in [(1024, 512, 2048), (512, 1024, 512), (512, 512, 1264)]:
        a, b = halves(m, k), halves(n, k)
        assert_product(matmul(a, b), a, b.T)
    assert len(programs) == 1


def test_int8_product_is_exact(hardware):
    a, b = torch.randint(-128, 128, (2, 1024, 1024), dtype=torch.int8)
    product = ops.matmul(a, b)
    assert product.dtype == torch.int32
    assert_equal(product, a.double() @ b.double())


def test_matrix_times_vector(target):
    w, x = halves(1024, 1024), halves(1024)
    ref.assert_product(load("gemv")["gemv"](1024, 1024)(w, x)[None], x[None], w)


@pytest.mark.parametrize("out_dtype", [T.float32, T.float16], ids=str)
def test_a_product_and_its_exponential(hardware, out_dtype):
    """Without the factor, a third of the exponentials overflow float16."""
    kernel = load("gemm_exp")["matmul_exp"](1024, 1024, 512, out_dtype)
    for factor in (1, 512**-0.25):
        a, b = halves(1024, 512) * factor, halves(512, 1024) * factor
        c, d = kernel(a, b)
        assert_product(c, a, b)
        torch.testing.assert_close(d, c.double().exp().to(d.dtype))


def test_rms_norm_without_a_weight(target):
    x = torch.randn(1024, 1024)
    exact = ref.norm(x, eps=1e-12)
    ref.assert_rounded(ops.rms_norm(x, None, 1e-12), exact, exact.abs() * 2**-19)


def test_layer_norm_of_a_large_matrix(hardware):
    x, weight, bias, rows = halves(4096, 4096), halves(4096), halves(4096), some_rows(4096)
    exact = ref.norm(x[rows], weight, bias, 1e-5, centred=True)
    ref.assert_rounded(ops.layer_norm(x, weight, bias, 1e-5)[rows], exact, 2**-17)


@pytest.mark.parametrize("length", [512, 4096])
def test_one_head_attends_without_a_mask(hardware, length):
    q, k, v = inputs(1, length, length, 1, 1, 128, HALF)
    out, lse = ops.attention(q, k, v, return_lse=True)
    assert_attention(out[0], lse[0], q[0], k[0], v[0], rows=some_rows(length))


def test_rows_are_quantised_to_int8_and_in_place(target):
    x = torch.randn(64, 32).bfloat16()
    values, factors = ref.quantize(x, "int8", 32, "fp32")
    codes, scales = ops.quantize(x, "int8")
    assert (codes.dtype, scales.dtype) == (torch.int8, torch.float32)
    assert_equal(codes, values)
    assert_equal(scales, factors)
    assert_equal(ops.quantize_in_place(x, "int8"), (values * factors).float().bfloat16())

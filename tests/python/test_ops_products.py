"""`matmul` and `linear`: every form of their kernels, and what is chosen for any size."""

import io

import pytest
import torch

import references as ref
from harness import assert_equal, assert_no_remarks, fails, sweep
from tilewright import ArgumentError, _core, ops

# Rows, columns, split, residents, and the height and width of a cluster.
TILINGS = [
    (8, 64, 1, 2, 1, 1),
    (128, 256, 1, 1, 1, 1),
    (64, 64, 3, 1, 1, 1),
    (64, 96, 1, 1, 2, 2),
    (128, 96, 1, 1, 2, 1),
    (128, 128, 1, 1, 1, 2),
    (128, 144, 1, 1, 2, 1),
    (192, 192, 1, 1, 2, 1),
    (192, 80, 1, 1, 1, 1),
    (32, 128, 2, 1, 1, 1),
    (16, 64, 4, 2, 1, 1),
    (48, 64, 1, 1, 1, 1),
    (64, 48, 1, 2, 1, 1),
    (64, 128, 1, 1, 1, 1),
    (64, 192, 1, 1, 1, 1),
    (128, 64, 2, 1, 1, 1),
    (128, 112, 1, 1, 1, 1),
    (128, 128, 1, 1, 1, 1),
    (128, 128, 2, 1, 1, 1),
    (128, 160, 1, 1, 1, 1),
    (128, 192, 1, 1, 1, 1),
    (128, 224, 1, 1, 1, 1),
]
SIZES = [(1, 256, 384), (7, 136, 208), (40, 576, 256), (130, 72, 1040), (3, 1, 16), (9, 35, 77)]


def each_tiling(quick, most_rows=128):
    params = [
        pytest.param(each, id=str(each), marks=[pytest.mark.full] * (number >= quick))
        for number, each in enumerate(TILINGS)
        if each[0] <= most_rows
    ]
    return pytest.mark.parametrize("tiling", params, indirect=True)


def checkpoint(n, k, scale_rows=128, scale_type=torch.float32):
    codes = (64 * torch.randn(n, k)).to(ref.E4M3)
    scales = ref.powers_of_two(-(-n // scale_rows), -(-k // 128), spread=6)
    if scale_type == torch.float32:
        scales *= 1 + torch.rand(scales.shape)
    return codes, scales.to(scale_type)


def assert_linear(actual, x, weight, **options):
    a = ref.dequantize(*(x if isinstance(x, tuple) else ref.quantize(x)))
    ref.assert_product(actual, a, ref.dequantize(*weight), fp8=True, **options)


@each_tiling(quick=4)
@pytest.mark.parametrize("by_group", [False, True])
def test_each_tiling_in_fp8(tiling, by_group, monkeypatch):
    m, n, k = tiling[0] * tiling[4] + tiling[0] // 3, 2 * tiling[1] + 24, 128 * 7 + 48
    x, weight = ops.quantize(ref.varied(m, k)), checkpoint(n, k)
    if by_group:  # As TMA can load them.
        x = x[0], torch.empty(8, 512).T[:m].copy_(x[1].float())
    prepared = ops.prepare_weight(weight, "fp8_block")
    assert_linear(ops.linear(x, prepared), x, weight)
    assert_no_remarks(lambda: ops.linear(x, prepared), monkeypatch)


@each_tiling(quick=4, most_rows=192)
@pytest.mark.parametrize("transpose_b", [False, True])
def test_each_tiling_in_bfloat16(tiling, transpose_b, monkeypatch):
    m, n, k = tiling[0] * tiling[4] + tiling[0] // 3, 2 * tiling[1] + 24, 64 * 5 + 24
    a, b = ref.varied(m, k), ref.varied(n, k)
    stored = b if transpose_b else b.T.contiguous()
    ref.assert_product(ops.matmul(a, stored, transpose_b=transpose_b), a, b)
    assert_no_remarks(lambda: ops.matmul(a, stored, transpose_b=transpose_b), monkeypatch)


@each_tiling(quick=1)
def test_a_long_product_takes_several_launches(tiling):
    _core.force_schedule((*tiling, 2, -1, 128))
    x, weight, bias = ref.varied(400, 512), checkpoint(72, 512), ref.varied(400, 72)
    for given in (x, ops.quantize(x)):
        assert_linear(ops.linear(given, weight, bias=bias), given, weight, bias=bias)


@sweep(
    quick=8,
    cases=48,
    sizes=SIZES,
    dtype=[torch.bfloat16, torch.float16, torch.float32],
    transpose_b=[False, True],
    bias=[None, "row", "matrix"],
    activation=list(ref.ACTIVATIONS),
    out=[None, torch.float32],
)
def test_matmul(target, sizes, dtype, transpose_b, bias, activation, out):
    m, n, k = sizes
    a, b = ref.varied(m, k, dtype, spread=2), ref.varied(n, k, dtype, spread=2)
    options = {"bias": bias and torch.randn((m, n)[bias == "row" :]), "activation": activation}
    stored = b if transpose_b else b.T.contiguous()
    result = ops.matmul(a, stored, transpose_b=transpose_b, out_dtype=out, **options)
    assert result.dtype == (out or dtype)
    ref.assert_product(result, a, b, **options)


def test_tf32_only_when_it_is_allowed(target):
    a, b = torch.full((40, 64), 1 + 2.0**-12), torch.ones(64, 24)
    assert (ops.matmul(a, b) == 64 + 2.0**-6).all()
    assert (ops.matmul(a, b, allow_tf32=True) == 64 + 2.0**-6 * target.startswith("cpu")).all()


def test_matmul_of_views_and_batches(target):
    a, b = ref.varied(48, 64), ref.varied(32, 64)
    ref.assert_product(ops.matmul(a, b.T), a, b)
    ref.assert_product(ops.matmul(a.T.contiguous().T, b[::2], transpose_b=True), a, b[::2])
    ref.assert_product(ops.matmul(a[:, 1:], b[:, 1:], transpose_b=True), a[:, 1:], b[:, 1:])
    assert torch.equal(ops.matmul(a.view(2, 24, 64), b.T), ops.matmul(a, b.T).view(2, 24, 32))


@pytest.mark.parametrize("sizes", [(0, 16, 128), (4, 0, 128), (4, 16, 0)], ids=str)
def test_nothing_to_multiply(target, sizes):
    m, n, k = sizes
    x, w, bias = ref.varied(m, k), ref.varied(n, k), torch.randn(n).bfloat16()
    assert_equal(ops.matmul(x, w, transpose_b=True, bias=bias), bias.expand(m, n))
    assert_equal(ops.linear(x, ops.prepare_weight(w, "fp8_block"), bias), bias.expand(m, n))


@pytest.mark.parametrize("sizes", SIZES, ids=str)
def test_linear(target, sizes):
    m, n, k = sizes
    x, w = ref.varied(m, k), ref.varied(n, k)
    prepared = ops.prepare_weight(w, "fp8_block")
    expected = ref.quantize(w, group_rows=128)
    assert_equal(prepared.codes, expected[0])
    assert_equal(prepared.scales, expected[1])
    result = ops.linear(x, prepared)
    assert result.dtype == torch.bfloat16
    assert_linear(result, x, expected)
    assert torch.equal(result, ops.linear(x, prepared))


@sweep(
    quick=6,
    cases=36,
    sizes=SIZES,
    scale=["ue8m0", "fp32"],
    by_columns=[False, True],
    scale_rows=[128, 1],
    scale_type=[torch.float32, ref.E8M0],
    prepared=[False, True],
    out=[None, torch.float32],
)
def test_linear_of_codes(target, sizes, scale, by_columns, scale_rows, scale_type, prepared, out):
    m, n, k = sizes
    codes, scales = ops.quantize(ref.varied(m, k), scale=scale)
    x = codes, scales.T.contiguous().T if by_columns else scales
    weight, bias = checkpoint(n, k, scale_rows, scale_type), torch.randn(m, n)
    given = ops.prepare_weight(weight, "fp8_block") if prepared else weight
    assert_linear(ops.linear(x, given, bias, out_dtype=out), x, weight, bias=bias)


@pytest.mark.parametrize("rows", [2, 6, 20])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_linear_quantises_as_quantize_does(target, rows, dtype):
    """An identity matrix shows each code times its scale."""
    x = ref.varied(rows, 384, dtype, spread=24)
    identity = ops.prepare_weight(torch.eye(384), "fp8_block")
    result = ops.linear(x, identity, out_dtype=torch.float32, amax_floor=1e-10)
    assert_equal(result, ref.dequantize(*ref.quantize(x, amax_floor=1e-10)))


@pytest.mark.parametrize("rows", [3, 20])
def test_a_nan_spoils_only_its_row(target, rows):
    x, weight = ref.varied(rows, 256), checkpoint(64, 256)
    x[1, 200] = torch.nan
    assert ops.linear(x, weight).isnan().sum(1).tolist() == [0, 64] + [0] * (rows - 2)


def test_a_prepared_weight_is_saved_and_loaded(sim):
    prepared, file = ops.prepare_weight(ref.varied(130, 200), "fp8_block"), io.BytesIO()
    torch.save(prepared.state_dict(), file)
    state = torch.load(io.BytesIO(file.getvalue()))
    assert state.keys() == {"version", "format", "columns", "codes", "scales", "extra"}
    assert state["version"] == 1
    torch.save(prepared, file := io.BytesIO())
    with torch.serialization.safe_globals([ops.PreparedWeight]):
        whole = torch.load(io.BytesIO(file.getvalue()))
    for loaded in (ops.PreparedWeight.from_state_dict(state), whole, prepared.to("cpu")):
        assert_equal(loaded.codes, prepared.codes)
        assert_equal(loaded.scales, prepared.scales)
    with fails("must be of version 1, not version 2", ArgumentError):
        ops.PreparedWeight.from_state_dict(state | {"version": 2})  # <-


def test_a_bias_of_one_row_may_have_leading_dimensions(sim):
    a, b, bias = ref.varied(3, 16), ref.varied(16, 24), torch.randn(24)
    assert_equal(ops.matmul(a, b, bias=bias[None]), ops.matmul(a, b, bias=bias))


def test_bad_arguments(sim):
    x, (codes, scales) = ref.varied(4, 256), checkpoint(384, 256)
    with fails(r"`b` must have shape \(256, 256\), K x N without `transpose_b`", ArgumentError):
        ops.matmul(x, x)  # <-
    with fails("`b` must be bfloat16, but is float32", ArgumentError):
        ops.matmul(x, x.float(), transpose_b=True)  # <-
    with fails('`activation` must be "relu", ', ArgumentError):
        ops.matmul(x, x, transpose_b=True, activation="tanh")  # <-
    with fails(r"\(3, 2\), for blocks of 128 x 128, or \(384, 2\) .* has \(2, 3\)", ArgumentError):
        ops.prepare_weight((codes, scales.T))  # <-
    with fails("needs its scales", ArgumentError):
        ops.prepare_weight(codes, "fp8_block")  # <-
    with fails('`format` must be "fp8_block", .* but is "fp9"', ArgumentError):
        ops.prepare_weight(x, "fp9")  # <-
    with fails("come from `prepare_weight`", ArgumentError):
        ops.PreparedWeight("int4", codes, scales)  # <-
    with fails("for this weight `x` must be float16", ArgumentError):
        ops.linear(x, x.half())  # <-
    with fails(r"`x` must have shape \(4, 256\), to match the weight's K", ArgumentError):
        ops.linear(x[:, :128], (codes, scales))  # <-
    with fails(r"`x_scales` must have shape \(4, 2\), one for each 128", ArgumentError):
        ops.linear(ops.quantize(x, group=64), (codes, scales))  # <-

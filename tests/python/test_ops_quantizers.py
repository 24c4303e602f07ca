"""The quantisers, bit for bit against a model in float64."""

import pytest
import torch

import references as ref
from harness import assert_equal, fails, sweep
from tilewright import ArgumentError, ops

SCHEMES = [
    ("e4m3", 128, "ue8m0", 1e-4),
    ("e4m3", 128, "ue8m0", 1e-10),
    ("e4m3", 64, "fp32", 1e-4),
    ("e4m3", 32, "pow2", 0.0),
    ("e2m1", 32, "ue8m0", 0.0),
    ("e2m1", 32, "fp32", 1e-4),
    ("int8", -1, "fp32", 1e-4),
    ("int8", 128, "ue8m0", 1e-4),
]
FLOATS = [torch.bfloat16, torch.float16, torch.float32]


def check(x, *scheme):
    codes, scales = ops.quantize(x, **ref.by_name(scheme))
    expected_codes, expected_scales = ref.quantize(x, *scheme)
    assert_equal(ref.values_of(scales), expected_scales)
    assert_equal(ref.values_of(codes), expected_codes)
    if scheme[0] != "int8":
        assert torch.equal(ref.values_of(codes).signbit(), x.signbit())


def every_finite_bfloat16():
    return torch.arange(0x7F80, dtype=torch.int16).view(torch.bfloat16)


@pytest.mark.parametrize("scheme", SCHEMES, ids=str)
def test_each_scheme(target, scheme):
    check(ref.varied(21, 384, spread=24), *scheme)


@sweep(
    quick=4,
    shape=[(1, 2), (3, 126), (5, 130), (17, 576), (2, 7168), (300, 36), (2, 40002)],
    scheme=[*SCHEMES, ("e4m3", 100, "fp32", 1.0), ("int8", 1, "fp32", 1e-4)],
    dtype=FLOATS,
)
def test_any_size_and_a_short_last_group(target, shape, scheme, dtype):
    check(ref.varied(*shape, dtype), *scheme)


@pytest.mark.parametrize("format", ref.LARGEST_CODES)
@pytest.mark.parametrize("scale", ["ue8m0", "fp32"])
def test_every_finite_bfloat16_as_a_maximum_and_as_a_code(target, format, scale):
    values = every_finite_bfloat16()
    top = torch.full_like(values, ref.LARGEST_CODES[format])
    below = values[(torch.arange(len(values)) - torch.randint(0, 1500, values.shape)).clamp(min=0)]
    x = torch.stack([values, -below, -values, below, top, values, top, -values], 1)
    check(x.view(-1, 256), format, 2, scale, 0.0)


@pytest.mark.parametrize("format", ref.LARGEST_CODES)
def test_both_sides_of_every_exponent_boundary(target, format):
    boundaries = (ref.LARGEST_CODES[format] * 2.0 ** torch.arange(-140, 120).double()).float()
    bits = boundaries.view(torch.int32)[:, None] + torch.arange(-2, 3, dtype=torch.int32)
    x = bits.view(torch.float32).view(-1, 1) * torch.tensor([1.0, -0.3])
    check(x, format, 2, "ue8m0", 0.0)


def test_known_scale_bytes_and_codes(target):
    tops = [0, 1, 1.75, 1.7578125, 448, 450, torch.finfo(torch.bfloat16).max]
    x = torch.tensor(tops, dtype=torch.bfloat16)[:, None].repeat(1, 128)
    codes, scales = ops.quantize(x, "e4m3", group=128, scale="ue8m0", amax_floor=1e-10)
    assert scales.view(torch.uint8).flatten().tolist() == [85, 119, 119, 120, 127, 128, 247]
    assert codes.view(torch.uint8)[:, 0].tolist() == [0, 0x78, 0x7E, 0x76, 0x7E, 0x76, 0x78]


@pytest.mark.parametrize(
    ("format", "code", "groups", "scale"),
    [
        ("e4m3", ref.E4M3, 2, ref.E8M0),
        ("e2m1", torch.float4_e2m1fn_x2, 8, ref.E8M0),
        ("int8", torch.int8, 1, torch.float32),
    ],
)
@pytest.mark.parametrize("leading", [(), (0,), (2, 3)], ids=str)
def test_the_usual_results_of_each_format(sim, format, code, groups, scale, leading):
    codes, scales = ops.quantize(torch.ones(*leading, 256), format)
    assert (codes.dtype, scales.dtype, scales.shape) == (code, scale, (*leading, groups))
    assert ref.values_of(codes).shape == (*leading, 256)


@pytest.mark.parametrize("scheme", SCHEMES[::2], ids=str)
@pytest.mark.parametrize("bad", [torch.nan, torch.inf, -torch.inf])
def test_a_value_that_is_not_finite_spoils_its_own_group(target, scheme, bad):
    x = ref.varied(3, 256)
    expected = ref.quantize(x, *scheme)[1]
    x[1, 5], expected[1, 0] = bad, torch.nan
    assert_equal(ref.values_of(ops.quantize(x, **ref.by_name(scheme))[1]), expected)


@pytest.mark.parametrize("view", ["columns", "unaligned", "transposed", "heads", "repeated"])
def test_views(target, view):
    whole = ref.varied(24, 256)
    x = {
        "columns": whole[::2, 64:192],
        "unaligned": whole[:, 3:133],
        "transposed": whole.T,
        "heads": whole.view(6, 4, 256).transpose(0, 1),
        "repeated": whole[:1].expand(5, 256),
    }[view]
    for got, expected in zip(ops.quantize(x), ops.quantize(x.contiguous()), strict=True):
        assert torch.equal(got.view(torch.uint8), expected.view(torch.uint8))


@pytest.mark.parametrize("scheme", SCHEMES[::2], ids=str)
def test_in_place_on_some_of_the_columns(target, scheme):
    x = ref.varied(9, 512)
    codes, scales = ref.quantize(x[:, :448], *scheme)
    group = 448 if scheme[1] == -1 else scheme[1]
    expected = x.clone()
    expected[:, :448] = (codes * ref.spread_over(scales, 1, group, codes.shape)).float()
    ops.quantize_in_place(x[:, :448], **ref.by_name(scheme))
    assert_equal(x, expected)


def assert_quantized(result, exact, format, group, scale, amax_floor):
    """The kernel's float32 values are a few steps from `exact`, and must bracket each code."""
    codes, scales = map(ref.values_of, result)
    low, high = (exact * (1 + side * 2**-19) for side in (-1, 1))
    least, most = (ref.quantize(y, format, group, scale, amax_floor)[1] for y in (low, high))
    assert ((least <= scales) & (scales <= most)).all()
    each = ref.spread_over(scales, 1, exact.shape[1] if group == -1 else group, exact.shape)
    one, other = (ref.nearest_code(y / each, format) for y in (low, high))
    assert ((codes == one) | (codes == other)).all()


@sweep(
    quick=4,
    shape=[(5, 1536), (37, 128), (3, 7168), (9, 200), (2, 40000)],
    scheme=SCHEMES,
    dtype=FLOATS,
    weight=[None, torch.float32, torch.bfloat16],
)
def test_after_rms_norm(target, shape, scheme, dtype, weight):
    x, w = ref.varied(*shape, dtype), weight and torch.randn(shape[1], dtype=weight)
    assert_quantized(ops.rms_norm_quantize(x, w, **ref.by_name(scheme)), ref.norm(x, w), *scheme)


@sweep(
    quick=4,
    shape=[(5, 512), (37, 128), (3, 3072), (9, 202)],
    scheme=SCHEMES,
    limit=[None, 10.0],
    weighted=[False, True],
)
def test_after_swiglu(target, shape, scheme, limit, weighted):
    x = (torch.randn(shape[0], 2 * shape[1]) * 6).bfloat16()
    options = {"limit": limit, "row_weights": torch.rand(shape[0]) if weighted else None}
    assert_quantized(
        ops.swiglu_quantize(x, **ref.by_name(scheme), **options), ref.swiglu(x, **options), *scheme
    )


def test_more_than_2_to_the_32_elements(target):
    if not target.startswith("cuda:sm_90") or torch.cuda.mem_get_info()[0] < 20 << 30:
        pytest.skip("needs a GPU with 20 GB free")
    rows, columns = 65539, 65536
    x = torch.empty(rows, columns, dtype=torch.bfloat16)
    for part in x.split(8192):
        part.normal_()
    codes, scales = ops.quantize(x)
    for near in (slice(0, 2), slice(32766, 32770), slice(65534, rows)):
        expected = ref.quantize(x[near])
        assert_equal(ref.values_of(codes[near]), expected[0])
        assert_equal(ref.values_of(scales[near]), expected[1])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"format": "fp8"}, '`format` must be "e4m3", "e2m1" or "int8", but is "fp8"'),
        ({"scale": "e8m0"}, '`scale` must be "ue8m0", "pow2" or "fp32"'),
        ({"group": 0}, "`group` must be positive"),
        ({"group": "row"}, "`group` must be an integer, but is 'row'"),
        ({"amax_floor": float("nan")}, "`amax_floor` must be zero or more"),
        ({"format": "e2m1", "group": 3}, "pairs"),
        ({"x": torch.ones(4, 8, dtype=torch.int32)}, "bfloat16, float16 or float32, but is int32"),
        ({"x": [1.0]}, "`x` must be a tensor"),
    ],
)
def test_bad_arguments(sim, arguments, message):
    with fails(message, ArgumentError):
        ops.quantize(**{"x": torch.ones(4, 8), **arguments})  # <-


@pytest.mark.parametrize("view", [lambda x: x[:, :3, :96], lambda x: x[1].T], ids=["cut", "turned"])
def test_in_place_with_any_strides(target, view):
    expected = (x := ref.varied(4 * 40, 128).reshape(4, 40, 128)).clone()
    view(expected).copy_(ops.quantize_in_place(view(x).contiguous(), "e2m1"))
    ops.quantize_in_place(view(x), "e2m1")
    assert_equal(x, expected)


def test_in_place_needs_elements_of_their_own(sim):
    with fails("may share memory", ArgumentError):
        ops.quantize_in_place(torch.ones(8).expand(8, 8))  # <-

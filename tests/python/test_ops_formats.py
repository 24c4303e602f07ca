"""Products of integers, and `linear` with weights of every format."""

import io

import pytest
import torch

import references as ref
from formats import FORMATS, FOUR_BITS, as_multiplied, checkpoint, packed, quantised
from harness import assert_equal, assert_no_remarks, fails, sweep
from tilewright import ArgumentError, ops

SIZES = [(1, 136, 384), (7, 72, 720), (40, 200, 256), (130, 72, 360), (3, 1, 16), (9, 35, 76)]


def tilings(quick, *each):
    """Rows, columns, split and residents."""
    params = [
        pytest.param((*own, 1, 1), id=str(own), marks=[pytest.mark.full] * (number >= quick))
        for number, own in enumerate(each)
    ]
    return pytest.mark.parametrize("tiling", params, indirect=True)


def integers(rows, columns, bits):
    return torch.randint(-(2 ** (bits - 1)), 2 ** (bits - 1), (rows, columns), dtype=torch.int8)


def assert_linear(actual, x, values, format, **options):
    ref.assert_product(actual, x, values, fp8=format.startswith("fp8"), **options)


@sweep(quick=4, cases=24, sizes=SIZES, bits=[8, 4], transpose_b=[False, True])
def test_integers_are_exact(target, sizes, bits, transpose_b):
    m, n, k = sizes
    a, b = integers(m, k, bits), integers(n + n % 2, k, bits)
    stored = b if transpose_b else b.T.contiguous()
    given = (a, stored) if bits == 8 else (packed(a, 4), packed(stored, 4))
    result = ops.matmul(*given, transpose_b=transpose_b, in_dtype=f"int{bits}")
    assert result.dtype == torch.int32
    assert_equal(result, a.double() @ b.double().T)


@tilings(2, (128, 256, 1, 1), (16, 64, 2, 2), (64, 64, 3, 1), (128, 128, 1, 1), (192, 96, 1, 1))
def test_each_tiling_of_integers(tiling, monkeypatch):
    m, n, k = tiling[0] + 5, 2 * tiling[1] + 24, 128 * 3 + 48
    a, b, bias = integers(m, k, 8), integers(n, k, 8), 1e4 * torch.randn(n)
    a[0], b[0] = -128, -128
    assert_equal(ops.matmul(a, b, transpose_b=True), a.double() @ b.double().T)
    options = {"bias": bias, "activation": "relu"}
    ref.assert_product(
        ops.matmul(a, b, transpose_b=True, out_dtype="bfloat16", **options), a, b, **options
    )
    assert_no_remarks(lambda: ops.matmul(a, b, transpose_b=True), monkeypatch)


@tilings(
    3, (8, 64, 2, 2), (256, 128, 1, 1), (64, 128, 1, 1), (16, 128, 1, 2), (32, 64, 1, 1),
    (48, 64, 4, 1), (96, 128, 1, 1), (128, 128, 1, 1), (192, 64, 2, 1),
)  # fmt: skip
@pytest.mark.parametrize("format", ["ternary", *FOUR_BITS])
def test_each_tiling_that_widens(tiling, format, monkeypatch):
    m, n, k = tiling[0] + 3, tiling[1] + 24, (1120 if format == "ternary" else 560)
    x, (parts, values) = ref.varied(m, k), checkpoint(format, (n, k))
    prepared = ops.prepare_weight(parts, format)
    assert_linear(ops.linear(x, prepared), as_multiplied(x, format), values, format)
    assert_no_remarks(lambda: ops.linear(x, prepared), monkeypatch)


@sweep(
    quick=8,
    cases=48,
    format=FORMATS,
    sizes=SIZES,
    activation=[None, "silu"],
    out=[None, torch.float32],
)
def test_a_checkpoint_is_taken_as_it_is(target, format, sizes, activation, out):
    m, n, k = sizes
    x, (parts, values) = ref.varied(m, k), checkpoint(format, (n, k))
    options = {"bias": torch.randn(n), "activation": activation}
    prepared = ops.prepare_weight(parts, format)
    assert prepared.shape == (n, k)
    result = ops.linear(x, prepared, out_dtype=out, **options)
    assert_linear(result, as_multiplied(x, format), values, format, **options)


@pytest.mark.parametrize("format", ["floats", *FORMATS])
def test_a_cpu_takes_a_few_rows_one_by_one(format, monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_TARGET", "cpu")
    for n, k in [(83, 464), (17, 16384 + 272)]:
        if format == "floats":
            weight = values = ref.varied(n, k, spread=2)
        else:
            parts, values = checkpoint(format, (n, k))
            weight = ops.prepare_weight(parts, format)
        for x in [ref.varied(rows, k, spread=2) for rows in range(1, 10)]:
            result = (
                ops.matmul(x, weight, transpose_b=True)
                if format == "floats"
                else ops.linear(x, weight)
            )
            assert_linear(result, as_multiplied(x, format), values, format)


@sweep(quick=3, cases=12, group=[32, 64, 128], dtype=[torch.bfloat16, torch.float16], m=[2, 70])
def test_int4_has_groups_and_zeros(target, group, dtype, m):
    x = ref.varied(m, 352, dtype, spread=2)
    parts, values = checkpoint("int4", (72, 352), group, dtype)
    result = ops.linear(x, ops.prepare_weight(parts, "int4", group=group))
    assert result.dtype == dtype
    ref.assert_product(result, x, values)


def test_quantised_float16_may_round_beyond_its_range(target):
    x, (parts, _) = torch.full((1, 128), 64000.0), checkpoint("int4", (8, 128), dtype=torch.float16)
    weight, options = (
        ops.prepare_weight(parts, "int4"),
        {"x_format": "mxfp4", "out_dtype": "float32"},
    )
    result = ops.linear(x.half(), weight, **options)
    assert result.isfinite().all()
    assert_equal(result, ops.linear(x, weight, **options))


@pytest.mark.parametrize("x_format", [None, "int8"])
def test_a_ternary_weight_has_bitnet_s_floor(x_format):
    x, weight = torch.full((1, 128), 3e-7), ops.prepare_weight(torch.ones(1, 128), "ternary")
    assert ops.linear(x, weight, x_format=x_format).item() == pytest.approx(4e-5, rel=0.02)


def test_int4_may_be_symmetric_and_by_row(target):
    x, codes = ref.varied(3, 288), integers(24, 288, 4)
    scales = ref.powers_of_two(24, 1, spread=6).bfloat16()
    weight = ops.prepare_weight((packed(codes, 4), scales), "int4")
    ref.assert_product(ops.linear(x, weight), x, codes * scales.double())


@pytest.mark.parametrize("format", FORMATS)
def test_floats_are_quantised_as_the_model_says(target, format):
    """An identity matrix shows each weight. The second expert's are far larger."""
    w = torch.stack([ref.varied(136, 80, spread=4), 64 * ref.varied(136, 80, spread=4)])
    x, counts = torch.eye(80).bfloat16().expand(2, 80, 80), torch.tensor([80, 80])
    seen = ops.grouped_linear(x, ops.prepare_weight(w, format), counts, out_dtype="float32")
    multiplied = torch.bfloat16 if format in FOUR_BITS else None
    expected = torch.stack([quantised(each, format, True, multiplied=multiplied) for each in w])
    torch.testing.assert_close(seen.mT.double(), expected, rtol=1e-6, atol=0)


@sweep(
    quick=7,
    cases=21,
    x_format=[each for each in FORMATS if each != "ternary"],
    format=FOUR_BITS,
    sizes=SIZES[:4],
)
def test_four_bits_with_quantised_activations(target, x_format, format, sizes):
    m, n, k = sizes
    x, (parts, values) = ref.varied(m, k), checkpoint(format, (n, k))
    result = ops.linear(x, ops.prepare_weight(parts, format), x_format=x_format)
    ref.assert_product(result, as_multiplied(x, format, x_format), values)


@pytest.mark.parametrize("x_format", ["fp8_row", "int8", *FOUR_BITS])
def test_four_bits_with_given_codes(target, x_format):
    x, x_values = checkpoint(x_format, (5, 288))
    parts, values = checkpoint("mxfp4", (40, 288))
    ref.assert_product(ops.linear(x, ops.prepare_weight(parts, "mxfp4")), x_values, values)


@pytest.mark.parametrize("rows", [3, 140])
def test_fp8_with_a_scale_for_each_tensor(target, rows):
    x, x_values = checkpoint("fp8_tensor", (rows, 272))
    (codes, scale), values = checkpoint("fp8_tensor", (136, 272))
    ref.assert_product(ops.linear(x, (codes, scale.reshape(()))), x_values, values, fp8=True)
    floats, prepared = ref.varied(rows, 272), ops.prepare_weight((codes, scale), "fp8_tensor")
    result = ops.linear(floats, prepared, x_format="fp8_tensor")
    ref.assert_product(result, quantised(floats, "fp8_tensor"), values, fp8=True)


@pytest.mark.parametrize("format", FORMATS[1:])
def test_what_is_not_finite_spoils_its_results(target, format):
    x, w = ref.varied(3, 64), ref.varied(8, 64)
    good = ops.prepare_weight(w, format)
    w[2, 40], x[1, 7] = torch.inf, torch.nan
    assert ops.linear(x[:1], ops.prepare_weight(w, format))[0, 2].isnan()
    spoiled = ops.linear(x, good, x_format=format if format in FOUR_BITS else None).isnan()
    assert spoiled.sum(1).tolist() == [0, 8, 0]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_every_code_with_every_zero(target, dtype):
    codes, zeros = (
        torch.arange(-8, 8).repeat_interleave(8).expand(256, 128),
        torch.arange(-128, 128),
    )
    parts = packed(codes, 4), torch.ones(256, 1, dtype=dtype), zeros.to(torch.int8)[:, None]
    seen = ops.linear(torch.eye(128, dtype=dtype), ops.prepare_weight(parts, "int4"))
    assert_equal(seen.T, codes - zeros[:, None])


@pytest.mark.parametrize("rows", [4, 16])
def test_int4_rounds_to_even_with_every_scale(target, rows):
    scales = (1 + torch.arange(128) / 128).repeat(4).bfloat16()[:, None]
    zeros = torch.tensor([0, 15, -100, 127], dtype=torch.int8).repeat_interleave(128)[:, None]
    codes = (torch.arange(32) % 16 - 8).expand(512, 32)
    weight = ops.prepare_weight((packed(codes, 4), scales, zeros), "int4")
    probes = torch.eye(16, 32).bfloat16().split(rows)
    seen = torch.cat([ops.linear(x, weight, out_dtype="float32") for x in probes])
    assert_equal(seen.T, (codes[:, :16] - zeros).bfloat16() * scales)


@pytest.mark.parametrize("format", FORMATS[1:])
def test_zeros_and_empty_sizes(target, format):
    for m, n, k in [(0, 16, 128), (4, 0, 128), (4, 16, 0), (4, 16, 128)]:
        x, bias = torch.zeros(m, k).bfloat16(), torch.randn(n).bfloat16()
        weight = ops.prepare_weight(torch.zeros(n, k), format)
        assert_equal(ops.linear(x, weight, bias), bias.expand(m, n))


@pytest.mark.parametrize("format", FORMATS)
def test_each_format_is_saved_and_loaded(format):
    x, file = ref.varied(3, 200), io.BytesIO()
    prepared = ops.prepare_weight(
        ref.varied(20, 200), format, group=32 if format == "int4" else None
    )
    torch.save(prepared.state_dict(), file)
    loaded = ops.PreparedWeight.from_state_dict(torch.load(io.BytesIO(file.getvalue())))
    assert loaded.shape == (20, 200)
    assert_equal(ops.linear(x, loaded.to("cpu")), ops.linear(x, prepared))
    with fails(r"`weight.codes` must have shape .* as `prepare_weight` gave it", ArgumentError):
        ops.PreparedWeight.from_state_dict(prepared.state_dict() | {"columns": 999})  # <-


def test_the_stored_order_of_narrow_codes():
    """A change here needs a new version of the state, and a migration."""
    codes, ones = (torch.arange(32) % 16).expand(1, 32), torch.ones(1, 1)
    mxfp4 = ops.prepare_weight((packed(codes, 4), ones.to(ref.E8M0)), "mxfp4")
    int4 = ops.prepare_weight((packed(codes, 4), ones.bfloat16()), "int4")
    ternary = ops.prepare_weight((packed(torch.arange(64)[None] == 22, 2), ones), "ternary")
    words = [weight.codes.view(torch.uint32)[0].tolist() for weight in (mxfp4, int4, ternary)]
    assert words[0] == [0x125C000C, 0x36DD248D, 0x5B5E490E, 0x7FDF6D8F] + [0] * 12
    assert words[1] == [0x19190808, 0x3B3B2A2A, 0x5D5D4C4C, 0x7F7F6E6E] + [0x88888888] * 12
    assert words[2] == [0, 1 << 18] + [0] * 14
    scales = torch.tensor([[2.0**-9, 448.0]]).to(ref.E4M3)
    assert ops.prepare_weight((packed(codes, 4), scales, ones), "nvfp4").scales[:, 0].tolist() == [
        -24,
        118,
    ]


@pytest.mark.parametrize("rows", [4, 32])
@pytest.mark.parametrize("format", ["mxfp4", "nvfp4"])
def test_every_code_with_every_scale(target, format, rows):
    """Negative ones, zeros and NaNs too."""
    codes = packed((torch.arange(32) * 7 % 16).expand(256, 32), 4).view(torch.float4_e2m1fn_x2)
    each = torch.arange(256, dtype=torch.uint8)[:, None]
    parts = (
        (each.view(ref.E8M0),)
        if format == "mxfp4"
        else (each.repeat(1, 2).view(ref.E4M3), torch.ones(1))
    )
    weight = ops.prepare_weight((codes, *parts), format)
    probes = torch.eye(32).bfloat16().split(rows)
    seen = torch.cat([ops.linear(x, weight, out_dtype="float32") for x in probes])
    expected = (ref.values_of(codes) * ref.values_of(parts[0][:, :1])).float()
    torch.testing.assert_close(seen.T, expected, rtol=0, atol=2.0**-126, equal_nan=True)


def test_a_row_of_mxfp4_may_have_scales_far_apart(target):
    scales = torch.tensor([[2.0**100, 2.0**-20], [2.0, 2.0**-120]])
    weight = ops.prepare_weight((packed(torch.full((2, 64), 3), 4), scales.to(ref.E8M0)), "mxfp4")
    assert_equal(ops.linear(torch.eye(64).bfloat16()[::32], weight).T, 1.5 * scales)


def test_bad_arguments():
    x, a = ref.varied(4, 256), integers(4, 256, 8)
    (codes, scales, zeros), _ = checkpoint("int4", (16, 256))
    weight = ops.prepare_weight((codes, scales, zeros), "int4")
    with fails("a result in int32 has no bias", ArgumentError):
        ops.matmul(a, a, transpose_b=True, bias=torch.ones(4))  # <-
    with fails("from 131072 on a sum could overflow", ArgumentError):
        ops.matmul(a.repeat(1, 512), a.repeat(1, 512), transpose_b=True)  # <-
    with fails("`in_dtype` is int4, but an operand is bfloat16", ArgumentError):
        ops.matmul(x, x, transpose_b=True, in_dtype="int4")  # <-
    with fails(r"`weight_scales` must have shape \(16, 8\), for groups of 32", ArgumentError):
        ops.prepare_weight((codes, scales), "int4", group=32)  # <-
    with fails("`weight_scales` must be bfloat16 or float16, but is float32", ArgumentError):
        ops.prepare_weight((codes, scales.float()), "int4")  # <-
    with fails("`group` must be 32, 64 or 128, but is 48", ArgumentError):
        ops.prepare_weight(x, "int4", group=48)  # <-
    with fails("only int4 takes a `group`", ArgumentError):
        ops.prepare_weight(x, "mxfp4", group=64)  # <-
    with fails("nvfp4 codes come in pairs, but rows have 255", ArgumentError):
        ops.prepare_weight(x[:, 1:], "nvfp4")  # <-
    with fails("needs its outer scale too", ArgumentError):
        ops.prepare_weight(checkpoint("nvfp4", (16, 256))[0][:2], "nvfp4")  # <-
    with fails("all but FP8 must come from `prepare_weight`", ArgumentError):
        ops.linear(x, (codes, scales))  # <-
    with fails("`x` must be bfloat16, but is float32", ArgumentError):
        ops.linear(x.float(), weight)  # <-
    with fails("float16, which needs int4 with scales in float16", ArgumentError):
        ops.linear(x.half(), weight)  # <-
    with fails("a prepared weight keeps its `group`", ArgumentError):
        ops.prepare_weight(weight, "int4", group=32)  # <-
    with fails("`weight` lacks its scales", ArgumentError):
        ops.prepare_weight((x, None, zeros), "int4")  # <-
    with fails("state lacks columns, extra", ArgumentError):
        weight.from_state_dict({"version": 1, "format": "", "codes": x, "scales": x})  # <-
    with fails("give a function that uses them", ArgumentError):
        ops.precompile(ops.prepare_weight(x[None]))  # <-
    with fails(r"`x` must have shape \(4, 256\), to match the weight's K", ArgumentError):
        ops.linear(x[:, :254], weight)  # <-
    with fails('`x_format` must be "int8", but is "mxfp4"', ArgumentError):
        ops.linear(x, ops.prepare_weight(x, "ternary"), x_format="mxfp4")  # <-

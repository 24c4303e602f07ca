"""TileKernels' casts and transposes. A plain cast must give the bits of the package's reference."""

import torch
from tile_kernels import quant, transpose
from tile_kernels import torch as reference

from support import (
    activations,
    as_bytes,
    assert_close,
    assert_same_bits,
    cases,
    chosen_experts,
    despite,
    randint,
    randn,
    routing,
    tokens,
)

BF16, F32, E4M3 = torch.bfloat16, torch.float32, torch.float8_e4m3fn
SCALES = {
    "plain": {},
    "rounded": {"round_sf": True},
    "columns": {"use_tma_aligned_col_major_sf": True},
    "packed": {"use_tma_aligned_col_major_sf": True, "round_sf": True, "use_packed_ue8m0": True},
}


def used_scales(scales, groups):
    """Packed scales come four to a word, and a kernel leaves the last word's spare bytes alone."""
    packed = scales.dtype == torch.int32
    return as_bytes(scales).view(len(scales), -1)[:, :groups] if packed else scales


def assert_same_cast(actual, expected, groups):
    assert_same_bits(actual[0], expected[0])
    assert_same_bits(used_scales(actual[1], groups), used_scales(expected[1], groups))


def assert_nearly_same_cast(actual, expected, groups=None, error=1e-5):
    """For e4m3 casts of values that went through `exp`: a rare code may be its neighbour."""
    scales = [used_scales(cast[1], groups).float() for cast in (actual, expected)]
    torch.testing.assert_close(*scales, rtol=error, atol=0)
    codes = [as_bytes(cast[0]).int() for cast in (actual, expected)]
    ours, theirs = (torch.where(code < 128, code, 128 - code) for code in codes)
    assert (ours - theirs).abs().max() <= 1
    assert (ours != theirs).float().mean() < 1e-3


@cases(
    "hidden, dtype, fmt, group, scales",
    (576, BF16, "e4m3", 32, "packed"),
    (7168, BF16, "e4m3", 128, "plain"),
    (2048, F32, "e4m3", 64, "columns"),
    (2560, BF16, "e2m1", 32, "packed"),
    (4096, F32, "e2m1", 16, "rounded"),
    (3072, BF16, "e4m3", 3072, "plain"),
)
def test_per_token_cast(hidden, dtype, fmt, group, scales):
    x = activations(tokens(67), hidden, dtype)
    expected = reference.cast(x, fmt, (1, group), **SCALES[scales])
    assert_same_cast(
        quant.per_token_cast(x, fmt, group, **SCALES[scales]), expected, hidden // group
    )


@cases(
    "source, block, fmt",
    ("e4m3", (128, 128), "e2m1"),
    ("e2m1", (1, 32), "e4m3"),
    ("e4m3", (32, 32), "e4m3"),
)
def test_per_token_cast_of_a_cast(source, block, fmt):
    x = reference.cast(activations(tokens(35), 2048), source, block, round_sf=True)
    expected = reference.cast(x, fmt, (1, 32), x_block_size=block, round_sf=True)
    assert_same_bits(quant.per_token_cast(x, fmt, 32, block, round_sf=True), expected)


@cases("fmt", "e4m3", "e2m1")
def test_per_token_scales_and_codes_apart(fmt):
    x = activations(tokens(9), 4096)[:, :2048]
    codes, scales = reference.cast(x, fmt, (1, 128), round_sf=True)
    assert_same_bits(quant.per_token_cast_with_sf_only(x, fmt, 128, round_sf=True), scales)
    assert_same_bits(quant.per_token_cast_with_precomputed_sf(x, fmt, 128, scales), codes)


@cases(
    "hidden, dtype, scales", (576, BF16, "plain"), (2048, F32, "packed"), (7168, BF16, "columns")
)
def test_per_token_cast_to_e5m6(hidden, dtype, scales):
    x = activations(tokens(9), hidden, dtype)
    expected = reference.cast_to_e5m6(x, hidden, **SCALES[scales])
    assert_same_cast(quant.per_token_cast(x, "e5m6", hidden, **SCALES[scales]), expected, 1)


@cases("hidden, fmt, scales", (576, "bf16", "plain"), (2048, "fp32", "packed"))
def test_cast_back_from_e5m6(hidden, fmt, scales):
    x = reference.cast_to_e5m6(activations(tokens(9), hidden), hidden, **SCALES[scales])
    expected = reference.cast_back_from_e5m6(x, fmt, (1, hidden))
    assert_same_bits(quant.cast_back(x, fmt, (1, hidden), "e5m6"), expected)


@cases(
    "hidden, source, block, scales, fmt",
    (576, "e2m1", (1, 32), "packed", "bf16"),
    (7168, "e4m3", (1, 128), "plain", "bf16"),
    (576, "e4m3", (128, 128), "columns", "fp32"),
    (2048, "e2m1", (32, 32), "rounded", "fp32"),
)
def test_cast_back(hidden, source, block, scales, fmt):
    x = reference.cast(activations(tokens(block[0] + 9), hidden), source, block, **SCALES[scales])
    assert_same_bits(quant.cast_back(x, fmt, block), reference.cast_back(x, fmt, block))


@cases(
    "hidden, dtype, fmt, block, scales",
    (576, BF16, "e4m3", (128, 128), "plain"),
    (2048, F32, "e4m3", (32, 32), "packed"),
    (576, BF16, "e2m1", (32, 32), "rounded"),
    (1024, F32, "e2m1", (128, 128), "columns"),
)
def test_per_block_cast(hidden, dtype, fmt, block, scales):
    x = activations(tokens(block[0] + 9), hidden, dtype)
    expected = reference.cast(x, fmt, block, **SCALES[scales])
    actual = quant.per_block_cast(x, fmt, block, **SCALES[scales])
    assert_same_cast(actual, expected, -(-hidden // block[1]))


@cases("block", (32, 32), (128, 128))
def test_per_block_scales_and_codes_apart(block):
    x = activations(tokens(block[0] + 9), 576)
    codes, scales = reference.cast(x, "e4m3", block, round_sf=True)
    assert_same_bits(quant.per_block_cast_with_sf_only(x, "e4m3", block, round_sf=True), scales)
    assert_same_bits(quant.per_block_cast_with_precomputed_sf(x, "e4m3", block, scales), codes)


@cases("block, scales", ((128, 128), "rounded"), ((1, 128), "packed"), ((32, 32), "packed"))
def test_lossless_cast(block, scales):
    x = reference.cast(randn(tokens(137), 576), "e2m1", (1, 32), **SCALES[scales])
    wider = quant.per_block_cast_lossless(x, "e4m3", (1, 32), block, **SCALES[scales])
    assert wider[0].dtype == E4M3
    expected = reference.cast_back(x, "fp32", (1, 32))
    assert_same_bits(reference.cast_back(wider, "fp32", block), expected)


@cases(
    "hidden, quantised, gathered, rounded",
    (256, True, True, True),
    (384, False, False, False),
    (384, False, True, True),
    (512, True, False, False),
)
def test_per_channel_cast(hidden, quantised, gathered, rounded):
    rows = tokens(128, 1024)
    x, group = activations(rows, hidden), 128 if quantised else None
    x = reference.cast(x, "e4m3", (1, 128)) if quantised else x
    order = randint(-1, rows, rows + 48) if gathered else None
    expected = reference.per_channel_cast_fused(x, 128, group, rounded, order)
    assert_same_bits(quant.per_channel_cast_fused(x, "e4m3", 128, rounded, group, order), expected)


@cases("group, rounded", (128, False), (32, True))
def test_per_channel_cast_and_transpose(group, rounded):
    x = activations(tokens(256, 1024), 192)
    codes, scales = reference.cast(x, "e4m3", (group, 1), round_sf=rounded)
    actual = quant.per_channel_cast_and_transpose(x, "e4m3", group, rounded)
    assert_same_bits(actual, (codes.T, scales))


@cases(
    "hidden, group, transposed, clamp",
    (192, 128, True, None),
    (256, 32, False, 0.5),
    (256, 32, True, 10.0),
    (128, 128, False, None),
)
def test_swiglu_and_per_channel_cast(hidden, group, transposed, clamp):
    x = randn(tokens(128, 1024), 2 * hidden, dtype=BF16)
    values = reference.swiglu_forward(x, swiglu_clamp_value=clamp).bfloat16()
    codes, scales = reference.cast(values, "e4m3", (group, 1), round_sf=True)
    actual = quant.swiglu_forward_and_per_channel_cast_and_transpose(
        x, "e4m3", group, True, not transposed, clamp
    )
    assert_nearly_same_cast(actual, (codes.T if transposed else codes, scales))


@cases(
    "hidden, group, scales, routed, clamp",
    (256, 128, "packed", True, 0.5),
    (2048, 128, "plain", False, None),
    (3072, 128, "columns", True, None),
    (1280, 1280, "rounded", False, 10.0),
)
def test_swiglu_and_per_token_cast(hidden, group, scales, routed, clamp):
    maps = routing(chosen_experts(tokens(9, 301), 4, 2), 4, 4)
    x = randn(len(maps["pos_to_expert"]), 2 * hidden, dtype=BF16)
    weights = (maps["pos_to_token_topk"], randn(tokens(9, 301), 2)) if routed else (None, None)
    experts = maps["pos_to_expert"] if routed else None
    live = maps["pos_to_expert"] >= (0 if routed else -1)
    counts = [clamp and torch.zeros(3, dtype=torch.int64).cuda(), None]

    values = reference.swiglu_forward(x * live[:, None], *weights, clamp, counts[0])
    expected = reference.cast(values, "e4m3", (1, group), **SCALES[scales])

    def cast():
        counts[1] = clamp and torch.zeros_like(counts[0])
        options = {**SCALES[scales], "swiglu_clamp_value": clamp, "clamped_count": counts[1]}
        return quant.swiglu_forward_and_per_token_cast(
            x, "e4m3", group, *weights, experts, **options
        )

    # Where a tile has several rows, those that are padding get whatever the registers held.
    place = "swiglu_forward_and_per_token_cast_kernel.py:160"
    actual = despite("undefined", place, cast) if routed and hidden < 2048 else cast()
    rows = [(codes.view(torch.uint8)[live], each[live]) for codes, each in (actual, expected)]
    assert_nearly_same_cast(*rows, hidden // group)
    if clamp:
        assert_same_bits(counts[1], counts[0])


@cases("hidden, group, rounded, clamp", (640, 128, False, None), (2048, 32, True, 0.5))
def test_swiglu_backward_and_per_token_cast(hidden, group, rounded, clamp):
    maps = routing(chosen_experts(tokens(9, 301), 4, 2), 4, 4)
    rows = len(maps["pos_to_expert"])
    x = reference.cast(randn(rows, 2 * hidden), "e4m3", (1, group))
    inputs = x, randn(rows, hidden, dtype=BF16), randn(tokens(9, 301), 2)
    inputs += maps["pos_to_token_topk"], maps["token_topk_to_pos"], group

    out, x_grad, weight_grad = reference.swiglu_backward(*inputs, clamp)
    actual = quant.swiglu_backward_and_per_token_cast(*inputs, rounded, clamp)
    assert_close([actual[0], *actual[2:]], [out, x_grad, weight_grad])
    assert_nearly_same_cast(actual[1], reference.cast(x_grad, "e4m3", (1, group), round_sf=rounded))


@cases("rows, columns, dtype", (192, 128, BF16), (128, 256, E4M3), (64, 192, F32), (256, 128, BF16))
def test_transpose(rows, columns, dtype):
    x = randn(tokens(2, 9), rows, columns + 64, dtype=dtype)[:, :, :columns]
    assert_same_bits(transpose.batched_transpose(x), x.transpose(1, 2))

"""Calls of TileKernels' quantisation, transpose and mHC kernels, at the sizes of a large model."""

import torch
from tile_kernels import quant, transpose
from tile_kernels.modeling.mhc import ops

BF16, E4M3 = torch.bfloat16, torch.float8_e4m3fn
STREAMS, MIXES, EPS = 4, 24, 1e-6
PACKED = {"use_tma_aligned_col_major_sf": True, "round_sf": True, "use_packed_ue8m0": True}

READ_AND_WRITTEN = {
    "_mhc_fn_normw_merge_bwd": ["fn_grad", "normw_grad"],
    "_mhc_pre_apply_mix_bwd": ["x_grad"],
    "_mhc_pre_norm_fn_bwd_mul": ["x_grad"],
}
"""The tensors that cross the memory bus twice, by the name of the kernel's factory."""


def randn(*shape, dtype=BF16):
    return torch.randn(shape, device="cuda", dtype=BF16).to(dtype)


def quantised(rows, columns, block, dtype=E4M3):
    """Codes, and scales of one. int8 holds pairs of 4-bit floats."""
    codes = randn(rows, columns // (2 if dtype == torch.int8 else 1), dtype=dtype)
    return codes, torch.ones(-(-rows // block[0]), columns // block[1], device="cuda")


def with_gradients(function, *inputs):
    leaves = [x.requires_grad_() if isinstance(x, torch.Tensor) else x for x in inputs]
    results = function(*leaves)
    results = results if isinstance(results, tuple) else (results,)
    torch.autograd.backward(results, [torch.ones_like(result) for result in results])


def cases(tokens, hidden):
    """Each makes its inputs and launches its kernels. It may return tensors used through pointers.

    Kernels that need whole tiles of tokens get the next multiple of 128.
    """
    n, h, whole = tokens, hidden, -(-tokens // 128) * 128

    def streams(*shape, dtype=torch.float32):
        return randn(1, n, STREAMS, *shape, dtype=dtype)

    def floats(*shape):
        return randn(*shape, dtype=torch.float32)

    def cast_back_e5m6():
        codes = torch.zeros(n, h * 3 // 2, dtype=torch.uint8, device="cuda").random_(0, 64)
        quant.cast_back((codes, floats(n, 1).repeat(1, 2)[:, :1]), "bf16", (1, h), "e5m6")

    def swiglu_backward():
        order = torch.arange(n, dtype=torch.int32, device="cuda")
        x = quantised(n, 2 * h, (1, 128))
        quant.swiglu_backward_and_per_token_cast(
            x, randn(n, h), floats(n, 1), order, order.view(n, 1), 128
        )

    def recompute(layers=4):
        def per_layer(make, *shape, **options):
            return [make(*shape, **options) for _ in range(layers)]

        lists = per_layer(streams, 1), per_layer(randn, 1, n, h), per_layer(streams, 1)
        lists += per_layer(streams, STREAMS), per_layer(randn, 1, n, h)
        lists += (per_layer(streams, h, dtype=BF16),)
        ops.mhc_multilayer_recompute(streams(h, dtype=BF16), *lists)
        return [tensor for each in lists for tensor in each]

    fp4 = torch.int8
    return {
        "per-token": lambda: quant.per_token_cast(randn(n, h), "e4m3", 128),
        "per-token-fp4": lambda: quant.per_token_cast(randn(n, h), "e2m1", 32, **PACKED),
        "per-token-e5m6": lambda: quant.per_token_cast(randn(n, h), "e5m6", h),
        "per-block": lambda: quant.per_block_cast(randn(n, h), "e4m3", (128, 128)),
        "lossless": lambda: quant.per_block_cast_lossless(
            quantised(n, h, (1, 32), fp4), "e4m3", (1, 32), (128, 128), round_sf=True
        ),
        "per-channel": lambda: quant.per_channel_cast(randn(whole, h), "e4m3", 128),
        "per-channel-t": lambda: quant.per_channel_cast_and_transpose(randn(whole, h), "e4m3", 128),
        "back": lambda: quant.cast_back(quantised(n, h, (1, 128)), "bf16", (1, 128)),
        "back-fp4": lambda: quant.cast_back(quantised(n, h, (1, 32), fp4), "bf16", (1, 32)),
        "back-e5m6": cast_back_e5m6,
        "swiglu": lambda: quant.swiglu_forward_and_per_token_cast(randn(n, 2 * h), "e4m3", 128),
        "swiglu-t": lambda: quant.swiglu_forward_and_per_channel_cast_and_transpose(
            randn(whole, 2 * h), "e4m3", 128
        ),
        "swiglu-backward": swiglu_backward,
        "transpose": lambda: transpose.transpose(randn(whole, h)),
        "transpose-fp8": lambda: transpose.transpose(randn(whole, h, dtype=E4M3)),
        "mhc-expand": lambda: with_gradients(ops.expand_to_mhc, randn(1, n, h), STREAMS),
        "mhc-apply": lambda: with_gradients(
            ops.mhc_pre_apply_mix, streams(h, dtype=BF16), streams(1)
        ),
        "mhc-post": lambda: with_gradients(
            ops.mhc_post, randn(1, n, h), streams(h, dtype=BF16), streams(1), streams(STREAMS)
        ),
        "mhc-norm": lambda: with_gradients(
            ops.mhc_pre_norm_fn,
            *(streams(h, dtype=BF16), floats(MIXES, STREAMS * h), floats(STREAMS * h), EPS, False),
        ),
        "mhc-fused": lambda: ops.mhc_pre_big_fuse(
            *(streams(h, dtype=BF16), floats(MIXES, STREAMS * h), floats(3), floats(MIXES)),
            *(EPS, EPS, EPS, 2.0, 10),
        ),
        "mhc-recompute": recompute,
        "mhc-head": lambda: with_gradients(
            ops.mhc_head_compute_mix, streams(), floats(1), floats(STREAMS), EPS
        ),
        "mhc-split": lambda: with_gradients(
            ops.mhc_pre_split_mixes,
            floats(1, n, MIXES),
            floats(3),
            floats(MIXES),
            STREAMS,
            2.0,
            EPS,
        ),
        "mhc-sinkhorn": lambda: with_gradients(ops.sinkhorn_normalize, streams(STREAMS)),
    }

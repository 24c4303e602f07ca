"""TileKernels' mHC kernels, through the package's autograd functions."""

import functools

import torch
from tile_kernels import torch as reference
from tile_kernels.modeling.mhc import ops

from support import assert_close, assert_gradients_close, cases, randn, tokens

BF16 = torch.bfloat16
STREAMS, MIXES, EPS = 4, 24, 1e-6
TF32 = 2**-10
"""The error of a product whose operands keep ten bits of their fractions."""


def per_token(*shape, dtype=torch.float32, rows=5):
    return randn(1, tokens(rows), *shape, dtype=dtype)


def agree(function, expected, inputs, backward, error=1e-5):
    if backward:
        assert_gradients_close(function, expected, inputs, error)
    else:
        assert_close(function(*inputs), expected(*inputs), error)


def with_constants(function, *constants):
    return lambda *inputs: function(*inputs, *constants)


@cases("hidden, backward", (256, True), (256, False), (1280, True), (4096, False))
def test_expand(hidden, backward):
    both = [with_constants(f, STREAMS) for f in (ops.expand_to_mhc, reference.expand_to_mhc_ref)]
    agree(*both, [per_token(hidden, dtype=BF16, rows=35)], backward)


@cases("backward", True, False)
def test_head_mix(backward):
    both = ops.mhc_head_compute_mix, reference.mhc_head_compute_mix_ref
    inputs = per_token(STREAMS, rows=300), randn(1), randn(STREAMS)
    agree(*(with_constants(f, 0.01) for f in both), inputs, backward)


@cases("backward", True, False)
def test_split_mixes(backward):
    both = ops.mhc_pre_split_mixes, reference.mhc_pre_split_mixes_ref
    inputs = per_token(MIXES, rows=300), randn(3), randn(MIXES)
    agree(*(with_constants(f, STREAMS, 2.0, 0.01) for f in both), inputs, backward)


@cases("repeat, backward", (3, True), (10, False), (10, True))
def test_sinkhorn(repeat, backward):
    both = ops.sinkhorn_normalize, reference.sinkhorn_normalize_ref
    inputs = [per_token(STREAMS, STREAMS, rows=35)]
    agree(*(with_constants(f, repeat, EPS) for f in both), inputs, backward)


@cases("hidden, backward", (1280, True), (1280, False), (4096, True), (7168, False))
def test_apply_mix(hidden, backward):
    inputs = per_token(STREAMS, hidden, dtype=BF16), per_token(STREAMS, 1)
    agree(ops.mhc_pre_apply_mix, reference.mhc_pre_apply_mix_ref, inputs, backward)


@cases("hidden, backward", (1280, True), (1280, False), (4096, True), (7168, False))
def test_post(hidden, backward):
    inputs = per_token(hidden, dtype=BF16), per_token(STREAMS, hidden, dtype=BF16)
    inputs += per_token(STREAMS, 1), per_token(STREAMS, STREAMS)
    agree(ops.mhc_post, reference.mhc_post_ref, inputs, backward)


@cases(
    "hidden, weighted, backward",
    (128, True, True),
    (128, True, False),
    (1280, False, False),
    (256, False, True),
)
def test_normalised_projection(hidden, weighted, backward):
    def call(function, x, fn, weight=None):
        return function(x, fn, weight, EPS)

    ours = functools.partial(ops.mhc_pre_norm_fn, fuse_grad_acc=False)
    both = [functools.partial(call, f) for f in (ours, reference.mhc_pre_norm_fn_ref)]
    inputs = [per_token(STREAMS, hidden, dtype=BF16, rows=137), randn(MIXES, STREAMS * hidden)]
    agree(*both, inputs + [randn(STREAMS * hidden)] * weighted, backward, TF32)


@cases("hidden", 1280, 4096)
def test_fused_pre(hidden):
    x, scale, base = per_token(STREAMS, hidden, dtype=BF16), randn(3), randn(MIXES)
    # The package rounds these to TF32, which changes nothing if they have few bits.
    fn = randn(MIXES, STREAMS * hidden, dtype=BF16).float() / 64
    mixes = reference.mhc_pre_norm_fn_ref(x, fn, None, EPS)
    pre, post, comb = reference.mhc_pre_split_mixes_ref(mixes, scale, base, STREAMS, 2.0, EPS)
    expected = post, reference.sinkhorn_normalize_ref(comb), reference.mhc_pre_apply_mix_ref(x, pre)
    assert_close(ops.mhc_pre_big_fuse(x, fn, scale, base, EPS, EPS, EPS, 2.0, 10), expected, TF32)


@cases("hidden, layers, posts", (512, 2, 1), (2560, 3, 3), (4096, 3, 2))
def test_recompute(hidden, layers, posts):
    # Small whole numbers keep every layer exact, so that no rounding carries over to the next.
    def whole(*shape, dtype=torch.float32):
        return per_token(*shape).clamp(-1, 1).round().to(dtype)

    residual = first = whole(STREAMS, hidden, dtype=BF16)
    pre = [whole(STREAMS, 1) for _ in range(layers)]
    outputs = [whole(hidden, dtype=BF16) for _ in range(posts)]
    post = [whole(STREAMS, 1) for _ in range(posts)]
    comb = [whole(STREAMS, STREAMS) for _ in range(posts)]
    inputs, residuals = [], []
    for layer in range(layers):
        inputs.append(reference.mhc_pre_apply_mix_ref(residual, pre[layer]))
        if layer < posts:
            residual = reference.mhc_post_ref(outputs[layer], residual, post[layer], comb[layer])
            residuals.append(residual)

    actual = [[torch.full_like(x, 1000) for x in group] for group in (inputs, residuals)]
    ops.mhc_multilayer_recompute(first, pre, outputs, post, comb, *actual)
    torch.testing.assert_close(actual, [inputs, residuals], rtol=0, atol=0)

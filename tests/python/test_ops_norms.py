"""RMS norm and layer norm, forward and backward."""

import torch

import references as ref
from harness import assert_equal, fails, sweep
from tilewright import ArgumentError, ops

SHAPES = [(1, 1), (70, 8), (19, 100), (33, 128), (5, 1536), (3, 7168), (2, 4099), (3, 20000)]
FLOATS = [torch.bfloat16, torch.float16, torch.float32]
PARAMETERS = [None, torch.float32, torch.bfloat16]


def parameter(columns, dtype):
    return dtype and torch.randn(columns, dtype=dtype)


@sweep(quick=6, shape=SHAPES, dtype=FLOATS, weight=PARAMETERS)
def test_rms_norm(target, shape, dtype, weight):
    x, w = ref.varied(*shape, dtype), parameter(shape[1], weight)
    exact = ref.norm(x, w)
    ref.assert_rounded(ops.rms_norm(x, w), exact, exact.abs() * 2**-20)


@sweep(quick=6, shape=SHAPES, dtype=FLOATS, weight=PARAMETERS, bias=PARAMETERS)
def test_layer_norm(target, shape, dtype, weight, bias):
    x, w, b = ref.varied(*shape, dtype), parameter(shape[1], weight), parameter(shape[1], bias)
    exact = ref.norm(x, w, b, 1e-5, centred=True)
    ref.assert_rounded(ops.layer_norm(x, w, b), exact, (exact.abs() + 4) * 2**-20)


def test_a_large_mean_does_not_cancel_the_variance(target):
    x = 4096 + torch.randn(4, 1024)
    ref.assert_rounded(ops.layer_norm(x), ref.norm(x, eps=1e-5, centred=True), 2**-10)


def test_rows_of_zeros_and_no_rows(target):
    x, b = torch.zeros(2, 3, 64), torch.randn(64)
    assert_equal(ops.rms_norm(x, b), x)
    assert_equal(ops.layer_norm(x, b, b), b.expand(2, 3, 64))
    assert ops.rms_norm(x[:0], b).shape == (0, 3, 64)
    assert_equal(ops.layer_norm_backward(x[:0], x[:0], b)[2], torch.zeros(64))


@sweep(quick=6, shape=SHAPES[1:], dtype=FLOATS, weight=PARAMETERS, centred=[False, True])
def test_backward(target, shape, dtype, weight, centred):
    x, dy = ref.varied(*shape, dtype, spread=4), ref.varied(*shape, dtype, spread=2)
    w = parameter(shape[1], weight)
    leaves = [x, torch.ones(shape[1]) if w is None else w, torch.zeros(shape[1])]
    leaves = [leaf.double().requires_grad_() for leaf in leaves]
    exact = torch.autograd.grad(ref.norm(*leaves, 1e-5, centred), leaves, dy.double())

    backward = ops.layer_norm_backward if centred else ops.rms_norm_backward
    dx, *sums = backward(dy, x, w, 1e-5)
    ref.assert_rounded(dx, exact[0], exact[0].abs().amax(1, keepdim=True) * 2**-18)
    terms = dy.double().abs() * (1 + ref.norm(x, centred=centred).abs())
    for actual, expected in zip(sums, exact[1:], strict=False):
        ref.assert_rounded(actual, expected, terms.sum(0) * 2**-20)
    assert len(sums) == 1 + centred


def test_backward_when_blocks_take_several_trips(target):
    x, dy = torch.randn(1100, 1032), torch.randn(1100, 1032)
    first, again = (ops.rms_norm_backward(dy, x)[1] for _ in range(2))
    ref.assert_rounded(first, (dy * ref.norm(x)).sum(0), 1100 * 2**-22)
    assert torch.equal(first, again)


def test_bad_arguments(sim):
    x = torch.ones(4, 8)
    with fails(r"rms_norm: `weight` must have shape \(8\), but has \(4\)", ArgumentError):
        ops.rms_norm(x, torch.ones(4))  # <-
    with fails("`eps` must be zero or more", ArgumentError):
        ops.layer_norm(x, eps=-1.0)  # <-
    with fails("`dy` must be float32, but is float16", ArgumentError):
        ops.rms_norm_backward(x.half(), x)  # <-

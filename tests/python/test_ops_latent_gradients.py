"""The backward pass of sparse attention."""

import math

import pytest
import torch

from attending import normal, relative_error
from latent import exact_sparse, sparse_inputs
from tilewright import ArgumentError, ops

BF16, F16 = torch.bfloat16, torch.float16
full = pytest.mark.full


def gradients(attend, tensors, d_out, d_lse):
    leaves = [x.detach().requires_grad_() for x in tensors]
    results = attend(*leaves)
    return torch.autograd.grad(results, leaves, (d_out.to(results[0]), d_lse.to(results[1])))


def assert_gradient(actual, expected, dtype):
    """Weights, their gradients and the result are each rounded once. Terms cancel, so an error is
    held against the largest element of its token."""
    step = torch.finfo(dtype).eps
    assert relative_error(actual, expected) < step
    if expected.dim() > 1:
        error, sizes = (actual - expected).flatten(2).abs(), expected.flatten(2).abs()
        assert (error <= 2 * step * (sizes.amax(-1, keepdim=True) + sizes.mean())).all()


def check(q, kv, indices, value_dim, sinks=None, **options):
    def ours(q, kv, sinks=None):
        return ops.sparse_attention(
            q, kv, indices, value_dim, sinks=sinks, split_keys=False, return_lse=True, **options
        )

    def exact(q, kv, sinks=None):
        return exact_sparse(q, kv, indices, value_dim, sinks=sinks, **options)

    tensors = [q, kv] if sinks is None else [q, kv, sinks]
    incoming = normal(*q.shape[:3], value_dim, dtype=q.dtype), torch.randn(q.shape[:3])
    expected = gradients(exact, [x.double() for x in tensors], *incoming)
    for actual, wanted in zip(gradients(ours, tensors, *incoming), expected, strict=True):
        assert_gradient(actual, wanted, q.dtype)


@pytest.mark.parametrize(
    ("heads", "dim", "value_dim", "dtype"),
    [
        (72, 576, 512, BF16),
        (5, 37, 20, F16),
        pytest.param(8, 512, 512, BF16, marks=full),
        pytest.param(300, 128, 128, BF16, marks=full),
        pytest.param(3, 1088, 1024, BF16, marks=full),
    ],
)
def test_widths_and_head_counts(target, heads, dim, value_dim, dtype):
    check(*sparse_inputs(1, 3, 90, heads, dim, 70, dtype), value_dim)


def test_sinks_the_causal_mask_and_shared_keys(target):
    q, kv, indices = sparse_inputs(2, 5, 12, 4, 192, 150)
    check(q, kv, indices, 128, sinks=torch.randn(4) + 3, causal=True, scale=0.1)
    check(q, kv[:1], indices, 128, sinks=torch.randn(4) + 3)


def backward(d_out, q, kv, indices, **options):
    results = ops.sparse_attention(
        q, kv, indices, d_out.shape[-1], split_keys=False, return_lse=True, **options
    )
    return ops.sparse_attention_backward(d_out, q, kv, indices, *results, **options)


def test_groups_are_apart_and_lengths_cut_the_indices(target):
    q, kv, d_out = normal(2, 3, 6, 192), normal(2, 30, 2, 192), normal(2, 3, 6, 128)
    indices = torch.randint(30, (2, 3, 2, 70), dtype=torch.int32)
    d_q, d_kv = backward(d_out, q, kv, indices, lengths=torch.tensor([40, 40]))
    for g, heads in enumerate((slice(0, 3), slice(3, 6))):
        expected = gradients(
            lambda q, kv, g=g: exact_sparse(q, kv, indices[:, :, g, :40], 128),
            [q[:, :, heads].double(), kv[:, :, g].double()],
            d_out[:, :, heads],
            torch.zeros(2, 3, 3),
        )
        assert_gradient(d_q[:, :, heads], expected[0], BF16)
        assert_gradient(d_kv[:, :, g], expected[1], BF16)


def test_what_is_unused_may_hold_anything_and_gets_zeros(target):
    q, kv, indices = sparse_inputs(1, 3, 200, 4, 192, 70)
    d_out, is_named = normal(1, 3, 4, 128), torch.isin(torch.arange(200), indices)
    q[0, 1], d_out[0, 1], kv[0, ~is_named] = math.nan, math.nan, math.nan
    d_q, d_kv = backward(d_out, q, kv, indices)
    assert d_q.isfinite().all() and d_kv.isfinite().all()
    assert not d_q[0, 1].any() and not d_kv[0, ~is_named].any()


@pytest.mark.parametrize(("queries", "keys", "slots"), [(0, 9, 9), (2, 0, 9), (2, 9, 0)])
def test_empty_tensors(target, queries, keys, slots):
    q, indices = normal(1, queries, 4, 192), torch.zeros(1, queries, slots, dtype=torch.int32)
    all_three = backward(q[..., :128], q, normal(1, keys, 192), indices, sinks=torch.zeros(4))
    assert [x.shape for x in all_three] == [q.shape, (1, keys, 192), (4,)]
    assert not any(x.any() for x in all_three)


@pytest.mark.parametrize(
    ("batch", "queries", "keys", "heads", "dim", "value_dim", "slots", "dtype"),
    [
        (1, 8, 8, 16, 36, 32, 16, F16),
        (1, 128, 160, 8, 512, 512, 64, BF16),
        pytest.param(2, 512, 640, 64, 512, 512, 256, BF16, marks=full),
    ],
)
def test_published_cases(hardware, batch, queries, keys, heads, dim, value_dim, slots, dtype):
    sinks = torch.randn(heads) + 3 if dim == value_dim else None
    check(*sparse_inputs(batch, queries, keys, heads, dim, slots, dtype), value_dim, sinks)


def test_rows_too_wide_for_the_gpu_are_refused(monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_TARGET", "sim:sm_86")
    q, kv, indices = sparse_inputs(1, 3, 9, 4, 1280, 5)
    with pytest.raises(ArgumentError, match="1280 columns do not fit"):
        ops.sparse_attention_backward(q, q, kv, indices, q, torch.zeros(1, 3, 4))


def test_bad_arguments_are_named(sim):
    q, kv, indices = sparse_inputs(1, 3, 9, 4, 64, 5)
    lse = torch.zeros(1, 3, 4)
    with pytest.raises(ArgumentError, match="`d_out` must have shape"):
        ops.sparse_attention_backward(q[..., :32], q, kv, indices, q, lse)
    with pytest.raises(ArgumentError, match="`lse` must have shape"):
        ops.sparse_attention_backward(q, q, kv, indices, q, lse[0])

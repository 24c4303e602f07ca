"""Attention's backward pass, against autograd through the reference."""

import math

import pytest
import torch

from attending import E4M3, STEPS, attend, inputs, normal
from tilewright import ArgumentError, ops

pytestmark = pytest.mark.usefixtures("target")
BF16, F16 = torch.bfloat16, torch.float16


def leaves(*tensors, dtype=None):
    return [x.detach().to(dtype or x.dtype).requires_grad_() for x in tensors]


def assert_near(actual, expected, dtype):
    """Terms cancel, so a row may be off by the roundings of one as large as the largest."""
    step, sizes = STEPS[dtype][0], expected.norm(dim=-1)
    errors = (actual.double() - expected).norm(dim=-1)
    assert float(errors.norm()) <= step * float(sizes.norm()) * (1 if sizes.dim() else 3)
    assert float((errors / (sizes + sizes.max())).max()) <= 2 * step


def check(q, k, v, sinks=None, through_lse=False, **options):
    d_out, d_lse = normal(*q.shape[:-1], v.shape[-1], dtype=q.dtype), torch.randn(q.shape[:-1])

    def gradients(run, dtype):
        given = leaves(*(q, k, v, sinks)[: 3 if sinks is None else 4], dtype=dtype)
        out, lse = run(*given[:3], sinks=given[3] if given[3:] else None, **options)
        loss = (out * d_out).sum() + (
            (lse.nan_to_num(neginf=0) * d_lse).sum() if through_lse else 0
        )
        return torch.autograd.grad(loss, given)

    def reference(*qkv, **options):
        return map(
            torch.stack,
            zip(*[attend(*each, **options) for each in zip(*qkv, strict=True)], strict=True),
        )

    ours = gradients(
        lambda *qkv, **more: ops.attention(*qkv, return_lse=True, splits=1, **more), None
    )
    for actual, expected in zip(ours, gradients(reference, torch.float64), strict=True):
        assert_near(actual, expected, q.dtype)


@pytest.mark.parametrize(
    ("dim", "value_dim", "dtype"),
    [(64, 64, F16), (128, 128, BF16), (192, 128, BF16), (256, 256, BF16), (20, 7, BF16)],
)
def test_head_sizes(dim, value_dim, dtype):
    check(*inputs(1, 140, 170, 2, 1, dim, dtype, value_dim), causal=True)


@pytest.mark.parametrize(("queries", "keys"), [(270, 270), (200, 67), (3, 300)])
def test_masks(queries, keys):
    q, k, v = inputs(2, queries, keys, 2, 2, 64)
    for causal, window in ((False, None), (True, None), (True, 50), (False, 130)):
        check(q, k, v, causal=causal, window=window)


def test_sinks_softcap_and_the_log_sum_exp():
    q, k, v = inputs(2, 90, 70, 4, 2, 64)
    sinks = torch.tensor([-math.inf, 0.5, 4.0, 2.0])
    check(q, k, v, sinks, through_lse=True, causal=True, softcap=2.0, scale=0.3)


@pytest.mark.parametrize("is_cache", [False, True])
def test_sequences_stay_apart_and_unused_rows_get_zero(is_cache):
    q_starts, k_starts = torch.tensor([2, 140, 140, 150]), torch.tensor([0, 160, 320, 480])
    lengths = torch.tensor([150, 20, 7])
    q, k, v = (x[0] for x in inputs(1, 153, 480, 2, 1, 64))
    d_out = normal(153, 2, 64)
    q[:2] = q[150:] = d_out[:2] = d_out[150:] = k[150:320] = v[150:320] = k[327:] = v[327:] = (
        math.nan
    )
    options = {"causal": True, "query_starts": q_starts, "key_lengths": lengths}
    stored = [x.view(3, 160, 1, 64) for x in (k, v)] if is_cache else (k, v)
    options["key_starts"] = None if is_cache else k_starts
    out, lse = ops.attention(q, *stored, return_lse=True, **options)
    ours = ops.attention_backward(d_out, q, *stored, out, lse, **options)

    exact = leaves(q, k, v, dtype=torch.float64)
    for s in (0, 2):
        own, met = slice(*q_starts[s : s + 2]), slice(k_starts[s], k_starts[s] + lengths[s])
        attend(exact[0][own], exact[1][met], exact[2][met], causal=True)[0].backward(
            d_out[own].double()
        )
    for actual, expected in zip(ours, exact, strict=True):
        assert_near(actual.view_as(expected), expected.grad, BF16)
        assert (actual.view_as(expected)[expected.isnan()] == 0).all()


def test_keys_before_every_window_may_hold_anything():
    q, k, v = inputs(1, 20, 200, 1, 1, 64)
    k[:, :151] = v[:, :151] = math.nan
    given = leaves(q, k, v)
    ops.attention(*given, causal=True, window=30).sum().backward()
    assert all(x.grad.isfinite().all() for x in given)
    assert all((x.grad[:, :151] == 0).all() for x in given[1:])


def test_queries_that_see_no_key_may_hold_anything():
    q, k, v = inputs(1, 70, 64, 1, 1, 64)
    q[:, :6] = math.nan
    given = leaves(q, k, v)
    ops.attention(*given, causal=True).backward(q)
    assert all(x.grad.isfinite().all() for x in given)
    assert (given[0].grad[:, :6] == 0).all()


def test_without_queries_or_keys_the_gradients_are_zero():
    for sizes in ((1, 0, 5), (1, 5, 0)):
        given = leaves(*inputs(*sizes, 2, 1, 64))
        ops.attention(*given).sum().backward()
        assert all((x.grad == 0).all() for x in given)


def test_there_is_no_gradient_in_fp8_or_through_descales():
    q, k, v = leaves(*inputs(1, 4, 4, 1, 1, 64))
    with pytest.raises(RuntimeError, match="no gradient through pages or descales"):
        ops.attention(q, k, v, k_descale=torch.tensor(2.0)).sum().backward()
    with pytest.raises(ArgumentError, match="`k` must be bfloat16, but is float8"):
        ops.attention(q, k.detach().to(E4M3), v.detach().to(E4M3)).sum().backward()

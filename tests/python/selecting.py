"""Inputs for `index_scores` and `top_k`, and what they should give, in float64."""

import torch

from attending import E4M3
from harness import assert_equal
from references import E2M1_VALUES


def codes(*shape):
    return torch.randn(shape).to(E4M3)


def problem(queries, keys, heads=64, dim=128, batch=()):
    k = codes(*batch, keys, dim), torch.rand(*batch, keys) + 0.5
    return codes(*batch, queries, heads, dim), k, torch.randn(*batch, queries, heads)


def paged_cache(pages, page, dim):
    """A page has its codes and then their scales."""
    memory = torch.empty(pages, page * (dim + 4), dtype=torch.uint8)
    k = memory[:, : page * dim].view(E4M3).unflatten(1, (page, dim))
    scales = memory[:, page * dim :].view(torch.float32)
    return k.copy_(codes(pages, page, dim)), scales.copy_(torch.rand(pages, page) + 0.5)


def through(table, pool):
    """A page that the pool lacks is zeros."""
    bits = pool.view(torch.uint8)
    bits = torch.cat([bits, torch.zeros_like(bits[:1])])
    pages = table.where((table >= 0) & (table < len(pool)), len(pool))
    return bits[pages].view(pool.dtype).flatten(1, 2)


def decoded(x):
    """The values that enter the products, and each row's factor."""
    codes, scales = x if isinstance(x, tuple) else (x, torch.ones(x.shape[:-1]))
    if codes.dtype in (E4M3, torch.bfloat16):
        return codes.double(), scales.double().reshape(codes.shape[:-1])
    pairs = codes.view(torch.uint8).long()
    values = torch.tensor([*E2M1_VALUES, *[-x for x in E2M1_VALUES]], dtype=torch.float64)
    values = values[torch.stack([pairs % 16, pairs // 16], -1).flatten(-2)]
    powers = 2 ** (scales.view(torch.uint8).double() - 127)
    spread = powers.repeat_interleave(32, -1)[..., : values.shape[-1]]
    return values * spread, 1 + 0 * powers[..., 0]


def masked(scores, starts=None, ends=None):
    key = torch.arange(scores.shape[-1])
    if starts is not None:
        scores = scores.masked_fill(key < starts[..., None], -torch.inf)
    return scores if ends is None else scores.masked_fill(key >= ends[..., None], -torch.inf)


def assert_scores(actual, q, k, weights, **bounds):
    """A product may be off by a share of its terms' norm: Hopper sums FP8 in only 14 bits."""
    is_fp8 = all((x[0] if isinstance(x, tuple) else x).dtype == E4M3 for x in (q, k))
    (q, of_q), (k, of_k) = decoded(q), decoded(k)

    def over_heads(terms, q, k, sign=lambda x: x):
        dots = torch.einsum("...shd,...nd->...shn", q, k)
        return (terms(dots) * sign(weights * of_q)[..., None]).sum(-2) * sign(of_k)[..., None, :]

    expected = masked(over_heads(torch.relu, q, k), **bounds)
    slack = over_heads(torch.sqrt, q * q, k * k, torch.abs) * (0.005 if is_fp8 else 1e-5)
    counts = expected.isfinite()
    assert (actual.dtype, actual.shape) == (torch.float32, expected.shape)
    assert_equal(actual[~counts], expected[~counts])
    actual, expected = actual[counts].double(), expected[counts]
    assert ((actual - expected).abs() <= slack[counts]).all()
    assert (actual - expected).square().sum() <= 5e-6 * (actual**2 + expected**2).sum()


def assert_top_k(actual, scores, k, **bounds):
    scores = masked(scores.double().masked_fill(scores.isnan(), -torch.inf), **bounds)
    count = scores.shape[-1]
    best, positions = (scores + 0.0).sort(dim=-1, descending=True, stable=True)
    chosen = positions.masked_fill(best == -torch.inf, count)[..., :k].sort().values
    expected = torch.full((*scores.shape[:-1], k), -1)
    expected[..., :count] = chosen.masked_fill(chosen == count, -1)
    assert actual.dtype == torch.int32
    assert_equal(actual, expected)

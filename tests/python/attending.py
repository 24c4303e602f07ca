"""Attention in float64, and how near to it the operator must come."""

import math

import torch

E4M3 = torch.float8_e4m3fn
# The most that rounding changes a weight by, and the share of the largest under which one is lost.
STEPS = {torch.bfloat16: (2**-8, 0), torch.float16: (2**-11, 2**-25), E4M3: (2**-4, 2**-18)}


def normal(*shape, dtype=torch.bfloat16):
    return torch.randn(shape).to(dtype)


def inputs(batch, queries, keys, heads, key_heads, dim, dtype=torch.bfloat16, value_dim=None):
    return [
        normal(batch, queries, heads, dim, dtype=dtype),
        normal(batch, keys, key_heads, dim, dtype=dtype),
        normal(batch, keys, key_heads, value_dim or dim, dtype=dtype),
    ]


def weights_of(q, k, causal=False, window=None, scale=None, softcap=None, sinks=None, rows=None):
    """For one sequence: heads x queries x keys, and each query's log-sum-exp for each head."""
    (queries, heads, dim), keys = q.shape, len(k)
    rows = torch.arange(queries) if rows is None else rows
    k = k.double().repeat_interleave(heads // k.shape[1], 1)
    logits = torch.einsum("qhd,khd->hqk", q.double()[rows], k)
    logits = logits * (dim**-0.5 if scale is None else scale)
    if softcap:
        logits = softcap * torch.tanh(logits / softcap)
    ahead = torch.arange(keys) - (rows + keys - queries)[:, None]
    is_seen = (ahead.abs() < (window or math.inf)) & (ahead <= (0 if causal else math.inf))
    is_empty = ~is_seen.any(-1, keepdim=True)
    logits = logits.masked_fill(~is_seen, -math.inf).masked_fill(is_empty, 0)
    lse = logits.logsumexp(-1, keepdim=True)
    weights = logits.softmax(-1) * ~is_empty
    if sinks is not None and keys:
        weights = weights * torch.sigmoid(lse - sinks.double()[:, None, None])
    return weights, lse.masked_fill(is_empty, -math.inf)[..., 0].T


def weighted(weights, v):
    return torch.einsum(
        "hqk,khd->qhd", weights, v.double().repeat_interleave(len(weights) // v.shape[1], 1)
    )


def attend(q, k, v, **options):
    weights, lse = weights_of(q, k, **options)
    return weighted(weights, v), lse


def relative_error(actual, expected):
    return float((actual.double() - expected).norm() / expected.norm())


def assert_attention(out, lse, q, k, v, multiplied=None, **options):
    """Of one sequence. Each weight may be rounded once, and so may the result."""
    multiplied = multiplied or q.dtype
    weights, expected_lse = weights_of(q, k, **options)
    if options.get("rows") is not None:
        out, lse = out[options["rows"]], lse[options["rows"]]
    step, least = STEPS[multiplied]
    of_logits = 0.03 if multiplied == E4M3 else 5e-4
    lost = weights.minimum(least * weights.amax(-1, keepdim=True)) if len(k) else weights
    expected, sizes = weighted(weights, v), v.double().abs()
    slack = weighted((step + of_logits) * weights + lost, sizes) + 1e-7
    excess = (out.double() - expected).abs() - expected.abs() * torch.finfo(out.dtype).eps / 2
    assert (excess <= slack).all(), f"{float((excess / slack).max())} times the limit"
    torch.testing.assert_close(lse.double(), expected_lse, rtol=2**-20, atol=of_logits)


def assert_batch(results, q, k, v, **options):
    for each in zip(*results, q, k, v, strict=True):
        assert_attention(*each, **options)


def paged(k, v, lengths, page):
    """Pools of pages in a random order, and their table. All that is not in use is poisoned."""
    batch, room = k.shape[:2]
    table = torch.randperm(batch * room // page, dtype=torch.int32).view(batch, -1)
    pools = []
    for x in (k, v):
        pool = torch.empty(table.numel(), page, *x.shape[2:])
        pool[table.flatten().long()] = poisoned(x, lengths).float().view_as(pool)
        pools.append(pool.to(x.dtype))
    is_unused = torch.arange(0, room, page) >= lengths[:, None]
    return *pools, torch.where(is_unused, torch.randint_like(table, -(2**31), 2**31 - 1), table)


def poisoned(x, lengths):
    is_unused = torch.arange(x.shape[1]) >= lengths[:, None]
    return x.float().masked_fill(is_unused[..., None, None], math.nan).to(x.dtype)

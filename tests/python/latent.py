"""Inputs for latent attention, and what it should give."""

import math

import torch

from attending import E4M3, assert_attention, normal

# By a row's bytes: its columns, those in FP8, and how many of them share a scale.
FORMATS = {656: (576, 512, 128), 584: (512, 448, 64)}


def sparse_inputs(batch, queries, keys, heads, dim, slots, dtype=torch.bfloat16):
    """Indices repeat. With room for it, one query has no key, and another none at first."""
    indices = torch.randint(keys, (batch, queries, slots), dtype=torch.int32)
    padding = torch.tensor([-1, keys, -(2**31), 2**31 - 1], dtype=torch.int32)
    is_padding = torch.rand(indices.shape) < 0.1
    is_padding[0, 0], is_padding[0, 1:2], is_padding[0, 2:3, : slots - 3] = False, True, True
    indices = torch.where(is_padding, padding[torch.randint(4, indices.shape)], indices)
    q = normal(batch, queries, heads, dim, dtype=dtype)
    return q, normal(batch, keys, dim, dtype=dtype), indices


def chosen(kv, indices, limit=None):
    return kv[indices[(indices >= 0) & (indices < (len(kv) if limit is None else limit))].long()]


def assert_query(out, lse, q, rows, **options):
    """Of one query's heads, which see these rows."""
    keys = rows[:, None]
    assert_attention(out[None], lse[None], q[None], keys, keys[..., : out.shape[-1]], **options)


def assert_sparse(results, q, kv, indices, causal=False, lengths=None, sample=None, **options):
    out, lse = results
    batch, queries, slots = indices.shape
    lengths = torch.tensor(slots) if lengths is None else lengths.view(batch, -1)
    lengths = lengths.expand(batch, queries).clamp(min=0)
    for b in range(batch):
        for s in range(queries) if sample is None else sample:
            limit = kv.shape[1] - queries + s + 1 if causal else None
            rows = chosen(kv[b % len(kv)], indices[b, s, : lengths[b, s]], limit)
            assert_query(out[b, s], lse[b, s], q[b, s], rows, **options)


def exact_sparse(q, kv, indices, value_dim, causal=False, scale=None, sinks=None):
    """In the type of its arguments, for autograd."""
    keys, queries = kv.shape[1], q.shape[1]
    limit = torch.arange(queries)[:, None] + keys - queries + 1 if causal else keys
    is_valid = (indices >= 0) & (indices < limit)
    rows = kv[torch.arange(len(q))[:, None, None] % len(kv), torch.where(is_valid, indices, 0)]
    logits = q @ rows.transpose(2, 3) * (scale or q.shape[-1] ** -0.5)
    is_empty = ~is_valid.any(-1)[..., None, None]
    logits = logits.masked_fill(~is_valid[:, :, None], -math.inf).masked_fill(is_empty, 0)
    lse = logits.logsumexp(-1, keepdim=True)
    weights = logits.softmax(-1) * ~is_empty
    if sinks is not None:
        weights = weights * torch.sigmoid(lse - sinks[:, None])
    return weights @ rows[..., :value_dim], lse.masked_fill(is_empty, 0)[..., 0]


def packed_cache(pages, page, row_bytes):
    """Random rows in one of DeepSeek's formats, and all that they stand for. Pages are padded."""
    dim, coded, group = FORMATS[row_bytes]
    sizes = 2.0 ** torch.randint(-3, 2, (pages, page, coded // group, 1))
    x = torch.randn(pages, page, coded // group, group) * sizes
    scales = x.abs().amax(-1, keepdim=True) / 448
    if row_bytes == 584:
        scales = scales.log2().ceil().exp2()
    codes, rest = (x / scales).to(E4M3), normal(pages, page, dim - coded)
    rows = torch.cat([(codes.float() * scales).flatten(2).bfloat16(), rest], -1)
    codes, rest = codes.flatten(2).view(torch.uint8), rest.view(torch.uint8)
    if row_bytes == 656:
        parts = [torch.cat([codes, scales.flatten(2).view(torch.uint8), rest], -1)]
    else:
        exponents = torch.nn.functional.pad(scales.flatten(2).log2() + 127, (0, 1), value=255)
        parts = [torch.cat([codes, rest], -1), exponents.to(torch.uint8)]
    memory = torch.full((pages, -(-page * row_bytes // 576) * 576), 255, dtype=torch.uint8)
    memory[:, : page * row_bytes] = torch.cat([part.flatten(1) for part in parts], 1)
    return memory[:, : page * row_bytes].view(pages, page, 1, row_bytes), rows.flatten(0, 1)


def assert_like_flash_mla(out, lse, exact_out, exact_lse):
    """The bounds of its own tests for prefill, which compare with a result in bfloat16."""
    for ours, exact, absolute, relative in (
        (out, exact_out, 8e-4, 3.01 / 128),
        (lse, exact_lse, 1e-6, 2.01 / 65536),
    ):
        error = (ours.double() - exact).abs()
        assert ((error <= absolute) | (error <= relative * exact.abs())).all()
    ours, rounded = out.double(), exact_out.bfloat16().double()
    assert (ours - rounded).square().sum() < 7e-6 * (ours.square() + rounded.square()).sum()

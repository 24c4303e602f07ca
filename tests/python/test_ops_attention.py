"""Attention's forward pass in 16 bits, over batches, packed rows, caches and pages."""

import math

import pytest
import torch

from attending import E4M3, assert_attention, assert_batch, inputs, normal, paged, poisoned
from harness import ints
from tilewright import ArgumentError, ops

pytestmark = pytest.mark.usefixtures("target")
BF16, F16 = torch.bfloat16, torch.float16
full = pytest.mark.full


def attend(q, k, v, splits=1, **options):
    return ops.attention(q, k, v, return_lse=True, splits=splits, **options)


def check(q, k, v, splits=1, **options):
    assert_batch(attend(q, k, v, splits, **options), q, k, v, **options)


@pytest.mark.parametrize(
    ("dim", "value_dim", "dtype"),
    [
        (64, 64, F16),
        (128, 128, BF16),
        (192, 128, BF16),
        (256, 256, BF16),
        (20, 7, BF16),
        pytest.param(512, 512, BF16, marks=full),
        *[
            pytest.param(*each, marks=full)
            for each in [(80, 80, BF16), (256, 256, F16), (32, 256, F16)]
        ],
    ],
)
def test_head_sizes(dim, value_dim, dtype):
    check(*inputs(1, 150, 270, 2, 1, dim, dtype, value_dim), causal=True)
    check(*inputs(2, 3, 200, 6, 2, dim, dtype, value_dim))


@pytest.mark.parametrize(
    ("queries", "keys"), [(129, 127), (65, 1), (300, 129), (1, 128), (64, 257), (1, 1)]
)
def test_masks(queries, keys):
    q, k, v = inputs(1, queries, keys, 2, 1, 64)
    for causal in (False, True):
        for window in (None, 1, 100):
            check(q, k, v, causal=causal, window=window)


def test_a_window_reads_no_key_before_it():
    q, k, v = inputs(1, 70, 500, 2, 1, 64)
    stale = [torch.cat([torch.full_like(x[:, :381], math.nan), x[:, 381:]], 1) for x in (k, v)]
    assert_batch(attend(q, *stale, causal=True, window=50), q, k, v, causal=True, window=50)


@pytest.mark.parametrize("splits", [1, 3])
def test_sinks_and_softcap(splits):
    sinks = torch.tensor([-math.inf, 0.5, 6.0, math.inf])
    for queries in (2, 130):
        q, k, v = inputs(1, queries, 100, 4, 1, 64)
        check(q, k, v, splits, causal=True, sinks=sinks, softcap=3.0, scale=0.5)


@pytest.mark.parametrize("dtype", [BF16, F16])
@pytest.mark.parametrize("step", [0.0, 0.05, 0.4, 3.0, -3.0, 1e4, 1e12, 1e30])
def test_logits_of_any_size_that_rise_or_fall(dtype, step):
    """Whole numbers make the scores exact, and the last keys tie."""
    q, k, v = inputs(1, 70, 400, 1, 1, 64, dtype)
    q, k = torch.zeros_like(q), torch.zeros_like(k)
    q[..., 0], k[0, :, 0, 0] = math.copysign(1, step), (torch.arange(400) - 150).clamp(max=200)
    for splits in (1, 2):
        check(q, k, v, splits, causal=True, scale=abs(step))


def test_a_huge_softcap_and_a_tiny_scale_lose_nothing():
    q, k, v = inputs(1, 70, 150, 1, 1, 64)
    for softcap in (30.0, 1e6, 1e18):
        check(q, k, v, softcap=softcap)
    check(q * 2.0**50, k * 2.0**50, v, scale=2.0**-103)


def test_wide_random_logits():
    q, k, v = inputs(1, 70, 600, 1, 1, 64)
    for scale in (1.0, 8.0):
        check(q.round(), k.round(), v, scale=scale)


def test_a_nan_reaches_the_rows_that_see_it():
    q, k, v = inputs(1, 200, 200, 1, 1, 64)
    k[0, 150, 0, 3] = math.nan
    for splits in (1, 2):
        out, lse = attend(q, k, v, splits, causal=True)
        assert out[0, :, 0].isnan().all(-1).tolist() == [False] * 150 + [True] * 50
        assert torch.equal(lse.isnan(), out.isnan().any(-1))


def test_more_jobs_than_blocks_take_turns():
    q, k, v = inputs(35, 1, 3, 4, 4, 64)
    check(q, k, v, causal=True)


@full
def test_many_long_jobs():
    check(*inputs(3, 390, 390, 12, 4, 64), causal=True)


@pytest.mark.parametrize(
    ("queries", "keys"),
    [((130, 0, 1, 200), (130, 9, 0, 260)), ((1, 2, 0, 1, 30), (5, 140, 3, 1, 20))],
)
def test_packed_sequences_stay_apart(queries, keys):
    """Some rows before and after belong to none."""
    q_starts, k_starts = (ints(3, *counts).cumsum(0) for counts in (queries, keys))
    q, k, v = (x[0] for x in inputs(1, int(q_starts[-1]) + 5, int(k_starts[-1]) + 5, 4, 2, 64))
    for x in (k, v):
        x[:3] = x[-5:] = x[k_starts[2] : k_starts[3]] = math.nan
    out, lse = attend(q, k, v, causal=True, query_starts=q_starts, key_starts=k_starts)
    for s in range(len(queries)):
        own, met = slice(*q_starts[s : s + 2]), slice(*k_starts[s : s + 2])
        assert_attention(
            out[own], lse[own], q[own], k[met].nan_to_num(), v[met].nan_to_num(), causal=True
        )
    for outside in (slice(3), slice(-5, None)):
        assert (out[outside] == 0).all()
        assert (lse[outside] == -math.inf).all()


@pytest.mark.parametrize("cache", [BF16, E4M3])
@pytest.mark.parametrize(
    "page", [None, 16, 1, pytest.param(24, marks=full), pytest.param(384, marks=full)]
)
def test_decoding_reads_only_what_the_lengths_allow(page, cache):
    q, k, v = inputs(4, 2, 384, 8, 2, 64)
    k, v, lengths = k.to(cache), v.to(cache), ints(257, 0, 1, 128)
    *stored, table = (
        paged(k, v, lengths, page) if page else (poisoned(k, lengths), poisoned(v, lengths), None)
    )
    for splits, window in ((1, None), (3, None), (1, 70)):
        options = {"causal": True, "window": window}
        out, lse = attend(q, *stored, splits, key_lengths=lengths, page_table=table, **options)
        for s, n in enumerate(lengths):
            assert_attention(out[s], lse[s], q[s], k[s, :n], v[s, :n], **options)


@pytest.mark.parametrize("cache", [BF16, E4M3])
def test_packed_queries_over_pages(cache):
    q, k, v = inputs(3, 90, 256, 2, 1, 64)
    q, k, v = q.flatten(0, 1), k.to(cache), v.to(cache)
    starts, lengths = ints(0, 200, 201, 270), ints(250, 33, 69)
    *pools, table = paged(k, v, lengths, 32)
    out, lse = attend(
        q, *pools, causal=True, query_starts=starts, key_lengths=lengths.long(), page_table=table
    )
    for s, n in enumerate(lengths):
        own = slice(*starts[s : s + 2])
        assert_attention(out[own], lse[own], q[own], k[s, :n], v[s, :n], causal=True)


def test_a_window_over_pages_reads_no_key_before_it():
    q, k, v = inputs(1, 1, 256, 4, 1, 64)
    stale = [torch.cat([torch.full_like(x[:, :103], math.nan), x[:, 103:]], 1) for x in (k, v)]
    *pools, table = paged(*stale, ints(250), 16)
    table[:, :6] = -7
    results = attend(q, *pools, window=147, key_lengths=ints(250), page_table=table)
    assert_batch(results, q, k[:, :250], v[:, :250], window=147)


def test_wild_lengths_starts_and_pages_stay_within_the_tensors():
    q, k, v = inputs(2, 1, 32, 2, 1, 64)
    assert_batch(attend(q, k, v, key_lengths=ints(2**31 - 1, 33)), q, k, v)
    out, _ = attend(q, k, v, key_lengths=ints(-5, 64), page_table=ints(0, 1, 9, -1).view(2, 2))
    assert (out == 0).all()
    assert_batch(attend(q, k, v, key_lengths=torch.tensor([2**31, 2**32 + 1])), q, k, v)
    assert (attend(q[0], k[0], v[0], query_starts=ints(0), key_starts=ints(0))[0] == 0).all()
    starts, inside = ints(-3, 7, 2**31 - 1), ints(0, 7, 32)
    wild, tame = (
        attend(k[0], k[0], v[0], query_starts=s, key_starts=s)[0] for s in (starts, inside)
    )
    assert torch.equal(wild, tame)


def test_any_strides():
    fused = normal(2, 70, 3, 2, 64)
    check(*fused.unbind(2), causal=True)
    check(*normal(3, 2, 2, 70, 64).transpose(2, 3), causal=True)
    q, k, v = inputs(2, 5, 70, 2, 1, 64)
    check(q, k.expand(2, 70, 2, 64), v.expand(2, 70, 2, 64))
    check(normal(2, 5, 2, 65)[..., 1:], k, normal(2, 70, 1, 128)[..., ::2])


def test_the_usual_splits_and_a_float32_result():
    q, k, v = inputs(1, 1, 2000, 4, 1, 64)
    results = ops.attention(q, k, v, out_dtype=torch.float32, return_lse=True)
    assert results[0].dtype == torch.float32
    assert_batch(results, q, k, v)


@pytest.mark.parametrize("sizes", [(0, 5, 5), (2, 0, 5), (2, 5, 0)])
def test_nothing_to_attend(sizes):
    out, lse = attend(*inputs(*sizes, 2, 1, 64))
    assert out.shape == (*sizes[:2], 2, 64)
    assert (out == 0).all()
    assert (lse == -math.inf).all()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            lambda: {"q": normal(5, 4, 64)},
            "`q` must be batch x rows x heads x columns without `query_starts`",
        ),
        (
            lambda: {"q": normal(2, 5, 3, 64)},
            "the 3 heads of `q` must be a multiple of the 2 of `k`",
        ),
        (lambda: {"q": normal(1, 5, 4, 64)}, "`k` has 2 sequences, but `q` has 1"),
        (lambda: {"q": normal(2, 5, 4, 32)}, "with the columns of `q`"),
        (lambda: {"q": torch.randn(2, 5, 4, 64)}, "`q` must be bfloat16, float16 or float8_e4m3"),
        (lambda: {"k": normal(2, 9, 2, 64, dtype=F16)}, "`k` must be bfloat16 or float8_e4m3"),
        (lambda: {"v": normal(2, 8, 2, 64)}, "with the rows and heads of `k`"),
        (lambda: {"v": normal(2, 9, 2, 520)}, "must be from 1 to 512, but is 520"),
        (lambda: {"window": 0}, "`window` must be from 1"),
        (lambda: {"scale": -1.0}, "`scale` must be from 0 to 1e38"),
        (lambda: {"softcap": 0.0}, "`softcap` must be from 1e-18"),
        (lambda: {"splits": 500}, "`splits` must be from 1 to 128"),
        (lambda: {"sinks": torch.zeros(2)}, r"`sinks` must have shape \(4\)"),
        (lambda: {"key_lengths": ints(1)}, "one for each sequence"),
        (lambda: {"key_starts": ints(0, 1)}, "`key_starts` needs `query_starts`"),
        (lambda: {"page_table": ints(0, 1).view(2, 1)}, "`page_table` needs `key_lengths`"),
        (lambda: {"k_descale": torch.ones(2, 4)}, r"must broadcast to \(2, 2\)"),
    ],
)
def test_refusals(change, message):
    with pytest.raises(ArgumentError, match=message):
        ops.attention(**dict(zip("qkv", inputs(2, 5, 9, 4, 2, 64), strict=True)) | change())

"""Latent attention's forward pass: by indices, over sequences and pages, and from FP8 caches."""

import math

import pytest
import torch

from attending import E4M3, assert_attention, normal, paged
from harness import compiling_forbidden, ints
from latent import (
    FORMATS,
    assert_like_flash_mla,
    assert_query,
    assert_sparse,
    chosen,
    exact_sparse,
    packed_cache,
    sparse_inputs,
)
from tilewright import ArgumentError, CompileError, ops

BF16, F16 = torch.bfloat16, torch.float16
full = pytest.mark.full
both_schedules = pytest.mark.parametrize("split", [False, True])
few_and_many_heads = pytest.mark.parametrize("heads", [4, 36])  # Hopper has a kernel for each.


def check(q, kv, indices, value_dim, split=False, sample=None, **options):
    results = ops.sparse_attention(
        q, kv, indices, value_dim, split_keys=split, return_lse=True, **options
    )
    assert_sparse(results, q, kv, indices, sample=sample, **options)


@pytest.mark.parametrize(
    ("heads", "dim", "value_dim", "dtype"),
    [
        (72, 576, 512, BF16),
        (8, 512, 512, F16),
        (27, 320, 256, BF16),
        (5, 37, 20, BF16),
        pytest.param(300, 128, 128, BF16, marks=full),
        pytest.param(16, 448, 384, F16, marks=full),
        pytest.param(3, 1088, 1024, BF16, marks=full),
    ],
)
def test_widths_and_head_counts(target, heads, dim, value_dim, dtype):
    check(*sparse_inputs(1, 3, 90, heads, dim, 130, dtype), value_dim)


@pytest.mark.parametrize(("heads", "split"), [(4, False), (4, True), (36, False)])
def test_sinks_lengths_and_the_causal_mask(target, heads, split):
    q, kv, indices = sparse_inputs(2, 4, 50, heads, 192, 300)
    sinks = torch.tensor([-math.inf, 0.5, 6.0, math.inf] * (heads // 4))
    lengths = ints(300, 7, 999, 129, 0, -5, 64, 200).view(2, 4)
    check(q, kv, indices, 128, split, sinks=sinks, causal=True, lengths=lengths, scale=0.2)
    check(q, kv[:1], indices.long(), 128, split, sinks=sinks, lengths=ints(65, 250))


def test_more_queries_than_processors(target):
    q, kv, indices = sparse_inputs(1, 280, 40, 33, 192, 3)
    check(q, kv, indices, 128, sample=[0, 1, 2, 131, 132, 133, 263, 264, 279])


@few_and_many_heads
def test_groups_of_heads_have_their_own_keys(target, heads):
    q, kv = normal(2, 3, 2 * heads, 192), normal(2, 30, 2, 192)
    indices = torch.randint(-3, 30, (2, 3, 2, 70), dtype=torch.int32)
    out, lse = ops.sparse_attention(q, kv, indices, 128, split_keys=False, return_lse=True)
    for g, own in enumerate((slice(heads), slice(heads, None))):
        results = out[:, :, own], lse[:, :, own]
        assert_sparse(results, q[:, :, own], kv[:, :, g], indices[:, :, g])


@few_and_many_heads
def test_rows_that_no_index_names_may_hold_anything(target, heads):
    q, kv, indices = sparse_inputs(1, 3, 200, heads, 192, 70)
    indices[indices == 0] = -1
    is_named = torch.isin(torch.arange(200), indices)
    check(q, torch.where(is_named[:, None], kv, math.nan), indices, 128)


@both_schedules
@pytest.mark.parametrize("step", [0.0, 0.05, 3.0, -3.0, 1e12])
def test_logits_that_rise_or_fall(target, split, step):
    """Whole numbers make the scores exact."""
    q, kv = torch.zeros(1, 1, 4, 192, dtype=BF16), normal(1, 400, 192)
    q[..., -1], kv[..., -1] = math.copysign(1, step), torch.arange(400) // 2
    check(q, kv, torch.arange(400, dtype=torch.int32).view(1, 1, -1), 128, split, scale=abs(step))


def test_any_strides_and_alignment(target):
    q, kv, indices = sparse_inputs(2, 3, 40, 4, 400, 20)
    check(q[..., 8:200], kv[:, ::2, 16:208], indices[..., ::2], 128)
    check(q[..., 1:385:2].transpose(1, 2), kv[..., 3:195], indices[:, [0, 1, 2, 0]], 128)


@few_and_many_heads
@pytest.mark.parametrize(("queries", "keys", "slots"), [(0, 9, 9), (2, 0, 9), (2, 9, 0)])
def test_empty_tensors(target, heads, queries, keys, slots):
    indices = torch.zeros(1, queries, slots, dtype=torch.int32)
    check(normal(1, queries, heads, 192), normal(1, keys, 192), indices, 128)


def test_within_the_bounds_of_flash_mla(target):
    q, kv = normal(1, 1, 72, 576) / 10, normal(1, 999, 576) / 10
    indices = torch.randperm(999, dtype=torch.int32)[:512].view(1, 1, -1)
    results = ops.sparse_attention(q, kv, indices, scale=0.5, split_keys=False, return_lse=True)
    exact = exact_sparse(q.double(), kv.double(), indices, 512, scale=0.5)
    assert_like_flash_mla(*results, *exact)


@pytest.mark.parametrize(
    ("queries", "keys", "heads", "dim", "value_dim", "slots", "dtype", "option"),
    [
        (32, 32, 16, 192, 128, 16, F16, None),
        (128, 128, 32, 576, 512, 64, F16, "causal"),
        *[
            pytest.param(*each, marks=full)
            for each in [
                (4096, 4096, 32, 512, 512, 128, F16, None),
                (2777, 4096, 32, 512, 512, 128, F16, None),
                (4096, 3973, 32, 512, 512, 128, F16, None),
                (4096, 4096, 32, 512, 512, 128, F16, "sinks"),
                (4096, 4096, 64, 512, 512, 128, BF16, "sinks"),
                (2999, 4096, 64, 512, 512, 128, BF16, "sinks"),
            ]
        ],
    ],
)
def test_published_cases(hardware, queries, keys, heads, dim, value_dim, slots, dtype, option):
    options = {"causal": True, "sinks": torch.randn(heads)}
    sample = [*range(0, queries, queries // 32), 1, 2, queries - 1]
    given = sparse_inputs(1, queries, keys, heads, dim, slots, dtype)
    check(*given, value_dim, None, sample, **({option: options[option]} if option else {}))


def assert_dense(results, q, kv, lengths, value_dim, **options):
    for out, lse, queries, rows, length in zip(*results, q, kv, lengths.clamp(min=0), strict=True):
        keys = rows[:length, None]
        assert_attention(out, lse, queries, keys, keys[..., :value_dim], BF16, **options)


@both_schedules
@pytest.mark.parametrize("page", [64, pytest.param(1, marks=full), pytest.param(24, marks=full)])
def test_pages_of_sequences_that_differ_in_length(target, split, page):
    q, kv = normal(5, 2, 40, 192), normal(5, 384, 1, 192)
    lengths = ints(384, 0, 1, 65, 200)
    pool, _, table = paged(kv, kv, lengths, page)
    for causal in (False, True):
        results = ops.latent_attention(
            q, pool, 128, causal=causal, key_lengths=lengths, page_table=table, split_keys=split,
            return_lse=True,
        )  # fmt: skip
        assert_dense(results, q, kv[:, :, 0], lengths, 128, causal=causal)


@both_schedules
def test_a_causal_prefill(target, split):
    q, kv, sinks = normal(1, 150, 3, 128), normal(1, 140, 128), torch.randn(3)
    results = ops.latent_attention(
        q, kv, 128, causal=True, sinks=sinks, split_keys=split, return_lse=True
    )
    assert_dense(results, q, kv, ints(140), 128, causal=True, sinks=sinks)


def test_more_short_sequences_than_processors_are_split(target):
    q, kv = normal(150, 1, 2, 128), normal(150, 200, 128)
    lengths = torch.randint(-20, 40, (150,), dtype=torch.int32)
    lengths[::9] = 200
    results = ops.latent_attention(
        q, kv, 128, key_lengths=lengths, split_keys=True, return_lse=True
    )
    assert_dense(results, q, kv, lengths, 128)


@both_schedules
@pytest.mark.parametrize("dtype", [E4M3, pytest.param(BF16, marks=full)])
def test_an_fp8_cache_with_descales(target, split, dtype):
    q, kv = normal(2, 1, 16, 576, dtype=dtype), normal(2, 256, 1, 576, dtype=E4M3)
    lengths = ints(250, 3)
    pool, _, table = paged(kv, kv, lengths, 64)
    results = ops.latent_attention(
        q, pool, key_lengths=lengths, page_table=table, q_descale=torch.tensor(0.5),
        kv_descale=torch.tensor([3.0]), split_keys=split, return_lse=True,
    )  # fmt: skip
    assert_dense(results, q.double() / 2, kv[:, :, 0].double() * 3, lengths, 512)


@both_schedules
@pytest.mark.parametrize("row_bytes", FORMATS)
def test_deepseeks_fp8_caches(target, split, row_bytes):
    cache, rows = packed_cache(5, 16, row_bytes)
    q, _, indices = sparse_inputs(1, 3, 80, 16, rows.shape[1], 260 if split else 130)
    results = ops.sparse_decode(q, cache, indices, split_keys=split, return_lse=True)
    assert_sparse(results, q, rows[None], indices)


@pytest.mark.parametrize(("split", "is_packed"), [(False, True), (True, False)])
def test_two_caches_feed_one_softmax(target, split, is_packed):
    (window, near), (pooled, far) = packed_cache(3, 32, 584), packed_cache(50, 2, 584)
    if not is_packed:
        window, pooled = near.view(3, 32, -1), far.view(50, 2, -1)
    q, _, indices = sparse_inputs(3, 1, 96, 8, 512, 70)
    extra = torch.randint(-1, 101, (3, 1, 200), dtype=torch.int32)
    lengths, extra_lengths, sinks = ints(70, 0, 64), ints(200, 65, 0), torch.randn(8)
    out, lse = ops.sparse_decode(
        q, window, indices, sinks=sinks, lengths=lengths, extra_cache=pooled, extra_indices=extra,
        extra_lengths=extra_lengths, split_keys=split, return_lse=True,
    )  # fmt: skip
    for b in range(3):
        own = chosen(near, indices[b, 0, : lengths[b]])
        rows = torch.cat([own, chosen(far, extra[b, 0, : extra_lengths[b]])])
        assert_query(out[b, 0], lse[b, 0], q[b, 0], rows, sinks=sinks)


@full
def test_hoppers_kernels_spill_nothing(monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_TARGET", "cuda:sm_90a")
    q, kv, indices = sparse_inputs(1, 2, 64, 128, 576, 64)
    v4, sinks, lengths = q[..., :512], torch.zeros(128), ints(9)

    def calls():
        out, lse = ops.sparse_attention(q, kv, indices, return_lse=True)
        ops.sparse_attention_backward(out, q, kv, indices, out, lse)
        ops.sparse_attention(v4, kv[..., :512], indices, sinks=sinks, lengths=lengths)
        for pool in (kv, kv.to(E4M3)):
            ops.latent_attention(q, pool, key_lengths=lengths, page_table=indices[:, 0])
        ops.sparse_decode(q, packed_cache(1, 64, 656)[0], indices)
        cache = packed_cache(1, 64, 584)[0]
        ops.sparse_decode(v4, cache, indices, sinks=sinks, extra_cache=cache, extra_indices=indices)

    assert ops.precompile(calls) == []


@full
def test_after_precompile_no_size_compiles(target):
    def calls(batch, queries, entries):
        q, pool = normal(batch, queries, 8, 128), normal(3, 16, 128)
        table, lengths = torch.zeros(batch, entries).int(), torch.ones(batch).int()
        ops.attention(q, *[pool[:, :, None]] * 2, key_lengths=lengths, page_table=table)
        ops.latent_attention(q, pool, 128, key_lengths=lengths, page_table=table, split_keys=True)
        return ops.sparse_decode(q, pool, table[:, None].repeat(1, queries, 1), 128)

    ops.precompile(lambda: calls(1, 1, 64))
    with compiling_forbidden():
        for sizes in [(2, 1, 33), (1, 5, 1)]:
            assert calls(*sizes).shape == (*sizes[:2], 8, 128)
        with pytest.raises(CompileError, match="`index_scores` needs this kernel"):
            ops.index_scores(normal(2, 7, 48), normal(9, 48), torch.ones(2, 7))


def test_bad_arguments_are_named(sim):
    q, kv, indices = sparse_inputs(2, 3, 9, 4, 576, 5)
    cache, _ = packed_cache(2, 4, 656)
    v4, _ = packed_cache(2, 4, 584)
    shifted = torch.zeros(1, 4, 660, dtype=torch.uint8)[..., 1:657]
    sparse, decode, dense = ops.sparse_attention, ops.sparse_decode, ops.latent_attention
    for call, message in [
        (lambda: sparse(q[0], kv, indices), "`q` must be batch x queries"),
        (lambda: sparse(q.float(), kv, indices), "`q` must be bfloat16 or float16"),
        (lambda: sparse(q, kv.half(), indices), "`kv` must be bfloat16"),
        (lambda: sparse(q, kv[0], indices), "`kv` must be batch x keys"),
        (lambda: sparse(q, kv[..., :512], indices), "with the columns of `q`"),
        (lambda: sparse(q, kv.repeat(2, 1, 1), indices), "1 sequence or the 2 of `q`"),
        (lambda: sparse(q, normal(2, 9, 3, 576), indices), "multiple of the 3"),
        (lambda: sparse(q, kv, indices[:, :2]), "a row for each query"),
        (lambda: sparse(q, kv, indices.float()), "`indices` must be int32 or int64"),
        (lambda: sparse(q, kv, indices, 577), "`value_dim` must be from 1 to 576"),
        (lambda: sparse(q, kv, indices, scale=-1.0), "`scale`"),
        (lambda: sparse(q, kv, indices, sinks=torch.zeros(3)), "`sinks`"),
        (lambda: sparse(q, kv, indices, lengths=ints(1, 2, 3)), "`lengths`"),
        (lambda: decode(q, v4, indices), "656 bytes in a row for 576 columns"),
        (lambda: decode(q[..., :512], v4[:, ::2], indices), "must be contiguous"),
        (lambda: decode(q, shifted, indices), "multiples of 4 bytes"),
        (lambda: decode(q, cache, indices, extra_cache=cache), "go together"),
        (lambda: decode(q, cache, indices, extra_cache=kv, extra_indices=indices), "uint8"),
        (lambda: dense(q, kv, page_table=indices[0]), "needs `key_lengths`"),
        (lambda: decode(q.half(), cache, indices), "`q` must be bfloat16"),
        (lambda: dense(q, kv[:1]), "1 sequences, but `q` has 2"),
        (lambda: dense(q, kv, kv_descale=torch.ones(2)), "`kv_descale`"),
    ]:
        with pytest.raises(ArgumentError, match=message):
            call()

"""Attention in FP8. The reference takes the decoded inputs, so their rounding does not count.

Random inputs hide most of what can go wrong, so the checks are directed. Each takes a function of
one head's `q`, `k`, `v` and a scale, and is also tried on a kernel with a planted fault.
"""

import math

import pytest
import torch
import torch.nn.functional as F

from attending import (
    E4M3,
    assert_attention,
    assert_batch,
    attend,
    inputs,
    normal,
    paged,
    poisoned,
    relative_error,
)
from fp8_attention import FAULTS, fp8_attention
from tilewright import ops

DIM, UNIT = 128, 128**-0.5
# By the deviation of the logits.
MOST_ERROR = {1: 0.03, 3: 0.015}


def operator(q, k, v, scale, splits=1):
    return ops.attention(*(x[None, :, None] for x in (q, k, v)), scale=scale, splits=splits)[
        0, :, 0
    ]


def codes(rows, value=None):
    return (
        normal(rows, DIM, dtype=E4M3) if value is None else torch.full((rows, DIM), value).to(E4M3)
    )


def error_of(out, q, k, v, scale):
    return relative_error(out, attend(q[:, None], k[:, None], v[:, None], scale=scale)[0][:, 0])


def check_random(run, keys=256, rows=1024):
    q, k, v = codes(rows), codes(keys), codes(keys)
    for deviation, limit in MOST_ERROR.items():
        assert error_of(run(q, k, v, deviation * UNIT), q, k, v, deviation * UNIT) <= limit


def check_one_above_many(run, bits, count, value, expected, rows=65):
    """One key's weight is 2^bits times that of each of the others, whose values are 1."""
    for place in (0, count // 2, count):
        q, k, v = torch.zeros(rows, DIM), torch.zeros(count + 1, DIM), torch.ones(count + 1, DIM)
        q[:, 0], k[place, 0], v[place] = 1, 1, value
        out = run(q.to(E4M3), k.to(E4M3), v.to(E4M3), bits * math.log(2))
        assert float((out.float() / expected - 1).abs().max()) <= 0.01


def check_offset(run):
    check_one_above_many(run, 12, 4096, value=0, expected=0.5)


def check_uniform(run, keys=4096, rows=65):
    assert (run(codes(rows, 0.0), codes(keys), codes(keys, 1.0), UNIT) == 1).all()
    out = run(codes(rows), codes(keys), codes(keys, 1.0), UNIT)
    assert abs(float(out.float().mean()) - 1) <= 0.005


def check_small_and_large_codes(run):
    small = (torch.randn(1024, DIM) / 64).to(E4M3)
    large, k = ((torch.randn(rows, DIM).sign() * 448).to(E4M3) for rows in (1024, 256))
    v = codes(256)
    for q, scale in ((small, UNIT / 7), (large, UNIT / 448**2)):
        assert error_of(run(q, k, v, scale), q, k, v, scale) <= MOST_ERROR[1]


@pytest.mark.parametrize(
    "check", [check_random, check_offset, check_uniform, check_small_and_large_codes]
)
def test_the_checks_pass(target, check):
    check(operator)


@pytest.fixture
def gpu_only(target):
    if not target.startswith("cuda"):
        pytest.skip("too long for the simulator")


@pytest.mark.parametrize("keys", [4096, 32768, 131072])
def test_long_random_and_uniform_sequences(gpu_only, keys):
    check_random(operator, keys)
    check_uniform(operator, keys)


@pytest.mark.parametrize("rows", [1, 65])
def test_small_terms_are_not_lost_in_a_long_sum(gpu_only, rows):
    check_one_above_many(operator, 16, 131072, value=1, expected=1, rows=rows)


@pytest.mark.parametrize("softcap", [None, 2.0])
@pytest.mark.parametrize("queries", [1, 70])
def test_descales_for_each_sequence_and_head(target, queries, softcap):
    given = inputs(2, queries, 140, 4, 2, 64, E4M3)
    descales = torch.rand(3, 2, 2) + 0.6
    descales[0] *= 1e-6
    descales[1] *= 1e6
    named = {f"{name}_descale": each for name, each in zip("qkv", descales, strict=True)}
    results = ops.attention(*given, softcap=softcap, return_lse=True, splits=1, **named)
    decoded = [
        x.double() * each.repeat_interleave(x.shape[2] // 2, 1)[:, None, :, None]
        for x, each in zip(given, descales, strict=True)
    ]
    assert_batch(results, *decoded, multiplied=E4M3, softcap=softcap)


def test_descales_broadcast_and_may_be_zero_but_not_negative(target):
    q, k, v = inputs(2, 1, 40, 4, 2, 64, E4M3)
    out = ops.attention(
        q, k, v, k_descale=torch.tensor(0.0), v_descale=torch.tensor([1.0, 2.0]), splits=1
    )
    means = (
        (v.double() * torch.tensor([[1.0], [2.0]])).mean(1, keepdim=True).repeat_interleave(2, 2)
    )
    assert relative_error(out, means) < 2**-8
    out = ops.attention(q, k, v, q_descale=torch.tensor([[1.0], [-1.0]]), splits=1)
    assert out.isnan().flatten(1).float().mean(1).tolist() == [0, 1]


@pytest.mark.parametrize("dim", [64, 128, 192, 256])
def test_each_key_alone_gives_its_value(target, dim):
    signs = (torch.arange(256)[:, None] >> torch.arange(8) & 1) * 2.0 - 1
    k = F.pad(signs, (0, dim - 8)).to(E4M3)
    v = (torch.randint(8, 0x7F, (256, dim)) + 128 * torch.randint(2, (256, dim))).byte().view(E4M3)
    for rows in (slice(None), slice(100, 160)):
        assert torch.equal(operator(k[rows], k, v, 50.0), v[rows].bfloat16())


def test_log_sum_exps_and_merged_splits(target):
    q, k, v = inputs(1, 128, 700, 1, 1, DIM, E4M3)
    for deviation in (1, 8):
        expected, expected_lse = attend(q[0], k[0], v[0], scale=deviation * UNIT)
        whole, split = (
            ops.attention(q, k, v, scale=deviation * UNIT, return_lse=True, splits=n)
            for n in (1, 4)
        )
        for out, lse in (whole, split):
            assert float((lse[0] - expected_lse).abs().max()) <= 0.03
            assert relative_error(out[0], expected) <= MOST_ERROR[1]
        assert relative_error(split[0], whole[0].double()) <= MOST_ERROR[1]


@pytest.mark.parametrize(("queries", "keys"), [(1, 1), (127, 129), (300, 127), (2, 257)])
def test_edges(target, queries, keys):
    q, k, v = inputs(1, queries, keys, 2, 1, 64, E4M3)
    for options in ({"causal": True}, {"window": 30}):
        assert_batch(
            ops.attention(q, k, v, return_lse=True, splits=1, **options), q, k, v, **options
        )
    q, k = (x.float().sign().to(E4M3) for x in (q, k))
    for scale in (400.0, 1e20):
        assert_batch(
            ops.attention(q, k, v, causal=True, scale=scale, return_lse=True, splits=1),
            q,
            k,
            v,
            causal=True,
            scale=scale,
        )


@pytest.mark.parametrize("queries", [1, 66])
@pytest.mark.parametrize("page", [None, 16])
def test_nans_beyond_the_lengths(target, queries, page):
    q, k, v = inputs(3, queries, 256, 4, 2, DIM, E4M3)
    lengths = torch.tensor([131, 0, 7], dtype=torch.int32)
    *stored, table = (
        paged(k, v, lengths, page) if page else (poisoned(k, lengths), poisoned(v, lengths), None)
    )
    out, lse = ops.attention(
        q, *stored, key_lengths=lengths, page_table=table, return_lse=True, splits=2
    )
    for s, n in enumerate(lengths):
        assert_attention(out[s], lse[s], q[s], k[s, :n], v[s, :n])


def test_pages_too_small_for_tma(target):
    q, k, v = inputs(1, 70, 132, 2, 1, 64, E4M3)
    lengths = torch.tensor([132], dtype=torch.int32)
    *pools, table = paged(k, v, lengths, 3)
    results = ops.attention(
        q, *pools, key_lengths=lengths, page_table=table, return_lse=True, splits=1
    )
    assert_batch(results, q, k, v)


def program(**options):
    def run(q, k, v, scale):
        turned = F.pad(v.view(torch.uint8).T, (0, -len(v) % 128)).contiguous().view(E4M3)
        return fp8_attention(len(q), len(k), scale, **options)(q, k, turned)

    return run


@pytest.mark.parametrize("is_optimised", [False, True])
def test_a_constant_factor_may_feed_both_a_sum_and_a_gemm(target, is_optimised):
    plain = ("tl.disable_tma_lower", "tl.disable_warp_specialized", "tl.disable_wgmma")
    run = program(
        pass_configs={"tl.enable_fast_math": is_optimised} | dict.fromkeys(plain, not is_optimised)
    )
    check_random(run)
    check_uniform(run, 4096 if is_optimised else 300)


@pytest.mark.parametrize(
    ("fault", "check"),
    [
        *zip(
            FAULTS,
            [check_offset, check_offset, check_uniform, check_random, check_uniform],
            strict=True,
        )
    ],
)
def test_each_planted_fault_fails_a_check(target, fault, check):
    if not target.endswith("sm_90a"):
        pytest.skip("only Hopper's tensor cores cut their sums short")
    with pytest.raises(AssertionError):
        check(program(fault=fault))


def test_the_program_without_a_fault_has_its_offset(sim):
    check_offset(program())

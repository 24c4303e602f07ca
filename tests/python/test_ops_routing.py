"""`route`: the models' definition, ties, and the same bits on every target."""

import pytest
import torch
import torch.nn.functional as F

from harness import assert_equal, assert_no_remarks, fails, sweep
from tilewright import ArgumentError, ops

SCORES = {
    "softmax": lambda x: x.softmax(-1),
    "sigmoid": torch.sigmoid,
    "sqrt_softplus": lambda x: F.softplus(x).sqrt(),
}


def best(ranks, count):
    return ranks.sort(dim=-1, descending=True, stable=True).indices[..., :count]


def routed(logits, k, scoring="softmax", bias=None, groups=1, top_groups=1, **options):
    scores = SCORES[scoring](logits.double())
    group_top = options.get("group_top") or (1 if bias is None else 2)
    by_logits = options.get("rank_logits") or (bias is None and group_top == 1)
    ranks = (logits.double() if by_logits else scores) + (0 if bias is None else bias)
    if groups > 1:
        by_group = ranks.unflatten(-1, (groups, -1))
        kept = best(by_group.topk(group_top).values.sum(-1), top_groups)
        is_kept = torch.zeros(by_group.shape[:-1], dtype=torch.bool).scatter(-1, kept, True)
        ranks = by_group.masked_fill(~is_kept[..., None], -torch.inf).flatten(-2)
    experts = best(ranks, k)
    weights = scores.gather(-1, experts)
    if options.get("normalize", scoring != "softmax"):
        weights = weights / (weights.sum(-1, keepdim=True) + 1e-20)
    return weights * options.get("scale", 1), experts


def assert_routed(logits, k, **options):
    weights, experts = ops.route(logits, k, **options)
    expected = routed(logits, k, **options)
    assert (weights.dtype, experts.dtype) == (torch.float32, torch.int32)
    assert_equal(experts, expected[1])
    torch.testing.assert_close(weights.double(), expected[0], rtol=1e-5, atol=1e-37)


@sweep(
    quick=7,
    cases=42,
    sizes=[(1, 1), (31, 31), (33, 33), (256, 8), (257, 1), (384, 6), (512, 10)],
    scoring=list(SCORES),
    has_bias=[False, True],
    normalize=[False, True],
    dtype=[torch.float32, torch.bfloat16],
)
def test_without_groups(target, sizes, scoring, has_bias, normalize, dtype):
    count, k = sizes
    logits, bias = 3 * torch.randn(2, 5, count).to(dtype), torch.randn(count) if has_bias else None
    assert_routed(logits, k, scoring=scoring, bias=bias, normalize=normalize, scale=2.5)


@sweep(
    quick=5,
    cases=30,
    sizes=[(256, 8, 4), (160, 8, 3), (60, 3, 2), (96, 32, 5), (36, 4, 1)],
    scoring=list(SCORES),
    has_bias=[False, True],
    group_top=[None, 1, 2],
    rank_logits=[False, True],
)
def test_with_groups(target, sizes, scoring, has_bias, group_top, rank_logits):
    """With the bias, every rank is negative."""
    count, groups, top_groups = sizes
    bias = torch.randn(count) / 4 - 4 if has_bias else None
    options = {"groups": groups, "top_groups": top_groups, "group_top": group_top}
    assert_routed(
        torch.randn(9, count), 6, scoring=scoring, bias=bias, rank_logits=rank_logits, **options
    )


@pytest.mark.parametrize("groups", [1, 8])
def test_ties_go_to_the_lower_number(target, groups):
    logits = torch.zeros(5, 256)
    logits[1, [32, 1]] = logits[2, [32, 0]] = 1
    logits[3, ::2] = -0.0
    logits[4] = torch.randint(-1, 2, (256,)) * 1e4
    assert_routed(logits, 8, groups=groups, top_groups=-(-groups // 2))
    assert_routed(logits, 8, scoring="sigmoid", bias=torch.zeros(256), groups=groups, top_groups=1)


@pytest.mark.parametrize("k", [3, 4, 8, 20])
def test_the_best_experts_may_be_neighbours(target, k):
    """Eight share a lane, which sorts fewer if there are so many tokens."""
    logits = torch.randint(3, (32, 256)) + 4.0 * (
        torch.arange(256) // 8 == torch.arange(32)[:, None]
    )
    logits = logits.repeat(67, 1)
    assert_equal(ops.route(logits, k)[1], logits.sort(descending=True, stable=True).indices[:, :k])


@pytest.mark.parametrize("scoring", SCORES)
def test_every_target_gives_the_same_bits(target, scoring, monkeypatch):
    """The bias all but cancels the scores, so their last bits decide."""
    logits = torch.randn(1, 256) + 1e-6 * torch.randn(16, 256)
    options = {"bias": -SCORES[scoring](logits[0]), "groups": 8, "top_groups": 4}
    results = ops.route(logits, 8, scoring, **options)
    monkeypatch.setenv("TILEWRIGHT_TARGET", "cpu:scalar")
    options["bias"] = options["bias"].cpu()
    for own, other in zip(results, ops.route(logits.cpu(), 8, scoring, **options), strict=True):
        assert torch.equal(own.cpu(), other)


def test_what_cannot_be_chosen(target):
    nan, inf = torch.nan, torch.inf
    logits = torch.tensor(
        [[nan, 0, -inf, 0], [nan, nan, -inf, -inf], [1, inf, 2, inf], [1, 2, 3, 4]]
    )
    weights, experts = ops.route(logits, 3, mask=torch.tensor([True, True, True, False]))
    assert experts.tolist() == [[1, 3, -1], [-1] * 3, [1, 3, 2], [-1] * 3]
    assert weights.tolist() == [[0.5, 0.5, 0], [0] * 3, [0.5, 0.5, 0], [0] * 3]


def test_given_experts_only_get_their_weights(target):
    logits, given = torch.randn(2, 40), torch.tensor([[7, 0, 39], [40, 5, -1]])
    weights, experts = ops.route(logits, 3, "sqrt_softplus", experts=given)
    assert experts.tolist() == [[7, 0, 39], [-1, 5, -1]]
    scores = SCORES["sqrt_softplus"](logits[0, given[0]])
    torch.testing.assert_close(weights, torch.stack([scores / scores.sum(), torch.eye(3)[1]]))


def test_no_tokens_and_no_slow_forms(monkeypatch):
    assert [x.shape for x in ops.route(torch.empty(0, 16), 4)] == [(0, 4)] * 2
    assert_no_remarks(lambda: ops.route(torch.empty(1, 256), 8), monkeypatch)


def test_bad_arguments():
    logits = torch.randn(3, 16)
    with fails("`k` must be from 1 to 16, but is 17", ArgumentError):
        ops.route(logits, 17)  # <-
    with fails("`k` must be from 1 to 4, but is 5", ArgumentError):
        ops.route(logits, 5, groups=4, top_groups=1)  # <-
    with fails("16 experts do not make 3 equal groups", ArgumentError):
        ops.route(logits, 2, groups=3, top_groups=1)  # <-
    with fails("`groups` needs `top_groups`", ArgumentError):
        ops.route(logits, 2, groups=4)  # <-
    with fails('`scoring` must be "softmax", "sigmoid" or "sqrt_softplus"', ArgumentError):
        ops.route(logits, 2, "tanh")  # <-
    with fails(r"`bias` must have shape \(16\)", ArgumentError):
        ops.route(logits, 2, bias=torch.ones(3))  # <-
    with fails("`scale` must be a finite float32", ArgumentError):
        ops.route(logits, 2, scale=1e300)  # <-
    with fails("must have 1 to 1024 experts, but has 1025", ArgumentError):
        ops.route(torch.randn(1, 1025), 2)  # <-

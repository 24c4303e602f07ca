"""TileKernels' kernels for mixtures of experts."""

from functools import partial

import torch
from tile_kernels import moe
from tile_kernels import torch as reference

from support import (
    activations,
    assert_close,
    assert_same_bits,
    cases,
    chosen_experts,
    despite,
    randint,
    randn,
    routing,
    tokens,
)


@cases("experts, k", (72, 6), (256, 8))
def test_aux_fi(experts, k):
    chosen = chosen_experts(tokens(301, 40001), experts, k)
    assert_close(moe.aux_fi(chosen, experts, k), reference.aux_fi(chosen, experts, k))


@cases("groups, k", (9, 2), (256, 8))
def test_group_count(groups, k):
    chosen = chosen_experts(tokens(301, 40001), groups, k)
    assert_same_bits(moe.group_count(chosen, groups), reference.group_count(chosen, groups))


@cases("groups, k", (8, 6), (72, 9))
def test_inplace_unique_group_indices(groups, k):
    actual = randint(-1, groups, tokens(301, 40001), k, dtype=torch.int64)
    expected = actual.clone()
    moe.inplace_unique_group_indices(actual, groups)
    reference.inplace_unique_group_indices(expected, groups)
    assert_same_bits(actual, expected)


@cases("k, rank, ranks", (6, 1, 2), (9, 0, 4))
def test_mask_indices_by_tp(k, rank, ranks):
    arguments = chosen_experts(tokens(301), 256, k), 256, 8, rank, ranks
    assert_same_bits(moe.mask_indices_by_tp(*arguments), reference.mask_indices_by_tp(*arguments))


@cases("k", 6, 8)
def test_normalize_weight(k):
    weights = randn(tokens(301), k).abs()
    assert_same_bits(moe.normalize_weight(weights), reference.normalize_weight(weights))


@cases("experts, k", (72, 6), (256, 8))
def test_topk_gate(experts, k):
    scores = randn(tokens(19), experts).round(decimals=1)
    assert_same_bits(moe.topk_gate(scores, k), reference.stable_topk(scores, k))


@cases("groups, size, summed, kept", (8, 32, 2, 4), (12, 6, 1, 2))
def test_best_groups(groups, size, summed, kept):
    arguments = randn(tokens(19), groups, size), summed, kept
    expected = reference.topk_sum_and_topk_group_idx(*arguments)
    assert_same_bits(moe.topk_sum_and_topk_group_idx(*arguments), expected)


@cases(
    "experts, k, groups, kept, scoring, optional",
    (256, 8, 8, 4, "sigmoid", True),
    (72, 6, 0, 0, "softmax", False),
    (256, 8, 8, 8, "sqrtsoftplus", True),
    (128, 6, 4, 2, "sqrtsoftplus", False),
)
def test_top2_sum_gate(experts, k, groups, kept, scoring, optional):
    rows = tokens(19, 201)
    arguments = randn(rows, experts), randn(experts), k, kept, groups, optional, 1, 2.5
    arguments += 3, 8, 1, 2, scoring
    fixed = [randint(0, experts, rows, k, dtype=torch.int64)] * 2
    if optional:
        arguments += randint(0, 4, rows) > 0, randint(0, 4, rows) == 0
        arguments += randint(0, experts + 8, experts + 1, 9), randint(1, 10, experts + 1)
    fixed[1] = fixed[0].clone()

    expected = reference.top2_sum_gate(*arguments, unmapped_topk_idx=fixed[0] if optional else None)
    gate = partial(moe.top2_sum_gate, *arguments, unmapped_topk_idx=fixed[1] if optional else None)
    # A lane that has no expert compares an index that it never set.
    actual = gate() if experts >= 128 else despite("undefined", "top2_sum_gate_kernel.py:247", gate)
    assert_same_bits([actual[0], fixed[1]], [expected[0], fixed[0]])
    assert_close(actual[1], expected[1])


@cases("experts, k, alignment", (9, 2, 16), (72, 8, 128), (288, 6, 64))
def test_fused_mapping(experts, k, alignment):
    chosen = chosen_experts(tokens(301, 4001), experts, k)
    mapping = partial(moe.get_fused_mapping, chosen, experts, 0, alignment)
    # Lanes read a counter that one of them then updates, with no `sync_warp` between.
    *actual, sizes = despite("race", "get_fused_mapping_kernel.py:155", mapping)
    expected = routing(chosen, experts, alignment)
    to_expert, to_token, to_choice, to_position, *bounds = actual
    assert_same_bits([to_expert, *bounds], [list(expected.values())[i] for i in (0, 4, 5, 6)])
    # The choices of one expert may come in any order.
    made = chosen.flatten() >= 0
    positions = to_position.flatten()[made]
    assert torch.equal(to_position >= 0, chosen >= 0) and torch.equal(
        to_choice >= 0, to_expert >= 0
    )
    assert torch.equal(to_choice[positions].long(), made.nonzero().flatten())
    assert torch.equal(to_expert[positions].long(), chosen.flatten()[made])
    assert torch.equal(to_token, to_choice // k)
    assert sizes == expected["num_tokens_per_expert"].tolist()


@cases("hidden, k", (576, 2), (2048, 6))
def test_expand(hidden, k):
    maps = routing(chosen_experts(tokens(9), 8, k), 8, 4)
    arguments = activations(tokens(9), hidden), maps["token_topk_to_pos"], maps["pos_to_expert"]
    assert_same_bits(moe.expand_to_fused(*arguments), reference.expand_to_fused(*arguments))


@cases("group, by_columns, packed", (128, False, False), (32, True, True), (128, True, False))
def test_expand_with_scales(group, by_columns, packed):
    maps = routing(chosen_experts(tokens(9), 8, 2), 8, 4)
    x = activations(tokens(9), 2048)
    codes, scales = reference.cast(x, "e4m3", (1, group), None, None, packed, packed, packed)
    arguments = (codes, scales.contiguous()), group, maps["token_topk_to_pos"]
    arguments += maps["pos_to_expert"], by_columns
    expected = reference.expand_to_fused_with_sf(*arguments)
    assert_same_bits(moe.expand_to_fused_with_sf(*arguments), expected)


@cases(
    "hidden, k, weighted, scaled, fmt",
    (512, 2, True, False, ""),
    (2560, 6, False, False, ""),
    (2048, 8, True, True, "e4m3"),
)
def test_reduce(hidden, k, weighted, scaled, fmt):
    maps = routing(chosen_experts(tokens(9), 8, k), 8, 4)
    rows = len(maps["pos_to_expert"])
    x = randn(rows, hidden, dtype=torch.bfloat16)
    arguments = (x, randn(rows)) if scaled else x, randn(tokens(9), k) if weighted else None
    arguments += maps["token_topk_to_pos"], fmt, randn(1).abs() + 1 if fmt else None
    # The steps of e4m3 stop shrinking at 2^-9.
    error = 2**-9 if fmt else 1e-5
    assert_close(moe.reduce_fused(*arguments), reference.reduce_fused(*arguments), error)

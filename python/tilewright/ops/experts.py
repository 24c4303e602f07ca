"""A layer of experts, and its steps. None of them waits for the device.

A token has `k` *slots*, each of which names an expert, or none with -1.
"""

from __future__ import annotations

import sys
from typing import Any

from tilewright.ops.dispatch import Tensor, call, describe_to_torch, empty, type_name
from tilewright.ops.weights import Coded, PreparedWeight, weight_arguments


def route(
    logits: Tensor,
    k: int,
    scoring: str = "softmax",
    *,
    bias: Tensor | None = None,
    groups: int = 1,
    top_groups: int | None = None,
    group_top: int | None = None,
    rank_logits: bool = False,
    normalize: bool | None = None,
    scale: float = 1.0,
    mask: Tensor | None = None,
    experts: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The float32 weights and the int32 numbers of each token's `k` best experts, best first.

    `scoring` is `"softmax"`, `"sigmoid"` or `"sqrt_softplus"`. Experts are ranked by score plus
    `bias`, within the best `top_groups` of `groups`, and ties go to the lower number. A weight is
    `scale` times the score, over the sum of the chosen scores if `normalize`, which is the default
    except for softmax. Every target gives the same bits.
    """
    choice = bias, groups, top_groups, group_top, rank_logits
    weights, chosen = call("route", logits, k, scoring, *choice, normalize, scale, mask, experts)
    return weights, chosen


def permute(
    x: Tensor, experts: Tensor, count: int, *, first_expert: int = 0
) -> tuple[Tensor, Tensor, Tensor]:
    """Copies each token for each of its experts that is among `count` from `first_expert` on.

    Gives the rows, by expert and then by token; how many each expert has; and the row that each
    slot got, or -1. There is a row for every slot, and the spare ones are not written.
    """
    rows, counts, places = call("permute", x, experts, count, first_expert)
    return rows, counts, places


def combine(
    rows: Tensor, places: Tensor, weights: Tensor | None = None, add: Tensor | None = None
) -> Tensor:
    """For each token, `add` plus the weighted rows at its places, summed in float32."""
    return call("combine", rows, places, weights, add)


def moe(
    x: Tensor,
    gate_up: PreparedWeight | Coded | Tensor,
    down: PreparedWeight | Coded | Tensor,
    weights: Tensor,
    experts: Tensor,
    *,
    add: Tensor | None = None,
    limit: float | None = None,
    first_expert: int = 0,
    total_experts: int | None = None,
    x_format: str | None = None,
) -> Tensor:
    """`add` plus the weighted sum of each token's experts' `down(silu(gate) * up)`.

    `gate_up` is E x 2I x H with the gates first, and `down` is E x H x I. They hold the experts
    from `first_expert` on, and slots that name others are passed over; `total_experts` is a hint of
    how many there are in all. `limit` is that of `swiglu_quantize`, and `x_format` of `linear`.
    """
    matrices = *weight_arguments(gate_up), *weight_arguments(down)
    options = limit, first_expert, total_experts, x_format
    return call("moe", x, weights, experts, add, *matrices, *options)


def _permuted(x: Any, experts: Any, count: int, first_expert: int) -> Any:
    counts = x.new_empty(count, dtype=sys.modules["torch"].int32)
    return x.new_empty(experts.numel(), x.shape[-1]), counts, counts.new_empty(experts.shape)


describe_to_torch("route", lambda x, k, *rest: (empty(x, k, "float32"), empty(x, k, "int32")))
describe_to_torch("permute", _permuted)
describe_to_torch("combine", lambda x, at, *rest: empty(at, x.shape[-1], type_name(x.dtype)))
describe_to_torch("moe", lambda x, *rest: x.new_empty(x.shape))

"""Choosing the keys of sparse attention. Neither operator waits for the device.

Of a query's keys, only those from its element of `starts` up to that of `ends` count.
"""

from __future__ import annotations

from typing import Any

from tilewright.ops.dispatch import Tensor, call, describe_to_torch, empty


def index_scores(
    q: Tensor | tuple[Tensor, Tensor],
    k: Tensor | tuple[Tensor, Tensor],
    weights: Tensor,
    *,
    starts: Tensor | None = None,
    ends: Tensor | None = None,
    page_table: Tensor | None = None,
) -> Tensor:
    """For each query and key, the sum over heads of `weight * relu(q . k)`, in float32.

    `q` is queries x heads x columns, `k` is keys x columns and `weights` is queries x heads, all
    perhaps with a batch. With `page_table`, the batch of `k` is a pool of pages. `q` and `k` are
    e4m3 or bfloat16, or the codes and scales that `quantize` gives. A key that does not count
    scores minus infinity.
    """
    return call("index_scores", *_scaled(q), *_scaled(k), weights, starts, ends, page_table)


def top_k(
    scores: Tensor, k: int, *, starts: Tensor | None = None, ends: Tensor | None = None
) -> Tensor:
    """The int32 positions of each row's `k` largest scores, rising, and then -1 for any lacking.

    Ties go to the lower position. Minus infinity and NaN are never chosen.
    """
    return call("top_k", scores, k, starts, ends)


def _scaled(x: Any) -> Any:
    return x if isinstance(x, (tuple, list)) and len(x) == 2 else (x, None)


def _scores(q: Any, q_scales: Any, k: Any, k_scales: Any, weights: Any, *rest: Any) -> Any:
    page_table = rest[-1]
    pages = 1 if page_table is None else page_table.shape[-1]
    return empty(weights, pages * k.shape[-2], "float32")


describe_to_torch("index_scores", _scores)
describe_to_torch("top_k", lambda scores, k, *rest: empty(scores, k, "int32"))

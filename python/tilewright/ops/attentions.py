"""Attention over batch x rows x heads x columns. Autograd calls its backward pass by itself."""

from __future__ import annotations

from typing import Any

from tilewright.ops.dispatch import Tensor, call, describe_to_torch, empty, type_name


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool = False,
    window: int | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    query_starts: Tensor | None = None,
    key_starts: Tensor | None = None,
    key_lengths: Tensor | None = None,
    page_table: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    out_dtype: Any = None,
    splits: int | None = None,
    return_lse: bool = False,
) -> Any:
    """The result; or with `return_lse`, also the log-sum-exp of each query and head."""
    out, lse = call(
        "attention", q, k, v, causal, window, scale, softcap, sinks, query_starts, key_starts,
        key_lengths, page_table, q_descale, k_descale, v_descale, type_name(out_dtype), splits,
    )  # fmt: skip
    return (out, lse) if return_lse else out


def attention_backward(
    d_out: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    *,
    causal: bool = False,
    window: int | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    query_starts: Tensor | None = None,
    key_starts: Tensor | None = None,
    key_lengths: Tensor | None = None,
    d_lse: Tensor | None = None,
) -> tuple[Tensor, ...]:
    """The gradients of `q`, `k` and `v`; and with sinks, theirs in float32."""
    gradients = call(
        "attention_backward", q, k, v, causal, window, scale, softcap, sinks, query_starts,
        key_starts, key_lengths, d_out, out, lse, d_lse,
    )  # fmt: skip
    return tuple(gradients[: 3 if sinks is None else 4])


def _results(q: Any, k: Any, v: Any, *options: Any) -> tuple[Any, Any]:
    usual = "float16" if type_name(q.dtype) == "float16" else "bfloat16"
    return empty(q, v.shape[-1], options[-2] or usual), empty(q[..., 0], q.shape[-2], "float32")


def _gradients_like(q: Any, k: Any, v: Any, *options: Any) -> tuple[Any, ...]:
    sinks = 0 if options[4] is None else q.shape[-2]
    return *[x.new_empty(x.shape) for x in (q, k, v)], empty(q.new_empty(0), sinks, "float32")


def _gradients(d_out: Any, d_lse: Any, out: Any, lse: Any, *arguments: Any) -> tuple[Any, ...]:
    shared, forward_only = arguments[:11], arguments[11:15]
    if any(each is not None for each in forward_only):
        raise RuntimeError("`tilewright.ops.attention` has no gradient through pages or descales")
    *own, sinks = call("attention_backward", *shared, d_out.to(shared[0].dtype), out, lse, d_lse)
    return *own, *[None] * 4, sinks, *[None] * 9


describe_to_torch("attention", _results, _gradients, saved_results=(0, 1))
describe_to_torch("attention_backward", _gradients_like)

"""Attention whose heads share one row for each key. Its first `value_dim` columns are the value."""

from __future__ import annotations

from typing import Any

from tilewright.ops.dispatch import Tensor, call, describe_to_torch, empty, type_name


def latent_attention(
    q: Tensor,
    kv: Tensor,
    value_dim: int = 512,
    *,
    causal: bool = False,
    scale: float | None = None,
    sinks: Tensor | None = None,
    key_lengths: Tensor | None = None,
    page_table: Tensor | None = None,
    q_descale: Tensor | None = None,
    kv_descale: Tensor | None = None,
    split_keys: bool | None = None,
    return_lse: bool = False,
) -> Any:
    """Each query sees its sequence's keys, which may lie in pages."""
    out, lse = call(
        "latent_attention", q, kv, page_table, scale, sinks, key_lengths, value_dim, split_keys,
        causal, q_descale, kv_descale,
    )  # fmt: skip
    return (out, lse) if return_lse else out


def sparse_attention(
    q: Tensor,
    kv: Tensor,
    indices: Tensor,
    value_dim: int = 512,
    *,
    causal: bool = False,
    scale: float | None = None,
    sinks: Tensor | None = None,
    lengths: Tensor | None = None,
    split_keys: bool | None = None,
    return_lse: bool = False,
) -> Any:
    """Each query sees the rows of `kv` that its indices name. Autograd follows it."""
    out, lse = call(
        "sparse_attention", q, kv, indices, scale, sinks, lengths, value_dim, split_keys, causal
    )
    return (out, lse) if return_lse else out


def sparse_attention_backward(
    d_out: Tensor,
    q: Tensor,
    kv: Tensor,
    indices: Tensor,
    out: Tensor,
    lse: Tensor,
    *,
    causal: bool = False,
    scale: float | None = None,
    sinks: Tensor | None = None,
    lengths: Tensor | None = None,
    d_lse: Tensor | None = None,
) -> tuple[Tensor, ...]:
    """The gradients of `q` and `kv`; and with sinks, theirs in float32."""
    gradients = call(
        "sparse_attention_backward", q, kv, indices, scale, sinks, lengths, d_out, out, causal, lse,
        d_lse,
    )  # fmt: skip
    return tuple(gradients[: 2 if sinks is None else 3])


def sparse_decode(
    q: Tensor,
    cache: Tensor,
    indices: Tensor,
    value_dim: int = 512,
    *,
    scale: float | None = None,
    sinks: Tensor | None = None,
    lengths: Tensor | None = None,
    extra_cache: Tensor | None = None,
    extra_indices: Tensor | None = None,
    extra_lengths: Tensor | None = None,
    split_keys: bool | None = None,
    return_lse: bool = False,
) -> Any:
    """`sparse_attention` over one or two pools of pages, in 16 bits or DeepSeek's FP8 formats."""
    out, lse = call(
        "sparse_decode", q, cache, indices, scale, sinks, lengths, value_dim, split_keys,
        extra_cache, extra_indices, extra_lengths,
    )  # fmt: skip
    return (out, lse) if return_lse else out


def _results(q: Any, *others: Any) -> tuple[Any, Any]:
    dtype = "float16" if type_name(q.dtype) == "float16" else "bfloat16"
    value_dim = 512 if others[5] is None else others[5]
    return empty(q, value_dim, dtype), empty(q[..., 0], q.shape[-2], "float32")


def _gradients_like(q: Any, kv: Any, *others: Any) -> tuple[Any, ...]:
    sinks = 0 if others[2] is None else q.shape[-2]
    return q.new_empty(q.shape), kv.new_empty(kv.shape), empty(q.new_empty(0), sinks, "float32")


def _gradients(d_out: Any, d_lse: Any, out: Any, lse: Any, *arguments: Any) -> tuple[Any, ...]:
    shared, causal = arguments[:6], arguments[-1]
    d_q, d_kv, sinks = call(
        "sparse_attention_backward", *shared, d_out.to(out.dtype), out, causal, lse, d_lse
    )
    return d_q, d_kv, None, None, sinks, *[None] * 4


describe_to_torch("latent_attention", _results)
describe_to_torch("sparse_attention", _results, _gradients, saved_results=(0, 1))
describe_to_torch("sparse_attention_backward", _gradients_like)
describe_to_torch("sparse_decode", _results)

"""Hyper-connections over ... x streams x width. Autograd calls their backward passes by itself."""

from __future__ import annotations

import math
from typing import Any

from tilewright.ops.dispatch import Tensor, call, describe_to_torch, empty


def hc_split_sinkhorn(
    mixes: Tensor,
    scale: Tensor,
    base: Tensor,
    *,
    iterations: int = 20,
    eps: float = 1e-6,
    post_factor: float = 2.0,
) -> tuple[Tensor, Tensor, Tensor]:
    """`pre`, `post` and `comb`."""
    pre, post, comb = call("hc_split_sinkhorn", mixes, scale, base, iterations, eps, post_factor)
    return pre, post, comb


def hc_split_sinkhorn_backward(
    d_pre: Tensor | None,
    d_post: Tensor | None,
    d_comb: Tensor | None,
    mixes: Tensor,
    scale: Tensor,
    base: Tensor,
    *,
    iterations: int = 20,
    eps: float = 1e-6,
    post_factor: float = 2.0,
) -> tuple[Tensor, ...]:
    """The gradients of `mixes`, `scale` and `base`."""
    forward = mixes, scale, base, iterations, eps, post_factor
    return tuple(call("hc_split_sinkhorn_backward", *forward, d_pre, d_post, d_comb))


def mhc_pre(
    x: Tensor,
    weight: Tensor,
    scale: Tensor,
    base: Tensor,
    *,
    iterations: int = 20,
    eps: float = 1e-6,
    post_factor: float = 2.0,
    norm_eps: float = 1e-6,
    return_mixes: bool = False,
) -> tuple[Tensor, ...]:
    """The layer's input, `pre`, `post` and `comb`; in a model's last step, only the first two.

    With `return_mixes`, those follow.
    """
    *results, mixes = call(
        "mhc_pre", x, weight, scale, base, iterations, eps, post_factor, norm_eps
    )
    own = results if results[2].shape[-1] > 0 else results[:2]
    return (*own, mixes) if return_mixes else tuple(own)


def mhc_pre_backward(
    dy: Tensor,
    x: Tensor,
    weight: Tensor,
    scale: Tensor,
    base: Tensor,
    mixes: Tensor,
    *,
    d_pre: Tensor | None = None,
    d_post: Tensor | None = None,
    d_comb: Tensor | None = None,
    d_mixes: Tensor | None = None,
    iterations: int = 20,
    eps: float = 1e-6,
    post_factor: float = 2.0,
    norm_eps: float = 1e-6,
) -> tuple[Tensor, ...]:
    """The gradients of `x`, `weight`, `scale` and `base`."""
    forward = x, weight, scale, base, iterations, eps, post_factor, norm_eps
    return tuple(call("mhc_pre_backward", *forward, mixes, dy, d_mixes, d_pre, d_post, d_comb))


def mhc_post(f: Tensor, x: Tensor, post: Tensor, comb: Tensor) -> Tensor:
    """The next streams, from the layer's result `f`."""
    return call("mhc_post", f, x, post, comb)


def mhc_post_backward(
    d_out: Tensor, f: Tensor, x: Tensor, post: Tensor, comb: Tensor
) -> tuple[Tensor, ...]:
    """The gradients of `f`, `x`, `post` and `comb`."""
    return tuple(call("mhc_post_backward", f, x, post, comb, d_out))


def _is_last_step(x: Any, weight: Any) -> Any:
    return weight.shape[0] == x.shape[-2]


def _like(tensors: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple(x.new_empty(x.shape) for x in tensors)


def _mixing(like: Any, streams: Any, targets: Any) -> tuple[Any, Any, Any]:
    pre, post = (empty(like, columns, "float32") for columns in (streams, targets))
    return pre, post, post.new_empty((*post.shape, targets))


def _split_results(mixes: Any, *others: Any) -> tuple[Any, Any, Any]:
    streams = math.isqrt(int(mixes.shape[-1]) + 1) - 1
    return _mixing(mixes, streams, streams)


def _split_gradients(d_pre: Any, d_post: Any, d_comb: Any, *arguments: Any) -> tuple[Any, ...]:
    return *call("hc_split_sinkhorn_backward", *arguments, d_pre, d_post, d_comb), *[None] * 3


def _pre_results(x: Any, weight: Any, *others: Any) -> tuple[Any, ...]:
    y, streams = x.new_empty((*x.shape[:-2], x.shape[-1])), x.shape[-2]
    mixing = _mixing(y, streams, 0 if _is_last_step(x, weight) else streams)
    return y, *mixing, empty(y, weight.shape[0], "float32")


def _pre_gradients(*given: Any) -> tuple[Any, ...]:
    (dy, d_pre, d_post, d_comb, d_mixes), mixes, arguments = given[:5], given[5], given[6:]
    if _is_last_step(*arguments[:2]):
        d_post = d_comb = None
    own = call("mhc_pre_backward", *arguments, mixes, dy, d_mixes, d_pre, d_post, d_comb)
    return *own, *[None] * 4


describe_to_torch("hc_split_sinkhorn", _split_results, _split_gradients)
describe_to_torch("hc_split_sinkhorn_backward", lambda *given: _like(given[:3]))
describe_to_torch("mhc_pre", _pre_results, _pre_gradients, saved_results=(4,))
describe_to_torch("mhc_pre_backward", lambda *given: _like(given[:4]))
describe_to_torch("mhc_post", lambda f, x, *others: x.new_empty(x.shape), mhc_post_backward)
describe_to_torch("mhc_post_backward", lambda *given: _like(given[:4]))

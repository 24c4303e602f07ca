"""Norms over the last dimension. Autograd calls their backward passes by itself."""

from __future__ import annotations

from typing import Any

from tilewright.ops.dispatch import Tensor, call, describe_to_torch, empty


def rms_norm(x: Tensor, weight: Tensor | None = None, eps: float = 1e-6) -> Tensor:
    return call("rms_norm", x, weight, eps)


def layer_norm(
    x: Tensor, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5
) -> Tensor:
    return call("layer_norm", x, weight, bias, eps)


def rms_norm_backward(
    dy: Tensor, x: Tensor, weight: Tensor | None = None, eps: float = 1e-6
) -> tuple[Tensor, Tensor]:
    """The gradients of `x` and, in float32, of the weight."""
    dx, dw = call("rms_norm_backward", dy, x, weight, eps)
    return dx, dw


def layer_norm_backward(
    dy: Tensor, x: Tensor, weight: Tensor | None = None, eps: float = 1e-5
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of `x` and, in float32, of the weight and the bias."""
    dx, dw, db = call("layer_norm_backward", dy, x, weight, eps)
    return dx, dw, db


def _like(x: Any, *others: Any) -> Any:
    return x.new_empty(x.shape)


def _gradients(x: Any, parameters: int) -> tuple[Any, ...]:
    return _like(x), *[empty(x.new_empty(0), x.shape[-1], "float32") for _ in range(parameters)]


describe_to_torch("rms_norm", _like, lambda dy, *given: (*rms_norm_backward(dy, *given), None))
describe_to_torch(
    "layer_norm", _like, lambda dy, x, w, b, eps: (*layer_norm_backward(dy, x, w, eps), None)
)
describe_to_torch("rms_norm_backward", lambda dy, x, *rest: _gradients(x, 1))
describe_to_torch("layer_norm_backward", lambda dy, x, *rest: _gradients(x, 2))

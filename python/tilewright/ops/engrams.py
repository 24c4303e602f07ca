"""Engrams, which gate a value by its key. Autograd calls their backward passes by itself."""

from __future__ import annotations

from typing import Any

from tilewright.ops.dispatch import Tensor, call, describe_to_torch, empty


def engram_gate(
    x: Tensor,
    k: Tensor,
    v: Tensor,
    x_weight: Tensor,
    k_weight: Tensor,
    *,
    eps: float = 1e-20,
    floor: float = 1e-6,
) -> Tensor:
    """`x + gate * v`, with a gate for each stream."""
    return call("engram_gate", x, k, v, x_weight, k_weight, eps, floor)


def engram_gate_backward(
    dy: Tensor,
    x: Tensor,
    k: Tensor,
    v: Tensor,
    x_weight: Tensor,
    k_weight: Tensor,
    *,
    eps: float = 1e-20,
    floor: float = 1e-6,
) -> tuple[Tensor, ...]:
    """The gradients of `x`, `k` and `v`, and in float32 of both weights."""
    return tuple(call("engram_gate_backward", x, k, v, x_weight, k_weight, eps, floor, dy))


def engram_conv(
    x: Tensor,
    k: Tensor,
    v: Tensor,
    gate_weight: Tensor,
    value_weight: Tensor,
    taps: Tensor,
    *,
    dilation: int = 1,
    eps: float = 1e-6,
) -> Tensor:
    """The gated value, plus `silu` of a causal convolution of its norm."""
    return call("engram_conv", x, k, v, gate_weight, value_weight, taps, dilation, eps)


def engram_conv_backward(
    dy: Tensor,
    x: Tensor,
    k: Tensor,
    v: Tensor,
    gate_weight: Tensor,
    value_weight: Tensor,
    taps: Tensor,
    *,
    dilation: int = 1,
    eps: float = 1e-6,
) -> tuple[Tensor, ...]:
    """The gradients of `x`, `k` and `v`, and in float32 of both weights and the taps."""
    parameters = gate_weight, value_weight, taps, dilation, eps
    return tuple(call("engram_conv_backward", x, k, v, *parameters, dy))


def engram_decode(
    x: Tensor,
    embedding: Tensor,
    state: Tensor,
    k_projection: Tensor,
    v_projection: Tensor,
    gate_weight: Tensor,
    value_weight: Tensor,
    taps: Tensor,
    *,
    dilation: int = 1,
    eps: float = 1e-6,
) -> tuple[Tensor, Tensor]:
    """`engram_conv` of one more token of each sequence, and the next state."""
    y, next_state = call(
        "engram_decode", x, embedding, state, k_projection, v_projection, gate_weight,
        value_weight, taps, dilation, eps,
    )  # fmt: skip
    return y, next_state


def _describe_passes(name: str) -> None:
    """Both engrams take `x`, `k` and `v`, then their parameters, and then two options."""

    def gradients_like(*given: Any) -> tuple[Any, ...]:
        activations = [x.new_empty(x.shape) for x in given[:3]]
        return *activations, *[empty(w, w.shape[-1], "float32") for w in given[3:-3]]

    def gradients(dy: Any, *arguments: Any) -> tuple[Any, ...]:
        return *call(f"{name}_backward", *arguments, dy), None, None

    describe_to_torch(name, lambda x, *others: x.new_empty(x.shape), gradients)
    describe_to_torch(f"{name}_backward", gradients_like)


_describe_passes("engram_gate")
_describe_passes("engram_conv")
describe_to_torch(
    "engram_decode",
    lambda x, _, state, *others: (x.new_empty(x.shape), state.new_empty(state.shape)),
)
